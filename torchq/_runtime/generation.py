"""What the loops of csrc/generation/ are told of a model, and of a call to generate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

ENDLESS = 2**62
MOST_DRAFTED = 20


def drawn_seed(seed: int | None = None) -> int:
    """Returns a seed for `Rules`. A given one acts as if `torch.manual_seed` had been given it."""
    generator = None if seed is None else torch.Generator().manual_seed(seed % 2**64)
    return int(torch.randint(2**62, (), generator=generator))


class Kind(IntEnum):
    """What a `Processor` does to the scores of a text's next token."""

    # While the text's length is from `count` up to `end`, these rule out the tokens in `values`,
    # or all the others.
    SUPPRESS = 0
    FORCE = 1
    # Penalizes by `number` the tokens of each text, but for as many at its start as `values` says.
    REPETITION = 2
    # Rules out what would repeat `count` adjacent tokens.
    NO_REPEAT = 3
    TEMPERATURE = 4
    # These keep `count` tokens, and the last two any more that `number` asks for.
    TOP_K = 5
    TOP_P = 6
    MIN_P = 7
    LOG_SOFTMAX = 8
    # Calls `function` with the texts and their scores.
    CUSTOM = 9


class Processor(NamedTuple):
    kind: Kind
    number: float = 0
    count: int = 0  # type: ignore[assignment]
    end: int = ENDLESS
    values: Sequence[int] = ()
    function: Callable[[Tensor, Tensor], Tensor] | None = None


@dataclass
class Rules:
    """csrc/generation/rules.h describes the fields."""

    processors: list[Processor]
    end_tokens: list[int]
    seed: int | None = None
    max_length: int = ENDLESS
    padding: int | None = None
    custom_ends: Callable[[Tensor], list[bool]] | None = None
    triggers: Tensor | None = None
    streamer: Callable[[Tensor], Any] | None = None


class Model(Protocol):
    """Has read a prompt. csrc/generation/decoder.h describes the methods, as a `ModelHost`'s.

    Attributes:
        logits: Those of each prompt's last token.
    """

    logits: Tensor

    def stream(self, texts: Tensor, held: int, count: int) -> Any: ...

    def read(self, texts: Tensor, held: int) -> Tensor: ...

    def select(self, sources: Tensor) -> None: ...

    def can_take_back(self) -> bool: ...

    def take_back(self, count: int) -> None: ...

    def has_changed(self) -> bool:
        """Returns whether the stream was made for the model as it no longer is."""

"""What the engine is told of each step. csrc/engine/program.h describes them.

A field that is a `Slot` holds a size or a line of code while a graph is lowered, and then its
position in what the program is given for each run.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from torchq._library import native

Slot = Any
Extent = tuple[Slot, Slot, Slot]
ROW_OPS: dict[str, int] = {name: number for number, name in enumerate(native.ROW_OPS)}
# The row ops that an epilogue has too, in the order of the engine's `Activation`.
ACTIVATIONS = ("", "Gelu", "GeluTanh", "Silu", "Hardswish")


class Affine(NamedTuple):
    """The calibrated parameters of uint8 codes."""

    scale: float
    zero_point: int


class Sweep(NamedTuple):
    """How a window moves along an image's height or width. The padding is that at the start."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


class Projection(NamedTuple):
    """A linear layer with stored weights. An `input_block` of 0 leaves its input floating.

    With `may_round_input`, such an input can be rounded to 16 bits, as a cache's keys are.
    """

    weights: Any
    bias: Tensor | None
    input_block: int
    min_rows: int
    input_scale: Tensor | None
    may_round_input: bool = False


@dataclass
class Rows:
    pass


@dataclass
class LookUp:
    """The table is stored weights or a floating tensor. Its rows get the dtype of `like`.

    `replacements`, if there are any, has the row for each index.
    """

    table: Any
    rows: int
    replacements: Tensor | None
    like: Tensor


@dataclass(frozen=True)
class Round:
    calibrated: Affine | None = None


@dataclass(frozen=True)
class RoundBlocks:
    block: int


@dataclass
class Linear:
    layers: list[Projection]


@dataclass
class FloatLinear:
    weight: Tensor
    bias: Tensor | None


@dataclass
class Experts:
    stack: Projection
    count: int


@dataclass
class Windowed:
    """Ends with activation(clamp(total * gain + bias + residual)).

    With `calibrated`, the result is codes.
    """

    input_extent: Extent
    down: Sweep = Sweep()  # noqa: RUF009
    across: Sweep = Sweep()  # noqa: RUF009
    gain: Tensor | None = None
    bias: Tensor | None = None
    low: float = -math.inf
    high: float = math.inf
    activation: int = 0
    calibrated: Affine | None = None
    keeps_floats: bool = False


@dataclass
class Product(Windowed):
    weights: Any = None
    groups: int = 1


@dataclass
class Depthwise(Windowed):
    """`filters` is [taps][channels], followed by 16 spare floats."""

    filters: Tensor | None = None


@dataclass
class MaxPool(Windowed):
    pass


@dataclass
class Mean:
    rows: Slot


@dataclass
class FirstTokens:
    """Is done by torch. It tells the program before it that no other token's result is needed."""


@dataclass
class Attention:
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    scale: float
    softcap: float
    is_causal: bool
    generates: bool
    sinks: Tensor | None
    mask: Slot
    cache: Slot
    first_key: Slot
    end_key: Slot


@dataclass
class WriteCache:
    cache: Slot


@dataclass
class ReadCache:
    cache: Slot
    first_key: Slot


@dataclass
class ShortConvolution:
    filters: Tensor
    taps: int
    kept: int
    state: Slot


@dataclass
class DeltaRule:
    key_heads: int
    key_width: int
    value_width: int
    has_one_decay: bool
    state: Slot


@dataclass
class StateSpace:
    rates: Tensor
    heads: int
    groups: int
    size: int
    has_one_rate: bool
    state: Slot


class RegisterKind(IntEnum):
    TEMPORARY = 0
    CONSTANT = 1
    INPUT = 2
    OUTPUT = 3


class Register(NamedTuple):
    kind: RegisterKind
    width: int
    constant: Tensor | None = None
    value: int | None = None
    broadcast: tuple[Slot, Slot] | None = None


class Chain(NamedTuple):
    """An instruction is (op, groups, count, limit, number, table, places). Results come first."""

    registers: list[Register]
    instructions: list[tuple[Any, ...]]
    result: int


class NumberedStep(NamedTuple):
    """Each input is (value, offset, the stride of its heads)."""

    kind: Any
    extent: Extent
    inputs: list[tuple[int, int, int]]
    outputs: list[int]
    chain: Chain | None = None


def run_alone(
    kind: Any,
    size: tuple[int, int],
    inputs: list[Tensor],
    outputs: list[int],
    *,
    cache: Any = None,
    state: Tensor | None = None,
    number: int = 0,
) -> list[Tensor]:
    """Runs one step on [sequences, tokens, heads, width], for outputs with those channels.

    The cache and the state have the slot 0, and the number has the slot 3.
    """
    channels = [each.shape[2] * each.shape[3] for each in inputs] + outputs
    made = list(range(len(inputs), len(channels)))
    slices = [(value, 0, each.shape[3]) for value, each in enumerate(inputs)]
    step = NumberedStep(kind, (0, 1, 2), slices, made)
    program = native.Program(channels, [False] * len(inputs), [step], made)
    caches, states = ([] if each is None else [each] for each in (cache, state))
    results: list[Tensor] = program.run(inputs, [*size, 1, number], [], caches, states)
    return results

"""Finds out what a model's requests cost, and how their prompts may be read, by making a few."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.calls import Call
from torchq._integrations.transformers.fusing.decoding import Decoding, context_length
from torchq._integrations.transformers.fusing.paged_layers import PagedLayer
from torchq._library import native
from torchq._runtime.generation import Rules

# A graph takes sizes that happen to be equal for the same size, so these are unlike any other.
_FIRST_TOKENS, _ANSWER_TOKENS, _LATER_TOKENS = 17, 4, 23
# For a model that states no limit. The memory to read a prompt whole may grow as its square.
_LONGEST, _LONGEST_WHOLE = 2**31, 4096
_ONE_TEXT: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
_ONE_TEXT |= {"return_dict_in_generate": False, "stop_strings": None}


class Traits(NamedTuple):
    """What a session must know of a model.

    Attributes:
        context: The most tokens of a prompt and its answer.
        most_prompt_tokens: Those of a prompt alone.
        state_bytes: What a text's cache takes, beside `token_bytes` for each token.
        reads_in_chunks: Whether a prompt means the same if it is read a part at a time.
        is_invariant: Whether it also has the same bits, wherever it is cut.
        has_changed: Tells whether the model has other weights or settings by now.
    """

    context: int
    most_prompt_tokens: int
    state_bytes: int
    token_bytes: int
    reads_in_chunks: bool
    is_invariant: bool
    has_changed: Callable[[], bool]

    def bytes_for(self, tokens: int) -> int:
        return int(self.state_bytes + (tokens + -tokens % native.PAGE_TOKENS) * self.token_bytes)

    def most_tokens(self, size: int) -> int:
        """Returns the length of the longest text whose cache has at most this many bytes."""
        if size < self.state_bytes or not self.token_bytes:
            return self.context * (size >= self.state_bytes)
        pages = (size - self.state_bytes) // (self.token_bytes * native.PAGE_TOKENS)
        return int(min(self.context, pages * native.PAGE_TOKENS))

    def room_for_answer(self, size: int, prompt_tokens: int, wanted: int | None) -> int:
        """Returns how many of the wanted tokens fit after a prompt, or refuses the prompt."""
        most = self.most_tokens(size)
        if not prompt_tokens:
            raise ValueError("the prompt is empty")
        if prompt_tokens >= most:
            holder = "model's context" if most == self.context else "cache"
            raise ValueError(
                f"the prompt has {prompt_tokens} tokens, but the {holder} holds {most} for a "
                "prompt and its answer"
            )
        if prompt_tokens > self.most_prompt_tokens:
            raise ValueError(
                f"the prompt has {prompt_tokens} tokens, but this model reads "
                f"{self.most_prompt_tokens} at most"
            )
        return most - prompt_tokens if wanted is None else min(wanted, most - prompt_tokens)


def call_for(model: Any, arguments: dict[str, Any]) -> Call:
    """Prepares one text's `generate`, with no padding and no stop strings."""
    mask = {"attention_mask": torch.ones_like(arguments["input_ids"])}
    call = Call.prepared(model, mask | arguments | _ONE_TEXT)
    if not call.is_native():
        raise ValueError(
            f"torchq: this {type(model).__name__} can't share steps among requests, which needs "
            "the CPU, a cache of transformers, and no output but tokens"
        )
    return call


def traits_of(model: Any) -> Traits:
    """Holds a short chat of two turns, which also captures the graphs that most requests need."""
    tokens = torch.arange(_FIRST_TOKENS + _ANSWER_TOKENS + _LATER_TOKENS)[None] % 3 + 3
    settings = {"max_new_tokens": 2 * _ANSWER_TOKENS, "do_sample": False}
    call = call_for(model, {"input_ids": tokens[:, :_FIRST_TOKENS], **settings})
    first = Decoding(model, call.prompt, call.config, call.arguments)
    rules = Rules([], [], max_length=call.prompt.shape[1] + _ANSWER_TOKENS)
    text = native.Sampler(first, rules, call.prompt.tolist(), 0, False, None, None).finish()
    first.end_stream()
    state_bytes, token_bytes = map(sum, zip((0, 0), *_costs(first.cache), strict=True))
    reads_in_chunks = not first.obstacle and internals.is_text(
        call.prompt, call.config, call.arguments
    )
    is_invariant = reads_in_chunks and first.is_invariant
    if is_invariant:
        tokens[:, : text.shape[1]] = text
        call = call_for(model, {"input_ids": tokens, **settings})
        continued = call.arguments | {internals.cache_argument(model): copy.deepcopy(first.cache)}
        whole, later = (
            Decoding(model, tokens, call.config, x) for x in (call.arguments, continued)
        )
        is_invariant = torch.equal(whole.logits, later.logits)
    stated = context_length(model)
    limits = stated or _LONGEST, stated or (_LONGEST if reads_in_chunks else _LONGEST_WHOLE)
    return Traits(
        *limits, state_bytes, token_bytes, reads_in_chunks, is_invariant, first.has_changed
    )


def _costs(cache: Any) -> Iterator[tuple[int, int]]:
    """Yields each part's bytes for a text and for a token. The cache has a page at most."""
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if isinstance(layer, PagedLayer):
            yield 0, layer.pages.nbytes // native.PAGE_TOKENS
        for name, held in vars(layer).items():
            for each in held.values() if isinstance(held, dict) else [held]:
                if isinstance(each, Tensor) and each.numel():
                    is_by_token = name.endswith(("keys", "values"))
                    yield (0, each.nbytes // each.shape[-2]) if is_by_token else (each.nbytes, 0)

"""Gives the native loops a model of transformers, with the arguments that `generate` has for it."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from torchq._graph.capture import obstacle_in
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.paged_layers import ORDINARY_CLASSES
from torchq._runtime.fallbacks import fallback_of_wrappers, logger
from torchq._runtime.fused import forward_of
from torchq._runtime.streaming import Planned

# A graph takes sizes that happen to be equal for the same size, so these are unlike any other.
# Tracing computes the logits of every token, so a large batch takes one of the small counts.
_TOKENS_IN_STREAM, _FEW_TOKENS, _LARGE_BATCH = 101, (11, 13, 17), 5
# These rotate all of a step's tokens as its last one needs, so a draft would change the text.
_ROTATIONS_BY_LENGTH = re.compile("dynamic|longrope")
_LIMITS = "max_position_embeddings", "max_target_positions"
_FOR_EACH_SEQUENCE = {"attention_mask", "position_ids"}
_FOR_EACH_SEQUENCE |= {f"decoder_{name}" for name in _FOR_EACH_SEQUENCE}


def context_length(model: Any) -> int | None:
    """Returns the most tokens that the model's config allows a text, if it says."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _LIMITS)
    return min((each for each in limits if type(each) is int and each > 0), default=None)


class HiddenStates:
    """The `rows` of one text's tokens from `start` on. The last may be those of a wrong draft."""

    def __init__(self, rows: Tensor) -> None:
        self.start, self.rows = 0, rows

    def write(self, first: int, rows: Tensor) -> None:
        offset, kept = first - self.start, self.rows
        self.rows = torch.cat([kept[:offset], rows.to(kept.dtype), kept[offset + len(rows) :]])

    def forget_before(self, start: int) -> None:
        self.start, self.rows = start, self.rows[start - self.start :]


class Decoding:
    """A model that has read a prompt, as `torchq._runtime.generation.Model` describes it.

    Attributes:
        arguments: What transformers calls `model_kwargs`, for a text of `_length` tokens.
        obstacle: Why the model could not be streamed, once that has been tried.
        is_invariant: Whether it has had a stream, whose bits don't depend on its count of rows.
        hidden: The last hidden states, if the arguments ask for them.
    """

    def __init__(self, model: Any, prompt: Tensor, config: Any, arguments: dict[str, Any]) -> None:
        self._model, self._config, self._length = model, config, prompt.shape[1]
        self._cache_name = internals.cache_argument(model)
        self._planned: Planned | None = None
        self._is_current: Callable[[], bool] | None = None
        self._first_streamed = 0
        self.arguments = arguments
        self.obstacle: str | None = None
        self.is_invariant = False
        copies = max(config.num_beams, config.num_return_sequences)
        distinct = self._without_copies(prompt, copies)
        if distinct is None:
            self._outputs = internals.prefill(model, prompt, config, arguments)
            self.logits: Tensor = self._outputs.logits[:, -1]
        else:
            self._outputs = internals.prefill(model, prompt[::copies], config, distinct)
            self.logits = self._outputs.logits[:, -1].repeat_interleave(copies, 0)
            self.select(torch.arange(len(prompt)) // copies)
        wants_hidden = arguments.get("output_hidden_states")
        self.hidden = HiddenStates(self._outputs.hidden_states[-1][0]) if wants_hidden else None

    @staticmethod
    def of_assistant(model: Any, prompt: Tensor, config: Any, given: dict[str, Any]) -> "Decoding":
        arguments: dict[str, Any] = {
            name: given[name] for name in ("attention_mask", "position_ids") if name in given
        }
        arguments |= {internals.cache_argument(model): DynamicCache(config=model.config)}
        arguments |= {"use_cache": True} | internals.only_last_logits(model)
        return Decoding(model, prompt, config, arguments)

    @property
    def cache(self) -> Any:
        return self._outputs.get(self._cache_name, self.arguments.get(self._cache_name))

    def _without_copies(self, prompt: Tensor, copies: int) -> dict[str, Any] | None:
        """Returns the arguments for one of each prompt's beams, if all that they hold is known."""
        cache = self.arguments.get(self._cache_name)
        if copies == 1 or cache is None or cache.get_seq_length() or not self._has_usual_cache():
            return None
        # A hook may expect a row for each beam, as PEFT's for `adapter_names` does.
        if obstacle_in(self._model) or fallback_of_wrappers(self._model):
            return None
        found = dict(self.arguments)
        for name, value in self.arguments.items():
            if isinstance(value, BaseModelOutput) and list(value) == ["last_hidden_state"]:
                found[name] = copy.copy(value)
                found[name]["last_hidden_state"] = value[0][::copies]
            elif isinstance(value, Tensor) and name in _FOR_EACH_SEQUENCE and value.ndim == 2:
                found[name] = value[::copies]
            elif value is not cache and not isinstance(value, int | None):
                return None
        return found

    def _has_usual_cache(self) -> bool:
        cache = self.arguments.get(self._cache_name)
        return type(getattr(cache, "self_attention_cache", cache)) is DynamicCache

    def _arguments_for(self, length: int) -> dict[str, Any]:
        return internals.extended(self._model, self._outputs, self.arguments, length - self._length)

    def stream(self, texts: Tensor, held: int, count: int) -> Any:
        self.end_stream()
        found = self._plan(texts, held, count)
        if isinstance(found, str):
            self.obstacle = found
            name = type(self._model).__name__
            logger.info(
                "torchq: a %s is called from Python for each token, because %s", name, found
            )
            return None
        self._planned, self._first_streamed = found, held
        self.is_invariant, self._is_current = found.stream.is_invariant, found.is_current
        return found.stream

    def _plan(self, texts: Tensor, held: int, count: int) -> Planned | str:
        model, forward = self._model, forward_of(self._model)
        if (
            forward is None
            or not self._has_usual_cache()
            or self.cache is not self.arguments[self._cache_name]
        ):
            return "it doesn't use transformers' dynamic cache"
        if not _prepares_as_usual(model):
            return "it prepares its own inputs"
        # Beyond its limit, a model that has a table of positions would fail to be traced.
        limit = context_length(model) or self._config.max_length
        is_within = held + max(count, 2) <= limit
        few = (n for n in _FEW_TOKENS if n not in (len(texts), held, len(texts) - held))
        wanted = _TOKENS_IN_STREAM if len(texts) < _LARGE_BATCH else next(few, _TOKENS_IN_STREAM)
        end = min(held + wanted, self._config.max_length, limit if is_within else 2**62)
        ahead = texts[:, -1:].expand(-1, max(end - held, count, 2))
        arguments = self._arguments_for(held + ahead.shape[1])
        if "logits_to_keep" in arguments:
            arguments["logits_to_keep"] = 0
        inputs = model.prepare_inputs_for_generation(
            torch.cat([texts[:, :held], ahead], 1), next_sequence_length=ahead.shape[1], **arguments
        )
        tokens = inputs.get("decoder_input_ids" if model.config.is_encoder_decoder else "input_ids")
        if tokens is None or not torch.equal(tokens, ahead):
            return "it prepares its own inputs"
        found = forward.plan({**inputs, "return_dict": True}, tokens, may_capture=is_within)
        if isinstance(found, Planned) and found.stream.has_hidden_states != bool(self.hidden):
            return "its graph has other results than those that are needed"
        return found

    def has_changed(self) -> bool:
        if self._is_current is None:
            return False
        if (forward := forward_of(self._model)) is None or fallback_of_wrappers(self._model):
            return True
        forward.fusion.follow_changes(self._model)
        return not self._is_current()

    def end_stream(self) -> None:
        if planned := self._planned:
            self.collect_hidden()
            self._planned = None
            planned.end()

    def read(self, texts: Tensor, held: int) -> Tensor:
        count, arguments = texts.shape[1] - held, self._arguments_for(texts.shape[1])
        if not internals.extends_by_several(self._model):
            self.arguments, self._length = arguments, texts.shape[1]
        inputs = self._model.prepare_inputs_for_generation(
            texts, next_sequence_length=count, **arguments
        )
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        self._outputs = self._model(**inputs, return_dict=True)
        if self.hidden is not None:
            self.hidden.write(held, self._outputs.hidden_states[-1][0])
        logits: Tensor = self._outputs.logits[:, -count:].flatten(0, 1)
        return logits

    def select(self, sources: Tensor) -> None:
        self.cache.reorder_cache(sources)

    def can_take_back(self) -> bool:
        """Any other kind of layer would have had to record its past from the start."""
        rotation = getattr(self._model.config.get_text_config(decoder=True), "rope_parameters", "")
        return (
            type(self.cache) is DynamicCache
            and not _ROTATIONS_BY_LENGTH.search(str(rotation))
            and internals.extends_by_several(self._model)
            and all(ORDINARY_CLASSES.get(type(each)) is DynamicLayer for each in self.cache.layers)
        )

    def take_back(self, count: int) -> None:
        self.cache.crop(-count)

    def collect_hidden(self) -> None:
        """Brings `hidden` up to date with the stream."""
        if self.hidden is not None and self._planned is not None:
            first, width = max(self.hidden.start, self._first_streamed), self.hidden.rows.shape[1]
            values = self._planned.stream.hidden_states((first - self._first_streamed) * width)
            self.hidden.write(first, values.view(-1, width))


def _prepares_as_usual(model: Any) -> bool:
    """Any other code might read the values of tokens that have yet to be chosen."""
    libraries = "transformers.", "peft."
    return bool(model.prepare_inputs_for_generation.__module__.startswith(libraries)) and (
        internals.extends_by_several(model)
    )

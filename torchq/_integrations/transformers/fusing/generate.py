"""Takes the place of transformers' loops over tokens, for a model that is fused.

`generate` still prepares the call. Its hook, `custom_generate`, would lose the tokenizer that stop
strings need, and models such as Whisper don't call `generate` as their users do. So the three loops
are wrapped, and any model that isn't fused goes straight to its own.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, generation

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.decoding import Decoding
from torchq._integrations.transformers.fusing.generation_rules import add_criteria, processor_for
from torchq._integrations.transformers.fusing.heads import Heads, has_usual_heads
from torchq._library import native
from torchq._runtime.fallbacks import warn_at_users_line
from torchq._runtime.fused import forward_of
from torchq._runtime.generation import Kind, Processor, Rules

_MOST_DRAFTED = 20
_EARLY_STOPPING = True, False, "never"
_OTHER_DRAFTS = "assistant_early_exit", "speculation_type", "assistant_ensemble_weight"
_WITHOUT_LOOKUP = "_torchq_without_lookup"


class _Call:
    """The arguments of one of the loops, and what it records as it goes."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.model, self.prompt = given["self"], given["input_ids"]
        self.config, self.arguments = given["generation_config"], given["model_kwargs"]
        self.streamer, self.assistant = given.get("streamer"), given.get("assistant_model")
        self._given, self.has_heads = given, False
        returns = self.config.return_dict_in_generate
        self._scores: list[Tensor] | None = [] if returns and self.config.output_scores else None
        self._logits: list[Tensor] | None = [] if returns and self.config.output_logits else None

    def is_native(self) -> bool:
        config, given = self.config, self._given
        return not (
            given.get("synced_gpus")
            or config.is_assistant
            or config.output_attentions
            or config.output_hidden_states
            or not self.arguments.get("use_cache")
            or self.arguments.get(internals.cache_argument(self.model)) is None
            or not (self.model.device.type == "cpu" and self.prompt.is_cpu)
            or self.prompt.ndim != 2
            or self.prompt.is_floating_point()
            or (config.num_beams > 1 and (config.do_sample or config.low_memory))
            or internals.reorders_its_own_cache(self.model)
        )

    def drafts_natively(self) -> bool:
        """transformers keeps the drafts that need another vocabulary, or a part of the model."""
        config = self.config
        if any(getattr(config, name, None) for name in _OTHER_DRAFTS):
            return False
        self.has_heads = bool(config.use_mtp) and config.prompt_lookup_num_tokens is None
        if self.has_heads or config.prompt_lookup_num_tokens is not None:
            self.assistant = None
        models = [self.model] if self.assistant is None else [self.model, self.assistant]
        if len(self.prompt) != 1 or not all(map(forward_of, models)):
            return False
        if self.has_heads:
            return (
                has_usual_heads(self.model)
                and config.prefill_chunk_size is None
                and not self.arguments[internals.cache_argument(self.model)].get_seq_length()
                and internals.is_whole_text(self.prompt, config, self.arguments)
            )
        return self.assistant is None or (
            self._given.get("assistant_tokenizer") is None
            and "input_ids" in inspect.signature(self.assistant.forward).parameters
            and not any(each.config.is_encoder_decoder for each in models)
            and internals.drafts_from_tokens(self.assistant)
            and internals.is_whole_text(self.prompt, self.config, self.arguments)
        )

    def rules(self, vocabulary: int, first: list[Processor]) -> Rules:
        given = self._given["logits_processor"]
        processors = [processor_for(each, len(self.prompt), vocabulary) for each in given]
        rules = Rules([*_recorder(self._logits), *first, *processors, *_recorder(self._scores)], [])
        add_criteria(rules, self._given["stopping_criteria"], lambda: _frozen(self._scores))
        if any(hasattr(each, "eos_token_id") for each in self._given["stopping_criteria"]):
            rules.padding = internals.special_tokens(self.config)[0]
        return rules

    def result(self, name: str, sequences: Tensor, decoding: Decoding, **more: Any) -> Any:
        if not self.config.return_dict_in_generate:
            return sequences
        shape = "EncoderDecoder" if self.model.config.is_encoder_decoder else "DecoderOnly"
        more |= {"scores": _frozen(self._scores), "logits": _frozen(self._logits)}
        more[internals.cache_argument(self.model)] = decoding.cache
        return getattr(generation, f"{name}{shape}Output")(sequences=sequences, **more)


def _frozen(recorded: list[Tensor] | None) -> tuple[Tensor, ...] | None:
    return None if recorded is None else tuple(recorded)


def _recorder(recorded: list[Tensor] | None) -> list[Processor]:
    if recorded is None:
        return []

    def record(_: Tensor, scores: Tensor) -> Tensor:
        recorded.append(scores)
        return scores

    return [Processor(Kind.CUSTOM, function=record)]


def _sample(call: _Call) -> Any:
    config, assistant = call.config, None
    with ExitStack() as endings:
        if call.assistant is not None:
            assistant = Decoding.of_assistant(call.assistant, call.prompt, config, call.arguments)
            endings.callback(assistant.end_stream)
        more = internals.last_hidden_states(call.model) if call.has_heads else {}
        decoding = Decoding(call.model, call.prompt, config, call.arguments | more)
        endings.callback(decoding.end_stream)
        heads = Heads(call.model, decoding) if call.has_heads else None
        rules = call.rules(decoding.logits.shape[-1], [])
        rules.seed = int(torch.randint(2**62, ())) if config.do_sample else None
        rules.streamer = None if call.streamer is None else call.streamer.put
        asked = config.prompt_lookup_num_tokens
        is_asked = bool(asked or assistant or heads)
        is_off = not is_asked and hasattr(config, _WITHOUT_LOOKUP)
        most = 0 if is_off else asked or _MOST_DRAFTED
        prompt = call.prompt.tolist()
        sequences = native.sample(decoding, rules, prompt, most, is_asked, assistant, heads)
    for each in filter(None, (decoding, assistant)):
        if is_asked and each.obstacle and not each.can_take_back():
            warn_at_users_line(f"torchq: generate went on without drafts, because {each.obstacle}")
    if call.streamer is not None:
        call.streamer.end()
    return call.result("Generate", sequences, decoding)


def _search_beams(call: _Call) -> Any:
    config = call.config
    padding, ends = internals.special_tokens(config)
    decoding = Decoding(call.model, call.prompt, config, call.arguments)
    try:
        beams = native.search_beams(
            decoding,
            call.rules(decoding.logits.shape[-1], [Processor(Kind.LOG_SOFTMAX)]),
            call.prompt.tolist(),
            config.num_beams,
            config.num_beams * max(2, 1 + len(ends)),
            config.length_penalty,
            _EARLY_STOPPING.index(config.early_stopping),
        )
    finally:
        decoding.end_stream()
    kept = (b for i, b in enumerate(beams) if i % config.num_beams < config.num_return_sequences)
    texts, scores, sources = zip(*kept, strict=True)
    return call.result(
        "GenerateBeam",
        _padded(texts, (padding or ends[0]) if ends else -1, torch.long),
        decoding,
        sequences_scores=torch.tensor(scores, dtype=torch.float32)
        if config.output_scores
        else None,
        beam_indices=_padded(sources, -1, torch.int32),
    )


def _padded(rows: Any, filler: int, dtype: torch.dtype) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], True, filler)


def _wrap(name: str, loop: Callable[[_Call], Any], *, drafts: bool = False) -> None:
    own = getattr(GenerationMixin, name)
    signature = inspect.signature(own)

    @functools.wraps(own)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_of(model) is not None:
            call = _Call({"model_kwargs": {}} | signature.bind(model, *args, **kwargs).arguments)
            if call.is_native() and (not drafts or call.drafts_natively()):
                return loop(call)
        return own(model, *args, **kwargs)

    setattr(GenerationMixin, name, run)


def _let_lookup_be_turned_off() -> None:
    """transformers would take 0 tokens for a wish to draft, and refuse many calls for that."""
    own = getattr(GenerationMixin, internals.PREPARE_CONFIG)

    @functools.wraps(own)
    def prepare(model: Any, *args: Any, **kwargs: Any) -> Any:
        config, arguments = own(model, *args, **kwargs)
        if config.prompt_lookup_num_tokens == 0 and forward_of(model) is not None:
            vars(config).update({"prompt_lookup_num_tokens": None, _WITHOUT_LOOKUP: True})
        return config, arguments

    setattr(GenerationMixin, internals.PREPARE_CONFIG, prepare)


def install() -> None:
    _let_lookup_be_turned_off()
    _wrap(internals.SAMPLING_LOOP, _sample)
    _wrap(internals.ASSISTED_LOOP, _sample, drafts=True)
    _wrap(internals.BEAM_LOOP, _search_beams)

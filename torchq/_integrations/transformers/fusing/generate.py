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
from transformers import GenerationMixin

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.calls import Call
from torchq._integrations.transformers.fusing.decoding import Decoding
from torchq._integrations.transformers.fusing.heads import Heads
from torchq._library import native
from torchq._runtime.fallbacks import warn_at_users_line
from torchq._runtime.fused import forward_of
from torchq._runtime.generation import MOST_DRAFTED, Kind, Processor, drawn_seed

_EARLY_STOPPING = True, False, "never"
_WITHOUT_LOOKUP = "_torchq_without_lookup"


def _sample(call: Call) -> Any:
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
        rules.seed = drawn_seed() if config.do_sample else None
        rules.streamer = None if call.streamer is None else call.streamer.put
        asked = config.prompt_lookup_num_tokens
        is_asked = bool(asked or assistant or heads)
        is_off = not is_asked and hasattr(config, _WITHOUT_LOOKUP)
        most = 0 if is_off else asked or MOST_DRAFTED
        prompt = call.prompt.tolist()
        sequences = native.Sampler(
            decoding, rules, prompt, most, is_asked, assistant, heads
        ).finish()
    for each in filter(None, (decoding, assistant)):
        if is_asked and each.obstacle and not each.can_take_back():
            warn_at_users_line(f"torchq: generate went on without drafts, because {each.obstacle}")
    if call.streamer is not None:
        call.streamer.end()
    return call.result("Generate", sequences, decoding)


def _search_beams(call: Call) -> Any:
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


def _wrap(name: str, loop: Callable[[Call], Any], *, drafts: bool = False) -> None:
    own = getattr(GenerationMixin, name)
    signature = inspect.signature(own)

    @functools.wraps(own)
    def run(model: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_of(model) is not None:
            call = Call({"model_kwargs": {}} | signature.bind(model, *args, **kwargs).arguments)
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

"""A call to `generate`, as it reaches one of transformers' loops."""

import inspect
from typing import Any

from torch import Tensor
from transformers import generation

from torchq._integrations.transformers import internals
from torchq._integrations.transformers.fusing.decoding import Decoding
from torchq._integrations.transformers.fusing.generation_rules import add_criteria, processor_for
from torchq._integrations.transformers.fusing.heads import has_usual_heads
from torchq._runtime.fused import forward_of
from torchq._runtime.generation import Kind, Processor, Rules

_OTHER_DRAFTS = "assistant_early_exit", "speculation_type", "assistant_ensemble_weight"


class Call:
    """The arguments of one of the loops, and what it records as it goes."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.model, self.prompt = given["self"], given["input_ids"]
        self.config, self.arguments = given["generation_config"], given["model_kwargs"]
        self.streamer, self.assistant = given.get("streamer"), given.get("assistant_model")
        self._given, self.has_heads = given, False
        returns = self.config.return_dict_in_generate
        self._scores: list[Tensor] | None = [] if returns and self.config.output_scores else None
        self._logits: list[Tensor] | None = [] if returns and self.config.output_logits else None

    @staticmethod
    def prepared(model: Any, arguments: dict[str, Any]) -> "Call":
        """Has `generate` do all that comes before its loop."""

        def keep(
            model: Any,
            input_ids: Tensor,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **model_kwargs: Any,
        ) -> Call:
            return Call(locals() | {"self": model})

        call: Call = model.generate(**arguments, custom_generate=keep)
        return call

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

"""Checks what a request asks of generation, and turns that into arguments of `generate`."""

import json
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError
from torch import Tensor
from transformers import LogitsProcessor

_Count = Annotated[int, Field(ge=1, le=2**31)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Share = Annotated[float, Field(ge=0, le=1)]
_DEFAULT_TOKENS = 1024
# A lower temperature picks the best token too, or overflows.
_LEAST_TEMPERATURE = 1e-5


class Fields(BaseModel):
    """A field that isn't named, or a value that would have to be ignored, is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def of(cls, body: dict[str, Any]) -> Any:
        try:
            return cls(**{name: value for name, value in body.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            is_unknown = first["type"] == "extra_forbidden"
            cause = "this server doesn't support it" if is_unknown else first["msg"]
            raise ValueError(f"{'.'.join(map(str, first['loc']))!a:.200}: {cause}") from None


class _Extras(Fields):
    """The arguments of `generate` that a request's `generation_config` may have."""

    top_k: Annotated[int, Field(ge=0, le=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    no_repeat_ngram_size: _Count | None = None
    min_new_tokens: _Count | None = None


class _StreamOptions(Fields):
    include_usage: bool = False


class Settings(Fields):
    model: str | None = None
    stream: Annotated[bool, Field(strict=True)] = False
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    generation_config: Json[_Extras] | None = None
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    user: str | None = None

    def arguments(self, defaults: Any, vocabulary: int) -> dict[str, Any]:
        """`defaults` is the model's `generation_config`, which has what a request leaves out."""
        if outside := [token for token in self.logit_bias if not 0 <= token < vocabulary]:
            raise ValueError(f"logit_bias: the model has no token {outside[0]}")
        found = self.generation_config.model_dump() if self.generation_config else {}
        found |= {
            "max_new_tokens": self.max_tokens or _DEFAULT_TOKENS,
            "eos_token_id": defaults.eos_token_id,
            "seed": self.seed,
            "stop_strings": _listed(self.stop) + _listed(defaults.stop_strings or []),
        }
        shaping = self.temperature, self.top_p, found.get("top_k"), found.get("min_p")
        if self.temperature is not None and self.temperature < _LEAST_TEMPERATURE:
            found["do_sample"] = False
        elif any(each is not None for each in shaping):
            found |= {"do_sample": True, "temperature": self.temperature, "top_p": self.top_p}
            if found.get("top_k") is None:
                # `generate` would keep 50 tokens, which nobody has asked for.
                found["top_k"] = defaults.top_k or 0
        if self.frequency_penalty or self.presence_penalty or self.logit_bias:
            found["logits_processor"] = [_Penalties(self)]
        return found


def _listed(strings: str | list[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else strings


class CompletionSettings(Settings):
    prompt: str | tuple[str]
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class _TextFormat(Fields):
    type: Literal["text"]


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    # A client may send an answer back just as its library holds it.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: tuple[()] | None = None

    def model_post_init(self, _: Any) -> None:
        self.role = "system" if self.role == "developer" else self.role
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")

    def others(self) -> dict[str, Any]:
        """Returns all but the role and the content, as a chat template takes them."""
        found = self.model_dump(exclude={"role", "content", "annotations"}, exclude_none=True)
        for function in (call["function"] for call in found.get("tool_calls", ())):
            function["arguments"] = json.loads(function["arguments"] or "{}")
        return {name: value for name, value in found.items() if value}


class ChatSettings(Settings):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True
    response_format: _TextFormat | None = None
    store: Literal[False] = False
    # A processor would take a text here for an image's path or URL.
    chat_template_kwargs: dict[str, Annotated[bool, Field(strict=True)]] = {}

    def model_post_init(self, _: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens


class _Penalties(LogitsProcessor):
    """OpenAI's, which subtract from a score, and count only the answer's tokens."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._changes: Tensor | None = None
        self._seen: set[int] = set()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        settings, last = self._settings, int(input_ids[0, -1])
        if self._changes is None:
            self._changes = torch.zeros_like(scores[0])
            biases = settings.logit_bias
            self._changes[list(biases)] = scores.new_tensor(list(biases.values()))
        else:
            is_new = last not in self._seen
            self._changes[last] -= settings.frequency_penalty + is_new * settings.presence_penalty
            self._seen.add(last)
        return scores + self._changes

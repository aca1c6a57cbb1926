"""The families of decoder that GGUF files are read and written for, as llama.cpp knows them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# Each of these maps GGUF's keys to the config's attributes.
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_EXPERTS = _COMMON | {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}
_EPSILON = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
_GRANITE = _EPSILON | {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp knows of a family. For any other setting, it assumes the config's default.

    Attributes:
        name: The value of `general.architecture`.
        decoder: The name of transformers' class that holds the blocks.
        integers, floats: The keys that a file must have, with the config's attributes.
        assumed: The attributes that llama.cpp fixes at another value than the config's default.
        interleaves: Whether it rotates neighbouring channels, and not the two halves of a head.
        has_optional_biases: Whether it uses a bias for any projection that has one.
        window_period: One block in this many sees all tokens, unless the file says otherwise. If
            it is None, llama.cpp has no sliding window.
        has_rope_factors, has_longrope: Whether it reads one set of factors for the rotary
            frequencies, and whether it reads a set for short texts and a set for long ones.
        is_square: Whether the heads together must be as wide as the hidden state.
        norm_shift: What transformers adds to each norm's weight. The file holds the sum.
    """

    name: str
    decoder: str
    integers: Mapping[str, str] = field(default_factory=lambda: _COMMON)
    floats: Mapping[str, str] = field(default_factory=lambda: _EPSILON)
    assumed: Mapping[str, object] = field(default_factory=dict)
    interleaves: bool = False
    has_optional_biases: bool = False
    window_period: int | None = None
    has_rope_factors: bool = False
    has_longrope: bool = False
    is_square: bool = False
    norm_shift: float = 0.0


_LLAMA = Architecture(
    "llama",
    "LlamaModel",
    interleaves=True,
    has_optional_biases=True,
    has_rope_factors=True,
    has_longrope=True,
)
# A file is read as the first that fits it.
ARCHITECTURES = (
    _LLAMA,
    replace(_LLAMA, decoder="MistralModel"),
    replace(_LLAMA, decoder="MixtralModel", integers=_EXPERTS),
    replace(_LLAMA, name="granite", decoder="GraniteModel", floats=_GRANITE),
    replace(
        _LLAMA, name="granitemoe", decoder="GraniteMoeModel", integers=_EXPERTS, floats=_GRANITE
    ),
    Architecture("qwen2", "Qwen2Model", is_square=True),
    Architecture("qwen3", "Qwen3Model"),
    Architecture(
        "qwen3moe",
        "Qwen3MoeModel",
        _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"},
        assumed={"norm_topk_prob": True},
    ),
    Architecture("gemma3", "Gemma3TextModel", window_period=6, norm_shift=1.0),
    Architecture("phi3", "Phi3Model", has_longrope=True, is_square=True),
    Architecture(
        "gpt-oss",
        "GptOssModel",
        _EXPERTS | {"expert_feed_forward_length": "intermediate_size"},
        window_period=2,
    ),
)


def architecture_of_file(name: object, *, has_experts: bool) -> Architecture:
    for each in ARCHITECTURES:
        if each.name == name and has_experts == ("expert_count" in each.integers):
            return each
    known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES))
    experts = "with" if has_experts else "without"
    raise ValueError(f"its architecture is {name!r:.80}, {experts} experts; torchq reads {known}")


def decoder_of(model: Any) -> tuple[Any, Architecture]:
    """Finds the module that holds the blocks. A subclass or remote code may compute anything."""
    by_class = {each.decoder: each for each in ARCHITECTURES}
    for module in model.modules():
        kind = type(module)
        is_known = kind.__name__ in by_class and kind.__module__.startswith("transformers.models.")
        if is_known and model.get_output_embeddings() is not None:
            return module, by_class[kind.__name__]
    known = ", ".join(name.removesuffix("Model") for name in by_class)
    raise ValueError(
        f"torchq: can't write a {type(model).__name__} as GGUF; it takes a language model, with "
        f"its head, of one of the families {known}"
    )


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )

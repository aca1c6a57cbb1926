"""The families of model that GGUF files are read and written for, as llama.cpp knows them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torchq._storage.formats.gguf import family_settings as own
from torchq._storage.formats.gguf.metadata import Metadata

# Each of these maps GGUF's keys to the config's attributes.
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}
_COMMON = _SIZES | {"feed_forward_length": "intermediate_size"}
_ROUTING = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_EXPERTS = _COMMON | _ROUTING
_NARROW_EXPERTS = _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"}
_DEEPSEEK = _NARROW_EXPERTS | {
    "expert_count": "n_routed_experts",
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
}
_DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_MAMBA = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}
_EPSILON = {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
_GRANITE = _EPSILON | {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def _always(described: Any) -> bool:
    return True


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp knows of a family. For any other setting, it assumes the config's default.

    Attributes:
        name: The value of `general.architecture`.
        decoder: The name of transformers' class that holds the blocks.
        integers, floats: The keys that a file must have, with the config's attributes.
        settings: What else it reads and writes.
        assumed: The attributes that llama.cpp fixes at another value than the config's default.
        fits: Whether a file of this name is of this class. By default that goes by its experts.
        suits: Whether a model of this class, with this config, is written under this name.
        prefix: What the names of the decoder's parameters start with, in the model that is loaded.
        head: Whether a file may leave out a head that is tied, must do so, must hold it all the
            same, or is an encoder's.
        interleaves: Whether it rotates neighbouring channels, and not the two halves of a head.
        has_optional_biases: Whether it uses a bias for any projection that has one.
        window_period: One block in this many sees all tokens, unless the file says otherwise. If
            it is None, llama.cpp has no sliding window at a fixed period.
        may_slide: Whether transformers' class can give all blocks one window.
        has_rope_factors, has_longrope: Whether it reads one set of factors for the rotary
            frequencies, and whether it reads a set for short texts and a set for long ones.
        is_hybrid: Whether it needs both a block of attention and a recurrent one.
        is_square: Whether the heads together must be as wide as the hidden state.
        norm_shift: What transformers adds to each norm's weight. The file holds the sum.
        has_tensor_scales: Whether it applies the scale that a matrix of NVFP4 comes with.
    """

    name: str
    decoder: str
    integers: Mapping[str, str] = field(default_factory=lambda: _COMMON)
    floats: Mapping[str, str] = field(default_factory=lambda: _EPSILON)
    settings: own.Settings = field(default_factory=own.Settings)
    assumed: Mapping[str, object] = field(default_factory=dict)
    fits: Callable[[Metadata], bool] | None = None
    suits: Callable[[Any], bool] = _always
    prefix: str = "model."
    head: str = "optional"
    interleaves: bool = False
    has_optional_biases: bool = False
    window_period: int | None = None
    may_slide: bool = False
    has_rope_factors: bool = False
    has_longrope: bool = False
    is_hybrid: bool = False
    is_square: bool = False
    norm_shift: float = 0.0
    has_tensor_scales: bool = False

    @property
    def model_class(self) -> str:
        family = self.decoder.removesuffix("Model").removesuffix("Text")
        return {"GPT2": "GPT2LMHeadModel", "Bert": "BertModel"}.get(family, f"{family}ForCausalLM")


_LLAMA = Architecture(
    "llama",
    "LlamaModel",
    interleaves=True,
    has_optional_biases=True,
    has_rope_factors=True,
    has_longrope=True,
    has_tensor_scales=True,
)
_DENSE_GRANITE = replace(
    _LLAMA,
    name="granite",
    decoder="GraniteModel",
    floats=_GRANITE,
    settings=own.Granite(),
    has_tensor_scales=False,
)
_GRANITE_4 = Architecture(
    "granitehybrid",
    "GraniteMoeHybridModel",
    _SIZES | _MAMBA,
    _GRANITE,
    own.GraniteHybrid(),
    fits=_always,
    interleaves=True,
)
_QWEN3 = Architecture("qwen3", "Qwen3Model", has_tensor_scales=True)
_QWEN3_MOE = replace(
    _QWEN3,
    name="qwen3moe",
    decoder="Qwen3MoeModel",
    integers=_NARROW_EXPERTS,
    assumed={"norm_topk_prob": True},
)
_QWEN3_VL: dict[str, Any] = {"settings": own.Qwen3Vl(), "has_tensor_scales": False}
_QWEN3_5 = Architecture(
    "qwen35",
    "Qwen3_5TextModel",
    _COMMON | _DELTA_NET,
    settings=own.Qwen35(),
    is_hybrid=True,
    norm_shift=1.0,
    has_tensor_scales=True,
)
_OLMO_2 = Architecture("olmo2", "Olmo2Model", head="required", is_square=True)
# A file is read as the first that fits it, and a model is written as the first that suits it.
ARCHITECTURES = (
    _LLAMA,
    replace(_LLAMA, decoder="MistralModel", may_slide=True),
    replace(_LLAMA, decoder="MixtralModel", integers=_EXPERTS, may_slide=True),
    Architecture(
        "mistral3", "Ministral3Model", settings=own.Mistral3(), interleaves=True, may_slide=True
    ),
    Architecture("smollm3", "SmolLM3Model", settings=own.SmolLm3(), interleaves=True),
    # llama.cpp's hybrid needs a recurrent block, so a Granite 4 without any goes as an older one.
    replace(
        _GRANITE_4,
        name="granite",
        fits=own.GraniteHybrid.fits_without_rotation,
        suits=lambda config: not (own.recurrent_blocks(config) or config.num_local_experts),
    ),
    replace(
        _GRANITE_4,
        name="granitemoe",
        fits=own.GraniteHybrid.fits,
        suits=lambda config: not own.recurrent_blocks(config),
    ),
    replace(_GRANITE_4, is_hybrid=True),
    _DENSE_GRANITE,
    replace(_DENSE_GRANITE, name="granitemoe", decoder="GraniteMoeModel", integers=_EXPERTS),
    Architecture("qwen2", "Qwen2Model", is_square=True),
    _QWEN3,
    _QWEN3_MOE,
    # Without images, Qwen3-VL computes what Qwen3 does.
    replace(_QWEN3, name="qwen3vl", **_QWEN3_VL),
    replace(_QWEN3, name="qwen3vl", decoder="Qwen3VLTextModel", **_QWEN3_VL),
    replace(_QWEN3_MOE, name="qwen3vlmoe", **_QWEN3_VL),
    replace(_QWEN3_MOE, name="qwen3vlmoe", decoder="Qwen3VLMoeTextModel", assumed={}, **_QWEN3_VL),
    _QWEN3_5,
    replace(
        _QWEN3_5,
        name="qwen35moe",
        decoder="Qwen3_5MoeTextModel",
        integers=_SIZES
        | _DELTA_NET
        | _ROUTING
        | {
            "expert_count": "num_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
            "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        },
    ),
    Architecture(
        "gemma2", "Gemma2Model", settings=own.Gemma2(), head="tied", window_period=2, norm_shift=1.0
    ),
    Architecture(
        "gemma3", "Gemma3TextModel", settings=own.Gemma3(), window_period=6, norm_shift=1.0
    ),
    Architecture("gemma4", "Gemma4TextModel", _SIZES, settings=own.Gemma4(), fits=_always),
    Architecture("phi3", "Phi3Model", may_slide=True, has_longrope=True, is_square=True),
    Architecture(
        "gpt-oss",
        "GptOssModel",
        _EXPERTS | {"expert_feed_forward_length": "intermediate_size"},
        head="required",
        window_period=2,
    ),
    Architecture(
        "lfm2",
        "Lfm2Model",
        _COMMON | {"shortconv.l_cache": "conv_L_cache"},
        {"attention.layer_norm_rms_epsilon": "norm_eps"},
        own.Lfm2(),
        {"block_auto_adjust_ff_dim": False},
        is_hybrid=True,
        is_square=True,
    ),
    Architecture(
        "deepseek2",
        "DeepseekV3Model",
        _DEEPSEEK,
        settings=own.DeepSeek3(),
        fits=own.DeepSeek3.fits,
    ),
    Architecture("deepseek2", "DeepseekV2Model", _DEEPSEEK, settings=own.DeepSeek2()),
    Architecture(
        "olmo", "OlmoModel", floats={}, settings=own.Olmo(), interleaves=True, is_square=True
    ),
    replace(
        _OLMO_2,
        decoder="Olmo3Model",
        fits=lambda metadata: bool(metadata.take("attention.sliding_window", 0)),
        window_period=4,
    ),
    _OLMO_2,
    replace(
        _OLMO_2,
        name="olmoe",
        decoder="OlmoeModel",
        integers=_EXPERTS | {"expert_count": "num_experts"},
    ),
    Architecture(
        "gpt2",
        "GPT2Model",
        _SIZES,
        {"attention.layer_norm_epsilon": "layer_norm_epsilon"},
        own.Gpt2(),
        prefix="transformer.",
        is_square=True,
    ),
    Architecture(
        "bert",
        "BertModel",
        floats={"attention.layer_norm_epsilon": "layer_norm_eps"},
        settings=own.Bert(),
        prefix="",
        head="none",
        is_square=True,
    ),
)


def architecture_of_file(metadata: Metadata) -> Architecture:
    name = metadata.take("general.architecture")
    has_experts = bool(metadata.integer("expert_count", 0))
    for each in (each for each in ARCHITECTURES if each.name == name):
        if each.fits(metadata) if each.fits else has_experts == ("expert_count" in each.integers):
            return each
    known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES))
    experts = "with" if has_experts else "without"
    raise ValueError(f"its architecture is {name!r:.80}, {experts} experts; torchq reads {known}")


def decoder_of(model: Any) -> tuple[Any, Architecture]:
    """Finds the module that holds the blocks. A subclass or remote code may compute anything."""
    decoders = dict.fromkeys(each.decoder for each in ARCHITECTURES)
    has_head = getattr(model, "get_output_embeddings", lambda: None)() is not None
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in decoders and kind.__module__.startswith("transformers.models."):
            choices = (each for each in ARCHITECTURES if each.decoder == kind.__name__)
            found = next(each for each in choices if each.suits(module.config))
            if module is model if found.head == "none" else has_head:
                return module, found
    known = ", ".join(
        name.removesuffix("Model").removesuffix("Text") for name in decoders if name != "BertModel"
    )
    raise ValueError(
        f"torchq: can't write a {type(model).__name__} as GGUF; it takes a BertModel, or a "
        f"language model, with its head, of one of the families {known}"
    )

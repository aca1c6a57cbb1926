"""How llama.cpp names and describes each family of decoder, for both reading and writing."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from torchq._integrations.transformers.decoder.families import FAMILIES, Family

# For each of GGUF's keys, the config's attribute and its type.
Keys = Mapping[str, tuple[str, Any]]

_COMMON: Keys = {
    "block_count": ("num_hidden_layers", int),
    "context_length": ("max_position_embeddings", int),
    "embedding_length": ("hidden_size", int),
    "feed_forward_length": ("intermediate_size", int),
    "attention.head_count": ("num_attention_heads", int),
    "attention.head_count_kv": ("num_key_value_heads", int),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
}
_EXPERTS: Keys = {
    "expert_count": ("num_local_experts", int),
    "expert_used_count": ("num_experts_per_tok", int),
}
_GRANITE: Keys = {
    "attention.scale": ("attention_multiplier", float),
    "embedding_scale": ("embedding_multiplier", float),
    "residual_scale": ("residual_multiplier", float),
    "logit_scale": ("logits_scaling", float),
}
_WINDOW: Keys = {"attention.sliding_window": ("sliding_window", int)}
_SILU = {"hidden_act": "silu"}
_QWEN3 = _SILU | {"attention_bias": False}


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp knows of a family.

    Attributes:
        fixed: The attributes for which llama.cpp has no setting, with the values that it assumes.
        interleaves: Whether it rotates neighbouring channels, and not the two halves of a head.
        window_period: One block in this many sees all tokens, unless the file says otherwise. If
            it is None, llama.cpp has no sliding window.
        frequency_factors: The rotary types for which it reads a factor for each frequency.
        is_square: Whether the heads together must be as wide as the hidden state.
    """

    name: str
    keys: Keys = field(default_factory=lambda: _COMMON)
    fixed: Mapping[str, object] = field(default_factory=lambda: _SILU)
    interleaves: bool = False
    window_period: int | None = None
    frequency_factors: tuple[str, ...] = ()
    is_square: bool = False


_LLAMA = Architecture("llama", interleaves=True, frequency_factors=("llama3", "longrope"))

# By the name of the class that holds the blocks. A file is read as the first that fits it.
ARCHITECTURES = {
    "LlamaModel": _LLAMA,
    "MistralModel": _LLAMA,
    "MixtralModel": replace(_LLAMA, keys={**_COMMON, **_EXPERTS}),
    "GraniteModel": replace(_LLAMA, name="granite", keys={**_COMMON, **_GRANITE}),
    "GraniteMoeModel": replace(_LLAMA, name="granitemoe", keys={**_COMMON, **_GRANITE, **_EXPERTS}),
    "Qwen2Model": Architecture("qwen2", is_square=True),
    "Qwen3Model": Architecture("qwen3", fixed=_QWEN3),
    "Qwen3MoeModel": Architecture(
        "qwen3moe",
        {**_COMMON, **_EXPERTS, "expert_feed_forward_length": ("moe_intermediate_size", int)},
        _QWEN3 | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
    ),
    "Gemma3TextModel": Architecture(
        "gemma3",
        {**_COMMON, **_WINDOW, "final_logit_softcapping": ("final_logit_softcapping", float)},
        {
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": False,
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        window_period=6,
    ),
    "Phi3Model": Architecture(
        "phi3", {**_COMMON, **_WINDOW}, frequency_factors=("longrope",), is_square=True
    ),
    "GptOssModel": Architecture(
        "gpt-oss",
        {
            **_COMMON,
            **_EXPERTS,
            **_WINDOW,
            "expert_feed_forward_length": ("intermediate_size", int),
        },
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "attention_bias": True},
        window_period=2,
    ),
}


def head_width(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def gemma_attention_scalar(config: Any) -> int:
    """llama.cpp knows the largest Gemma 3, which scales its attention otherwise, by its depth."""
    is_largest = config.num_hidden_layers == 62
    return config.hidden_size // config.num_attention_heads if is_largest else head_width(config)


def layer_types(count: int, period: int) -> list[str]:
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(count)]


class Piece(NamedTuple):
    """One of GGUF's tensors. `pick` is given the numbers of a parameter's rows, and returns its."""

    name: str
    pick: Callable[[Tensor], Tensor] | None = None

    @property
    def is_stack(self) -> bool:
        """Whether its first dimension is that of the experts."""
        return "_exps." in self.name


def pieces_of_parameters(decoder: str, config: Any) -> dict[str, list[Piece]]:
    """Lists every parameter that such a model may have, with the tensors that hold it."""
    family = FAMILIES[decoder]
    found = {
        "model.embed_tokens.weight": [Piece("token_embd.weight")],
        "model.norm.weight": [Piece("output_norm.weight")],
        "lm_head.weight": [Piece("output.weight")],
    }
    block = _block(family, ARCHITECTURES[decoder], config)
    for index in range(config.num_hidden_layers):
        for path, pieces in block.items():
            named = [piece._replace(name=f"blk.{index}.{piece.name}") for piece in pieces]
            found[f"model.layers.{index}.{path}"] = named
    return found


def _block(family: Family, architecture: Architecture, config: Any) -> dict[str, list[Piece]]:
    def neighbours(rows: Tensor) -> Tensor:
        return rows.view(-1, 2, head_width(config) // 2).mT.flatten()

    def half(which: int, rows: Tensor) -> Tensor:
        if family.mixture and family.mixture.clamps:
            return rows[which::2]
        return rows.view(config.num_local_experts, 2, -1)[:, which].flatten()

    turn = neighbours if architecture.interleaves else None
    attention = [Piece("attn_q", turn), Piece("attn_k", turn), Piece("attn_v")]
    if len(family.attention_inputs) == 1:
        attention = [Piece("attn_qkv")]
    modules = dict(zip(family.attention_inputs, attention, strict=True))
    plain = {
        family.before_attention: "attn_norm",
        family.query_norm: "attn_q_norm",
        family.key_norm: "attn_k_norm",
        family.attention_output: "attn_output",
        family.after_attention: "post_attention_norm",
        family.before_mlp: "post_attention_norm" if family.sinks else "ffn_norm",
        family.after_mlp: "post_ffw_norm",
    }
    if family.mixture:
        plain[family.mixture.router] = "ffn_gate_inp"
    else:
        plain |= zip(family.mlp_inputs[::-1], ("ffn_up", "ffn_gate"), strict=False)
        plain[family.mlp_output] = "ffn_down"
    modules |= {path: Piece(name) for path, name in plain.items() if path}
    found = {
        f"{path}.{role}": [piece._replace(name=f"{piece.name}.{role}")]
        for path, piece in modules.items()
        for role in ("weight", "bias")
    }
    if family.sinks:
        found[family.sinks] = [Piece("attn_sinks.weight")]
    for ending, role in (("", "weight"), ("_bias", "bias")) if family.mixture else ():
        experts = family.mixture.experts  # type: ignore[union-attr]
        found[f"{experts}.down_proj{ending}"] = [Piece(f"ffn_down_exps.{role}")]
        found[f"{experts}.gate_up_proj{ending}"] = [
            Piece(f"ffn_{name}_exps.{role}", partial(half, which))
            for which, name in enumerate(("gate", "up"))
        ]
    return found

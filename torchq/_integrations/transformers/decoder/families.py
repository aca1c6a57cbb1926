"""The families of decoders that can be fused, each described by how its blocks differ from Llama's.

    x = x + after_attention(attention_output(attend(attention_inputs(before_attention(x)))))
    x = x + after_mlp(mlp_output(activation(gate) * up)),  gate, up = mlp_inputs(before_mlp(x))

To add a family, add its entry. `checking.py` compares an entry with the model before it is used.
"""

from dataclasses import dataclass, replace

from torch.nn import Module


@dataclass(frozen=True)
class Mixture:
    """The paths of the parts of an MLP that is a mixture of experts."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    # The flag that says whether a token's weights sum to 1. Without one, they do.
    normalizes: str | None = None
    # GPT-OSS's gates alternate with their values, and have a limit and a sharpness.
    clamps: tuple[str, str] | None = None


@dataclass(frozen=True)
class Family:
    """The paths of a block's parts. A norm that the family lacks is None."""

    before_attention: str = "input_layernorm"
    attention_inputs: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str = "self_attn.o_proj"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    mlp_inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    activation: str = "mlp.act_fn"
    mlp_output: str = "mlp.down_proj"
    after_mlp: str | None = None
    # This takes the place of the MLP's parts, in each block that has its experts.
    mixture: Mixture | None = None
    # Each head's score for attending to nothing.
    sinks: str | None = None
    # What multiplies each update of the hidden state, and the decoder's own for its embeddings.
    update_scale: str | None = None
    embedding_scale: str | None = None
    # Whether the rotary embedding gives each angle once, and not for both halves of a head.
    has_half_angles: bool = False
    # The size of the sliding window, which may itself be None.
    window: str | None = None
    # The argument that the rotary embedding takes, if blocks differ in their angles.
    rotation: str | None = None
    # Each norm's attribute for its epsilon, and what it adds to its weight.
    epsilon: str = "variance_epsilon"
    norm_shift: float = 0.0
    # Attributes that must be None, because the kernels have nothing like them.
    absent: tuple[str, ...] = ()


_LLAMA = Family()
_MISTRAL = Family(window="self_attn.config.sliding_window")
_QWEN2 = Family(window="self_attn.sliding_window")
_QWEN3 = replace(_QWEN2, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
_GRANITE = Family(update_scale="residual_multiplier", embedding_scale="embedding_multiplier")

# By the name of the class that holds the blocks.
FAMILIES = {
    "LlamaModel": _LLAMA,
    "MistralModel": _MISTRAL,
    "Qwen2Model": _QWEN2,
    "Qwen3Model": _QWEN3,
    "Gemma3TextModel": replace(
        _QWEN3,
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
        rotation="self_attn.layer_type",
        epsilon="eps",
        norm_shift=1.0,
        absent=("self_attn.attn_logit_softcapping",),
    ),
    "Phi3Model": replace(
        _MISTRAL,
        attention_inputs=("self_attn.qkv_proj",),
        mlp_inputs=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
    ),
    "GraniteModel": _GRANITE,
    "MixtralModel": replace(_MISTRAL, mixture=Mixture()),
    "Qwen3MoeModel": replace(_QWEN3, mixture=Mixture(normalizes="mlp.gate.norm_topk_prob")),
    "GraniteMoeModel": replace(
        _GRANITE, mixture=Mixture("block_sparse_moe.router", "block_sparse_moe.experts")
    ),
    "GptOssModel": replace(
        _QWEN2,
        mixture=Mixture("mlp.router", clamps=("mlp.experts.limit", "mlp.experts.alpha")),
        sinks="self_attn.sinks",
        has_half_angles=True,
    ),
}


def family_of(module: Module) -> Family | None:
    """Returns None for a subclass or for remote code too, since either may compute anything."""
    is_builtin = type(module).__module__.startswith("transformers.models.")
    return FAMILIES.get(type(module).__name__) if is_builtin else None

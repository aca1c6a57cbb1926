"""Tiny models of the families whose GGUF files have settings or tensors of their own."""

import copy

import torch
import transformers as hf
from other_tools import VOCABULARY

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.08,
}
YARN = {
    "rope_type": "yarn",
    "factor": 128.0,
    "rope_theta": 500.0,
    "original_max_position_embeddings": 16,
}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_3_VL = {"head_dim": 48, "rope_parameters": PLAIN | {"mrope_section": [8, 8, 8]}}
QWEN_3_5 = {
    "head_dim": 48,
    "rope_parameters": PLAIN | {"mrope_section": [2, 2, 2], "partial_rotary_factor": 0.25},
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
GEMMA_4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 4.0,
}
GRANITE_4 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 96,
    "num_local_experts": 5,
    "residual_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
ATTENDING = GRANITE_4 | {"layer_types": ["full_attention"] * 4}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
ROTATING = {"position_embedding_type": "rope"}
DEEPSEEK = ROUTED | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "n_routed_experts": 12,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
FAMILIES = {
    "gemma2": (
        "Gemma2ForCausalLM",
        {
            "head_dim": 48,
            "query_pre_attn_scalar": 48,
            "sliding_window": 12,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        GEMMA_4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4_moe": (
        "Gemma4ForCausalLM",
        GEMMA_4
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        }
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "mistral3": (
        "Ministral3ForCausalLM",
        {
            "head_dim": 48,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
        },
    ),
    "smollm3": ("SmolLM3ForCausalLM", {"rope_parameters": PLAIN}),
    "olmo": ("OlmoForCausalLM", {"clip_qkv": 1.0}),
    "olmo2": ("Olmo2ForCausalLM", {"tie_word_embeddings": True}),
    "olmo3": (
        "Olmo3ForCausalLM",
        {
            "sliding_window": 12,
            "rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN},
        },
    ),
    "olmoe": (
        "OlmoeForCausalLM",
        {"num_key_value_heads": 4, "num_experts": 5, "num_experts_per_tok": 2},
    ),
    "gpt2": ("GPT2LMHeadModel", {"num_key_value_heads": None, "intermediate_size": None}),
    "lfm2": (
        "Lfm2ForCausalLM",
        {"full_attn_idxs": [2], "block_multiple_of": 32, "intermediate_size": 100},
    ),
    "granite4": ("GraniteMoeHybridForCausalLM", GRANITE_4),
    "granite4_dense": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_4 | DENSE | ROTATING | {"mamba_n_groups": 2},
    ),
    "granite4_attending": ("GraniteMoeHybridForCausalLM", ATTENDING | DENSE | ROTATING),
    "granite4_attending_unrotated": ("GraniteMoeHybridForCausalLM", ATTENDING | DENSE),
    "granite4_attending_moe": ("GraniteMoeHybridForCausalLM", ATTENDING | ROTATING),
    "deepseek2": ("DeepseekV2ForCausalLM", DEEPSEEK | {"q_lora_rank": None}),
    "deepseek3": ("DeepseekV3ForCausalLM", DEEPSEEK | {"n_group": 3, "topk_group": 1}),
    "qwen3_5": ("Qwen3_5ForCausalLM", QWEN_3_5),
    "qwen3_5_moe": (
        "Qwen3_5MoeForCausalLM",
        QWEN_3_5
        | ROUTED
        | {"num_experts": 5, "shared_expert_intermediate_size": 64, "intermediate_size": None},
    ),
}
TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 16, "initializer_range": 0.1}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128}
QWEN_TOWER = TOWER | {
    "depth": 3,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 64,
}
# Each has its language model's settings, its tower's, and those of the whole.
SEEING = {
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        QWEN_3_VL,
        QWEN_TOWER | {"deepstack_visual_indexes": [1]},
        {},
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        QWEN_3_VL | ROUTED | {"num_experts": 5},
        QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]},
        {},
    ),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", QWEN_3_5, QWEN_TOWER, {}),
    "idefics3": ("Idefics3ForConditionalGeneration", {"model_type": "llama"}, SIGLIP, {}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"head_dim": 32, "layer_types": GEMMA_4["layer_types"]},
        SIGLIP | {"vision_use_head": False},
        {"mm_tokens_per_image": 16},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        FAMILIES["mistral3"][1] | {"model_type": "ministral3"},
        SIGLIP | {"hidden_act": "silu"},
        {"multimodal_projector_bias": False},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        GEMMA_4,
        TOWER
        | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"head_dim": 32, "position_embedding_size": 64}
        | {"use_clipped_linears": True, "standardize": True},
        {},
    ),
    "lfm2_vl": (
        "Lfm2VlForConditionalGeneration",
        FAMILIES["lfm2"][1],
        TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "vision_use_head": False},
        {"projector_hidden_size": 96},
    ),
}


def _settings(own):
    return {
        key: x for key, x in copy.deepcopy(SIZES | own).items() if x is not None or key not in SIZES
    }


@torch.no_grad()
def with_no_trivial_part(model):
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith(("bias", "gate.weight", "projection_weight")):
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith("position_embedding_table"):
            tensor.normal_()
        elif name.endswith(("put_min", "put_max")):
            tensor.uniform_(1, 2).mul_(1 if name.endswith("max") else -1)
    return model.eval()


def build(family, **changes):
    name, own = FAMILIES[family]
    kind = getattr(hf, name)
    return with_no_trivial_part(kind(kind.config_class(**_settings(own | changes))))


def build_seeing(family):
    name, text, tower, whole = SEEING[family]
    kind = getattr(hf, name)
    config = kind.config_class(text_config=_settings(text), vision_config=dict(tower), **whole)
    return with_no_trivial_part(kind(config))

"""Tiny models of recent families, whose layers a server joins or keeps floating."""

import torch
import transformers as hf

SIZES = {
    "vocab_size": 61,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.04,
}
LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
SHARED = {"num_experts": 2, "num_experts_per_tok": 2}
SHARED |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
LINEAR |= {f"linear_num_{role}_heads": 2 for role in ("key", "value")}
LINEAR |= {f"linear_{role}_head_dim": 32 for role in ("key", "value")}
FAMILIES = {
    "mixtral": LOCAL,
    "phimoe": LOCAL,
    "granitemoe": LOCAL,
    "gpt_oss": LOCAL,
    "llama4_text": LOCAL | {"intermediate_size_mlp": 128},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED,
    "qwen3_next": LINEAR | SHARED,
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 2,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "head_dim": 32,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "vocab_size_per_layer_input": 61,
        "hidden_size_per_layer_input": 32,
    },
    "deepseek_v3": {
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
    },
}


def recent(family, dtype=torch.float32):
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

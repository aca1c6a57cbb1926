"""Tiny models of transformers, built from configs."""

import torch
import transformers as hf
from support import assert_same_bits
from tiny_models import quantized_names, tokens

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGES = {"image_size": 16, "patch_size": 8}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES | TEXT | {"tie_word_embeddings": True}),
    "untied": ("LlamaForCausalLM", SIZES | TEXT),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 1, "n_head": 2} | TEXT),
    "t5": ("T5ForConditionalGeneration", T5 | TEXT | {"decoder_start_token_id": 0}),
    "bert": ("BertForMaskedLM", SIZES | TEXT),
    "no_norm_weights": ("OlmoForCausalLM", SIZES | TEXT),
    "attention": ("SiglipVisionModel", SIZES | IMAGES),
    "vit": ("ViTForImageClassification", SIZES | IMAGES | {"num_labels": 40}),
    "resnet": ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [64], "depths": [1]}),
}


def build(name, **changes):
    kind, options = getattr(hf, MODELS[name][0]), MODELS[name][1] | changes
    return kind(kind.config_class(**options)).eval()


def enable_checkpointing(model):
    """transformers has renamed the method."""
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
    else:
        model.gradient_checkpointing_enable()


def batch_for(model):
    if model.main_input_name == "pixel_values":
        pixels = torch.arange(2 * 3 * 16 * 16).view(2, 3, 16, 16).sin()
        return {"pixel_values": pixels.to(model.dtype)}
    decoder = {"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {}
    return {"input_ids": tokens(), **decoder}


def output(model):
    return model(**batch_for(model))[0]


def matrices(model):
    return len({model.get_submodule(name).matrix for name in quantized_names(model)})


def assert_same_model(actual, expected):
    assert quantized_names(actual) == quantized_names(expected)
    assert matrices(actual) == matrices(expected)
    assert_same_bits(output(actual), output(expected))

"""Tiny models that GGUF can hold, and ways to write and to change their files."""

import gguf
import numpy
from other_tools import VOCABULARY, byte_tokenizer
from tiny_decoders import FAMILIES, floating

from torchq.transformers import export

PROMPT = (
    "Objects are Python's abstraction for data. All data in a program is represented by objects"
)
SIZES = {"intermediate_size": 64, "vocab_size": VOCABULARY}
# These take away what llama.cpp has no setting for.
CHANGES = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "phi3": {"sliding_window": None},
    "qwen2": {"layer_types": None, "use_sliding_window": False},
    "qwen3": {"num_attention_heads": 4},
    "gemma3": {"head_dim": 32, "final_logit_softcapping": 3.0},
    "qwen3_moe": {"moe_intermediate_size": 32, "mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"swiglu_limit": 7.0},
}
CHANGES["mistral"] |= {"head_dim": 64}
CHANGES["gpt_oss"] |= {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}}
OLD = {"original_max_position_embeddings": 256, "rope_theta": 500.0}
FACTORS = {"short_factor": [1 + n / 4 for n in range(16)], "long_factor": [9.0] * 16}
ROTARY = {
    "linear": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
    "yarn": {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.5, **OLD},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        **OLD,
    },
    "longrope": {"rope_type": "longrope", "factor": 8.0, **FACTORS, **OLD},
}
MODELS = {family: (family, {}) for family in FAMILIES}
MODELS |= {name: ("llama", {"rope_parameters": own}) for name, own in ROTARY.items()}
MODELS["yarn-with-another-ramp"] = (
    "llama",
    {"rope_parameters": ROTARY["yarn"] | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
)
MODELS["gpt_oss-yarn"] = ("gpt_oss", {"rope_parameters": ROTARY["yarn"]})
MODELS["not-causal"] = ("qwen3", {"is_causal": False})
MODELS["phi3-long"] = (
    "phi3",
    {
        "rope_parameters": ROTARY["longrope"] | {"partial_rotary_factor": 1.0},
        "partial_rotary_factor": 1.0,
        "original_max_position_embeddings": 256,
    },
)
MODELS["gemma3-linear"] = (
    "gemma3",
    {
        "rope_parameters": {
            "full_attention": ROTARY["linear"],
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        }
    },
)


def build(name="llama", **changes):
    family, own = MODELS[name]
    return floating(family, **SIZES | CHANGES.get(family, {}) | own | changes)


def written(model, folder, name="model", tokenizer=None):
    export(model, path := folder / f"{name}.gguf", "gguf", tokenizer=tokenizer or byte_tokenizer())
    return path


def edited(path, settings=(), tensors=()):
    """Copies a file by the gguf package alone, with changes. None removes a key or a tensor.

    A key that starts with a dot is the architecture's own.
    """
    reader = gguf.GGUFReader(path)
    values = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    name = values["general.architecture"]
    values |= {name * key.startswith(".") + key: value for key, value in dict(settings).items()}
    writer = gguf.GGUFWriter(path.with_name("edited.gguf"), values.pop("general.architecture"))
    for key, value in values.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for key, value in dict(tensors).items():
        if value is not None:
            writer.add_tensor(key, numpy.asarray(value, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("edited.gguf")


def tensors_in(path):
    """Returns each tensor's values, or its bytes if it is quantized."""
    return {each.name: each.data for each in gguf.GGUFReader(path).tensors}

"""Turns a config into GGUF's settings, and back.

Reading takes each key that it knows, and any that is left is refused. Writing reads its own
settings back, and refuses any attribute that doesn't return. So neither direction has a list of
what it lacks, and a setting that either library adds later is refused until it is known here.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from torchq._storage.formats.gguf import rotary
from torchq._storage.formats.gguf.architectures import Architecture
from torchq._storage.formats.gguf.family_settings import Shapes, head_dim, recurrent_blocks
from torchq._storage.formats.gguf.metadata import SHARED, Metadata
from torchq._storage.formats.notes import Notes

# llama.cpp computes nothing from these keys, for these architectures. The last two are groups,
# which describe a vision tower that has its own file.
_UNUSED_KEYS = (
    "attention.layer_norm_epsilon",
    "expert_shared_feed_forward_length",
    "rope.scaling.finetuned",
    "use_parallel_residual",
    "vision.",
    "mm.",
)
# These change nothing at these values, in a family that doesn't read them.
_NEUTRAL_KEYS = {
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "general.quantization_version": (2,),
    "general.type": ("model",),
    "pooling_type": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
    # Converters fill this from two attributes, of which one replaces the gain and one scales it.
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
}
# These attributes serve training or the caller, or go into the tensors or the tokenizer's keys.
_HARMLESS = re.compile(
    r"initializer_range|.*dropout|.*pdrop|router_(aux_loss_coef|jitter_noise)|pretraining_tp"
    r"|use_cache|output_router_logits|.*_token_id|tie_word_embeddings"
)
# These can say one thing in several ways, so their effect is compared.
_BY_EFFECT = re.compile(
    r".*window.*|layer_types|rope_parameters|.*max_position_embeddings|head_dim"
)
# transformers looks for these in any config, though no class declares them.
_UNDECLARED = {"is_causal": True, "attention_chunk_size": None, "num_kv_shared_layers": None}


def read(
    metadata: Metadata, architecture: Architecture, shapes: Shapes, factors: Mapping[str, Tensor]
) -> Any:
    """Returns the config. `shapes` has each tensor's, and `factors` the rotary tensors' values."""
    fields: dict[str, Any] = {a: metadata.integer(key) for key, a in architecture.integers.items()}
    fields["num_hidden_layers"], family = metadata.block_count, architecture.settings
    fields |= {attribute: metadata.real(key) for key, attribute in architecture.floats.items()}
    used, experts = (metadata.integer(key, 0) for key in ("expert_used_count", "expert_count"))
    if used > experts or bool(used) != bool(experts):
        raise ValueError(f"it uses {used} of its {experts} experts")
    if "token_embd.weight" not in shapes:
        raise ValueError("it has no 'token_embd.weight'")
    fields["vocab_size"] = metadata.choice("vocab_size", shapes["token_embd.weight"][0])
    fields["tie_word_embeddings"] = "output.weight" not in shapes
    if architecture.has_optional_biases:
        fields["attention_bias"] = "blk.0.attn_output.bias" in shapes
        fields["mlp_bias"] = "blk.0.ffn_down.bias" in shapes
    fields |= _read_heads(metadata, architecture) if family.has_usual_heads else {}
    own = family.read(metadata, fields, shapes)
    fields |= own
    if "sliding_window" not in own and architecture.head != "none":
        fields |= _read_mask(metadata, architecture)
    if family.has_usual_rotation:
        fields |= rotary.read(metadata, factors, architecture, fields["head_dim"])
        fields["rope_parameters"] |= own.get("rope_parameters", {})
    else:
        fields |= family.rotation(metadata, fields, factors)
    metadata.skip(_UNUSED_KEYS)
    for key, values in _NEUTRAL_KEYS.items():
        if metadata.is_unread(key):
            metadata.choice(key, *values)
    metadata.refuse_unread()
    fields |= {"architectures": [architecture.model_class], "dtype": torch.float32}
    # A class's default tokens are those of one published model.
    fields |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    try:
        config_class = getattr(transformers, architecture.decoder).config_class
        return config_class(**fields, **architecture.assumed)
    except StrictDataclassError as error:
        raise ValueError(str(error.__cause__ or error)) from error


def _read_heads(metadata: Metadata, architecture: Architecture) -> dict[str, int]:
    hidden, heads = metadata.integer("embedding_length"), metadata.integer("attention.head_count")
    if heads % (shared := metadata.integer("attention.head_count_kv", heads)):
        raise ValueError(f"its {shared} key-value heads don't divide its {heads} heads")
    if not (width := metadata.integer("attention.key_length", 0)) and hidden % heads:
        raise ValueError(f"its {heads} heads don't divide its width of {hidden}")
    width = width or hidden // heads
    if architecture.is_square and width * heads != hidden:
        raise ValueError(f"its {heads} heads of {width} don't make up its width of {hidden}")
    metadata.choice("attention.value_length", width)
    return {"num_key_value_heads": shared, "head_dim": width}


def _read_mask(metadata: Metadata, architecture: Architecture) -> dict[str, Any]:
    """Returns the attributes that say which tokens each token sees."""
    length = metadata.integer("context_length")
    window = metadata.integer("attention.sliding_window", 0)
    fields: dict[str, Any] = {}
    if architecture.window_period:
        key = "attention.sliding_window_pattern"
        if type(metadata.take(key, 0)) is list:
            slides = metadata.by_block(key, least=0)
        else:
            period = metadata.integer(key, architecture.window_period, 0)
            slides = [not period or (n + 1) % period for n in range(metadata.block_count)]
        fields["sliding_window"] = window or length
        fields["layer_types"] = [
            "sliding_attention" if window and each else "full_attention" for each in slides
        ]
    elif architecture.may_slide:
        fields["sliding_window"] = window or None
    elif 0 < window < length:
        raise ValueError(f"its attention.sliding_window is {window}, which its family lacks")
    if not metadata.choice("attention.causal", True, False):
        # transformers' window would reach both ways, and llama.cpp's would limit only the past.
        if 0 < window < length:
            raise ValueError("it has a sliding window, and its attention is not causal")
        fields["is_causal"] = False
    return fields


def written(
    decoder: Any, architecture: Architecture, notes: Notes
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the nearest settings that llama.cpp has, and any rotary factors. See `check`."""
    config, family = decoder.config, architecture.settings
    if config.is_heterogeneous and not family.has_unlike_blocks:
        raise ValueError("its per_layer_config makes its blocks differ")
    if architecture.is_hybrid and len(recurrent_blocks(config)) in (0, config.num_hidden_layers):
        raise ValueError("its blocks are all of one kind, and llama.cpp needs both in this family")
    own: dict[str, Any] = {}
    factors, length = family.rotary_factors(config), config.max_position_embeddings
    if family.has_usual_rotation and decoder.rotary_emb is not None:
        own, factors = rotary.written(decoder, architecture, notes)
        length = rotary.context_limit(config, notes)
    own |= {key: int(getattr(config, name)) for key, name in architecture.integers.items()}
    own |= {key: float(getattr(config, name)) for key, name in architecture.floats.items()}
    if family.has_usual_heads:
        own["attention.head_count_kv"] = config.num_key_value_heads
        own["attention.key_length"] = own["attention.value_length"] = head_dim(config)
    own |= {"block_count": config.num_hidden_layers, "vocab_size": config.vocab_size}
    own |= {"context_length": length} | family.written(decoder)
    if not getattr(config, "is_causal", True):
        own["attention.causal"] = False
    if architecture.window_period:
        own["attention.sliding_window"] = config.sliding_window or length
        kinds = [*config.layer_types, "full_attention"]
        own["attention.sliding_window_pattern"] = kinds.index("full_attention") + 1
    elif (
        window := min(_windows(config, length))
    ) < length and "attention.sliding_window" not in own:
        own["context_length"] = window
        notes.add(
            f"the context is {window} tokens and not {length}, since llama.cpp has no sliding "
            "window for this family"
        )
    settings = {
        k if k.startswith(SHARED) else f"{architecture.name}.{k}": x for k, x in own.items()
    }
    return settings | {"general.architecture": architecture.name}, factors


def _windows(config: Any, length: int) -> list[int]:
    """Returns how many tokens each block sees, in a context of this length."""
    window = min(getattr(config, "sliding_window", None) or length, length)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else length for kind in kinds]


def check(decoder: Any, returned: Any, architecture: Architecture) -> None:
    """Refuses a config that doesn't compute what the one that was read back from its file does."""
    config, length = decoder.config, returned.max_position_embeddings
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    declared = [field.name for field in dataclasses.fields(config) if field.name not in general]
    for name, default in (dict.fromkeys(declared) | _UNDECLARED).items():
        patterns = _HARMLESS, _BY_EFFECT, architecture.settings.by_effect
        if any(re.fullmatch(pattern, name) for pattern in patterns):
            continue
        values = (getattr(each, name, default) for each in (config, returned))
        ours, theirs = (list(each) if type(each) is tuple else each for each in values)
        if ours != theirs and (ours or theirs):
            raise ValueError(f"it has {name}={ours!r:.80}, where llama.cpp always has {theirs!r}")
    ours, theirs = ((_windows(each, length), recurrent_blocks(each)) for each in (config, returned))
    if ours != theirs:
        raise ValueError(f"its layer_types {config.layer_types} don't repeat at a fixed period")
    if getattr(decoder, "rotary_emb", None) is None:
        return
    try:
        angles = [rotary.rotations(decoder, each) for each in (config, returned)]
        torch.testing.assert_close(*angles, rtol=1e-5, atol=0)
    except AssertionError:
        cause = f"llama.cpp has no rotary scaling like {config.rope_parameters!r:.400} for it"
        raise ValueError(cause) from None

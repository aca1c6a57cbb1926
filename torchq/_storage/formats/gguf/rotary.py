"""Turns a config's rotary settings into GGUF's, and back."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchq._storage.formats.gguf.architectures import Architecture
from torchq._storage.formats.gguf.metadata import LEAST_FLOAT, MOST_FLOAT, Metadata
from torchq._storage.formats.notes import Notes

FACTORS, LONG, SHORT = (f"rope_{n}.weight" for n in ("freqs", "factors_long", "factors_short"))
_ORIGINAL, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
# This key is torchq's own. llama.cpp always rounds the ends of YaRN's ramp.
_TRUNCATES = "rope.scaling.yarn_truncate"
# These families read the key, in which DeepSeek's files have a tenth of `mscale_all_dim`.
_MULTIPLIER, _MULTIPLIER_UNITS = (
    "rope.scaling.yarn_log_multiplier",
    {"mistral3": 1, "deepseek2": 0.1},
)
_PARTLY_ROTATED = "phi3", "qwen35", "qwen35moe"


def _yarn_gain(factor: float, multiplier: float, architecture: Architecture) -> float:
    """llama.cpp multiplies the sines and cosines by this, beside any gain that the file gives."""
    growth = 0.1 * math.log(max(factor, 1))
    if multiplier and architecture.name == "deepseek2":
        return 1
    return (1 + growth) / (1 + multiplier * growth)


def rotations(decoder: Any, config: Any) -> dict[str, tuple[Tensor, float]]:
    """Returns the frequencies and the gain for short texts, by the prefix of a kind of block."""
    # The decoder's own frequencies may have been cast.
    with torch.device("cpu"):
        rotary = type(decoder.rotary_emb)(config)
    kinds = sorted(set(getattr(config, "layer_types", None) or ()))
    prefixes = [""] if hasattr(rotary, "inv_freq") else [f"{kind}_" for kind in kinds]
    return {
        prefix: (
            getattr(rotary, f"{prefix}inv_freq"),
            getattr(rotary, f"{prefix}attention_scaling"),
        )
        for prefix in prefixes
    }


def context_limit(config: Any, notes: Notes) -> int:
    """Returns the greatest context in which llama.cpp has the model's angles for every text."""
    own, length = _global_parameters(config), int(config.max_position_embeddings)
    if own["rope_type"] == "dynamic":
        notes.add(f"llama.cpp has no dynamic RoPE, so it differs beyond a context of {length}")
    if not _has_two_sets(own) or (original := own["original_max_position_embeddings"]) >= length:
        return length
    notes.add(
        f"the context is {original} tokens and not {length}, since in any longer one llama.cpp "
        "would use LongRoPE's long factors for short texts too"
    )
    return int(original)


def _global_parameters(config: Any) -> Any:
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _has_two_sets(own: Mapping[str, Any]) -> bool:
    return bool(own["rope_type"] == "longrope" and own["long_factor"] != own["short_factor"])


def written(
    decoder: Any, architecture: Architecture, notes: Notes
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the nearest settings and tensors that llama.cpp has. The caller checks them."""
    config, own = decoder.config, _global_parameters(decoder.config)
    frequencies, gain = next(iter(rotations(decoder, config).values()))
    kind, base, width = own["rope_type"], float(own["rope_theta"]), 2 * len(frequencies)
    settings: dict[str, Any] = {"rope.dimension_count": width, "rope.freq_base": base}
    if sliding := config.rope_parameters.get("sliding_attention"):
        settings["rope.freq_base_swa"] = float(sliding["rope_theta"])
    truncates = bool(own.get("truncate", True))
    is_usual = truncates and (own.get("beta_fast") or 32, own.get("beta_slow") or 1) == (32, 1)
    if kind in ("default", "dynamic"):
        return settings, {}
    if kind == "linear":
        return settings | {
            "rope.scaling.type": kind,
            "rope.scaling.factor": float(own["factor"]),
        }, {}
    if kind == "yarn" and (is_usual or not architecture.has_rope_factors):
        if not truncates:
            notes.add("llama.cpp rounds the ends of YaRN's ramp, so its angles drift on long texts")
        original = own["original_max_position_embeddings"]
        factor = float(own["factor"] or config.max_position_embeddings / original)
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": factor, _ORIGINAL: original}
        multiplier = 0
        if architecture.name in _MULTIPLIER_UNITS and (
            multiplier := own.get("mscale_all_dim") or 0
        ):
            settings[_MULTIPLIER] = float(multiplier * _MULTIPLIER_UNITS[architecture.name])
        settings[_GAIN] = gain / _yarn_gain(factor, multiplier, architecture)
        return settings | {_TRUNCATES: truncates}, {}
    if architecture.has_rope_factors and not _has_two_sets(own):
        unscaled = base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
        return settings | {_GAIN: float(gain)}, {FACTORS: (unscaled / frequencies).float()}
    if architecture.has_longrope and kind == "longrope":
        settings |= {"rope.scaling.type": kind, _GAIN: float(gain)}
        settings[_ORIGINAL] = own["original_max_position_embeddings"]
        sets = {LONG: own["long_factor"], SHORT: own["short_factor"]}
        return settings, {name: torch.tensor(each).float() for name, each in sets.items()}
    return settings, {}


def factor_names(architecture: Architecture) -> list[str]:
    usual = [FACTORS] * architecture.has_rope_factors + [LONG, SHORT] * architecture.has_longrope
    return [*usual, *architecture.settings.factor_names]


def read(
    metadata: Metadata, factors: Mapping[str, Tensor], architecture: Architecture, width: int
) -> dict[str, Any]:
    """Returns the arguments for the config of a model whose heads are of this width."""
    name, length = architecture.name, metadata.integer("context_length")
    base = metadata.real("rope.freq_base", 10_000, least=2)
    own: dict[str, Any] = {"rope_type": "default", "rope_theta": base}
    rotated = metadata.integer("rope.dimension_count", width)
    if rotated % 2 or rotated > width or (rotated < width and name not in _PARTLY_ROTATED):
        raise ValueError(f"it rotates {rotated} channels of a head's {width}")
    if rotated < width or name.startswith("qwen35"):
        # transformers rounds the product down.
        is_exact = int(width * (rotated / width)) == rotated
        own["partial_rotary_factor"] = (rotated if is_exact else rotated + 0.5) / width
    kind = metadata.choice("rope.scaling.type", "linear", "yarn", "longrope", "none")
    stated = [metadata.real(key, 0) for key in ("rope.scaling.factor", "rope.scale_linear")]
    factor = 1.0 if kind == "none" else stated[0] or stated[1] or 1.0
    gain, original = metadata.real(_GAIN, 1), metadata.integer(_ORIGINAL, 0) or length
    if kind == "yarn":
        if factors or name == "phi3":
            raise ValueError("it has YaRN where transformers takes only LongRoPE's factors")
        own |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        unit = _MULTIPLIER_UNITS.get(name)
        multiplier = round(metadata.real(_MULTIPLIER, 0) / unit, 6) if unit else 0
        own["attention_factor"] = gain * _yarn_gain(factor, multiplier, architecture)
        if name == "deepseek2":
            # llama.cpp would give such a gain to the channels that aren't rotated too.
            if not math.isclose(own["attention_factor"], 1, rel_tol=1e-6):
                raise ValueError(f"its YaRN has a gain of {own['attention_factor']:g}, and not 1")
            own["mscale_all_dim"] = multiplier
        own["truncate"] = metadata.choice(_TRUNCATES, name != "gpt-oss", name == "gpt-oss")
        own["beta_fast"] = metadata.real("rope.scaling.yarn_beta_fast", 32)
        own["beta_slow"] = metadata.real("rope.scaling.yarn_beta_slow", 1)
    elif factors or gain != 1 or (factor != 1 and name == "phi3"):
        # LongRoPE's form holds any fixed scaling too, such as Llama 3's.
        long, short = (factor * each for each in _factor_sets(factors, rotated // 2))
        own |= {"rope_type": "longrope", "attention_factor": gain, "factor": length / original}
        own |= {"long_factor": long.tolist(), "short_factor": short.tolist()}
        own["original_max_position_embeddings"] = original
    elif factor != 1:
        own |= {"rope_type": "linear", "factor": factor}
    if name == "gemma3":
        # llama.cpp would give the gain to the sliding windows too.
        metadata.choice(_GAIN, 1)
        base = metadata.real("rope.freq_base_swa", 10_000, least=2)
        sliding = {"rope_type": "default", "rope_theta": base}
        own = {"full_attention": own, "sliding_attention": sliding}
    if architecture.decoder == "Olmo3Model":
        sliding = {"rope_type": "default", "rope_theta": base}
        own = {"full_attention": own, "sliding_attention": sliding}
    metadata.choice("rope.freq_base_swa", base)
    beside = {"original_max_position_embeddings": original} if name == "phi3" else {}
    return {"rope_parameters": own, **beside}


def _factor_sets(factors: Mapping[str, Tensor], count: int) -> list[Tensor]:
    """Returns the factors for long texts, and those for short ones."""
    if factors.keys() not in (set(), {FACTORS}, {LONG, SHORT}):
        raise ValueError(f"its rotary factors are {sorted(factors)}, not one set or a pair")
    for name, each in factors.items():
        if each.shape != (count,) or not ((each >= LEAST_FLOAT) & (each <= MOST_FLOAT)).all():
            raise ValueError(f"its {name} is not {count} positive and finite factors")
    both = factors.get(FACTORS, torch.ones(count))
    return [factors.get(name, both).float() for name in (LONG, SHORT)]

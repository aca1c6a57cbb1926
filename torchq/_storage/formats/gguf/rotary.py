"""Turns a config's rotary settings into GGUF's, and back."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchq._storage.formats.gguf.architectures import Architecture, head_width

FREQUENCIES, LONG, SHORT = (f"rope_{n}.weight" for n in ("freqs", "factors_long", "factors_short"))
_ORIGINAL, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_TRUNCATES = "rope.scaling.yarn_truncate"


def _yarn_gain(factor: float) -> float:
    """llama.cpp multiplies the sines and cosines by this, beside any gain that the file gives."""
    return 1 + 0.1 * math.log(max(factor, 1))


def written(decoder: Any, architecture: Architecture) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the settings and the tensors. If llama.cpp has none such, it raises an error."""
    config = decoder.config
    own = config.rope_parameters.get("full_attention", config.rope_parameters)
    sliding = config.rope_parameters.get("sliding_attention")
    # The model's own frequencies may have been cast.
    with torch.device("cpu"):
        rotary = type(decoder.rotary_emb)(config)
    gain = getattr(rotary, f"{'full_attention_' * bool(sliding)}attention_scaling", 1.0)
    width = int(head_width(config) * own.get("partial_rotary_factor", 1))
    settings = {"rope.dimension_count": width, "rope.freq_base": float(own["rope_theta"])}
    kind, tensors = own.get("rope_type", "default"), {}
    more: dict[str, Any] = {}
    if sliding:
        more["rope.freq_base_swa"] = float(sliding["rope_theta"])
    usual_betas = (own.get("beta_fast") or 32, own.get("beta_slow") or 1) == (32, 1)
    if sliding and sliding.get("rope_type", "default") != "default":
        raise ValueError("torchq: llama.cpp can't scale the rotary angles of sliding windows")
    if kind == "linear" or (kind == "yarn" and usual_betas):
        more |= {"rope.scaling.type": kind, "rope.scaling.factor": float(own["factor"])}
        if kind == "yarn":
            more[_ORIGINAL] = own["original_max_position_embeddings"]
            more[_GAIN] = gain / _yarn_gain(own["factor"])
            more[_TRUNCATES] = bool(own.get("truncate", True))
    elif kind == "llama3" and kind in architecture.frequency_factors:
        unscaled = own["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
        tensors[FREQUENCIES] = (unscaled / rotary.inv_freq).float()
    elif kind == "longrope" and kind in architecture.frequency_factors:
        more |= {"rope.scaling.type": kind, _GAIN: float(gain)}
        more[_ORIGINAL] = own["original_max_position_embeddings"]
        for name, key in ((LONG, "long_factor"), (SHORT, "short_factor")):
            tensors[name] = torch.tensor(own[key], dtype=torch.float32)
    # Dynamic scaling starts only beyond the context's length.
    elif kind not in ("default", "dynamic"):
        raise ValueError(
            f"torchq: llama.cpp's {architecture.name} has no rotary scaling like {own}"
        )
    return settings | more, tensors


def read(
    settings: Mapping[str, Any], factors: Mapping[str, Tensor], name: str, width: int
) -> dict[str, Any]:
    """Returns the arguments for the config of this architecture, whose heads are of this width."""
    own: dict[str, Any] = {"rope_type": "default"}
    own["rope_theta"] = float(settings.get("rope.freq_base", 10_000))
    if (rotated := settings.get("rope.dimension_count", width)) != width:
        if name != "phi3":
            raise ValueError(f"it rotates {rotated} channels of a head's {width}")
        own["partial_rotary_factor"] = rotated / width
    if any(each.shape != (rotated // 2,) for each in factors.values()):
        raise ValueError(f"it should have {rotated // 2} rotary factors")
    kind, gain = settings.get("rope.scaling.type", "linear"), float(settings.get(_GAIN, 1))
    factor = float(settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1)
    length = settings["context_length"]
    original = {"original_max_position_embeddings": settings.get(_ORIGINAL, length)}
    if factors:
        # Llama 3's scaling is stored as its factors, which LongRoPE's form can hold.
        long, short = (factors.get(FREQUENCIES, factors.get(n)) for n in (LONG, SHORT))
        if long is None or short is None:
            raise ValueError("it has only one of its two sets of rotary factors")
        own |= {"rope_type": "longrope", "attention_factor": gain, **original}
        own |= {"long_factor": long.tolist(), "short_factor": short.tolist()}
        own["factor"] = length / original["original_max_position_embeddings"]
    elif kind == "yarn":
        own |= {"rope_type": kind, "factor": factor, **original}
        own["attention_factor"] = gain * _yarn_gain(factor)
        own["truncate"] = settings.get(_TRUNCATES, name != "gpt-oss")
    elif kind == "linear" and factor != 1:
        own |= {"rope_type": kind, "factor": factor}
    if name == "gemma3":
        base = float(settings.get("rope.freq_base_swa", 10_000))
        own = {
            "full_attention": own,
            "sliding_attention": {"rope_type": "default", "rope_theta": base},
        }
    return {"rope_parameters": own} | (original if name == "phi3" else {})

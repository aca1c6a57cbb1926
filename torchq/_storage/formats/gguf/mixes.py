"""llama.cpp's names for a mix of types, such as Q4_K_M, and the type that each gives a tensor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import gguf
import torch

from torchq._recipes import Weights
from torchq._storage.formats.gguf.blocks import width_of
from torchq._storage.formats.gguf.parameters import Piece

WEIGHTS = {
    **{
        kind: Weights(kind.lower(), search=True)
        for kind in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL")
    },
    **{
        f"Q{bits}_{offsets}": Weights(
            f"{'u' * offsets}int{bits}", 32, bool(offsets), torch.float16, True
        )
        for bits in (4, 5)
        for offsets in (0, 1)
    },
    "Q8_0": Weights("int8", block_size=32, scale_dtype=torch.float16),
    "MXFP4": Weights("mxfp4"),
    "NVFP4": Weights("nvfp4", search=True),
}
# The time that llama.cpp takes over a weight, for one token and for a prompt, on two cores of a
# Zen 5. It rearranges the types that decode fastest as it loads them.
TIMES = {
    "Q2_K": (2.9, 12.7),
    "Q3_K": (6.5, 6.1),
    "IQ4_XS": (6.5, 5.2),
    "Q4_K": (3.7, 9.6),
    "Q5_K": (7.7, 5.5),
    "Q6_K": (5.4, 6.2),
    "Q4_0": (3.7, 8.1),
    "IQ4_NL": (3.7, 8.3),
    "Q4_1": (7.4, 37.0),
    "Q5_0": (7.1, 20.0),
    "Q5_1": (8.3, 41.0),
    "Q8_0": (7.4, 15.4),
}
# What takes a type's place in rows that are no multiple of 256.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def full_name(name: str) -> str:
    return _ALIASES.get(name, name)


def main_type(name: str) -> str:
    return re.sub(r"_[SML]$", "", name)


def bytes_of(kind: str, weights: int) -> int:
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return int(weights // width * size)


@dataclass(frozen=True)
class Traits:
    """All that llama.cpp's rules ask of a model. `sharing` is the heads for each key-value head."""

    blocks: int
    sharing: int
    experts: int
    is_tied: bool


def usual_types(name: str, pieces: Sequence[Piece], traits: Traits) -> dict[str, str]:
    """Returns each matrix's type, by its name. Where an importance matrix matters, the smaller."""
    values = [p.name for p in pieces if re.search(r"attn_(v|qkv|kv_b)\.", p.name)]
    found = {}
    for piece in pieces:
        kind = main_type(name)
        if piece.name == ("token_embd.weight" if traits.is_tied else "output.weight") or (
            traits.is_tied and "token_embd" in piece.name
        ):
            kind = "Q8_0" if kind == "Q8_0" else "Q6_K"
        elif piece.name in values:
            kind = _for_values(name, values.index(piece.name), len(values), traits) or kind
        elif "ffn_down" in piece.name:
            kind = _for_down(name, int(piece.name.split(".")[1]), traits.blocks) or kind
        elif "attn_k." in piece.name and traits.experts == 8:
            kind = "Q8_0"
        elif "attn_output" in piece.name:
            kind = _for_output(name, traits) or kind
        found[piece.name] = (
            _FALLBACKS.get(kind, "IQ4_NL") if piece.shape[-1] % width_of(kind) else kind
        )
    return found


def _is_favoured(index: int, count: int) -> bool:
    """The first and last eighths get more bits, and so does every third of the others."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _for_values(name: str, index: int, count: int, traits: Traits) -> str | None:
    if traits.experts == 8:
        return "Q8_0"
    is_shared, wider = traits.sharing >= 4, "Q6_K" if _is_favoured(index, count) else None
    return {
        "Q2_K": "Q4_K" if is_shared else "Q3_K",
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), wider),
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if is_shared else None),
    }.get(name)


def _for_down(name: str, block: int, count: int) -> str | None:
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if block < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if block < count // 8 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(block, count) else None),
    }.get(name)


def _for_output(name: str, traits: Traits) -> str | None:
    if traits.experts == 8:
        is_raised = name in ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
        return "Q5_K" if is_raised else None
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(name)

"""GGUF's types of block, to and from codes.

Each type is a table that says where the bits of its codes and parameters lie. Reading and writing
both follow it.
"""

from dataclasses import replace
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from torchq._qtypes import find_qtype
from torchq._storage.formats.codes import Codes, held_exactly, stacked
from torchq._tensor.k_quants import joined_counts, split_counts


class _Bits(NamedTuple):
    """Some bytes of a block, which hold `bits` of each entry of an array, from bit `shift` up.

    Each run of bytes gives an entry from the low end of every byte, then the next, and so on.
    """

    array: str
    size: int
    bits: int = 8
    run: int = 1
    shift: int = 0


_SCALE, _OFFSET, _NIBBLES = _Bits("scale", 2), _Bits("offset", 2), _Bits("codes", 16, 4, 16)
_FIFTH_BITS = _Bits("codes", 4, 1, 1, 4)
_FACTOR, _FACTORS, _SIX_BITS = _Bits("factors", 2), _Bits("factors", 4), _Bits("counts", 12)
_LAYOUTS = {
    "Q4_0": (_SCALE, _NIBBLES),
    "Q4_1": (_SCALE, _OFFSET, _NIBBLES),
    "Q5_0": (_SCALE, _FIFTH_BITS, _NIBBLES),
    "Q5_1": (_SCALE, _OFFSET, _FIFTH_BITS, _NIBBLES),
    "Q8_0": (_SCALE, _Bits("codes", 32)),
    "IQ4_NL": (_SCALE, _NIBBLES),
    "IQ4_XS": (
        _FACTOR,
        _Bits("counts", 2, 2, 1, 4),
        _Bits("counts", 4, 4, 1),
        _Bits("codes", 128, 4, 16),
    ),
    "Q2_K": (_Bits("counts", 16), _Bits("codes", 64, 2, 32), _FACTORS),
    "Q3_K": (
        _Bits("codes", 32, 1, 32, 2),
        _Bits("codes", 64, 2, 32),
        _Bits("counts", 8, 4, 8),
        _Bits("counts", 4, 2, 4, 4),
        _FACTOR,
    ),
    "Q4_K": (_FACTORS, _SIX_BITS, _Bits("codes", 128, 4, 32)),
    "Q5_K": (_FACTORS, _SIX_BITS, _Bits("codes", 32, 1, 32, 4), _Bits("codes", 128, 4, 32)),
    "Q6_K": (
        _Bits("codes", 128, 4, 64),
        _Bits("codes", 64, 2, 32, 4),
        _Bits("counts", 16),
        _FACTOR,
    ),
    "MXFP4": (_Bits("scale", 1), _NIBBLES),
    "NVFP4": (_Bits("scale", 4), _Bits("codes", 32, 4, 8)),
}
# These types look their codes up in grids, or are ternary. Each has the bits of the integers that
# hold it, how many weights share a scale, and the levels that a block's greatest weight may have.
_GRIDS = {
    "IQ1_S": (5, 32, (9, 7, 1)),
    "IQ1_M": (5, 16, (9, 7, 1)),
    "IQ2_XXS": (8, 32, (43, 25, 8)),
    "IQ2_XS": (8, 16, (43, 25, 8)),
    "IQ2_S": (8, 16, (43, 25, 8)),
    "IQ3_XXS": (6, 32, (31, 26, 22, 18, 14, 10, 6, 2)),
    "IQ3_S": (5, 32, (15, 13, 11, 9, 7, 5, 3, 1)),
    "TQ1_0": (2, 256, (1,)),
    "TQ2_0": (3, 256, (1, 2)),
}
WRITTEN, READ = tuple(_LAYOUTS), (*_LAYOUTS, *_GRIDS)
_BLOCKS_AT_ONCE = 1 << 13


def width_of(kind: str) -> int:
    """Returns how many weights a block of this type holds."""
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0])


def _arrays(kind: str, blocks: Tensor) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    layout = _LAYOUTS[kind]
    for part, data in zip(layout, blocks.split([each.size for each in layout], 1), strict=True):
        shifts = torch.arange(0, 8, part.bits, dtype=torch.uint8)[:, None]
        entries = data.unflatten(1, (-1, 1, part.run)) >> shifts
        entries = entries.bitwise_and_((1 << part.bits) - 1).flatten(1)
        entries <<= part.shift
        found[part.array] = entries.bitwise_or_(found.get(part.array, 0))
    return found


def _blocks(kind: str, arrays: dict[str, Tensor], count: int) -> Tensor:
    """Undoes `_arrays`."""
    parts = []
    for part in _LAYOUTS[kind]:
        entries = arrays[part.array].contiguous().view(torch.uint8).view(count, -1)
        entries = (entries >> part.shift & (1 << part.bits) - 1).view(
            count, -1, 8 // part.bits, part.run
        )
        entries <<= torch.arange(0, 8, part.bits, dtype=torch.uint8)[:, None]
        parts.append(entries.sum(2, dtype=torch.uint8).flatten(1))
    return torch.cat(parts, 1)


def _read_counts(kind: str, stored: Tensor) -> Tensor:
    own = find_qtype(kind.lower()).k_quant
    assert own is not None
    if kind in ("Q4_K", "Q5_K"):
        # The last four of each are a nibble, and the two bits that the first four leave free.
        steps, drops, both = stored.split(4, 1)
        steps = torch.cat([steps & 63, both & 15 | steps >> 6 << 4], 1)
        drops = torch.cat([drops & 63, both >> 4 | drops >> 6 << 4], 1)
        return joined_counts(steps, drops, own)
    return stored if kind == "Q2_K" else stored.view(torch.int8) - (0 if kind == "Q6_K" else 32)


def _written_counts(kind: str, counts: Tensor) -> Tensor:
    """Undoes `_read_counts`, given a row for each super-block."""
    own = find_qtype(kind.lower()).k_quant
    assert own is not None
    each = split_counts(counts, own) if own.factors == 2 else [counts]
    if not all(own.steps[0] <= int(x.min()) and int(x.max()) <= own.steps[-1] for x in each):
        raise ValueError(f"its scales are beyond {kind}'s")
    if kind in ("Q4_K", "Q5_K"):
        (steps, late_steps), (drops, late_drops) = (x.to(torch.uint8).split(4, 1) for x in each)
        both = late_steps & 15 | late_drops << 4
        return torch.cat([steps | late_steps >> 4 << 6, drops | late_drops >> 4 << 6, both], 1)
    return counts + (0 if kind in ("Q2_K", "Q6_K") else 32)


def decode(kind: str, blocks: Tensor, rows: int) -> Codes:
    """Takes a row of bytes for each block. NVFP4 gets a tensor scale of 1."""
    if kind in _GRIDS:
        found = stacked([_from_grids(kind, some) for some in blocks.split(_BLOCKS_AT_ONCE)])
    else:
        found = _from_arrays(kind, _arrays(kind, blocks))
    found = found.map_parameters(lambda parameter: parameter.reshape(rows, -1))
    return replace(found, codes=found.codes.reshape(rows, -1))


def _from_arrays(kind: str, arrays: dict[str, Tensor]) -> Codes:
    codes = arrays["codes"]
    if "counts" in arrays:
        counts, factors = _read_counts(kind, arrays["counts"]), arrays["factors"].view(torch.half)
        size = codes.shape[1] // counts.shape[1]
        return Codes(kind.lower(), codes, counts, size, tensor_scale=factors)
    if kind == "MXFP4":
        return Codes("mxfp4", codes, arrays["scale"], 32)
    if kind == "NVFP4":
        # llama.cpp ignores the sign, and takes NaN for zero.
        scale = arrays["scale"].masked_fill(arrays["scale"] == 127, 0) & 127
        return Codes("nvfp4", codes, scale, 16, tensor_scale=torch.ones(()))
    scale = arrays["scale"].view(torch.half)
    if kind == "IQ4_NL":
        return Codes("iq4_nl", codes, scale, 32)
    if "offset" in arrays:
        return Codes(f"uint{kind[1]}", codes, scale, 32, offset=arrays["offset"].view(torch.half))
    bits = int(kind[1])
    return Codes.integers(codes.add_(128) if bits == 8 else codes, bits, scale, 32, 1 << bits - 1)


def _from_grids(kind: str, blocks: Tensor) -> Codes:
    """Has gguf decode the blocks, and finds the scale by which each is small integers."""
    bits, size, tops = _GRIDS[kind]
    decoded = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[kind])
    values = torch.from_numpy(decoded).view(-1, size)
    greatest = values.abs().amax(1, keepdim=True)
    if not greatest.isfinite().all():
        raise ValueError("it has a scale that is not finite")
    scale, left = torch.ones_like(greatest), greatest[:, 0].nonzero()[:, 0]
    for top in tops:
        scale[left] = guess = greatest[left] / top
        left = left[((values[left] / guess).round_().mul_(guess) != values[left]).any(1)]
    if len(left):
        raise ValueError(f"its {kind} blocks decode to other levels than torchq knows")
    codes = (values / scale).round_().add_(1 << bits - 1).to(torch.uint8).view(len(blocks), -1)
    return Codes.integers(codes, bits, scale.view(len(blocks), -1), size, 1 << bits - 1)


def in_one_type(parts: list[Codes]) -> list[Codes]:
    """Widens the parts of one matrix, if they differ in type."""
    if len({(part.qtype, part.block_size, part.offset is None) for part in parts}) == 1:
        return parts
    parts = [part.plain() for part in parts]
    if not all(find_qtype(part.qtype).is_integer for part in parts):
        return parts
    size, bits = min(part.block_size for part in parts), max(part.bits for part in parts)
    has_offsets = any(part.offset is not None for part in parts)

    def widened(part: Codes) -> Codes:
        part = part.in_blocks_of(size)
        part = replace(part, qtype=f"uint{bits}", scale=part.scale.float())
        if not has_offsets or part.zero_point is None:
            return part
        return replace(part, zero_point=None, offset=-part.scale * part.zero_point)

    return list(map(widened, parts))


def encode(matrix: Codes) -> tuple[str, Tensor]:
    """Returns the smallest type that holds the same values, and each row's bytes.

    If there is none, the error's message is the cause. NVFP4's tensor scale is left to the caller.
    """
    qtype, (rows, columns) = find_qtype(matrix.qtype), matrix.codes.shape
    if qtype.k_quant or qtype.name in ("mxfp4", "nvfp4"):
        kind, arrays = qtype.name.upper(), {"codes": matrix.codes, "scale": matrix.scale}
    elif not qtype.is_integer:
        raise ValueError(f"it is {matrix.qtype}")
    elif matrix.block_size % 32:
        raise ValueError(f"it has blocks of {matrix.block_size}")
    else:
        kind, arrays = _integer_arrays(matrix.in_blocks_of(32))
    if columns % (width := width_of(kind)):
        raise ValueError(f"its rows are not whole blocks of {width}")
    count = rows * columns // width
    if qtype.k_quant and matrix.tensor_scale is not None:
        arrays["counts"] = _written_counts(kind, matrix.scale.reshape(count, -1))
        arrays["factors"] = matrix.tensor_scale
    return kind, _blocks(kind, arrays, count).view(rows, -1)


def _integer_arrays(matrix: Codes) -> tuple[str, dict[str, Tensor]]:
    middle, bits = 1 << matrix.bits - 1, next(b for b in (4, 5, 8) if b >= matrix.bits)
    if matrix.zero_point is not None:
        matrix = matrix.mirrored(matrix.zero_point == middle - 1)
    codes, parameters = matrix.codes, {"scale": matrix.scale}
    if matrix.is_symmetric:
        codes = codes + ((1 << bits - 1) - middle)
    elif bits == 8:
        raise ValueError(f"its {matrix.bits} bits are not symmetric")
    elif matrix.offset is not None:
        parameters["offset"] = matrix.offset
    else:
        parameters["offset"] = -matrix.scale.double() * matrix.zero_point  # type: ignore[operator]
    if not all(held_exactly(each, torch.float16) for each in parameters.values()):
        raise ValueError("float16 would round its scales or offsets")
    arrays = {name: each.half() for name, each in parameters.items()}
    return f"Q{bits}_{len(parameters) - 1}", arrays | {"codes": codes - 128 if bits == 8 else codes}

"""GGUF's types of block, to and from codes.

Each type is a row of fields. In the comments, a number after a name is that field's bytes.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from torchq._storage.formats.codes import Codes, held_exactly

# IQ4_NL's and IQ4_XS's levels. Their codes become these, in 8 bits.
_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes gives a field from the low end of every byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    shifted: Tensor = data.unflatten(1, (-1, 1, run)) >> shifts
    return shifted.bitwise_and_((1 << bits) - 1).flatten(1)


def _bytes(fields: Tensor, bits: int, run: int) -> Tensor:
    """Undoes `_fields`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    shifted: Tensor = fields.unflatten(1, (-1, 8 // bits, run)) << shifts
    return shifted.sum(2, dtype=torch.uint8).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _plain(bits: int, *, has_offset: bool) -> Callable[[Tensor], Codes]:
    """Scale 2, perhaps offset 2, perhaps fifth bits 4, and low bits 16."""

    def read(data: Tensor) -> Codes:
        scale, codes = _half(data[:, :2]), _fields(data[:, -16:], 4, 16)
        if bits == 5:
            codes |= _fields(data[:, -20:-16], 1, 1) << 4
        if has_offset:
            return Codes(f"uint{bits}", codes, scale, 32, offset=_half(data[:, 2:4]))
        return Codes.integers(codes, bits, scale, 32, 1 << bits - 1)

    return read


def _q8_0(data: Tensor) -> Codes:
    return Codes.integers(data[:, 2:] + 128, 8, _half(data[:, :2]), 32, 128)


def _levels(indices: Tensor, scale: Tensor) -> Codes:
    """A negative scale goes into the codes, so that they stay symmetric."""
    table = torch.tensor(_LEVELS, dtype=torch.int8)
    signed = torch.cat([table[rows.int()] for rows in indices.split(1 << 14)])
    signed *= scale.sign().to(torch.int8).repeat_interleave(32, 1)
    return Codes.integers(signed.view(torch.uint8) + 128, 8, scale.abs(), 32, 128)


def _iq4_nl(data: Tensor) -> Codes:
    return _levels(_fields(data[:, 2:], 4, 16), _half(data[:, :2]))


def _iq4_xs(data: Tensor) -> Codes:
    factor, high, low, indices = data.split([2, 2, 4, 128], 1)
    steps = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
    return _levels(_fields(indices, 4, 16), _half(factor).float() * (steps.float() - 32))


def _q2_k(data: Tensor) -> Codes:
    both, codes, factors = data.split([16, 64, 4], 1)
    step, drop = _half(factors).float().split(1, 1)
    return Codes("uint2", _fields(codes, 2, 32), step * (both & 15), 16, offset=-drop * (both >> 4))


def _q3_k(data: Tensor) -> Codes:
    high, low, low_steps, high_steps, factor = data.split([32, 64, 8, 4, 2], 1)
    steps = _fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    return Codes.integers(codes, 3, _half(factor).float() * (steps.float() - 32), 16, 4)


def _k(bits: int) -> Callable[[Tensor], Codes]:
    """Two factors 4, eight six-bit scales and offsets 12, perhaps fifth bits 32, low bits 128."""

    def read(data: Tensor) -> Codes:
        codes = _fields(data[:, -128:], 4, 32)
        if bits == 5:
            codes |= _fields(data[:, 16:48], 1, 32) << 4
        step, drop = _half(data[:, :4]).float().split(1, 1)
        steps, drops, both = data[:, 4:16].split(4, 1)
        steps = torch.cat([steps & 63, both & 15 | steps >> 6 << 4], 1)
        drops = torch.cat([drops & 63, both >> 4 | drops >> 6 << 4], 1)
        return Codes(f"uint{bits}", codes, step * steps, 32, offset=-drop * drops)

    return read


def _q6_k(data: Tensor) -> Codes:
    low, high, steps, factor = data.split([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64).bitwise_or_(_fields(high, 2, 32) << 4)
    return Codes.integers(codes, 6, _half(factor).float() * steps.view(torch.int8), 16, 32)


def _mxfp4(data: Tensor) -> Codes:
    return Codes("mxfp4", _fields(data[:, 1:], 4, 16), data[:, :1], 32)


# Each takes a row of bytes for each block, and gives a row of codes for each.
READERS: dict[str, Callable[[Tensor], Codes]] = {
    **{f"Q{bits}_{n}": _plain(bits, has_offset=bool(n)) for bits in (4, 5) for n in (0, 1)},
    "Q8_0": _q8_0,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _k(4),
    "Q5_K": _k(5),
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
}


def decode(kind: str, blocks: Tensor, rows: int) -> Codes:
    found = READERS[kind](blocks).map_parameters(lambda parameter: parameter.reshape(rows, -1))
    return replace(found, codes=found.codes.reshape(rows, -1))


def encode(matrix: Codes) -> tuple[str, Tensor]:
    """Returns the smallest type that holds the same values, and each row's bytes.

    If there is none, the error's message is the cause.
    """
    if matrix.block_size % 32:
        raise ValueError(f"it has blocks of {matrix.block_size}")
    rows, matrix = len(matrix.codes), matrix.in_blocks_of(32)
    if matrix.qtype == "mxfp4":
        kind, fields = "MXFP4", [matrix.scale, _bytes(matrix.codes, 4, 16)]
    elif matrix.qtype.startswith("uint"):
        kind, fields = _integer_fields(matrix)
    else:
        raise ValueError(f"it is {matrix.qtype}")
    blocks = matrix.scale.numel()
    return kind, torch.cat([field.reshape(blocks, -1) for field in fields], 1).view(rows, -1)


def _integer_fields(matrix: Codes) -> tuple[str, list[Tensor]]:
    middle, bits = 1 << matrix.bits - 1, next(b for b in (4, 5, 8) if b >= matrix.bits)
    if matrix.zero_point is not None:
        matrix = matrix.mirrored(matrix.zero_point == middle - 1)
    codes, parameters = matrix.codes, [matrix.scale]
    if matrix.is_symmetric:
        codes = codes + ((1 << bits - 1) - middle)
    elif bits == 8:
        raise ValueError(f"its {matrix.bits} bits are not symmetric")
    elif matrix.offset is not None:
        parameters.append(matrix.offset)
    else:
        parameters.append(-matrix.scale.double() * matrix.zero_point)  # type: ignore[operator]
    if not all(held_exactly(each, torch.float16) for each in parameters):
        raise ValueError("float16 would round its scales or offsets")
    fields = [each.half().contiguous().view(torch.uint8) for each in parameters]
    if bits == 5:
        fields.append(_bytes(codes >> 4, 1, 1))
    fields.append(codes - 128 if bits == 8 else _bytes(codes & 15, 4, 16))
    return f"Q{bits}_{len(parameters) - 1}", fields

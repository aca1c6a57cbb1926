"""Rearranges codes together with their blocks. Callers have checked the arguments."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchq._tensor import grid as grids
from torchq._tensor.grid import BlockGrid, NotQuantizedError, Parameters, replaced
from torchq._tensor.scheme import WHOLE
from torchq._tensor.stored import Stored


def narrow(stored: Stored, dim: int, start: int, length: int, step: int = 1) -> Stored:
    grid, end = stored.grid.slice(dim, start, length, step), start + length * step
    if dim != stored.packed_dim:
        return stored.with_storage(
            _slice(stored.codes, dim, start, end, step), grid, stored.packed_dim
        )
    bits = stored.qtype.bits
    # Start from the nearest earlier code that begins a byte.
    skipped = start % (8 // math.gcd(bits, 8))
    first, end = start - skipped, min(end, stored.size[dim])
    codes = _slice(stored.codes, dim, first * bits // 8, (end * bits + 7) // 8)
    if skipped == 0 and step == 1:
        return stored.with_storage(codes, grid, dim)
    covering = replace(stored, codes=codes, size=replaced(stored.size, dim, end - first))
    return stored.with_codes(_slice(covering.unpack(), dim, skipped, None, step), grid, dim)


def select(stored: Stored, dim: int, index: int) -> Stored:
    return reshape(narrow(stored, dim, index, 1), replaced(stored.size, dim))


def index_select(stored: Stored, dim: int, index: Tensor) -> Stored:
    # The codes are selected before the parameters, so that a bad index gets torch's own error.
    if dim == stored.packed_dim:
        codes = stored.unpack().index_select(dim, index)
        return stored.with_codes(codes, stored.grid.index_select(dim, index), dim)
    codes = grids.index_select(stored.codes, dim, index)
    return stored.with_storage(codes, stored.grid.index_select(dim, index), stored.packed_dim)


def reshape(stored: Stored, size: Sequence[int]) -> Stored:
    grid, packed_dim, bits = stored.grid.reshape(size), stored.packed_dim, stored.qtype.bits
    if packed_dim is not None and 0 not in size:
        # Bytes can stay as they are if the lines keep their length, or have no padding.
        length, after = stored.size[packed_dim], math.prod(stored.size[packed_dim + 1 :])
        for dim, n in enumerate(size):
            same_lines = n == length or n * bits % 8 == length * bits % 8 == 0
            if math.prod(size[dim + 1 :]) == after and same_lines:
                codes = stored.codes.reshape(replaced(size, dim, (n * bits + 7) // 8))
                return stored.with_storage(codes, grid, dim)
    return stored.with_codes(stored.unpack().reshape(size), grid)


def in_rows(stored: Stored) -> Stored:
    """Repacks the codes along the last dimension, if they are packed along another."""
    if stored.packed_dim in (None, len(stored.size) - 1):
        return stored
    return stored.with_codes(stored.unpack())


def expand(stored: Stored, size: Sequence[int]) -> Stored:
    if stored.qtype.is_for_matrices and tuple(size) == stored.size:
        return stored
    if len(size) != len(stored.size):
        stored = reshape(stored, (1,) * (len(size) - len(stored.size)) + stored.size)
    grid, packed_dim = stored.grid, stored.packed_dim
    for dim, n in enumerate(size):
        grid = grid if n == stored.size[dim] else grid.resize(dim, n)
    if packed_dim is None or size[packed_dim] != stored.size[packed_dim]:
        return stored.with_codes(stored.unpack().expand(size), grid)
    return stored.with_storage(
        stored.codes.expand(replaced(size, packed_dim, -1)), grid, packed_dim
    )


def concatenate(pieces: Sequence[Stored], dim: int) -> Stored:
    first = pieces[0]
    if len({(p.scheme.qtype, p.dtype, p.parameters.offset is None) for p in pieces}) > 1:
        raise NotQuantizedError
    grid = _concatenate_grids([piece.grid for piece in pieces], dim)
    packed_dim, bits = first.packed_dim, first.qtype.bits
    padded = dim == packed_dim and any(piece.size[dim] * bits % 8 for piece in pieces[:-1])
    if padded or any(piece.packed_dim != packed_dim for piece in pieces):
        return first.with_codes(torch.cat([piece.unpack() for piece in pieces], dim), grid)
    return first.with_storage(torch.cat([piece.codes for piece in pieces], dim), grid, packed_dim)


def _concatenate_grids(pieces: list[BlockGrid], dim: int) -> BlockGrid:
    def common_extent(along: int, *others: int) -> int:
        extents = (piece.extents[along] for piece in pieces if piece.extents[along] != WHOLE)
        return math.gcd(*extents, *others) or WHOLE

    for other in set(range(len(pieces[0].size))) - {dim}:
        extent = common_extent(other)
        pieces = [piece.refine(other, extent) for piece in pieces]
    length = sum(piece.size[dim] for piece in pieces)
    columns = list(zip(*(piece.parameters for piece in pieces), strict=True))
    if common_extent(dim) == WHOLE and all(map(_known_equal, columns)):
        return pieces[0].resize(dim, length)

    extent = common_extent(dim, *(piece.size[dim] for piece in pieces[:-1]))
    pieces = [piece.refine(dim, extent) for piece in pieces]
    columns = list(zip(*(piece.parameters for piece in pieces), strict=True))

    def joined(column: Sequence[Tensor | None]) -> Tensor:
        given = [parameter for parameter in column if parameter is not None]
        if len({parameter.dtype for parameter in given}) > 1:
            raise NotQuantizedError
        filled = (given[0].new_zeros(()) if p is None else p for p in column)
        return torch.cat([p.expand(g.counts) for p, g in zip(filled, pieces, strict=True)], dim)

    others = [
        column[0]
        if _known_equal(column) and (column[0] is None or not column[0].ndim)
        else joined(column)
        for column in columns[1:]
    ]
    size, blocked = replaced(pieces[0].size, dim, length), any(piece.blocked for piece in pieces)
    return BlockGrid(size, pieces[0].extents, Parameters(joined(columns[0]), *others), blocked)


def _known_equal(parameters: Sequence[Tensor | None]) -> bool:
    """Returns whether the parameters are certainly equal.

    It says no rather than wait for a GPU, or read a tensor that is being traced.
    """

    def equal(a: Tensor | None, b: Tensor | None) -> bool:
        if a is b or type(a) is not Tensor or type(b) is not Tensor or a.is_meta:
            return a is b
        return a.dtype == b.dtype and (a.equal(b) if a.is_cpu else a.is_set_to(b))

    return all(equal(parameters[0], other) for other in parameters[1:])


def _slice(codes: Tensor, dim: int, start: int, end: int | None, step: int = 1) -> Tensor:
    piece: Tensor = torch.ops.aten.slice.Tensor(codes, dim, start, end, step)
    return piece

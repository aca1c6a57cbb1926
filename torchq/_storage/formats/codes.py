"""A matrix in the one form that every reader makes and every writer takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchq import nn
from torchq._library import ops
from torchq._qtypes import find_qtype
from torchq._tensor import k_quants
from torchq._tensor.cell import Cell
from torchq._tensor.functional import from_codes
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import WHOLE, Scheme
from torchq._tensor.stored import Stored


@dataclass(frozen=True)
class Codes:
    """One byte for each weight, and parameters with a column for each block of a row.

    Integers are unsigned here, and have a zero point or an offset. Unlike a QTensor's, a scale may
    be negative or zero. A k-quant has its own parameters, which `plain` expands.

    Attributes:
        order: The input that each column meets, if that is not its own.
    """

    qtype: str
    codes: Tensor
    scale: Tensor
    block_size: int
    zero_point: Tensor | None = None
    offset: Tensor | None = None
    tensor_scale: Tensor | None = None
    order: Tensor | None = None

    @staticmethod
    def integers(codes: Tensor, bits: int, scale: Tensor, size: int, zero: Tensor | int) -> "Codes":
        zero_point = torch.as_tensor(zero, dtype=torch.uint8).expand(scale.shape)
        return Codes(f"uint{bits}", codes, scale, size, zero_point)

    @staticmethod
    def of(matrix: nn.Matrix) -> "Codes":
        """Unpacks a matrix of at most 8 bits."""
        stored = matrix._stored().map(Tensor.cpu)
        qtype, codes = stored.qtype, stored.unpack().view(torch.uint8)
        if qtype.k_quant:
            counts, *_, factors = stored.parameters
            size = qtype.k_quant.block
            return Codes(qtype.name, codes + -qtype.qmin, counts, size, tensor_scale=factors)
        grid = stored.grid
        height, width = (
            n if e == WHOLE else e for e, n in zip(grid.extents, grid.size, strict=True)
        )

        def by_row(parameter: Tensor) -> Tensor:
            return parameter.expand(grid.counts).repeat_interleave(height, 0)[: matrix.rows]

        scale, zero_point, offset, tensor_scale = grid.parameters
        scale, size = by_row(scale), min(width, matrix.columns)
        if not qtype.is_integer:
            return Codes(qtype.name, codes, scale, size, tensor_scale=tensor_scale)
        shift = -qtype.qmin
        if offset is not None:
            lowest = by_row(offset).double() - shift * scale.double()
            return Codes(f"uint{qtype.bits}", codes + shift, scale, size, offset=lowest)
        zero = shift if zero_point is None else by_row(zero_point).view(torch.uint8) + shift
        return Codes.integers(codes + shift, qtype.bits, scale, size, zero)

    @property
    def bits(self) -> int:
        return find_qtype(self.qtype).bits

    @property
    def is_symmetric(self) -> bool:
        return self.zero_point is not None and bool((self.zero_point == 1 << self.bits - 1).all())

    def map_parameters(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        zero_point, offset = (None if p is None else change(p) for p in self._shifts)
        changed = replace(self, scale=change(self.scale), zero_point=zero_point, offset=offset)
        if self.tensor_scale is None or not self.tensor_scale.ndim:
            return changed
        return replace(changed, tensor_scale=change(self.tensor_scale))

    def plain(self) -> "Codes":
        """Gives a k-quant's values as integers with a real scale for each block."""
        qtype = find_qtype(self.qtype)
        if not qtype.k_quant:
            return self
        scale, _, offset, _ = k_quants.expanded(self._as_parameters, qtype)
        if offset is not None:
            own = f"uint{qtype.bits}", self.codes, scale, self.block_size
            return Codes(*own, offset=offset, order=self.order)
        codes, bits = self.codes, qtype.bits
        if qtype.k_quant.levels:
            # A negative scale goes into the codes, so that they stay symmetric.
            table = torch.tensor(qtype.k_quant.levels).to(torch.int8)
            signed = torch.cat([table[rows.int()] for rows in codes.split(256)])
            signed *= self.spread(scale.sign().to(torch.int8))
            codes, bits, scale = signed.view(torch.uint8) + 128, 8, scale.abs()
        found = Codes.integers(codes, bits, scale, self.block_size, 1 << bits - 1)
        return replace(found, order=self.order)

    @property
    def _as_parameters(self) -> Parameters:
        return Parameters(self.scale, tensor_scale=self.tensor_scale)

    @property
    def _shifts(self) -> tuple[Tensor | None, Tensor | None]:
        return self.zero_point, self.offset

    def rows(self, index: Tensor) -> "Codes":
        return replace(self.map_parameters(lambda p: p[index]), codes=self.codes[index])

    def columns(self, index: Tensor) -> "Codes | None":
        """Returns these columns, or None if that would split a block or a super-block."""
        kind, count = find_qtype(self.qtype).k_quant, self.codes.shape[1]
        width = kind.width if kind else self.block_size
        starts = index[::width]
        if self.block_size < count and not index.equal(
            (starts // width * width)[:, None].add(torch.arange(width)).flatten()
        ):
            return None

        def picked(parameter: Tensor) -> Tensor:
            return torch.unflatten(parameter, 1, (len(starts), -1))[:, starts // width].flatten(1)

        return replace(self.map_parameters(picked), codes=self.codes[:, index])

    def in_blocks_of(self, size: int) -> "Codes":
        """Gives the same values in blocks whose size divides the present one."""
        count, repeats = -(-self.codes.shape[1] // size), self.block_size // size
        finer = self.map_parameters(lambda p: p.repeat_interleave(repeats, 1)[:, :count])
        return replace(finer, block_size=size)

    def spread(self, parameter: Tensor) -> Tensor:
        """Gives each weight its block's entry."""
        return parameter.repeat_interleave(self.block_size, 1)[:, : self.codes.shape[1]]

    def mirrored(self, blocks: Tensor) -> "Codes":
        """Gives the same values with the marked blocks' scales negated and codes reversed."""
        if not blocks.any():
            return self
        top, (zero_point, offset) = blocks.to(torch.uint8) * ((1 << self.bits) - 1), self._shifts
        return replace(
            self,
            codes=self.codes ^ self.spread(top),
            scale=self.scale.where(~blocks, -self.scale),
            zero_point=None if zero_point is None else zero_point ^ top,
            offset=None if offset is None else offset.float() + top * self.scale.float(),
        )

    def as_qtensor(self, dtype: torch.dtype) -> QTensor:
        """Returns the same values with positive scales, in a type that has kernels."""
        qtype = find_qtype(self.qtype)
        scale = self.scale.view(qtype.scale_dtype).float() if qtype.block else self.scale
        if not all(
            p is None or p.isfinite().all() for p in (scale, self.offset, self.tensor_scale)
        ):
            raise ValueError("it has a scale or an offset that is not finite")
        if qtype.k_quant:
            codes = (self.codes - -qtype.qmin).view(qtype.storage)
            scheme = Scheme(qtype.name, None, (self.block_size,))
            parameters = self._as_parameters.map(Tensor.contiguous)
            bare = Stored(codes, parameters, scheme, tuple(codes.shape), dtype, None)
            return QTensor(Cell(bare.with_codes(codes)))
        if qtype.name == "nf4" and (is_negative := scale < 0).any():
            # Double quantization can push a small scale below zero. NF4's levels have no mirror
            # image, but its kernels don't mind the sign.
            weight = replace(self, scale=scale.abs()).as_qtensor(dtype)
            signs = (1 - 2 * is_negative).view_as(weight._stored.parameters.scale)
            weight._stored.parameters.scale.mul_(signs)
            return weight
        own = self.mirrored(scale < 0) if qtype.is_integer else self
        codes, zero_point, name = own.codes, own.zero_point, qtype.name
        if (is_flat := scale == 0).any():
            zeros = qtype.zero_code if zero_point is None else own.spread(zero_point)
            codes = codes.where(~own.spread(is_flat), zeros)
        if qtype.block:
            scale = scale.masked_fill(is_flat, 1).to(qtype.scale_dtype)
            return from_codes(codes, scale, None, name, tensor_scale=own.tensor_scale, dtype=dtype)
        scale = own.scale.masked_fill(is_flat, 1)
        if qtype.is_integer:
            name = f"uint{8 if qtype.bits == 7 else qtype.bits}"
        if own.is_symmetric:
            name, zero_point = name.removeprefix("u"), None
            codes = (codes - (1 << qtype.bits - 1)).view(torch.int8)
        offset = own.offset
        if offset is not None:
            scale = scale.to(offset.dtype)
        if own.block_size < codes.shape[1]:
            size = own.block_size
            return from_codes(
                codes, scale, zero_point, name, block_size=size, offset=offset, dtype=dtype
            )
        zero_point, offset = (None if p is None else p[:, 0] for p in (zero_point, offset))
        return from_codes(codes, scale[:, 0], zero_point, name, axis=0, offset=offset, dtype=dtype)


def stacked(pieces: Sequence[Codes]) -> Codes:
    """Puts matrices one below another, as a layer of experts holds them."""
    first, *others = pieces
    if not others:
        return first
    if any(piece.order is not None for piece in pieces):
        raise ValueError("its experts each have their own order of inputs, which torchq can't hold")

    is_by_row = any(find_qtype(piece.qtype).k_quant for piece in pieces)

    def outline(piece: Codes) -> tuple[object, ...]:
        tensor_scale = (
            None if is_by_row or piece.tensor_scale is None else float(piece.tensor_scale)
        )
        sizes = piece.block_size, piece.codes.shape[1]
        return piece.qtype, *sizes, piece.offset is None, tensor_scale

    if len(set(map(outline, pieces))) > 1:
        raise ValueError("its parts differ in type, block or tensor scale, which torchq can't hold")
    names = ["codes", "scale", "zero_point", "offset"] + ["tensor_scale"] * is_by_row
    names = [name for name in names if getattr(first, name) is not None]
    joined = {name: torch.cat([getattr(piece, name) for piece in pieces]) for name in names}
    return replace(first, **joined)  # type: ignore[arg-type]


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """Reads this many fields from each row, which is a stream of bits, lowest first."""
    stream = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    stream = stream[:, : -(-count * bits // 8)]
    if bits == 8:
        return stream
    fields: Tensor = ops._unpack.default(stream.contiguous(), f"uint{bits}", [len(words), count])
    return fields


def packed(fields: Tensor, bits: int) -> Tensor:
    """Undoes `unpacked`, and gives bytes."""
    fields = fields.contiguous()
    return fields if bits == 8 else ops._pack.default(fields, f"uint{bits}")


def held_exactly(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).double(), values.double())

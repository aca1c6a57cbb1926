"""How blocks, and so parameters, follow their elements when a tensor is rearranged."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchq._tensor.scheme import WHOLE, Scheme


class NotQuantizedError(Exception):
    """Says that an op's result should be plain, since no smaller QTensor holds it exactly."""


def shared_slot(
    zero_point: Tensor | None, offset: Tensor | None, tensor_scale: Tensor | None = None
) -> tuple[Tensor | None, bool]:
    """Returns a leaf op's `zero_point` and `offsets` arguments.

    The leaves' released schemas have one slot for a zero point, an offset or a tensor scale. The
    flag marks an offset, and the qtype tells the other two apart.
    """
    if offset is not None:
        return offset, True
    return zero_point if tensor_scale is None else tensor_scale, False


class Parameters(NamedTuple):
    """The scale of each block, and at most one of a zero point, an offset and a tensor scale.

    Each of those three has the scale's shape, or has no dimensions if all blocks share it.
    A block format's scales are held as their bits, in uint8.
    """

    scale: Tensor
    zero_point: Tensor | None = None
    offset: Tensor | None = None
    tensor_scale: Tensor | None = None

    def operands(self, scheme: Scheme, seed: Tensor | None = None) -> tuple[object, ...]:
        """Returns a leaf op's arguments, from the scale to the seed."""
        scale, zero_point, offset, tensor_scale = self
        slot, holds_offset = shared_slot(zero_point, offset, tensor_scale)
        return scale, slot, *scheme, holds_offset, seed

    def map(self, function: Callable[[Tensor], Tensor]) -> "Parameters":
        scale, *others = self
        return Parameters(function(scale), *(None if s is None else function(s) for s in others))

    def map_blocks(self, function: Callable[[Tensor], Tensor]) -> "Parameters":
        """Applies the function to each parameter, except those that all blocks share."""
        return self.map(lambda parameter: function(parameter) if parameter.ndim else parameter)


def replaced(entries: Sequence[int], dim: int, *new: int, count: int = 1) -> tuple[int, ...]:
    """Returns the entries with `count` of them, starting at `dim`, replaced by the new ones."""
    return (*entries[:dim], *new, *entries[dim + count :])


def signless(tensor: Tensor) -> Tensor:
    """Views uint16 as int16, because torch can't index uint16."""
    return tensor.view(torch.int16) if tensor.dtype == torch.uint16 else tensor


def index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    return signless(tensor).index_select(dim, index).view(tensor.dtype)


@dataclass(frozen=True)
class BlockGrid:
    """Describes a tensor's blocks in one form, whether they are per tensor, per channel or smaller.

    `extents` is a block's shape, and the parameters have a dimension for each of the tensor's.
    `blocked` remembers whether the scheme was given by a block size, so that results are too.
    """

    size: tuple[int, ...]
    extents: tuple[int, ...]
    parameters: Parameters
    blocked: bool

    @staticmethod
    def of(size: tuple[int, ...], scheme: Scheme, parameters: Parameters) -> "BlockGrid":
        grid = BlockGrid(size, scheme.extents(len(size)), parameters, scheme.block_size is not None)
        return grid._regrouped(size, grid.extents)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of blocks along each dimension."""
        pairs = zip(self.size, self.extents, strict=True)
        return tuple(1 if extent == WHOLE else (n + extent - 1) // extent for n, extent in pairs)

    def settle(self, qtype: str) -> tuple[Scheme, Parameters]:
        """Returns the simplest scheme for these blocks, and the parameters in its shape."""
        divided = [dim for dim, extent in enumerate(self.extents) if extent != WHOLE]
        shape: tuple[int, ...]
        if not divided and not (self.blocked and self.size):
            scheme, shape = Scheme(qtype, None, None), ()
        elif not self.blocked and [self.extents[dim] for dim in divided] == [1]:
            scheme, shape = Scheme(qtype, divided[0], None), (self.size[divided[0]],)
        else:
            block_size = self.extents
            while len(block_size) > 1 and block_size[0] == 1:
                block_size = block_size[1:]
            scheme, shape = Scheme(qtype, None, block_size), self.counts
        scale, *others = self.parameters.map_blocks(lambda parameter: parameter.reshape(shape))
        return scheme, Parameters(
            scale if scale.ndim == len(shape) else scale.expand(shape), *others
        )

    def is_whole(self, dim: int) -> bool:
        """Returns whether one block covers the whole of this dimension."""
        return self.extents[dim] == WHOLE or self.extents[dim] >= self.size[dim] > 0

    def spread(self, parameter: Tensor) -> Tensor:
        """Repeats a parameter within each block, so that it broadcasts to the elements."""
        for dim, extent in enumerate(self.extents if parameter.ndim else ()):
            if extent > 1 and not self.is_whole(dim):
                parameter = index_select(parameter, dim, self._range(self.size[dim]) // extent)
        return parameter

    def permute(self, dims: list[int]) -> "BlockGrid":
        return BlockGrid(
            tuple(self.size[dim] for dim in dims),
            tuple(self.extents[dim] for dim in dims),
            self.parameters.map_blocks(lambda parameter: parameter.permute(dims)),
            self.blocked,
        )

    def resize(self, dim: int, length: int) -> "BlockGrid":
        """Changes the length of a dimension that a single block covers."""
        return self._along(dim, length, WHOLE, lambda parameter: parameter)

    def slice(self, dim: int, start: int, length: int, step: int) -> "BlockGrid":
        extent = self.extents[dim]
        if extent == WHOLE:
            return self.resize(dim, length)
        first = start // extent
        in_one_block = length <= 1 or first == (start + (length - 1) * step) // extent
        if extent == 1 or in_one_block or (step == 1 and start % extent == 0):
            count, stride = (length + extent - 1) // extent, step if extent == 1 else 1
            index = (*[slice(None)] * dim, slice(first, first + count * stride, stride))
            return self._along(dim, length, extent, lambda parameter: parameter[index])
        finer = math.gcd(extent // step, start // step) if extent % step == 0 else 1
        return self._pick(dim, length, finer, self._range(length, finer) * step + start)

    def index_select(self, dim: int, index: Tensor) -> "BlockGrid":
        if self.is_whole(dim):
            return self.resize(dim, index.shape[0])
        return self._pick(dim, index.shape[0], 1, index)

    def refine(self, dim: int, extent: int) -> "BlockGrid":
        """Cuts the blocks along `dim`. The new extent divides the old one, or that is whole."""
        if extent == self.extents[dim]:
            return self
        return self._pick(dim, self.size[dim], extent, self._range(self.size[dim], extent))

    def reshape(self, size: Sequence[int]) -> "BlockGrid":
        if math.prod(size) == 0:
            scale, *_, tensor_scale = self.parameters.map(lambda p: p.new_ones(()))
            parameters = Parameters(scale, tensor_scale=tensor_scale)
            return BlockGrid(tuple(size), (WHOLE,) * len(size), parameters, False)
        kept = [dim for dim, n in enumerate(self.size) if n != 1]
        grid = self._regrouped([self.size[d] for d in kept], [self.extents[d] for d in kept])
        for dim, length in enumerate(n for n in size if n != 1):
            while grid.size[dim] % length:
                grid = grid._merge(dim)
            if grid.size[dim] != length:
                grid = grid._split(dim, length)
        extents, for_one = iter(grid.extents), 1 if self.blocked else WHOLE
        return grid._regrouped(size, [for_one if n == 1 else next(extents) for n in size])

    def _merge(self, dim: int) -> "BlockGrid":
        """Joins `dim` with the next dimension, and cuts the blocks finer if they don't line up."""
        outer, inner = self.size[dim : dim + 2]
        if self.is_whole(dim + 1):
            grid, extent = self, WHOLE if self.is_whole(dim) else self.extents[dim] * int(inner)
        else:
            extent = 1 if self.extents[dim + 1] == 1 else math.gcd(self.extents[dim + 1], inner)
            grid = self.refine(dim, 1).refine(dim + 1, extent)
        size = replaced(self.size, dim, outer * inner, count=2)
        return grid._regrouped(size, replaced(self.extents, dim, extent, count=2))

    def _split(self, dim: int, outer: int) -> "BlockGrid":
        """Splits `dim` into two dimensions, of which the first has the length `outer`."""
        grid, inner, extent = self, self.size[dim] // outer, self.extents[dim]
        if self.is_whole(dim):
            extents = WHOLE, WHOLE
        elif extent % inner == 0:
            extents = int(extent // inner), WHOLE
        else:
            extents = 1, 1 if extent == 1 else math.gcd(extent, inner)
            grid = self.refine(dim, extents[1])
        size = replaced(self.size, dim, outer, inner)
        return grid._regrouped(size, replaced(self.extents, dim, *extents))

    def _regrouped(self, size: Sequence[int], extents: Sequence[int]) -> "BlockGrid":
        """Describes the same blocks, in the same order, over other dimensions."""
        grid = replace(self, size=tuple(size), extents=tuple(extents))
        counts = grid.counts
        return replace(grid, parameters=self.parameters.map_blocks(lambda p: p.reshape(counts)))

    def _pick(self, dim: int, length: int, extent: int, elements: Tensor) -> "BlockGrid":
        """Makes new blocks along `dim`. Each takes the parameters of one of the `elements`."""
        single = [e == 1 or n == 1 for n, e in zip(self.size, self.extents, strict=True)]
        if extent == 1 and not single.pop(dim) and all(single):
            raise NotQuantizedError
        blocks = elements * 0 if self.extents[dim] == WHOLE else elements // self.extents[dim]
        return self._along(dim, length, extent, lambda p: index_select(p, dim, blocks))

    def _along(
        self, dim: int, length: int, extent: int, function: Callable[[Tensor], Tensor]
    ) -> "BlockGrid":
        size, extents = replaced(self.size, dim, length), replaced(self.extents, dim, extent)
        return BlockGrid(size, extents, self.parameters.map_blocks(function), self.blocked)

    def _range(self, end: int, step: int = 1) -> Tensor:
        return torch.arange(0, end, step, device=self.parameters.scale.device)

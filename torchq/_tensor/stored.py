"""The codes and parameters inside a QTensor, as plain tensors with no autograd or dispatch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import QType, find_qtype
from torchq._tensor.grid import BlockGrid, NotQuantizedError, Parameters
from torchq._tensor.scheme import Scheme


@dataclass(frozen=True, eq=False)
class Stored:
    """Codes and parameters, with the `size` and `dtype` of the values that they stand for.

    Below 8 bits, each line of codes along `packed_dim` is a stream of bits in whole bytes.
    That is the last dimension until a transpose moves it. A 0-d tensor's code is never packed.
    """

    codes: Tensor
    parameters: Parameters
    scheme: Scheme
    size: tuple[int, ...]
    dtype: torch.dtype
    packed_dim: int | None

    @property
    def qtype(self) -> QType:
        return find_qtype(self.scheme.qtype)

    @property
    def grid(self) -> BlockGrid:
        if self.qtype.is_for_matrices:
            raise NotQuantizedError(
                f"torchq: {self.scheme.qtype} has no separate blocks; dequantize it first"
            )
        return BlockGrid.of(self.size, self.scheme, self.parameters)

    @property
    def all_parts(self) -> dict[str, Tensor | None]:
        """The codes and each parameter by name, with None for a parameter that is absent."""
        return {"codes": self.codes, **self.parameters._asdict()}

    @property
    def parts(self) -> dict[str, Tensor]:
        """The tensors that are present, by name."""
        return {name: part for name, part in self.all_parts.items() if part is not None}

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides that the result of `decode()` has."""
        codes = self.codes
        if self.packed_dim is None and (
            codes.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(codes)
        ):
            return codes.stride()
        strides, span = [0] * len(self.size), 1
        for dim in reversed(self._packed_last):
            strides[dim] = span
            n = self.size[dim]
            span *= (n or 1) if type(n) is int else torch.sym_max(n, 1)
        return tuple(strides)

    @property
    def _packed_last(self) -> list[int]:
        return sorted(range(len(self.size)), key=lambda dim: dim == self.packed_dim)

    def decode(self) -> Tensor:
        """Returns the values that the codes stand for."""
        operands = (self.codes, *self.parameters.operands(self.scheme))
        values: Tensor
        if self.packed_dim is None:
            check = True  # passing it by keyword would slow every op on a small tensor
            values = ops._dequantize.default(*operands, self.dtype, check)
        elif self.qtype.is_for_matrices:
            rows = torch.arange(self.size[0], device=self.codes.device)
            scale, *_, tensor_scale = self.parameters
            values = ops.embedding.default(
                rows,
                self.codes,
                scale,
                None,
                *self.scheme,
                None,
                tensor_scale,
                self.size[1],
                self.dtype,
            )
        elif self.packed_dim == len(self.size) - 1:
            values = ops._dequantize_packed.default(*operands, self.size, self.dtype)
        else:
            values = self.permute(self._packed_last).decode().movedim(-1, self.packed_dim)
        return values

    def unpack(self) -> Tensor:
        """Returns one code for each element. Codes that aren't packed are not copied."""
        if self.packed_dim is None:
            return self.codes
        rows = self.codes.movedim(self.packed_dim, -1)
        size = [self.size[dim] for dim in self._packed_last]
        if self.qtype.is_rotated:
            levels: Tensor = ops._trellis_levels.default(rows, self.scheme.qtype, size[1])
            return levels
        codes: Tensor = ops._unpack.default(rows, self.qtype.packed_as, size)
        return codes.movedim(-1, self.packed_dim)

    def with_codes(
        self, codes: Tensor, grid: BlockGrid | None = None, pack_along: int = -1
    ) -> "Stored":
        """Returns a copy with new codes, one for each element, which it packs if need be."""
        packed_dim = pack_along % codes.ndim if self.qtype.packed and codes.ndim else None
        if packed_dim is not None:
            rows = ops._pack.default(codes.movedim(packed_dim, -1), self.qtype.packed_as)
            codes = rows.movedim(-1, packed_dim)
        return self.with_storage(codes, grid, packed_dim)

    def with_storage(
        self, codes: Tensor, grid: BlockGrid | None, packed_dim: int | None
    ) -> "Stored":
        """Returns a copy with codes in their stored form, and with any new grid's blocks."""
        if grid is None:
            return replace(self, codes=codes, packed_dim=packed_dim)
        scheme, parameters = grid.settle(self.scheme.qtype)
        return Stored(codes, parameters, scheme, grid.size, self.dtype, packed_dim)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Stored":
        return replace(self, codes=function(self.codes), parameters=self.parameters.map(function))

    def permute(self, dims: list[int]) -> "Stored":
        packed_dim = None if self.packed_dim is None else dims.index(self.packed_dim)
        return self.with_storage(self.codes.permute(dims), self.grid.permute(dims), packed_dim)

"""Calibration's large matrix products, at the CPU's best speed.

A *rough* one rounds each operand to 8 bits in blocks, so a term is off by about 1%. That is far
less than the error of the sample that it comes from. It is exact on other devices, in float64 and
for small matrices.
"""

import torch
from torch import Tensor

from torchq._library import ops
from torchq._memory import limit_freed_memory
from torchq._tensor.encoding import precision_of

_BLOCK = 64
# Below this size in any dimension, rounding the operands takes longer than it saves.
_LEAST_SIZE = 192
# Operands are transposed, and sums are added to, this many rows at a time.
_STRIP = 256


def is_large(operand: Tensor, least: int = _LEAST_SIZE) -> bool:
    """Returns whether the CPU's own kernels suit this matrix."""
    is_narrow = operand.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return operand.is_cpu and is_narrow and min(operand.shape) >= least


def in_rows(matrix: Tensor) -> Tensor:
    """Returns the matrix in float32 or float64, and contiguous."""
    if is_large(matrix):
        # Every large product comes this way.
        limit_freed_memory()
    if is_large(matrix, 16) and matrix.stride(0) == 1:
        turned: Tensor = ops._transpose_on_cpu.default(matrix.T)
        return turned
    return matrix.to(precision_of(matrix.dtype)).contiguous()


def product(left: Tensor, right: Tensor) -> Tensor:
    """Returns ``left @ right``. On AMD's CPUs, oneDNN takes less than half of MKL's time."""
    if not (is_large(left, 64) and is_large(right, 64) and torch.backends.mkldnn.is_available()):
        return left @ right
    return torch.nn.functional.linear(in_rows(left).to_mkldnn(), in_rows(right.T)).to_dense()


class RightFactor:
    """A copy of a matrix that others will be multiplied by, so that it is rounded only once."""

    def __init__(self, matrix: Tensor) -> None:
        if not is_large(matrix):
            self._matrix, self._scales = matrix.T.clone(), None
        else:
            is_turned = not matrix.T.is_contiguous()
            strips = map(in_rows, matrix.T.split(_STRIP)) if is_turned else [matrix.T]
            parts = [
                ops._quantize_dynamic.default(each, "int8", None, (_BLOCK,), True, False)[:2]
                for each in strips
            ]
            self._matrix, self._scales = (
                torch.cat(each) if is_turned else each[0] for each in zip(*parts, strict=True)
            )

    def after(self, left: Tensor, columns: slice = slice(None)) -> Tensor:
        """Returns ``left @ matrix[:, columns]``."""
        if self._scales is None:
            return left @ self._matrix[columns].T
        result: Tensor = ops.linear.default(
            in_rows(left),
            self._matrix[columns],
            self._scales[columns],
            block_size=(_BLOCK,),
            input_qtype="int8",
            input_block_size=_BLOCK,
        )
        return result


def rough_product(left: Tensor, right: Tensor) -> Tensor:
    return RightFactor(right).after(left) if is_large(right) and is_large(left) else left @ right


def add_products(sums: Tensor | None, left: Tensor, right: Tensor | None = None) -> Tensor:
    """Adds ``left.T @ right``. With no `right` it adds ``left.T @ left``, which needs `mirror`.

    Both factors are then rounded alike, so the sum stays positive semidefinite.
    """
    with torch.autocast(left.device.type, enabled=False):
        columns = in_rows(left.T)
        factor = RightFactor(columns.T if right is None else right)
        sums = columns.new_zeros(len(columns), len(columns)) if sums is None else sums
        for first in range(0, len(columns), _STRIP):
            part = slice(first, first + _STRIP)
            wanted = slice(first + _STRIP if right is None else None)
            sums[part, wanted].add_(factor.after(columns[part], wanted))
    return sums


def mirror(sums: Tensor) -> Tensor:
    """Fills in what `add_products` left out above the diagonal."""
    for first in range(_STRIP, len(sums), _STRIP):
        sums[:first, first : first + _STRIP] = in_rows(sums[first : first + _STRIP, :first].T)
    return sums

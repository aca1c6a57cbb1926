"""Sends matrix products to the quantized kernels, so that the whole QTensor is never decoded.

Each rule returns None for arguments that it can't handle. torch then computes the result from the
decoded values, or raises its own error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchq._library import ops
from torchq._linear_op import linear
from torchq._tensor.base import QTensorBase
from torchq._tensor.stored import Stored
from torchq._torch_internals import is_any_autocast_enabled

aten = torch.ops.aten
Rule = Callable[..., Tensor | None]


def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return _product(x, weight, dim=1, bias=bias)


def _matmul(left: Any, right: Any) -> Tensor | None:
    if isinstance(right, QTensorBase) and right.ndim == 2:
        return _product(left, right, dim=0)
    if not isinstance(right, Tensor) or right.ndim < 2:
        return _product(right, left, dim=1)
    transposed = _product(right.mT, left, dim=1)
    return None if transposed is None else transposed.mT.contiguous()


def _mm(left: Tensor, right: Tensor) -> Tensor | None:
    return _matmul(left, right) if left.ndim == right.ndim == 2 else None


def _mv(matrix: Tensor, vector: Tensor) -> Tensor | None:
    return _product(vector, matrix, dim=1) if vector.ndim == 1 else None


def _addmm(bias: Tensor, x: Tensor, matrix: Tensor) -> Tensor | None:
    return _product(x, matrix, dim=0, bias=bias) if x.ndim == 2 else None


# These functions are caught before autograd sees them. That spares a matrix with no gradient the
# views and casts that torch would make of it on the way to the operators below.
FUNCTIONS: dict[Callable[..., Any], Rule] = {
    torch.nn.functional.linear: _linear,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
}
OPERATORS: dict[Any, Rule] = {
    aten.mm.default: _mm,
    aten.mv.default: _mv,
    aten.addmm.default: _addmm,
}


def _product(x: Any, matrix: Any, dim: int, bias: Any = None) -> Tensor | None:
    """Multiplies x by the matrix, summing over x's last dimension and the matrix's `dim`."""
    if (
        not isinstance(matrix, QTensorBase)
        or matrix.ndim != 2
        or not isinstance(x, Tensor)
        or not x.ndim
    ):
        return None
    stored, dtype = matrix._stored, _product_dtype(matrix)
    if not (_suits(x, stored, dtype) and x.shape[-1] == stored.size[dim]):
        return None
    if bias is not None and not (
        _suits(bias, stored, dtype) and bias.shape == (stored.size[1 - dim],)
    ):
        return None
    x, bias = (t.dequantize() if isinstance(t, QTensorBase) else t for t in (x, bias))
    if _is_transposed(stored):
        stored, dim = stored.permute([1, 0]), 1 - dim
    x = x if x.dtype == dtype else x.to(dtype)
    if dim == 1:
        return linear(x, stored.all_parts, stored.size[1], *stored.scheme, bias)
    *parameters, _seed = stored.parameters.operands(stored.scheme)
    result: Tensor = ops._matmul.default(stored.codes, *parameters, x=x, columns=stored.size[1])
    return result if bias is None else torch.add(result, bias.to(dtype))


def _product_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype that autocast would give this operand, or else its own."""
    if is_any_autocast_enabled() and tensor.dtype != torch.float64:
        device = tensor.device.type
        if tensor.is_floating_point() and device != "meta" and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return tensor.dtype


def _suits(operand: Any, matrix: Stored, dtype: torch.dtype) -> bool:
    return (
        isinstance(operand, Tensor)
        and operand.layout == torch.strided
        and not operand.is_nested
        and _product_dtype(operand) == dtype
        and operand.device == matrix.codes.device
    )


def _is_transposed(matrix: Stored) -> bool:
    if matrix.packed_dim is not None:
        return matrix.packed_dim == 0
    return bool(matrix.codes.stride(1) > matrix.codes.stride(0) == 1)

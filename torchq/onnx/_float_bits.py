"""Translates the ops on a float's bits that torchq calls and that torch's exporter lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnxscript import ir

from torchq.onnx._blocks import DOUBLE, FLOAT, UnsupportedError, Value, cast, constant, op

_FLOAT_LIMITS = {
    FLOAT: torch.finfo(torch.float32),
    ir.DataType.FLOAT16: torch.finfo(torch.float16),
    ir.DataType.BFLOAT16: torch.finfo(torch.bfloat16),
}


def _nextafter(x: Value, other: Value) -> Value:
    """Steps x to its neighbour in its own dtype, which ONNX has no operator for.

    It adds 0.625 epsilons of x, which is from 0.625 to 1.25 steps. Rounding makes that one step.
    """
    if x.dtype not in _FLOAT_LIMITS:
        raise UnsupportedError(f"nextafter in {x.dtype.name.lower()}")
    limits = _FLOAT_LIMITS[x.dtype]
    start, goal = (cast(cast(value, FLOAT), DOUBLE) for value in (x, other))
    zero, one, greatest = (constant(value, np.float64) for value in (0, 1, limits.max))
    size, at_zero = op.Abs(start), op.Equal(start, zero)
    step = op.Mul(size, constant(0.625 * limits.eps, np.float64))
    step = op.Max(step, constant(limits.tiny * limits.eps, np.float64))
    grows = op.Or(at_zero, op.Xor(op.Less(start, goal), op.Less(start, zero)))
    moved = op.Where(grows, op.Add(size, step), op.Sub(size, step))
    moved = op.Where(op.Greater(size, greatest), greatest, moved)
    moved = op.Where(op.Equal(start, goal), size, moved)
    # The sign comes last, because ONNX Runtime's Where turns -0 into 0.
    negative = op.Or(op.Less(start, zero), op.And(at_zero, _signbit(goal)))
    return cast(cast(op.Mul(moved, op.Where(negative, op.Neg(one), one)), FLOAT), x.dtype)


def _signbit(x: Value) -> Value:
    """Tests the sign, as `copysign` does for a folded batch norm. The reciprocal reveals -0."""
    wide = x if x.dtype == DOUBLE else cast(x, FLOAT)
    zero = constant(0, wide.dtype.numpy())
    return op.Or(op.Less(wide, zero), op.Less(op.Reciprocal(wide), zero))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.nextafter.default: _nextafter,
    torch.ops.prims.signbit.default: _signbit,
}

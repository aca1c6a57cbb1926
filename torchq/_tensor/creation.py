"""Makes a QTensor in a way that autograd and the tracers can follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchq._library import ops
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme


def create(
    x: Tensor, parameters: Parameters | None, scheme: Scheme, symmetric: bool, check: bool
) -> QTensor:
    """Without parameters, it chooses them. `check` is false for those chosen already."""
    operands = (x, *(parameters or (None, None, None)))
    result: QTensor
    if torch.compiler.is_compiling():
        result = ops._qtensor.default(*operands, *scheme, symmetric, check)
    elif torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        result = _quantize_with_gradients(*operands, scheme, symmetric, check)
    else:
        result = _quantize(x, parameters, scheme, symmetric, check)
    return result


def _quantize(
    x: Tensor, parameters: Parameters | None, scheme: Scheme, symmetric: bool, check: bool
) -> QTensor:
    if parameters is None:
        stored = encoding.encode_dynamic(_values_of(x), scheme, symmetric)
    elif isinstance(x, QTensor) and check:
        stored = encoding.requantize(x._stored, parameters, scheme)
    else:
        stored = encoding.encode(_values_of(x), parameters, scheme, check)
    return QTensor(Cell(stored))


def _values_of(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, QTensor) else x


class _Quantize(torch.autograd.Function):
    """A QTensor stands for fake_quantize's values, and has the same gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        zero_point: Tensor | None,
        offset: Tensor | None,
        scheme: Scheme,
        symmetric: bool,
        check: bool,
    ) -> QTensor:
        given = None if scale is None else Parameters(scale, zero_point, offset)
        result = _quantize(x, given, scheme, symmetric, check)
        ctx.save_for_backward(x, *(given or result._stored.parameters))
        ctx.scheme = scheme
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = ctx.saved_tensors
        for_x, for_scale, for_zero_point, for_offset = ctx.needs_input_grad[:4]
        *grads, shift = ops._backward.default(
            _values_of(x),
            *Parameters(*parameters).operands(ctx.scheme),
            "fake_quantize",
            grad,
            [for_x, for_scale, for_zero_point or for_offset],
        )
        return *grads, *((None, shift) if for_offset else (shift, None)), None, None, None


_quantize_with_gradients: Callable[..., QTensor] = _Quantize.apply


def _create_while_tracing(*arguments: Any) -> Any:
    *operands, qtype, axis, block_size, symmetric, check = arguments
    return _quantize_with_gradients(*operands, Scheme.of(qtype, axis, block_size), symmetric, check)


# A tracer records an operator whole, but can't record a subclass's constructor.
_LIBRARY = torch.library.Library("torchq", "FRAGMENT")
_LIBRARY.define(
    "_qtensor(Tensor x, Tensor? scale, Tensor? zero_point, Tensor? offset, str qtype, int? axis, "
    "int[]? block_size, bool symmetric, bool check) -> Tensor"
)
_LIBRARY.impl("_qtensor", _create_while_tracing, "CompositeImplicitAutograd")

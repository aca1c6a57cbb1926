"""Makes a QTensor in a way that autograd and the tracers can follow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._library import ops
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme


class Request(NamedTuple):
    """What quantizing needs besides its tensors. `check` is false for parameters chosen already."""

    scheme: Scheme
    symmetric: bool
    check: bool


def create(
    x: Tensor, parameters: Sequence[Tensor | None], request: Request, seed: Tensor | None = None
) -> QTensor:
    """`parameters` has the entries of Parameters. Without a scale, they are chosen from x."""
    result: QTensor
    if torch.compiler.is_compiling():
        result = ops._qtensor.default(x, *parameters, seed, *request.scheme, *request[1:])
    elif torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (x, *parameters)
    ):
        result = _quantize_with_gradients(request, seed, x, *parameters)
    else:
        result = _quantize(request, seed, x, *parameters)
    return result


def _quantize(request: Request, seed: Tensor | None, x: Tensor, *parameters: Any) -> QTensor:
    (scheme, symmetric, check), given = request, Parameters(*parameters)
    if parameters[0] is None:
        stored = encoding.encode_dynamic(_values_of(x), scheme, symmetric, given.tensor_scale)
    elif isinstance(x, QTensor) and check and seed is None:
        stored = encoding.requantize(x._stored, given, scheme)
    else:
        stored = encoding.encode(_values_of(x), given, scheme, check, seed)
    return QTensor(Cell(stored))


def _values_of(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, QTensor) else x


class _Quantize(torch.autograd.Function):
    """A QTensor stands for fake_quantize's values, and has the same gradients."""

    @staticmethod
    def forward(
        ctx: Any, request: Request, seed: Tensor | None, x: Tensor, *parameters: Any
    ) -> QTensor:
        result = _quantize(request, seed, x, *parameters)
        used = result._stored.parameters if parameters[0] is None else parameters
        ctx.save_for_backward(seed, x, *used)
        ctx.scheme = request.scheme
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        seed, x, *parameters = ctx.saved_tensors
        for_x, for_scale, *for_others = ctx.needs_input_grad[2:]
        *grads, other = ops._backward.default(
            _values_of(x),
            *Parameters(*parameters).operands(ctx.scheme, seed),
            "fake_quantize",
            grad,
            [for_x, for_scale, any(for_others)],
        )
        return None, None, *grads, *(other if wanted else None for wanted in for_others)


_quantize_with_gradients: Callable[..., QTensor] = _Quantize.apply


def _create_while_tracing(*arguments: Any) -> Any:
    *operands, seed, qtype, axis, block_size, symmetric, check = arguments
    request = Request(Scheme.of(qtype, axis, block_size), symmetric, check)
    return _quantize_with_gradients(request, seed, *operands)


# A tracer records an operator whole, but can't record a subclass's constructor.
_LIBRARY = torch.library.Library("torchq", "FRAGMENT")
_LIBRARY.define(
    "_qtensor(Tensor x, Tensor? scale, Tensor? zero_point, Tensor? offset, Tensor? tensor_scale, "
    "Tensor? seed, str qtype, int? axis, int[]? block_size, bool symmetric, bool check) -> Tensor"
)
_LIBRARY.impl("_qtensor", _create_while_tracing, "CompositeImplicitAutograd")

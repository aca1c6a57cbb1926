"""quantize, dequantize and fake_quantize."""

from typing import Any

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import QTypeLike
from torchq._tensor import codec
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import BlockSize, Scheme


def quantize(
    x: Tensor,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    qtype: QTypeLike = "int8",
    *,
    axis: int | None = None,
    block_size: BlockSize = None,
    symmetric: bool = True,
) -> QTensor:
    """Stores x as the codes ``clamp(round_half_even(x / scale) + zero_point, qmin, qmax)``.

    The result has x's shape and dtype, and passes straight-through gradients to x, the scale and a
    floating zero point.

    Args:
        scale: One for each block. If None, the parameters are chosen from x.
        zero_point: One for each block, or one for all. If None, it is 0 beside a given scale.
        qtype: A name such as "int8" or "uint4", or a torch dtype.
        axis: Gives each index along this dimension its own parameters.
        block_size: Gives each block of this shape its own. It lines up with the trailing
            dimensions, and -1 is a whole dimension.
        symmetric: Whether chosen parameters centre the range on zero.

    >>> qt = torchq.quantize(torch.tensor([0.1, -0.7, 9.0]), scale=0.25, qtype="int4")
    >>> qt.int_repr(), qt.dequantize()
    (tensor([ 0, -3,  7], dtype=torch.int8), tensor([ 0.0000, -0.7500,  1.7500]))
    """
    scheme = Scheme.of(qtype, axis, block_size)
    operands = (x, *_as_tensors(x, scale, zero_point))
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        result: QTensor = _Quantize.apply(*operands, scheme, symmetric)
        return result
    return _quantize(*operands, scheme, symmetric)


def dequantize(qt: QTensor) -> Tensor:
    """The values ``(code - zero_point) * scale``, as a plain tensor.

    >>> torchq.dequantize(torchq.quantize(torch.tensor([0.3]), scale=0.25))
    tensor([0.2500])
    """
    if not isinstance(qt, QTensor):
        raise TypeError(
            f"torchq: dequantize takes a QTensor, but got {type(qt).__name__}; for bare codes, use "
            "torch.ops.torchq.dequantize(q, scale, zero_point)"
        )
    return qt.dequantize()


def fake_quantize(
    x: Tensor,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    qtype: QTypeLike = "int8",
    *,
    axis: int | None = None,
    block_size: BlockSize = None,
    symmetric: bool = True,
) -> Tensor:
    """``dequantize(quantize(x, ...))`` without storing the codes, except that NaN stays NaN.

    >>> x = torch.tensor([0.3, 99.0], requires_grad=True)
    >>> torchq.fake_quantize(x, 0.25).sum().backward()
    >>> x.grad
    tensor([1., 0.])
    """
    scheme = Scheme.of(qtype, axis, block_size)
    parameters = _as_tensors(x, scale, zero_point)
    if scale is None:
        parameters = ops.choose_qparams.default(x, *scheme, symmetric)
    check = scale is not None
    result: Tensor = ops._fake_quantize.default(x, *parameters, *scheme, False, x.dtype, check)
    return result


def quantize_linear(x: Tensor, scale: Tensor | float, zero_point: Tensor | int) -> QTensor:
    """:func:`quantize` to uint8, with one scale and zero point for the whole tensor.

    >>> torchq.quantize_linear(torch.tensor([-1.0, 1.0]), 0.5, 128).int_repr()
    tensor([126, 130], dtype=torch.uint8)
    """
    return quantize(x, scale, zero_point, "uint8")


def _as_tensors(
    x: Tensor, scale: Tensor | float | None, zero_point: Tensor | int | None
) -> tuple[Tensor | None, Tensor | None]:
    if not isinstance(x, Tensor):
        raise TypeError(f"torchq: x must be a tensor, but got {type(x).__name__}")
    if scale is None and zero_point is not None:
        raise ValueError("torchq: zero_point was given without a scale; give both or neither")
    # Numbers stay on the CPU, where their values are checked whatever x's device.
    if scale is not None and not isinstance(scale, Tensor):
        scale = torch.tensor(scale, dtype=torch.float64, device="cpu")
    if zero_point is not None and not isinstance(zero_point, Tensor):
        zero_point = None if zero_point == 0 else torch.tensor(zero_point, device="cpu")
    return scale, zero_point


def _quantize(
    x: Tensor, scale: Tensor | None, zero_point: Tensor | None, scheme: Scheme, symmetric: bool
) -> QTensor:
    if scale is None:
        parts = codec.encode_dynamic(x, scheme, symmetric)
    else:
        parts = codec.encode(x, scale, zero_point, scheme)
    return QTensor(parts, scheme, x.shape, x.dtype)


class _Quantize(torch.autograd.Function):
    """A QTensor stands for fake_quantize's values, and has the same gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor | None,
        zero_point: Tensor | None,
        scheme: Scheme,
        symmetric: bool,
    ) -> QTensor:
        result = _quantize(x, scale, zero_point, scheme, symmetric)
        if scale is None:
            _, scale, zero_point = result._parts
        ctx.save_for_backward(x, scale, zero_point)
        ctx.scheme = scheme
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:3]
        grads = ops._backward.default(
            *ctx.saved_tensors, *ctx.scheme, False, "fake_quantize", grad, wanted
        )
        return (*grads, None, None)

"""The functions that make and read a QTensor, and fake_quantize."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchq._library import ops
from torchq._qtypes import QTypeLike
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.creation import create
from torchq._tensor.grid import Parameters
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
    offset: Tensor | float | None = None,
    scale_dtype: torch.dtype | None = None,
) -> QTensor:
    """Stores x as the codes ``clamp(round_half_even(x / scale) + zero_point, qmin, qmax)``.

    The result has x's shape and dtype, and passes straight-through gradients to x, the scale, an
    offset and a floating zero point. If x is itself a QTensor, it is requantized.

    Args:
        scale: One for each block. If None, the parameters are chosen from x.
        zero_point: One for each block, or one for all. If None, it is 0 beside a given scale.
        qtype: A name such as "int8" or "uint4", or a torch dtype.
        axis: Gives each index along this dimension its own parameters.
        block_size: Gives each block of this shape its own. It lines up with the trailing
            dimensions, and -1 is a whole dimension.
        symmetric: Whether chosen parameters centre the range on zero.
        offset: In place of a zero point, a real number for code 0 to stand for.
        scale_dtype: float16 or bfloat16, to round scales and offsets to and store them in.

    >>> qt = torchq.quantize(torch.tensor([0.1, -0.7, 9.0]), scale=0.25, qtype="int4")
    >>> qt.int_repr(), qt.dequantize()
    (tensor([ 0, -3,  7], dtype=torch.int8), tensor([ 0.0000, -0.7500,  1.7500]))
    """
    _check_arguments(x, scale, zero_point, offset, scale_dtype)
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise RuntimeError(
            "torchq: a QTensor can't be made under torch.func or forward-mode autograd; use "
            "torchq.fake_quantize, which has the same values and gradients"
        )
    scheme, parameters = Scheme.of(qtype, axis, block_size), None
    if scale is not None:
        parameters = _given(scale, zero_point, offset, scale_dtype)
    elif scale_dtype is not None:
        parameters = encoding.choose(x, scheme, symmetric, scale_dtype)
    return create(x, parameters, scheme, symmetric, scale is not None)


@overload
def dequantize(qt: QTensor) -> Tensor: ...
@overload
def dequantize(qt: Sequence[QTensor]) -> tuple[Tensor, ...]: ...
def dequantize(qt: QTensor | Sequence[QTensor]) -> Tensor | tuple[Tensor, ...]:
    """The values ``(code - zero_point) * scale``, as a plain tensor for each QTensor.

    >>> torchq.dequantize(torchq.quantize(torch.tensor([0.3]), scale=0.25))
    tensor([0.2500])
    """
    if isinstance(qt, list | tuple):
        return tuple(dequantize(each) for each in qt)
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
    offset: Tensor | float | None = None,
    scale_dtype: torch.dtype | None = None,
) -> Tensor:
    """``dequantize(quantize(x, ...))`` without storing the codes, except that NaN stays NaN.

    >>> x = torch.tensor([0.3, 99.0], requires_grad=True)
    >>> torchq.fake_quantize(x, 0.25).sum().backward()
    >>> x.grad
    tensor([1., 0.])
    """
    _check_arguments(x, scale, zero_point, offset, scale_dtype)
    scheme = Scheme.of(qtype, axis, block_size)
    if scale is None:
        parameters = encoding.choose(x, scheme, symmetric, scale_dtype)
    else:
        parameters = _given(scale, zero_point, offset, scale_dtype)
    operands = parameters.operands(scheme)
    result: Tensor = ops._fake_quantize.default(x, *operands, x.dtype, scale is not None)
    return result


def quantize_linear(x: Tensor, scale: Tensor | float, zero_point: Tensor | int) -> QTensor:
    """:func:`quantize` to uint8, with one scale and zero point for the whole tensor.

    >>> torchq.quantize_linear(torch.tensor([-1.0, 1.0]), 0.5, 128).int_repr()
    tensor([126, 130], dtype=torch.uint8)
    """
    return quantize(x, scale, zero_point, "uint8")


def from_codes(
    codes: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int | None = None,
    qtype: QTypeLike | None = None,
    *,
    axis: int | None = None,
    block_size: BlockSize = None,
    offset: Tensor | float | None = None,
    dtype: torch.dtype = torch.float32,
) -> QTensor:
    """A QTensor from integer codes, one for each element. It shares those of 8 bits or more.

    Args:
        qtype: By default, the codes' dtype.
        dtype: What the codes decode to.

    >>> torchq.from_codes(torch.tensor([1, 5], dtype=torch.uint8), 0.5, 3)
    QTensor([-1.,  1.], qtype=uint8, scale=0.5, zero_point=3)
    """
    _check_tensor("codes", codes)
    scheme = Scheme.of(qtype or codes.dtype, axis, block_size)
    parameters = _given(scale, zero_point, offset, None)
    return QTensor(Cell(encoding.adopt(codes, parameters, scheme, dtype)))


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"torchq: {name} must be a tensor, but got {type(value).__name__}")


def _given(
    scale: Tensor | float,
    zero_point: Tensor | int | None,
    offset: Tensor | float | None,
    scale_dtype: torch.dtype | None,
) -> Parameters:
    if zero_point is not None and offset is not None:
        raise ValueError("torchq: give a zero_point or an offset, but not both")

    # Numbers stay on the CPU, where their values are checked whatever x's device.
    def real(value: Tensor | float) -> Tensor:
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64, device="cpu")
        return value if scale_dtype is None else value.to(scale_dtype)

    if zero_point is not None and not isinstance(zero_point, Tensor):
        zero_point = None if zero_point == 0 else torch.tensor(zero_point, device="cpu")
    return Parameters(real(scale), zero_point, None if offset is None else real(offset))


def _check_arguments(
    x: Tensor, scale: object, zero_point: object, offset: object, scale_dtype: torch.dtype | None
) -> None:
    _check_tensor("x", x)
    if scale is None and (zero_point is not None or offset is not None):
        raise ValueError("torchq: a zero_point or offset needs a scale; give both or neither")
    if scale_dtype not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"torchq: scale_dtype must be float16 or bfloat16, but got {scale_dtype}")

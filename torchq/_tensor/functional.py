"""The functions that make and read a QTensor, and fake_quantize."""

from collections.abc import Sequence
from typing import overload

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import QTypeLike
from torchq._tensor import arguments, creation, encoding
from torchq._tensor.cell import Cell
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import BlockSize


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
    tensor_scale: Tensor | float | None = None,
    stochastic: bool = False,
) -> QTensor:
    """Stores x as the codes ``clamp(round_half_even(x / scale) + zero_point, qmin, qmax)``.

    The result has x's shape and dtype, and passes straight-through gradients to x, the scale, an
    offset and a floating zero point. If x is itself a QTensor, it is requantized.

    Args:
        x: The floating tensor to quantize.
        scale: The size of one step, for each block. If it is None, the parameters are chosen from
            x.
        zero_point: The code that stands for zero, for each block or for all. Beside a given scale,
            None means 0.
        qtype: A name such as "int8", "float8_e4m3fn", "nf4" or "mxfp4", or a torch dtype. A type
            that isn't an integer rounds ``x / scale`` to its nearest level.
        axis: Gives each index along this dimension its own parameters.
        block_size: Gives each block of this shape its own. It lines up with the trailing
            dimensions, and -1 is a whole dimension.
        symmetric: Whether chosen parameters centre the range on zero.
        offset: In place of a zero point, a real number for code 0 to stand for.
        scale_dtype: float16 or bfloat16, to round scales and offsets to and store them in.
        tensor_scale: nvfp4's scale for the whole tensor. If None, it is chosen with the others.
        stochastic: Whether to round up or down at random, so that the mean is x.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([0.1, -0.7, 9.0]), scale=0.25, qtype="int4")
        >>> qt.int_repr(), qt.dequantize()
        (tensor([ 0, -3,  7], dtype=torch.int8), tensor([ 0.0000, -0.7500,  1.7500]))
    """
    scheme = arguments.scheme_for("x", x, scale, qtype, axis, block_size)
    given = arguments.parameters_for(
        scheme, scale, zero_point, offset, tensor_scale, scale_dtype, symmetric
    )
    return creation.quantize(
        QTensor,
        x,
        scheme,
        given,
        symmetric=symmetric,
        scale_dtype=scale_dtype,
        stochastic=stochastic,
    )


@overload
def dequantize(qt: QTensor) -> Tensor: ...
@overload
def dequantize(qt: Sequence[QTensor]) -> tuple[Tensor, ...]: ...
def dequantize(qt: QTensor | Sequence[QTensor]) -> Tensor | tuple[Tensor, ...]:
    """Returns the values ``(code - zero_point) * scale``, as a plain tensor for each QTensor.

    Args:
        qt: A QTensor, or a list or tuple of them.

    Examples:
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
    tensor_scale: Tensor | float | None = None,
    stochastic: bool = False,
) -> Tensor:
    """Rounds x to the values that its codes would stand for, and returns a plain tensor.

    It equals ``dequantize(quantize(x, ...))``, except that NaN stays NaN. It stores no codes, so it
    is the usual way to train for quantization.

    Args:
        x: The floating tensor to round.
        scale: As for `torchq.quantize`.
        zero_point: As for `torchq.quantize`.
        qtype: As for `torchq.quantize`.
        axis: As for `torchq.quantize`.
        block_size: As for `torchq.quantize`.
        symmetric: As for `torchq.quantize`.
        offset: As for `torchq.quantize`.
        scale_dtype: As for `torchq.quantize`.
        tensor_scale: As for `torchq.quantize`.
        stochastic: As for `torchq.quantize`.

    Examples:
        >>> x = torch.tensor([0.3, 99.0], requires_grad=True)
        >>> torchq.fake_quantize(x, 0.25).sum().backward()
        >>> x.grad
        tensor([1., 0.])
    """
    scheme = arguments.scheme_for("x", x, scale, qtype, axis, block_size)
    given = arguments.parameters_for(
        scheme, scale, zero_point, offset, tensor_scale, scale_dtype, symmetric
    )
    if scale is None:
        given = encoding.choose(x, scheme, symmetric, scale_dtype, given.tensor_scale)
    seed = ops._draw_seed.default(x) if stochastic else None
    check = scale is not None
    result: Tensor = ops._fake_quantize.default(x, *given.operands(scheme, seed), x.dtype, check)
    return result


def quantize_linear(x: Tensor, scale: Tensor | float, zero_point: Tensor | int) -> QTensor:
    """Quantizes x to uint8, with one scale and one zero point for the whole tensor.

    Args:
        x: The floating tensor to quantize.
        scale: The size of one step.
        zero_point: The code that stands for zero.

    Examples:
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
    tensor_scale: Tensor | float | None = None,
    dtype: torch.dtype = torch.float32,
) -> QTensor:
    """Makes a QTensor from codes, one for each element. Codes of 8 bits or more are not copied.

    Args:
        codes: A tensor of codes, which are not packed.
        scale: The size of one step, for each block.
        zero_point: As for `torchq.quantize`.
        qtype: The type of the codes. By default it is their dtype.
        axis: As for `torchq.quantize`.
        block_size: As for `torchq.quantize`.
        offset: As for `torchq.quantize`.
        tensor_scale: As for `torchq.quantize`.
        dtype: The floating dtype that the codes decode to.

    Examples:
        >>> torchq.from_codes(torch.tensor([1, 5], dtype=torch.uint8), 0.5, 3)
        QTensor([-1.,  1.], qtype=uint8, scale=0.5, zero_point=3)
    """
    scheme = arguments.scheme_for("codes", codes, scale, qtype, axis, block_size)
    given = arguments.parameters_for(scheme, scale, zero_point, offset, tensor_scale)
    return QTensor(Cell(encoding.adopt(codes, given, scheme, dtype)))

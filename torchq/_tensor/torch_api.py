"""The functions of PyTorch's own quantized tensors, and conversion from and to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import QTypeLike, find_qtype
from torchq._tensor.creation import Request, create
from torchq._tensor.functional import from_codes, quantize
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme
from torchq._torch_internals import empty_per_channel_quantized, empty_per_tensor_quantized


def quantize_per_tensor(
    input: Tensor | Sequence[Tensor], scale: Any, zero_point: Any, dtype: QTypeLike
) -> Any:
    """Quantizes a tensor with one scale and one zero point, as torch's function of this name does.

    Args:
        input: A floating tensor, or a list of them.
        scale: The size of one step, or one for each tensor of a list.
        zero_point: The code that stands for zero, or one for each tensor of a list.
        dtype: The type of the codes, such as `torchq.qint8`. torch's own dtypes are accepted too.

    Examples:
        >>> torchq.quantize_per_tensor(torch.tensor([-1.0, 2.0]), 0.1, 10, torchq.quint8).int_repr()
        tensor([ 0, 30], dtype=torch.uint8)
    """
    if not isinstance(input, Sequence):
        return quantize(input, scale, zero_point, dtype)
    if not len(input) == len(scale) == len(zero_point):
        raise ValueError(
            f"torchq: got {len(input)} tensors, {len(scale)} scales and {len(zero_point)} "
            "zero points"
        )
    return tuple(quantize(*each, dtype) for each in zip(input, scale, zero_point, strict=True))


def quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: QTypeLike
) -> QTensor:
    """Quantizes a tensor with a scale and a zero point for each index along one dimension.

    Args:
        input: The floating tensor to quantize.
        scales: The size of one step, for each channel.
        zero_points: The code that stands for zero, for each channel. As in torch, floating ones are
            not rounded.
        axis: The dimension of the channels.
        dtype: The type of the codes, such as `torchq.qint8`. torch's own dtypes are accepted too.

    Examples:
        >>> x, scales = torch.ones(2), torch.tensor([0.5, 0.25])
        >>> torchq.quantize_per_channel(x, scales, torch.tensor([0, 1]), 0, torchq.qint8).int_repr()
        tensor([2, 5], dtype=torch.int8)
    """
    scales, zero_points = scales.to(input.device), zero_points.to(input.device)
    return quantize(
        input, scales, qtype=dtype, axis=axis, **_zero_point_or_offset(scales, zero_points)
    )


def quantize_per_tensor_dynamic(input: Tensor, dtype: QTypeLike, reduce_range: bool) -> Tensor:
    """Quantizes a tensor with one scale and one zero point, which it chooses from its range.

    Args:
        input: The floating tensor to quantize.
        dtype: The type of the codes. With `torch.float16` it only casts the tensor.
        reduce_range: Whether to leave the codes' top bit unused.

    Examples:
        >>> x = torch.tensor([-1.0, 254.0])
        >>> torchq.quantize_per_tensor_dynamic(x, torchq.quint8, False)
        QTensor([ -1., 254.], qtype=uint8, scale=1, zero_point=1)
    """
    if dtype == torch.float16:
        return input.half()
    qtype = find_qtype(dtype)
    if not reduce_range:
        return quantize(input, qtype=dtype, symmetric=False)
    if qtype.name not in ("int8", "uint8"):
        raise ValueError(f"torchq: reduce_range needs int8 or uint8, but got {qtype.name}")
    scale, zero_point = ops.choose_qparams.default(
        input, qtype.name.replace("8", "7"), symmetric=False
    )
    request = Request(Scheme(qtype.name, axis=None, block_size=None), symmetric=False, check=False)
    return create(QTensor, input, Parameters(scale, zero_point), request)


def int_repr(input: QTensor) -> Tensor:
    """Returns a copy of the codes, one for each element.

    Args:
        input: Any QTensor.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([1.0, 2.0]), 0.5, 3)
        >>> torchq.int_repr(qt)
        tensor([5, 7], dtype=torch.int8)
    """
    return _checked("int_repr", input).int_repr()


def q_scale(input: QTensor) -> float:
    """Returns the scale as a number.

    Args:
        input: A QTensor that is quantized per tensor.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([1.0, 2.0]), 0.5, 3)
        >>> torchq.q_scale(qt)
        0.5
    """
    return _checked("q_scale", input).q_scale()


def q_zero_point(input: QTensor) -> int:
    """Returns the zero point as a number.

    Args:
        input: A QTensor that is quantized per tensor.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([1.0, 2.0]), 0.5, 3)
        >>> torchq.q_zero_point(qt)
        3
    """
    return _checked("q_zero_point", input).q_zero_point()


def q_per_channel_axis(input: QTensor) -> int:
    """Returns the dimension along which each index has its own scale.

    Args:
        input: A QTensor that is quantized per channel.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([[127.0], [254.0]]), axis=0)
        >>> torchq.q_per_channel_axis(qt)
        0
    """
    return _checked("q_per_channel_axis", input).q_per_channel_axis()


def q_per_channel_scales(input: QTensor) -> Tensor:
    """Returns a copy of each channel's scale.

    Args:
        input: A QTensor that is quantized per channel.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([[127.0], [254.0]]), axis=0)
        >>> torchq.q_per_channel_scales(qt)
        tensor([1., 2.], dtype=torch.float64)
    """
    return _checked("q_per_channel_scales", input).q_per_channel_scales()


def q_per_channel_zero_points(input: QTensor) -> Tensor:
    """Returns each channel's zero point. Offsets are given as fractional zero points.

    Args:
        input: A QTensor that is quantized per channel.

    Examples:
        >>> qt = torchq.quantize(torch.tensor([[127.0], [254.0]]), axis=0)
        >>> torchq.q_per_channel_zero_points(qt)
        tensor([0, 0])
    """
    return _checked("q_per_channel_zero_points", input).q_per_channel_zero_points()


def from_torch_tensor(tensor: Tensor) -> QTensor:
    """Copies one of torch's own quantized tensors into a QTensor with the same codes."""
    if not getattr(tensor, "is_quantized", False):
        kind = getattr(tensor, "dtype", type(tensor).__name__)
        raise TypeError(
            f"torchq: from_torch takes a quantized tensor of torch's or a model, but got {kind}"
        )
    qtype = find_qtype(tensor.dtype)
    if qtype.packed and not tensor.is_contiguous():
        raise ValueError(f"torchq: torch can't read a {tensor.dtype} tensor that isn't contiguous")
    codes = tensor.int_repr()
    if qtype.packed:  # torch packs the flattened tensor
        codes = ops._unpack.default(codes, qtype.name, [tensor.numel()]).view(tensor.shape)
    if tensor.qscheme() == torch.per_tensor_affine:
        return from_codes(codes, tensor.q_scale(), tensor.q_zero_point(), qtype.name)
    scales, axis = tensor.q_per_channel_scales(), tensor.q_per_channel_axis()
    keyword = _zero_point_or_offset(scales, tensor.q_per_channel_zero_points())
    return from_codes(codes, scales, qtype=qtype.name, axis=axis, **keyword)


def to_torch(qt: QTensor) -> Tensor:
    """Copies a QTensor into one of torch's own quantized tensors, of a type that fits its codes.

    Args:
        qt: A QTensor of integers that is quantized per tensor or per channel.

    Examples:
        >>> torchq.to_torch(torchq.quantize(torch.tensor([1.0, 2.0]), 0.5)).dtype
        torch.qint8
    """
    _checked("to_torch", qt)
    if empty_per_tensor_quantized is None or empty_per_channel_quantized is None:
        raise RuntimeError(f"torchq: torch {torch.__version__} has no quantized tensors")
    scheme, name = qt._stored.scheme, qt.qtype
    if not qt._stored.qtype.is_integer:
        raise ValueError(f"torchq: torch's quantized tensors hold integers, but this one is {name}")
    if scheme.block_size is not None or (scheme.per_tensor and qt.offset is not None):
        raise ValueError(
            "torchq: torch quantizes per tensor or per channel, with offsets only per channel, but "
            f"this tensor has {scheme}" + " and an offset" * (qt.offset is not None)
        )
    codes = qt.int_repr().contiguous()
    if name in ("uint4", "uint2") and qt.is_cpu and (scheme.per_tensor or qt.offset is not None):
        dtype = torch.quint4x2 if name == "uint4" else torch.quint2x4
        codes = ops._pack.default(codes.flatten(), name)
    elif codes.itemsize == 1:
        dtype = torch.qint8 if codes.is_signed() else torch.quint8
    else:
        dtype, codes = torch.qint32, codes.int()
    options: dict[str, Any] = {"dtype": dtype, "device": qt.device}
    if scheme.per_tensor:
        options.update(scale=qt.q_scale(), zero_point=qt.q_zero_point())
        result = empty_per_tensor_quantized(qt.shape, **options)
    else:
        options.update(scales=qt.q_per_channel_scales(), zero_points=qt.q_per_channel_zero_points())
        result = empty_per_channel_quantized(qt.shape, axis=qt.q_per_channel_axis(), **options)
    codes.new_empty(0).set_(result.untyped_storage(), 0, [codes.numel()], [1]).copy_(
        codes.flatten()
    )
    return result


def _zero_point_or_offset(scales: Tensor, zero_points: Tensor) -> dict[str, Any]:
    """Returns torch's zero points as a keyword argument. Fractional ones become offsets."""
    if scales.shape != zero_points.shape:
        raise ValueError(
            f"torchq: scales have shape {list(scales.shape)}, but zero_points "
            f"{list(zero_points.shape)}"
        )
    if zero_points.is_floating_point():
        return {"offset": -zero_points * scales}
    return {"zero_point": zero_points}


def _checked(function: str, value: object) -> QTensor:
    if not isinstance(value, QTensor):
        raise TypeError(f"torchq: {function} takes a QTensor, but got {type(value).__name__}")
    return value

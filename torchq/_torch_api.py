"""The functions of PyTorch's own quantized tensors, and conversion from and to them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torchq._functional import from_codes, quantize
from torchq._library import ops
from torchq._qtypes import QTypeLike, find_qtype
from torchq._tensor.creation import Request, create
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme
from torchq._torch_internals import empty_per_channel_quantized, empty_per_tensor_quantized

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _with_torchs_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lets the first argument be passed as `input=`, which is its name in torch."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if "input" in kwargs:
            kwargs["x"] = kwargs.pop("input")
        return function(*args, **kwargs)

    return call


@_with_torchs_keywords
def quantize_per_tensor(
    x: Tensor | Sequence[Tensor], scale: Any, zero_point: Any, dtype: QTypeLike
) -> Any:
    """:func:`quantize` with one scale. A list of tensors takes a scale and zero point for each.

    >>> torchq.quantize_per_tensor(torch.tensor([-1.0, 2.0]), 0.1, 10, torchq.quint8).int_repr()
    tensor([ 0, 30], dtype=torch.uint8)
    """
    if not isinstance(x, Sequence):
        return quantize(x, scale, zero_point, dtype)
    if not len(x) == len(scale) == len(zero_point):
        raise ValueError(
            f"torchq: got {len(x)} tensors, {len(scale)} scales and {len(zero_point)} zero points"
        )
    return tuple(quantize(*each, dtype) for each in zip(x, scale, zero_point, strict=True))


@_with_torchs_keywords
def quantize_per_channel(
    x: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: QTypeLike
) -> QTensor:
    """:func:`quantize` along an axis. As in torch, floating zero points are not rounded."""
    scales, zero_points = scales.to(x.device), zero_points.to(x.device)
    return quantize(x, scales, qtype=dtype, axis=axis, **_zero_point_or_offset(scales, zero_points))


@_with_torchs_keywords
def quantize_per_tensor_dynamic(x: Tensor, dtype: QTypeLike, reduce_range: bool) -> Tensor:
    """Chooses an asymmetric range from x. `reduce_range` leaves the codes' top bit unused."""
    if dtype == torch.float16:
        return x.half()
    qtype = find_qtype(dtype)
    if not reduce_range:
        return quantize(x, qtype=dtype, symmetric=False)
    if qtype.name not in ("int8", "uint8"):
        raise ValueError(f"torchq: reduce_range needs int8 or uint8, but got {qtype.name}")
    scale, zero_point = ops.choose_qparams.default(x, qtype.name.replace("8", "7"), symmetric=False)
    request = Request(Scheme(qtype.name, axis=None, block_size=None), symmetric=False, check=False)
    return create(QTensor, x, Parameters(scale, zero_point), request)


def _accessor(method: Callable[[QTensor], Result]) -> Callable[[QTensor], Result]:
    @functools.wraps(method)
    def call(input: QTensor) -> Result:
        _check_qtensor(method.__name__, input)
        return method(input)

    return call


int_repr = _accessor(QTensor.int_repr)
q_scale = _accessor(QTensor.q_scale)
q_zero_point = _accessor(QTensor.q_zero_point)
q_per_channel_axis = _accessor(QTensor.q_per_channel_axis)
q_per_channel_scales = _accessor(QTensor.q_per_channel_scales)
q_per_channel_zero_points = _accessor(QTensor.q_per_channel_zero_points)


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
    """Copies a QTensor into one of torch's own quantized tensors, of a type that fits its codes."""
    _check_qtensor("to_torch", qt)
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


def _check_qtensor(function: str, value: object) -> None:
    if not isinstance(value, QTensor):
        raise TypeError(f"torchq: {function} takes a QTensor, but got {type(value).__name__}")

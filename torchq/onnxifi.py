"""Exchanges tensors with a C back end through ONNXIFI's onnxTensorDescriptorV1, without copying.

Both layouts of that struct carry the same tag, so each is a class of its own here.
"""

import ctypes
import math
from ctypes import POINTER, c_char_p, c_float, c_int32, c_uint8, c_uint32, c_uint64
from types import SimpleNamespace

import torch
from torch import Tensor

from torchq._tensor.functional import from_codes
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import WHOLE

__all__ = ["PerAxisDescriptor", "PerTensorDescriptor", "describe", "from_descriptor"]

_TAG = 0x43DFBF69
_MEMORY_TYPES = {"cpu": 0, "cuda": 1}
_DTYPES = {
    1: torch.float32,
    2: torch.uint8,
    3: torch.int8,
    4: torch.uint16,
    5: torch.int16,
    6: torch.int32,
    7: torch.int64,
    10: torch.float16,
    11: torch.float64,
    12: torch.uint32,
    13: torch.uint64,
    14: torch.complex64,
    15: torch.complex128,
    16: torch.bfloat16,
}
_DATA_TYPES = {dtype: number for number, dtype in _DTYPES.items()}
_MOST_DIMENSIONS = 64
_COMMON_FIELDS = (
    ("tag", c_int32),
    ("name", c_char_p),
    ("dataType", c_uint64),
    ("memoryType", c_uint64),
    ("dimensions", c_uint32),
    ("shape", POINTER(c_uint64)),
)


class PerTensorDescriptor(ctypes.Structure):
    """The struct in its layout of 72 bytes, in which a value is ``scale * (code - bias)``.

    Examples:
        >>> descriptor = torchq.onnxifi.describe(torchq.quantize(torch.ones(2), 0.5, 3))
        >>> descriptor.scale, descriptor.bias
        (0.5, 3)
    """

    _fields_ = (
        *_COMMON_FIELDS,
        ("is_quantized", c_uint8),
        ("scale", c_float),
        ("bias", c_int32),
        ("buffer", c_uint64),
    )


class PerAxisDescriptor(ctypes.Structure):
    """The struct in its later layout of 96 bytes, with parameters for each group on an axis.

    Examples:
        >>> qt = torchq.quantize(torch.randn(4, 8), axis=0)
        >>> torchq.onnxifi.describe(qt, layout="per_axis").quantizationParams
        4
    """

    _fields_ = (
        *_COMMON_FIELDS,
        ("quantizationAxis", c_uint32),
        ("quantizationParams", c_uint64),
        ("scales", POINTER(c_float)),
        ("biases", POINTER(c_int32)),
        ("isOffline", c_uint8),
        ("buffer", c_uint64),
    )


Descriptor = PerTensorDescriptor | PerAxisDescriptor
_LAYOUTS: dict[str, type[Descriptor]] = {
    "per_tensor": PerTensorDescriptor,
    "per_axis": PerAxisDescriptor,
}


def describe(tensor: Tensor, name: str = "", *, layout: str = "per_tensor") -> Descriptor:
    """Returns a descriptor of a tensor's memory. The descriptor keeps that memory alive.

    Args:
        tensor: A contiguous tensor or QTensor.
        name: The name that the back end will see.
        layout: "per_tensor" or "per_axis": the one that the back end was compiled with.

    Examples:
        >>> torchq.onnxifi.describe(torch.ones(2, 3), name="input").dimensions
        2
    """
    if layout not in _LAYOUTS:
        raise ValueError(f"torchq: layout must be per_tensor or per_axis, but got {layout!r}")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"torchq: describe takes a tensor, but got {type(tensor).__name__}")
    descriptor = _LAYOUTS[layout](tag=_TAG, name=name.encode(), dimensions=tensor.ndim)
    data = tensor.detach()
    if isinstance(tensor, QTensor):
        _describe_parameters(descriptor, tensor)
        data = tensor.codes.detach()
    if data.dtype not in _DATA_TYPES or data.device.type not in _MEMORY_TYPES:
        raise ValueError(f"torchq: ONNXIFI can't describe {data.dtype} on {data.device}")
    if data.layout != torch.strided or not data.is_contiguous() or data.is_conj() or data.is_neg():
        raise ValueError(
            "torchq: ONNXIFI describes only contiguous memory; pass "
            "tensor.clone(memory_format=torch.contiguous_format)"
        )
    descriptor.dataType = _DATA_TYPES[data.dtype]
    descriptor.memoryType = _MEMORY_TYPES[data.device.type]
    descriptor.shape = (c_uint64 * data.ndim)(*data.shape)
    descriptor.buffer = data.data_ptr()
    descriptor.owner = data
    return descriptor


def from_descriptor(descriptor: Descriptor, owner: object = None) -> Tensor:
    """Returns a tensor or a QTensor over a descriptor's buffer, without copying it.

    Args:
        descriptor: A struct of either layout, which the result keeps alive.
        owner: Another object to keep alive, such as the one that frees the buffer.

    Examples:
        >>> torchq.onnxifi.from_descriptor(torchq.onnxifi.describe(torch.ones(2)))
        tensor([1., 1.])
    """
    if not isinstance(descriptor, Descriptor):
        raise TypeError(
            "torchq: from_descriptor takes a PerTensorDescriptor or a PerAxisDescriptor, but got "
            f"{type(descriptor).__name__}"
        )
    data = _borrow(descriptor, owner)
    if isinstance(descriptor, PerTensorDescriptor):
        return (
            from_codes(data, descriptor.scale, descriptor.bias) if descriptor.is_quantized else data
        )
    count, axis = descriptor.quantizationParams, descriptor.quantizationAxis
    if count == 0:
        return data
    _expect(descriptor.scales and descriptor.biases, "null scales or biases")
    if count == 1:
        return from_codes(data, descriptor.scales[0], descriptor.biases[0])
    _expect(
        axis < data.ndim and count <= data.shape[axis] and data.shape[axis] % count == 0,
        f"{count} scales, which don't divide axis {axis} of shape {list(data.shape)}",
    )
    scale = torch.tensor(descriptor.scales[:count], dtype=torch.float32, device=data.device)
    bias = torch.tensor(descriptor.biases[:count], device=data.device)
    if count == data.shape[axis]:
        return from_codes(data, scale, bias, axis=axis)
    block = [data.shape[axis] // count if dim == axis else WHOLE for dim in range(data.ndim)]
    grid = [count if dim == axis else 1 for dim in range(data.ndim)]
    return from_codes(data, scale.view(grid), bias.view(grid), block_size=block)


def _describe_parameters(descriptor: Descriptor, qt: QTensor) -> None:
    stored = qt._stored
    grid = stored.grid
    divided = [dim for dim in range(qt.ndim) if not grid.is_whole(dim)]
    reasons = {
        "its quantized tensors hold integers": not stored.qtype.is_integer,
        "it has no types below 8 bits": stored.qtype.packed,
        "it has no real-valued offsets": qt.offset is not None,
        "its scales are float32, and these are float64": qt.scale.dtype == torch.float64,
        "its scales cover equal groups along one axis": len(divided) > 1
        or any(qt.shape[dim] % grid.extents[dim] for dim in divided)
        or qt.scale.numel() == 0,
        'this layout has one scale; pass layout="per_axis"': divided
        and isinstance(descriptor, PerTensorDescriptor),
    }
    for reason, applies in reasons.items():
        if applies:
            raise ValueError(f"torchq: ONNXIFI can't describe {stored.scheme}: {reason}")
    scales, biases = qt.scale.flatten().tolist(), qt.zero_point.flatten().tolist()
    if isinstance(descriptor, PerTensorDescriptor):
        descriptor.is_quantized, descriptor.scale, descriptor.bias = 1, scales[0], biases[0]
    else:
        # Glow accepts only axis 1, even with a single scale.
        descriptor.quantizationAxis = divided[0] if divided else 1
        descriptor.quantizationParams = len(scales)
        descriptor.scales = (c_float * len(scales))(*scales)
        descriptor.biases = (c_int32 * len(biases))(*biases)


def _borrow(descriptor: Descriptor, owner: object) -> Tensor:
    devices = {number: device for device, number in _MEMORY_TYPES.items()}
    _expect(descriptor.tag == _TAG, f"the tag {descriptor.tag:#x}, and not {_TAG:#x}")
    _expect(descriptor.dataType in _DTYPES, f"the unknown dataType {descriptor.dataType}")
    _expect(
        descriptor.memoryType in devices,
        f"the memoryType {descriptor.memoryType}, which is neither CPU nor CUDA",
    )
    _expect(not getattr(descriptor, "isOffline", 0), "no data: it is offline")
    rank = descriptor.dimensions
    _expect(
        rank <= _MOST_DIMENSIONS and (descriptor.shape or not rank),
        f"no shape of {rank} dimensions",
    )
    shape, dtype = descriptor.shape[:rank], _DTYPES[descriptor.dataType]
    _expect(
        math.prod(n or 1 for n in shape) * dtype.itemsize < 2**62, f"the impossible shape {shape}"
    )
    address, size = descriptor.buffer, math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device=devices[descriptor.memoryType])
    _expect(
        address and address % min(dtype.itemsize, 8) == 0,
        f"a null or unaligned buffer, {address:#x}",
    )
    if devices[descriptor.memoryType] == "cpu":
        memory = (c_uint8 * size).from_address(address)
        vars(memory)["owners"] = descriptor, owner
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    array = SimpleNamespace(__cuda_array_interface__=interface, owners=(descriptor, owner))
    return torch.as_tensor(array).view(dtype).view(shape)


def _expect(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"torchq: the descriptor has {fault}")

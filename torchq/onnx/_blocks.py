"""Writes ONNX operators for blocks and packed bytes. Only a packed dimension must be static."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir, opset21

from torchq._qtypes import QType
from torchq._tensor.scheme import WHOLE, Scheme

# onnxscript's operators are typed for its own script mode, and not for the exporter's values.
Value = Any
op: Any = opset21
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
SPREAD = "torchq.spread"
BEYOND_ANY_SIZE = 2**62


class UnsupportedError(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"torchq: ONNX export doesn't support {what}")


def constant(value: Any, dtype: Any = np.float32) -> Value:
    return op.Constant(value=ir.tensor(np.asarray(value, dtype)))


def integers(*values: int) -> Value:
    return constant(values, np.int64)


def cast(value: Value, dtype: ir.DataType) -> Value:
    if value.dtype == dtype:
        return value
    result = op.Cast(value, to=dtype)
    result.dtype, result.shape = dtype, value.shape
    return result


def tapped(value: Value) -> Value:
    """Passes a value through an Identity, whose input follows whatever later takes its place."""
    result = op.Identity(value)
    result.dtype, result.shape = value.dtype, value.shape
    return result


class Blocks:
    """The blocks of a tensor. `sizes` are numbers where they are static; `shape` is a value."""

    def __init__(self, scheme: Scheme, sizes: Sequence[Any], tensor: Value) -> None:
        self.scheme, self.sizes, self.extents = scheme, list(sizes), scheme.extents(len(sizes))
        static = all(isinstance(size, int) for size in self.sizes)
        self.shape = integers(*self.sizes) if static else op.Shape(tensor)

    def for_node(self, *parameters: Value) -> tuple[list[Value], dict[str, int]]:
        """Reshapes parameters as QuantizeLinear takes them, and returns that node's attributes."""
        divided = [dim for dim, extent in enumerate(self.extents) if extent != WHOLE]
        if not divided:
            return [op.Reshape(p, integers()) for p in parameters], {}
        if [self.extents[dim] for dim in divided] == [1]:
            return [op.Reshape(p, integers(-1)) for p in parameters], {"axis": divided[0]}
        # Its blocks run along one axis, so along the others each element gets its parameters.
        lengths = [
            extent if extent != WHOLE else size if isinstance(size, int) else 1
            for size, extent in zip(self.sizes, self.extents, strict=True)
        ]
        axis = max(reversed(range(len(lengths))), key=lengths.__getitem__)
        dims = [dim for dim in range(len(lengths)) if dim != axis or lengths[dim] == 1]
        spread = [self._spread(parameter, dims) for parameter in parameters]
        return spread, {"axis": axis, "block_size": lengths[axis]}

    def broadcastable(self, parameter: Value) -> Value:
        """Reshapes or repeats a parameter so that it broadcasts to the tensor's elements."""
        if self.scheme.block_size is None:
            return op.Reshape(parameter, integers(*(-1 if e == 1 else 1 for e in self.extents)))
        return self._spread(parameter, [dim for dim, e in enumerate(self.extents) if e > 1])

    def reduce(self, values: Value, reduction: Any) -> Value:
        """Reduces each block to one value, in the scale's shape. Zeros pad a short block."""
        for dim, extent in enumerate(self.extents):
            if extent == WHOLE:
                values = reduction(values, integers(dim))
            elif extent > 1:
                padding = op.Mod(op.Neg(self._size(dim)), integers(extent))
                values = op.Pad(
                    values, op.Concat(integers(0), padding, axis=0), None, integers(dim)
                )
                before, after = op.Shape(values, end=dim), op.Shape(values, start=dim + 1)
                values = op.Reshape(values, op.Concat(before, integers(-1, extent), after, axis=0))
                values = reduction(values, integers(dim + 1), keepdims=0)
        if self.scheme.block_size is not None:
            return values
        return op.Reshape(values, integers() if self.scheme.per_tensor else integers(-1))

    def _size(self, dim: int) -> Value:
        return op.Gather(self.shape, integers(dim))

    def _spread(self, parameter: Value, dims: list[int]) -> Value:
        for dim in dims:
            if self.extents[dim] != 1:
                extent = BEYOND_ANY_SIZE if self.extents[dim] == WHOLE else self.extents[dim]
                start, step = constant(0, np.int64), constant(1, np.int64)
                elements = op.Range(start, op.Reshape(self._size(dim), integers()), step)
                parameter = op.Gather(parameter, op.Div(elements, integers(extent)), axis=dim)
                parameter.producer().metadata_props[SPREAD] = "true"
        return parameter


def pack(codes: Value, length: Any, qtype: QType) -> Value:
    """Packs codes along the last dimension, by building each byte as the sum of its eight bits."""
    bits = np.arange(-(-_static(length) * qtype.bits // 8) * 8).reshape(-1, 8)
    element, weight = bits // qtype.bits, (bits < length * qtype.bits) << bits % 8
    unsigned = op.Mod(cast(codes, INT32), constant(2**qtype.bits, np.int32))
    holder = op.Gather(unsigned, constant(element.clip(max=length - 1), np.int64), axis=-1)
    shifted = op.Div(holder, constant(1 << bits % qtype.bits, np.int32))
    terms = op.Mul(op.Mod(shifted, constant(2, np.int32)), constant(weight, np.int32))
    packed = cast(op.ReduceSum(terms, integers(-1), keepdims=0), ir.DataType.UINT8)
    packed.meta["unpacked"] = codes, length
    return packed


def unpack(packed: Value, length: Any, qtype: QType) -> Value:
    """Unpacks codes. Each is read from the byte that it starts in and the one that it ends in."""
    codes, packed_length = packed.meta.get("unpacked", (None, None))
    if packed_length == _static(length):
        return codes
    start, wide = np.arange(length) * qtype.bits, cast(packed, INT32)
    first, last = (
        op.Gather(wide, constant(bit // 8, np.int64), axis=-1)
        for bit in (start, start + qtype.bits - 1)
    )
    both = op.Add(first, op.Mul(last, constant(256, np.int32)))
    lowest = constant(qtype.qmin, np.int32)
    above = op.Sub(op.Div(both, constant(1 << start % 8, np.int32)), lowest)
    codes = op.Add(op.Mod(above, constant(2**qtype.bits, np.int32)), lowest)
    return cast(codes, ir.DataType.INT8 if qtype.qmin else ir.DataType.UINT8)


def _static(length: Any) -> int:
    if not isinstance(length, int):
        raise UnsupportedError("a packed QTensor whose last dimension is dynamic")
    return length

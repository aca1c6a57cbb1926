"""Translates the ops that quantize and dequantize. Each function takes its op's arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from torchq._library import ops
from torchq._qtypes import QType, find_qtype
from torchq._tensor.scheme import Scheme
from torchq.onnx._blocks import (
    DOUBLE,
    FLOAT,
    INT32,
    Blocks,
    UnsupportedError,
    Value,
    cast,
    constant,
    integers,
    op,
    pack,
    unpack,
)

_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), 2.0**-149


def _type_of(qtype: QType, narrowest: int = 8) -> ir.DataType:
    bits = max(narrowest, 2 ** math.ceil(math.log2(qtype.bits)))
    return ir.DataType[f"{'INT' if qtype.qmin else 'UINT'}{bits}"]


def float32(value: Value) -> Value:
    if value.dtype == DOUBLE:
        raise UnsupportedError("quantization in float64")
    return cast(value, FLOAT)


def integer_type(name: str) -> QType:
    if name.startswith("_") or not find_qtype(name).is_integer:
        raise UnsupportedError(f"qtype {name.removeprefix('_').removesuffix('_tensor')}")
    return find_qtype(name)


def _without_nan(x: Value, instead: float = 0) -> Value:
    """ONNX leaves the code of a NaN undefined."""
    return op.Where(op.IsNaN(x), constant(instead), x)


class Quantizer:
    """Holds one call's parameters, and writes the nodes that quantize and dequantize by them."""

    def __init__(
        self,
        tensor: Value,
        sizes: Sequence[Any],
        scale: Value,
        qtype: str,
        axis: int | None,
        block_size: list[int] | None,
        *,
        zero_point: Value = None,
        offset: Value = None,
    ) -> None:
        self.qtype = integer_type(qtype)
        self.blocks = Blocks(Scheme.of(qtype, axis, block_size), sizes, tensor)
        self.scale, self.offset, self.zero_point = cast(scale, FLOAT), None, None
        if offset is not None:
            self.offset = self._for_each_block(cast(offset, FLOAT))
        if zero_point is not None:
            zero_point = self._for_each_block(cast(zero_point, DOUBLE))
            self.zero_point = self._clip(op.Round(zero_point), np.float64)

    def _for_each_block(self, parameter: Value) -> Value:
        """Gives a parameter that all blocks share the scale's shape."""
        if static_count(parameter) != 1:
            return parameter
        return op.Expand(op.Reshape(parameter, integers()), op.Shape(self.scale))

    def fake_quantize(self, x: Value, dtype: ir.DataType = FLOAT) -> Value:
        """Writes the bare pair of nodes, which runtimes fuse with the operators around it."""
        return self.dequantize(self._encode(self._less_offset(x)), dtype)

    def quantize(self, x: Value) -> Value:
        """Returns the codes, in the dtype that torch would store them in."""
        return self._encode(_without_nan(self._less_offset(x)))

    def _less_offset(self, x: Value) -> Value:
        x = float32(x)
        return x if self.offset is None else op.Sub(x, self.blocks.broadcastable(self.offset))

    def _encode(self, x: Value) -> Value:
        if self.qtype.bits == 32:
            codes = cast(op.Round(op.Div(x, self.blocks.broadcastable(self.scale))), DOUBLE)
            if self.zero_point is not None:
                codes = op.Add(codes, self.blocks.broadcastable(self.zero_point))
            return cast(self._clip(codes, np.float64), INT32)
        exact = self.qtype.bits in (4, 8, 16)
        dtype = _type_of(self.qtype, 4 if exact else 8)
        parameters, attributes = self._for_node(dtype, explicit=True)
        native = op.QuantizeLinear(x, *parameters, **attributes)
        native.dtype = dtype
        codes = cast(native, _type_of(self.qtype))
        if not exact:
            codes = self._clip(codes, dtype.numpy())
        codes.meta["native"] = native if exact else None
        return codes

    def dequantize(self, codes: Value, dtype: ir.DataType) -> Value:
        if dtype == DOUBLE:
            raise UnsupportedError("quantization in float64")
        if self.qtype.bits == 32 and self.zero_point is not None:
            steps = op.Sub(cast(codes, DOUBLE), self.blocks.broadcastable(self.zero_point))
            values = op.Mul(cast(steps, FLOAT), self.blocks.broadcastable(self.scale))
        else:
            # QuantizeLinear's own result goes in uncast, so that runtimes see a pair to fuse.
            narrow = _type_of(self.qtype, 4)
            native = codes.meta.get("native")
            if native is None or (native.dtype != narrow and self.zero_point is not None):
                native = cast(codes, narrow)
            parameters, attributes = self._for_node(
                native.dtype, native is codes.meta.get("native")
            )
            values = op.DequantizeLinear(native, *parameters, **attributes)
        if self.offset is not None:
            values = op.Add(values, self.blocks.broadcastable(self.offset))
        values.dtype = FLOAT
        return cast(values, dtype)

    def _for_node(self, dtype: ir.DataType, explicit: bool) -> tuple[list[Value], dict[str, int]]:
        """Returns a QuantizeLinear or DequantizeLinear node's parameters and attributes.

        With `explicit`, it writes out zero points of 0. ONNX Runtime's optimizer breaks a pair of
        int8 nodes that lacks them.
        """
        zero_point = self.zero_point
        if zero_point is None and not explicit:
            return self.blocks.for_node(self.scale)
        if zero_point is None:
            zero_point = op.Expand(constant(0, np.int32), op.Shape(self.scale))
        (scale, zero_point), attributes = self.blocks.for_node(self.scale, zero_point)
        return [scale, cast(cast(zero_point, INT32), dtype)], attributes

    def _clip(self, codes: Value, dtype: Any) -> Value:
        return op.Clip(codes, constant(self.qtype.qmin, dtype), constant(self.qtype.qmax, dtype))


def leaf_quantizer(
    tensor: Value,
    sizes: Sequence[Any],
    scale: Value,
    slot: Value,
    qtype: str,
    axis: int | None,
    block_size: list[int] | None,
    holds_offset: bool,
    seed: Value = None,
) -> Quantizer:
    """Reads a leaf op's arguments, in which a zero point and an offset share one slot."""
    if seed is not None:
        raise UnsupportedError("stochastic rounding")
    zero_point, offset = (None, slot) if holds_offset else (slot, None)
    return Quantizer(
        tensor, sizes, scale, qtype, axis, block_size, zero_point=zero_point, offset=offset
    )


def _quantize(x: Value, *arguments: Any) -> Value:
    *operands, dtype, _ = arguments
    return cast(leaf_quantizer(x, x.shape, *operands).quantize(x), dtype)


def _dequantize(q: Value, scale: Value, *arguments: Any) -> Value:
    *operands, dtype, _ = arguments
    return leaf_quantizer(q, q.shape, float32(scale), *operands).dequantize(q, dtype)


def _fake_quantize(x: Value, *arguments: Any) -> Value:
    *operands, dtype, _ = arguments
    return leaf_quantizer(x, x.shape, *operands).fake_quantize(x, dtype)


def _quantize_packed(x: Value, *arguments: Any) -> Value:
    quantizer = leaf_quantizer(x, x.shape, *arguments[:-1])
    return pack(quantizer.quantize(x), x.shape[-1], quantizer.qtype)


def _dequantize_packed(packed: Value, scale: Value, slot: Value, qtype: str, *rest: Any) -> Value:
    *operands, size, dtype = rest
    codes = _unpack(packed, qtype, size)
    return leaf_quantizer(codes, size, float32(scale), slot, qtype, *operands).dequantize(
        codes, dtype
    )


def _pack(codes: Value, qtype: str) -> Value:
    return pack(codes, codes.shape[-1], find_qtype(qtype))


def _unpack(packed: Value, qtype: str, size: list[Any]) -> Value:
    return unpack(packed, size[-1], find_qtype(qtype))


def choose_qparams(
    x: Value,
    qtype: str = "int8",
    axis: int | None = None,
    block_size: list[int] | None = None,
    symmetric: bool = True,
) -> tuple[Value, Value]:
    kind, blocks = integer_type(qtype), Blocks(Scheme.of(qtype, axis, block_size), x.shape, x)
    x, zero, half = float32(x), constant(0), 2 ** (kind.bits - 1)
    if symmetric:
        extent, levels = blocks.reduce(op.Abs(x), op.ReduceMax), constant(half - 1)
    else:
        low = op.Min(blocks.reduce(x, op.ReduceMin), zero)
        high = op.Max(blocks.reduce(x, op.ReduceMax), zero)
        shrink = op.Where(op.IsInf(op.Sub(high, low)), constant(0.5), constant(1))
        extent = op.Sub(op.Mul(high, shrink), op.Mul(low, shrink))
        levels = op.Mul(constant(2 * half - 1), shrink)
    scale = op.Max(op.Div(extent, levels), constant(_SMALLEST))
    scale = op.Where(op.Equal(extent, zero), constant(1), scale)
    # This sum is 0, or NaN for a block that isn't finite. ReduceMax may pass over a NaN.
    scale = op.Add(scale, blocks.reduce(op.Sub(x, x), op.ReduceSum))
    if symmetric:
        zero_point = op.Expand(constant(kind.qmin + half, np.int32), op.Shape(scale))
    else:
        zero_point = op.Round(op.Sub(constant(kind.qmin), op.Div(low, scale)))
        zero_point = cast(_without_nan(zero_point), DOUBLE)
        zero_point = op.Clip(zero_point, *(constant(q, np.float64) for q in (kind.qmin, kind.qmax)))
    return scale, cast(zero_point, _type_of(kind))


def _quantize_dynamic(x: Value, *arguments: Any) -> tuple[Value, Value, Value]:
    qtype, axis, block_size, symmetric, packed = arguments
    scale, zero_point = choose_qparams(x, qtype, axis, block_size, symmetric)
    usable = _without_nan(scale, 1)
    quantizer = Quantizer(x, x.shape, usable, qtype, axis, block_size, zero_point=zero_point)
    # The whole of a block without a scale gets its zero point.
    codes = quantizer.quantize(
        op.Add(float32(x), quantizer.blocks.broadcastable(op.Sub(scale, scale)))
    )
    return pack(codes, x.shape[-1], quantizer.qtype) if packed else codes, scale, zero_point


def _quantize_blocks(x: Value, tensor_scale: Value, qtype: str, *arguments: Any) -> None:
    raise UnsupportedError(f"qtype {qtype}")


def _requantize(q: Value, *arguments: Any) -> Value:
    scale, zero_point, new_scale, new_zero_point, qtype, *blocks = arguments

    def quantizer(scale: Value, zero_point: Value, qtype: str) -> Quantizer:
        axis, block_size = (None, None) if static_count(scale) == 1 else blocks
        return Quantizer(q, q.shape, scale, qtype, axis, block_size, zero_point=zero_point)

    values = quantizer(scale, zero_point, q.dtype.name.lower()).dequantize(q, FLOAT)
    return quantizer(new_scale, new_zero_point, qtype).quantize(values)


def _range(low: Value, high: Value, signed: bool) -> tuple[Value, Value, Value, Value]:
    """Returns the range's ends, the value of code 0, and its distance from the top code."""
    low, high = (op.Reshape(cast(end, FLOAT), integers()) for end in (low, high))
    if not signed:
        return low, high, low, op.Sub(high, low)
    reach = op.Max(op.Abs(low), op.Abs(high))
    return op.Neg(reach), reach, constant(0), reach


def _quantize_range(x: Value, low: Value, high: Value, *arguments: Any) -> tuple[Value, ...]:
    *_, signed, dtype = arguments
    *ends, offset, extent = _range(low, high, signed)
    bottom, top, half = (-127, 127, 0.5) if signed else (0, 255, 0.49999997)
    multiplier = op.Clip(op.Div(constant(top), extent), constant(-_LARGEST), constant(_LARGEST))
    steps = _without_nan(op.Mul(op.Sub(cast(x, FLOAT), offset), multiplier))
    position = op.Add(steps, op.Mul(op.Sign(steps), constant(half)))
    codes = cast(op.Clip(position, constant(bottom), constant(top)), INT32)
    return cast(codes, dtype), *(op.Reshape(end, integers(1)) for end in ends)


def _dequantize_range(q: Value, low: Value, high: Value, *arguments: Any) -> Value:
    signed = arguments[-1]
    *_, offset, extent = _range(low, high, signed)
    codes = cast(q, ir.DataType.INT8 if signed else ir.DataType.UINT8)
    scale = op.Div(extent, constant(127 if signed else 255))
    return op.Add(op.DequantizeLinear(codes, scale), offset)


def static_count(value: Value) -> int | None:
    known = value.shape is not None and value.shape.is_static()
    return math.prod(value.shape) if known else None


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    ops._quantize.default: _quantize,
    ops._dequantize.default: _dequantize,
    ops._fake_quantize.default: _fake_quantize,
    ops._quantize_packed.default: _quantize_packed,
    ops._dequantize_packed.default: _dequantize_packed,
    ops._pack.default: _pack,
    ops._unpack.default: _unpack,
    ops.choose_qparams.default: choose_qparams,
    ops._quantize_dynamic.default: _quantize_dynamic,
    ops._quantize_blocks.default: _quantize_blocks,
    ops._requantize.default: _requantize,
    ops._quantize_range.default: _quantize_range,
    ops._dequantize_range.default: _dequantize_range,
}

"""Translates the leaf ops into standard ONNX operators. Each function takes its op's arguments.

It also translates the few ops of torch that torchq calls and that torch's exporter lacks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import ir

from torchq._library import ops
from torchq._qtypes import QType, find_qtype
from torchq._tensor.grid import shared_slot
from torchq._tensor.scheme import WHOLE, Scheme
from torchq.onnx._blocks import (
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
from torchq.onnx._records import RECORD, Convolution, Linear

__all__ = ["TRANSLATIONS", "UnsupportedError"]

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
_LARGEST, _SMALLEST = float(np.finfo(np.float32).max), 2.0**-149
_FLOAT_LIMITS = {
    FLOAT: torch.finfo(torch.float32),
    ir.DataType.FLOAT16: torch.finfo(torch.float16),
    ir.DataType.BFLOAT16: torch.finfo(torch.bfloat16),
}


def _type_of(qtype: QType, narrowest: int = 8) -> ir.DataType:
    bits = max(narrowest, 2 ** math.ceil(math.log2(qtype.bits)))
    return ir.DataType[f"{'INT' if qtype.qmin else 'UINT'}{bits}"]


def _float32(value: Value) -> Value:
    if value.dtype == DOUBLE:
        raise UnsupportedError("quantization in float64")
    return cast(value, FLOAT)


def _integer_type(name: str) -> QType:
    if name.startswith("_") or not find_qtype(name).is_integer:
        raise UnsupportedError(f"qtype {name.removeprefix('_').removesuffix('_tensor')}")
    return find_qtype(name)


class _Grid:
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
        self.qtype = _integer_type(qtype)
        self.blocks = Blocks(Scheme.of(qtype, axis, block_size), sizes, tensor)
        self.scale, self.offset, self.zero_point = cast(scale, FLOAT), None, None
        if offset is not None:
            self.offset = self._for_each_block(cast(offset, FLOAT))
        if zero_point is not None:
            zero_point = self._for_each_block(cast(zero_point, DOUBLE))
            self.zero_point = self._clip(op.Round(zero_point), np.float64)

    def _for_each_block(self, parameter: Value) -> Value:
        """Gives a parameter that all blocks share the scale's shape."""
        if _count(parameter) != 1:
            return parameter
        return op.Expand(op.Reshape(parameter, integers()), op.Shape(self.scale))

    def quantize(self, x: Value) -> Value:
        """Returns the codes, in the dtype that torch would store them in."""
        x = _float32(x)
        if self.offset is not None:
            x = op.Sub(x, self.blocks.broadcastable(self.offset))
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


def _leaf_grid(
    tensor: Value,
    sizes: Sequence[Any],
    scale: Value,
    slot: Value,
    qtype: str,
    axis: int | None,
    block_size: list[int] | None,
    holds_offset: bool,
    seed: Value = None,
) -> _Grid:
    """Reads a leaf op's arguments, in which a zero point and an offset share one slot."""
    if seed is not None:
        raise UnsupportedError("stochastic rounding")
    zero_point, offset = (None, slot) if holds_offset else (slot, None)
    return _Grid(
        tensor, sizes, scale, qtype, axis, block_size, zero_point=zero_point, offset=offset
    )


def _quantize(x: Value, *arguments: Any) -> Value:
    *operands, dtype, _ = arguments
    return cast(_leaf_grid(x, x.shape, *operands).quantize(x), dtype)


def _dequantize(q: Value, scale: Value, *arguments: Any) -> Value:
    *operands, dtype, _ = arguments
    return _leaf_grid(q, q.shape, _float32(scale), *operands).dequantize(q, dtype)


def _fake_quantize(x: Value, *arguments: Any) -> Value:
    *operands, dtype, _ = arguments
    grid = _leaf_grid(x, x.shape, *operands)
    return grid.dequantize(grid.quantize(x), dtype)


def _quantize_packed(x: Value, *arguments: Any) -> Value:
    grid = _leaf_grid(x, x.shape, *arguments[:-1])
    return pack(grid.quantize(x), x.shape[-1], grid.qtype)


def _dequantize_packed(packed: Value, scale: Value, slot: Value, qtype: str, *rest: Any) -> Value:
    *operands, size, dtype = rest
    codes = _unpack(packed, qtype, size)
    return _leaf_grid(codes, size, _float32(scale), slot, qtype, *operands).dequantize(codes, dtype)


def _pack(codes: Value, qtype: str) -> Value:
    return pack(codes, codes.shape[-1], find_qtype(qtype))


def _unpack(packed: Value, qtype: str, size: list[Any]) -> Value:
    return unpack(packed, size[-1], find_qtype(qtype))


def _choose_qparams(
    x: Value,
    qtype: str = "int8",
    axis: int | None = None,
    block_size: list[int] | None = None,
    symmetric: bool = True,
) -> tuple[Value, Value]:
    kind, blocks = _integer_type(qtype), Blocks(Scheme.of(qtype, axis, block_size), x.shape, x)
    x, zero, half = _float32(x), constant(0), 2 ** (kind.bits - 1)
    if symmetric:
        extent, levels = blocks.reduce(op.Abs(x), op.ReduceMax), half - 1
    else:
        low = op.Min(blocks.reduce(x, op.ReduceMin), zero)
        extent, levels = op.Sub(op.Max(blocks.reduce(x, op.ReduceMax), zero), low), 2 * half - 1
    scale = op.Max(op.Div(extent, constant(levels)), constant(_SMALLEST))
    scale = op.Where(op.Equal(extent, zero), constant(1), scale)
    if symmetric:
        zero_point = op.Expand(constant(kind.qmin + half, np.int32), op.Shape(scale))
    else:
        zero_point = cast(op.Round(op.Sub(constant(kind.qmin), op.Div(low, scale))), DOUBLE)
        zero_point = op.Clip(zero_point, *(constant(q, np.float64) for q in (kind.qmin, kind.qmax)))
    return scale, cast(zero_point, _type_of(kind))


def _quantize_dynamic(x: Value, *arguments: Any) -> tuple[Value, Value, Value]:
    qtype, axis, block_size, symmetric, packed = arguments
    scale, zero_point = _choose_qparams(x, qtype, axis, block_size, symmetric)
    grid = _Grid(x, x.shape, scale, qtype, axis, block_size, zero_point=zero_point)
    codes = grid.quantize(x)
    return pack(codes, x.shape[-1], grid.qtype) if packed else codes, scale, zero_point


def _matrix(codes: Value, scale: Value, slot: Value, *arguments: Any) -> Value:
    qtype, *scheme, columns = arguments
    size = [codes.shape[0], columns]
    grid = _leaf_grid(codes, size, cast(scale, FLOAT), slot, qtype, *scheme)
    return grid.dequantize(_unpack(codes, qtype, size) if grid.qtype.packed else codes, FLOAT)


def _linear(*arguments: Any) -> Value:
    *weights, x, bias, qtype, block_size, input_scale, min_rows = arguments
    values, scale = _float32(x), input_scale
    if qtype is not None:
        if min_rows > 1:
            raise UnsupportedError("input_min_rows")
        blocks = [block_size] if scale is None else None
        if scale is None:
            scale = _choose_qparams(x, qtype, block_size=blocks)[0]
        grid = _Grid(x, x.shape, scale, qtype, axis=None, block_size=blocks)
        values = grid.dequantize(grid.quantize(x), FLOAT)
    result = op.MatMul(values, op.Transpose(_matrix(*weights, x.shape[-1])))
    if bias is not None:
        result = op.Add(result, cast(bias, FLOAT))
    result = op.Cast(result, to=x.dtype)
    codes, weight_scale, slot, weight_qtype, axis, weight_blocks, holds_offset = weights
    result.meta[RECORD] = Linear(
        x=x,
        codes=codes,
        scale=weight_scale,
        zero_point=None if holds_offset else slot,
        offset=slot if holds_offset else None,
        qtype=weight_qtype,
        axis=axis,
        block_size=weight_blocks,
        columns=x.shape[-1],
        bias=bias,
        input_scale=input_scale,
        rounds_input=qtype is not None,
    )
    return result


def _rounded_images(x: Value, scale: Value, zero_point: Value) -> Value:
    """Rounds a convolution's input, by a calibrated pair or else by one for each image."""
    axis = 0 if scale is None else None
    if scale is None:
        scale, zero_point = _choose_qparams(x, "uint8", axis, symmetric=False)
    grid = _Grid(x, x.shape, scale, "uint8", axis, None, zero_point=zero_point)
    return grid.dequantize(grid.quantize(x), FLOAT)


def _with_bias(images: Value, bias: Value, x: Value) -> Value:
    """Finishes a convolution of x. ONNX Runtime would round a bias that the node itself added."""
    if bias is not None:
        shape = integers(-1, *[1] * (len(x.shape) - 2))
        images = op.Add(images, op.Reshape(cast(bias, FLOAT), shape))
    return op.Cast(images, to=x.dtype)


def _convolution(x: Value, *arguments: Any) -> Value:
    names = ["codes", "scale", "zero_point", "offset", "qtype", "axis", "block_size", "bias"]
    names += ["kernel_size", "stride", "padding", "dilation", "groups"]
    names += ["input_scale", "input_zero_point"]
    plain = (list(each) if isinstance(each, list) else each for each in arguments)
    given: dict[str, Any] = dict(zip(names, plain, strict=True))
    columns = x.shape[1]
    if isinstance(columns, int):
        columns = columns // given["groups"] * math.prod(given["kernel_size"])
    layer = Convolution(x=x, columns=columns, **given)
    slot, holds_offset = shared_slot(layer.zero_point, layer.offset)  # type: ignore[arg-type]
    matrix = _matrix(
        layer.codes,
        layer.scale,
        slot,
        layer.qtype,
        layer.axis,
        layer.block_size,
        holds_offset,
        columns,
    )
    filters = op.Reshape(matrix, integers(0, -1, *layer.kernel_size))
    images = _rounded_images(x, layer.input_scale, layer.input_zero_point)
    result = _with_bias(op.Conv(images, filters, **layer.attributes), layer.bias, x)
    result.meta[RECORD] = layer
    return result


def _convolution_nd(
    x: Value,
    codes: Value,
    scale: Value,
    zero_point: Value = None,
    qtype: str = "int8",
    axis: int | None = None,
    block_size: list[int] | None = None,
    bias: Value = None,
    offset: Value = None,
    tensor_scale: Value = None,
    *,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_padding: list[int] | None,
    rounds_input: bool,
    input_scale: Value,
    input_zero_point: Value,
) -> Value:
    taps, channels = math.prod(kernel_size), x.shape[1]
    columns = channels // groups * taps if isinstance(channels, int) else channels
    slot, holds_offset = shared_slot(zero_point, offset)
    matrix = _matrix(codes, scale, slot, qtype, axis, block_size, holds_offset, columns)
    images = _rounded_images(x, input_scale, input_zero_point) if rounds_input else _float32(x)
    window = {"strides": stride, "pads": [*padding] * 2, "dilations": dilation, "group": groups}
    if output_padding is None:
        filters = op.Reshape(matrix, integers(0, -1, *kernel_size))
        return _with_bias(op.Conv(images, filters, **window), bias, x)
    outputs = codes.shape[0] // groups
    by_input = op.Transpose(
        op.Reshape(matrix, integers(groups, outputs * taps, -1)), perm=[0, 2, 1]
    )
    filters = op.Reshape(by_input, integers(-1, outputs, *kernel_size))
    result = op.ConvTranspose(images, filters, output_padding=output_padding, **window)
    return _with_bias(result, bias, x)


def _embedding_bag(
    indices: Value,
    offsets: Value,
    codes: Value,
    scale: Value,
    zero_point: Value = None,
    qtype: str = "int8",
    axis: int | None = None,
    block_size: list[int] | None = None,
    offset: Value = None,
    tensor_scale: Value = None,
    *,
    columns: int,
    dtype: ir.DataType,
    mode: str = "mean",
    per_sample_weights: Value = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Value:
    """Decodes a row for each index, and scatters those to their bags. It needs no loop."""
    if dtype == DOUBLE:
        raise UnsupportedError("quantization in float64")
    flat = op.Reshape(cast(indices, INT64), integers(-1))
    table = Scheme.of(qtype, axis, block_size)
    rows = _looked_up(flat, codes, scale, zero_point, offset, table, columns)
    if per_sample_weights is not None:
        rows = op.Mul(rows, op.Reshape(cast(per_sample_weights, FLOAT), integers(-1, 1)))
    owners, bags = _owners(indices, offsets, include_last_offset)
    if padding_idx is not None:
        owners = op.Where(op.Equal(flat, integers(padding_idx % codes.shape[0])), bags, owners)

    # One more bag takes the indices that belong to none, and is then dropped.
    def pooled(values: Value, width: int, start: float, reduction: str) -> Value:
        shape = op.Concat(op.Add(bags, integers(1)), integers(width), axis=0)
        places = op.Expand(op.Unsqueeze(owners, integers(1)), op.Shape(values))
        totals = op.ScatterElements(
            op.Expand(constant(start), shape), places, values, reduction=reduction
        )
        return op.Slice(totals, integers(0), bags, integers(0))

    ones = op.Expand(constant(1), op.Concat(op.Shape(flat), integers(1), axis=0))
    members = pooled(ones, 1, 0, "add")
    if mode == "max":
        greatest = pooled(rows, columns, -math.inf, "max")
        result = op.Where(op.Greater(members, constant(0)), greatest, constant(0))
    else:
        result = pooled(rows, columns, 0, "add")
    if mode == "mean":
        result = op.Div(result, op.Max(members, constant(1)))
    return op.Cast(result, to=dtype)


def _looked_up(
    indices: Value,
    codes: Value,
    scale: Value,
    zero_point: Value,
    offset: Value,
    scheme: Scheme,
    columns: int,
) -> Value:
    """Gathers the codes and parameters of a table's rows, and decodes those alone."""
    kind, (band, block) = _integer_type(scheme.qtype), scheme.extents(2)

    def of_rows(parameter: Value) -> Value:
        if parameter is None or band == WHOLE or _count(parameter) == 1:
            return parameter
        return op.Gather(parameter, indices if band == 1 else op.Div(indices, integers(band)))

    picked = op.Gather(codes, indices)
    picked.dtype = codes.dtype
    if kind.packed:
        picked = unpack(picked, columns, kind)
    axis, blocks = (scheme.axis, None) if scheme.block_size is None else (None, [band, block])
    if _count(scale) == 1:
        axis, blocks = None, None
    elif blocks is not None and band != WHOLE:
        blocks[0] = 1
    grid = _Grid(
        picked,
        [None, columns],
        of_rows(scale),
        scheme.qtype,
        axis,
        blocks,
        zero_point=of_rows(zero_point),
        offset=of_rows(offset),
    )
    return grid.dequantize(picked, FLOAT)


def _owners(indices: Value, offsets: Value, has_last: bool) -> tuple[Value, Value]:
    """Returns the bag of each index, and the number of bags as a vector of one element."""
    zero, one, count = constant(0, np.int64), constant(1, np.int64), op.Size(indices)
    if offsets is None:
        owners = op.Div(op.Range(zero, count, one), op.Shape(indices, start=1))
        return owners, op.Shape(indices, end=1)
    # An index belongs to the last bag that starts at it or before it. Some may start at the end.
    starts = op.ScatterElements(
        op.Expand(zero, op.Add(count, integers(1))),
        cast(offsets, INT64),
        op.Expand(one, op.Shape(offsets)),
        reduction="add",
    )
    owners = op.Sub(op.CumSum(op.Slice(starts, integers(0), integers(-1)), zero), one)
    return owners, op.Sub(op.Shape(offsets), integers(int(has_last)))


def _matmul(*arguments: Any) -> Value:
    *weights, x, columns = arguments
    return op.Cast(op.MatMul(_float32(x), _matrix(*weights, columns)), to=x.dtype)


def _quantize_blocks(x: Value, tensor_scale: Value, qtype: str, *arguments: Any) -> None:
    raise UnsupportedError(f"qtype {qtype}")


def _requantize(q: Value, *arguments: Any) -> Value:
    scale, zero_point, new_scale, new_zero_point, qtype, *blocks = arguments

    def grid(scale: Value, zero_point: Value, qtype: str) -> _Grid:
        axis, block_size = (None, None) if _count(scale) == 1 else blocks
        return _Grid(q, q.shape, scale, qtype, axis, block_size, zero_point=zero_point)

    values = grid(scale, zero_point, q.dtype.name.lower()).dequantize(q, FLOAT)
    return grid(new_scale, new_zero_point, qtype).quantize(values)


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
    steps = op.Mul(op.Sub(cast(x, FLOAT), offset), multiplier)
    position = op.Add(steps, op.Mul(op.Sign(steps), constant(half)))
    codes = cast(op.Clip(position, constant(bottom), constant(top)), INT32)
    return cast(codes, dtype), *(op.Reshape(end, integers(1)) for end in ends)


def _dequantize_range(q: Value, low: Value, high: Value, *arguments: Any) -> Value:
    signed = arguments[-1]
    *_, offset, extent = _range(low, high, signed)
    codes = cast(q, ir.DataType.INT8 if signed else ir.DataType.UINT8)
    scale = op.Div(extent, constant(127 if signed else 255))
    return op.Add(op.DequantizeLinear(codes, scale), offset)


def _nextafter(x: Value, other: Value) -> Value:
    """Steps x to its neighbour in its own dtype, which ONNX has no operator for.

    It adds 0.625 epsilons of x, which is from 0.625 to 1.25 steps. Rounding makes that one step.
    """
    if x.dtype not in _FLOAT_LIMITS:
        raise UnsupportedError(f"nextafter in {x.dtype.name.lower()}")
    limits = _FLOAT_LIMITS[x.dtype]
    start, goal = (cast(cast(value, FLOAT), DOUBLE) for value in (x, other))
    zero, one, greatest = (constant(value, np.float64) for value in (0, 1, limits.max))
    size, at_zero = op.Abs(start), op.Equal(start, zero)
    step = op.Mul(size, constant(0.625 * limits.eps, np.float64))
    step = op.Max(step, constant(limits.tiny * limits.eps, np.float64))
    grows = op.Or(at_zero, op.Xor(op.Less(start, goal), op.Less(start, zero)))
    moved = op.Where(grows, op.Add(size, step), op.Sub(size, step))
    moved = op.Where(op.Greater(size, greatest), greatest, moved)
    moved = op.Where(op.Equal(start, goal), size, moved)
    # The sign comes last, because ONNX Runtime's Where turns -0 into 0.
    negative = op.Or(op.Less(start, zero), op.And(at_zero, _signbit(goal)))
    return cast(cast(op.Mul(moved, op.Where(negative, op.Neg(one), one)), FLOAT), x.dtype)


def _signbit(x: Value) -> Value:
    """Tests the sign, as `copysign` does for a folded batch norm. The reciprocal reveals -0."""
    wide = x if x.dtype == DOUBLE else cast(x, FLOAT)
    zero = constant(0, wide.dtype.numpy())
    return op.Or(op.Less(wide, zero), op.Less(op.Reciprocal(wide), zero))


def _count(value: Value) -> int | None:
    known = value.shape is not None and value.shape.is_static()
    return math.prod(value.shape) if known else None


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    ops._quantize.default: _quantize,
    ops._dequantize.default: _dequantize,
    ops._fake_quantize.default: _fake_quantize,
    ops._quantize_packed.default: _quantize_packed,
    ops._dequantize_packed.default: _dequantize_packed,
    ops._linear.default: _linear,
    ops._convolution.default: _convolution,
    ops._convolution_nd.default: _convolution_nd,
    ops.embedding_bag.default: _embedding_bag,
    ops._matmul.default: _matmul,
    ops._pack.default: _pack,
    ops._unpack.default: _unpack,
    ops.choose_qparams.default: _choose_qparams,
    ops._quantize_dynamic.default: _quantize_dynamic,
    ops._quantize_blocks.default: _quantize_blocks,
    ops._requantize.default: _requantize,
    ops._quantize_range.default: _quantize_range,
    ops._dequantize_range.default: _dequantize_range,
    torch.ops.aten.nextafter.default: _nextafter,
    torch.ops.prims.signbit.default: _signbit,
}

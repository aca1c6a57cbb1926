"""Translates the ops of quantized layers. Each function takes its op's arguments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnxscript import ir

from torchq._library import ops
from torchq._tensor.grid import shared_slot
from torchq._tensor.scheme import WHOLE, Scheme
from torchq.onnx._blocks import (
    DOUBLE,
    FLOAT,
    INT64,
    UnsupportedError,
    Value,
    cast,
    constant,
    integers,
    op,
    tapped,
    unpack,
)
from torchq.onnx._quantizing import (
    Quantizer,
    choose_qparams,
    float32,
    integer_type,
    leaf_quantizer,
    static_count,
)
from torchq.onnx._records import RECORD, Convolution, Linear


def _matrix(codes: Value, scale: Value, slot: Value, *arguments: Any) -> Value:
    qtype, *scheme, columns = arguments
    size = [codes.shape[0], columns]
    quantizer = leaf_quantizer(codes, size, cast(scale, FLOAT), slot, qtype, *scheme)
    return quantizer.dequantize(
        unpack(codes, columns, quantizer.qtype) if quantizer.qtype.packed else codes, FLOAT
    )


def _linear(*arguments: Any) -> Value:
    *weights, x, bias, qtype, block_size, input_scale, min_rows = arguments
    x = tapped(x)
    values, scale = float32(x), input_scale
    if qtype is not None:
        if min_rows > 1:
            raise UnsupportedError("input_min_rows")
        blocks = [block_size] if scale is None else None
        if scale is None:
            scale = choose_qparams(x, qtype, block_size=blocks)[0]
        quantizer = Quantizer(x, x.shape, scale, qtype, axis=None, block_size=blocks)
        values = quantizer.fake_quantize(x)
    result = op.MatMul(values, op.Transpose(_matrix(*weights, x.shape[-1]), perm=[1, 0]))
    if bias is not None:
        result = op.Add(result, cast(bias, FLOAT))
    result = op.Cast(result, to=x.dtype)
    codes, weight_scale, slot, weight_qtype, axis, weight_blocks, holds_offset = weights
    result.meta[RECORD] = Linear(
        tap=x.producer(),
        codes=codes,
        scale=weight_scale,
        zero_point=None if holds_offset else slot,
        offset=slot if holds_offset else None,
        qtype=weight_qtype,
        axis=axis,
        block_size=weight_blocks,
        bias=bias,
        input_scale=input_scale,
        rounds_input=qtype is not None,
    )
    return result


def _rounded_images(x: Value, scale: Value, zero_point: Value) -> Value:
    """Rounds a convolution's input, by a calibrated pair or else by one for each image."""
    axis = 0 if scale is None else None
    if scale is None:
        scale, zero_point = choose_qparams(x, "uint8", axis, symmetric=False)
    quantizer = Quantizer(x, x.shape, scale, "uint8", axis, None, zero_point=zero_point)
    return quantizer.fake_quantize(x)


def _convolution(x: Value, *arguments: Any) -> Value:
    names = ["codes", "scale", "zero_point", "offset", "qtype", "axis", "block_size", "bias"]
    names += ["kernel_size", "stride", "padding", "dilation", "groups"]
    names += ["input_scale", "input_zero_point"]
    plain = (list(each) if isinstance(each, list) else each for each in arguments)
    given: dict[str, Any] = dict(zip(names, plain, strict=True))
    x = tapped(x)
    result = _convolution_nd(x, **given, output_padding=None, rounds_input=True)
    result.meta[RECORD] = Convolution(tap=x.producer(), filters=result.meta["filters"], **given)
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
    images = _rounded_images(x, input_scale, input_zero_point) if rounds_input else float32(x)
    window = {"strides": stride, "pads": [*padding] * 2, "dilations": dilation, "group": groups}
    if output_padding is None:
        filters = op.Reshape(matrix, integers(0, -1, *kernel_size))
        images = op.Conv(images, filters, **window)
    else:
        outputs = codes.shape[0] // groups
        by_group = op.Reshape(matrix, integers(groups, outputs * taps, -1))
        by_input = op.Transpose(by_group, perm=[0, 2, 1])
        filters = op.Reshape(by_input, integers(-1, outputs, *kernel_size))
        images = op.ConvTranspose(images, filters, output_padding=output_padding, **window)
    # ONNX Runtime would round a bias that the convolution itself added.
    if bias is not None:
        shape = integers(-1, *[1] * len(kernel_size))
        images = op.Add(images, op.Reshape(cast(bias, FLOAT), shape))
    result = op.Cast(images, to=x.dtype)
    result.meta["filters"] = filters
    return result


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
    kind, (band, block) = integer_type(scheme.qtype), scheme.extents(2)

    def of_rows(parameter: Value) -> Value:
        if parameter is None or band == WHOLE or static_count(parameter) == 1:
            return parameter
        return op.Gather(parameter, indices if band == 1 else op.Div(indices, integers(band)))

    picked = op.Gather(codes, indices)
    picked.dtype = codes.dtype
    if kind.packed:
        picked = unpack(picked, columns, kind)
    axis, blocks = (scheme.axis, None) if scheme.block_size is None else (None, [band, block])
    if static_count(scale) == 1:
        axis, blocks = None, None
    elif blocks is not None and band != WHOLE:
        blocks[0] = 1
    quantizer = Quantizer(
        picked,
        [None, columns],
        of_rows(scale),
        scheme.qtype,
        axis,
        blocks,
        zero_point=of_rows(zero_point),
        offset=of_rows(offset),
    )
    return quantizer.dequantize(picked, FLOAT)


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
    return op.Cast(op.MatMul(float32(x), _matrix(*weights, columns)), to=x.dtype)


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    ops._linear.default: _linear,
    ops._convolution.default: _convolution,
    ops._convolution_nd.default: _convolution_nd,
    ops.embedding_bag.default: _embedding_bag,
    ops._matmul.default: _matmul,
}

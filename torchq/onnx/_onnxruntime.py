"""Writes layers as ONNX Runtime's own integer operators, which give floating results.

Its operators that choose a scale choose one for the whole batch. So the inputs are rounded here,
with a scale for each row or image.
"""

import itertools
import math
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor
from torch.nn.functional import pad

from torchq.onnx._blocks import BEYOND_ANY_SIZE
from torchq.onnx._records import Convolution, Linear, layers_of, with_norm
from torchq.onnx._result_ranges import Uint8Range
from torchq.onnx._rewriting import MICROSOFT, Builder, constant_of, literal, rewrite
from torchq.onnx._saturation import without_saturation, zero_point_of

# Copying the patches of fewer channels than this takes longer than a floating convolution.
_FEWEST_CHANNELS = 16
# With fewer for each input and output, so does choosing and applying each image's scale.
_FEWEST_PRODUCTS_A_VALUE = 100
_BLOCK_SIZES = 16, 32, 64, 128, 256
_WITHIN_ONE = Uint8Range(1 / 127, 128)


def write_runtime_layers(model: ir.Model, *, vnni: bool) -> None:
    def write(op: Builder, layer: Any) -> Any:
        if multiplies_patches(layer):
            return _patch_product(op, layer, vnni=vnni)
        if isinstance(layer, Convolution):
            return _float_convolution(op, layer)
        if layer.has_int8_rows and layer.rounds_input:
            return _byte_product(op, layer, vnni=vnni)
        return _nibble_product(op, layer) if _has_nibble_blocks(layer) else None

    layers = dict(
        with_norm(result, layer) if multiplies_patches(layer) else (result, layer)
        for result, layer in layers_of(model).items()
    )
    rewrite(model, layers, write)


def multiplies_patches(layer: Any) -> bool:
    """Returns whether a layer is a convolution that is fastest as a product of int8 matrices."""
    if not (isinstance(layer, Convolution) and layer.has_int8_rows and layer.groups == 1):
        return False
    shape: Any = layer.codes.shape
    outputs, channels = shape[0], shape[1] // math.prod(layer.kernel_size)
    products = math.prod(shape) / (outputs + channels)
    is_worth_rounding = layer.input_scale is not None or products >= _FEWEST_PRODUCTS_A_VALUE
    return bool(channels >= _FEWEST_CHANNELS and is_worth_rounding)


def _integer_product(
    op: Builder,
    x: Any,
    inputs: Uint8Range,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
) -> Any:
    step, middle = inputs.operands(op)
    zero_point = literal(op, zero_point_of(codes), codes.dtype)
    operands = x, literal(op, codes.t()), step, literal(op, scale), middle, zero_point
    return op.MatMulIntegerToFloat(*operands, literal(op, bias), _domain=MICROSOFT)


def _nan_unless_finite(op: Builder, x: Any, axes: Any) -> Any:
    """Returns 0 for each finite sample, and else NaN, which ReduceMax and codes would lose."""
    total = op.ReduceSum(x, axes)
    return op.Sub(total, total)


def _byte_product(op: Builder, layer: Linear, *, vnni: bool) -> Any:
    codes, scale, bias = layer.int8_rows() if vnni else without_saturation(layer.int8_rows())
    x, last = layer.x, literal(op, [-1])
    reach = op.Max(
        op.ReduceMax(x, last), op.Neg(op.ReduceMin(x, last)), _nan_unless_finite(op, x, last)
    )
    # A row of zeros gives NaN here and so arbitrary codes, but its product is multiplied by 0.
    rows = op.QuantizeLinear(op.Mul(x, op.Reciprocal(reach)), *_WITHIN_ONE.operands(op))
    product = op.Mul(_integer_product(op, rows, _WITHIN_ONE, codes, scale), reach)
    return product if layer.bias is None else op.Add(product, literal(op, bias))


def _has_nibble_blocks(layer: Linear) -> bool:
    extents = layer.block_size or [0]
    is_in_rows = extents[:-1] in ([], [1]) and extents[-1] in _BLOCK_SIZES and layer.axis is None
    return layer.qtype in ("int4", "uint4") and is_in_rows


def _nibble_product(op: Builder, layer: Linear) -> Any:
    """MatMulNBits is fast only for codes that are centred on 8.

    So whatever a block's code 8 stands for is multiplied by the sum of that block's inputs, apart.
    """
    packed: Any = constant_of(layer.codes)
    x, block, last = layer.x, (layer.block_size or [])[-1], literal(op, [-1])
    outputs, blocks, spare = len(packed), -(-layer.shape[-1] // block), -layer.shape[-1] % block
    scale, zero_point, offset, bias = (
        None if (part := constant_of(each)) is None else part.float()
        for each in (layer.scale, layer.zero_point, layer.offset, layer.bias)
    )
    assert scale is not None
    scale = scale.expand(outputs, blocks)
    centre = (8 if layer.qtype == "uint4" else 0) - (
        0 if zero_point is None else zero_point.round()
    )
    centre_values = scale * centre + (0 if offset is None else offset)
    codes = packed ^ 0x88 if layer.qtype == "int4" else packed
    codes = pad(codes, (0, blocks * block // 2 - codes.shape[1])).view(outputs, blocks, -1)
    if layer.input_scale is not None:
        x = _clipped(op, x, Uint8Range.of_input(layer))
    operands = (literal(op, each) for each in (codes, scale, None, None, bias))
    sizes = {"K": layer.shape[-1], "N": outputs, "bits": 4, "block_size": block}
    # Level 4 rounds the input to int8 in the same blocks.
    level = 4 if layer.rounds_input else 0
    product = op.MatMulNBits(x, *operands, accuracy_level=level, **sizes, _domain=MICROSOFT)
    if not centre_values.any():
        return op.Add(product, _nan_unless_finite(op, x, last)) if level else product
    if spare:
        x = op.Pad(x, literal(op, [0, spare]), None, last)
    in_blocks = op.Reshape(x, literal(op, [0] * (len(layer.shape) - 1) + [blocks, block]))
    sums = op.ReduceSum(in_blocks, last, keepdims=0)
    return op.Add(product, op.MatMul(sums, literal(op, centre_values.t())))


def _clipped(op: Builder, x: Any, to: Uint8Range) -> Any:
    """A static range clips, which a trained model relies on. Its rounding only adds noise."""
    return op.Clip(x, literal(op, to.low), literal(op, to.high))


def _float_convolution(op: Builder, layer: Convolution) -> Any:
    x = layer.x if layer.input_scale is None else _clipped(op, layer.x, Uint8Range.of_input(layer))
    bias = literal(op, constant_of(layer.bias), torch.float32)
    return op.Conv(x, layer.filters, bias, **layer.attributes)


def _patch_product(op: Builder, layer: Convolution, *, vnni: bool) -> Any:
    """Multiplies patches by a matrix, since ConvInteger is slower than a floating convolution.

    The patches have their channels last. The runtime cancels the transposes between layers.
    """
    codes, scale, bias = layer.int8_rows() if vnni else without_saturation(layer.int8_rows())
    matrix, axes = codes.movedim(1, -1).flatten(1), list(range(1, codes.ndim - 1))
    x = op.Transpose(layer.x, perm=[0, *(axis + 1 for axis in axes), 1])
    if any(layer.padding):
        x = op.Pad(x, literal(op, [0, *layer.padding, 0] * 2))
    if layer.input_scale is not None:
        inputs = Uint8Range.of_input(layer)
        patches = _patches(op, op.QuantizeLinear(x, *inputs.operands(op)), layer)
        product = _integer_product(op, patches, inputs, matrix, scale, bias)
    else:
        x, step, zero_point = _rounded_images(op, x, literal(op, [*axes, codes.ndim - 1]))
        product = _integer_product(op, _patches(op, x, layer), Uint8Range(1.0, 0), matrix, scale)
        # The operator takes one zero point, so each image's own is taken off with the bias.
        sums = literal(op, (matrix.int() - zero_point_of(codes)).sum(1) * scale)
        shift = op.Sub(literal(op, bias), op.Mul(op.Mul(zero_point, step), sums))
        product = op.Add(op.Mul(product, step), shift)
    return op.Transpose(product, perm=[0, codes.ndim - 1, *axes])


def _rounded_images(op: Builder, x: Any, axes: Any) -> tuple[Any, Any, Any]:
    """Returns uint8 codes, and each image's scale and floating zero point, which broadcast."""
    zero, flat = literal(op, 0.0), literal(op, [-1])
    low, high = op.Min(op.ReduceMin(x, axes), zero), op.Max(op.ReduceMax(x, axes), zero)
    step = op.Div(op.Sub(high, low), literal(op, 255.0))
    step = op.Max(step, literal(op, torch.finfo(torch.float32).tiny))
    zero_point = op.Round(op.Div(op.Neg(low), step))
    parameters = step, op.Cast(zero_point, to=int(ir.DataType.UINT8))
    codes = op.QuantizeLinear(x, *(op.Reshape(each, flat) for each in parameters), axis=0)
    return codes, op.Add(step, _nan_unless_finite(op, x, axes)), zero_point


def _patches(op: Builder, images: Any, layer: Convolution) -> Any:
    if max(layer.kernel_size + layer.stride) == 1:
        return images
    taps, axes = [], list(range(1, len(layer.kernel_size) + 1))
    for tap in itertools.product(*map(range, layer.kernel_size)):
        places = list(zip(tap, layer.kernel_size, layer.dilation, strict=True))
        starts = [index * dilation for index, _, dilation in places]
        ends = [
            (index + 1 - size) * dilation or BEYOND_ANY_SIZE for index, size, dilation in places
        ]
        taps.append(op.Slice(images, *(literal(op, v) for v in (starts, ends, axes, layer.stride))))
    return op.Concat(*taps, axis=-1) if taps[1:] else taps[0]

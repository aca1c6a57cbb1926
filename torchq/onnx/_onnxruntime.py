"""Writes layers that round their inputs in each call as ONNX Runtime's own integer operators."""

import itertools
from typing import Any

import torch
from onnxscript import ir
from torch.nn.functional import pad

from torchq._library import ops
from torchq.onnx._blocks import BEYOND_ANY_SIZE
from torchq.onnx._editing import Editor, folded_filters
from torchq.onnx._records import Convolution, Linear, constant_of

# Copying the patches of fewer channels than this takes longer than a floating convolution.
_FEWEST_CHANNELS = 16
_BLOCK_SIZES = 16, 32, 64, 128, 256


def write_dynamic_layers(editor: Editor) -> None:
    for result, layer in editor.layers():
        if isinstance(layer, Convolution):
            _write_convolution(editor, layer, result)
        elif layer.has_int8_rows and layer.rounds_input:
            editor.replace(result, _byte_product(editor, layer))
        elif _has_nibble_blocks(layer):
            editor.replace(result, _nibble_product(editor, layer))


def _byte_product(editor: Editor, layer: Linear) -> ir.Value:
    """The runtime's own rounding is the fastest, but has one scale for the whole batch.

    A layer that narrows gets a scale for each row instead. Those follow a transformer's
    activations, where a few tokens are far larger than the rest, and cause most of the error.
    """
    (codes, scale), bias = layer.int8_rows(), constant_of(layer.bias)
    bias = None if bias is None else bias.float()
    if len(codes) >= layer.columns:
        return editor.node(
            "com.microsoft::DynamicQuantizeMatMul", layer.x, codes.t(), scale, None, bias
        )
    step, middle = torch.tensor(1 / 127, dtype=torch.float32), torch.tensor(128, dtype=torch.uint8)
    reach = editor.node("ReduceMax", editor.node("Abs", layer.x), torch.tensor([-1]))
    # A row of zeros gives NaN here and so arbitrary codes, but its product is multiplied by 0.
    rows = editor.node("QuantizeLinear", editor.node("Div", layer.x, reach), step, middle)
    product = editor.node(
        "com.microsoft::MatMulIntegerToFloat", rows, codes.t(), step, scale, middle
    )
    product = editor.node("Mul", product, reach)
    return product if bias is None else editor.node("Add", product, bias)


def _has_nibble_blocks(layer: Linear) -> bool:
    extents = layer.block_size or [0]
    is_in_rows = extents[:-1] in ([], [1]) and extents[-1] in _BLOCK_SIZES and layer.axis is None
    return layer.qtype in ("int4", "uint4") and is_in_rows


def _nibble_product(editor: Editor, layer: Linear) -> ir.Value:
    """MatMulNBits is fast only for codes that are centred on 8.

    So whatever a block's code 8 stands for is multiplied by the sum of that block's inputs, apart.
    """
    packed: Any = constant_of(layer.codes)
    block = (layer.block_size or [])[-1]
    outputs, blocks, spare = len(packed), -(-layer.columns // block), -layer.columns % block
    scale, zero_point, offset = (
        constant_of(each) for each in (layer.scale, layer.zero_point, layer.offset)
    )
    assert scale is not None
    scale = scale.float().expand(outputs, blocks)
    centre = (8 if layer.qtype == "uint4" else 0) - (
        0 if zero_point is None else zero_point.float().round()
    )
    centre_values = scale * centre + (0 if offset is None else offset.float())
    codes = packed ^ 0x88 if layer.qtype == "int4" else packed
    codes = pad(codes, (0, blocks * block // 2 - codes.shape[1])).view(outputs, blocks, -1)
    bias = constant_of(layer.bias)
    inputs = layer.x, codes, scale, None, None, None if bias is None else bias.float()
    # Level 4 rounds the input to int8 in the same blocks.
    attributes = {"K": layer.columns, "N": outputs, "bits": 4, "block_size": block}
    product = editor.node(
        "com.microsoft::MatMulNBits",
        *inputs,
        accuracy_level=4 if layer.rounds_input else 0,
        **attributes,
    )
    if not centre_values.any():
        return product
    x = (
        editor.node("Pad", layer.x, torch.tensor([0, spare]), None, torch.tensor([-1]))
        if spare
        else layer.x
    )
    in_blocks = editor.node(
        "Reshape", x, torch.tensor([0] * (len(layer.x.shape or ()) - 1) + [blocks, block])
    )
    sums = editor.node("ReduceSum", in_blocks, torch.tensor([-1]), keepdims=0)
    return editor.node("Add", product, editor.node("MatMul", sums, centre_values.t()))


def _write_convolution(editor: Editor, layer: Convolution, result: ir.Value) -> None:
    """Multiplies patches by a matrix, since ConvInteger is slower than a floating convolution.

    The patches have their channels last. The runtime cancels the transposes between layers.
    """
    filters = folded_filters(layer, result)
    codes = filters.codes.view(len(filters.codes), -1, *layer.kernel_size)
    if layer.groups > 1 or codes.shape[1] < _FEWEST_CHANNELS:
        weight = ops.dequantize(codes, filters.scale, axis=0)
        return editor.replace(
            filters.result, editor.node("Conv", layer.x, weight, filters.bias, **layer.attributes)
        )
    axes = list(range(1, codes.ndim - 1))
    x = editor.node("Transpose", layer.x, perm=[0, *(axis + 1 for axis in axes), 1])
    patches, scale, zero_point = editor.nodes("DynamicQuantizeLinear", x, outputs=3)
    if any(layer.padding):
        patches = editor.node("Pad", patches, torch.tensor([0, *layer.padding, 0] * 2), zero_point)
    if max(layer.kernel_size + layer.stride) > 1:
        taps = []
        for tap in itertools.product(*map(range, layer.kernel_size)):
            places = list(zip(tap, layer.kernel_size, layer.dilation, strict=True))
            starts = [index * dilation for index, _, dilation in places]
            ends = [
                (index + 1 - size) * dilation or BEYOND_ANY_SIZE for index, size, dilation in places
            ]
            taps.append(
                editor.node(
                    "Slice", patches, *map(torch.tensor, (starts, ends, axes, layer.stride))
                )
            )
        patches = editor.node("Concat", *taps, axis=-1) if taps[1:] else taps[0]
    matrix = codes.movedim(1, -1).flatten(1).t()
    inputs = patches, matrix, scale, filters.scale, zero_point, None, filters.bias
    product = editor.node("com.microsoft::MatMulIntegerToFloat", *inputs)
    editor.replace(
        filters.result, editor.node("Transpose", product, perm=[0, codes.ndim - 1, *axes])
    )

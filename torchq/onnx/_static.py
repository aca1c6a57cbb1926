"""Writes layers with static inputs in the patterns that runtimes turn into integer kernels.

A runtime fuses an operator only if a DequantizeLinear gives each of its inputs, and a convolution
needs a QuantizeLinear to take its result too:

    x -> Q -> DQ -> Conv -> Relu -> Q -> DQ -> ...
          codes -> DQ -^
"""

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from torchq.onnx._onnxruntime import multiplies_patches
from torchq.onnx._records import Convolution, Int8Rows, Product, layers_of, with_norm
from torchq.onnx._result_ranges import ResultRanges, Uint8Range, clamped
from torchq.onnx._rewriting import Builder, literal, rewrite
from torchq.onnx._saturation import without_saturation, zero_point_of
from torchq.onnx._workarounds import SETTLED

# The key, in a value's `meta`, of the range that it has been rounded to.
_ROUNDED = "torchq.rounded"


def write_static_layers(
    model: ir.Model, output_ranges: dict[str, Tensor], *, for_onnxruntime: bool, vnni: bool
) -> None:
    layers = dict(
        with_norm(result, layer)
        for result, layer in layers_of(model).items()
        if layer.input_scale is not None and layer.has_int8_rows
    )
    convolutions = {v: layer for v, layer in layers.items() if isinstance(layer, Convolution)}
    extremes = {v: _extremes(layer, output_ranges) for v, layer in convolutions.items()}
    plan = ResultRanges(model.graph, layers.values(), extremes)
    shares = {v: plan.shares.get(v, plan.shares.get(clamped(v), 1.0)) for v in convolutions}
    for result, layer in convolutions.items():
        # That runtime has an integer kernel with a floating result, though not for a Conv.
        if for_onnxruntime and result in plan.floating and multiplies_patches(layer):
            del layers[result]

    def write(op: Builder, value: Any) -> ir.Value:
        if value not in layers:
            node = value.producer()
            new = getattr(op, node.op_type)(*node.inputs, **node.attributes)
        elif value in convolutions:
            # One with a floating result has no fast kernel to lose, so it keeps its codes.
            fits_pairs = not vnni and value not in plan.floating
            new = _convolution(op, convolutions[value], shares[value], fits_pairs=fits_pairs)
        else:
            new = _linear(op, layers[value], fits_pairs=not vnni)
        if value in plan.ranges:
            new = _rounded(op, new, plan.ranges[value])
        if value in plan.shares:
            new = op.Mul(
                new, literal(op, plan.shares[value].view(-1, *[1] * (len(value.shape) - 2)))
            )
        return new  # type: ignore[no-any-return]

    rewrite(model, {value: value for value in [*layers, *plan.ranges]}, write)


def _extremes(layer: Any, output_ranges: dict[str, Tensor]) -> Tensor | None:
    """Returns the calibrated extremes of each channel of a convolution's result, as two rows."""
    # An initializer has the name of its buffer.
    found = output_ranges.get(layer.input_scale.name.removesuffix("input_scale") + "output_range")
    if found is None or not found.any():
        return None
    return found.float().cpu() * layer.factor + layer.shift  # type: ignore[no-any-return]


def _linear(op: Builder, layer: Product, *, fits_pairs: bool) -> Any:
    """ONNX Runtime leaves a Gemm floating if it made that from a MatMul, or if a clamp follows.

    It makes one wherever the shape allows, so those are written here. The Add keeps clamps off.
    """
    codes, scale, bias = without_saturation(layer.int8_rows()) if fits_pairs else layer.int8_rows()
    inputs, shape = Uint8Range.of_input(layer), layer.shape
    if len(shape) == 2 or shape.is_static():
        x = layer.x if len(shape) == 2 else op.Reshape(layer.x, literal(op, [-1, shape[-1]]))
        product = op.Gemm(_rounded(op, x, inputs), _decoded(op, codes, scale, axis=0), transB=1)
        if len(shape) != 2:
            product = op.Reshape(product, literal(op, [*shape[:-1], len(codes)]))
    else:
        product = op.MatMul(_rounded(op, layer.x, inputs), _decoded(op, codes.t(), scale, axis=1))
    return product if layer.bias is None and len(shape) != 2 else op.Add(product, literal(op, bias))


def _convolution(
    op: Builder, layer: Convolution, shares: Tensor | float, *, fits_pairs: bool
) -> Any:
    (codes, scale, bias), inputs = layer.int8_rows(), Uint8Range.of_input(layer)
    # The bias is added to the integer sums, so a nearly dead row needs a coarser scale.
    wider = scale.maximum((bias.abs() / 2**30).clamp(min=2.0**-100) / inputs.scale)
    codes = (codes.movedim(0, -1) * (scale / wider)).round().to(torch.int8).movedim(-1, 0)
    rows = Int8Rows(codes.contiguous(), wider / shares, bias / shares)
    # Depthwise kernels add in 32 bits.
    is_depthwise = layer.groups > 1 and codes.shape[:2] == (layer.groups, 1)
    codes, scale, bias = without_saturation(rows) if fits_pairs and not is_depthwise else rows
    steps = (bias.double() / (scale * inputs.scale)).round().to(torch.int32)
    filters = _decoded(op, codes, scale, axis=0, is_settled=fits_pairs)
    integer_bias = _decoded(op, steps, scale * inputs.scale, axis=0)
    return op.Conv(_rounded(op, layer.x, inputs), filters, integer_bias, **layer.attributes)


def _rounded(op: Builder, value: Any, to: Uint8Range) -> Any:
    if value.meta.get(_ROUNDED) != to:
        parameters = to.operands(op)
        value = op.DequantizeLinear(op.QuantizeLinear(value, *parameters), *parameters)
        value.meta[_ROUNDED] = to
    return value


def _decoded(
    op: Builder, codes: Tensor, scale: Tensor, axis: int, *, is_settled: bool = True
) -> Any:
    zero_point = codes.new_full(scale.shape, zero_point_of(codes))
    parts = (literal(op, each) for each in (codes, scale, zero_point))
    weights = op.DequantizeLinear(*parts, axis=axis)
    weights.producer().meta[SETTLED] = is_settled
    return weights

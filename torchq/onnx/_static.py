"""Writes layers with static inputs in the patterns that runtimes turn into integer kernels.

A runtime fuses an operator only if a DequantizeLinear gives each of its inputs, and most need a
QuantizeLinear to take its result too:

    x -> Q -> DQ -> Conv -> Relu -> Q -> DQ -> ...
          codes -> DQ -^

Where it can, a result is rounded as the next layer would have rounded it anyway.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from torch import Tensor

from torchq.onnx._editing import Editor, Filters, folded_filters, only_reader
from torchq.onnx._records import Convolution, Linear, Product, constant_of

# Gives the calibrated extremes of each channel of a convolution's result, as two rows, or None.
FindRange = Callable[[Convolution], Tensor | None]


# The key names a value's readers. Mul and Sigmoid together are SiLU.
_USEFUL_RANGES = {
    "Relu": (0.0, math.inf),
    "HardSwish": (-3.0, math.inf),
    "Gelu": (-4.0, math.inf),
    "Mul Sigmoid": (-9.0, math.inf),
    "Sigmoid": (-7.0, 7.0),
    "Tanh": (-4.0, 4.0),
}


class Grid(NamedTuple):
    """The parameters of uint8 codes."""

    scale: float
    zero_point: int

    @property
    def low(self) -> float:
        return -self.zero_point * self.scale

    @property
    def high(self) -> float:
        return (255 - self.zero_point) * self.scale


def write_static_layers(editor: Editor, find_range: FindRange, *, any_weights: bool) -> None:
    """With `any_weights`, filters that are not int8 in rows are rounded to that."""
    writer = _Writer(editor)
    results: list[tuple[ir.Value, Tensor | None]] = []
    for result, layer in editor.layers():
        is_convolution = isinstance(layer, Convolution)
        if layer.input_scale is None or not (
            layer.has_int8_rows or (any_weights and is_convolution)
        ):
            continue
        if is_convolution:
            filters = folded_filters(layer, result)
            editor.replace(filters.result, new := writer.convolution(layer, filters))
            extremes = find_range(layer)
            results.append(
                (new, None if extremes is None else extremes * filters.factor + filters.shift)
            )
        else:
            editor.replace(result, writer.linear(layer))
    if results:
        writer.round_results(results)


def _grid_of(layer: Product) -> Grid:
    scale: Any = constant_of(layer.input_scale)
    zero_point = constant_of(layer.input_zero_point)
    # A linear layer's int8 codes are these, less 128.
    return Grid(
        float(scale), 128 if zero_point is None else min(max(round(float(zero_point)), 0), 255)
    )


class _Writer:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._rounded: dict[tuple[ir.Value, Grid], ir.Value] = {}
        self._grids: dict[ir.Node, Grid] = {}  # of each QuantizeLinear
        self._decoded_grids: dict[ir.Value, Grid] = {}

    def linear(self, layer: Linear) -> ir.Value:
        (codes, scale), grid = layer.int8_rows(), _grid_of(layer)
        x, bias = self._round(layer.x, grid), constant_of(layer.bias)
        # Runtimes would join a matrix's product and its bias into a Gemm that they can't fuse.
        if bias is not None and len(layer.x.shape or ()) == 2:
            return self._editor.node(
                "Gemm", x, *self._with_bias(codes, scale, bias.float(), grid), transB=1
            )
        product = self._editor.node("MatMul", x, self._decoded(codes.t(), scale, axis=1))
        return product if bias is None else self._editor.node("Add", product, bias.float())

    def convolution(self, layer: Convolution, filters: Filters) -> ir.Value:
        grid, codes = (
            _grid_of(layer),
            filters.codes.view(len(filters.codes), -1, *layer.kernel_size),
        )
        weights = self._with_bias(codes, filters.scale, filters.bias, grid)
        return self._editor.node("Conv", self._round(layer.x, grid), *weights, **layer.attributes)

    def _with_bias(self, codes: Tensor, scale: Tensor, bias: Tensor, grid: Grid) -> list[ir.Value]:
        """The bias is added to the integer sums, so a nearly dead row needs a coarser scale."""
        wider = scale.maximum((bias.abs() / 2**30).clamp(min=2.0**-100) / grid.scale)
        codes = (codes.movedim(0, -1) * (scale / wider)).round().to(torch.int8).movedim(-1, 0)
        steps = (bias.double() / (wider * grid.scale)).round().to(torch.int32)
        return [
            self._decoded(codes, wider, axis=0),
            self._decoded(steps, wider * grid.scale, axis=0),
        ]

    def round_results(self, results: list[tuple[ir.Value, Tensor | None]]) -> None:
        """Puts a pair of nodes after each convolution, and each sum or pool between them."""
        self._editor.drop_unused()
        for result, extremes in results:
            if not self._share_next_grid(_activated(result)) and extremes is not None:
                self._round_alone(result, extremes)
        self._editor.graph.sort()
        for node in list(self._editor.graph):
            sources = [value and value.producer() for value in node.inputs]
            if node.op_type in ("Add", "MaxPool") and all(
                n and n.op_type == "DequantizeLinear" for n in sources
            ):
                self._share_next_grid(_activated(node.outputs[0]))

    def _next_grid(self, value: ir.Value) -> Grid | None:
        """Returns the one grid that a value's readers round it to. A sum can take that too."""
        grids: set[Grid | None] = {None} if value.is_graph_output() else set()
        is_summed = any(reader.op_type == "Add" for reader in value.consumers())
        for reader in value.consumers():
            if reader.op_type == "MaxPool":
                # A range that was found after the pool would clip a sum's low values.
                grids.add(None if is_summed else self._next_grid(reader.outputs[0]))
            elif reader.op_type != "Add":
                grids.add(self._grids.get(reader))
        return grids.pop() if len(grids) == 1 else None

    def _share_next_grid(self, value: ir.Value) -> bool:
        if grid := self._next_grid(value):
            self._round_for_all(value, grid)
        return grid is not None

    def _round_alone(self, result: ir.Value, extremes: Tensor) -> None:
        low, high = min(float(extremes.min()), 0.0), max(float(extremes.max()), 0.0)
        least, greatest = self._range_within_sum(result) or _useful_range(result)
        low, high = max(low, least), min(high, greatest)
        if relu := only_reader(result, "Relu"):
            result = relu.outputs[0]
        if high > low and not result.is_graph_output():
            scale = (high - low) / 255
            self._round_for_all(result, Grid(scale, round(-low / scale)))

    def _range_within_sum(self, value: ir.Value) -> tuple[float, float] | None:
        """Returns the range beyond which a term would saturate its sum, whatever the other is."""
        if (add := only_reader(value, "Add")) is None:
            return None
        other: Any = add.inputs[add.inputs[0] is value]
        grids = (
            self._decoded_grids.get(other) or self._next_grid(other),
            self._next_grid(_activated(add.outputs[0])),
        )
        if grids[0] is None or grids[1] is None:
            return None
        return min(grids[1].low - grids[0].high, 0.0), max(grids[1].high - grids[0].low, 0.0)

    def _round_for_all(self, value: ir.Value, grid: Grid) -> None:
        rounded = self._round(value, grid)
        for reader, index in list(value.uses()):
            if self._grids.get(reader) != grid:
                reader.replace_input_with(index, rounded)

    def _round(self, value: ir.Value, grid: Grid) -> ir.Value:
        if (value, grid) not in self._rounded:
            editor = self._editor
            parameters = (
                editor.constant(grid.scale, torch.float32),
                editor.constant(grid.zero_point, torch.uint8),
            )
            codes: Any = editor.node("QuantizeLinear", value, *parameters)
            self._grids[codes.producer()] = grid
            self._rounded[value, grid] = editor.node("DequantizeLinear", codes, *parameters)
            self._decoded_grids[self._rounded[value, grid]] = grid
        return self._rounded[value, grid]

    def _decoded(self, codes: Tensor, scale: Tensor, axis: int) -> ir.Value:
        zero_point = codes.new_zeros(len(scale))
        return self._editor.node("DequantizeLinear", codes, scale, zero_point, axis=axis)


def _useful_range(value: ir.Value) -> tuple[float, float]:
    """Returns the range beyond which the activation that takes a value is as good as constant."""
    readers = sorted(value.consumers(), key=lambda node: node.op_type)
    kinds = " ".join(node.op_type for node in readers)
    if kinds == "Mul Sigmoid" and only_reader(readers[1].outputs[0], "Mul") is not readers[0]:
        kinds = ""
    return _USEFUL_RANGES.get(kinds, (-math.inf, math.inf))


def _activated(value: ir.Value) -> ir.Value:
    """Steps over a clamp, which runtimes drop where the codes' own range implies it."""
    clamp = only_reader(value, "Relu", "Clip")
    return value if clamp is None else clamp.outputs[0]

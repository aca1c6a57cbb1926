"""Chooses where the results of static convolutions are rounded, and to what range.

A runtime's integer convolution must round its result, which torch's doesn't. Where it can, a result
is rounded as the next layer would have rounded it anyway. One that would show is left floating.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from torch import Tensor

from torchq.onnx._records import Product
from torchq.onnx._rewriting import Builder, constant_of, literal, only_reader

# Beyond these, an activation is as good as constant. Mul and Sigmoid together are SiLU.
_USEFUL_RANGES = {
    "Relu": (0.0, math.inf),
    "HardSwish": (-3.0, math.inf),
    "Gelu": (-4.0, math.inf),
    "Mul Sigmoid": (-9.0, math.inf),
    "Sigmoid": (-7.0, 7.0),
    "Tanh": (-4.0, 4.0),
}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "MultiHeadAttention"}
# The rounding of a value is lost in what these give.
_HIDING = _PRODUCTS | {"QuantizeLinear", "ReduceMean", "GlobalAveragePool", "Shape"}
# A few batches say less of one channel's range than of the whole layer's.
_CHANNEL_HEADROOM = 4


class Uint8Range(NamedTuple):
    """The parameters of uint8 codes."""

    scale: float
    zero_point: int

    @staticmethod
    def of_input(layer: Product) -> "Uint8Range":
        scale: Any = constant_of(layer.input_scale)
        zero_point = constant_of(layer.input_zero_point)
        # A linear layer's int8 codes are these, less 128.
        middle = 128 if zero_point is None else min(max(round(float(zero_point)), 0), 255)
        return Uint8Range(float(scale), middle)

    def operands(self, op: Builder) -> tuple[Any, Any]:
        return literal(op, self.scale), literal(op, self.zero_point, torch.uint8)

    @property
    def low(self) -> float:
        return -self.zero_point * self.scale

    @property
    def high(self) -> float:
        return (255 - self.zero_point) * self.scale


class ResultRanges:
    """The plan, from the static layers and the calibrated extremes of each convolution's channels.

    Attributes:
        ranges: Of each value that is rounded: results, their clamps, and sums and pools of those.
        shares: For a value whose channels are unlike, the part of the range that each needs. The
            convolution stretches each over the whole range, and it shrinks again once decoded.
        floating: The values that are never rounded.
    """

    def __init__(
        self,
        graph: ir.Graph,
        layers: Iterable[Product],
        extremes: dict[ir.Value, Tensor | None],
    ) -> None:
        self._inputs = {layer.tap: Uint8Range.of_input(layer) for layer in layers}
        self.ranges: dict[ir.Value, Uint8Range] = {}
        self.shares: dict[ir.Value, Tensor] = {}
        # ONNX Runtime would round the weights of a float layer that is given codes.
        float_inputs = [node.inputs[0] for node in graph if node.op_type in _PRODUCTS]
        self.floating = self._sources(graph, graph.outputs, _HIDING)
        self.floating |= self._sources(graph, float_inputs, _HIDING | {"Add"})
        for result, each in extremes.items():
            if result in self.floating or self._share_next_range(clamped(result)):
                continue
            if each is not None:
                self._round_alone(result, each)
        for node in graph:
            if node.op_type in ("Add", "MaxPool") and all(x in self.ranges for x in node.inputs):
                self._share_next_range(clamped(node.outputs[0]))

    def _sources(self, graph: ir.Graph, ends: Iterable[Any], hiding: set[str]) -> set[ir.Value]:
        """Returns the values that reach these ends through no static layer or hiding operator."""
        found = set(ends)
        for node in reversed(graph):
            is_open = node.op_type not in hiding and node not in self._inputs
            if is_open and not found.isdisjoint(node.outputs):
                found.update(node.inputs)
        return found

    def _next_range(self, value: ir.Value) -> Uint8Range | None:
        """Returns the one range that a value's readers round it to. A sum can take that too."""
        found: set[Uint8Range | None] = {None} if value in self.floating else set()
        is_summed = any(reader.op_type == "Add" for reader in value.consumers())
        for reader in value.consumers():
            if reader.op_type == "MaxPool":
                # A range that was found after the pool would clip a sum's low values.
                found.add(None if is_summed else self._next_range(reader.outputs[0]))
            elif reader.op_type not in ("Add", "Shape"):
                found.add(self._inputs.get(reader))
        return found.pop() if len(found) == 1 else None

    def _share_next_range(self, value: ir.Value) -> bool:
        if following := self._next_range(value):
            self.ranges[value] = following
        return following is not None

    def _round_alone(self, result: ir.Value, extremes: Tensor) -> None:
        least, greatest, after = self._useful_range(result)
        low = max(min(float(extremes.min()), 0.0), least)
        high = min(max(float(extremes.max()), 0.0), greatest)
        if high <= low:
            return
        relu = only_reader(result, "Relu")
        value = relu.outputs[0] if relu else result
        # Unless the next layer gives all channels one range anyway, small ones keep their detail.
        top = max(high, -low)
        shares = (_CHANNEL_HEADROOM * extremes.abs().amax(0) / top).clamp(max=1)
        shares = shares.where(shares > 0, 1)
        if shares.min() < 1 and not self._next_range(after):
            self.shares[value], low, high = shares, 0.0 if relu else -top, top
        scale = (high - low) / 255
        self.ranges[value] = Uint8Range(scale, round(-low / scale))

    def _useful_range(self, value: ir.Value) -> tuple[float, float, ir.Value]:
        """Returns the range beyond which a value can't change its reader's result, and that."""
        if add := only_reader(value, "Add"):
            term: Any = add.inputs[add.inputs[0] is value]
            other = self.ranges.get(term) or self._next_range(term)
            total = self._next_range(after := clamped(add.outputs[0]))
            if other and total:
                return min(total.low - other.high, 0.0), max(total.high - other.low, 0.0), after
            return -math.inf, math.inf, after
        readers = sorted(value.consumers(), key=lambda node: node.op_type)
        kinds = " ".join(node.op_type for node in readers)
        if kinds == "Mul Sigmoid" and only_reader(readers[1].outputs[0], "Mul") is not readers[0]:
            kinds = ""
        if kinds in _USEFUL_RANGES:
            return *_USEFUL_RANGES[kinds], readers[0].outputs[0]
        return -math.inf, math.inf, value


def clamped(value: ir.Value) -> ir.Value:
    """Steps over a clamp, which runtimes drop where the codes' own range implies it."""
    clamp = only_reader(value, "Relu", "Clip")
    return value if clamp is None else clamp.outputs[0]

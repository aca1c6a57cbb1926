"""Recognises the ops that the engine has a step for."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from torchq._fusion.attention import match_attention
from torchq._fusion.epilogues import extend
from torchq._fusion.nodes import (
    Constants,
    NotConstantError,
    arguments_of,
    example_size,
    is_plain_float,
    known,
    shape_of,
)
from torchq._fusion.steps import Affine, Kind, Layer, Step, Sweep
from torchq._fusion.weights import PackedWeights
from torchq._library import native, ops

aten = torch.ops.aten

_MATRIX_PARTS = "codes", "scale", "zero_point", "offset", "tensor_scale"


class Matcher:
    """Finds the layers of one graph. Each method returns None for a node that it must leave."""

    def __init__(self, constants: Constants, packed: PackedWeights) -> None:
        self._constants, self._packed = constants, packed
        self._matchers: dict[Any, Callable[[fx.Node], Layer | None]] = {
            ops.linear.default: self._linear,
            ops.convolution.default: self._convolution,
            aten.conv1d.default: self._float_depthwise,
            aten.conv2d.default: self._float_depthwise,
            aten.max_pool2d.default: self._max_pool,
            aten.layer_norm.default: self._layer_norm,
            aten.scaled_dot_product_attention.default: match_attention,
        }

    def layers(self, graph: fx.Graph) -> list[Layer]:
        # From the end, so that of two layers that are added together the later takes the sum.
        found, taken = [], set[fx.Node]()
        for node in reversed(list(graph.nodes)):
            if node.target not in self._matchers or not is_plain_float(node):
                continue
            try:
                layer = self._matchers[node.target](node)
            except NotConstantError:
                continue
            if layer is not None:
                if layer.step.kind in (Kind.PRODUCT, Kind.DEPTHWISE):
                    extend(layer, self._constants, taken)
                found.append(layer)
                taken.update(layer.nodes)
        return found

    def _linear(self, node: fx.Node) -> Layer | None:
        call = arguments_of(node)
        columns, rounding = example_size(shape_of(call.x)[-1]), None
        if not columns or call.input_qtype not in (None, "int8") or call.input_min_rows > 1:
            return None
        if call.input_scale is not None:
            if (rounding := self._calibrated(call.input_scale, 128)) is None:
                return None
        elif call.input_qtype is not None:
            block = columns if call.input_block_size == -1 else min(call.input_block_size, columns)
            rounding = Step(Kind.ROUND_BLOCKS, block=block)
        step = self._product(call, Step(Kind.PRODUCT, channels=columns), rounding)
        return Layer(step, [call.x], [node], is_image=False, rounding=rounding) if step else None

    def _convolution(self, node: fx.Node) -> Layer | None:
        call = arguments_of(node)
        step = self._windowed(call.x, Kind.PRODUCT, call.kernel_size, call)
        rounding: Step | None = Step(Kind.ROUND)
        if call.input_scale is not None:
            rounding = self._calibrated(call.input_scale, call.input_zero_point)
        if step is None or rounding is None:
            return None
        if 1 < call.groups == step.channels == known(shape_of(node)[1]):
            names = "codes", "scale", "zero_point", "qtype", "axis", "block_size", "offset"
            matrix = self._constants.of({name: getattr(call, name) for name in names})
            taps = math.prod(call.kernel_size)
            filters = ops.embedding(
                torch.arange(call.groups), **matrix, columns=taps, dtype=torch.float32
            )
            step = self._depthwise(step, filters, call.bias)
        else:
            step = self._product(call, replace(step, groups=call.groups), rounding)
        return Layer(step, [call.x], [node], is_image=True, rounding=rounding) if step else None

    def _float_depthwise(self, node: fx.Node) -> Layer | None:
        call = arguments_of(node)
        step = self._windowed(call.input, Kind.DEPTHWISE, shape_of(call.weight)[2:], call)
        if step is None or not 1 < call.groups == step.channels == known(shape_of(node)[1]):
            return None
        step = self._depthwise(step, self._constants.of(call.weight).flatten(1), call.bias)
        return Layer(step, [call.input], [node], is_image=True)

    def _max_pool(self, node: fx.Node) -> Layer | None:
        call = arguments_of(node)
        call.stride = call.stride or call.kernel_size
        size = (list(call.kernel_size) * 2)[:2]
        step = None if call.ceil_mode else self._windowed(call.self, Kind.MAX_POOL, size, call)
        return Layer(step, [call.self], [node], is_image=True) if step else None

    def _layer_norm(self, node: fx.Node) -> Layer | None:
        call = arguments_of(node)
        columns = known(shape_of(node)[-1])
        if len(call.normalized_shape) != 1 or not columns or not is_plain_float(call.input):
            return None
        gain, bias = self._floats(call.weight), self._floats(call.bias)
        step = Step(
            Kind.LAYER_NORM,
            channels=columns,
            outputs=columns,
            gain=gain,
            bias=bias,
            epsilon=call.eps,
        )
        return Layer(step, [call.input], [node], is_image=False)

    def _windowed(self, x: fx.Node, kind: Kind, size: list[Any], call: Any) -> Step | None:
        """Starts a step that moves a window over a batch of images."""
        if not is_plain_float(x) or len(shape_of(x)) != len(size) + 2:
            return None
        lists = self._constants.of([size, call.stride, call.padding, call.dilation])
        # A list of one size serves both directions.
        sweeps = [Sweep(*(each[min(d, len(each) - 1)] for each in lists)) for d in range(len(size))]
        # A capture holds only for the example's channels, if they meet quantized filters.
        channels = (example_size if kind == Kind.PRODUCT else known)(shape_of(x)[1])
        if not channels or not all(isinstance(number, int) for each in sweeps for number in each):
            return None
        down, across = [Sweep(), *sweeps][-2:]
        return Step(kind, channels=channels, down=down, across=across)

    def _depthwise(self, step: Step, filters: Tensor, bias: Any) -> Step:
        padded = torch.cat([filters.t().flatten(), filters.new_zeros(16)])
        return replace(
            step,
            kind=Kind.DEPTHWISE,
            outputs=step.channels,
            filters=padded,
            bias=self._floats(bias),
        )

    def _product(self, call: Any, step: Step, rounding: Step | None) -> Step | None:
        """Gives the step its weights, packed if they can be."""
        codes = self._constants.state.get(call.codes)
        parts = self._constants.of({name: getattr(call, name, None) for name in _MATRIX_PARTS[1:]})
        if codes is None or not all(type(t) is Tensor for t in (codes, parts["scale"])):
            return None
        step = replace(step, outputs=len(codes), bias=self._floats(call.bias))
        taps, takes_codes = (
            step.down.size * step.across.size,
            rounding and rounding.kind == Kind.ROUND,
        )
        form = not takes_codes, step.groups, taps
        weights = self._packed.find(codes, form) if rounding else None
        if weights is None:
            parts = {**parts, "codes": self._packed.check_readable(codes)}
            columns = step.channels // step.groups * taps
            weights = native.Weights(parts, call.qtype, call.axis, call.block_size, columns)
            block = rounding.block if rounding else 0
            if not (weights.takes_codes() if takes_codes else weights.takes_blocks(block)):
                return None
            if not rounding or not weights.can_pack():
                return replace(step, weights=weights)
            self._packed.pack(codes, form, weights)
        gain = parts["scale"].float().flatten().expand(len(codes)).contiguous()
        return replace(step, weights=weights, gain=gain)

    def _calibrated(self, scale: Any, zero_point: Any) -> Step | None:
        """Leaves to the ops a scale so extreme that its reciprocal could overflow."""
        scale, zero_point = (float(self._constants.of(each)) for each in (scale, zero_point))
        if not (2.0**-60 <= scale <= 2.0**60 and 0 <= zero_point <= 255):
            return None
        return Step(Kind.ROUND, calibrated=Affine(scale, round(zero_point)))

    def _floats(self, argument: Any) -> Tensor | None:
        values = self._constants.of(argument)
        return None if values is None else values.detach().float().contiguous()

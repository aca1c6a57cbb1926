"""Convolutions and pools."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._graph.nodes import Node
from torchq._library import ops
from torchq._runtime import steps
from torchq._runtime.lines import ONE, Size, UnsupportedError
from torchq._runtime.lowering import Lowering, rule
from torchq._runtime.rules import layers
from torchq._runtime.views import Operand, View, features

_CONVOLUTIONS = {"torchq.convolution", "conv1d", "conv2d"}
_UNSET = ONE, ONE, ONE


@dataclass(frozen=True)
class _Padded:
    """An image with zeros at the `ends` of each axis, which a convolution can add as it goes."""

    source: Node
    ends: list[tuple[int, int]]
    shape: list[Size]


class _Window(NamedTuple):
    """Each is as torch takes it: one number, or one for each axis. The padding may be a name."""

    size: Any
    stride: Any
    padding: Any
    dilation: Any

    def along(self, axis: int) -> tuple[steps.Sweep, int]:
        """Also returns the padding at the end."""
        own: list[Any] = [
            each if isinstance(each, int | str) else each[min(axis, len(each) - 1)] for each in self
        ]
        size, stride, padding, dilation = own
        named = {"same": dilation * (size - 1), "valid": 0}
        both = named[padding] if isinstance(padding, str) else 2 * padding
        return steps.Sweep(size, stride, both // 2, dilation), both - both // 2


def _places(low: Lowering, size: Size, spare: int, stride: int = 1) -> Size:
    """Counts every `stride`th of `size + spare` places."""
    if (spare, stride) == (0, 1):
        return size
    hint = (size.hint + spare - 1) // stride + 1
    if not low.lines.known(size).factors:
        return Size(hint)
    count = low.lines.size(hint, "({} + {}) // {} + 1", size, spare - 1, stride)
    low.lines.is_at_least(count, ONE)
    return count


@rule("pad")
def _pad(low: Lowering, node: Node) -> _Padded | None:
    if not {user.op for user in low.users[node]} <= {"size", "pad", *_CONVOLUTIONS}:
        return None
    x, amounts = node.args[0], low.number(node.argument(1, "pad"))
    spare_axes = len(x.example.shape) - 2 - len(amounts) // 2
    mode, value = node.argument(2, "mode", "constant"), low.number(node.argument(3, "value"))
    if mode != "constant" or value or min(amounts, default=0) < 0 or spare_axes < 0:
        raise UnsupportedError("it is no padding of an image with zeros")
    ends = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * spare_axes][::-1]
    samples, channels, *sizes = low.shape(x)
    padded = [_places(low, size, sum(pair)) for size, pair in zip(sizes, ends, strict=True)]
    if type(inner := low.value(x)) is _Padded:
        pairs = zip(ends, inner.ends, strict=True)
        x, ends = inner.source, [(a[0] + b[0], a[1] + b[1]) for a, b in pairs]
    return _Padded(x, ends, [samples, channels, *padded])


def _add_windowed(
    low: Lowering, x: Node, outputs: int, kind: steps.Windowed, window: _Window, **fields: Any
) -> View:
    axes, padded = len(x.example.shape) - 2, low.value(x)
    ends = [(0, 0)] * axes
    if type(padded) is _Padded:
        is_even = all(start == end for start, end in padded.ends)
        if is_even or isinstance(kind, steps.Depthwise):
            x, ends = padded.source, padded.ends
    view = low.rows.dense(low.tensor(x, "rf" + "r" * axes))
    sweeps, sizes = [steps.Sweep()], [ONE]
    for axis, (start, end) in enumerate(ends):
        sweep, own_end = window.along(axis)
        sweeps.append(sweep := sweep._replace(padding=sweep.padding + start))
        spare = sweep.padding + own_end + end - sweep.dilation * (sweep.size - 1)
        sizes.append(_places(low, view.shape[2 + axis], spare, sweep.stride))
    samples, height, width = view.shape[0], *[ONE, *view.shape[2:]][-2:]
    kind.input_extent, (kind.down, kind.across) = (samples, height, width), sweeps[-2:]
    dims = (view.dims[0], features(outputs), *((size,) for size in sizes[1:]))
    return low.step(kind, (samples, *sizes[-2:]), [Operand(view.buffer)], dims, **fields)[0]


def _depthwise(low: Lowering, filters: Tensor, bias: Node | None) -> steps.Depthwise:
    padded = torch.cat([filters.t().flatten(), filters.new_zeros(16)])
    return steps.Depthwise(_UNSET, filters=padded, bias=low.floats(bias))


@rule("torchq.convolution")
def _convolution(low: Lowering, node: Node) -> View:
    call = layers.arguments_of(low, node, ops.convolution)
    if len(call.x.example.shape) != len(call.kernel_size) + 2 or len(call.kernel_size) > 2:
        raise UnsupportedError("its input is no batch of lines or images")
    rounding = steps.Round()
    if call.input_scale is not None:
        rounding = layers.calibrated_rounding(low, call.input_scale, call.input_zero_point)
    channels, taps = call.x.example.shape[1], math.prod(call.kernel_size)
    weights, codes = layers.stored_weights(low, call, channels // call.groups * taps)
    kind: steps.Windowed
    if 1 < call.groups == channels == len(codes):
        parts = {
            name: low.constant(getattr(call, name)) for name in ("codes", *layers.PARAMETERS[:3])
        }
        scheme = {name: getattr(call, name) for name in ("qtype", "axis", "block_size")}
        rows = torch.arange(channels)
        filters = ops.embedding(rows, **parts, **scheme, columns=taps, dtype=torch.float32)
        kind = _depthwise(low, filters, call.bias)
    elif weights.takes_codes():
        kind = steps.Product(
            _UNSET, bias=low.floats(call.bias), weights=weights, groups=call.groups
        )
        if not layers.try_packing(low, call, kind, codes, taps=taps):
            low.constant(call.codes, copies=False)
    else:
        raise UnsupportedError("there is no CPU kernel for its weights and inputs")
    window = _Window(call.kernel_size, call.stride, call.padding, call.dilation)
    return _add_windowed(
        low, call.x, len(codes), kind, window, rounding=rounding, codes=[id(codes)]
    )


@rule("conv1d", "conv2d")
def _float_convolution(low: Lowering, node: Node) -> View:
    call = layers.arguments_of(low, node, getattr(torch.ops.aten, node.op))
    x, (outputs, _, *size) = call.input, call.weight.example.shape
    window = _Window(size, call.stride, call.padding, call.dilation)
    if len(x.example.shape) != len(size) + 2:
        raise UnsupportedError("its input is no batch of lines or images")
    if 1 < call.groups == x.example.shape[1] == outputs:
        kind = _depthwise(low, low.floats(call.weight).flatten(1), call.bias)
        return _add_windowed(low, x, outputs, kind, window)
    is_pointwise = all(window.along(axis)[0][:3] == (1, 1, 0) for axis in range(len(size)))
    # torch's products are quicker for a whole image, but not for its mean.
    if not (is_pointwise and call.groups == 1 and low.view(x) and set(x.example.shape[2:]) == {1}):
        raise UnsupportedError("it is a floating convolution")
    view = low.rows.dense(low.tensor(x, "rf" + "r" * len(size)))
    return layers.add_float_linear(low, view, 1, call.weight, call.bias)


@rule("max_pool2d")
def _max_pool(low: Lowering, node: Node) -> View:
    call = layers.arguments_of(low, node, torch.ops.aten.max_pool2d)
    if call.ceil_mode or len(call.self.example.shape) != 4:
        raise UnsupportedError("it has options that the engine lacks")
    window = _Window(call.kernel_size, call.stride or call.kernel_size, call.padding, call.dilation)
    return _add_windowed(low, call.self, node.example.shape[1], steps.MaxPool(_UNSET), window)

"""Linear layers, experts, convolutions and pools."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import Node
from torchq._library import native, ops
from torchq._runtime import steps
from torchq._runtime.lines import ONE, Size, UnsupportedError
from torchq._runtime.lowering import FLOATS, Constant, Lowering, rule
from torchq._runtime.rules.shaping import CASTS
from torchq._runtime.views import Operand, View, features
from torchq._torch_internals import arguments_by_name

_PARAMETERS = "scale", "zero_point", "offset", "tensor_scale"


def _arguments(low: Lowering, node: Node, op: Any) -> Any:
    """Returns a call's arguments as attributes, with their defaults and with plain numbers."""
    given = arguments_by_name(op.default, node.args, node.kwargs)
    return SimpleNamespace(
        **{
            name: x if type(x) is Node and type(x.example) not in (int, float) else low.number(x)
            for name, x in given.items()
        }
    )


def _rows(low: Lowering, x: Node) -> View:
    """Returns a layer's input as the whole of a buffer, with its last dimension as the features."""
    view = low.tensor(x, "r" * (len(x.example.shape) - 1) + "f")
    # The chain that rounds attention's result can join its parts too.
    is_attention = isinstance(getattr(view.buffer.producer, "kind", None), steps.Attention)
    return low.rows.dense(view, copies=is_attention)


def _floating(low: Lowering, argument: Any) -> Tensor | None:
    """Returns the very tensor that a weight is, or that it was widened from."""
    if argument is None:
        return None
    while argument.op in CASTS and argument.example.dtype == torch.float32:
        argument = argument.args[0]
    tensor: Tensor = low.constant(argument, copies=False)
    if tensor.dtype not in FLOATS or not tensor.is_contiguous():
        raise UnsupportedError("its weights are not contiguous floats")
    return tensor


def _weights(low: Lowering, call: Any, columns: int) -> tuple[Any, Tensor]:
    """Returns the stored matrix and its codes, which aren't watched, since they may be packed."""
    codes = low.value(call.codes)
    parts = {name: low.constant(getattr(call, name, None), copies=False) for name in _PARAMETERS}
    if type(codes) is not Constant or type(codes.value) is not Tensor:
        raise UnsupportedError("its codes are computed in each call")
    parts["codes"] = codes.value
    if not all(part is None or part.is_contiguous() for part in parts.values()):
        raise UnsupportedError("its codes or parameters are not contiguous")
    return native.Weights(parts, call.qtype, call.axis, call.block_size, columns), codes.value


def _input_block(call: Any, columns: int) -> int:
    if call.input_qtype not in (None, "int8"):
        raise UnsupportedError(f"its input is rounded to {call.input_qtype}")
    if call.input_qtype is None:
        return 0
    return columns if call.input_block_size == -1 else min(call.input_block_size, columns)


def _projection(low: Lowering, call: Any, weights: Any, block: int) -> steps.Projection:
    if not weights.takes_blocks(block, call.input_min_rows):
        raise UnsupportedError("there is no CPU kernel for its weights and inputs")
    low.constant(call.codes, copies=False)
    bias, scale = (getattr(call, name, None) for name in ("bias", "input_scale"))
    return steps.Projection(
        weights, _floating(low, bias), block, call.input_min_rows, low.floats(scale)
    )


def _calibrated(low: Lowering, scale: Any, zero_point: Any) -> steps.Round:
    scale, zero_point = float(low.number(scale)), float(low.number(zero_point))
    if not (2.0**-60 <= scale <= 2.0**60 and 0 <= zero_point <= 255):
        raise UnsupportedError("its input's scale is so extreme that its reciprocal could overflow")
    return steps.Round(steps.Affine(scale, round(zero_point)))


def _packed(
    low: Lowering, call: Any, kind: steps.Product, codes: Tensor, *, for_blocks: bool
) -> bool:
    """Gives a product packed weights, if they may be packed."""
    form = for_blocks, kind.groups, kind.down.size * kind.across.size
    packed = low.pack(codes, kind.weights, form) if low.pack and kind.weights.can_pack() else None
    if packed is not None:
        kind.weights = packed
        kind.gain = low.floats(call.scale).flatten().expand(len(codes)).contiguous()
    return packed is not None


@rule("torchq.linear")
def _linear(low: Lowering, node: Node) -> View:
    call = _arguments(low, node, ops.linear)
    x = _rows(low, call.x)
    columns, extent = x.buffer.width, (x.buffer.rows, ONE, ONE)
    weights, codes = _weights(low, call, columns)
    block = columns if call.input_scale is not None else _input_block(call, columns)
    kind: Any = steps.Product(extent, weights=weights)
    rounding: Any = None
    if block and call.input_min_rows <= 1 and weights.takes_blocks(block, 0):
        is_static = call.input_scale is not None
        rounding = (
            _calibrated(low, call.input_scale, 128) if is_static else steps.RoundBlocks(block)
        )
    if rounding and _packed(low, call, kind, codes, for_blocks=call.input_scale is None):
        kind.bias = low.floats(call.bias)
    else:
        kind, rounding = steps.Linear([_projection(low, call, weights, block)]), None
    dims = (*x.dims[:-1], features(len(codes)))
    return low.step(kind, extent, [Operand(x.buffer)], dims, rounding=rounding, codes=[id(codes)])[
        0
    ]


@rule("linear")
def _float_linear(low: Lowering, node: Node) -> View | None:
    x, weight = node.args[0], node.argument(1, "weight")
    if low.view(x) is None or len(weight.example.shape) != 2:
        return None
    kind = steps.FloatLinear(_floating(low, weight), _floating(low, node.argument(2, "bias")))  # type: ignore[arg-type]
    if kind.bias is not None and kind.bias.shape != kind.weight.shape[:1]:
        raise UnsupportedError("its bias is broadcast")
    view = _rows(low, x)
    dims = (*view.dims[:-1], features(len(kind.weight)))
    return low.step(kind, (view.buffer.rows,), [Operand(view.buffer)], dims)[0]


@rule("torchq._expert_linear")
def _experts(low: Lowering, node: Node) -> View:
    call = _arguments(low, node, ops._expert_linear)
    x = low.rows.dense(low.tensor(call.x, "rff"))
    choices = low.rows.dense(low.rows.as_kinds(low.operand(call.choices), "rf"))  # type: ignore[arg-type]
    if call.columns is not None or not low.lines.are_equal(x.buffer.rows, choices.buffer.rows):
        raise UnsupportedError("it is a backward pass")
    columns = call.x.example.shape[2]
    weights, codes = _weights(low, call, columns)
    kind = steps.Experts(_projection(low, call, weights, _input_block(call, columns)), call.experts)
    dims = (*choices.dims, features(len(codes) // call.experts))
    inputs = [Operand(x.buffer), Operand(choices.buffer)]
    return low.step(kind, (x.buffer.rows,), inputs, dims, codes=[id(codes)])[0]


@dataclass(frozen=True)
class Padded:
    """Zeros around an image, which a convolution can add as it goes. `ends` has a pair for each axis."""

    source: Node
    ends: list[tuple[int, int]]
    shape: list[Size]


@rule("pad")
def _pad(low: Lowering, node: Node) -> Padded | None:
    x, amounts = node.args[0], node.argument(1, "pad")
    users = {user.op for user in low.users[node]} - {"size"}
    if not users <= {"torchq.convolution", "conv1d", "conv2d"}:
        return None
    amounts, axes = low.number(amounts), len(x.example.shape) - 2
    is_zero = node.argument(2, "mode", "constant") == "constant" and not low.number(
        node.argument(3, "value")
    )
    if not is_zero or min(amounts) < 0 or len(amounts) > 2 * axes:
        raise UnsupportedError("it is no padding of an image with zeros")
    ends = [(0, 0)] * (axes - len(amounts) // 2) + [*zip(amounts[::2], amounts[1::2], strict=True)][
        ::-1
    ]
    shape = low.shape(x)
    sizes = [
        _size(low, "{} + {}", size, sum(pair)) for size, pair in zip(shape[2:], ends, strict=True)
    ]
    return Padded(x, ends, shape[:2] + sizes)


def _size(low: Lowering, formula: str, size: Size, *numbers: int) -> Size:
    hint = eval(formula.format(size.hint, *numbers))
    return (
        low.lines.size(hint, formula, size, *numbers)
        if low.lines.known(size).factors
        else Size(hint)
    )


def _windowed(
    low: Lowering, node: Node, x: Node, kind: Any, window: list[Any], **fields: Any
) -> View:
    """Adds a step that moves a window over images. It has a size, stride, padding and dilation."""
    axes = len(x.example.shape) - 2
    size, stride, padding, dilation = (
        each if isinstance(each, str) else ([each] if isinstance(each, int) else list(each)) * axes
        for each in low.number(window)
    )
    extra, padded = [(0, 0)] * axes, low.value(x)
    if type(padded) is Padded and (
        isinstance(kind, steps.Depthwise) or all(a == b for a, b in padded.ends)
    ):
        x, extra = padded.source, padded.ends
    view = low.rows.dense(low.tensor(x, "rf" + "r" * axes))
    sweeps, sizes = [], []
    for d in range(axes):
        reach = dilation[d] * (size[d] - 1)
        total = {"same": reach, "valid": 0}[padding] if isinstance(padding, str) else 2 * padding[d]
        sweeps.append(steps.Sweep(size[d], stride[d], total // 2 + extra[d][0], dilation[d]))
        spare, count = total + sum(extra[d]) - reach, view.shape[2 + d]
        if spare != 0 or stride[d] != 1:
            count = _size(low, "({} + {}) // {} + 1", count, spare - 1, stride[d])
            low.lines.is_at_least(count, ONE)
        sizes.append(count)
    kind.down, kind.across = [steps.Sweep(), *sweeps][-2:]
    kind.input_extent = view.shape[0], *[ONE, *view.shape[2:]][-2:]
    dims = (view.dims[0], features(node.example.shape[1]), *((each,) for each in sizes))
    extent = view.shape[0], *[ONE, *sizes][-2:]
    return low.step(kind, extent, [Operand(view.buffer)], dims, **fields)[0]


def _depthwise(low: Lowering, filters: Tensor, bias: Any) -> steps.Depthwise:
    padded = torch.cat([filters.t().flatten(), filters.new_zeros(16)])
    return steps.Depthwise((ONE, ONE, ONE), filters=padded, bias=low.floats(bias))


@rule("torchq.convolution")
def _convolution(low: Lowering, node: Node) -> View:
    call = _arguments(low, node, ops.convolution)
    if len(call.x.example.shape) != len(call.kernel_size) + 2 or len(call.kernel_size) > 2:
        raise UnsupportedError("its input is no batch of lines or images")
    window = [call.kernel_size, call.stride, call.padding, call.dilation]
    rounding = steps.Round()
    if call.input_scale is not None:
        rounding = _calibrated(low, call.input_scale, call.input_zero_point)
    channels, taps = call.x.example.shape[1], math.prod(call.kernel_size)
    weights, codes = _weights(low, call, channels // call.groups * taps)
    kind: Any
    if 1 < call.groups == channels == len(codes):
        matrix = {name: low.constant(getattr(call, name)) for name in ("codes", *_PARAMETERS[:3])}
        matrix |= {name: getattr(call, name) for name in ("qtype", "axis", "block_size")}
        filters = ops.embedding(torch.arange(channels), **matrix, columns=taps, dtype=torch.float32)
        kind = _depthwise(low, filters, call.bias)
    else:
        if not weights.takes_codes():
            raise UnsupportedError("there is no CPU kernel for its weights and inputs")
        kind = steps.Product(
            (ONE, ONE, ONE), steps.Sweep(taps), weights=weights, groups=call.groups
        )
        kind.bias = low.floats(call.bias)
        if not _packed(low, call, kind, codes, for_blocks=False):
            low.constant(call.codes, copies=False)
    return _windowed(low, node, call.x, kind, window, rounding=rounding, codes=[id(codes)])


@rule("conv1d", "conv2d")
def _float_depthwise(low: Lowering, node: Node) -> View:
    call = _arguments(low, node, getattr(torch.ops.aten, node.op))
    shape = call.input.example.shape
    if (
        len(shape) != int(node.op[4]) + 2
        or not 1 < call.groups == shape[1] == node.example.shape[1]
    ):
        raise UnsupportedError("it is a floating convolution, and not depthwise")
    filters = low.floats(call.weight)
    window = [filters.shape[2:], call.stride, call.padding, call.dilation]
    return _windowed(low, node, call.input, _depthwise(low, filters.flatten(1), call.bias), window)


@rule("max_pool2d")
def _max_pool(low: Lowering, node: Node) -> View:
    call = _arguments(low, node, torch.ops.aten.max_pool2d)
    if call.ceil_mode or node.kwargs.get("return_indices") or len(call.self.example.shape) != 4:
        raise UnsupportedError("it has options that the engine lacks")
    window = [call.kernel_size, call.stride or call.kernel_size, call.padding, call.dilation]
    if type(low.value(call.self)) is Padded:
        raise UnsupportedError("its input is padded with zeros")
    return _windowed(low, node, call.self, steps.MaxPool((ONE, ONE, ONE)), window)

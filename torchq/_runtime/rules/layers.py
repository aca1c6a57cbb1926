"""Linear layers and experts, and what they share with convolutions."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import CASTS, Node, TensorInfo
from torchq._library import native, ops
from torchq._runtime import steps
from torchq._runtime.chains import External
from torchq._runtime.lines import ONE, UnsupportedError
from torchq._runtime.lowering import FLOATS, Constant, Lowering, rule
from torchq._runtime.views import Operand, View, features
from torchq._torch_internals import arguments_by_name

PARAMETERS = "scale", "zero_point", "offset", "tensor_scale"


def arguments_of(low: Lowering, node: Node, op: Any) -> Any:
    """Returns a call's arguments as attributes, with their defaults and with plain numbers."""
    given = arguments_by_name(op.default, node.args, node.kwargs)
    for name, value in given.items():
        if type(value) is not Node or type(value.example) is not TensorInfo:
            given[name] = low.number(value)
    return SimpleNamespace(**given)


def _rows(low: Lowering, x: Node) -> View:
    """Returns a layer's input as the whole of a buffer, with its last dimension as the features."""
    view = low.tensor(x, "r" * (len(x.example.shape) - 1) + "f")
    # The chain that rounds attention's result can join its parts too.
    is_attention = isinstance(getattr(view.buffer.producer, "kind", None), steps.Attention)
    return low.rows.dense(view, copies=is_attention)


def floating(low: Lowering, argument: Node) -> Tensor:
    """Returns the very tensor that a weight is, or that it was widened from."""
    while argument.op in CASTS and argument.example.dtype == torch.float32:
        argument = argument.args[0]
    tensor: Tensor = low.constant(argument, copies=False)
    if tensor.dtype not in FLOATS or not tensor.is_contiguous():
        raise UnsupportedError("its weights are not contiguous floats")
    return tensor


def stored_weights(low: Lowering, call: Any, columns: int) -> tuple[Any, Tensor]:
    """Returns the stored matrix and its codes, which aren't watched, since they may be packed."""
    codes = low.value(call.codes)
    parts = {name: low.constant(getattr(call, name, None), copies=False) for name in PARAMETERS}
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


def _projection(
    low: Lowering, call: Any, weights: Any, block: int, is_head: bool = False
) -> steps.Projection:
    if not weights.takes_blocks(block, call.input_min_rows):
        raise UnsupportedError("there is no CPU kernel for its weights and inputs")
    low.constant(call.codes, copies=False)
    bias, scale = (getattr(call, name, None) for name in ("bias", "input_scale"))
    rounding = block, call.input_min_rows, low.floats(scale), is_head
    return steps.Projection(weights, bias and floating(low, bias), *rounding)


def calibrated_rounding(low: Lowering, scale: Any, zero_point: Any) -> steps.Round:
    scale, zero_point = float(low.number(scale)), float(low.number(zero_point))
    if not (2.0**-60 <= scale <= 2.0**60 and 0 <= zero_point <= 255):
        raise UnsupportedError("its input's scale is so extreme that its reciprocal could overflow")
    return steps.Round(steps.Affine(scale, round(zero_point)))


def try_packing(
    low: Lowering,
    call: Any,
    kind: steps.Product,
    codes: Tensor,
    *,
    for_blocks: bool = False,
    taps: int = 1,
) -> bool:
    """Gives a product packed weights, if they may be packed."""
    form = for_blocks, kind.groups, taps
    packed = low.pack(codes, kind.weights, form) if low.pack and kind.weights.can_pack() else None
    if packed is not None:
        kind.weights = packed
        kind.gain = low.floats(call.scale).flatten().expand(len(codes)).contiguous()
    return packed is not None


@rule("torchq.linear")
def _linear(low: Lowering, node: Node) -> View:
    call = arguments_of(low, node, ops.linear)
    x = _rows(low, call.x)
    columns, extent = x.buffer.width, (x.buffer.rows, ONE, ONE)
    weights, codes = stored_weights(low, call, columns)
    block = columns if call.input_scale is not None else _input_block(call, columns)
    kind: Any = steps.Product(extent, weights=weights)
    rounding: Any = None
    if block and call.input_min_rows <= 1 and weights.takes_blocks(block, 0):
        is_static = call.input_scale is not None
        rounding = (
            calibrated_rounding(low, call.input_scale, 128)
            if is_static
            else steps.RoundBlocks(block)
        )
    if rounding and try_packing(low, call, kind, codes, for_blocks=call.input_scale is None):
        kind.bias = low.floats(call.bias)
    else:
        is_head = low.generates and node is low.last_linear
        kind, rounding = steps.Linear([_projection(low, call, weights, block, is_head)]), None
    dims = (*x.dims[:-1], features(len(codes)))
    inputs = [Operand(x.buffer)]
    return low.step(kind, extent, inputs, dims, rounding=rounding, codes=[id(codes)])[0]


def add_float_linear(low: Lowering, x: View, dim: int, weight: Node, bias: Node | None) -> View:
    """Takes the whole of a buffer, whose features are the dimension `dim`."""
    weights, biases = floating(low, weight), None if bias is None else floating(low, bias)
    if biases is not None and biases.shape != weights.shape[:1]:
        raise UnsupportedError("its bias is broadcast")
    dims = list(x.dims)
    dims[dim] = features(len(weights))
    kind = steps.FloatLinear(weights, biases)
    return low.step(kind, (x.buffer.rows,), [Operand(x.buffer)], tuple(dims))[0]


@rule("linear")
def _float_linear(low: Lowering, node: Node) -> View | None:
    x, weight = node.argument(0, "input"), node.argument(1, "weight")
    if low.view(x) is None or len(weight.example.shape) != 2:
        return None
    return add_float_linear(low, _rows(low, x), -1, weight, node.argument(2, "bias"))


@rule("getitem")
def _first_tokens(low: Lowering, node: Node) -> View | None:
    """Takes `x[:, 0]`, from which an encoder classifies its text."""
    view, everything = low.view(node.args[0]), slice(None)
    index = node.args[1] if isinstance(node.args[1], tuple) else ()
    is_first = index[:2] == (everything, 0) and type(index[1]) is int
    if not view or view.rank != 3 or not is_first or index[2:] not in ((), (everything,), (...,)):
        return None
    view = low.rows.dense(low.tensor(node.args[0], "rrf"))
    extent, dims = (view.shape[0], view.shape[1]), (view.dims[0], view.dims[2])
    return low.step(steps.FirstTokens(), extent, [Operand(view.buffer)], dims)[0]


@rule("torchq._expert_linear")
def _experts(low: Lowering, node: Node) -> View:
    call = arguments_of(low, node, ops._expert_linear)
    x = low.rows.dense(low.tensor(call.x, "rff"))
    given = low.view(call.choices) or External(
        low.lines.add("{}", call.choices), low.shape(call.choices)
    )
    choices = low.rows.dense(low.rows.as_kinds(given, "rf"))
    if call.columns is not None or not low.lines.are_equal(x.buffer.rows, choices.buffer.rows):
        raise UnsupportedError("it is a backward pass")
    columns = call.x.example.shape[2]
    weights, codes = stored_weights(low, call, columns)
    kind = steps.Experts(_projection(low, call, weights, _input_block(call, columns)), call.experts)
    dims = (*choices.dims, features(len(codes) // call.experts))
    inputs = [Operand(x.buffer), Operand(choices.buffer)]
    return low.step(kind, (x.buffer.rows,), inputs, dims, codes=[id(codes)])[0]

"""Sums, norms and the choices of a router."""

import math
from typing import Any

import torch

from torchq._graph.nodes import Node, TensorInfo
from torchq._runtime import steps
from torchq._runtime.bounds import check_indices
from torchq._runtime.chains import External
from torchq._runtime.lines import ONE, Size, UnsupportedError, product
from torchq._runtime.lowering import Lowering, rule
from torchq._runtime.rules.elementwise import for_channels
from torchq._runtime.rules.shaping import check_floating, dimension, on_a_view
from torchq._runtime.views import (
    ACROSS_ROWS,
    Instruction,
    Operand,
    View,
    features_in,
    has_rows,
    pieces_of,
    rows_in,
)

# Each of the greatest is found by insertion, which is slow for many.
_MOST_CHOSEN = 64


def _dims(low: Lowering, given: Any, rank: int) -> list[int]:
    given = low.number(given)
    given = [given] if isinstance(given, int) else given or range(max(rank, 1))
    return sorted(dimension(low, d, rank) for d in given)


def _dropped(view: View, dims: list[int], keeps: bool) -> View:
    kept = tuple(pieces for d, pieces in enumerate(view.dims) if keeps or d not in dims)
    return View.of(view.buffer, view.index, kept)


def _mean_of_rows(low: Lowering, view: View, dims: list[int]) -> View:
    """Takes the mean over the last of the rows, such as an image's pixels."""
    first = next((d for d in dims if has_rows(view.dims[d])), view.rank)
    later = [view.dims[d] for d in range(first, view.rank) if d not in dims]
    reduced = pieces_of(view.dims[d] for d in dims)
    if features_in(reduced) != 1 or not all(low.lines.are_equal(rows_in(x), 1) for x in later):
        raise UnsupportedError(ACROSS_ROWS)
    kept = tuple(() if d in dims else pieces for d, pieces in enumerate(view.dims))
    inputs = [Operand(low.rows.dense(view).buffer)]
    return low.step(steps.Mean(rows_in(reduced)), (rows_in(pieces_of(kept)),), inputs, kept)[0]


def _total(low: Lowering, view: View, dims: list[int], *, squares: bool, is_mean: bool) -> View:
    """Sums the values or their squares along features, or along the last of the rows."""
    rows, reduced = low.rows, pieces_of(view.dims[d] for d in dims)
    if has_rows(reduced) and features_in(reduced) == 1:
        mean = _mean_of_rows(low, rows.map("Mul", view, view) if squares else view, dims)
        return mean if is_mean else rows.map("Mul", mean, rows.variable(rows_in(reduced)))
    factor = 1 / product(reduced).hint if is_mean else 1
    return rows.reduce("SumSquares" if squares else "Sum", view, dims, factor)


def _root_of(low: Lowering, node: Node) -> View | None:
    """Returns the view that a node is the square of, if there is one."""
    is_square = (
        node.op == "square"
        or (node.op == "pow" and node.args[1:] == (2,))
        or (node.op == "mul" and node.args[1:] == node.args[:1])
    )
    return low.view(node.args[0]) if is_square else None


@rule("mean", "sum")
@on_a_view
def _sum(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    dims = _dims(low, node.argument(1, "dim"), view.rank)
    root = _root_of(low, node.args[0])
    result = _total(low, root or view, dims, squares=bool(root), is_mean=node.op == "mean")
    return _dropped(result, dims, node.argument(2, "keepdim", False))


@rule("var", "std")
@on_a_view
def _variance(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    if type(given := node.argument(1, "dim")) is bool:
        raise UnsupportedError(ACROSS_ROWS)
    rows, dims = low.rows, _dims(low, given, view.rank)
    count = math.prod(view.shape[d].hint for d in dims)
    correction = low.number(node.kwargs.get("correction"))
    freedom = count - (node.argument(2, "unbiased", True) if correction is None else correction)
    if freedom <= 0:
        raise UnsupportedError("it has no degrees of freedom")
    deviation = rows.map("Sub", view, rows.reduce("Sum", view, dims, 1 / count))
    result = rows.reduce("SumSquares", deviation, dims, 1 / freedom)
    result = rows.map("Sqrt", result) if node.op == "std" else result
    return _dropped(result, dims, node.argument(3, "keepdim", False))


@rule("avg_pool2d")
@on_a_view
def _whole_pool(low: Lowering, node: Node, view: View) -> View:
    size = low.number(node.argument(1, "kernel_size"))
    window = ([size] if isinstance(size, int) else list(size)) * 2
    is_plain = low.number(node.argument(3, "padding", 0)) in (0, (0, 0), [0, 0])
    if not is_plain or node.argument(6, "divisor_override") is not None:
        raise UnsupportedError("it pads, or has a divisor of its own")
    if tuple(window[:2]) != node.args[0].example.shape[-2:]:
        raise UnsupportedError("its window is not the whole image")
    for extent in view.shape[-2:]:
        low.lines.pin(extent)
    return _mean_of_rows(low, view, [view.rank - 2, view.rank - 1])


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d")
@on_a_view
def _global_pool(low: Lowering, node: Node, view: View) -> View:
    if low.number(node.argument(1, "output_size")) not in (1, (1,), [1], (1, 1), [1, 1]):
        raise UnsupportedError("it leaves more than one pixel")
    return _mean_of_rows(low, view, list(range(view.rank - int(node.op[-2]), view.rank)))


@rule("norm", "linalg_vector_norm", "normalize")
@on_a_view
def _length(low: Lowering, node: Node, view: View) -> View:
    order = low.number(node.argument(1, "p", node.kwargs.get("ord", 2)))
    check_floating(low, node)
    if order not in (2, "fro"):
        raise UnsupportedError("it is no Euclidean norm")
    dims = _dims(low, node.argument(2, "dim"), view.rank)
    length = low.rows.map("Sqrt", _total(low, view, dims, squares=True, is_mean=False))
    if node.op != "normalize":
        return _dropped(length, dims, node.argument(3, "keepdim", False))
    return low.rows.map("Div", view, low.rows.map("Max", length, low.number(node.kwargs["eps"])))


@rule("softmax", "log_softmax")
@on_a_view
def _softmax(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    if node.argument(1, "dim") is None:
        raise UnsupportedError("it is given no dim")
    rows, dims = low.rows, _dims(low, node.argument(1, "dim"), view.rank)
    shifted = rows.map("Sub", view, rows.reduce("Greatest", view, dims))
    weights = rows.map("Exp", shifted)
    total = rows.reduce("Sum", weights, dims)
    if node.op == "softmax":
        return rows.map("Div", weights, total)
    return rows.map("Sub", shifted, rows.map("Log", total))


@rule("layer_norm", "rms_norm")
def _norm(low: Lowering, node: Node) -> View:
    x, rows = node.args[0], low.rows
    shape = low.number(node.argument(1, "normalized_shape"))
    check_floating(low, node)
    if len(shape) != 1:
        raise UnsupportedError("it normalizes several dimensions")
    view = low.tensor(x, "?" * (len(x.example.shape) - 1) + "f")
    weight, last = node.argument(2, "weight"), view.rank - 1
    weight = 1.0 if weight is None else low.operand(weight)
    if node.op == "rms_norm":
        epsilon = low.number(node.argument(3, "eps"))
        epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
        mean = rows.reduce("SumSquares", view, [last], 1 / shape[0])
        return rows.map(
            "Mul", rows.map("Mul", view, rows.map("Rsqrt", rows.map("Add", mean, epsilon))), weight
        )
    bias = 0.0 if node.argument(3, "bias") is None else low.operand(node.argument(3, "bias"))
    epsilon = low.number(node.argument(4, "eps", 1e-5))
    return rows.along("LayerNorm", rows.align([view, weight, bias]), last, shape[0], number=epsilon)


@rule("group_norm")
def _group_norm(low: Lowering, node: Node) -> View:
    x, rows, lines = node.args[0], low.rows, low.lines
    check_floating(low, node)
    pixels = list(range(2, len(x.example.shape)))
    view = low.tensor(x, "rf" + "r" * len(pixels))
    groups, channels = low.number(node.argument(1, "num_groups")), x.example.shape[1]

    def mean(values: View) -> View:
        means = _mean_of_rows(low, values, pixels) if pixels else values
        size = channels // groups
        split = means.reshape([view.shape[0], Size(groups), Size(size)], lines)
        spread = rows.align([rows.reduce("Sum", split, [2], 1 / size)], split.dims)[0]
        return spread.reshape([view.shape[0], Size(channels), *[ONE] * len(pixels)], lines)

    def affine(given: Any, default: float) -> External | float:
        return default if given is None else for_channels(low.floats(given), view.rank)

    centre = mean(view)
    deviation = rows.map("Sub", view, centre)
    epsilon = low.number(node.argument(4, "eps", 1e-5))
    variance = rows.map("Add", mean(rows.map("Mul", deviation, deviation)), epsilon)
    gain = rows.map("Mul", rows.map("Rsqrt", variance), affine(node.argument(2, "weight"), 1.0))
    # Subtracting again costs less than keeping the deviations.
    deviation = rows.map("Sub", view, centre)
    return rows.map("MulAdd", deviation, gain, affine(node.argument(3, "bias"), 0.0))


def _choose(low: Lowering, view: View, scores: View, dim: int, count: int) -> list[View]:
    """Returns the view's values where the scores are greatest, and their indices."""
    places = low.rows.along("TopK", [scores], dim, count, limit=count)
    values = low.rows.along("Gather", [view, places], dim, count, limit=view.shape[dim].hint)
    return [values, places]


@rule("topk")
@on_a_view
def _top(low: Lowering, node: Node, view: View) -> list[View]:
    if not node.argument(3, "largest", True):
        raise UnsupportedError("it takes the smallest")
    dim = dimension(low, node.argument(2, "dim", -1), view.rank)
    view = view.without_rows(dim, low.lines)
    if not 0 < (count := low.number(node.argument(1, "k"))) <= _MOST_CHOSEN:
        raise UnsupportedError(f"it takes none, or more than {_MOST_CHOSEN}")
    return _choose(low, view, view, dim, count)


@rule("max", "min", "amax", "amin", "argmax", "argmin")
@on_a_view
def _extreme(low: Lowering, node: Node, view: View) -> View | list[View] | None:
    given = node.argument(1, "dim", node.kwargs.get("other"))
    if type(getattr(given, "example", None)) is TensorInfo:
        return None
    dims = _dims(low, given, view.rank)
    if given is None or len(dims) > 1:
        raise UnsupportedError("it reduces several dimensions")
    scores = view if node.op.endswith("max") else low.rows.map("Mul", view, -1.0)
    keeps = node.argument(2, "keepdim", False)
    found = [_dropped(each, dims, keeps) for each in _choose(low, view, scores, dims[0], 1)]
    return found if node.op in ("max", "min") else found[node.op.startswith("arg")]


def _choices(low: Lowering, node: Node, view: View) -> tuple[int, View]:
    """Returns a gather's or a scatter's dimension, and its indices in the layout of the view."""
    dim = dimension(low, node.argument(1, "dim"), view.rank)
    places = low.view(node.argument(2, "index"))
    if places is None:
        raise UnsupportedError("torch computes its indices")
    view, places = (each.without_rows(dim, low.lines) for each in (view, places))
    check_indices(places, view.shape[dim].hint)
    dims = (*view.dims[:dim], places.dims[dim], *view.dims[dim + 1 :])
    if not all(map(low.lines.are_equal, places.shape, map(product, dims))):
        raise UnsupportedError("its indices are smaller than its input in another dimension")
    return dim, low.rows.align([places], dims)[0]


@rule("gather")
@on_a_view
def _gather(low: Lowering, node: Node, view: View) -> View:
    dim, places = _choices(low, node, view)
    size, limit = places.shape[dim].hint, view.shape[dim].hint
    return low.rows.along("Gather", [view, places], dim, size, limit=limit)


@rule("scatter")
@on_a_view
def _scatter(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    (dim, places), rows = _choices(low, node, view), low.rows
    if dim != view.rank - 1 or "reduce" in node.kwargs:
        raise UnsupportedError("it reduces, or is not along the last dimension")
    given = node.argument(3, "src", node.kwargs.get("value"))
    values = rows.align([low.operand(given)], places.dims)[0]
    count, limit = places.shape[dim].hint, view.shape[dim].hint
    operands = [rows.operand(each, count) for each in (values, places)]
    scatter = Instruction(
        "Scatter", len(places.index.flat) // count, count, operands, (0, limit), limit
    )
    return rows.new(
        view.dims, [*rows.compute("Copy", [view], view.dims).buffer.instructions, scatter]
    )

"""Sums, norms and the choices of a router."""

import math
from typing import Any

import torch

from torchq._graph.nodes import Node
from torchq._runtime import steps
from torchq._runtime.chains import External
from torchq._runtime.lines import ONE, Size, UnsupportedError, product
from torchq._runtime.lowering import Lowering, rule
from torchq._runtime.rules.shaping import on_a_view
from torchq._runtime.views import (
    Instruction,
    Operand,
    View,
    features_in,
    has_rows,
    pieces_of,
    rows_in,
)


def _dims(low: Lowering, given: Any, rank: int) -> list[int]:
    given = low.number(given)
    given = [given] if isinstance(given, int) else given or range(rank)
    return sorted(d % rank for d in given)


def _dropped(view: View, dims: list[int], keeps: bool) -> View:
    kept = tuple(pieces for d, pieces in enumerate(view.dims) if keeps or d not in dims)
    return View.of(view.buffer, view.index, kept)


def _mean_of_rows(low: Lowering, view: View, dims: list[int]) -> View:
    """Takes the mean over the last of the rows, such as an image's pixels."""
    later = [d for d in range(dims[0], view.rank) if d not in dims and has_rows(view.dims[d])]
    reduced = pieces_of(view.dims[d] for d in dims)
    if features_in(reduced) != 1 or not all(low.lines.are_equal(view.shape[d], 1) for d in later):
        raise UnsupportedError("it works across rows, such as tokens or pixels")
    kept = tuple(() if d in dims else pieces for d, pieces in enumerate(view.dims))
    inputs = [Operand(low.rows.dense(view).buffer)]
    return low.step(steps.Mean(rows_in(reduced)), (rows_in(pieces_of(kept)),), inputs, kept)[0]


@rule("mean", "sum")
@on_a_view
def _sum(low: Lowering, node: Node, view: View) -> View:
    if node.example.dtype not in low.product_dtypes or not view.rank:
        raise UnsupportedError(f"it computes in {node.example.dtype}")
    dims = _dims(low, node.argument(1, "dim", node.kwargs.get("axis")), view.rank)
    keeps = node.argument(2, "keepdim", node.kwargs.get("keepdims", False))
    if node.op == "mean" and all(features_in(view.dims[d]) == 1 for d in dims):
        return _dropped(_mean_of_rows(low, view, dims), dims, keeps)
    op, source = "Sum", node.args[0]
    is_square = source.op == "square" or (
        source.op in ("pow", "mul")
        and source.args[1:] == ((2,) if source.op == "pow" else source.args[:1])
    )
    if is_square and (root := low.view(source.args[0])):
        op, view = "SumSquares", root
    count = math.prod(view.shape[d].hint for d in dims)
    return _dropped(
        low.rows.reduce(op, view, dims, 1 / count if node.op == "mean" else 1), dims, keeps
    )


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
    if order not in (2, "fro") or node.example.dtype not in low.product_dtypes:
        raise UnsupportedError("it is no Euclidean norm")
    dims = _dims(low, node.argument(2, "dim"), view.rank)
    length = low.rows.map("Sqrt", low.rows.reduce("SumSquares", view, dims))
    if node.op != "normalize":
        return _dropped(length, dims, node.argument(3, "keepdim", False))
    return low.rows.map("Div", view, low.rows.map("Max", length, low.number(node.kwargs["eps"])))


@rule("softmax")
@on_a_view
def _softmax(low: Lowering, node: Node, view: View) -> View:
    if node.argument(1, "dim") is None or node.example.dtype not in low.product_dtypes:
        raise UnsupportedError("it has options that the engine lacks")
    rows, dims = low.rows, _dims(low, node.argument(1, "dim"), view.rank)
    weights = rows.map("Exp", rows.map("Sub", view, rows.reduce("Greatest", view, dims)))
    return rows.map("Div", weights, rows.reduce("Sum", weights, dims))


@rule("layer_norm", "rms_norm")
def _norm(low: Lowering, node: Node) -> View:
    x, rows = node.args[0], low.rows
    shape = low.number(node.argument(1, "normalized_shape"))
    if len(shape) != 1 or node.example.dtype not in low.product_dtypes:
        raise UnsupportedError("it normalizes several dimensions, or in another dtype")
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
    pixels = list(range(2, len(x.example.shape)))
    view = low.tensor(x, "rf" + "r" * len(pixels))
    groups, channels = low.number(node.argument(1, "num_groups")), x.example.shape[1]

    def mean(values: View) -> View:
        means = _mean_of_rows(low, values, pixels) if pixels else values
        size = channels // groups
        split = means.reshape([view.shape[0], Size(groups), Size(size)], lines)
        spread = rows.align([rows.reduce("Sum", split, [2], 1 / size)], split.dims)[0]
        return spread.reshape([view.shape[0], Size(channels), *[ONE] * len(pixels)], lines)

    def for_channels(given: Any, default: float) -> External | float:
        return (
            default
            if given is None
            else External.of(low.floats(given).view(-1, *[1] * len(pixels)))
        )

    centre = mean(view)
    deviation = rows.map("Sub", view, centre)
    variance = rows.map(
        "Add",
        mean(rows.map("Mul", deviation, deviation)),
        low.number(node.argument(4, "eps", 1e-5)),
    )
    gain = rows.map(
        "Mul", rows.map("Rsqrt", variance), for_channels(node.argument(2, "weight"), 1.0)
    )
    # Subtracting again costs less than keeping the deviations.
    return rows.map(
        "MulAdd", rows.map("Sub", view, centre), gain, for_channels(node.argument(3, "bias"), 0.0)
    )


@rule("topk", "max", "amax", "argmax")
@on_a_view
def _greatest(low: Lowering, node: Node, view: View) -> Any:
    is_top = node.op == "topk"
    dim = node.argument(1 + is_top, "dim", -1 if is_top else None)
    if type(low.value(dim)) is not int or (is_top and not node.argument(3, "largest", True)):
        raise UnsupportedError("it has options that the engine lacks")
    dim, count = low.number(dim) % view.rank, low.number(node.argument(1, "k")) if is_top else 1
    if not count:
        raise UnsupportedError("it is empty")
    places = low.rows.along("TopK", [view], dim, count, limit=count)
    values = low.rows.along("Gather", [view, places], dim, count, limit=view.shape[dim].hint)
    keeps = is_top or node.argument(2, "keepdim", False)
    found = [_dropped(each, [dim], keeps) for each in (values, places)]
    return found[node.op == "argmax"] if node.op in ("amax", "argmax") else found


def _choices(low: Lowering, node: Node, view: View) -> tuple[int, View]:
    """Returns a gather's or a scatter's dimension, and its indices in the layout of the view."""
    dim, places = (
        low.number(node.argument(1, "dim")) % view.rank,
        low.view(node.argument(2, "index")),
    )
    if places is None:
        raise UnsupportedError("its indices come from outside the engine")
    view, places = (each.without_rows(dim, low.lines) for each in (view, places))
    dims = (*view.dims[:dim], places.dims[dim], *view.dims[dim + 1 :])
    if not all(map(low.lines.are_equal, places.shape, map(product, dims))):
        raise UnsupportedError("it leaves out some rows")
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
    (dim, places), rows = _choices(low, node, view), low.rows
    if dim != view.rank - 1 or len(node.args) != 4 or node.kwargs:
        raise UnsupportedError("it has options that the engine lacks")
    values = rows.align([low.operand(node.args[3])], places.dims)[0]
    count, limit = places.shape[dim].hint, view.shape[dim].hint
    operands = [rows.operand(each, count) for each in (values, places)]
    scatter = Instruction(
        "Scatter", len(places.index.flat) // count, count, operands, (0, limit), limit
    )
    return rows.new(
        view.dims, [*rows.compute("Copy", [view], view.dims).buffer.instructions, scatter]
    )

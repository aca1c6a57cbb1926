"""Ops that only rearrange a tensor. Most just give another view of its buffer."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch

from torchq._graph.nodes import CASTS, Node
from torchq._runtime.bounds import check_indices
from torchq._runtime.lines import ONE, Size, UnsupportedError, product
from torchq._runtime.lowering import FLOATS, Constant, Deferred, Lowering, Rule, rule
from torchq._runtime.views import ACROSS_ROWS, Index, Instruction, View, features, has_rows, rows_in

RESHAPES = (
    "view",
    "reshape",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
)


def on_a_view(function: Callable[[Lowering, Node, View], Any]) -> Rule:
    """Makes a rule that applies only where the first argument is in the engine already."""

    @wraps(function)
    def lower(low: Lowering, node: Node) -> Any:
        view = low.view(node.args[0]) if node.args else None
        return None if view is None else function(low, node, view)

    return lower


def listed(low: Lowering, node: Node, name: str) -> list[Any]:
    """Returns the arguments after the first, whether they were given as a list or one by one."""
    given = node.args[1:] or (node.kwargs[name],)
    return list(given[0] if isinstance(given[0], tuple | list) else given)


def dimension(low: Lowering, given: Any, rank: int) -> int:
    if not rank:
        raise UnsupportedError("its input has no dimensions")
    return int(low.number(given)) % rank


def check_floating(low: Lowering, node: Node) -> None:
    if node.example.dtype not in low.product_dtypes:
        raise UnsupportedError(f"it computes in {node.example.dtype}")


@rule("contiguous", "clone", "detach", "data", "alias")
@on_a_view
def _same(low: Lowering, node: Node, view: View) -> View:
    return view


@rule(*CASTS, "bool", "long")
@on_a_view
def _cast(low: Lowering, node: Node, view: View) -> View:
    """A model that computes in 16 bits loses nothing if its values stay wider."""
    before, after = node.args[0].example.dtype, node.example.dtype
    if after == torch.bool:
        return low.rows.map("Equal", low.rows.map("Equal", view, 0.0), 0.0)
    if after not in low.product_dtypes and (before in FLOATS or after != torch.int64):
        raise UnsupportedError(f"it rounds to {after}")
    return view


def _is_one(low: Lowering, size: Size) -> bool:
    """Guards the answer, whichever it is."""
    if size.hint == 1:
        return low.lines.are_equal(size, 1)
    if low.lines.known(size).factors:
        low.lines.guard("{} != 1", size)
    return False


def new_shape(low: Lowering, node: Node) -> list[Size]:
    """Returns the sizes of the result of one of the `RESHAPES`."""
    old, lines = low.shape(node.args[0]), low.lines
    rank = max(len(old), 1)
    if node.op.endswith("_as"):
        return low.shape(node.argument(1, "other"))
    if node.op == "flatten":
        first, last = node.argument(1, "start_dim", 0), node.argument(2, "end_dim", -1)
        first, last = low.number(first) % rank, low.number(last) % rank
        return [*old[:first], product(old[first : last + 1]), *old[last + 1 :]]
    if node.op == "unsqueeze":
        dim = low.number(node.argument(1, "dim")) % (len(old) + 1)
        return [*old[:dim], ONE, *old[dim:]]
    if node.op == "squeeze":
        named = listed(low, node, "dim") if node.args[1:] or node.kwargs else range(rank)
        dims = {dimension(low, d, rank) for d in named}
        return [size for d, size in enumerate(old) if d not in dims or not _is_one(low, size)]
    if node.op == "unflatten":
        dim = low.number(node.argument(1, "dim")) % rank
        sizes = [*old[:dim], *map(low.size, node.argument(2, "sizes")), *old[dim + 1 :]]
    else:
        sizes = list(
            map(low.size, listed(low, node, "shape" if "shape" in node.kwargs else "size"))
        )
    given = [size for size in sizes if size.hint >= 0]
    if len(given) == len(sizes):
        return sizes
    rest = lines.quotient(product(old), product(given))
    return [size if size.hint >= 0 or lines.pin(size) != -1 else rest for size in sizes]


@rule(*RESHAPES)
@on_a_view
def _reshape(low: Lowering, node: Node, view: View) -> View:
    if node.example.dtype != node.args[0].example.dtype:
        raise UnsupportedError("it reads a tensor's bits")
    return view.reshape(new_shape(low, node), low.lines)


@rule("permute", "transpose", "swapaxes", "swapdims", "t", "T", "mT", "movedim", "moveaxis")
@on_a_view
def _permute(low: Lowering, node: Node, view: View) -> View:
    # Each dimension has a size of its own here, which shows where the op puts it.
    marks = torch.empty(list(range(2, view.rank + 2)), device="meta")
    args, kwargs = low.number((node.args[1:], node.kwargs))
    return view.permute(
        [size - 2 for size in node.function(marks, *args, **kwargs).shape], low.lines
    )


@rule("expand", "expand_as", "broadcast_to")
@on_a_view
def _expand(low: Lowering, node: Node, view: View) -> View:
    if node.op == "expand_as":
        if other := low.view(node.argument(1, "other")):
            return low.rows.dense(low.rows.align([view], other.dims)[0])
        sizes = low.shape(node.argument(1, "other"))
    else:
        sizes = list(map(low.size, listed(low, node, "size")))
    view = view.reshape([ONE] * (len(sizes) - view.rank) + view.shape, low.lines)
    for d, size in enumerate(sizes):
        if size.hint < 0:
            low.lines.pin(size)
        elif not low.lines.are_equal(size, view.shape[d]):
            if low.lines.known(size).factors:
                raise UnsupportedError("it repeats a tensor a variable number of times")
            view = view.without_rows(d, low.lines)
            shape = [*view.index.positions.shape]
            shape[d] = size.hint
            view = view.with_features(d, view.index.apply("expand", shape))
    return view


@rule("index_select")
@on_a_view
def _index_select(low: Lowering, node: Node, view: View) -> View:
    dim = dimension(low, node.argument(1, "dim"), view.rank)
    chosen = low.constant(node.argument(2, "index")).flatten()
    view = view.without_rows(dim, low.lines)
    return view.with_features(dim, Index(view.index.positions.index_select(dim, chosen)))


@rule("repeat_interleave", "repeat", "flip", "roll")
@on_a_view
def _shuffle(low: Lowering, node: Node, view: View) -> View:
    """Does to the positions of the features what the op would do to the features."""
    if (
        len(node.example.shape) != view.rank
        or not view.rank
        or len(node.args) + len(node.kwargs) < 2
    ):
        raise UnsupportedError("it changes the number of dimensions, or counts by its own values")
    if node.op == "repeat":
        dims = [d for d, count in enumerate(listed(low, node, "repeats")) if low.value(count) != 1]
    elif node.op == "flip":
        dims = low.number(listed(low, node, "dims"))
    else:
        named = low.number(node.argument(2, "dims" if node.op == "roll" else "dim"))
        dims = [named] if isinstance(named, int) else list(named or range(view.rank))
    if any(has_rows(view.dims[d]) for d in dims):
        raise UnsupportedError(ACROSS_ROWS)
    args, kwargs = low.number((node.args[1:], node.kwargs))
    kwargs.pop("output_size", None)
    positions = view.index.positions
    index = view.index.memo(
        (node.op, repr((args, kwargs))), lambda: Index(node.function(positions, *args, **kwargs))
    )
    for d in dims:
        view = view.with_features(d, index)
    return view


def _slice(low: Lowering, view: View, dim: int, part: slice) -> View:
    if not has_rows(view.dims[dim]):
        return view.narrow(dim, low.number(part))
    size, lines = view.shape[dim], low.lines
    start = Size(0) if part.start is None else low.size(part.start)
    is_whole = (
        low.number(part.step) in (None, 1)
        and (lines.are_equal(start, 0) or lines.is_at_least(product([-1, start]), size))
        and (part.stop is None or lines.is_at_least(low.size(part.stop), size))
    )
    if not is_whole:
        raise UnsupportedError("it takes a part of the batch, tokens or pixels")
    return view


def _select(low: Lowering, view: View, dim: int, position: int) -> View:
    view = view.without_rows(dim, low.lines)
    index = view.index.apply("select", dim, position)
    return View(view.buffer, index, view.dims[:dim] + view.dims[dim + 1 :])


def _indexed(low: Lowering, view: View, index: Any) -> View:
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at, used = items.index(Ellipsis), sum(each is not None for each in items) - 1
        items[at : at + 1] = [slice(None)] * (view.rank - used)
    dim = 0
    for item in items:
        if item is None:
            view = View.of(view.buffer, view.index, (*view.dims[:dim], (), *view.dims[dim:]))
        elif isinstance(item, slice):
            view = _slice(low, view, dim, item)
        elif type(low.value(item)) in (int, Size):
            view = _select(low, view, dim, low.number(item))
            continue
        else:
            raise UnsupportedError("it indexes with a tensor or a list")
        dim += 1
    return view


def _unless_empty(low: Lowering, node: Node, view: View) -> View | Deferred:
    """The engine has no empty views. Most are only joined to others, which needs just a shape."""
    if view.index.positions.numel():
        return view
    return Deferred(view.shape, lambda: low.replay(node, "it is empty"))


@rule("getitem")
@on_a_view
def _get_item(low: Lowering, node: Node, view: View) -> View | Deferred:
    return _unless_empty(low, node, _indexed(low, view, node.args[1]))


@rule("select", "narrow")
@on_a_view
def _get_part(low: Lowering, node: Node, view: View) -> View:
    dim = dimension(low, node.argument(1, "dim"), view.rank)
    view = view.without_rows(dim, low.lines)
    if node.op == "select":
        return _select(low, view, dim, low.number(node.argument(2, "index")))
    start = low.number(node.argument(2, "start")) % view.shape[dim].hint
    return view.narrow(dim, slice(start, start + low.number(node.argument(3, "length"))))


@rule("getitem")
def _look_up(low: Lowering, node: Node) -> View | None:
    """Takes the rows of a table, such as the biases of the chosen experts."""
    choices = low.view(node.args[1])
    if choices is None or type(low.value(node.args[0])) is not Constant:
        return None
    table = low.constant(node.args[0], copies=False)
    if (
        node.args[1].example.dtype != torch.int64
        or table.dtype not in FLOATS
        or not table.is_contiguous()
    ):
        raise UnsupportedError("it is no lookup in a floating table")
    check_indices(choices, len(table))
    dims = (*choices.dims, *map(features, table.shape[1:]))
    count, operand = table[0].numel(), low.rows.operand(choices, 1)
    fields = (0, count), len(table), 0.0, table
    return low.rows.new(
        dims, [Instruction("LookUp", len(choices.index.flat), count, [operand], *fields)]
    )


@rule("split", "split_with_sizes", "chunk", "tensor_split", "unbind")
@on_a_view
def _split(low: Lowering, node: Node, view: View) -> list[View | None]:
    """A piece that is None is left to torch."""
    dim = dimension(low, node.argument(1 if node.op == "unbind" else 2, "dim", 0), view.rank)
    ends = node.argument(1, "indices") if node.op == "tensor_split" else None
    if has_rows(view.dims[dim]) and ends and isinstance(ends, list):
        return [_slice(low, view, dim, slice(ends[0])), *[None] * len(ends)]
    view = view.without_rows(dim, low.lines)
    low.number((node.args[1:], node.kwargs))
    if node.op == "unbind":
        return [_select(low, view, dim, i) for i in range(len(node.example))]
    if sum(each.shape[dim] for each in node.example) != view.shape[dim].hint:
        raise UnsupportedError("its pieces overlap")
    pieces: list[View | None] = []
    start = 0
    for each in node.example:
        part = slice(start, start := start + each.shape[dim])
        pieces.append(view.narrow(dim, part))
    return pieces


@rule("glu")
@on_a_view
def _gated_halves(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    dim = dimension(low, node.argument(1, "dim", -1), view.rank)
    view, half = view.without_rows(dim, low.lines), node.example.shape[dim]
    gate = low.rows.map("Sigmoid", view.narrow(dim, slice(half, None)))
    return low.rows.map("Mul", view.narrow(dim, slice(half)), gate)


@rule("item_of")
def _item(low: Lowering, node: Node) -> Any:
    items = low.value(node.args[0])
    item = items[node.args[1]] if type(items) is list else None
    return _unless_empty(low, node, item) if type(item) is View else item


@rule("cat", "concat", "concatenate", "stack")
def _join(low: Lowering, node: Node) -> View | None:
    # torch passes over a tensor of shape [0], which is how a cache starts.
    nodes = [
        each
        for each in node.argument(0, "tensors")
        if not (each.example.shape == (0,) and type(low.value(each)) is Constant)
    ]
    views = [view for view in map(low.view, nodes) if view]
    if not views or node.example.dtype not in FLOATS:
        return None
    rank = len(node.example.shape)
    dim = dimension(low, node.argument(1, "dim", 0), rank)
    if node.op != "stack" and len(nodes) == 1:
        return views[0]
    if node.op != "stack" and not all(_has_fixed_size(low, each, dim) for each in nodes):
        raise UnsupportedError("it joins along the batch, tokens or pixels")
    model = views[0] if node.op == "stack" else views[0].without_rows(dim, low.lines)
    before, after = model.dims[:dim], model.dims[dim + (node.op != "stack") :]
    parts = []
    for each in nodes:
        if node.op == "stack":
            part = low.rows.align([low.operand(each)], model.dims)[0]
            dims = (*before, (), *after)
            parts.append(replace(View.of(part.buffer, part.index, dims), broadcast=part.broadcast))
            continue
        count = low.lines.pin(low.shape(each)[dim])
        if count:
            parts.append(low.rows.align([low.operand(each)], (*before, features(count), *after))[0])
    result = low.rows.new((*before, features(node.example.shape[dim]), *after))
    start = 0
    for part in parts:
        place = result.narrow(dim, slice(start, start := start + part.index.positions.shape[dim]))
        result.buffer.instructions.append(low.rows.instruction("Copy", [part], place.index))
    return _ordered(low, result)


def _has_fixed_size(low: Lowering, node: Node, dim: int) -> bool:
    """Returns whether a dimension can be features, at the cost of no graph for each length."""
    if (view := low.view(node)) is not None:
        return rows_in(view.dims[dim]).hint == 1
    return dim == len(node.example.shape) - 1 or not low.lines.known(low.shape(node)[dim]).factors


def _ordered(low: Lowering, view: View) -> View:
    """Buffers are computed in the order that they were made in, so this comes after its parts."""
    return low.rows.new(view.dims, view.buffer.instructions)


@rule("setitem")
@on_a_view
def _set_item(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    result = low.rows.compute("Copy", [view], view.dims)
    place = _indexed(low, result, node.args[1])
    if not place.index.positions.numel():
        return view
    part = low.rows.align([low.operand(node.args[2])], place.dims)[0]
    result.buffer.instructions.append(low.rows.instruction("Copy", [part], place.index))
    return _ordered(low, result)


@rule("copy", "fill")
@on_a_view
def _overwrite(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    given = node.argument(1, "value" if node.op == "fill" else "other")
    return low.rows.dense(low.rows.align([low.operand(given)], view.dims)[0])


@rule("zeros_like", "empty_like", "ones_like", "full_like", "new_empty", "new_zeros", "zero")
@on_a_view
def _filled(low: Lowering, node: Node, view: View) -> View:
    check_floating(low, node)
    dims = view.dims
    if node.op.startswith("new_"):
        sizes = [low.lines.known(low.size(each)) for each in listed(low, node, "size")]
        is_alike = 0 < len(sizes) == view.rank and not sizes[-1].factors
        if not (is_alike and all(map(low.lines.are_equal, sizes[:-1], view.shape[:-1]))):
            raise UnsupportedError("its result differs from its input in more than its width")
        dims = (*dims[:-1], features(sizes[-1].hint))
    value = node.argument(1, "fill_value") if node.op == "full_like" else node.op == "ones_like"
    return low.rows.dense(low.rows.align([low.operand(value)], dims)[0])

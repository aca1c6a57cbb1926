"""Ops that only rearrange a tensor. Most just give another view of its buffer."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch

from torchq._graph.nodes import Node, TensorInfo
from torchq._runtime.lines import ONE, Size, UnsupportedError, product
from torchq._runtime.lowering import FLOATS, Constant, Lowering, Rule, rule
from torchq._runtime.views import Index, Instruction, Piece, View, features, has_rows

CASTS = "to", "type", "type_as", "float", "half", "bfloat16"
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
        return low.rows.map("Sub", 1.0, low.rows.map("Equal", view, 0.0))
    if after not in low.product_dtypes and (before in FLOATS or after != torch.int64):
        raise UnsupportedError(f"it rounds to {after}")
    return view


def new_shape(low: Lowering, node: Node) -> list[Size]:
    """Returns the sizes of the result of one of the `RESHAPES`."""
    old, lines = low.shape(node.args[0]), low.lines
    rank = max(len(old), 1)
    if node.op.endswith("_as"):
        return low.shape(node.args[1])
    if node.op == "flatten":
        first, last = node.argument(1, "start_dim", 0), node.argument(2, "end_dim", -1)
        first, last = low.number(first) % rank, low.number(last) % rank
        return [*old[:first], product(old[first : last + 1]), *old[last + 1 :]]
    if node.op == "unsqueeze":
        dim = low.number(node.argument(1, "dim")) % (len(old) + 1)
        return [*old[:dim], ONE, *old[dim:]]
    if node.op == "squeeze":
        dims = low.number(node.argument(1, "dim", tuple(range(rank))))
        dims = {d % rank for d in (dims if isinstance(dims, tuple | list) else [dims])}
        return [
            s
            for d, s in enumerate(old)
            if d not in dims or lines.is_at_least(s, Size(2)) or not lines.are_equal(s, 1)
        ]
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


@rule("permute", "transpose", "swapaxes", "t", "T", "mT", "movedim")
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
        if other := low.view(node.args[1]):
            return low.rows.dense(low.rows.align([view], other.dims)[0])
        sizes = low.shape(node.args[1])
    else:
        sizes = list(map(low.size, listed(low, node, "size")))
    view = view.reshape([ONE] * (len(sizes) - view.rank) + view.shape, low.lines)
    for d, size in enumerate(sizes):
        if size.hint < 0:
            low.lines.pin(size)
        elif not low.lines.are_equal(size, view.shape[d]):
            if low.lines.known(size).factors:
                raise UnsupportedError("it repeats rows")
            view = view.without_rows(d, low.lines)
            shape = [*view.index.positions.shape]
            shape[d] = size.hint
            view = view.with_features(d, view.index.apply("expand", shape))
    return view


@rule("repeat_interleave", "repeat", "flip", "roll", "index_select")
@on_a_view
def _shuffle(low: Lowering, node: Node, view: View) -> View:
    """Does to the positions of the features what the op would do to the features."""
    if node.op == "index_select":
        dim = low.number(node.argument(1, "dim")) % view.rank
        chosen = low.constant(node.argument(2, "index")).flatten()
        view = view.without_rows(dim, low.lines)
        return view.with_features(dim, Index(view.index.positions.index_select(dim, chosen)))
    args, kwargs = low.number((node.args[1:], node.kwargs))
    kwargs.pop("output_size", None)
    # Two rows stand for any number, and show whether the op moves them.
    shape = [2 if has_rows(pieces) else 1 for pieces in view.dims]
    if any(has_rows(pieces) and len(pieces) > 1 for pieces in view.dims):
        raise UnsupportedError("it works across rows")
    moved = {"roll": (2, "dims"), "repeat_interleave": (2, "dim"), "flip": (1, "dims")}.get(node.op)
    if moved:
        dims = low.number(listed(low, node, "dims") if node.op == "flip" else node.argument(*moved))
        dims = [dims] if isinstance(dims, int) else dims or range(view.rank)
    else:
        counts = low.number(listed(low, node, "repeats"))
        dims = [d for d, count in enumerate(counts) if count != 1]
    if len(node.example.shape) != view.rank or any(shape[d] == 2 for d in dims):
        raise UnsupportedError("it works across rows")
    index = view.index.memo(
        (node.op, repr((args, kwargs))),
        lambda: Index(node.function(view.index.positions, *args, **kwargs)),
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
        raise UnsupportedError("it takes some of the rows")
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


@rule("getitem")
@on_a_view
def _get_item(low: Lowering, node: Node, view: View) -> View:
    return _indexed(low, view, node.args[1])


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
    dims = (*choices.dims, *map(features, table.shape[1:]))
    count, operand = table[0].numel(), low.rows.operand(choices, 1)
    fields = (0, count), len(table), 0.0, table
    return low.rows.new(
        dims, [Instruction("LookUp", len(choices.index.flat), count, [operand], *fields)]
    )


@rule("split", "split_with_sizes", "chunk", "tensor_split", "unbind")
@on_a_view
def _split(low: Lowering, node: Node, view: View) -> list[View | None]:
    dim = low.number(node.argument(1 if node.op == "unbind" else 2, "dim", 0)) % view.rank
    if node.op == "tensor_split" and has_rows(view.dims[dim]) and isinstance(node.args[1], list):
        return [_slice(low, view, dim, slice(node.args[1][0])), *[None] * len(node.args[1])]
    view = view.without_rows(dim, low.lines)
    low.number((node.args[1:], node.kwargs))
    if node.op == "unbind":
        return [_select(low, view, dim, i) for i in range(len(node.example))]
    pieces, start = [], 0
    for each in node.example:
        part = slice(start, start := start + each.shape[dim])
        pieces.append(view.narrow(dim, part) if each.shape[dim] else None)
    return pieces


@rule("item_of")
def _item(low: Lowering, node: Node) -> Any:
    items = low.value(node.args[0])
    return items[node.args[1]] if type(items) is list else None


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
    dim = low.number(node.argument(1, "dim", node.kwargs.get("axis", 0))) % rank
    if node.op != "stack" and len(nodes) == 1:
        return views[0]
    model = views[0] if node.op == "stack" else views[0].without_rows(dim, low.lines)
    before, after = model.dims[:dim], model.dims[dim + (node.op != "stack") :]
    parts = []
    for each in nodes:
        if node.op == "stack":
            part = low.rows.align([low.operand(each)], model.dims)[0]
            dims = (*before, (), *after)
            parts.append(replace(View.of(part.buffer, part.index, dims), broadcast=part.broadcast))
            continue
        if (view := low.view(each)) is not None:
            view.without_rows(dim, low.lines)
        elif low.lines.known(low.shape(each)[dim]).factors and dim != rank - 1:
            raise UnsupportedError("it joins rows")
        count = low.lines.pin(low.shape(each)[dim])
        if count:
            parts.append(low.rows.align([low.operand(each)], (*before, features(count), *after))[0])
    result = low.rows.new((*before, features(node.example.shape[dim]), *after))
    start = 0
    for part in parts:
        place = result.narrow(dim, slice(start, start := start + part.index.positions.shape[dim]))
        result.buffer.instructions.append(low.rows.instruction("Copy", [part], place.index))
    return _ordered(low, result)


def _ordered(low: Lowering, view: View) -> View:
    """Buffers are computed in the order that they were made in, so this comes after its parts."""
    return low.rows.new(view.dims, view.buffer.instructions)


@rule("setitem")
@on_a_view
def _set_item(low: Lowering, node: Node, view: View) -> View:
    result = low.rows.compute("Copy", [view], view.dims)
    place = _indexed(low, result, node.args[1])
    part = low.rows.align([low.operand(node.args[2])], place.dims)[0]
    result.buffer.instructions.append(low.rows.instruction("Copy", [part], place.index))
    return _ordered(low, result)


@rule("copy", "fill")
@on_a_view
def _overwrite(low: Lowering, node: Node, view: View) -> View:
    if node.example.dtype not in low.product_dtypes or len(node.args[1:]) != 1:
        raise UnsupportedError(f"it rounds to {node.example.dtype}")
    return low.rows.dense(low.rows.align([low.operand(node.args[1])], view.dims)[0])


@rule("zeros_like", "empty_like", "ones_like", "new_empty", "new_zeros", "zero")
@on_a_view
def _filled(low: Lowering, node: Node, view: View) -> View:
    dims: list[tuple[Piece, ...]] = list(view.dims)
    if node.op.startswith("new_"):
        sizes = list(map(low.size, listed(low, node, "size")))
        if len(sizes) != view.rank or not all(
            map(low.lines.are_equal, sizes[:-1], view.shape[:-1])
        ):
            raise UnsupportedError("it makes a tensor with other rows")
        dims[-1] = view.without_rows(-1, low.lines) and features(low.lines.pin(sizes[-1]))
    if type(node.example) is not TensorInfo or node.example.dtype not in FLOATS:
        raise UnsupportedError("it is not floating")
    return low.rows.dense(low.rows.align([float(node.op == "ones_like")], tuple(dims))[0])

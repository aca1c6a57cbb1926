"""Caches of keys and values, and recurrent states."""

from functools import cache
from typing import Any

import torch

from torchq._graph.arguments import Code
from torchq._graph.nodes import Node
from torchq._runtime import steps
from torchq._runtime.lines import Line, Size, UnsupportedError
from torchq._runtime.lowering import Deferred, Lowering, rule
from torchq._runtime.scans import own_state, plan_scan
from torchq._runtime.views import View, features


def _after(low: Lowering, line: Line, shape: list[Size]) -> Deferred:
    """Stands for what a line holds once the latest step has written to it."""
    step = low.lines.items[-1]

    @cache
    def write() -> Line:
        later = low.lines.add("{}", line, is_unique=True)
        later.uses.append(step)
        return later

    return Deferred(shape, write)


@rule("pages")
def _pages(low: Lowering, node: Node) -> Line:
    """Takes the owner of a cache, the format for a new one, and the count of sequences."""
    line = low.lines.add("{}({}, {}, {})", node.function, *node.args)
    low.memo[line] = node.args[1]
    return line


@rule("write_cache")
def _write(low: Lowering, node: Node) -> Deferred:
    cache = low.value(node.args[0])
    keys, values = (low.tensor(each, "rfrf") for each in node.args[1:])
    low.lines.are_equal(keys.buffer.rows, values.buffer.rows)
    inputs = [low.rows.operand(x, x.shape[3].hint, may_repeat=False) for x in (keys, values)]
    low.step(steps.WriteCache(cache), (keys.shape[0], keys.shape[2]), inputs)
    return _after(low, cache, [])


@rule("read_cache")
def _read(low: Lowering, node: Node) -> list[View]:
    """Takes the cache, any write to it, and its sequences, first token, end and count."""
    cache, (sequences, first, end, count) = low.value(node.args[0]), map(low.size, node.args[2:])
    heads, *widths = low.memo[cache][:3]
    low.lines.is_at_least(count, Size(1))
    outputs = [((sequences,), features(heads), (count,), features(width)) for width in widths]
    views = low.step(steps.ReadCache(cache, first), (sequences, count), [], *outputs)
    low.memo[views[0].buffer] = end
    return views


def _is_last_reader(low: Lowering, state: Node, reader: Node) -> bool:
    """Asking for a state's size, or overwriting it, needs none of its values."""
    return all(
        user is reader or user.op == "size" or (user.op == "copy" and user.args[1] is not state)
        for user in low.users[state]
    )


def _writable_state(low: Lowering, scan: Node, state: Node, dtype: torch.dtype) -> Line:
    """Returns the state itself if nothing else needs its old values, and otherwise a copy."""
    reader = scan
    while state.op == "clone" and _is_last_reader(low, state, reader):
        state, reader = state.args[0], state
    is_spent = _is_last_reader(low, state, reader) and state in low.graph.replaced
    in_place = Code("IN_PLACE") if is_spent else False
    return low.lines.add("{}({}, {}, {})", own_state, state, dtype, in_place, is_unique=True)


@rule("scan")
def _scan(low: Lowering, node: Node) -> list[Any]:
    name, given, constant, state = node.args
    views = [low.tensor(each, "rrff") for each in given]
    sequences, tokens = views[0].shape[:2]
    if not all(low.lines.are_equal(view.buffer.rows, views[0].buffer.rows) for view in views):
        raise UnsupportedError("its inputs are broadcast")
    kept = 0 if state is None else low.lines.pin(low.shape(state)[-1])
    shapes = [each.example.shape for each in given]
    kind, (heads, width), shape = plan_scan(name, shapes, low.floats(constant), kept, True)
    sizes = [sequences, *map(Size, shape)] if state is None else low.shape(state)
    if state is not None:
        dtype = torch.float32 if shape else state.example.dtype
        kind.state = _writable_state(low, node, state, dtype)
    elif shape:
        kind.state = low.lines.add("torch.zeros({}, dtype=torch.float32)", sizes, is_unique=True)
    inputs = [low.rows.operand(x, x.shape[3].hint, may_repeat=False) for x in views]
    dims = (*views[0].dims[:2], features(heads), features(width))
    (result,) = low.step(kind, (sequences, tokens), inputs, dims)
    return [result, kind.state and _after(low, kind.state, sizes)]


@rule("copy")
def _replace_state(low: Lowering, node: Node) -> Deferred | None:
    """A state that a scan has made needs no copying, but can take the old one's place."""
    old, new = node.args[:2]
    state = low.value(new)
    if type(state) is not Deferred or (old.example.shape, old.example.dtype) != new.example[:2]:
        return None
    return state if all(map(low.lines.are_equal, low.shape(old), state.shape)) else None

"""Finds what a lowered graph needs, and joins its steps and ops where the engine can."""

from collections.abc import Iterator
from typing import Any

from torchq._graph.nodes import leaves_of
from torchq._runtime import steps
from torchq._runtime.epilogues import fill_epilogue, is_dense
from torchq._runtime.lines import Line, Lines, Size
from torchq._runtime.views import Buffer, Step

# For each line, step and buffer, those that read it, in a dict for the sake of their order.
Readers = dict[Any, dict[Any, None]]


def _lines_in(value: Any) -> Iterator[Line]:
    """A size is a tuple, whose leaves are its coefficient and its lines."""
    return (leaf for leaf in leaves_of(value) if type(leaf) is Line)


def needs_of(item: Line | Step | Buffer) -> list[Any]:
    if isinstance(item, Line):
        return item.uses
    if isinstance(item, Step):
        slots = [value for value in vars(item.kind).values() if type(value) in (Line, Size, tuple)]
        return [*(each.buffer for each in item.inputs), *_lines_in((item.extent, slots))]
    if not item.instructions:
        return [item.producer] if item.producer else []
    found: list[Any] = list(item.rows.factors)
    for instruction in item.instructions:
        for operand in instruction.operands:
            found.append(operand.buffer)
            for size in operand.broadcast or ():
                found += size.factors
    return found


def _find_readers(items: list[Any]) -> Readers:
    """Returns all that the kept lines need, each with what reads it."""
    waiting = [item for item in items if type(item) is Line and item.is_kept]
    readers: Readers = {item: {} for item in waiting}
    while waiting:
        reader = waiting.pop()
        for item in needs_of(reader):
            if item not in readers:
                readers[item] = {}
                waiting.append(item)
            readers[item][reader] = None
    return readers


def rewrite(lines: Lines) -> tuple[list[Any], Readers]:
    """Returns the lines and steps that are left, and their readers."""
    readers = _find_readers(lines.items)
    unread: dict[Any, Step] = {}
    for step in [item for item in lines.items if type(item) is Step and item in readers]:
        cache = getattr(step.kind, "cache", None)
        if isinstance(step.kind, steps.Product | steps.Depthwise):
            fill_epilogue(step, readers, _precedes)
        elif isinstance(step.kind, steps.WriteCache):
            unread[cache] = step
        elif write := unread.pop(cache, None):
            _join_write(step, write, lines)
    for item in readers:
        if type(item) is Buffer and len(item.instructions) == 1:
            _join_product_and_sum(item, readers)
    readers = _find_readers(lines.items)
    return [item for item in lines.items if item in readers], readers


def _precedes(item: Any, step: Step) -> bool:
    """Returns whether something can be ready before the step, with no need to end its program."""
    if type(item) is Step or item.order < step.order:
        return bool(item.order < step.order)
    if type(item) is Line and (item.is_kept or any(type(each) is not Line for each in item.uses)):
        return False
    return all(_precedes(each, step) for each in needs_of(item))


def _join_write(step: Step, write: Step, lines: Lines) -> None:
    """Attention can write its own tokens' keys and values, which saves a stage."""
    mine, theirs = (list(map(lines.known, each.extent)) for each in (step, write))
    if isinstance(step.kind, steps.Attention) and mine == theirs:
        step.inputs, write.inputs = step.inputs + write.inputs, []


def _join_product_and_sum(buffer: Buffer, readers: Readers) -> None:
    (total,) = buffer.instructions
    for term, other in (total.operands, total.operands[::-1]) if total.op == "Add" else ():
        made = term.buffer.instructions
        is_lone_product = [each.op for each in made] == ["Mul"] and len(readers[term.buffer]) == 1
        are_dense = is_dense(term, total) and is_dense(other, total)
        if is_lone_product and are_dense and other.buffer is not term.buffer:
            operands = [*made[0].operands, other._replace(stride=made[0].count)]
            buffer.instructions = [made[0]._replace(op="MulAdd", operands=operands)]
            return

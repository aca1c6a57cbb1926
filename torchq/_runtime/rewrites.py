"""Finds what a lowered graph needs, and joins its steps and ops where the engine can."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import leaves_of
from torchq._runtime import steps
from torchq._runtime.lines import Line, Size
from torchq._runtime.views import Buffer, Instruction, Operand, Step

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


def find_readers(items: list[Any]) -> Readers:
    """Returns all that the kept lines need, each with what reads it."""
    waiting = [item for item in items if getattr(item, "is_kept", False)]
    readers: Readers = {item: {} for item in waiting}
    while waiting:
        reader = waiting.pop()
        for item in needs_of(reader):
            if item not in readers:
                readers[item] = {}
                waiting.append(item)
            readers[item][reader] = None
    return readers


def rewrite(items: list[Any]) -> tuple[list[Any], Readers]:
    """Returns the lines and steps that are left, and their readers."""
    readers = find_readers(items)
    writes: dict[Line, Step] = {}
    for step in [item for item in items if type(item) is Step and item in readers]:
        if isinstance(step.kind, steps.Product | steps.Depthwise):
            _fill_epilogue(step, readers)
        elif isinstance(step.kind, steps.WriteCache):
            writes[step.kind.cache] = step
        elif write := writes.pop(getattr(step.kind, "cache", None), None):  # type: ignore[arg-type]
            _join_write(step, write)
    for item in readers:
        if type(item) is Buffer and len(item.instructions) == 1:
            _join_product_and_sum(item, readers)
    readers = find_readers(items)
    return [item for item in items if item in readers], readers


def _join_write(step: Step, write: Step) -> None:
    """Attention can write its own tokens' keys and values, which saves a stage."""
    if isinstance(step.kind, steps.Attention) and [s.hint for s in step.extent] == [
        s.hint for s in write.extent
    ]:
        if (
            step.inputs[0].buffer.rows.factors == write.inputs[0].buffer.rows.factors
            or step.extent == write.extent
        ):
            step.inputs += write.inputs
            write.inputs = []


def _is_dense(operand: Operand, instruction: Instruction) -> bool:
    groups, count = instruction.groups, instruction.count
    return (
        (operand.offset, operand.repeats, operand.broadcast) == (0, False, None)
        and (groups == 1 or operand.stride == count)
        and operand.buffer.width == groups * count
        and operand.buffer.constant is None
    )


def _join_product_and_sum(buffer: Buffer, readers: Readers) -> None:
    (total,) = buffer.instructions
    for term, other in (total.operands, total.operands[::-1]) if total.op == "Add" else ():
        made = term.buffer.instructions
        if len(made) == 1 and made[0].op == "Mul" and len(readers[term.buffer]) == 1:
            if (
                _is_dense(term, total)
                and _is_dense(other, total)
                and other.buffer is not term.buffer
            ):
                operands = [*made[0].operands, other._replace(stride=made[0].count)]
                buffer.instructions = [made[0]._replace(op="MulAdd", operands=operands)]
                return


def _constants(operands: list[Operand], instruction: Instruction) -> list[Tensor] | None:
    found = []
    for buffer, offset, stride, repeats, _ in operands:
        if buffer.constant is None:
            return None
        shape = instruction.groups, instruction.count
        found.append(
            buffer.constant[offset:].as_strided(shape, (stride, int(not repeats))).flatten()
        )
    return found


def _precedes(item: Any, step: Step) -> bool:
    """Returns whether something could be ready before the step."""
    if type(item) is Step or item.order < step.order:
        return bool(item.order < step.order)
    return not getattr(item, "is_kept", False) and all(
        _precedes(each, step) for each in needs_of(item)
    )


def _fill_epilogue(step: Step, readers: Readers) -> None:
    """Gives a product as many of the next ops as fit its epilogue, which has a fixed order."""
    kind, stage = step.kind, 0
    while len(readers[result := step.outputs[0]]) == 1:
        (following,) = readers[result]
        if type(following) is not Buffer or len(following.instructions) != 1:
            return
        (each,) = following.instructions
        mine = [operand for operand in each.operands if operand.buffer is result]
        others = [operand for operand in each.operands if operand.buffer is not result]
        if len(mine) != 1 or not _is_dense(mine[0], each) or following.width != result.width:
            return
        constants = _constants(others, each)
        is_factor = each.op != "MulAdd" or each.operands[2] is not mine[0]
        if stage == 0 and constants and each.op in ("Add", "Mul", "MulAdd") and is_factor:
            factor = (
                torch.ones(result.width, dtype=torch.float32) if each.op == "Add" else constants[0]
            )
            kind.gain = (factor if kind.gain is None else factor * kind.gain).contiguous()
            shift = torch.zeros_like(factor) if each.op == "Mul" else constants[-1]
            kind.bias = (shift if kind.bias is None else factor * kind.bias + shift).contiguous()
        elif (
            stage == 0
            and each.op == "Add"
            and _is_dense(others[0], each)
            and _precedes(others[0].buffer, step)
        ):
            step.inputs, stage = [*step.inputs, others[0]], 1
        elif stage <= 1 + (each.op == "Min") and each.op in ("Max", "Min") and constants:
            bound = float(constants[0][0])
            if not (constants[0] == bound).all() or not kind.low <= bound <= kind.high:
                return
            setattr(kind, "low" if each.op == "Max" else "high", bound)
            stage = 2 if each.op == "Max" else 3
        elif each.op in steps.ACTIVATIONS and stage < 4:
            kind.activation, stage = steps.ACTIVATIONS.index(each.op), 4
        else:
            return
        step.outputs, following.producer, following.instructions = [following], step, []

"""The range of the integers that the engine computes, which it holds as floats."""

import itertools
import operator
from collections.abc import Callable

from torchq._runtime.lines import UnsupportedError
from torchq._runtime.views import MOST_EXACT, Buffer, Instruction, View

_BINARY: dict[str, Callable[[float, float], float]] = {"Min": min, "Max": max}
_BINARY |= {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
# For each op that passes on its operands' values, those operands.
_PASSED = {"Copy": [0], "Gather": [0], "Scatter": [0], "Greatest": [0], "Where": [1, 2]}


def check_exact(view: View) -> None:
    _bounds(view.buffer)


def check_indices(view: View, count: int) -> None:
    """The engine would clamp an index that torch counts from the end, or refuses."""
    least, greatest = _bounds(view.buffer)
    if least < 0 or greatest >= count:
        raise UnsupportedError("its indices might be negative or out of range")


def _bounds(buffer: Buffer) -> tuple[float, float]:
    if buffer.bounds is None:
        if buffer.constant is not None:
            ends = [float(buffer.constant.min()), float(buffer.constant.max())]
        else:
            ends = [end for each in buffer.instructions for end in _extremes(each)]
        if not ends or not all(abs(end) < MOST_EXACT and end == int(end) for end in ends):
            raise UnsupportedError("float32 might not hold its integers exactly")
        buffer.bounds = min(ends), max(ends)
    return buffer.bounds


def _extremes(instruction: Instruction) -> list[float]:
    """Returns some numbers, among which are the least and the greatest that it can give."""
    op, buffers = instruction.op, [each.buffer for each in instruction.operands]
    if op in ("Less", "LessEqual", "Equal"):
        return [0, 1]
    if op == "TopK":
        return [0, instruction.count - 1]
    if op in _PASSED:
        return [end for i in _PASSED[op] for end in _bounds(buffers[i])]
    if op not in _BINARY:
        raise UnsupportedError("the engine has no such op for integers")
    return [_BINARY[op](*pair) for pair in itertools.product(*map(_bounds, buffers))]

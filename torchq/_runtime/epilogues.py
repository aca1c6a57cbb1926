"""Moves the ops that follow a product into its epilogue, which does them in a fixed order."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchq._runtime import steps
from torchq._runtime.views import Buffer, Instruction, Operand, Step

# Any number of factors and shifts come first, and then at most one of each of the others.
_AFFINE, _RESIDUAL, _FLOOR, _CEILING, _ACTIVATION = range(5)


def is_dense(operand: Operand, instruction: Instruction) -> bool:
    """Returns whether the op reads all of a buffer that is no constant, in order."""
    groups, count = instruction.groups, instruction.count
    return (
        (operand.offset, operand.repeats, operand.broadcast) == (0, False, None)
        and (groups == 1 or operand.stride == count)
        and operand.buffer.width == groups * count
        and operand.buffer.constant is None
    )


def fill_epilogue(
    step: Step, readers: Mapping[Any, Any], precedes: Callable[[Buffer, Step], bool]
) -> None:
    """Makes the step compute as many of the next buffers as it can."""
    last = _AFFINE
    while len(readers[result := step.outputs[0]]) == 1:
        (following,) = readers[result]
        if type(following) is not Buffer or len(following.instructions) != 1:
            return
        (op,) = following.instructions
        mine = [operand for operand in op.operands if operand.buffer is result]
        if len(mine) != 1 or not is_dense(mine[0], op) or following.width != result.width:
            return
        others = [operand for operand in op.operands if operand.buffer is not result]
        is_addend = op.op == "MulAdd" and op.operands[2].buffer is result
        constants = [] if is_addend else _constants(others, op)

        if last == _AFFINE and constants and op.op in ("Add", "Mul", "MulAdd"):
            _scale_and_shift(step.kind, op.op, constants)
        elif last < _RESIDUAL and op.op == "Add" and is_dense(others[0], op):
            if not precedes(others[0].buffer, step):
                return
            step.inputs, last = [*step.inputs, others[0]], _RESIDUAL
        elif last < _FLOOR and op.op == "Max" and _is_one_number(constants):
            step.kind.low, last = float(constants[0][0]), _FLOOR
        elif last < _CEILING and op.op == "Min" and _is_one_number(constants, step.kind.low):
            step.kind.high, last = float(constants[0][0]), _CEILING
        elif last < _ACTIVATION and op.op in steps.ACTIVATIONS:
            step.kind.activation, last = steps.ACTIVATIONS.index(op.op), _ACTIVATION
        else:
            return
        step.outputs, following.producer, following.instructions = [following], step, []


def _constants(operands: list[Operand], op: Instruction) -> list[Tensor]:
    """Returns each operand's float for each feature, or nothing unless all are constants."""
    found = []
    for buffer, offset, stride, repeats, _ in operands:
        if buffer.constant is None:
            return []
        groups = buffer.constant[offset:].as_strided((op.groups, op.count), (stride, 1 - repeats))
        found.append(groups.flatten())
    # An infinite factor would turn a bias of 0 into NaN.
    return found if all(each.isfinite().all() for each in found) else []


def _is_one_number(constants: list[Tensor], least: float = -torch.inf) -> bool:
    return bool(constants and (constants[0] == constants[0][0]).all() and constants[0][0] >= least)


def _scale_and_shift(kind: steps.Windowed, op: str, constants: list[Tensor]) -> None:
    factor = torch.ones_like(constants[0]) if op == "Add" else constants[0]
    shift = torch.zeros_like(factor) if op == "Mul" else constants[-1]
    kind.gain = (factor if kind.gain is None else factor * kind.gain).contiguous()
    kind.bias = (shift if kind.bias is None else factor * kind.bias + shift).contiguous()

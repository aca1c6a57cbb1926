"""Moves a matrix's rows before they are rounded, to make up for errors that were made earlier."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchq._rounding.gptq import Factorization, damp
from torchq._rounding.products import RightFactor, product
from torchq._tensor.encoding import precision_of

# A Hessian's diagonal grows by this share of itself. That of the outputs is far less certain.
DAMPING, _OUTPUT_DAMPING = 0.25, 1.0
# Only this share of the inputs' drift is made up for, or it would fit noise.
_DRIFT_SHARE = 0.5
# Below this, the products of the weaker inputs have underflowed.
LEAST_PRODUCT = 1e-20
# Rows are rounded in this many turns, or in as many as keep each within this many weights.
_TURNS, _MOST_IN_A_TURN = 8, 1 << 23


class Statistics(NamedTuple):
    """What calibration saw of one matrix. Quantizing overwrites these tensors, to save memory.

    Attributes:
        inputs: For each of that many equal bands of rows, a vector or a matrix. A vector holds
            each input's sum of squares, which weights a search. A matrix is the Hessian, with the
            sum of products of each pair, and also turns on GPTQ.
        drift: The sum of products of each input with how far each is from the float model's.
        outputs: The sum of products of the model's gradients for each pair of outputs.
    """

    inputs: Sequence[Tensor] = ()
    drift: Tensor | None = None
    outputs: Tensor | None = None


def damped(hessian: Tensor, drift: Tensor | None = None) -> Tensor | None:
    """Damps the Hessian in place, or returns None if the inputs were all but zero.

    It scales both matrices alike, so that no later product overflows.
    """
    if (unit := hessian.max()) < LEAST_PRODUCT:
        return None
    if drift is not None:
        drift.div_(unit.to(drift))
    return damp(hessian.div_(unit), DAMPING)


def undo_drift(values: Tensor, drift: RightFactor, factors: Factorization) -> None:
    """Moves the weights in place to give the float model's output, by least squares.

    Args:
        drift: The transpose of that in `Statistics`.
    """
    for rows in values.split(max(_MOST_IN_A_TURN // values.shape[1], 1)):
        rows.add_(factors.solved(drift.after(rows)), alpha=_DRIFT_SHARE)


def round_in_turns(
    values: Tensor, outputs: Tensor | None, round_rows: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Calls ``round_rows(indices, targets)`` for some rows at a time, which gives them rounded.

    As YAQA (Tseng et al., 2025) shows, one output's error can cancel another's in the model's
    result, just as one column's can in an output. So rows make up for those rounded before them.
    """
    if outputs is None or outputs.max() < LEAST_PRODUCT:
        indices = torch.arange(len(values), device=values.device)
        for rows in indices.split(max(_MOST_IN_A_TURN // values.shape[1], 1)):
            round_rows(rows, values[rows].to(precision_of(values.dtype)))
        return
    order, shares, _ = Factorization.of(damp(outputs.to(values) / outputs.max(), _OUTPUT_DAMPING))
    count, missed = -(-len(values) // _TURNS), values[order]
    for first in range(0, len(values), count):
        part = slice(first, first + count)
        # The rows of one turn can't make up for each other.
        taken = torch.linalg.solve_triangular(
            shares[part, part], shares[:first, part], upper=True, left=False
        )
        missed[part] -= round_rows(order[part], missed[part] + product(taken.T, missed[:first]))

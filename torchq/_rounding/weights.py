"""Rounds a layer's weights, by what calibration saw if there was any."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from torchq._recipes import Weights
from torchq._rounding.gptq import Factorization, compensated, damp, factored, polished
from torchq._rounding.refitting import refitted
from torchq._rounding.scale_search import choose_parameters, scheme_of
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor

# A Hessian's diagonal grows by this share of itself. That of the outputs is far less certain.
_DAMPING, _OUTPUT_DAMPING = 0.25, 1.0
# Only this share of the inputs' drift is made up for, with more damping, or it would fit noise.
_DRIFT_SHARE, _DRIFT_DAMPING = 0.5, 0.5
# Below this, the products of the weaker inputs have underflowed.
_LEAST_PRODUCT = 1e-20
# Rows are rounded in this many turns, or in as many as keep each within this many weights.
_TURNS, _MOST_IN_A_TURN = 8, 1 << 23
# Parameters and codes are fitted to each other this many times. Shorter blocks have too many.
_REFITS, _SHORTEST_REFITTED_BLOCK = 2, 16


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


def quantize_weights(
    matrix: Tensor, weights: Weights, statistics: Statistics | None = None
) -> QTensor:
    """Quantizes a matrix with a row for each output. On the meta device it gives only shapes."""
    matrix = matrix.detach()
    matrix = (matrix.dequantize() if isinstance(matrix, QTensor) else matrix).contiguous()
    inputs, drift, outputs = statistics or Statistics()
    if inputs and inputs[0].ndim == 2 and matrix.numel():
        parameters = choose_parameters(matrix, replace(weights, search=False))
        rows = torch.arange(len(matrix), device=matrix.device).chunk(len(inputs))
        values = matrix.to(encoding.precision_of(matrix.dtype), copy=True)
        for band, hessian in zip(rows, inputs, strict=True):
            _round_band(values, band, weights, parameters, Statistics([hessian], drift, outputs))
    else:
        values, parameters = matrix, choose_parameters(matrix, weights, inputs)
    stored = encoding.encode(values, parameters, scheme_of(weights), check=False)
    return QTensor(Cell(replace(stored, dtype=matrix.dtype)))


@functools.lru_cache(1024)
def stored_bytes(size: tuple[int, int], dtype: torch.dtype, weights: Weights) -> int:
    """Returns the bytes of a quantized matrix, counting its parameters."""
    return quantize_weights(torch.empty(size, dtype=dtype, device="meta"), weights).nbytes


def column_costs(moments: Tensor) -> Tensor:
    """Returns what a squared error costs in each column, once GPTQ has done what it can.

    It overwrites a Hessian.
    """
    if moments.ndim == 1 or (unit := moments.max()) < _LEAST_PRODUCT:
        return moments if moments.ndim == 1 else moments.diagonal()
    return Factorization.of(damp(moments.div_(unit), _DAMPING)).column_costs * unit


def _round_band(
    values: Tensor, band: Tensor, weights: Weights, parameters: Parameters, statistics: Statistics
) -> None:
    """Rounds some rows of the values in place. With a search, it replaces their parameters too."""
    hessian = statistics.inputs[0].to(values)
    if (unit := hessian.max()) < _LEAST_PRODUCT:
        _write_rows(parameters, band, _chosen_like(parameters, values[band], weights, ()))
        return
    damp(hessian.div_(unit), _DAMPING)
    # With offsets, no code stands for zero. Otherwise a pruned layer stays pruned.
    zeros = values[band] == 0 if parameters.offset is None and not values[band].all() else None
    scheme = scheme_of(weights)
    size = scheme.block_size[0] if scheme.block_size else values.shape[1]
    refits = weights.search and size >= _SHORTEST_REFITTED_BLOCK
    if statistics.drift is None:
        factors = Factorization.of(hessian.clone() if refits else hessian)
    else:
        drift = statistics.drift.to(values).div_(unit)
        values += _correction(hessian, drift @ values.T, scratch=drift)
        factors = Factorization.of(drift.copy_(hessian))
    outputs = None if statistics.outputs is None else statistics.outputs.to(values)
    turns = _turns(band, values.shape[1], outputs)
    missed = values.new_empty(0, values.shape[1])
    for rows, shares in turns:
        wanted, pruned = values[rows], None if zeros is None else zeros[rows - band[0]]
        target = wanted if shares is None else torch.addmm(wanted, shares, missed)
        seen = target if pruned is None else target.masked_fill(pruned, 0)
        if weights.search or statistics.drift is not None:
            own = _chosen_like(parameters, seen, weights, [factors.column_costs])
        else:
            own = parameters.map_blocks(itemgetter(rows))
        rounded = compensated(target, own, scheme, factors, pruned)
        for _ in range(_REFITS * refits):
            own, rounded = refitted(target, rounded, own, min(size, values.shape[1]), hessian)
            rounded = polished(target, rounded, own, scheme, hessian, pruned)
        if shares is not None:
            missed = torch.cat([missed, wanted - rounded])
        values[rows] = rounded
        _write_rows(parameters, rows, own)


def _correction(hessian: Tensor, missed: Tensor, scratch: Tensor) -> Tensor:
    """Returns the change of weights that best undoes their inputs' drift, by least squares.

    Args:
        missed: The sum of products of each input with what the drift takes from each output.
    """
    scratch.copy_(hessian).diagonal().mul_(1 + _DRIFT_DAMPING)
    factor = factored(scratch)
    halfway = torch.linalg.solve_triangular(factor, missed, upper=True)
    change: Tensor = torch.linalg.solve_triangular(factor.T, halfway, upper=False)
    return change.mul_(_DRIFT_SHARE).T


def _turns(
    band: Tensor, columns: int, outputs: Tensor | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yields the rows of each turn, and how much they take of each earlier row's error.

    As YAQA (Tseng et al., 2025) shows, one output's error can cancel another's in the model's
    result, just as one column's can in an output. So rows make up for those rounded before them.
    """
    if outputs is None or outputs.max() < _LEAST_PRODUCT:
        yield from ((rows, None) for rows in band.split(max(_MOST_IN_A_TURN // columns, 1)))
        return
    factors = Factorization.of(damp(outputs / outputs.max(), _OUTPUT_DAMPING))
    count = -(-len(band) // _TURNS)
    for first in range(0, len(band), count):
        part = slice(first, first + count)
        # The rows of one turn can't make up for each other.
        shares = torch.linalg.solve_triangular(
            factors.shares[part, part], factors.shares[:first, part], upper=True, left=False
        )
        yield band[factors.order[part]], shares.T


def _chosen_like(
    whole: Parameters, rows: Tensor, weights: Weights, squares: Sequence[Tensor]
) -> Parameters:
    """Chooses the parameters of some rows, in the dtypes that the whole matrix's have."""
    if whole.tensor_scale is not None:
        return encoding.choose(rows, scheme_of(weights), True, tensor_scale=whole.tensor_scale)
    dtype = weights.scale_dtype if whole.scale.dtype == weights.scale_dtype else None
    return choose_parameters(rows, replace(weights, scale_dtype=dtype), squares, checks_dtype=False)


def _write_rows(whole: Parameters, rows: Tensor, own: Parameters) -> None:
    for target, source in zip(whole, own, strict=True):
        if target is not None and source is not None and target.ndim:
            target[rows] = source

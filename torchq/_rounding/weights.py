"""Rounds a layer's weights, by what calibration saw if there was any."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from torchq._qtypes import find_qtype
from torchq._recipes import Weights
from torchq._rounding.corrections import Statistics, damped, round_in_turns, undo_drift
from torchq._rounding.gptq import Curvature, Factorization, compensated, polished
from torchq._rounding.products import RightFactor
from torchq._rounding.refitting import refitted
from torchq._rounding.rotated import quantize_rotated
from torchq._rounding.scale_search import choose_block_scales, choose_parameters, scheme_of
from torchq._tensor import encoding, k_quants
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor

# Shorter blocks have too many parameters to fit them to their codes.
_SHORTEST_REFITTED_BLOCK = 16


def quantize_weights(
    matrix: Tensor, weights: Weights, statistics: Statistics | None = None
) -> QTensor:
    """Quantizes a matrix with a row for each output. On the meta device it gives only shapes."""
    matrix = matrix.detach()
    matrix = (matrix.dequantize() if isinstance(matrix, QTensor) else matrix).contiguous()
    inputs, drift, outputs = statistics = statistics or Statistics()
    if weights.rotate:
        return QTensor(Cell(quantize_rotated(matrix, scheme_of(weights), statistics)))
    if inputs and inputs[0].ndim == 2 and matrix.numel():
        parameters = choose_parameters(matrix, replace(weights, search=False))
        rows = torch.arange(len(matrix), device=matrix.device).chunk(len(inputs))
        values = matrix.to(encoding.precision_of(matrix.dtype), copy=True)
        for band, own, hessian in zip(rows, values.chunk(len(inputs)), inputs, strict=True):
            _round_band(own, band, weights, parameters, Statistics([hessian], drift, outputs))
    else:
        values, parameters = matrix, choose_parameters(matrix, weights, inputs)
    if (qtype := find_qtype(weights.qtype)).k_quant:
        stored = k_quants.encode(values, parameters, scheme_of(weights), qtype)
    else:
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
    unit = moments.max()
    hessian = None if moments.ndim == 1 else damped(moments)
    if hessian is None:
        return moments if moments.ndim == 1 else moments.diagonal()
    return Factorization.of(hessian).column_costs * unit


def _round_band(
    values: Tensor, band: Tensor, weights: Weights, parameters: Parameters, statistics: Statistics
) -> None:
    """Rounds the band's values in place. With a search, it replaces their parameters too."""
    # With offsets, no code stands for zero. Otherwise a pruned layer stays pruned.
    zeros = values == 0 if not weights.offsets and not values.all() else None
    (moments,), drift, outputs = statistics
    if (hessian := damped(moments.to(values), drift)) is None:
        _write_rows(parameters, band, _chosen_like(parameters, values, weights, ()))
        return
    scheme = scheme_of(weights)
    size = scheme.block_size[0] if scheme.block_size else values.shape[1]
    refits = weights.search and size >= _SHORTEST_REFITTED_BLOCK
    by_output = None if drift is None else RightFactor(drift.to(values).T)
    curvature = Curvature(hessian) if refits else None
    if refits:
        # The drift's memory serves again, so that there is no third square.
        hessian = hessian.clone() if drift is None else drift.to(values).copy_(hessian)
    factors = Factorization.of(hessian)
    if by_output:
        undo_drift(values, by_output, factors)

    def round_rows(rows: Tensor, target: Tensor) -> Tensor:
        pruned = None if zeros is None else zeros[rows]
        seen = target if pruned is None else target.masked_fill(pruned, 0)
        if weights.search or drift is not None:
            own = _chosen_like(parameters, seen, weights, [factors.column_costs])
        else:
            own = parameters.map_blocks(itemgetter(band[rows]))
        rounded = compensated(target, own, scheme, factors, pruned)
        if curvature:
            # One-byte scales are too coarse to gain by a fit.
            if not find_qtype(weights.qtype).block:
                own, rounded = refitted(target, rounded, own, scheme, curvature)
            rounded = polished(target, rounded, own, scheme, curvature, pruned)
        values[rows] = rounded
        _write_rows(parameters, band[rows], own)
        return rounded

    round_in_turns(values, outputs, round_rows)


def _chosen_like(
    whole: Parameters, rows: Tensor, weights: Weights, squares: Sequence[Tensor]
) -> Parameters:
    """Chooses the parameters of some rows, in the dtypes that the whole matrix's have."""
    if find_qtype(weights.qtype).has_tensor_scale:
        return choose_block_scales(rows, weights, whole.tensor_scale, squares)
    dtype = weights.scale_dtype if whole.scale.dtype == weights.scale_dtype else None
    return choose_parameters(rows, replace(weights, scale_dtype=dtype), squares, checks_dtype=False)


def _write_rows(whole: Parameters, rows: Tensor, own: Parameters) -> None:
    for target, source in zip(whole, own, strict=True):
        if target is not None and source is not None and target.ndim:
            target[rows] = source

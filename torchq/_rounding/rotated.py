"""Rounds a matrix to a rotated type, which csrc/core/rotated.h defines.

Rotated weights are all but normal, so one scale suits a whole row. Their codes depend on each
other, so a search chooses a stretch of them at a time, and GPTQ works between those stretches.
"""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import QType, find_qtype
from torchq._rounding.corrections import (
    LEAST_PRODUCT,
    Statistics,
    damped,
    round_in_turns,
    undo_drift,
)
from torchq._rounding.gptq import Factorization, Feedback, floor_of
from torchq._rounding.products import RightFactor, in_rows
from torchq._rounding.scale_search import max_magnitude
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme
from torchq._tensor.stored import Stored

# A search settles this many codes, and looks this many further. With no Hessian, it settles more.
_STRETCH, _LOOKAHEAD, _PLAIN_STRETCH = 32, 16, 224
# A column's scale is at most this far from the median, since others share its error.
_MOST_SCALING = 16.0
# In choosing those scales, a row counts as at most this many times the median one.
_LOUDEST_ROW = 4.0
# A rotation works in float32, and sums many weights.
_MOST_MAGNITUDE = 1e30
_SCALE_DTYPE = torch.bfloat16
# A Hessian is rotated in place, in strips of this width.
_STRIP = 256


def quantize_rotated(matrix: Tensor, scheme: Scheme, statistics: Statistics) -> Stored:
    qtype, (rows, columns) = find_qtype(scheme.qtype), matrix.shape
    packed = _packed(matrix.new_empty(columns, 0, dtype=torch.uint8), qtype)
    packed = packed.new_zeros(rows, packed.shape[1])
    scale, by_column = (matrix.new_ones(count, dtype=_SCALE_DTYPE) for count in matrix.shape)
    # Errors may carry a weight well beyond the largest, and it must still be finite.
    if max_magnitude(matrix) > (most := min(_MOST_MAGNITUDE, torch.finfo(matrix.dtype).max / 4)):
        raise ValueError(
            f"torchq: weights beyond {most:.5g} are too large to rotate in {matrix.dtype}"
        )
    if matrix.numel() and not matrix.is_meta:
        by_column = _column_scales(matrix, statistics.inputs)
        parts = (each.chunk(len(statistics.inputs) or 1) for each in (matrix, packed, scale))
        for band, codes, steps, moments in zip_longest(*parts, statistics.inputs):
            has_hessian = moments is not None and moments.ndim == 2
            own = statistics._replace(inputs=[moments]) if has_hessian else Statistics()
            _round_band(band, codes, steps, by_column, qtype, own)
    parameters = Parameters(scale, tensor_scale=by_column)
    return Stored(packed, parameters, scheme, (rows, columns), matrix.dtype, packed_dim=1)


def _column_scales(matrix: Tensor, moments: Sequence[Tensor]) -> Tensor:
    """Gives each column a sign that looks random, and balances its weights against its input.

    Rotating spreads each column's error over all, and this choice makes the sum of that least.
    """
    columns = matrix.shape[1]
    # The rotation flips signs by the same sequence, so these come from further along it.
    signs: Tensor = ops._rotation_signs.default(matrix, 2 * columns)[columns:]
    squares = matrix.new_zeros(columns, dtype=torch.float32)
    for each in moments:
        squares += (each.diagonal() if each.ndim == 2 else each).to(squares)
    unit = max_magnitude(matrix) or 1
    strips = matrix.split(_STRIP)
    norms = torch.cat([torch.linalg.vector_norm((rows / unit).float(), dim=1) for rows in strips])
    shares = (_LOUDEST_ROW * norms.where(norms > 0, torch.nan).nanmedian() / norms).clamp(max=1)
    sizes = torch.zeros_like(squares)
    for rows, share in zip(strips, shares.nan_to_num_(0).split(_STRIP), strict=True):
        sizes += (rows / unit).float().mul_(share[:, None]).square_().sum(0)
    sizes = sizes + floor_of(sizes) if sizes.any() else sizes + 1
    if squares.max() >= LEAST_PRODUCT:
        squares /= squares.max()
        sizes /= squares + floor_of(squares)
    sizes = (sizes / sizes.median()).pow(0.25).clamp(1 / _MOST_SCALING, _MOST_SCALING)
    return (signs * sizes).to(_SCALE_DTYPE)


def _round_band(
    matrix: Tensor,
    packed: Tensor,
    scale: Tensor,
    by_column: Tensor,
    qtype: QType,
    statistics: Statistics,
) -> None:
    """Fills in the codes and the scales of some rows."""
    columns, inverse, shares = matrix.shape[1], by_column.float().reciprocal(), None
    moments, drift, outputs = statistics
    # Only these two need all of the rows at once, and a large table has neither.
    if is_whole := drift is not None or outputs is not None:
        matrix = ops._rotate.default(matrix.float(), inverse)
    if moments and (hessian := damped(moments[0].to(inverse), drift)) is not None:
        factors = Factorization.of(_rotate_both_sides(hessian, by_column), keeps_order=True)
        shares = factors.shares
        if drift is not None:
            turned = _rotate_both_sides(drift.to(inverse), by_column)
            undo_drift(matrix, RightFactor(turned.T), factors)

    def round_rows(rows: Tensor, targets: Tensor) -> Tensor:
        targets = targets if is_whole else ops._rotate.default(targets.float(), inverse)
        reach = targets.abs().amax(1, keepdim=True).clamp(min=1e-30)
        deviation = torch.linalg.vector_norm(targets / reach, dim=1, keepdim=True) / columns**0.5
        step = (deviation * reach / qtype.top).to(_SCALE_DTYPE)
        codes, levels = _searched(in_rows((targets / step).nan_to_num_(0, 0, 0).T), qtype, shares)
        packed[rows], scale[rows] = _packed(codes, qtype), step[:, 0]
        return in_rows(levels.T).mul_(step) if is_whole else targets

    round_in_turns(matrix, outputs, round_rows)


def _rotate_both_sides(products: Tensor, scales: Tensor) -> Tensor:
    """Turns sums of products of inputs into those of the rotated inputs, in place."""
    for strip in products.split(_STRIP):
        strip.copy_(ops._rotate.default(strip, scales))
    for strip in products.split(_STRIP, 1):
        strip.copy_(in_rows(ops._rotate.default(in_rows(strip.T), scales).T))
    return products


def _chain_length(columns: int, qtype: QType) -> int:
    return -(-columns * (qtype.bits & -qtype.bits) // 8)


def _searched(wanted: Tensor, qtype: QType, shares: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the codes and their levels. As in `wanted`, each has a line for each column."""
    codes, levels = torch.empty_like(wanted, dtype=torch.uint8), torch.empty_like(wanted)
    feedback = None if shares is None else Feedback(shares, wanted)
    stretch, length = _STRETCH if feedback else _PLAIN_STRETCH, _chain_length(len(wanted), qtype)
    for start in range(0, len(wanted), length):
        states, end = codes.new_zeros(wanted.shape[1]), min(start + length, len(wanted))
        for first in range(start, end, stretch):
            seen = slice(first, min(first + stretch + _LOOKAHEAD, end))
            kept, targets = slice(first, min(first + stretch, end)), wanted[seen]
            if feedback and shares is not None:
                # The columns of one stretch can't make up for each other.
                own, taken = shares[seen, seen], feedback.taken_by(seen)
                moves = torch.linalg.solve_triangular(own, taken.T, upper=True, left=False)
                targets = targets + moves.T
            codes[kept], levels[kept] = ops._search_trellis.default(
                targets.contiguous(), states, qtype.name, kept.stop - first
            )
            if feedback:
                torch.sub(wanted[kept], levels[kept], out=feedback.changes[kept])
    return codes, levels


def _packed(codes: Tensor, qtype: QType) -> Tensor:
    """Takes a line of codes for each column, and returns the stored rows."""
    low_bits, length = qtype.bits & -qtype.bits, _chain_length(len(codes), qtype)
    chains = codes.new_zeros(8 // low_bits, length, codes.shape[1])
    chains.flatten(0, 1)[: len(codes)] = codes
    parts = (chains & (1 << low_bits) - 1, low_bits), (chains >> low_bits, qtype.bits - low_bits)
    planes = [
        sum(field << index * bits for index, field in enumerate(part.chunk(8 // bits)))
        for part, bits in parts
        if bits
    ]
    return torch.cat(planes).flatten(0, 1).T  # type: ignore[arg-type]

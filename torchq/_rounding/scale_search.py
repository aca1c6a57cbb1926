"""Chooses the scales and offsets of a layer's weights."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._library import ops
from torchq._qtypes import find_qtype
from torchq._recipes import Weights
from torchq._tensor import encoding, k_quants
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme

# An input that calibration never saw move still counts for this share of the median input.
_LEAST_IMPORTANCE = 0.01
# Five steps up, a block's greatest weight meets NVFP4's level of 4, and the wide gap above it goes.
_BYTE_STEPS = 0, -2, -1, 1, 2, 3, 4, 5, 6
_K_QUANT_REACH = 2.0**-16, 2.0**15


def max_magnitude(matrix: Tensor) -> float:
    """Returns the greatest magnitude, and raises an error if it is not finite."""
    if matrix.is_meta or not matrix.numel():
        return 0
    reach = float(torch.stack(matrix.detach().aminmax()).abs().max())
    if not reach <= torch.finfo(matrix.dtype).max:
        raise ValueError("torchq: the weights hold a NaN or an infinity")
    return reach


def scheme_of(weights: Weights) -> Scheme:
    if weights.rotate:
        return Scheme(f"rot{find_qtype(weights.qtype).bits}", 0, None)
    size = find_qtype(weights.qtype).block or weights.block_size
    return Scheme(weights.qtype, *((0, None) if size == -1 else (None, (size,))))


def scale_dtype_for(reach: float, weights: Weights) -> torch.dtype | None:
    """Returns the recipe's scale_dtype, or None if weights of this magnitude don't fit it."""
    dtype = None if weights._has_binary_tensor_scale else weights.scale_dtype
    if dtype and reach and not torch.finfo(dtype).tiny <= reach <= torch.finfo(dtype).max / 2:
        return None
    return dtype


def choose_parameters(
    matrix: Tensor, weights: Weights, squares: Sequence[Tensor] = (), *, checks_dtype: bool = True
) -> Parameters:
    """Chooses each block's parameters, by a search if the recipe asks for one."""
    qtype, scheme, reach = find_qtype(weights.qtype), scheme_of(weights), max_magnitude(matrix)
    if qtype.k_quant:
        if checks_dtype and reach and not _K_QUANT_REACH[0] <= reach <= _K_QUANT_REACH[1]:
            raise ValueError(
                f"torchq: {qtype.name} has float16 factors, which can't serve weights of "
                f"magnitude {reach:.3g}"
            )
        return _choose_k_quant(matrix, weights, squares, searches=weights.search and reach > 0)
    dtype = scale_dtype_for(reach, weights) if checks_dtype else weights.scale_dtype
    if weights._has_binary_tensor_scale and reach > 2.0**-100:
        exponent = math.ceil(math.log2(reach / qtype.top / torch.finfo(qtype.scale_dtype).max))
        tensor_scale = matrix.new_full((), 2.0**exponent, dtype=torch.float32)
        return choose_block_scales(matrix, weights, tensor_scale, squares)
    if qtype.block:
        return choose_block_scales(matrix, weights, None, squares)
    # The search works in float32.
    searches = weights.search and 2.0**-100 < reach < 2.0**100
    if not matrix.numel() or not (weights.offsets or searches):
        return encoding.choose(matrix, scheme, symmetric=True, scale_dtype=dtype)

    size = matrix.shape[1] if scheme.axis == 0 else min(weights.block_size, matrix.shape[1])
    if searches:
        scale, bottom = _searched(matrix, weights, size, squares)
    else:
        scale, bottom = _spanning(matrix, weights, size)
    if scheme.axis == 0:
        scale, bottom = scale[:, 0], bottom[:, 0]
    dtype = dtype or encoding.precision_of(matrix.dtype)
    scale = scale.clamp(min=torch.finfo(dtype).tiny * torch.finfo(dtype).eps).to(dtype)
    if weights.offsets:
        return Parameters(scale, offset=(bottom.double() - qtype.qmin * scale.double()).to(dtype))
    return encoding.choose(matrix[:0], scheme, symmetric=True)._replace(scale=scale)


def choose_block_scales(
    matrix: Tensor, weights: Weights, tensor_scale: Tensor | None, squares: Sequence[Tensor]
) -> Parameters:
    """Chooses a block format's scales. A search tries the bytes around each."""
    scheme = scheme_of(weights)
    found = encoding.choose(matrix, scheme, symmetric=True, tensor_scale=tensor_scale)
    if not weights.search or found.tensor_scale is None or matrix.is_meta or not matrix.numel():
        return found
    count, size = len(squares) or 1, find_qtype(weights.qtype).block or 1
    for band, scale, own in zip_longest(matrix.chunk(count), found.scale.chunk(count), squares):
        importance, errors = _importance(band, own), []
        trials = torch.stack([(scale.int() + step).clamp(1, 126).byte() for step in _BYTE_STEPS])
        for trial in trials:
            stored = encoding.encode(band, found._replace(scale=trial), scheme, check=False)
            missed = (stored.decode().float() - band).div_(found.tensor_scale).square_()
            padded = pad(missed.mul_(importance), (0, -band.shape[1] % size))
            errors.append(padded.unflatten(1, (-1, size)).sum(2))
        scale.copy_(trials.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0])
    return found


def _choose_k_quant(
    matrix: Tensor, weights: Weights, squares: Sequence[Tensor], *, searches: bool
) -> Parameters:
    qtype, size = find_qtype(weights.qtype), weights.block_size
    if searches:
        scale, bottom = _searched(matrix, weights, size, squares)
        top = bottom + qtype.qmax * scale
    else:
        bottom, top = (end.float() for end in matrix.unflatten(1, (-1, size)).aminmax(dim=2))
        assert qtype.k_quant
        scale = top.where(top > -bottom, bottom) / min(qtype.k_quant.levels or [qtype.qmin or 1])
    if not weights.offsets:
        return k_quants.nearest(Parameters(scale), qtype, 0)
    # No offset can be positive.
    offset = bottom.clamp(max=0)
    wanted = Parameters((top - offset) / qtype.qmax, offset=offset)
    return k_quants.nearest(wanted, qtype, qtype.qmax / 2)


def _spanning(matrix: Tensor, weights: Weights, size: int) -> tuple[Tensor, Tensor]:
    """Returns the scales and lowest values that put the end codes on each block's extremes."""
    if matrix.shape[1] % size:
        matrix = pad(matrix, (0, -matrix.shape[1] % size), "replicate")
    low, high = (end.double() for end in matrix.unflatten(1, (-1, size)).aminmax(dim=2))
    # Given a plain number, CUDA would multiply by its reciprocal, and get other bits.
    return (high - low) / low.new_full((), 2 ** find_qtype(weights.qtype).bits - 1), low


def _searched(
    matrix: Tensor, weights: Weights, size: int, squares: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Returns the scales and lowest values that give each block the least weighted error."""
    bands = zip_longest(matrix.chunk(len(squares) or 1), squares)
    found = [_searched_band(band, weights, size, own) for band, own in bands]
    scale, bottom = (torch.cat(each) for each in zip(*found, strict=True))
    return scale, bottom


def _searched_band(
    matrix: Tensor, weights: Weights, size: int, squares: Tensor | None
) -> tuple[Tensor, Tensor]:
    found: tuple[Tensor, Tensor] = ops._search.default(
        matrix.float(), _importance(matrix, squares), weights.qtype, size, weights.offsets
    )
    return found


def _importance(matrix: Tensor, squares: Tensor | None) -> Tensor:
    """Returns how much each column's error counts, which is at most 1."""
    ones = torch.ones(matrix.shape[1], dtype=torch.float32, device=matrix.device)
    if squares is None or not squares.any():
        return ones
    squares = squares / squares.max()
    floor = (_LEAST_IMPORTANCE * squares[squares > 0].median()).clamp(min=1e-12)
    return (squares + floor).to(ones) / 2

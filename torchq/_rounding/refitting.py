"""Fits each block's scale and offset to the codes that rounding chose, by least squares."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._qtypes import find_qtype
from torchq._rounding.gptq import Curvature
from torchq._tensor import k_quants
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme

# Conjugate gradients take this many steps, each of which is one product with the Hessian.
_STEPS = 3


def refitted(
    matrix: Tensor, rounded: Tensor, stored: Parameters, scheme: Scheme, curvature: Curvature
) -> tuple[Parameters, Tensor]:
    """Returns better parameters, and what the same codes decode to.

    All of a row's blocks are fitted together, since one block's error can cancel another's.
    """
    (rows, columns), qtype = matrix.shape, find_qtype(scheme.qtype)
    size = min(scheme.block_size[0], columns) if scheme.block_size else columns
    parameters, spare = k_quants.expanded(stored, qtype), -columns % size

    def in_blocks(values: Tensor) -> Tensor:
        return torch.unflatten(pad(values, (0, spare)) if spare else values, -1, (-1, size))

    scale = parameters.scale.reshape(rows, -1, 1).to(matrix.dtype)
    has_offsets = parameters.offset is not None
    offset = parameters.offset.reshape(rows, -1, 1) if parameters.offset is not None else 0 * scale
    levels = (in_blocks(rounded) - offset).div_(scale.where(scale != 0, 1))
    # About its block's mean, a level says little about the offset.
    centre = levels.mean(2, keepdim=True) * has_offsets
    centred = levels - centre

    def gathered(by_weight: Tensor, factors: Tensor = centred) -> Tensor:
        """Sums what each weight asks of its block's scale, and of its offset."""
        blocks = in_blocks(by_weight).expand_as(factors)
        return torch.stack([torch.linalg.vecdot(blocks, factors), blocks.sum(2) * has_offsets], 2)

    def pulled(moves: Tensor) -> Tensor:
        change = torch.addcmul(moves[..., 1:], moves[..., :1], centred)
        return gathered(curvature.times(change.flatten(1)[:, :columns]))

    diagonal = gathered(curvature.hessian.diagonal(), centred.square())
    moves = _solved(pulled, gathered(curvature.times(matrix - rounded)), diagonal)
    if qtype.k_quant:
        # The factors stay, so that a block that has little to gain keeps its counts.
        moves = moves.where(moves.isfinite().all(1, True), 0)
        lowest = (offset + moves[..., 1:] - moves[..., :1] * centre)[..., 0]
        wanted = Parameters(scale[..., 0] + moves[..., 0], None, lowest if has_offsets else None)
        better = k_quants.nearest(wanted, qtype, centre[..., 0], stored.tensor_scale)
        new = k_quants.expanded(better, qtype)
        levels *= new.scale[..., None]
        return better, (levels if new.offset is None else levels + new.offset[..., None]).flatten(1)
    new_scale = (scale + moves[..., :1]).to(parameters.scale.dtype)
    new_offset = (offset + moves[..., 1:] - (new_scale - scale) * centre).to(new_scale.dtype)

    # A row keeps what it had unless all of its new parameters can be stored.
    is_usable = ((new_scale > 0) & new_scale.isfinite() & new_offset.isfinite()).all(1, True)
    new_scale = new_scale.where(is_usable, scale.to(new_scale.dtype))
    new_offset = new_offset.where(is_usable, offset.to(new_scale.dtype))
    better = parameters._replace(
        scale=new_scale.view_as(parameters.scale),
        offset=new_offset.view_as(parameters.scale) if has_offsets else None,
    )
    return better, levels.mul_(new_scale).add_(new_offset).flatten(1)[:, :columns]


def _solved(times: Callable[[Tensor], Tensor], wanted: Tensor, diagonal: Tensor) -> Tensor:
    """Nears each row's x for which ``times(x)`` is `wanted`. `diagonal` approximates that map."""

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        return (above / below).where(below > 0, 0)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum((1, 2), keepdim=True)

    found, direction = torch.zeros_like(wanted), ratio(wanted, diagonal)
    progress = dot(wanted, direction)
    for _ in range(_STEPS):
        effect = times(direction)
        length = ratio(progress, dot(direction, effect))
        found, wanted = found + length * direction, wanted - length * effect
        guess = ratio(wanted, diagonal)
        progress, earlier = dot(wanted, guess), progress
        direction = guess + ratio(progress, earlier) * direction
    return found

"""Fits each block's scale and offset to the codes that rounding chose, by least squares."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._tensor.grid import Parameters

# The equations of this many bytes are solved at a time.
_MOST_BYTES = 32 << 20
# This share of each equation's diagonal keeps a flat block from making it singular.
_RIDGE = 1e-3


def refitted(
    matrix: Tensor, rounded: Tensor, parameters: Parameters, size: int, hessian: Tensor
) -> tuple[Parameters, Tensor]:
    """Returns better parameters for blocks of this size, and what the same codes decode to.

    All of a row's blocks are fitted together, since one block's error can cancel another's.
    """
    rows, columns = matrix.shape
    spare = -columns % size
    hessian = pad(hessian, (0, spare, 0, spare)) if spare else hessian
    errors, values = (pad(each, (0, spare)) for each in (matrix - rounded, rounded))
    scale = parameters.scale.reshape(rows, -1, 1).to(matrix.dtype)
    has_offsets = parameters.offset is not None
    offset = parameters.offset.reshape(rows, -1, 1) if parameters.offset is not None else 0 * scale
    levels = (values.view(rows, -1, size) - offset) / scale
    # About its block's mean, a level says little about the offset.
    centre = levels.mean(2, keepdim=True) * has_offsets

    blocks = scale.shape[1]
    step = max(_MOST_BYTES // (16 * blocks**2), 1)
    parts = zip((levels - centre).split(step), errors.split(step), strict=True)
    moves = torch.cat([_solve(*part, hessian, has_offsets) for part in parts])
    stretch = moves[:, :blocks]
    new_scale = (scale + stretch).to(parameters.scale.dtype)
    shift = moves[:, blocks:] - (new_scale - scale) * centre if has_offsets else 0
    new_offset = (offset + shift).to(parameters.scale.dtype)

    # A row keeps what it had unless all of its new parameters can be stored.
    is_usable = ((new_scale > 0) & new_scale.isfinite() & new_offset.isfinite()).all(1, True)
    new_scale = new_scale.where(is_usable, scale.to(new_scale.dtype))
    new_offset = new_offset.where(is_usable, offset.to(new_scale.dtype))
    better = parameters._replace(
        scale=new_scale.view_as(parameters.scale),
        offset=new_offset.view_as(parameters.scale) if has_offsets else None,
    )
    return better, (levels * new_scale + new_offset).flatten(1)[:, :columns]


def _solve(levels: Tensor, errors: Tensor, hessian: Tensor, has_offsets: bool) -> Tensor:
    """Returns each row's changes to its scales, followed by any to its offsets."""
    rows, blocks, size = levels.shape
    bands = hessian.view(blocks, size, -1)
    pulls = (errors @ hessian).view_as(levels)
    products = [((levels[:, b] @ bands[b]).view_as(levels) * levels).sum(2) for b in range(blocks)]
    equations, wanted = torch.stack(products, 1), (pulls * levels).sum(2)
    if has_offsets:
        summed = bands.view(blocks, size, blocks, size).sum(3)
        mixed = torch.einsum("rak,akb->rab", levels, summed)
        lower = torch.cat([mixed.mT, summed.sum(1).expand(rows, -1, -1)], 2)
        equations = torch.cat([torch.cat([equations, mixed], 2), lower], 1)
        wanted = torch.cat([wanted, pulls.sum(2)], 1)
    spread = equations.diagonal(dim1=1, dim2=2).sqrt()[..., None]
    spread = spread.where(spread > 0, 1)
    equations = equations / spread / spread.mT
    equations.diagonal(dim1=1, dim2=2).fill_(1 + _RIDGE)
    factor, failures = torch.linalg.cholesky_ex(equations)
    moves = torch.cholesky_solve(wanted[..., None] / spread, factor) / spread
    return moves.where(failures[:, None, None] == 0, 0)

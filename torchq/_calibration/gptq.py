"""GPTQ (Frantar et al., 2022): rounds a column at a time, and moves the rest to make up for it."""

import torch
from torch import Tensor

from torchq._library import ops
from torchq._tensor.encoding import precision_of
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme

# Columns beyond a batch are updated once for all of it, by a matrix product.
_BATCH = 64
# Shares of each input's mean square, and of the median input's, that are added to the diagonal.
_DAMPING, _FLOOR = 0.05, 0.01
# Below this, the products of the weaker inputs have underflowed.
_FAINTEST = 1e-20


def compensated(matrix: Tensor, parameters: Parameters, scheme: Scheme, products: Tensor) -> Tensor:
    """Returns adjusted weights, which change the layer's output least when they are rounded.

    `products` is the sum of the products of each pair of inputs. The strongest inputs go first,
    while there are most weights left to take their error. The parameters are fixed beforehand, so
    the stored layout needs no permutation.

    Weights that are exactly zero stay zero, so that a pruned layer stays pruned. Whatever error
    was moved onto one is passed on to the later columns. With offsets, no code stands for zero.
    """
    dtype = precision_of(matrix.dtype)
    if products.max() < _FAINTEST:
        return matrix
    order = products.diagonal().argsort(descending=True, stable=True)
    shares = _shares(products[order][:, order]).to(dtype)
    columns = matrix.T[order].to(dtype).contiguous()
    pruned = columns == 0 if parameters.offset is None and not columns.all() else None

    by_group = parameters.map_blocks(lambda p: p.reshape(len(matrix), -1).T.contiguous())
    size = scheme.block_size[0] if scheme.block_size else len(columns)
    each_weight = Scheme(scheme.qtype, axis=0, block_size=None)
    operands = [
        by_group.map_blocks(lambda p, g=g: p[g]).operands(each_weight)  # type: ignore[misc]
        for g in range(len(by_group.scale))
    ]
    groups = (order // size).tolist()

    for first in range(0, len(columns), _BATCH):
        batch = columns[first : first + _BATCH]
        errors, end = torch.zeros_like(batch), first + len(batch)
        within = shares[first:end, first:end].T.contiguous()
        for index, column, error, share in zip(
            range(first, end), batch, errors, within, strict=True
        ):
            column.addmv_(errors.T, share, alpha=-1)
            rounded = ops._fake_quantize.default(
                column, *operands[groups[index]], dtype, check=False
            )
            if pruned is not None:
                rounded.masked_fill_(pruned[index], 0)
            torch.sub(column, rounded, out=error)
        columns[end:].addmm_(shares[first:end, end:].T, errors, alpha=-1)
    if pruned is not None:
        columns.masked_fill_(pruned, 0)
    return columns[order.argsort()].T.contiguous()


def _shares(products: Tensor) -> Tensor:
    """Returns a matrix whose row i says how much of column i's error each later column takes.

    That is the upper Cholesky factor of the products' inverse, with each row over its diagonal.
    """
    squares = products.diagonal()
    floor = (_FLOOR * squares[squares > 0].median()).clamp(min=1e-12 * squares.max())
    spread = (squares + floor).sqrt()
    # With a unit diagonal, damping keeps the factoring stable however strong one input is.
    correlations = products / spread / spread[:, None]
    correlations.diagonal().fill_(1 + _DAMPING)
    upper = torch.linalg.cholesky(correlations.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    factor: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True).div_(spread)
    return factor / factor.diagonal()[:, None]

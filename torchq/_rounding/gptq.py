"""GPTQ (Frantar et al., 2022): rounds a column at a time, and moves the rest to make up for it.

For a row of errors e and the Hessian H, which sums the products of each pair of inputs, the
squared error of the row's output is e H e'. Every function here lowers that.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchq._library import ops
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme

# Columns beyond a batch are updated once for all of it, by a matrix product.
_BATCH = 64
# Square matrices are changed in place, in strips of this width, since a copy may not fit in memory.
_STRIP = 256
# This share of the median input's mean square is added to each input's.
_FLOOR = 0.01


def damp(products: Tensor, share: float) -> Tensor:
    """Enlarges the diagonal by this share of itself, in place, so that the rest counts for less."""
    squares = products.diagonal()
    floor = (_FLOOR * squares[squares > 0].median()).clamp(min=1e-12 * squares.max())
    squares.add_(floor).mul_(1 + share)
    return products


def factored(square: Tensor) -> Tensor:
    """Overwrites a positive definite matrix with the upper triangle U for which it is U @ U.T."""
    # With a unit diagonal, the factoring is stable however strong one input is.
    spread = square.diagonal().sqrt()[:, None]
    square.div_(spread).div_(spread.T)
    for end in range(len(square), 0, -_STRIP):
        part = slice(max(end - _STRIP, 0), end)
        strip = torch.addmm(square[:end, part], square[:end, end:], square[part, end:].T, alpha=-1)
        corner = torch.linalg.cholesky(strip[part].flip(0, 1)).flip(0, 1)
        square[:end, part] = torch.linalg.solve_triangular(corner.T, strip, upper=False, left=False)
        square[part, part], square[end:, part] = corner, 0
    return square.mul_(spread)


class Factorization(NamedTuple):
    """A damped Hessian, taken in some order, as shares @ diag(costs) @ shares.T.

    Attributes:
        order: The strongest inputs go first, while there are most weights left to take their error.
        shares: How much of each earlier column's error each later one takes. The diagonal is 1.
        costs: What each column's squared error costs once the later ones have made up for it.
    """

    order: Tensor
    shares: Tensor
    costs: Tensor

    @staticmethod
    def of(hessian: Tensor) -> "Factorization":
        """The Hessian's own memory becomes the shares."""
        order = hessian.diagonal().argsort(descending=True, stable=True)
        for dim in (0, 1):
            for strip in hessian.split(_STRIP, 1 - dim):
                strip.copy_(strip.index_select(dim, order))
        pivots = factored(hessian).diagonal().clone()
        return Factorization(order, hessian.div_(pivots), pivots.square())

    @property
    def column_costs(self) -> Tensor:
        """The costs in the matrix's own order."""
        return self.costs[self.order.argsort()]


def compensated(
    matrix: Tensor,
    parameters: Parameters,
    scheme: Scheme,
    factors: Factorization,
    pruned: Tensor | None,
) -> Tensor:
    """Returns the rounded weights. The parameters are fixed, so the layout needs no permutation.

    Args:
        pruned: Marks weights that must be zero. Whatever error was moved onto one is passed on.
    """
    order, rounder = factors.order.tolist(), _rounder(matrix, parameters, scheme, pruned)
    columns = matrix.T[factors.order].contiguous()
    errors = torch.zeros_like(columns)
    for first in range(0, len(columns), _BATCH):
        part = slice(first, first + _BATCH)
        targets = torch.addmm(columns[part], factors.shares[:first, part].T, errors[:first])
        within, so_far = factors.shares[part, part].T.contiguous(), errors[part].T
        for index, column, target, error, share in zip(
            order[part], columns[part], targets, errors[part], within, strict=True
        ):
            rounded = rounder(target.addmv_(so_far, share), index)
            torch.sub(column, rounded, out=error)
            column.copy_(rounded)
    return columns[factors.order.argsort()].T.contiguous()


def polished(
    matrix: Tensor,
    rounded: Tensor,
    parameters: Parameters,
    scheme: Scheme,
    hessian: Tensor,
    pruned: Tensor | None,
) -> Tensor:
    """Gives each rounded column in turn the codes that are best beside all the others."""
    rounder, columns = _rounder(matrix, parameters, scheme, pruned), rounded.T.contiguous()
    errors = (matrix - rounded).T.contiguous()
    for first in range(0, len(columns), _BATCH):
        part = slice(first, first + _BATCH)
        shares = hessian[part] / hessian.diagonal()[part, None]
        targets = torch.addmm(columns[part], shares, errors)
        moves = torch.zeros_like(targets)
        so_far = moves.T
        for index, (column, target, move, share) in enumerate(
            zip(columns[part], targets, moves, shares[:, part].contiguous(), strict=True), first
        ):
            better = rounder(target.addmv_(so_far, share), index)
            torch.sub(column, better, out=move)
            column.copy_(better)
        errors[part] += moves
    return columns.T.contiguous()


def _rounder(
    matrix: Tensor, parameters: Parameters, scheme: Scheme, pruned: Tensor | None
) -> Callable[[Tensor, int], Tensor]:
    """Returns a function that rounds values as the column with a given index would be."""
    by_block = parameters.map_blocks(lambda p: p.reshape(len(matrix), -1).T.contiguous())
    size = scheme.block_size[0] if scheme.block_size else matrix.shape[1]
    each_weight = Scheme(scheme.qtype, axis=0, block_size=None)
    operands = [
        by_block.map_blocks(lambda p, b=b: p[b]).operands(each_weight)  # type: ignore[misc]
        for b in range(len(by_block.scale))
    ]

    def round_column(values: Tensor, index: int) -> Tensor:
        rounded: Tensor = ops._fake_quantize.default(
            values, *operands[index // size], values.dtype, check=False
        )
        return rounded if pruned is None else rounded.masked_fill_(pruned[:, index], 0)

    return round_column

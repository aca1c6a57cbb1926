"""GPTQ (Frantar et al., 2022): rounds a column at a time, and moves the rest to make up for it.

For a row of errors e and the Hessian H, which sums the products of each pair of inputs, the
squared error of the row's output is e H e'. Every function here lowers that.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from torchq._library import ops
from torchq._qtypes import find_qtype
from torchq._rounding.products import RightFactor, in_rows, product
from torchq._tensor import k_quants
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme

# The kernel rounds this many columns at a time.
_BATCH = 64
# Square matrices are changed in place, in strips of this width, since a copy may not fit in memory.
_STRIP = 256
# This share of the median input's mean square is added to each input's.
_FLOOR = 0.01


def damp(products: Tensor, share: float) -> Tensor:
    """Enlarges the diagonal by this share of itself, in place, so that the rest counts for less."""
    squares = products.diagonal()
    squares.add_(floor_of(squares)).mul_(1 + share)
    return products


def floor_of(squares: Tensor) -> Tensor:
    return (_FLOOR * squares[squares > 0].median()).clamp(min=1e-12 * squares.max())


def _factored(square: Tensor) -> Tensor:
    """Overwrites a positive definite matrix with the upper triangle U for which it is U @ U.T."""
    # With a unit diagonal, the factoring is stable however strong one input is.
    spread = square.diagonal().sqrt()[:, None]
    square.div_(spread).div_(spread.T)
    for end in range(len(square), 0, -_STRIP):
        part = slice(max(end - _STRIP, 0), end)
        strip = square[:end, part] - product(square[:end, end:], square[part, end:].T)
        corner = torch.linalg.cholesky(strip[part].flip(0, 1)).flip(0, 1)
        square[:end, part] = solve_triangular(corner.T, strip, upper=False, left=False)
        square[part, part], square[end:, part] = corner, 0
    return square.mul_(spread)


class Feedback:
    """Passes the changes that rounding makes to some columns on to the later ones.

    Attributes:
        changes: A line for each column, which the caller fills in order.
    """

    def __init__(self, shares: Tensor, columns: Tensor) -> None:
        self.changes, self._sums = torch.empty_like(columns), torch.zeros_like(columns)
        self._shares, self._passed = shares, 0

    def taken_by(self, part: slice) -> Tensor:
        """Returns the sum of these columns' shares of the changes to all those before them."""
        recent = slice(self._passed, part.start)
        if part.start - self._passed >= _STRIP:
            later, self._passed = slice(part.start, None), part.start
            self._sums[later].add_(product(self._shares[recent, later].T, self.changes[recent]))
            return self._sums[part]
        return torch.addmm(self._sums[part], self._shares[recent, part].T, self.changes[recent])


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
    def of(hessian: Tensor, *, keeps_order: bool = False) -> "Factorization":
        """The Hessian's own memory becomes the shares."""
        order = torch.arange(len(hessian), device=hessian.device)
        if not keeps_order:
            order = hessian.diagonal().argsort(descending=True, stable=True)
            for dim in (0, 1):
                for strip in hessian.split(_STRIP, 1 - dim):
                    strip.copy_(strip.index_select(dim, order))
        pivots = _factored(hessian).diagonal().clone()
        return Factorization(order, hessian.div_(pivots), pivots.square())

    @property
    def column_costs(self) -> Tensor:
        """The costs in the matrix's own order."""
        return self.costs[self.order.argsort()]

    def solved(self, rows: Tensor) -> Tensor:
        """Returns the rows times the Hessian's inverse."""
        rows, shares = rows.index_select(1, self.order), self.shares
        parts = [slice(first, first + _STRIP) for first in range(0, len(shares), _STRIP)]
        for part in reversed(parts):
            rest = rows[:, part] - product(rows[:, part.stop :], shares[part, part.stop :].T)
            rows[:, part] = solve_triangular(shares[part, part].T, rest, upper=False, left=False)
        rows /= self.costs
        for part in parts:
            rest = rows[:, part] - product(rows[:, : part.start], shares[: part.start, part])
            rows[:, part] = solve_triangular(shares[part, part], rest, upper=True, left=False)
        return rows.index_select(1, self.order.argsort())


class Curvature:
    """A damped Hessian, which tells each weight of some rows which way lowers their error."""

    def __init__(self, hessian: Tensor) -> None:
        # Only the correlations are rounded, since they all have much the same size.
        self.hessian, squares = hessian, hessian.diagonal().clone()
        self._spread = squares.sqrt()
        hessian.div_(self._spread[:, None]).diagonal().zero_()
        self._others = RightFactor(hessian)
        hessian.mul_(self._spread[:, None]).diagonal().copy_(squares)

    def times(self, rows: Tensor) -> Tensor:
        """Returns ``rows @ hessian``."""
        return self._others.after(rows * self._spread).addcmul_(rows, self.hessian.diagonal())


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
    columns = in_rows(matrix.T)[factors.order]
    _sweep(columns, columns, factors.shares, factors.order, parameters, scheme, pruned)
    return in_rows(columns[factors.order.argsort()].T)


def polished(
    matrix: Tensor,
    rounded: Tensor,
    parameters: Parameters,
    scheme: Scheme,
    curvature: Curvature,
    pruned: Tensor | None,
) -> Tensor:
    """Gives each rounded column in turn the codes that are best beside all the others."""
    hessian, columns = curvature.hessian, in_rows(rounded.T).clone()
    targets = in_rows(rounded.addcdiv(curvature.times(matrix - rounded), hessian.diagonal()).T)
    order = torch.arange(len(columns), device=columns.device)
    _sweep(columns, targets, hessian, order, parameters, scheme, pruned)
    return in_rows(columns.T)


def _sweep(
    columns: Tensor,
    targets: Tensor,
    shares: Tensor,
    order: Tensor,
    parameters: Parameters,
    scheme: Scheme,
    pruned: Tensor | None,
) -> None:
    """Replaces each column with its rounded target, and passes the change on to later targets.

    Args:
        shares: How much each later target takes, once a column of this is divided by its diagonal.
        order: Where each of the columns lies in the matrix.
    """
    qtype = find_qtype(scheme.qtype)
    scale, _, offset, tensor_scale = k_quants.expanded(parameters, qtype)
    scale = (scale.view(qtype.scale_dtype) if qtype.block else scale).to(columns.dtype)
    scale = scale if tensor_scale is None else scale * tensor_scale
    scale = in_rows(scale.reshape(columns.shape[1], -1).T)
    offset = None if offset is None else in_rows(offset.to(scale).reshape(columns.shape[1], -1).T)
    blocks = order // (scheme.block_size[0] if scheme.block_size else len(columns))
    feedback = Feedback(shares, columns)
    for first in range(0, len(columns), _BATCH):
        part = slice(first, first + _BATCH)
        pivots, scales = shares.diagonal()[part], scale.index_select(0, blocks[part])
        rounded = ops._round_columns.default(
            columns[part],
            targets[part].addcdiv(feedback.taken_by(part), pivots[:, None]),
            (shares[part, part] / pivots).contiguous(),
            scales if pruned is None else scales.masked_fill_(pruned.T[order[part]], 0),
            None if offset is None else offset.index_select(0, blocks[part]),
            qtype.name,
        )
        torch.sub(columns[part], rounded, out=feedback.changes[part])
        columns[part] = rounded

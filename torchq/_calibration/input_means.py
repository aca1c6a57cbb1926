"""Estimates the mean of a layer's input rows, as far as the sample supports it."""

import torch
from torch import Tensor

# A mean counts if it is this many standard errors from zero, or more if there are few rows.
_STANDARD_ERRORS, _FEW_ROWS = 3, 8
# It may be at most this many times as long as the rows in the quietest tenth of the sample.
_MOST_LOUDNESS, _QUIET_SHARE = 3, 0.1


class InputMeans:
    """Sums up rows, and their gaps from the float model's rows.

    A correction for the mean is added to every later output, however small its input. So one that
    comes from chance, or from a few loud rows, can do far more harm than rounding does.
    """

    def __init__(self) -> None:
        # These have one entry for the rows and one for the gaps.
        self._sums: Tensor | None = None
        self._squares = torch.zeros(2, dtype=torch.float64, device="cpu")
        # These have one for each row. Equal rows have equal hashes.
        self._norms: list[Tensor] = []
        self._hashes: list[Tensor] = []

    def add(self, rows: Tensor, norms: Tensor, gaps: Tensor | None) -> None:
        gaps = 0 * rows[:1] if gaps is None else gaps
        sums = torch.stack([rows.sum(0), gaps.sum(0)])
        self._sums = sums if self._sums is None else self._sums + sums
        both = norms, torch.linalg.vector_norm(gaps, dim=1)
        self._squares = self._squares + torch.stack([x.cpu().double().square().sum() for x in both])
        self._norms.append(norms.cpu())
        factors = torch.linspace(1, 2, rows.shape[1], device=rows.device)
        self._hashes.append((rows * factors).sum(1).cpu())

    def estimate(self) -> Tensor | None:
        """Returns the mean input and the float model's as two rows, or None if neither counts."""
        # A row that comes again tells nothing new.
        if self._sums is None or not (freedom := len(torch.cat(self._hashes).unique()) - 1):
            return None
        norms = torch.cat(self._norms)
        means = self._sums / len(norms)
        lengths = torch.linalg.vector_norm(means.cpu().double(), dim=1)
        variances = (self._squares / len(norms) - lengths.square()).clamp(min=0) / freedom
        least = _STANDARD_ERRORS**2 * (1 + _FEW_ROWS / freedom)
        if not (is_significant := lengths.square() > least * variances).any():
            return None
        quiet = norms.kthvalue(len(norms) - int((1 - _QUIET_SHARE) * norms.count_nonzero()))
        share: Tensor = (_MOST_LOUDNESS * quiet.values / lengths.max()).clamp(max=1)
        return torch.cumsum(means * (share * is_significant).to(means)[:, None], 0)

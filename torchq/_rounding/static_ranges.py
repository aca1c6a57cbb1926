"""Chooses one scale for all of a layer's inputs, from a histogram of their magnitudes."""

import math

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import find_qtype
from torchq._recipes import Activations

_BINS = 4096


class Histogram:
    """Its bins span a power of two, so that they merge exactly when a wider batch comes."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_BINS, dtype=torch.float64, device="cpu")
        self.greatest = self.span = 0.0
        # The values' own extremes, widened to include zero.
        self.low = self.high = 0.0

    def add(self, x: Tensor) -> None:
        # Zero is exact at any scale, and after a ReLU would outweigh everything else.
        magnitudes = x[x != 0].abs().float()
        if not magnitudes.numel():
            return
        low, high = x.aminmax()
        self.low, self.high = min(self.low, float(low)), max(self.high, float(high))
        self.greatest = max(-self.low, self.high)
        span = 2.0 ** math.frexp(self.greatest)[1]
        if span > self.span > 0:
            merged = self.counts.view(-1, int(min(span / self.span, _BINS))).sum(1)
            self.counts = torch.cat([merged, merged.new_zeros(_BINS - len(merged))])
        self.span = span
        bins = (magnitudes.double() * (_BINS / span)).int()
        self.counts += bins.bincount(minlength=_BINS).cpu()

    def scale(self, activations: Activations) -> float:
        """Returns the scale for symmetric codes."""
        if not self.greatest:
            return 1.0
        threshold = self._clipping_threshold(activations)
        return max(threshold / find_qtype(activations.qtype).top, torch.finfo(torch.float32).tiny)

    def scale_and_zero_point(self, activations: Activations) -> tuple[float, int]:
        """Returns the parameters for uint8 codes. The same magnitude clips both ends."""
        if not self.greatest:
            return 1.0, 0
        threshold = self._clipping_threshold(activations)
        low, high = max(self.low, -threshold), min(self.high, threshold)
        scale = max((high - low) / 255, torch.finfo(torch.float32).tiny)
        return scale, round(-low / scale)

    def _clipping_threshold(self, activations: Activations) -> float:
        """Returns the greatest magnitude that is not to be clipped."""
        qtype, width = find_qtype(activations.qtype), self.span / _BINS
        counts = self.counts[: int(self.greatest / width) + 1]
        kept = len(counts)
        if activations.static == "percentile":
            wanted = counts.sum() * (activations.percentile / 100)
            kept = int(torch.searchsorted(counts.cumsum(0), wanted)) + 1
        elif activations.static == "mse":
            kept = min(_candidates(counts, 32), key=lambda n: _squared_error(counts, n, qtype.name))
        elif activations.static == "entropy":
            kept = min(_candidates(counts, 128), key=lambda n: _divergence(counts, n, 128))
        return min(kept * width, self.greatest)


def _candidates(counts: Tensor, fewest: int) -> range:
    """Numbers of bins to keep. Ties go to the widest."""
    return range(len(counts), fewest, -8)


def _squared_error(counts: Tensor, kept: int, qtype: str) -> float:
    centres = torch.arange(len(counts), dtype=counts.dtype, device="cpu") + 0.5
    rounded = ops.fake_quantize.scalar(centres, kept / find_qtype(qtype).top, 0, qtype)
    return float(counts @ (rounded - centres).square())


def _divergence(counts: Tensor, kept: int, levels: int) -> float:
    """From the clipped distribution, of the kept bins spread evenly within each level."""
    clipped = counts[:kept].clone()
    clipped[-1] += counts[kept:].sum()
    used = clipped.sign()
    level = torch.arange(kept, device="cpu") * levels // kept
    # A level that holds nothing but the clipped values counts as half a sample, not as none.
    totals = level.bincount(counts[:kept]).clamp(min=0.5)
    merged = (totals / level.bincount(used).clamp(min=1))[level]
    # Both are shares of all the samples, or keeping one bin alone would seem to lose nothing.
    return float(clipped.xlogy(clipped / merged).sum())

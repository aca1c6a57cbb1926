"""Keeps integer kernels from saturating on x86 CPUs without VNNI.

There, a product of uint8 inputs and int8 weights adds neighbouring channels in 16 bits:

    x[2k] * w[2k] + x[2k + 1] * w[2k + 1]

That fits for every input if `|w[2k] + w[2k + 1]| <= 128`. Few pairs of trained weights are far
beyond that, so a slightly coarser scale is enough, and it costs no time. uint8 weights are always
exact, but ONNX Runtime takes twice as long over them on a CPU with VNNI.
"""

import torch
from torch import Tensor

from torchq.onnx._records import Int8Rows

_GREATEST_PAIR = 128
# A second rounding adds the square of its step to the first one's variance of 1. Seven bits have 4,
# and normally distributed weights need less than this.
_MOST_ADDED_VARIANCE = 2.0


def without_saturation(rows: Int8Rows) -> Int8Rows:
    """Returns int8 codes whose pairs fit, or else the same codes plus 128, as uint8.

    Those are for an odd number of channels, such as an image's, and for weights so evenly spread
    that they would lose more than half a bit.
    """
    outputs, channels = rows.codes.shape[:2]
    if channels % 2 == 0:
        codes = rows.codes.view(outputs, channels, -1).float()
        pairs = (codes[:, ::2] + codes[:, 1::2]).abs()
        step = (pairs.amax((1, 2)) / _GREATEST_PAIR).clamp(min=1)
        if (step.square() * (step > 1)).mean() <= _MOST_ADDED_VARIANCE:
            exact = codes / step[:, None, None]
            codes = _round_keeping_sums(exact if exact.shape[2] > 1 else exact[..., 0]).view_as(
                exact
            )
            pairs = codes[:, ::2] + codes[:, 1::2]
            codes[:, ::2] -= pairs - pairs.clamp(-_GREATEST_PAIR, _GREATEST_PAIR)
            return Int8Rows(codes.to(torch.int8).view_as(rows.codes), rows.scale * step, rows.bias)
    return rows._replace(codes=rows.codes.view(torch.uint8) ^ 128)


def _round_keeping_sums(exact: Tensor) -> Tensor:
    """Rounds the values nearest to a tie the other way, until the last dimension's errors cancel.

    Neighbouring pixels are alike, and channels share a mean, so that sum causes most of the error.
    """
    rounded = exact.round()
    excess = (rounded - exact).sum(-1, keepdim=True).round()
    most = int(excess.abs().max())
    nearest = ((rounded - exact) * excess.sign()).topk(most).indices
    changes = excess.sign() * (torch.arange(most, device="cpu") < excess.abs())
    return rounded.scatter_add(-1, nearest, -changes)


def zero_point_of(codes: Tensor) -> int:
    """Returns that of the codes that `without_saturation` gives."""
    return 128 if codes.dtype == torch.uint8 else 0

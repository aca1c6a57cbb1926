"""A k-quant's two levels of scale, to and from a plain scale and offset for each block."""

import torch
from torch import Tensor

from torchq._qtypes import SUPER_BLOCK, KQuant, QType
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import Scheme
from torchq._tensor.stored import Stored

_LEAST_FACTOR = 2.0**-24
_WEIGHTS_AT_ONCE = 1 << 22


def split_counts(counts: Tensor, kind: KQuant) -> tuple[Tensor, Tensor]:
    """Returns the steps and the drops."""
    return counts & (1 << kind.drop_shift) - 1, counts >> kind.drop_shift


def joined_counts(steps: Tensor, drops: Tensor, kind: KQuant) -> Tensor:
    dtype = torch.uint8 if kind.block == 16 else torch.int16
    return steps.to(dtype) | drops.to(dtype) << kind.drop_shift


def _by_block(factors: Tensor, kind: KQuant) -> list[Tensor]:
    """Returns each block's factor for steps, and any for drops."""
    each = (factors[:, which :: kind.factors].float() for which in range(kind.factors))
    return [own.repeat_interleave(SUPER_BLOCK // kind.block, 1) for own in each]


def expanded(parameters: Parameters, qtype: QType) -> Parameters:
    """Gives each block of a k-quant its exact scale and offset. Other types' are unchanged."""
    counts, *_, factors = parameters
    if (kind := qtype.k_quant) is None or factors is None:
        return parameters
    step, *drop = _by_block(factors, kind)
    if not drop:
        return Parameters(step * counts)
    steps, drops = split_counts(counts, kind)
    return Parameters(step * steps, offset=-drop[0] * drops)


def nearest(
    wanted: Parameters, qtype: QType, centre: Tensor | float, factors: Tensor | None = None
) -> Parameters:
    """Returns what the type can store in place of a real scale and offset for each block.

    Args:
        centre: The level whose value should move least.
        factors: Those to keep. By default, each suits the greatest block of its super-block.
    """
    kind, (scale, _, offset, _) = qtype.k_quant, wanted
    assert kind is not None
    if not kind.factors:
        return Parameters(scale.half())
    least, most = kind.steps[0], kind.steps[-1]
    if offset is None:
        factors = _factor(scale, least, kind) if factors is None else factors
        steps = (scale / _by_block(factors, kind)[0]).round().clamp(least, most)
        return Parameters(steps.to(torch.int8), tensor_scale=factors)
    if factors is None:
        both = _factor(scale, most, kind), _factor(-offset.clamp(max=0), most, kind)
        factors = torch.stack(both, 2).flatten(1)
    step, drop = _by_block(factors, kind)
    # The scale makes up for an offset that is out of reach.
    reachable = offset.clamp(max=0).maximum(-most * drop)
    scale, offset = scale + (offset - reachable) / torch.as_tensor(centre).clamp(min=1), reachable
    # Rounding takes a scale of zero to mean a weight of zero, whatever its offset.
    steps = (scale / step).round().clamp(1, most)
    drops = (((steps * step - scale) * centre - offset) / drop).round().clamp(0, most)
    return Parameters(joined_counts(steps, drops, kind), tensor_scale=factors)


def _factor(values: Tensor, count: int, kind: KQuant) -> Tensor:
    """Returns the factor by which each super-block's greatest value is this count. It is not 0."""
    values = values.unflatten(1, (-1, SUPER_BLOCK // kind.block))
    factor = values.gather(2, values.abs().argmax(2, keepdim=True))[..., 0] / count
    # Few subnormals are left near zero, and the nearest may be far too small.
    size = factor.abs().add(_LEAST_FACTOR / 2).clamp(min=_LEAST_FACTOR)
    return size.copysign(factor if count < 0 else 1).half()


def encode(matrix: Tensor, parameters: Parameters, scheme: Scheme, qtype: QType) -> Stored:
    """Gives each weight its nearest code."""
    kind, (scale, _, offset, _) = qtype.k_quant, expanded(parameters, qtype)
    assert kind is not None
    codes = torch.empty_like(matrix, dtype=qtype.storage)
    levels = scale.new_tensor(kind.levels, dtype=torch.float32)
    count = max(_WEIGHTS_AT_ONCE // max(matrix.shape[1], 1), 1)
    for first in range(0, 0 if matrix.is_meta else len(matrix), count):
        rows = slice(first, first + count)
        blocks = matrix[rows].float().unflatten(1, (-1, kind.block))
        blocks = blocks if offset is None else blocks - offset[rows, :, None]
        ratios = (blocks / scale[rows, :, None]).flatten(1).nan_to_num_()
        if kind.levels:
            codes[rows] = torch.bucketize(ratios, (levels[1:] + levels[:-1]) / 2, out_int32=True)
        else:
            codes[rows] = ratios.round_().clamp_(qtype.qmin, qtype.qmax)
    size = tuple(matrix.shape)
    return Stored(codes, parameters, scheme, size, matrix.dtype, None).with_codes(codes)

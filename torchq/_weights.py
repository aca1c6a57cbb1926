"""Chooses the parameters of a layer's weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._functional import quantize
from torchq._qtypes import find_qtype
from torchq._recipes import Weights
from torchq._tensor.qtensor import QTensor


def quantize_weights(matrix: Tensor, weights: Weights) -> QTensor:
    """On the meta device, this gives only the shapes."""
    matrix = matrix.detach()
    matrix = (matrix.dequantize() if isinstance(matrix, QTensor) else matrix).contiguous()
    scale_dtype = _scale_dtype(matrix, weights.scale_dtype)
    if find_qtype(weights.qtype).block:
        return quantize(matrix, qtype=weights.qtype)
    axis, block_size = (0, None) if weights.block_size == -1 else (None, weights.block_size)
    scale = offset = None
    if weights.offsets and matrix.numel():
        scale, offset = _spanning(matrix, weights, scale_dtype)
    return quantize(
        matrix,
        scale,
        qtype=weights.qtype,
        axis=axis,
        block_size=block_size,
        offset=offset,
        scale_dtype=scale_dtype,
    )


def _scale_dtype(matrix: Tensor, wanted: torch.dtype | None) -> torch.dtype | None:
    if matrix.is_meta or not matrix.numel():
        return wanted
    reach = float(torch.stack(matrix.aminmax()).abs().max())
    if not reach <= torch.finfo(matrix.dtype).max:
        raise ValueError("torchq: the weights hold a NaN or an infinity")
    if wanted is None or reach == 0:
        return wanted
    limits = torch.finfo(wanted)
    return wanted if limits.tiny <= reach <= limits.max / 2 else None


def _spanning(matrix: Tensor, weights: Weights, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """The scales and offsets that put the end codes on each block's least and greatest weight."""
    qtype, columns = find_qtype(weights.qtype), matrix.shape[1]
    size = columns if weights.block_size == -1 else min(weights.block_size, columns)
    if columns % size:
        matrix = pad(matrix, (0, -columns % size), "replicate")
    dtype = dtype or torch.promote_types(matrix.dtype, torch.float32)
    low, high = (end.double() for end in matrix.unflatten(1, (-1, size)).aminmax(dim=2))
    limits = torch.finfo(dtype)
    scale = ((high - low) / (qtype.qmax - qtype.qmin)).clamp(min=limits.tiny * limits.eps).to(dtype)
    offset = (low - qtype.qmin * scale.double()).to(dtype)
    return (scale[:, 0], offset[:, 0]) if weights.block_size == -1 else (scale, offset)

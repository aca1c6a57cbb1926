"""Checks a caller's arguments, and turns them into a scheme and parameters."""

from typing import Any

import torch
from torch import Tensor

from torchq._qtypes import QType, QTypeLike, find_qtype
from torchq._tensor.grid import Parameters
from torchq._tensor.scheme import BlockSize, Scheme


def scheme_for(
    name: str,
    tensor: Tensor,
    scale: Tensor | float | None,
    qtype: QTypeLike | None,
    axis: int | None,
    block_size: BlockSize,
) -> Scheme:
    """Returns the scheme that the arguments describe. `name` is the tensor's name in errors."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"torchq: {name} must be a tensor, but got {type(tensor).__name__}")
    scheme = Scheme.of(tensor.dtype if qtype is None else qtype, axis, block_size)
    block = find_qtype(scheme.qtype).block
    if block is None:
        return scheme
    own = Scheme(scheme.qtype, None, (block,) if tensor.ndim else None)
    # Given scales may come from a transposed or sliced QTensor, whose blocks have followed it.
    if scheme.per_tensor:
        return scheme if isinstance(scale, Tensor) and not scale.ndim else own
    if scale is None and scheme != own:
        raise ValueError(
            f"torchq: {scheme.qtype} has blocks of {block} along the last dimension, so it takes "
            f"no axis or other block_size, but got {scheme}"
        )
    return scheme


def parameters_for(
    scheme: Scheme,
    scale: Tensor | float | None,
    zero_point: Tensor | int | None,
    offset: Tensor | float | None,
    tensor_scale: Tensor | float | None,
    scale_dtype: torch.dtype | None = None,
    symmetric: bool = True,
) -> Parameters:
    """Checks the given parameters and turns them into tensors.

    If no scale is given, the result's is None, and the caller has to choose the parameters.
    """
    qtype = find_qtype(scheme.qtype)
    if scale is None and (zero_point is not None or offset is not None):
        raise ValueError("torchq: a zero_point or offset needs a scale; give both or neither")
    if zero_point is not None and offset is not None:
        raise ValueError("torchq: give a zero_point or an offset, but not both")
    if scale_dtype not in (None, torch.float16, torch.bfloat16):
        raise ValueError(f"torchq: scale_dtype must be float16 or bfloat16, but got {scale_dtype}")
    if tensor_scale is not None and not qtype.has_tensor_scale:
        raise ValueError(f"torchq: {qtype.name} takes no tensor_scale")
    if qtype.has_tensor_scale and scale is not None and tensor_scale is None:
        raise ValueError(f"torchq: {qtype.name} needs the tensor_scale that came with its scales")

    if zero_point is not None and not isinstance(zero_point, Tensor):
        zero_point = None if zero_point == 0 else torch.tensor(zero_point, device="cpu")
    if not qtype.block:
        return Parameters(
            _as_tensor(scale, scale_dtype), zero_point, _as_tensor(offset, scale_dtype)
        )
    shifted = zero_point is not None and zero_point.is_cpu and zero_point.float().any()
    if shifted or offset is not None or scale_dtype is not None or not symmetric:
        raise ValueError(
            f"torchq: {qtype.name} is symmetric and has one-byte scales, so it takes no "
            "zero_point, offset, scale_dtype or symmetric=False"
        )
    return Parameters(_scale_bits(scale, qtype), tensor_scale=_as_tensor(tensor_scale))


def _as_tensor(value: Tensor | float | None, dtype: torch.dtype | None = None) -> Any:
    """Turns a number into a CPU tensor, whose value can be checked whatever x's device is."""
    if value is None:
        return None
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    return value if dtype is None else value.to(dtype)


def _scale_bits(scale: Tensor | float | None, qtype: QType) -> Any:
    """Returns a block format's one-byte scales as uint8, which is how they are stored."""
    if scale is None:
        return None
    if not isinstance(scale, Tensor) or scale.dtype not in (qtype.scale_dtype, torch.uint8):
        found = scale.dtype if isinstance(scale, Tensor) else type(scale).__name__
        raise TypeError(
            f"torchq: {qtype.name}'s scale must be a tensor of {qtype.scale_dtype}, or its bits in "
            f"uint8, but got {found}; leave it out to have it chosen"
        )
    return scale.view(torch.uint8)

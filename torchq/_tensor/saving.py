"""A QTensor's saved form: a dict of tensors and plain values, with a format version."""

from typing import Any

import torch
from torch import Tensor

from torchq._qtypes import find_qtype
from torchq._tensor.encoding import check_shapes
from torchq._tensor.grid import Parameters, replaced
from torchq._tensor.scheme import Scheme
from torchq._tensor.stored import Stored

FORMAT = 1


def state_of(stored: Stored) -> dict[str, Any]:
    return {
        "format": FORMAT,
        **stored.parts,
        **stored.scheme._asdict(),
        "size": stored.size,
        "dtype": stored.dtype,
        "packed_dim": stored.packed_dim,
    }


def restore(state: dict[str, Any]) -> Stored:
    """Checks a saved state and rebuilds what it describes.

    It checks only shapes and dtypes, because torch may not have loaded the tensors' values yet.
    """
    version = state.get("format") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"torchq: this QTensor was saved in format {version}, but this torchq reads formats up "
            f"to {FORMAT}; upgrade torchq"
        )
    try:
        if version != FORMAT:
            raise ValueError(f"its format is {version!r}")
        stored = Stored(
            state["codes"],
            Parameters(state["scale"], *map(state.get, Parameters._fields[1:])),
            Scheme.of(state["qtype"], state["axis"], state["block_size"]),
            tuple(torch.Size(state["size"])),
            state["dtype"],
            state["packed_dim"],
        )
        _check(stored)
    except KeyError as error:
        raise ValueError(f"torchq: a saved QTensor is damaged: it has no {error}") from None
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        cause = str(error).removeprefix("torchq: ")
        raise ValueError(f"torchq: a saved QTensor is damaged: {cause}") from error
    return stored


def restore_matrix(fields: dict[str, Any], size: tuple[int, int], dtype: torch.dtype) -> Stored:
    """Does what `restore` does for a layer's matrix, given its parts and its scheme by name."""
    packed_dim = 1 if find_qtype(fields["qtype"]).packed else None
    return restore({"format": 1, **fields, "size": size, "dtype": dtype, "packed_dim": packed_dim})


def _check(stored: Stored) -> None:
    qtype, size, packed_dim = find_qtype(stored.scheme.qtype), stored.size, stored.packed_dim
    scale, zero_point, offset, tensor_scale = stored.parameters
    if scale is None:
        raise ValueError("it has no scale")
    for name, part in {"scale": scale, "codes": stored.codes, **stored.parts}.items():
        if not isinstance(part, Tensor) or part.layout != torch.strided or part.requires_grad:
            raise ValueError(f"{name} is not a plain tensor")
    for name, part in stored.parts.items():
        if part.device != stored.codes.device:
            raise ValueError(f"{name} is on {part.device}, but the codes on {stored.codes.device}")
        shapes = [()] if stored.scheme.per_tensor else [(), scale.shape]
        if name != "codes" and part.shape not in shapes and not qtype.is_for_matrices:
            raise ValueError(f"{name} has shape {list(part.shape)}")
    if zero_point is not None and (offset is not None or zero_point.dtype != qtype.storage):
        raise ValueError(f"zero_point must be {qtype.storage}, and can't go with an offset")
    if zero_point is not None and not qtype.is_integer:
        raise ValueError(f"{qtype.name} takes no zero_point")
    if qtype.is_for_matrices:
        if packed_dim != 1 or len(size) != 2:
            raise ValueError(f"{qtype.name} is for matrices")
        stored.map(lambda part: part.to("meta")).decode()
        return
    if (tensor_scale is not None) != qtype.has_tensor_scale:
        raise ValueError("tensor_scale is for nvfp4, which must have one")
    if qtype.block and scale.dtype != torch.uint8:
        raise ValueError(f"scale must be {torch.uint8}, but is {scale.dtype}")
    check_shapes(stored.parameters, stored.scheme, size, stored.dtype)

    if packed_dim not in (range(len(size)) if qtype.packed and size else [None]):
        raise ValueError(f"packed_dim is {packed_dim!r} for {qtype.name} of shape {list(size)}")
    dtype, shape = qtype.storage, size
    if packed_dim is not None:
        dtype = torch.uint8
        shape = replaced(size, packed_dim, (size[packed_dim] * qtype.bits + 7) // 8)
    if (stored.codes.dtype, stored.codes.shape) != (dtype, shape):
        raise ValueError(
            f"codes must be {dtype} of shape {list(shape)}, but are {stored.codes.dtype} of shape "
            f"{list(stored.codes.shape)}"
        )

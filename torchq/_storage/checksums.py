"""The checksums of a checkpoint. They are XXH3, which is about as fast as memory."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor


def of_tensor(name: str, tensor: Tensor) -> str:
    """Covers the name, the dtype and the shape too, so that a file needs only a set of these."""
    heading = f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    values = tensor.detach().cpu().contiguous()
    # One element counts as contiguous with any stride, but its bytes can't be viewed so.
    values = values.as_strided([values.numel()], [1]).view(torch.uint8)
    # `Tensor.numpy` would forbid resizing the tensor from then on, which FSDP does.
    return _digest(heading.encode(), np.from_dlpack(values))


def of_fields(fields: dict[str, Any]) -> str:
    return _digest(json.dumps(fields, separators=(",", ":")).encode())


def _digest(*parts: Any) -> str:
    # Imported here, so that the ops and the layers work where it is not installed.
    import xxhash

    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()

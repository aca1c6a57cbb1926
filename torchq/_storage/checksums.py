"""The checksums of a checkpoint. They are XXH3, which is about as fast as memory."""

import json
from typing import Any

from torch import Tensor

from torchq._memory import bytes_of


def of_tensor(name: str, tensor: Tensor) -> str:
    """Covers the name, the dtype and the shape too, so that a file needs only a set of these."""
    heading = f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    return _digest(heading.encode(), bytes_of(tensor))


def of_fields(fields: dict[str, Any]) -> str:
    return _digest(json.dumps(fields, separators=(",", ":")).encode())


def _digest(*parts: Any) -> str:
    # Imported here, so that the ops and the layers work where it is not installed.
    import xxhash

    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()

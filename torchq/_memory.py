"""Keeps float weights out of memory: in files until they are quantized, and freed afterwards."""

import os
import tempfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchq._library import native
from torchq._platform import page_out, resident_bytes, trim_heap, whole_memory

# Freed memory may come to this share of the process, or to this many bytes if that is more.
_SLACK_SHARE, _LEAST_SLACK = 0.05, 32 << 20


def room_for_weights() -> int:
    """Returns a third of the memory. Calibration needs the rest."""
    return whole_memory() // 3


def bytes_of(tensor: Tensor) -> np.ndarray[Any, Any]:
    """Returns the values in order, without a copy if they are contiguous and on the CPU."""
    values = tensor.detach().cpu().contiguous()
    # One element counts as contiguous with any stride, but its bytes can't be viewed so.
    values = values.as_strided([values.numel()], [1]).view(torch.uint8)
    # `Tensor.numpy` would forbid resizing the tensor from then on, which FSDP does.
    return np.from_dlpack(values)


def on_disk(values: Tensor, folder: str | os.PathLike[str] | None = None) -> Tensor:
    """Returns the values as a view of a temporary file, whose pages the system can drop."""
    if not values.numel():
        return values
    # The file has no name once it is mapped, so it lasts just as long as the tensor.
    with tempfile.NamedTemporaryFile(prefix="torchq-", dir=folder) as file:
        file.write(bytes_of(values).data)
        file.flush()
        size, dtype = values.numel(), values.dtype
        mapped = torch.from_file(file.name, shared=False, size=size, dtype=dtype, device="cpu")
    return mapped.view(values.shape)


def is_mapped(weight: Tensor) -> bool:
    """Returns whether it may be a view of a file. torch can resize any memory that it allocated."""
    return weight.is_cpu and not weight.untyped_storage().resizable()


def release_freed_memory() -> None:
    """Returns the C library's free pages to the system.

    glibc keeps freed blocks of up to 32 MB for itself. Stored matrices live on pages of their
    own and never reuse those blocks, so without this, quantizing would make the process larger.
    """
    native.release_recycled_memory()
    trim_heap()
    _Growth.limit = max((size := resident_bytes()) * _SLACK_SHARE, _LEAST_SLACK) + size


def limit_freed_memory() -> None:
    """Releases freed memory if the process has grown much since that was last done.

    Temporaries of ever new sizes leave holes in the heap, but a released page is slow to reuse.
    """
    if resident_bytes() > _Growth.limit:
        release_freed_memory()


class _Growth:
    limit = 0.0


def release_mapped_pages(weight: Tensor) -> None:
    """Drops a weight's pages if it is a view of a mapped file. Its values stay as they are.

    A loader maps a whole file, and any tensor that is left, such as a norm's, keeps all of it.
    """
    if type(weight.data) is Tensor and is_mapped(weight) and weight.is_contiguous():
        page_out(weight.data_ptr(), weight.nbytes)

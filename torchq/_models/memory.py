"""Gives the memory of float weights back to the system once they are quantized."""

import ctypes
import mmap

from torch import Tensor

from torchq._library import native

_libc = ctypes.CDLL(None)
# Python's mmap module has no name for this advice, which Linux has had since 5.4.
_MADV_PAGEOUT = 21


def release_freed_memory() -> None:
    """Returns the C library's free pages to the system.

    glibc keeps freed blocks of up to 32 MB for itself. Stored matrices live on pages of their
    own and never reuse those blocks, so without this, quantizing would make the process larger.
    """
    native.release_recycled_memory()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def release_mapped_pages(weight: Tensor) -> None:
    """Drops a weight's pages if it is a view of a mapped file. Its values stay as they are.

    A loader maps a whole file, and any tensor that is left, such as a norm's, keeps all of it.
    """
    if type(weight.data) is not Tensor or not weight.is_cpu or not weight.is_contiguous():
        return
    # torch can resize any memory that it allocated itself.
    if not weight.untyped_storage().resizable():
        start = weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        length = weight.data_ptr() + weight.nbytes - start
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)

"""Gives the memory of freed float weights back to the system."""

import ctypes

# Only glibc has this, and only glibc needs it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_freed_memory() -> None:
    """Returns the C library's free pages to the system.

    glibc keeps freed blocks of up to 32 MB for itself. Stored matrices live on pages of their
    own and never reuse those blocks, so without this, quantizing would make the process larger.
    """
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))

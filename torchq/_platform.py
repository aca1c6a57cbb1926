"""All that the Python code asks of Linux or macOS in particular, as csrc/platform has for C++.

Nothing is asked until it is needed, so the package can be imported on any system.
"""

import ctypes
import errno
import mmap
import os
import sys
from functools import cache
from pathlib import Path
from typing import IO

_IS_MACOS = sys.platform == "darwin"
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_PROCESS_PAGES = Path("/proc/self/statm")
# Python's mmap module has no name for this advice, which Linux has had since 5.4.
_MADV_PAGEOUT = 21
_PROC_PIDTASKINFO = 4


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def whole_memory() -> int:
    """Returns the bytes of the machine's memory, or of its container's."""
    whole = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(whole, int(limit) if limit.isdecimal() else whole)


def resident_bytes() -> int:
    """Returns the memory that this process takes, or 0 if the system doesn't say."""
    if _IS_MACOS:
        # A struct proc_taskinfo, which starts with the virtual size and the resident one.
        info, unused = (ctypes.c_uint64 * 12)(), ctypes.c_uint64(0)
        _libc().proc_pidinfo(os.getpid(), _PROC_PIDTASKINFO, unused, info, ctypes.sizeof(info))
        return int(info[1])
    if not _PROCESS_PAGES.exists():
        return 0
    return int(_PROCESS_PAGES.read_text().split()[1]) * mmap.PAGESIZE


def trim_heap() -> None:
    """Returns the C library's free pages to the system."""
    if _IS_MACOS:
        _libc().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    elif hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(ctypes.c_size_t(0))


def page_out(address: int, size: int) -> None:
    """Has the system drop these pages until they are next read. macOS chooses for itself when."""
    if not _IS_MACOS:
        start = address - address % mmap.PAGESIZE
        length = ctypes.c_size_t(address + size - start)
        _libc().madvise(ctypes.c_void_p(start), length, _MADV_PAGEOUT)


def reserve_space(file: IO[bytes], size: int) -> None:
    """Raises now if the disk can't take the file's first `size` bytes."""
    if not _IS_MACOS:
        os.posix_fallocate(file.fileno(), 0, max(size, 1))
    # APFS copies on write, so even bytes that the file has need new room.
    elif (disk := os.fstatvfs(file.fileno())).f_bavail * disk.f_frsize < size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file.name)

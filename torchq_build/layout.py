"""Where the native libraries lie.

    torchq/_native/
        libtorchq_core.so     the CPU kernels and the engine, which know nothing of torch
        libtorchq_cuda.so     the CUDA kernels, if they were built
        csrc.tar.gz           the sources, to compile another adapter from
        2.13.0/               an adapter, for one release of torch. "2.13.0-cu13" would have CUDA
            libtorchq.so      the ops and their gradients
            _C.*.so           the bindings, once for each Python

An adapter that the user compiles goes in a folder of the same form in their cache. So the package
may be read-only, and an upgrade never meets an adapter that was made for another core.
"""

import os
import sys
import sysconfig
from pathlib import Path

NATIVE, SOURCES = "_native", "csrc.tar.gz"
CORE, CUDA_KERNELS, OPS = "torchq_core", "torchq_cuda", "torchq"
MODULE_SUFFIX: str = sysconfig.get_config_var("EXT_SUFFIX")


def library_file(name: str, platform: str = sys.platform) -> str:
    return f"lib{name}.{'dylib' if platform == 'darwin' else 'so'}"


def module_file(suffix: str = MODULE_SUFFIX) -> str:
    return f"_C{suffix}"


def adapter_name(version: str, cuda: str | None = None) -> str:
    """Names the adapter for a version of torch, and of CUDA if it has those kernels.

    A release's builds share their C++ interface, whatever follows the plus sign. Other versions,
    such as those from a checkout, may differ only there.
    """
    release = version.partition("+")[0]
    name = release if release.replace(".", "").isdecimal() else str(version)
    return name + cuda_suffix(cuda) if cuda else name


def cuda_suffix(cuda: str) -> str:
    return f"-cu{cuda.partition('.')[0]}"


def adapters_in(folder: Path) -> dict[str, Path]:
    """Finds the adapters that serve this Python."""
    return {module.parent.name: module.parent for module in folder.glob(f"*/{module_file()}")}


def cache_for(native: Path) -> Path:
    """Returns the folder for the adapters that the user compiles for this build of torchq."""
    import xxhash  # which setup.py doesn't have

    files = [native / SOURCES, *sorted(native.glob("lib*"))]
    digest = xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchq", digest)

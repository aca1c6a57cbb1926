"""Compiles torchq's adapter for the installed torch. It needs a C++20 compiler."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from torchq_build.layout import (
    CUDA_KERNELS,
    NATIVE,
    SOURCES,
    adapters_in,
    cache_for,
    cuda_suffix,
    library_file,
)
from torchq_build.libraries import Python, Torch, adapter, build
from torchq_build.toolchain import Toolchain


def cuda_to_build_for(native: Path) -> str | None:
    """Returns torch's version of CUDA, if the package's CUDA kernels are for that one."""
    if not (native / library_file(CUDA_KERNELS)).exists() or os.environ.get("TORCHQ_CUDA") == "0":
        return None
    cuda = torch.version.cuda
    if cuda and any(name.endswith(cuda_suffix(cuda)) for name in adapters_in(native)):
        return cuda
    print(f"torchq's CUDA kernels don't suit torch {torch.__version__}, so they are left out.")
    return None


def main() -> None:
    argparse.ArgumentParser("python -m torchq_build", description=__doc__).parse_args()
    native = Path(__file__).parents[1] / "torchq" / NATIVE
    if not (native / SOURCES).exists():
        sys.exit(
            f"torchq has not been compiled in {native.parent}. Install it, or run `make build`"
        )
    cache = cache_for(native)
    cache.mkdir(parents=True, exist_ok=True)
    # Environments that have the same torchq share the cache, and any of them may be deleted.
    for library in native.glob("lib*"):
        if not (cache / library.name).exists():
            Path(shutil.copy(library, cache / "draft")).replace(cache / library.name)
    with TemporaryDirectory(prefix="torchq-") as work:
        shutil.unpack_archive(native / SOURCES, csrc := Path(work, "csrc"))
        pythons, cuda = [Python.at(sys.executable)], cuda_to_build_for(native)
        libraries = adapter(Toolchain(csrc), Torch.installed(), pythons, cuda)
        build(libraries, Path(work, "objects"), cache)
    print(f"torchq now runs with torch {torch.__version__}. The adapter is in {cache}")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"torchq: {error}")

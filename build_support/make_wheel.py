"""Builds one wheel in dist/, with an adapter for each release of torch and each Python named."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from torchq_build.releases import RELEASES

# What an adapter is compiled and linked against.
NEEDED = (
    "torch/include/",
    "torch/lib/libc10",
    "torch/lib/libtorch_cpu.",
    "torch/lib/libtorch_python.",
)
NEEDED_FOR_CUDA = "torch/lib/libtorch_cuda."
# The user's torch brings these, so the wheel must not have copies.
FROM_TORCH = "libc10*.so", "libtorch_*.so", "libcudart.so.*"
MOST_BYTES_WITHOUT_CUDA = 40_000_000


def run(*arguments: str | Path, is_quiet: bool = False, **variables: str) -> None:
    """Runs a module. A quiet one's messages are shown only if it fails."""
    command, errors = [sys.executable, "-m", *arguments], subprocess.PIPE if is_quiet else None
    result = subprocess.run(command, env=os.environ | variables, stderr=errors, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stderr or ''}The wheel was not made, since {arguments[0]} failed")


def unpacked_torch(release: str, cuda: bool) -> Path:
    """Downloads a release the first time, and keeps only what the build reads."""
    folder = Path("build", "torch-cuda" if cuda else "torch", release)
    if not folder.exists():
        print(f"Downloading torch {release}", flush=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent) as work:
            # Every Python's wheel has the same headers, and the same names in its libraries.
            options = "--quiet", "--no-deps", "--python-version=3.11", "--dest", work
            run("pip", "download", *options, f"torch=={release}")
            needed = (*NEEDED, *[NEEDED_FOR_CUDA] * cuda)
            with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
                names = [name for name in wheel.namelist() if name.startswith(needed)]
                wheel.extractall(Path(work, "unpacked"), names)
            Path(work, "unpacked").rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="append", choices=RELEASES, help="default: all")
    parser.add_argument("--python", action="append", help="an interpreter (default: this one)")
    options = parser.parse_args()
    cuda = os.environ.get("TORCHQ_CUDA") == "1"
    torches = [str(unpacked_torch(release, cuda)) for release in options.torch or RELEASES]
    print("Compiling, which takes some minutes", flush=True)
    with TemporaryDirectory() as work:
        run(
            *("build", "--wheel", "--no-isolation", "--skip-dependency-check", "--outdir", work),
            "-C--global-option=--quiet",
            # This gives the CUDA variant a file name of its own.
            *["-C--global-option=egg_info", "-C--global-option=--tag-build=+cuda"] * cuda,
            TORCHQ_CUDA=str(int(cuda)),
            TORCHQ_TORCHES=shlex.join(torches),
            TORCHQ_PYTHONS=shlex.join(options.python or []),
        )
        [wheel] = Path(work).glob("*.whl")
        if sys.platform == "linux":
            # This fails if a library needs what a manylinux system lacks, and gives the tag.
            excluded = [f"--exclude={pattern}" for pattern in FROM_TORCH]
            repaired = Path(work, "repaired")
            run("auditwheel", "repair", *excluded, "--wheel-dir", repaired, wheel, is_quiet=True)
            [wheel] = repaired.iterdir()
        size = wheel.stat().st_size
        if size > MOST_BYTES_WITHOUT_CUDA and not cuda:
            sys.exit(f"{wheel.name} takes {size:,} bytes, and may take {MOST_BYTES_WITHOUT_CUDA:,}")
        Path("dist").mkdir(exist_ok=True)
        print(f"{shutil.move(wheel, Path('dist', wheel.name))}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()

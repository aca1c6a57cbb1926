"""Builds the native libraries, with an adapter for this torch and this Python.

TORCHQ_CUDA=1 or 0 includes the CUDA kernels or leaves them out, whatever this machine has.
TORCHQ_WERROR=1 turns warnings into errors. TORCHQ_SANITIZE=1 adds AddressSanitizer and UBSan.
For a wheel, TORCHQ_TORCHES lists folders of unpacked releases, and TORCHQ_PYTHONS interpreters.
"""

import os
import shutil
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
from torchq_build import libraries
from torchq_build.layout import NATIVE, SOURCES
from torchq_build.libraries import Python, Torch
from torchq_build.releases import RELEASES
from torchq_build.toolchain import Toolchain, has_nvcc, words_of

CUDA_ARCHITECTURES = "7.5;8.0;8.9;9.0+PTX"


def cuda_version() -> str | None:
    """Returns the version of CUDA to build the kernels for, if they are wanted."""
    choice = os.environ.get("TORCHQ_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"TORCHQ_CUDA must be 0 or 1, but is {choice!r}")
    if choice == "0":
        return None
    import torch

    has_target = torch.cuda.is_available() or bool(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    if not choice:
        return torch.version.cuda if has_target and has_nvcc() else None
    if torch.version.cuda is None:
        sys.exit(f"TORCHQ_CUDA=1 needs a CUDA build of torch, but found {torch.__version__}")
    if not has_target:
        os.environ["TORCH_CUDA_ARCH_LIST"] = CUDA_ARCHITECTURES
    return torch.version.cuda


def pythons() -> list[Python]:
    return [Python.at(program) for program in words_of("TORCHQ_PYTHONS") or [sys.executable]]


def targets() -> list[tuple[Torch, list[Python]]]:
    """Pairs each torch to build for with the Pythons that it runs on."""
    wanted = pythons()
    if not (folders := words_of("TORCHQ_TORCHES")):
        return [(Torch.installed(), wanted)]
    torches = [Torch.unpacked(Path(folder)) for folder in folders]
    for python in wanted:
        if not any(python.minor in RELEASES[torch.version] for torch in torches):
            sys.exit(f"torchq: none of these releases of torch runs on Python 3.{python.minor}")
    pairs = [(each, [p for p in wanted if p.minor in RELEASES[each.version]]) for each in torches]
    return [(torch, served) for torch, served in pairs if served]


class Build(build):
    def run(self) -> None:
        # setuptools would pack whatever an earlier build left there.
        if Path(self.build_lib).parent == Path(self.build_base):
            for package in ("torchq", "torchq_build"):
                shutil.rmtree(Path(self.build_lib, package), ignore_errors=True)
        super().run()


class BuildNative(build_ext):
    @property
    def native(self) -> Path:
        return Path("." if self.inplace else self.build_lib, "torchq", NATIVE)

    def run(self) -> None:
        tools, cuda = Toolchain(Path("csrc")), cuda_version()
        wanted = [libraries.core(tools), *([libraries.cuda_kernels(tools)] if cuda else [])]
        for torch, its_pythons in targets():
            wanted += libraries.adapter(tools, torch, its_pythons, cuda)
        objects = tools.object_folder()
        shutil.rmtree(draft := objects / NATIVE, ignore_errors=True)
        libraries.build(wanted, objects, draft)
        shutil.make_archive(str(draft / SOURCES.removesuffix(".tar.gz")), "gztar", "csrc")
        # An adapter from an earlier build would not fit the new core.
        shutil.rmtree(self.native, ignore_errors=True)
        self.native.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft, self.native)
        # The tests' own programs link the same objects.
        if self.inplace:
            paths = (f"{unit.object_in(objects)}\n" for each in wanted for unit in each.units)
            Path("build", "objects.txt").write_text("".join(paths))

    def get_outputs(self) -> list[str]:
        files = (path for path in self.native.rglob("*") if path.is_file())
        return [
            str(Path(self.build_lib, "torchq", NATIVE, f.relative_to(self.native))) for f in files
        ]

    def get_output_mapping(self) -> dict[str, str]:
        outputs = self.get_outputs() if self.inplace else []
        return {output: os.path.relpath(output, self.build_lib) for output in outputs}


class BuildWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        interpreter, abi, platform = super().get_tag()
        if words_of("TORCHQ_PYTHONS"):
            interpreter = abi = ".".join(f"cp3{python.minor}" for python in pythons())
        return interpreter, abi, platform


setup(
    # This only tells setuptools that there is something to compile.
    ext_modules=[Extension("torchq._C", sources=[])],
    cmdclass={"build": Build, "build_ext": BuildNative, "bdist_wheel": BuildWheel},
)

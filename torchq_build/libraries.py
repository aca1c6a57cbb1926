"""What each native library is made of, and building them. layout.py has a picture."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torchq_build.layout import CORE, CUDA_KERNELS, OPS, adapter_name, library_file, module_file
from torchq_build.releases import OLDEST_TORCH
from torchq_build.toolchain import Toolchain, cuda_toolkit
from torchq_build.units import Unit, compile_units

# GCC runs only the passes that make the code faster, which saves a quarter of its time. Tuned
# kernels can't start from -O1, which would move their sums out of registers.
TUNED = ["-O3", "-fno-gcse", "-fno-tree-vrp", "-fno-thread-jumps", "-fno-schedule-insns2"]
TUNED += ["-fno-split-loops", "-fno-split-paths", "-fno-tree-partial-pre", "-fno-crossjumping"]
TUNED += ["-fno-code-hoisting"]
UNTUNED = ["-O1", "-fpeel-loops", "-funswitch-loops", "-ftree-loop-vectorize", "-fstrict-aliasing"]
UNTUNED += ["-fvect-cost-model=dynamic", "-finline-small-functions", "-fexpensive-optimizations"]


class Library(NamedTuple):
    file: Path  # within the native folder
    units: list[Unit]  # roughly from the slowest to the quickest, so that no core ends idle
    linker: list[str]
    links: Sequence[str] = ()
    link_folders: Sequence[Path] = ()


class Torch(NamedTuple):
    """A release of torch to compile against."""

    version: str
    headers: list[Path]
    libraries: Path

    @staticmethod
    def installed() -> "Torch":
        import torch
        from torch.utils.cpp_extension import include_paths, library_paths

        if torch.__version__ < OLDEST_TORCH:
            sys.exit(f"torchq needs torch {OLDEST_TORCH} or newer, but found {torch.__version__}")
        return Torch(torch.__version__, [*map(Path, include_paths())], Path(library_paths()[0]))

    @staticmethod
    def unpacked(folder: Path) -> "Torch":
        """Takes a folder that is named for the release, and has its wheel's `torch/`."""
        package = folder.resolve() / "torch"
        headers = [package / "include", package / "include/torch/csrc/api/include"]
        return Torch(folder.name, headers, package / "lib")


class Python(NamedTuple):
    """A version of Python to compile against."""

    headers: str
    module_suffix: str
    minor: int

    @staticmethod
    def at(interpreter: str) -> "Python":
        facts = "[s.get_path('include'), s.get_config_var('EXT_SUFFIX'), sys.version_info.minor]"
        script = f"import json, sys, sysconfig as s; print(json.dumps({facts}))"
        python = Python(*json.loads(subprocess.check_output([interpreter, "-I", "-c", script])))
        if not Path(python.headers, "Python.h").exists():
            sys.exit(f"torchq: {python.headers} lacks Python.h. Install Python's headers")
        return python


def core(tools: Toolchain) -> Library:
    for_tuned = tools.compiler("-fno-exceptions", for_gcc=TUNED)
    for_portable = tools.compiler("-fno-exceptions", for_gcc=UNTUNED)
    portable = tools.files("kernels/cpu/*/portable.cpp")
    tuned = [path for path in tools.files("kernels/cpu/*/*.cpp") if path not in portable]
    rest = tools.files("platform/*.cpp", "kernels/*.cpp", "kernels/cpu/*.cpp")
    units = [
        *_each_alone(tools, tuned, for_tuned),
        *_each_alone(tools, portable, for_portable),
        Unit(
            "engine",
            tools.files("engine/*.cpp", "generation/*.cpp"),
            tools.compiler(for_gcc=UNTUNED),
        ),
        *_each_alone(tools, rest, tools.compiler()),
    ]
    file = library_file(CORE, tools.platform)
    return Library(Path(file), units, tools.linker(file, [], needs_python=False))


def cuda_kernels(tools: Toolchain) -> Library:
    folders = _cuda_folders()
    sources = tools.files("kernels/cuda/*/*.cu", "kernels/cuda/*.cu")
    units = _each_alone(tools, sources, tools.cuda_compiler())
    file = library_file(CUDA_KERNELS, tools.platform)
    linker = tools.linker(file, [], needs_python=False)
    return Library(Path(file), units, linker, ["cudart"], folders)


def adapter(
    tools: Toolchain, torch: Torch, pythons: Sequence[Python], cuda: str | None
) -> list[Library]:
    """Gives the ops, and then a module for each Python. `cuda` is the kernels' version of CUDA."""
    folder = Path(adapter_name(torch.version, cuda))
    headers = [*torch.headers, (tools.csrc / "torch/compat").resolve()]
    headers += [cuda_toolkit() / "include"] if cuda else []
    # As system headers, torch's are exempt from our warnings.
    flags = [f"-isystem{path}" for path in headers]
    link_folders = [torch.libraries, *(_cuda_folders() if cuda else [])]

    ops = tools.files("torch/ops/*.cpp", "torch/autograd/*.cpp", "torch/cpu/*.cpp")
    ops += tools.files(f"torch/cuda/{'backend' if cuda else 'absent'}.cpp")
    units = [Unit(f"{folder}/ops", ops, tools.compiler(*flags, for_gcc=UNTUNED))]
    links = [CORE, "c10", "torch_cpu"]
    cuda_links = [CUDA_KERNELS, "c10_cuda", "torch_cuda", "cudart"] if cuda else []
    file = library_file(OPS, tools.platform)
    linker = tools.linker(file, [".", "..", "../../../torch/lib"], needs_python=False)
    libraries = [Library(folder / file, units, linker, links + cuda_links, link_folders)]

    # Without the first, torch's Python headers would declare every one of ATen's ops.
    flags += ["-DAT_PER_OPERATOR_HEADERS", f"-DTORCHQ_HAS_CUDA={'true' if cuda else 'false'}"]
    for python in pythons:
        compiler = tools.compiler(*flags, f"-isystem{python.headers}", for_gcc=UNTUNED)
        unit = Unit(
            f"{folder}/bindings3{python.minor}", tools.files("torch/bindings/*.cpp"), compiler
        )
        file = module_file(python.module_suffix)
        linker = tools.linker(file, [".", ".."], needs_python=True)
        libraries.append(
            Library(folder / file, [unit], linker, [OPS, *links, "torch_python"], link_folders)
        )
    return libraries


def build(libraries: list[Library], objects: Path, native: Path) -> None:
    """Compiles into `objects`, and links into `native`. A library follows those that it links."""
    # The later ones have the slowest units.
    compile_units([unit for each in reversed(libraries) for unit in each.units], objects)
    for library in libraries:
        target = native / library.file
        target.parent.mkdir(parents=True, exist_ok=True)
        command = [*library.linker, *(str(unit.object_in(objects)) for unit in library.units)]
        command += [f"-L{folder}" for folder in (native, target.parent, *library.link_folders)]
        command += [f"-l{name}" for name in library.links]
        # A file has its name only once it is whole, since its name alone makes it found.
        draft = target.with_name(f"draft-{target.name}")
        if subprocess.run([*command, "-o", draft]).returncode != 0:
            sys.exit(f"torchq failed to link {library.file}; the linker's messages are above")
        draft.replace(target)


def _each_alone(tools: Toolchain, sources: list[Path], compiler: list[str]) -> list[Unit]:
    return [
        Unit(str(path.relative_to(tools.csrc).with_suffix("")), [path], compiler)
        for path in sources
    ]


def _cuda_folders() -> list[Path]:
    toolkit = cuda_toolkit()
    return [toolkit / "lib64", toolkit / "lib"]

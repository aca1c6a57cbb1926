"""Builds libtorchq, which holds the ops and links libtorch alone, and the small module torchq._C.

TORCHQ_CUDA=1 or 0 includes the CUDA kernels or leaves them out, whatever this machine has.
TORCHQ_WERROR=1 turns warnings into errors. TORCHQ_SANITIZE=1 adds AddressSanitizer and UBSan.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup

OLDEST_TORCH = "2.11"
DEPENDENCIES = ["numpy", "safetensors>=0.4.3", "tqdm"]
LIBRARY = "torchq.libtorchq"

# The same bits everywhere: no fused multiply-add unless it is written out. Ignoring floating-point
# traps changes no value, and lets loops with conditions vectorize.
EXACT_ARITHMETIC = ["-ffp-contract=off", "-fno-fast-math", "-fno-trapping-math"]
NVCC_FLAGS = ["-O3", "--fmad=false", "-Xcompiler=-fvisibility=hidden"]
CUDA_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def enabled(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def files(*patterns: str) -> list[str]:
    return [str(path) for pattern in patterns for path in sorted(Path("csrc").glob(pattern))]


def wants_cuda() -> bool:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    choice = os.environ.get("TORCHQ_CUDA", "")
    if choice not in ("", "0", "1"):
        sys.exit(f"TORCHQ_CUDA must be 0 or 1, but is {choice!r}")
    has_nvcc = CUDA_HOME is not None and Path(CUDA_HOME, "bin", "nvcc").exists()
    has_target = torch.cuda.is_available() or bool(os.environ.get("TORCH_CUDA_ARCH_LIST"))
    if choice != "1":
        return not choice and torch.version.cuda is not None and has_nvcc and has_target
    if torch.version.cuda is None:
        sys.exit(f"TORCHQ_CUDA=1 needs a CUDA build of torch, but found {torch.__version__}")
    if not has_nvcc:
        sys.exit("TORCHQ_CUDA=1 needs nvcc: put it on the PATH, or set CUDA_HOME")
    if not has_target:
        os.environ["TORCH_CUDA_ARCH_LIST"] = CUDA_ARCHITECTURES
    return True


def locate_toolkit() -> None:
    """torch looks for CUDA beside nvcc, which is wrong if that is a link or a wrapper script."""
    from torch.utils import cpp_extension

    guess = Path(cpp_extension.CUDA_HOME or "")
    if not (guess / "include" / "cuda_runtime.h").exists():
        command = [str(guess / "bin" / "nvcc"), "--dryrun", "-E", "-x", "cu", os.devnull]
        steps = subprocess.run(command, capture_output=True, text=True).stderr
        if top := re.search(r"^#\$ TOP=(.+)", steps, re.MULTILINE):
            cpp_extension.CUDA_HOME = os.path.normpath(top[1])


def extensions() -> list[Extension]:
    from torch.utils.cpp_extension import include_paths, library_paths

    cuda = wants_cuda()
    if cuda:
        locate_toolkit()
    device = "cuda" if cuda else "cpu"
    cuda_sources = ["cuda/*.cu", "cuda/backend.cpp"] if cuda else ["cuda/absent.cpp"]
    sanitize = ["-fsanitize=address,undefined,float-cast-overflow"] * enabled("TORCHQ_SANITIZE")
    flags = ["-O3", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra", *EXACT_ARITHMETIC]
    # Python's own flags make signed overflow wrap, which slows loops over an int.
    flags += ["-fno-wrapv", "-fstrict-overflow"]
    flags += ["-Werror"] * enabled("TORCHQ_WERROR")
    if sanitize:
        flags += [*sanitize, "-O1", "-g1", "-fno-sanitize-recover=all"]
    # As system headers, torch's are exempt from our warnings.
    flags += [f"-isystem{path}" for path in include_paths(device)]

    def extension(name: str, sources: list[str], **linking: Any) -> Extension:
        return Extension(
            name,
            sources,
            include_dirs=[str(Path(path).resolve()) for path in ("csrc", "csrc/compat")],
            depends=files("**/*.h", "**/*.cuh"),
            extra_compile_args={"cxx": list(flags), "nvcc": list(NVCC_FLAGS)},
            language="c++",
            **linking,
        )

    return [
        extension(
            LIBRARY,
            files(*cuda_sources, "cpu/*/*.cpp", "cpu/*.cpp", "ops/*.cpp", "autograd/*.cpp"),
            libraries=["c10", "torch_cpu", *["c10_cuda", "torch_cuda", "cudart"] * cuda],
            library_dirs=library_paths(device),
            extra_link_args=[
                "-Wl,-soname,libtorchq.so,--no-undefined",
                "-Wl,-rpath,$ORIGIN/../torch/lib",
                *sanitize,
            ],
        ),
        extension(
            "torchq._C",
            files("python/*.cpp"),
            define_macros=[("TORCHQ_HAS_CUDA", str(cuda).lower())],
            libraries=["torchq", "c10", "torch_cpu", "torch_python"],
            library_dirs=library_paths(),
            extra_link_args=["-Wl,-rpath,$ORIGIN", *sanitize],
        ),
    ]


def build_arguments() -> dict[str, Any]:
    import torch
    from torch.utils.cpp_extension import BuildExtension

    if torch.__version__ < OLDEST_TORCH:
        sys.exit(f"torchq needs torch {OLDEST_TORCH} or newer, but found {torch.__version__}")

    class Build(BuildExtension):
        def get_ext_filename(self, name: str) -> str:
            # C++ programs link the library, so its name says nothing of Python.
            if name.endswith("libtorchq"):
                return os.path.join(*name.split(".")) + ".so"
            return super().get_ext_filename(name)

        def build_extension(self, extension: Extension) -> None:
            # pip offers a new folder each time; a lasting one lets ninja rebuild only what changed.
            flavour = f"{sys.implementation.cache_tag}-torch-{torch.__version__}"
            flavour += "-sanitized" * enabled("TORCHQ_SANITIZE")
            self.build_temp = str(Path("build", flavour, extension.name))
            self.force = True
            extension.library_dirs.append(str(Path(self.get_ext_fullpath(LIBRARY)).parent))
            super().build_extension(extension)

        def run(self) -> None:
            super().run()
            stamp = Path(self.get_ext_fullpath(LIBRARY)).with_name("built_with.txt")
            stamp.write_text(str(torch.__version__))

    return {
        "ext_modules": extensions(),
        "cmdclass": {"build_ext": Build},
        # The binaries work with this release alone.
        "install_requires": [f"torch=={torch.__version__.partition('+')[0]}", *DEPENDENCIES],
    }


if "sdist" in sys.argv:
    setup(install_requires=[f"torch>={OLDEST_TORCH}", *DEPENDENCIES])
else:
    setup(**build_arguments())

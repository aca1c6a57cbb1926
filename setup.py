"""Builds libtorchq, which holds the ops and links libtorch alone, and the small module torchq._C.

TORCHQ_CUDA=1 or 0 includes the CUDA kernels or leaves them out, whatever this machine has.
TORCHQ_WERROR=1 turns warnings into errors. TORCHQ_SANITIZE=1 adds AddressSanitizer and UBSan.
"""

import os
import re
import shlex
import subprocess
import sys
from itertools import dropwhile
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent / "build_support"))
from units import Unit, compile_units

OLDEST_TORCH = "2.11"
DEPENDENCIES = ["numpy>=1.26", "safetensors>=0.8", "tqdm>=4.66", "xxhash>=3.0"]
LIBRARY, MODULE = "torchq.libtorchq", "torchq._C"
BINDINGS = "bindings"  # the one unit that goes into the module

# The same bits everywhere: no fused multiply-add unless it is written out. Ignoring floating-point
# traps changes no value, and lets loops with conditions vectorize.
EXACT_ARITHMETIC = ["-ffp-contract=off", "-fno-fast-math", "-fno-trapping-math"]
# The parts of -O3 that the elementwise kernels gain from. They unroll their own loops, and the rest
# of -O3 would only add code and time to compile it.
GCC_LOOP_FLAGS = ["-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-funswitch-loops"]
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
CUDA_ARCHITECTURES = "7.5;8.0;8.9;9.0+PTX"


def enabled(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def files(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(Path("csrc").glob(pattern))]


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


def cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def is_clang() -> bool:
    return "clang" in subprocess.check_output([*cxx(), "--version"], text=True)


def build_folder() -> Path:
    """Where the objects are kept from one build to the next, which pip's own folder is not."""
    import torch

    compiler = "clang" if is_clang() else "gcc"
    compiler += subprocess.check_output([*cxx(), "-dumpversion"], text=True).strip()
    flavour = f"{sys.implementation.cache_tag}-torch-{torch.__version__}-{compiler}"
    return Path("build", flavour + "-sanitized" * enabled("TORCHQ_SANITIZE"))


def sanitizer_flags() -> list[str]:
    return ["-fsanitize=address,undefined,float-cast-overflow"] * enabled("TORCHQ_SANITIZE")


def cxx_command(python_flags: list[str], *flags: str) -> list[str]:
    # Python's own flags make signed overflow wrap, which slows loops over an int.
    kept = [flag for flag in python_flags if flag not in ("-fwrapv", "-fno-strict-overflow")]
    command = [*cxx(), *kept, "-std=c++20", "-O3", "-g0", "-fvisibility=hidden"]
    command += ["-Wall", "-Wextra", *["-Werror"] * enabled("TORCHQ_WERROR"), *EXACT_ARITHMETIC]
    command += [f"-I{Path('csrc').resolve()}", *flags]
    if enabled("TORCHQ_SANITIZE"):
        command += [*sanitizer_flags(), "-O1", "-g1", "-fno-sanitize-recover=all"]
    return command


def nvcc_command() -> list[str]:
    from torch.utils import cpp_extension

    # These two are private, but only they know which toolkits and GPUs this torch supports.
    _, version = cpp_extension.get_compiler_abi_compatibility_and_version(cxx()[0])
    cpp_extension._check_cuda_version(cxx()[0], version)
    architectures = cpp_extension._get_cuda_arch_flags()
    nvcc = os.environ.get("PYTORCH_NVCC") or str(Path(cpp_extension.CUDA_HOME, "bin", "nvcc"))
    command = [*shlex.split(nvcc), *cpp_extension.COMMON_NVCC_FLAGS, *NVCC_FLAGS, *architectures]
    if "CC" in os.environ:
        command += ["-ccbin", os.environ["CC"]]
    return [*command, f"-I{Path('csrc').resolve()}"]


def units(cuda: bool, python_flags: list[str], python_headers: list[str]) -> list[Unit]:
    """Everything to compile, roughly from the slowest to the quickest so that no core ends idle."""
    from torch.utils.cpp_extension import include_paths

    def each_alone(sources: list[Path], compiler: list[str]) -> list[Unit]:
        return [Unit(str(path.with_suffix("")), [path], compiler) for path in sources]

    # As system headers, torch's are exempt from our warnings.
    headers = [*include_paths("cuda" if cuda else "cpu"), Path("csrc/torch/compat").resolve()]
    torch_flags = [f"-isystem{path}" for path in headers]
    # The ops and the engine have no loops that -O3 would vectorize, so it would only take longer.
    for_ops = cxx_command(python_flags, *torch_flags, "-O2")
    with_python = [*for_ops, *(f"-isystem{path}" for path in python_headers)]
    # Without this, torch's Python headers would declare every one of ATen's ops.
    with_python.append("-DAT_PER_OPERATOR_HEADERS")
    with_python.append(f"-DTORCHQ_HAS_CUDA={str(cuda).lower()}")
    for_kernels = cxx_command(python_flags, "-fno-exceptions")
    for_large_kernels = for_kernels
    if not is_clang():
        for_large_kernels = cxx_command(python_flags, "-fno-exceptions", *GCC_LOOP_FLAGS)

    # The backends are apart from the ops so that the CUDA emulation can replace them.
    backends = files("torch/cpu/backend.cpp", f"torch/cuda/{'backend' if cuda else 'absent'}.cpp")
    ops = files("torch/ops/*.cpp", "torch/autograd/*.cpp", "torch/cpu/*.cpp")
    cuda_kernels = files("kernels/cuda/*/*.cu", "kernels/cuda/*.cu")
    return [
        *(each_alone(cuda_kernels, nvcc_command()) if cuda else []),
        Unit("ops", [path for path in ops if path not in backends], for_ops),
        *each_alone(files("kernels/cpu/elementwise/*.cpp"), for_large_kernels),
        Unit(BINDINGS, files("torch/bindings/*.cpp"), with_python),
        Unit("backends", backends, cxx_command(python_flags, *torch_flags)),
        *each_alone(files("kernels/cpu/matmul/*.cpp"), for_kernels),
        Unit("engine", files("engine/*.cpp", "generation/*.cpp"), cxx_command(python_flags, "-O2")),
        # cpuinfo.h lies among torch's headers.
        *each_alone(files("platform/*.cpp"), for_ops),
        *each_alone(files("kernels/*.cpp", "kernels/cpu/*.cpp"), cxx_command(python_flags)),
    ]


def extensions(cuda: bool) -> list[Extension]:
    """What to link. Build gives each its objects."""
    from torch.utils.cpp_extension import library_paths

    library = Extension(
        LIBRARY,
        sources=[],
        language="c++",
        libraries=["c10", "torch_cpu", *["c10_cuda", "torch_cuda", "cudart"] * cuda],
        library_dirs=library_paths("cuda" if cuda else "cpu"),
        extra_link_args=[
            "-Wl,-soname,libtorchq.so,--no-undefined",
            "-Wl,-rpath,$ORIGIN/../torch/lib",
            *sanitizer_flags(),
        ],
    )
    module = Extension(
        MODULE,
        sources=[],
        language="c++",
        libraries=["torchq", "c10", "torch_cpu", "torch_python"],
        library_dirs=library_paths(),
        extra_link_args=["-Wl,-rpath,$ORIGIN", *sanitizer_flags()],
    )
    return [library, module]


def build_arguments() -> dict[str, Any]:
    import torch

    if torch.__version__ < OLDEST_TORCH:
        sys.exit(f"torchq needs torch {OLDEST_TORCH} or newer, but found {torch.__version__}")
    cuda = wants_cuda()
    if cuda:
        locate_toolkit()

    class Build(build_ext):
        def finalize_options(self) -> None:
            super().finalize_options()
            # Always link, since the files in place may come from another compiler's objects.
            self.force = True
            # setuptools turns `inplace` off while it builds.
            self.list_objects = self.inplace

        def get_ext_filename(self, name: str) -> str:
            # C++ programs link the library, so its name says nothing of Python.
            if name.endswith("libtorchq"):
                return os.path.join(*name.split(".")) + ".so"
            return super().get_ext_filename(name)

        def build_extensions(self) -> None:
            folder = build_folder()
            # These include the user's CFLAGS. What comes before them is the C compiler.
            command = self.compiler.compiler_so
            python_flags = list(dropwhile(lambda word: not word.startswith("-"), command))
            everything = units(cuda, python_flags, self.include_dirs)
            compile_units(everything, folder)
            library, module = self.extensions
            for unit in everything:
                owner = module if unit.name == BINDINGS else library
                owner.extra_objects.append(str(unit.object_in(folder)))
            module.library_dirs.append(str(Path(self.get_ext_fullpath(LIBRARY)).parent))
            self.build_extension(library)
            self.build_extension(module)
            # The tests' own programs link the same objects.
            if self.list_objects:
                Path("build", "objects.txt").write_text("\n".join(library.extra_objects) + "\n")

        def run(self) -> None:
            super().run()
            stamp = Path(self.get_ext_fullpath(LIBRARY)).with_name("built_with.txt")
            stamp.write_text(str(torch.__version__))

    return {
        "ext_modules": extensions(cuda),
        "cmdclass": {"build_ext": Build},
        # The binaries work with this release alone.
        "install_requires": [f"torch=={torch.__version__.partition('+')[0]}", *DEPENDENCIES],
    }


if "sdist" in sys.argv:
    setup(install_requires=[f"torch>={OLDEST_TORCH}", *DEPENDENCIES])
else:
    setup(**build_arguments())

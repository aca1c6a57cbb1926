"""The commands that compile and link, and all that they say of Linux or macOS."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

# The same bits everywhere: no fused multiply-add unless it is written out. Ignoring floating-point
# traps changes no value, and lets loops with conditions vectorize.
EXACT_ARITHMETIC = ["-ffp-contract=off", "-fno-fast-math", "-fno-trapping-math"]
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow"
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]


def enabled(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def words_of(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


@dataclass
class Toolchain:
    csrc: Path
    platform: str = sys.platform  # where the libraries will run
    cxx: list[str] = field(default_factory=lambda: words_of("CXX", "c++"))
    is_clang: bool = field(init=False)

    def __post_init__(self) -> None:
        self.is_clang = "clang" in self._ask("--version")

    def object_folder(self) -> Path:
        """Where a checkout keeps its objects from one build to the next, which pip would not."""
        compiler = ("clang" if self.is_clang else "gcc") + self._ask("-dumpversion").strip()
        sanitized = "-sanitized" * enabled("TORCHQ_SANITIZE")
        return Path("build", f"{self.platform}-{compiler}{sanitized}")

    def files(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.csrc.glob(pattern))]

    def compiler(self, *flags: str, for_gcc: Sequence[str] = ()) -> list[str]:
        command = [*self.cxx, "-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"]
        command += ["-g0", *(() if self.is_clang else for_gcc)]
        # Looking for warnings takes time, and those who only install can't mend them.
        command += ["-Wall", "-Wextra", "-Werror"] if enabled("TORCHQ_WERROR") else ["-w"]
        command += [f"-I{self.csrc.resolve()}", *flags, *words_of("CXXFLAGS"), *EXACT_ARITHMETIC]
        if enabled("TORCHQ_SANITIZE"):
            command += [SANITIZERS, "-O1", "-g1", "-fno-sanitize-recover=all"]
        return command

    def cuda_compiler(self) -> list[str]:
        from torch.utils import cpp_extension

        # These two are private, but only they know which toolkits and GPUs this torch supports.
        _, version = cpp_extension.get_compiler_abi_compatibility_and_version(self.cxx[0])
        cpp_extension._check_cuda_version(self.cxx[0], version)
        architectures = cpp_extension._get_cuda_arch_flags()
        nvcc = words_of("PYTORCH_NVCC") or [str(cuda_toolkit() / "bin" / "nvcc")]
        command = [*nvcc, *cpp_extension.COMMON_NVCC_FLAGS, *NVCC_FLAGS, *architectures]
        if "CC" in os.environ:
            command += ["-ccbin", os.environ["CC"]]
        return [*command, f"-I{self.csrc.resolve()}"]

    def linker(self, file: str, search: list[str], needs_python: bool) -> list[str]:
        """`search` has the folders, relative to the library, where it finds those it links."""
        if self.platform == "darwin":
            origin, flags = "@loader_path", [f"-Wl,-install_name,@rpath/{file}"]
            flags += ["-Wl,-undefined,dynamic_lookup"] * needs_python
        else:
            origin, flags = "$ORIGIN", [f"-Wl,-soname,{file}"]
            flags += ["-Wl,--no-undefined"] * (not needs_python)
        flags += [f"-Wl,-rpath,{origin}/{folder}" for folder in search]
        flags += [SANITIZERS] * enabled("TORCHQ_SANITIZE")
        return [*self.cxx, "-shared", "-pthread", *flags, *words_of("LDFLAGS")]

    def _ask(self, question: str) -> str:
        try:
            return subprocess.check_output([*self.cxx, question], text=True)
        except FileNotFoundError:
            sys.exit(
                f"torchq: there is no compiler {self.cxx[0]}. Install GCC or clang, or set CXX"
            )


def has_nvcc() -> bool:
    from torch.utils.cpp_extension import CUDA_HOME

    return CUDA_HOME is not None and Path(CUDA_HOME, "bin", "nvcc").exists()


def cuda_toolkit() -> Path:
    """torch looks for CUDA beside nvcc, which is wrong if that is a link or a wrapper script."""
    from torch.utils import cpp_extension

    if not has_nvcc():
        sys.exit(
            "torchq: CUDA needs nvcc on the PATH or under CUDA_HOME. TORCHQ_CUDA=0 leaves it out"
        )
    guess = Path(cpp_extension.CUDA_HOME or "")
    if not (guess / "include" / "cuda_runtime.h").exists():
        command = [str(guess / "bin" / "nvcc"), "--dryrun", "-E", "-x", "cu", os.devnull]
        steps = subprocess.run(command, capture_output=True, text=True).stderr
        if top := re.search(r"^#\$ TOP=(.+)", steps, re.MULTILINE):
            cpp_extension.CUDA_HOME = os.path.normpath(top[1])
    return Path(cpp_extension.CUDA_HOME or "")

"""Builds and runs the C++ checks beside this file."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
KERNELS = [CSRC / "cpu/isa.cpp", CSRC / "cpu/tiling.cpp", *CSRC.glob("cpu/kernels/*.cpp")]
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def build(folder, name, *more, compiler="c++"):
    subprocess.run([compiler, *FLAGS, HERE / f"{name}.cpp", *more, "-o", folder / name], check=True)
    return folder / name


def test_division_without_the_divider_is_exact(tmp_path):
    assert subprocess.run([build(tmp_path, "division_check")]).returncode == 0


def test_cuda_threads_reach_each_element_once(tmp_path):
    assert subprocess.run([build(tmp_path, "indexing_check")]).returncode == 0


@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_kernels_on_aarch64(tmp_path):
    program = build(tmp_path, "kernel_check", *KERNELS, "-static", compiler="aarch64-linux-gnu-g++")
    assert subprocess.check_output(["qemu-aarch64", program], text=True) == "portable\n"


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_older_processors_get_kernels_that_they_can_run(tmp_path):
    program = build(tmp_path, "kernel_check", *KERNELS)
    for processor, isa in (("core2duo", "portable\n"), ("Haswell", "avx2\n")):
        assert (
            subprocess.check_output(["qemu-x86_64", "-cpu", processor, program], text=True) == isa
        )

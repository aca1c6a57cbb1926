"""Builds and runs the C++ checks beside this file."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"]
SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def kernel_sources():
    cpu = CSRC / "kernels/cpu"
    registry = [CSRC / "kernels/registry.cpp", CSRC / "platform/cpu_features.cpp"]
    return [*registry, *sorted(cpu.rglob("*.cpp"))]


def kernel_objects():
    """The library's own objects where the checkout has built them, and otherwise the sources."""
    listing = ROOT / "build" / "objects.txt"
    if not listing.exists():
        return kernel_sources()
    names = tuple(str(source.relative_to(CSRC).with_suffix(".o")) for source in kernel_sources())
    return [ROOT / path for path in listing.read_text().splitlines() if path.endswith(names)]


def build(folder, name, *more, compiler="c++"):
    subprocess.run([compiler, *FLAGS, HERE / f"{name}.cpp", *more, "-o", folder / name], check=True)
    return folder / name


def test_division_without_the_divider_is_exact(tmp_path):
    assert subprocess.run([build(tmp_path, "division_check")]).returncode == 0


def test_cuda_threads_reach_each_element_once(tmp_path):
    assert subprocess.run([build(tmp_path, "indexing_check")]).returncode == 0


def build_attention_check(folder, *more, compiler="c++"):
    engine = [CSRC / f"engine/{name}.cpp" for name in ("attention", "kv_cache", "schedule")]
    flags = ["-std=c++20", "-pthread"]
    return build(folder, "attention_check", *flags, *engine, *more, compiler=compiler)


def test_layer_kernels(tmp_path):
    program = build(tmp_path, "layer_check", *SANITIZERS, *kernel_objects())
    assert subprocess.check_output([program], text=True).split()[-1] == "portable"


def test_attention_and_its_cache(tmp_path):
    program = build_attention_check(tmp_path, *SANITIZERS, *kernel_objects())
    assert subprocess.check_output([program, "25"], text=True).split()[-1] == "portable"


def check_kernels(folder, objects, emulator, expected, *flags, compiler="c++"):
    """`expected` has the instruction sets that each processor should find and pass."""
    names = ("kernel_check", "linear_check", "layer_check")
    programs = [build(folder, name, *objects, *flags, compiler=compiler) for name in names]
    for program in [*programs, build_attention_check(folder, *objects, *flags, compiler=compiler)]:
        for processor, isas in expected.items():
            output = subprocess.check_output([emulator, "-cpu", processor, program], text=True)
            assert output.split() == isas


@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_kernels_on_aarch64(tmp_path):
    compiler, sources = "aarch64-linux-gnu-g++", kernel_sources()
    objects = [tmp_path / f"{source.parent.name}_{source.stem}.o" for source in sources]
    for source, target in zip(sources, objects, strict=True):
        subprocess.run([compiler, *FLAGS, "-O1", "-c", source, "-o", target], check=True)
    # The first has no dot product.
    expected = {name: ["neon", "portable"] for name in ("cortex-a53", "neoverse-n1")}
    expected["max"] = ["i8mm", "neon", "portable"]
    check_kernels(tmp_path, objects, "qemu-aarch64", expected, "-static", compiler=compiler)


@needs("qemu-x86_64")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_older_processors_get_kernels_that_they_can_run(tmp_path):
    expected = {"core2duo": ["portable"], "Haswell": ["avx2", "portable"]}
    check_kernels(tmp_path, kernel_objects(), "qemu-x86_64", expected)

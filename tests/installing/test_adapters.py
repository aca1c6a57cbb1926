"""Choosing the adapter for a torch, and compiling one that the package lacks."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchq
from torchq_build import layout

ROOT = Path(torchq.__file__).parents[1]
OWN = torchq.library_path().parent.name
USE = """
import torch, torchq
x = torch.tensor([0.3, 40.0], requires_grad=True)
torch.ops.torchq.dequantize(torch.ops.torchq.quantize(x, 0.25), 0.25).sum().backward()
assert x.grad.tolist() == [1, 0]
model = torchq.quantize_model(torch.nn.Sequential(torch.nn.Linear(256, 256)).eval(), "int8")
rows = torch.randn(512, 256)
torch.testing.assert_close(torchq.fuse(model, rows)(rows), model(rows))
print(torchq.library_path())
"""


class Installed:
    """A copy of the two packages, with a cache of its own."""

    def __init__(self, folder):
        self.folder, self.cache = folder / "site packages", folder / "cache"
        for package in ("torchq", "torchq_build"):
            shutil.copytree(ROOT / package, self.folder / package)
        self.native = self.folder / "torchq" / layout.NATIVE

    def run(self, *command, **variables):
        environment = os.environ | {"XDG_CACHE_HOME": str(self.cache)} | variables
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )

    def python(self, code="import torchq; print(torchq.library_path())", as_torch=None):
        if as_torch:
            claims = f"torch.__version__ = type(torch.__version__)({as_torch[0]!r})"
            code = f"import torch; {claims}; torch.version.cuda = {as_torch[1]!r}; {code}"
        return self.run(sys.executable, "-c", code)


@pytest.fixture
def installed(tmp_path):
    return Installed(tmp_path)


@pytest.mark.parametrize(
    ("version", "cuda", "expected"),
    [
        ("2.13.0", None, "2.13.0"),
        ("2.14.1+cpu", None, "2.14.1"),
        ("2.14.1+cu130", "13.0", "2.14.1-cu13"),
        ("2.17.0.dev20270101+cpu", None, "2.17.0.dev20270101+cpu"),
        ("2.17.0a0+git1234567", None, "2.17.0a0+git1234567"),
    ],
)
def test_only_a_release_s_builds_share_an_adapter(version, cuda, expected):
    assert layout.adapter_name(version, cuda) == expected


@pytest.mark.parametrize(("cuda", "expected"), [("13.2", "2.90.0-cu13"), ("12.8", "2.90.0")])
def test_import_prefers_the_adapter_with_torch_s_cuda(installed, cuda, expected):
    for name in ("2.90.0", "2.90.0-cu13", "2.90.1"):
        shutil.copytree(installed.native / OWN, installed.native / name)
    found = installed.python(as_torch=("2.90.0+local", cuda)).stdout.strip()
    assert Path(found).parent == installed.native / expected


def test_the_error_s_one_command_makes_a_missing_adapter(installed):
    (installed.native / OWN).rename(installed.native / "2.0.1")
    *_, problem, command = installed.python().stderr.splitlines()
    assert f"no adapter for torch {torch.__version__} on this Python, only for 2.0.1" in problem

    before = sorted(installed.native.rglob("*"))
    made = installed.run(*shlex.split(command), CXXFLAGS="-O0")
    assert made.returncode == 0, made.stdout + made.stderr
    assert "kernels" not in made.stdout and sorted(installed.native.rglob("*")) == before
    used = installed.python(USE)
    assert Path(used.stdout.strip()).is_relative_to(installed.cache), used.stderr

    # It was made for that core, and must not be given another.
    with (installed.native / layout.library_file(layout.CORE)).open("ab") as core:
        core.write(b"\0")
    assert "no adapter for torch" in installed.python().stderr


def test_the_command_names_a_missing_compiler(installed):
    result = installed.run(sys.executable, "-m", "torchq_build", CXX="absent++")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("torchq: there is no compiler absent++")
    assert not list(installed.cache.rglob("_C*"))


def test_a_source_folder_says_that_it_hides_the_package(installed):
    shutil.rmtree(installed.native)
    assert "the source folder hides an installed torchq" in installed.python().stderr
    assert "has not been compiled" in installed.run(sys.executable, "-m", "torchq_build").stderr


def test_a_library_that_fails_to_load_says_how_to_mend_it(installed):
    (installed.native / layout.library_file(layout.CORE)).unlink()
    message = installed.python().stderr
    assert "libtorchq_core" in message and "--force-reinstall" in message


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ldd")
def test_the_core_needs_neither_torch_nor_python():
    core = ROOT / "torchq" / layout.NATIVE / layout.library_file(layout.CORE)
    report = subprocess.run(["ldd", "-r", core], capture_output=True, text=True, check=True)
    libraries = [line.split()[0] for line in report.stdout.splitlines()]
    assert "libstdc++.so.6" in libraries and "undefined" not in report.stdout + report.stderr
    assert not [name for name in libraries if any(s in name for s in ("torch", "c10", "python"))]

"""Importing the package: the choice of kernels, and builds that don't fit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ISAS

import torchq

PACKAGE = Path(torchq.__file__).parent


def run(folder=PACKAGE.parent, **environment):
    command = [sys.executable, "-c", "import torchq; print(torchq.cpu_isa())"]
    environment = {**os.environ, **environment}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "torchq")


@pytest.mark.parametrize(("forced", "expected"), [("", ISAS[0]), ("portable", "portable")])
def test_the_environment_can_force_an_instruction_set(forced, expected):
    assert run(TORCHQ_ISA=forced).stdout.strip() == expected


def test_an_unknown_instruction_set_lists_the_choices():
    assert f"({', '.join(ISAS)}), but got 'mmx'" in run(TORCHQ_ISA="mmx").stderr


def test_a_build_for_another_torch_says_how_to_mend_it(copy):
    (copy / "built_with.txt").write_text("2.0.1+cpu")
    message = run(copy.parent).stderr
    assert f"built against torch 2.0.1+cpu, but torch {torch.__version__}" in message
    assert "--force-reinstall" in message


def test_a_source_folder_says_that_it_hides_the_package(copy):
    (copy / "built_with.txt").unlink()
    assert "the source folder hides an installed torchq" in run(copy.parent).stderr


def test_a_library_that_fails_to_load_says_how_to_mend_it(copy):
    (copy / "libtorchq.so").unlink()
    message = run(copy.parent).stderr
    assert "libtorchq.so" in message and "--force-reinstall" in message


SKIPS = """
import pytest
@pytest.mark.parametrize("reason", [
    "needs a GPU", "needs torch 2.12", "needs an x86-64 CPU",
    "needs valgrind, for a CPU without VNNI", "needs some-program",
])
def test_it(reason): pytest.skip(reason)
@pytest.mark.skipif(True, reason="needs ['qemu-aarch64']")
def test_marked(): pass
@pytest.mark.xfail(reason="known")
def test_expected(): assert False
"""


def test_ci_refuses_to_skip_for_a_missing_program(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "--continue-on-collection-errors"]
    paths = os.pathsep.join(map(str, [Path(__file__).parent, PACKAGE.parent]))
    environment = os.environ | {"TORCHQ_TEST_STRICT": "1", "PYTHONPATH": paths}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "2 failed, 3 skipped, 1 xfailed, 2 errors" in result.stdout

"""The demo, and its exported model in a C++ program."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchq

pytestmark = [pytest.mark.xdist_group("examples"), pytest.mark.torchscript]
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    command = [sys.executable, "-m", "examples.digits", "--out", folder]
    return folder, subprocess.check_output(command, cwd=ROOT, text=True)


def test_the_2_bit_model_is_small_and_accurate(demo):
    rows = re.findall(r"(\w+) +([\d.]+)% +(\d+) kB", demo[1])
    (_, float_accuracy, float_size), (dtype, accuracy, size) = rows
    assert dtype == "int2" and torchq.cpu_isa() in demo[1]
    assert float(accuracy) > max(95, float(float_accuracy) - 2)
    assert int(size) < 0.2 * int(float_size)


def test_a_cpp_program_runs_it_without_python(demo):
    program, model = demo[0] / "run_model", demo[0] / "int2.pt"
    make = ["make", "-C", ROOT / "examples/cpp", f"PYTHON={sys.executable}", f"OUTPUT={program}"]
    subprocess.run(make, check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert "libpython" not in subprocess.check_output(["ldd", program], text=True)

    row = torch.rand(64)
    printed = subprocess.check_output([program, model, *map(str, row.tolist())], env={})
    expected = torch.jit.load(model)(row[None])[0].detach()
    torch.testing.assert_close(torch.tensor(list(map(float, printed.split()))), expected)

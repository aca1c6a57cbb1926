"""A forked child must find none of torchq's locks held, and must be able to start threads."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchq

ROOT = Path(torchq.__file__).parents[1]

FORK_WHILE_ALLOCATING = """
import ctypes, os, signal, threading
import torch, torchq

torch.set_num_threads(1)
weights = torch.ones(1 << 20, dtype=torch.uint8)
# torch's own copy_ takes a lock in its first call. This copy is too small to start a region.
torch.ops.torchq._resident_copy(weights[:8])
stalled, report = os.pipe()
ctypes.CDLL(None).stall_next_request(report)
builder = threading.Thread(target=torch.ops.torchq._resident_copy, args=(weights,))
builder.start()
signal.alarm(60)
os.read(stalled, 1)

child = os.fork()
signal.alarm(20 if child == 0 else 60)  # ends a process that hangs
assert torch.equal(torch.ops.torchq._resident_copy(weights), weights)
if child == 0:
    os._exit(0)
builder.join()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    """What became of each case of forking.py, which runs in a process with no threads so far."""
    script, folder = Path(__file__).with_name("forking.py"), tmp_path_factory.mktemp("forks")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    environment["OMP_NUM_THREADS"] = "2"
    printed = subprocess.check_output([sys.executable, script, folder], env=environment, text=True)
    return dict(line.split() for line in printed.splitlines())


@pytest.mark.parametrize("making", ["load", "from_pretrained", "quantize_model", "fuse"])
def test_a_child_runs_a_model_that_was_made_on_two_threads(forks, making):
    assert forks[making] == "passed"


@pytest.mark.parametrize("case", ["from_a_thread", "beside_a_busy_thread", "twice"])
def test_any_thread_or_child_can_fork(forks, case):
    assert forks[case] == "passed"


@pytest.mark.parametrize("case", ["late_with_a_dead_pool", "late_with_its_own_pool"])
def test_a_child_that_is_the_first_to_import_torchq_can_fork(forks, case):
    assert forks[case] == "passed"


def test_a_child_can_build_layers_if_another_thread_was_building_one(tmp_path):
    source, shim = Path(__file__).with_name("stall_madvise.cpp"), tmp_path / "stall.so"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", shim], check=True)
    exit_code = subprocess.check_output(
        [sys.executable, "-c", FORK_WHILE_ALLOCATING],
        cwd=ROOT,
        env={**os.environ, "LD_PRELOAD": str(shim)},
    )
    assert int(exit_code) == 0


def test_no_function_initializes_a_static_under_a_lock():
    """The compiler gives a guard to each function-local static that is not a constant."""
    libraries = list(ROOT.glob("torchq/_native/**/lib*.so"))
    assert len(libraries) >= 2
    symbols = subprocess.check_output(["nm", "--defined-only", *libraries], text=True)
    assert "torchq" in symbols
    # _ZGVZ is the mangled form of "guard variable for a static in the function".
    assert re.findall(r"_ZGVZ+N[KR]*6torchq\w+", symbols) == []

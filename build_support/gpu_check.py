"""Builds torchq for this machine's GPU, tests it and times it, and writes one log.

Each step is stopped after ten minutes, and a failure doesn't stop the steps after it.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

LOG = Path("build/gpu.log")
# This leaves time to stop a step within ten minutes. When interrupted, pytest prints its failures.
LIMIT = "timeout --signal=INT --kill-after=20 570"
PYTHON = shlex.quote(sys.executable)
# After one illegal access, all of a process's later tests fail too.
PYTEST = f"{PYTHON} -m pytest -q --tb=short --maxfail=50 --continue-on-collection-errors"
WORKERS = (
    f"-n {min(8, len(os.sched_getaffinity(0)))} --dist loadgroup" if find_spec("xdist") else ""
)
# Without torch's caching allocator, the sanitizer knows where each tensor ends. CUDA graphs need
# that allocator, so their tests are left out.
SANITIZER = (
    "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 TORCHQ_TEST_SEEDS=20 compute-sanitizer --error-exitcode 1"
)
SANITIZED = "-m 'not huge' --ignore tests/ops/test_cuda.py"
PRODUCTS = "tests/ops/test_linear.py"

STEPS = {
    "machine": f"sh -c {shlex.quote(f'nvidia-smi; nvcc --version; {PYTHON} -m pip list')}",
    # With no list of architectures, torch compiles for the cards that it sees.
    "build": f"env -u TORCH_CUDA_ARCH_LIST TORCHQ_CUDA=1 {PYTHON} setup.py -q build_ext --inplace",
    # Without this, every test that needs a GPU would be skipped, and its step would pass.
    "load": f"{PYTHON} -c 'import torch, torchq; torchq.quantize(torch.ones(1).cuda()).cpu()'",
    "ops": f"{PYTEST} {WORKERS} tests/ops",
    "layers": f"{PYTEST} {WORKERS} tests/tensor tests/nn",
    "models": f"{PYTEST} {WORKERS} --ignore tests/ops --ignore tests/tensor --ignore tests/nn",
    "memcheck-ops": f"{SANITIZER} {PYTEST} {SANITIZED} -k cuda tests/ops --ignore {PRODUCTS}",
    "memcheck-linear": f"{SANITIZER} {PYTEST} -k cuda {PRODUCTS}",
    "racecheck": f"{SANITIZER} --tool racecheck {PYTEST} -k 'cuda and 16_bit' {PRODUCTS}",
    "time-ops": f"{PYTHON} -m benchmarks.ops.cuda",
    "time-linear": f"{PYTHON} -m benchmarks.nn.linear_cuda",
}


def record(text: str) -> None:
    print(text, flush=True)
    with LOG.open("a") as log:
        print(text, file=log)


def run(name: str) -> bool:
    """Runs one step with its output in the log, and returns whether it passed."""
    record(f"== {name}: {STEPS[name]}")
    start = time.monotonic()
    with LOG.open("a") as log:
        command = shlex.split(f"{LIMIT} {STEPS[name]}")
        status = subprocess.run(command, stdout=log, stderr=log).returncode
    outcome = {0: "passed", 124: "ran out of time"}.get(status, f"failed with status {status}")
    record(f"== {name} {outcome}, in {time.monotonic() - start:.0f} s")
    return status == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)} (default: all)")
    chosen = parser.parse_args().steps
    if unknown := set(chosen) - set(STEPS):
        parser.error(f"there is no step {', '.join(sorted(unknown))}")
    LOG.parent.mkdir(exist_ok=True)
    if not chosen:
        LOG.write_text("")
    failed = [name for name in chosen or STEPS if not run(name)]
    record(f"These failed: {', '.join(failed)}." if failed else "Every step passed.")
    print(f"The log is {LOG}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

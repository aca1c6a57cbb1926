"""Builds torchq for this machine's GPU, tests it and times it, with the packages that are here.

It installs nothing and needs no network. The log is written as it goes.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from gpu_tests import Run

ROOT = Path(__file__).resolve().parents[1]
STEPS = "build", "tests", "memcheck", "racecheck", "time-ops", "time-linear"
# Nothing runs without these. The lack of any other only leaves some tests out.
ESSENTIAL = "torch", "numpy", "safetensors", "tqdm", "setuptools", "pytest"
GIB_FOR_A_PROCESS = 4
DESCRIBE_CARD = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU.")
card = torch.cuda.get_device_properties(0)
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, {card.name}, "
      f"capability {card.major}.{card.minor}, {card.total_memory >> 30} GiB")
"""
Record = Callable[[str], None]


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def check_packages(record: Record) -> tuple[list[str], list[str]]:
    """Returns the packages that are missing, and those older than the project declares."""
    declared = (ROOT / "pyproject.toml").read_text()
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', declared))
    missing, outdated = [], []
    for name in dict.fromkeys([*ESSENTIAL, *floors]):
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            missing.append(name)
            record(f"{name} is missing.")
        else:
            if numbers(version) < numbers(floors.get(name, "")):
                outdated.append(name)
                record(f"{name} {version} is too old: torchq supports {floors[name]} or newer.")
    return missing, outdated


def run_command(record: Record, *arguments: str, **variables: str) -> bool:
    """Runs Python, and records each line as it is printed."""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout:
                record(line.rstrip("\n"))
        except KeyboardInterrupt:
            process.terminate()
            raise
    return process.returncode == 0


def run_step(name: str, record: Record, jobs: int, outdated: list[str]) -> bool:
    if name == "build":
        # With no list of architectures, torch compiles for the cards that it sees.
        build = "setup.py", "-q", "build_ext", "--inplace"
        return run_command(record, *build, TORCHQ_CUDA="1", TORCH_CUDA_ARCH_LIST="")
    if name == "tests":
        return Run(record, jobs, outdated).run()
    if name == "time-ops":
        return run_command(record, "-m", "benchmarks.ops.cuda")
    if name == "time-linear":
        return run_command(record, "-m", "benchmarks.nn.linear_cuda")
    if not shutil.which("compute-sanitizer"):
        record("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
        return False
    # Without torch's caching allocator, the sanitizer knows where each tensor ends. CUDA graphs
    # need that allocator, so their tests are left out.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TORCHQ_TEST_SEEDS": "20"}
    sanitizer = "compute-sanitizer", "--tool", name, "--error-exitcode", "99"
    run = Run(record, jobs, outdated, sanitizer, variables, seconds=540)
    if name == "racecheck":
        return run.run("tests/ops/test_linear.py", "-k", "16_bit")
    return run.run("tests/ops", "-m", "cuda and not huge", "--ignore", "tests/ops/test_cuda.py")


def check(steps: list[str], record: Record, jobs: int | None) -> bool:
    missing, outdated = check_packages(record)
    if needed := [name for name in ESSENTIAL if name in missing] + ["torch"] * (
        "torch" in outdated
    ):
        record(f"Nothing can run until you install or upgrade {', '.join(needed)}.")
        return False
    card = subprocess.run([sys.executable, "-c", DESCRIBE_CARD], capture_output=True, text=True)
    record((card.stdout + card.stderr).strip())
    if card.returncode != 0:
        return False
    room = int(re.findall(r"(\d+) GiB", card.stdout)[-1]) // GIB_FOR_A_PROCESS
    jobs = jobs or max(1, min(len(os.sched_getaffinity(0)), room))
    failed = []
    for name in steps:
        record(f"== {name}")
        start = time.monotonic()
        passed = run_step(name, record, jobs, outdated)
        record(f"== {name} {'passed' if passed else 'failed'}, in {time.monotonic() - start:.0f} s")
        failed += [name] * (not passed)
        if failed == ["build"]:
            break
    record(f"These steps failed: {', '.join(failed)}." if failed else "Every step passed.")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument(
        "--log", type=Path, default=ROOT / "build/gpu.log", help="the file to write"
    )
    parser.add_argument("--jobs", type=int, help="how many processes of tests run at once")
    options = parser.parse_intermixed_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {', '.join(map(repr, sorted(unknown)))}")
    if options.jobs is not None and options.jobs < 1:
        parser.error(f"--jobs must be at least 1, but is {options.jobs}")
    path = options.log.absolute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        log = path.open("w")
    except OSError as error:
        parser.error(f"can't write the log: {error}")

    def record(text: str) -> None:
        print(text, file=log, flush=True)
        print(text, flush=True)

    # A run that is stopped for taking too long still says what it found.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.chdir(ROOT)
    steps = [name for name in STEPS if name in (options.steps or STEPS)]
    with log:
        try:
            passed = check(steps, record, options.jobs)
        except KeyboardInterrupt:
            record("The check was stopped before its end.")
            passed = False
    print(f"The log is {path}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

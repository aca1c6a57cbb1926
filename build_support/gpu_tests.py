"""Runs the tests that have the marker `cuda`, most basic first, in many short processes.

An illegal access spoils its whole process. So that process ends, and another takes over its tests.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

import gpu_worker

_OPS = "values shapes properties offsets range requantize levels block_formats stochastic"
_OPS += " gradients overloads linear linear_gradients convolution cuda"
# Each relies on those before it. Any other file comes last.
ORDER = [f"tests/ops/test_{name}.py" for name in _OPS.split()]
ORDER += [f"tests/{name}/" for name in ("ops", "tensor", "nn", "models", "calibration", "training")]
TESTS_IN_A_PROCESS = 80
PYTEST = ["-q", "--no-summary", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
# The first makes the tests fail if there is no GPU, where they would be skipped.
ENVIRONMENT = {"TORCHQ_TEST_CUDA": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def file_of(test: str) -> str:
    return test.partition("::")[0]


def function_of(test: str) -> str:
    return test.partition("[")[0]


def rank(test: str) -> int:
    return next((i for i, start in enumerate(ORDER) if test.startswith(start)), len(ORDER))


def batches(tests: list[str]) -> Iterator[list[str]]:
    for _, group in groupby(sorted(tests, key=rank), file_of):
        in_file = list(group)
        for start in range(0, len(in_file), TESTS_IN_A_PROCESS):
            yield in_file[start : start + TESTS_IN_A_PROCESS]


def cuda_tests_in(file: str) -> list[str]:
    """Reads the names from a file that can't be imported, by the rules of tests/conftest.py."""
    try:
        module = ast.parse(Path(file).read_text())
    except (OSError, SyntaxError):
        return [file]
    sign = re.compile(r"\b(device|kernels|needs_cuda|ON_CUDA)\b")

    def needs_a_gpu(node: ast.AST) -> bool:
        parts = [*getattr(node, "decorator_list", ())]
        parts += [part for part in ast.walk(node) if isinstance(part, ast.arg)]
        return any(sign.search(ast.unparse(part)) for part in parts)

    tests = (node for node in module.body if getattr(node, "name", "").lower().startswith("test"))
    return [f"{file}::{node.name}" for node in tests if needs_a_gpu(node)]


@dataclass
class Run:
    """One run of some tests. `outcomes` says what became of each, other than passing."""

    record: Callable[[str], None]
    jobs: int
    outdated: Sequence[str] = ()
    wrapper: Sequence[str] = ()  # a program that runs each process, such as a sanitizer
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 180  # for one test

    def __post_init__(self) -> None:
        self.passed = 0
        self.outcomes: dict[str, str] = {}
        self._explained: set[str] = set()
        self._processes: list[subprocess.Popen[str]] = []
        self._stopped = False
        self._lock = threading.Lock()

    def run(self, *selection: str) -> bool:
        """Takes pytest's arguments, and returns whether some test passed and none failed."""
        tests = self.collect(*selection)
        self.record(f"Running {len(tests)} tests, in {self.jobs} processes at a time.")
        self.outcomes |= dict.fromkeys(tests, "not run")
        pool = ThreadPoolExecutor(self.jobs)
        try:
            list(pool.map(self._run_batch, batches(tests)))
        finally:
            with self._lock:
                self._stopped = True
                for process in self._processes:
                    process.kill()
            pool.shutdown(cancel_futures=True)
            self._summarize()
        return self.passed > 0 and not {"failed", "not run"} & set(self.outcomes.values())

    def collect(self, *selection: str) -> list[str]:
        tests, others = [], []
        arguments = ["--collect-only", "-q", "-m", "cuda", *selection]
        for event, test, text, lacks in self._events(None, arguments):
            if event == "found":
                tests.append(test)
            elif event == "failed" and not (names := cuda_tests_in(test)):
                others.append(Path(test).name)
            elif event == "failed" and lacks:
                self.outcomes |= dict.fromkeys(names, f"left out, for want of {lacks}")
            elif event == "failed":
                self._fail(test, text)
            elif event == "exited" and not tests:
                self._fail("collection", text)
        if others:
            self.record(f"These can't be imported, but have no CUDA test: {', '.join(others)}.")
        return tests

    def _run_batch(self, tests: list[str]) -> None:
        while tests and not self._stopped:
            current, started = None, set()
            for event, test, text, lacks in self._events(tests, [file_of(tests[0])]):
                if event == "started":
                    current = test
                    started.add(test)
                elif event == "skipped":
                    self.outcomes[test] = f"skipped ({text})"
                elif event == "failed" and lacks:
                    self.outcomes[test] = f"left out, for want of {lacks}"
                elif event == "failed":
                    self._fail(test, text)
                elif event == "ended":
                    current = None
                    self._pass(test)
                elif self._stopped or self.outcomes.get(current) == "failed":
                    pass
                elif current or not started or test not in ("0", "1"):
                    culprit = current or file_of(tests[0])
                    self._fail(culprit, f"{text}\nThe process ended with status {test}.")
            if current is None:
                return
            # The function's other cases would most likely end a process each.
            tests = [
                t for t in tests if t not in started and function_of(t) != function_of(current)
            ]

    def _events(self, tests: list[str] | None, arguments: list[str]) -> Iterator[list[str]]:
        """Starts a worker. Its last event is "exited", with its status and what else it printed."""
        threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self.jobs))}
        with tempfile.NamedTemporaryFile("w") as orders:
            json.dump({"tests": tests, "seconds": self.seconds, "outdated": self.outdated}, orders)
            orders.flush()
            worker = [sys.executable, gpu_worker.__file__, orders.name, *PYTEST, *arguments]
            with self._lock:
                if self._stopped:
                    return
                process = subprocess.Popen(
                    [*(self.wrapper if tests else ()), *worker],
                    env=os.environ | ENVIRONMENT | threads | self.environment,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                    errors="replace",
                )
                self._processes.append(process)
            printed = []
            with process:
                for line in process.stdout:
                    if line.startswith(gpu_worker.PREFIX):
                        yield json.loads(line.removeprefix(gpu_worker.PREFIX))
                    elif line.strip(" .sFE\n"):  # which are pytest's marks of progress
                        printed.append(line)
        yield ["exited", str(process.returncode), "".join(printed[:200]), ""]

    def _pass(self, test: str) -> None:
        with self._lock:
            if self.outcomes[test] == "not run":
                del self.outcomes[test]
                self.passed += 1

    def _fail(self, test: str, text: str) -> None:
        """Gives the whole story for a function's first failure, and one line for its others."""
        with self._lock:
            self.outcomes[test] = "failed"
            errors = re.findall(r"^E +(.*)", text, re.MULTILINE)
            if errors and function_of(test) in self._explained:
                self.record(f"FAILED {test}: {errors[0][:200]}")
            else:
                self.record(f"FAILED {test}\n{text}\n")
            self._explained.add(function_of(test))

    def _summarize(self) -> None:
        functions: dict[str, Counter[str]] = defaultdict(Counter)
        for test, outcome in self.outcomes.items():
            functions[outcome][function_of(test)] += 1
        # Failures come last, most basic last of all, since the end is what is always seen.
        for outcome in sorted(functions, key=lambda outcome: outcome == "failed"):
            self.record(f"These were {outcome}:" if outcome != "failed" else "These failed:")
            for name in sorted(functions[outcome], key=rank, reverse=True):
                self.record(f"  {name} ({functions[outcome][name]})")
        counts = (f", {sum(names.values())} {outcome}" for outcome, names in functions.items())
        self.record(f"{self.passed} passed{''.join(counts)}.")

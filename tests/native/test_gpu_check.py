"""`make gpu`, on small trees of tests that stand for the real ones, and on the real selection."""

import ast
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, ROOT / "build_support/gpu_check.py"]
HEADER = "import os, time, pytest\npytestmark = pytest.mark.cuda\n"
PASSES = "def test_passes(device): pass\n"


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "build_support")
    return importlib.import_module("gpu_check")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Writes files of tests, each under a header that marks them all."""
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = cuda\n")
    (tmp_path / "conftest.py").write_text("import pytest\n@pytest.fixture\ndef device(): pass\n")
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "tests" / name).write_text(HEADER + text)

    return write


def run(tools, **options):
    lines = []
    passed = tools.Run(lines.append, jobs=1, **options).run()
    return passed, "\n".join(lines)


def test_the_most_basic_tests_run_first_and_no_cpu_test_runs(tools, tree):
    noting = "def test_it(device): open('order', 'a').write(__name__ + ' ')\n"
    names = "cli/test_a.py", "nn/test_b.py", "ops/test_linear.py", "ops/test_values.py"
    tree(dict.fromkeys(names, noting) | {"test_cpu.py": f"pytestmark = []\n{noting}"})
    passed, printed = run(tools)
    assert passed and printed.endswith("4 passed.")
    assert Path("order").read_text().split() == ["test_values", "test_linear", "test_b", "test_a"]


SPOILING = """
spoiled = False
@pytest.mark.parametrize("case", range(3))
def test_spoils(device, case):
    global spoiled
    spoiled = True
    {}
def test_follows(device): assert not spoiled
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise RuntimeError('CUDA error: an illegal memory access')", "illegal memory access"),
        ("os.abort()", "ended with status -6"),
        ("time.sleep(600)", "Timeout"),
    ],
)
def test_a_fault_hides_no_other_function(tools, tree, fault, cause):
    tree({"test_a.py": SPOILING.format(fault)})
    passed, printed = run(tools, seconds=5 if "sleep" in fault else 180)
    assert not passed and printed.endswith(("1 failed, 2 not run.", "2 not run, 1 failed."))
    assert "\n1 passed, " in printed
    assert cause in printed.partition("FAILED tests/test_a.py::test_spoils[0]")[2]


def test_a_function_explains_its_first_failure_and_names_the_others(tools, tree):
    tree({"test_a.py": "@pytest.mark.parametrize('n', [1, 2])\ndef test_it(n): assert n == 0"})
    passed, printed = run(tools)
    assert not passed and printed.count("in test_it") == 1
    assert "FAILED tests/test_a.py::test_it[2]: assert 2 == 0\n" in printed


def test_a_missing_or_old_package_names_the_tests_that_it_leaves_out(tools, tree):
    tree(
        {
            "test_a.py": f"import absent.part\n{PASSES}def test_on_the_cpu(): pass",
            "test_b.py": f"{PASSES}def test_late(device): import absent",
            "test_c.py": f"from json import newer_name\n{PASSES}",
            "test_d.py": "import absent\ndef test_on_the_cpu(): pass",
            "test_e.py": "def test_it(device): pytest.skip('needs two cards')",
        }
    )
    passed, printed = run(tools, outdated=["json"])
    assert passed and "but have no CUDA test: test_d.py." in printed
    both = "  tests/test_a.py::test_passes (1)\n  tests/test_b.py::test_late (1)\n"
    assert f"for want of absent:\n{both}" in printed
    assert "for want of json:\n  tests/test_c.py::test_passes (1)\n" in printed
    assert "skipped (needs two cards):\n  tests/test_e.py::test_it (1)\n" in printed


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"test_a.py": f"1 / 0\n{PASSES}", "test_b.py": PASSES}, "ZeroDivisionError"),
        ({"conftest.py": "raise ImportError('no library')", "test_b.py": PASSES}, "no library"),
        ({"test_a.py": ""}, "0 passed"),
    ],
)
def test_tests_that_cant_be_found_are_a_failure(tools, tree, files, cause):
    tree(files)
    passed, printed = run(tools)
    assert not passed and cause in printed


def test_a_sanitizers_complaint_fails_tests_that_passed(tools, tree):
    tree({"test_a.py": PASSES})
    passed, printed = run(tools, wrapper=["sh", "-c", '"$@"; echo Invalid write; exit 99', "sh"])
    assert not passed and "Invalid write" in printed


def test_packages_are_checked_against_the_declared_floors(tools, monkeypatch):
    def version(name):
        if name == "gguf":
            raise tools.metadata.PackageNotFoundError(name)
        return {"transformers": "5.9.0", "torch": "2.11.0+cu130"}.get(name, "100.0")

    monkeypatch.setattr(tools.metadata, "version", version)
    lines = []
    assert tools.check_packages(lines.append) == (["gguf"], ["transformers"])
    assert "gguf is missing." in lines and "transformers 5.9.0 is too old" in " ".join(lines)


def start_on_a_false_card(folder, tests, *arguments):
    """Runs a copy of the command, with a `torch` that only describes a card."""
    (folder / "build_support").mkdir()
    for file in [*ROOT.glob("build_support/*.py"), ROOT / "pyproject.toml"]:
        (folder / file.relative_to(ROOT)).write_text(file.read_text())
    (folder / "setup.py").write_text("import os; print('built with', os.environ['TORCHQ_CUDA'])")
    (folder / "torch.py").write_text(
        "from unittest.mock import Mock\n__version__, cuda = '2.11.0', Mock()\n"
        "cuda.get_device_properties().total_memory = 8 << 30\n"
    )
    (folder / "tests").mkdir()
    (folder / "tests/test_a.py").write_text(HEADER + tests)
    command = [sys.executable, folder / "build_support/gpu_check.py", *arguments]
    return subprocess.Popen(command, cwd=folder / "tests", stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("body", "status"), [("pass", 0), ("assert False", 1)])
def test_the_command_builds_then_tests_and_logs_where_it_is_told(tmp_path, body, status):
    arguments = "tests", "build", "--log", "out/my.log"
    process = start_on_a_false_card(tmp_path, f"def test_it(): {body}", *arguments)
    printed = process.communicate()[0]
    log = (tmp_path / "tests/out/my.log").read_text()
    assert process.returncode == status and printed.startswith(log)
    assert log.index("built with 1") < log.index("Running 1 tests")
    assert log.endswith("These steps failed: tests.\n" if status else "Every step passed.\n")


def test_a_failure_is_printed_at_once_and_a_stopped_run_sums_up(tmp_path):
    tests = "def test_fails(): assert False\ndef test_waits(): time.sleep(600)"
    with start_on_a_false_card(tmp_path, tests, "tests") as process:
        next(line for line in process.stdout if line.startswith("FAILED"))
        process.send_signal(signal.SIGTERM)
        rest = process.stdout.read()
    assert process.returncode == 1 and "0 passed, 1 failed, 1 not run." in rest
    assert "stopped before its end" in (tmp_path / "build/gpu.log").read_text()


def test_without_a_card_it_says_so_and_builds_nothing(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([*COMMAND, "--log", tmp_path / "log"], env=environment)
    assert result.returncode == 1 and (tmp_path / "log").read_text().endswith("sees no GPU.\n")


SAMPLE = """
import pytest
from support import ON_CUDA
def test_device(device): pass
def test_kernels(kernels): pass
@pytest.fixture
def placed(device): pass
def test_indirect(placed): pass
@pytest.mark.skipif(not ON_CUDA, reason="needs a GPU")
class TestClass:
    def test_inside(self): pass
def test_cpu(): pass
"""


def test_the_marker_selects_each_kind_of_cuda_test_with_only_torch_installed(tools, tree):
    for name in ("conftest", "support", "reference", "level_reference"):
        Path(f"{name}.py").write_text((ROOT / f"tests/{name}.py").read_text())
    absent = ["xxhash", "transformers", "accelerate", "peft", "gguf", "onnx", "matplotlib"]
    blocking = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    blocking += "import importlib.metadata as m; real = m.version\n"
    blocking += f"m.version = lambda name: real('absent' if name in {absent} else name)\n"
    Path("conftest.py").write_text(blocking + Path("conftest.py").read_text())
    Path("test_sample.py").write_text(SAMPLE)
    found = tools.Run(print, jobs=1, environment={"PYTHONPATH": str(ROOT)}).collect()
    names = "device[cuda]", "kernels[cuda]", "indirect[cuda]"
    expected = [*(f"test_{name}" for name in names), "TestClass::test_inside"]
    assert found == [f"test_sample.py::{name}" for name in expected]


def escapes_in(source):
    """Finds where a file asks whether there is a GPU, other than in a skip that names one.

    Any other test that uses a GPU fails without one, unless it has a fixture of conftest.py.
    """

    def visit(node):
        name = ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""
        if name.endswith(("ON_CUDA", "DEVICES", "cuda.is_available", "cuda.device_count")):
            yield node.lineno
        is_skip = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "skipif"
        if not (is_skip and any("GPU" in ast.unparse(k.value) for k in node.keywords)):
            for child in ast.iter_child_nodes(node):
                yield from visit(child)

    return list(visit(ast.parse(source)))


def test_no_cuda_test_escapes_the_marker():
    assert escapes_in(SAMPLE) == []
    assert escapes_in("if torch.cuda.is_available(): pass\nskipif(ON_CUDA, reason='no')") == [1, 2]
    texts = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob("tests/**/*.py")}
    asking = [
        str(name)
        for name, text in texts.items()
        if "cuda" in text.lower() or "DEVICES" in text
        if escapes_in(text)
    ]
    assert sorted(asking) == ["tests/conftest.py", "tests/support.py"]

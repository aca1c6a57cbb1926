"""The build backend finds the user's torch through each installer's isolation."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from torchq_build.releases import OLDEST_TORCH, RELEASES

ROOT = Path(__file__).parents[2]
PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
FIND = "import backend; print(backend.get_requires_for_build_wheel() or __import__('torch').OWNER)"
FETCHED = str([f"torch>={OLDEST_TORCH}"])


def environment(folder, has_torch=True):
    venv.create(folder, symlinks=True)
    if has_torch:
        (folder / PACKAGES / "torch.py").write_text(f"OWNER = {folder.name!r}")
    return folder


def add_tools(folder):
    folder.mkdir(exist_ok=True)
    (folder / "setuptools").mkdir()
    (folder / "setuptools/__init__.py").touch()
    (folder / "setuptools/build_meta.py").write_text("def __getattr__(name): return None")
    return folder


def torch_found_by(prefix, active=(), shell_folder="/", tools=()):
    variables = {
        "PATH": os.pathsep.join(str(each / "bin") for each in (prefix, *active)),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "build_support", *tools])),
        "PWD": str(shell_folder),
    }
    command = [prefix / "bin/python", "-c", FIND]
    return subprocess.check_output(command, env=variables, text=True).strip()


@pytest.mark.parametrize(("has_torch", "expected"), [(True, "own"), (False, FETCHED)])
def test_pip_s_build_takes_its_own_interpreter_s_torch_or_none(tmp_path, has_torch, expected):
    own, other = environment(tmp_path / "own", has_torch), environment(tmp_path / "other")
    tools = add_tools(tmp_path / "tools")
    hiding = "import sys; sys.path[:] = [p for p in sys.path if not p.endswith('site-packages')]"
    (tools / "sitecustomize.py").write_text(hiding)
    assert torch_found_by(own, [other], tools=[tools]) == expected


def test_uv_s_build_takes_the_active_environment_s_torch_or_the_folder_s(tmp_path):
    build = environment(tmp_path / "build", has_torch=False)
    add_tools(build / PACKAGES)
    environment(tmp_path / ".venv")
    assert torch_found_by(build, [environment(tmp_path / "active")], tmp_path) == "active"
    assert torch_found_by(build, [], tmp_path) == ".venv"
    assert torch_found_by(build, [environment(tmp_path / "empty", False)], tmp_path) == FETCHED


def test_the_wheel_starts_at_the_oldest_torch_that_is_declared():
    assert f'"torch>={OLDEST_TORCH}"' in (ROOT / "pyproject.toml").read_text()
    assert next(iter(RELEASES)) == f"{OLDEST_TORCH}.0"

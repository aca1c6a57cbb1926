"""Setuptools' build backend, made to compile against the torch that the user already has.

An installer hides the user's packages from a build, which would then fetch the newest torch and
make an adapter for that. This backend puts them back, behind the build's own tools.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import setuptools
from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _users_interpreter() -> str:
    """Returns the interpreter that most likely has the user's packages.

    pip runs the build in that very one. uv makes a virtual environment for the build's tools, and
    installs in the one that was active, or else in the working folder's, or else in the system's.
    """
    if not Path(setuptools.__file__).is_relative_to(sys.prefix):
        return sys.executable
    prefixes = [Path(folder).parent for folder in os.get_exec_path()]
    prefixes.append(Path(os.environ.get("PWD", ""), ".venv"))
    active = [p for p in prefixes if (p / "pyvenv.cfg").exists() and not p.samefile(sys.prefix)]
    return str(Path(active[0] if active else sys.base_prefix, "bin", "python3"))


def _import_path_of(interpreter: str) -> list[str]:
    """Returns nothing for another version of Python, whose packages this one can't import."""
    script = "import json, sys; print(json.dumps([sys.implementation.cache_tag, sys.path[1:]]))"
    # -E drops the environment variables by which pip isolates this process.
    printed = subprocess.check_output([interpreter, "-E", "-c", script])
    version, path = json.loads(printed.splitlines()[-1])
    return path if version == sys.implementation.cache_tag else []


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel

if not importlib.util.find_spec("torch") and os.path.exists(_interpreter := _users_interpreter()):
    sys.path.extend(entry for entry in _import_path_of(_interpreter) if entry not in sys.path)

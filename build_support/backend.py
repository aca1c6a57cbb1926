"""Setuptools' build backend, made to compile against the torch that the user already has.

pip hides the user's packages from a build and would fetch the newest torch instead, whose C++
interface differs. This backend puts them back, behind the build's own tools.
"""

import importlib.util
import json
import subprocess
import sys
from typing import Any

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


def _users_import_path() -> list[str]:
    # -E drops the environment variables by which pip isolates this process.
    command = [sys.executable, "-E", "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel

if not importlib.util.find_spec("torch"):
    sys.path.extend(entry for entry in _users_import_path() if entry not in sys.path)

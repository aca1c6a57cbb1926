"""Compiles the library's C++ and CUDA sources with ninja.

Parsing torch's headers takes longer than compiling most of the files that include them. So several
files can be compiled together as one *unit*, from a generated source that includes each of them.
Files in one unit share their anonymous namespaces, so they can't reuse a private name.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# ninja prints each step's description, and shows its command only if it fails.
RULE = """\
rule compile
  command = $compiler -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = Compiling $name
"""


class Unit(NamedTuple):
    name: str  # the object's path in the build folder, without its suffix
    sources: list[Path]
    compiler: list[str]  # the program and its flags

    def object_in(self, folder: Path) -> Path:
        return folder / f"{self.name}.o"


def compile_units(units: list[Unit], folder: Path) -> None:
    """Brings the units' objects up to date. They start in the order given."""
    steps = [_build_step(unit, folder) for unit in units]
    _write_if_changed(folder / "build.ninja", "\n".join([RULE, *steps]))
    jobs = os.environ.get("MAX_JOBS", "")
    # More compilers than cores would delay the longest units, which decide when the build ends.
    jobs = jobs if jobs.isdigit() else str(_core_count())
    sys.stdout.flush()
    if subprocess.run([_find_ninja(), "-j", jobs], cwd=folder).returncode != 0:
        sys.exit("torchq failed to compile; the compiler's messages are above")


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _build_step(unit: Unit, folder: Path) -> str:
    source = unit.sources[0]
    if len(unit.sources) > 1:
        source = folder / f"{unit.name}.cpp"
        includes = [f'#include "{path.resolve()}"\n' for path in unit.sources]
        _write_if_changed(source, "".join(includes))
    return (
        f"build {_escape(unit.name)}.o: compile {_escape(str(source.resolve()))}\n"
        f"  compiler = {_escape(shlex.join(unit.compiler))}\n"
        f"  name = {_escape(unit.name)}\n"
    )


def _escape(text: str) -> str:
    return text.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _write_if_changed(path: Path, text: str) -> None:
    """Leaves an unchanged file alone, because a newer time would make ninja compile it again."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def _find_ninja() -> str:
    # A virtual environment that has not been activated is not on the PATH.
    ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    return ninja or sys.exit("torchq needs ninja to build: python -m pip install ninja")

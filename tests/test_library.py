"""Importing the package: the choice of kernels, and other systems."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ISAS

import torchq
from torchq import _platform

PACKAGE = Path(torchq.__file__).parent


def run(**environment):
    command = [sys.executable, "-c", "import torchq; print(torchq.cpu_isa())"]
    environment = {**os.environ, **environment}
    return subprocess.run(
        command, cwd=PACKAGE.parent, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(("forced", "expected"), [("", ISAS[0]), ("portable", "portable")])
def test_the_environment_can_force_an_instruction_set(forced, expected):
    assert run(TORCHQ_ISA=forced).stdout.strip() == expected


def test_an_unknown_instruction_set_lists_the_choices():
    assert f"({', '.join(ISAS)}), but got 'mmx'" in run(TORCHQ_ISA="mmx").stderr


# What Windows' Python lacks, taken away once torch has loaded.
AS_ON_WINDOWS = """
import ctypes, mmap, os, signal, sys, torch, torch.distributed.tensor, torch._dynamo
for name in "chown fchmod fork fstatvfs getuid posix_fallocate pread sched_getaffinity \
    register_at_fork statvfs sysconf uname".split():
    delattr(os, name)
del signal.SIGHUP, signal.SIGKILL, mmap.MAP_SHARED, mmap.PROT_READ, mmap.MADV_DONTNEED
ctypes.CDLL = None
sys.modules.update(dict.fromkeys("fcntl grp pwd resource termios".split()))
import torchq
"""


def test_importing_asks_nothing_that_windows_lacks():
    subprocess.run([sys.executable, "-c", AS_ON_WINDOWS], cwd=PACKAGE.parent, check=True)


def test_only_the_platform_modules_name_what_is_particular_to_linux():
    particular = re.compile(
        r"/proc/|/sys/|\bmadvise|MADV_|fallocate|malloc_trim|affinity|CDLL|getauxval|syscall"
        r"|<malloc\.h>|<sys/|__linux__|__APPLE__|sys\.platform"
    )
    files = [*PACKAGE.rglob("*.py"), *Path(__file__).parents[1].glob("csrc/**/*.*")]
    found = {file for file in files if particular.search(file.read_text())}
    assert {f.name if f.suffix == ".py" else f.parent.name for f in found} == {
        "_platform.py",
        "platform",
    }


@pytest.mark.parametrize("is_macos", [sys.platform == "darwin", True])
def test_space_that_the_disk_lacks_is_refused(tmp_path, monkeypatch, is_macos):
    monkeypatch.setattr(_platform, "_IS_MACOS", is_macos)
    with (tmp_path / "file").open("wb") as file:
        _platform.reserve_space(file, 1000)
        with pytest.raises(OSError, match=r"No space|too large"):
            _platform.reserve_space(file, 1 << 62)


SKIPS = """
import pytest
@pytest.mark.parametrize("reason", [
    "needs a GPU", "needs torch 2.12", "needs an x86-64 CPU",
    "needs valgrind, for a CPU without VNNI", "needs some-program",
])
def test_it(reason): pytest.skip(reason)
@pytest.mark.skipif(True, reason="needs ['qemu-aarch64']")
def test_marked(): pass
@pytest.mark.xfail(reason="known")
def test_expected(): assert False
"""


def test_ci_refuses_to_skip_for_a_missing_program(tmp_path):
    (tmp_path / "test_skips.py").write_text(SKIPS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "--continue-on-collection-errors"]
    paths = os.pathsep.join(map(str, [Path(__file__).parent, PACKAGE.parent]))
    environment = os.environ | {"TORCHQ_TEST_STRICT": "1", "PYTHONPATH": paths}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "2 failed, 3 skipped, 1 xfailed, 2 errors" in result.stdout

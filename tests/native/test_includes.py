"""What the C++ files include: only the layers below them, and torch only in csrc/torch."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
# From the bottom up, as docs/architecture.md draws them. Folders of one layer don't share code.
LAYERS = [
    ["core"],
    ["platform"],
    ["kernels/cpu", "kernels/cuda"],
    ["kernels"],
    ["engine"],
    ["generation"],
    ["torch/compat"],
    ["torch/ops"],
    ["torch/autograd", "torch/cpu", "torch/cuda"],
    ["torch/bindings"],
]
LEVELS = {folder: level for level, layer in enumerate(LAYERS) for folder in layer}
TORCHS = re.compile(r"(ATen|c10|caffe2|torch|pybind11)/|Python\.h")


def folder_of(name):
    return max((folder for folder in LEVELS if name.startswith(f"{folder}/")), key=len, default="")


def faults_in(root):
    for path in sorted(path for path in root.rglob("*") if path.is_file()):
        name = str(path.relative_to(root))
        if not (own := folder_of(name)):
            yield f"{name} is in no layer"
            continue
        for header in re.findall(r'^\s*#\s*include\s*[<"](.+)[>"]', path.read_text(), re.M):
            if ".." not in header and (root / header).exists():
                other = folder_of(header)
                is_allowed = other == own or LEVELS[other] < LEVELS[own]
            elif TORCHS.match(header):
                is_allowed = own.startswith("torch/")
            else:
                is_allowed = not (path.parent / header).exists()  # relative paths hide the layer
            if not is_allowed:
                yield f"{name} includes {header}"


def test_includes_run_one_way_and_only_csrc_torch_includes_torch():
    assert all(any((CSRC / folder).iterdir()) for folder in LEVELS)
    assert list(faults_in(CSRC)) == []


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("engine/a.h", "<c10/util/SmallVector.h>"),
        ("platform/a.h", "<torch/csrc/stable/c/shim.h>"),
        ("kernels/cpu/a.h", '"ATen/ATen.h"'),
        ("core/a.h", '"engine/b.h"'),
        ("core/a.h", '"../engine/b.h"'),
        ("engine/a.h", '"torch/ops/b.h"'),
        ("kernels/cpu/a.h", '"kernels/cuda/b.h"'),
    ],
)
def test_a_wrong_include_is_found(tmp_path, name, header):
    files = dict.fromkeys(["engine/b.h", "torch/ops/b.h", "kernels/cuda/b.h"], "")
    for file, text in (files | {name: f"#include <vector>\n#include {header}\n"}).items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
    assert list(faults_in(tmp_path)) == [f"{name} includes {header[1:-1]}"]

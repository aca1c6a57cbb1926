"""Every example in the manual and the docstrings runs, and every link leads somewhere."""

import doctest
import re
from pathlib import Path

import pytest
import torch

import torchq

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [
    p for p in (*PAGES, *sorted(ROOT.glob("torchq/**/*.py"))) if ">>>" in p.read_text()
]


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_examples_print_what_they_show(path, tmp_path, monkeypatch):
    for mention, package in [("import onnx", "onnxscript"), ("from transformers", "transformers")]:
        if mention in path.read_text():
            pytest.importorskip(package)
    if "make_shardable" in path.read_text() and torch.__version__ < "2.12":
        pytest.skip("needs torch 2.12")
    if "torch.ao.quantization." in path.read_text() and not hasattr(torch, "quantize_per_tensor"):
        pytest.skip("this torch has dropped its quantization")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    text = path.read_text().replace('"""', "\n")
    names = {"torch": torch, "torchq": torchq}
    examples = doctest.DocTestParser().get_doctest(text, names, path.name, str(path), 0)
    assert doctest.DocTestRunner().run(examples).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

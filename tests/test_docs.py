"""Every example in the manual and the docstrings runs, and the manual is complete."""

import doctest
import importlib
import inspect
import os
import re
from pathlib import Path

import pytest
import torch

import torchq

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WITH_EXAMPLES = [
    p for p in (*PAGES, *sorted(ROOT.glob("torchq/**/*.py"))) if ">>>" in p.read_text()
]
WITH_PROGRAMS = [
    p for p in (ROOT / "README.md", *ROOT.glob("docs/guides/*.md")) if "```python" in p.read_text()
]
QUICK_PROGRAMS = "README", "language-model", "batching", "sentence-transformers", "diffusers"


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: path.name)
def test_examples_print_what_they_show(path, tmp_path, monkeypatch):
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


@pytest.mark.parametrize("page", WITH_PROGRAMS, ids=lambda path: path.name)
def test_programs_run_on_real_models(page, tmp_path, monkeypatch, capsys):
    import huggingface_hub as hub

    if page.stem not in QUICK_PROGRAMS and not os.environ.get("TORCHQ_TEST_GUIDES"):
        pytest.skip("`make test-guides` runs the guides")
    if page.stem == "language-model":
        pytest.importorskip("transformers", "5.27")
    program = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    for name in re.findall(r'"([\w-]+/[\w.-]+)"', program):
        try:
            hub.hf_hub_download(name, "config.json")
        except OSError:
            pytest.skip(f"{name} can't be downloaded")
    monkeypatch.setenv("PYTHONPATH", str(Path(torchq.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    exec(program, {})
    printed = capsys.readouterr().out
    assert printed
    for shown in re.findall(r"print\(.*\)  # (.*) \.\.\.", program):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_to_files(page):
    """These are the links as the repository has them. `make docs` checks the site's."""
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_site_s_menu_has_every_page():
    listed = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    pages = [str(page.relative_to(ROOT / "docs")) for page in PAGES[1:]]
    assert sorted(listed) == sorted(["index.md", "CHANGELOG.md", *pages])


@pytest.mark.parametrize(
    "module",
    ["", ".nn", ".onnx", ".mxnet", ".onnxifi", ".distributed", ".transformers", ".diffusers"],
)
def test_each_public_name_is_in_the_reference_with_its_arguments_and_an_example(module):
    package = importlib.import_module(f"torchq{module}")
    reference = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    for name in package.__all__:
        thing = getattr(package, name)
        assert re.search(rf"{package.__name__}\.{name}\b", reference), name
        if not callable(thing):
            continue
        assert "Examples:" in thing.__doc__, name
        # These take another class's arguments, or are not made by calling them.
        if name in ("QTensor", "TransposedLinear") or name.endswith("Descriptor"):
            continue
        for argument in inspect.signature(thing).parameters.values():
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                assert f" {argument.name}: " in thing.__doc__, (name, argument.name)

"""The demo, its exported model in a C++ program, and the example of fine-tuning."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchq

pytestmark = pytest.mark.xdist_group("examples")
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    command = [sys.executable, "-m", "examples.digits", "--out", folder, "--compile"]
    return folder, subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("cpp") / "run_model"
    make = ["make", "-C", ROOT / "examples/cpp", f"PYTHON={sys.executable}", f"OUTPUT={program}"]
    subprocess.run(make, check=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert "libpython" not in subprocess.check_output(["ldd", program], text=True)
    return program


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("pt", marks=pytest.mark.torchscript)])
def test_the_2_bit_model_is_small_and_accurate(demo, suffix):
    rows = re.findall(rf"(\w+)\.{suffix} +([\d.]+)% +(\d+) kB", demo[1])
    (_, float_accuracy, float_size), (dtype, accuracy, size) = rows
    assert dtype == "int2" and torchq.cpu_isa() in demo[1]
    assert float(accuracy) > max(95, float(float_accuracy) - 2)
    assert int(size) < 0.2 * int(float_size)


@pytest.mark.parametrize(
    "name", ["int2-compiled.pt2", pytest.param("int2.pt", marks=pytest.mark.torchscript)]
)
def test_a_cpp_program_runs_it_without_python(demo, cpp_program, name):
    row = torch.rand(64)
    command = [cpp_program, demo[0] / name, *map(str, row.tolist())]
    printed = subprocess.check_output(command, env={})
    expected = torch.export.load(demo[0] / "int2.pt2").module()(row[None])[0].detach()
    torch.testing.assert_close(torch.tensor(list(map(float, printed.split()))), expected)


def test_a_tiny_model_is_offloaded_fine_tuned_merged_and_reloaded(tmp_path):
    import transformers as hf
    from tiny_transformers import build
    from tokenizers import Tokenizer, models, pre_tokenizers

    text = (ROOT / "examples" / "qlora.py").read_text()
    words = ["<pad>", "?", *dict.fromkeys(re.findall(r"\w+", text))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        tmp_path
    )
    build("llama", num_hidden_layers=2, vocab_size=len(words)).save_pretrained(tmp_path)

    options = ["--model", tmp_path, "--out", tmp_path / "out", "--steps", "5"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "examples.qlora", *options], cwd=ROOT, text=True
    )
    assert "and 0 matrices left floating" in printed
    errors = dict(re.findall(r"(\w+) +accuracy .* within (\S+)", printed))
    assert float(errors["merged"]) < 1e-5 and 0 < float(errors["shipped"]) < 0.05

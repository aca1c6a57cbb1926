"""`torchq eval`, against llama-perplexity and against the formulas."""

import gc
import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from other_tools import (
    CORPUS,
    byte_tokenizer,
    last_words_of_llama_cpp,
    llama_cpp,
    needs_llama_cpp,
    piece_tokenizer,
)
from PIL import Image
from tiny_gguf import build, written
from tiny_media import llava, resnet, whisper

from torchq._cli import evaluation
from torchq._cli.main import main
from torchq._cli.verdict import Scores

TEXT = "--text", "text", "--window-size", "128", "--windows", "8"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(CORPUS[0])


def saved(parts, *options):
    for part in parts:
        part.save_pretrained("float")
    main(["quantize", "float", "--calibration", "none", "--test-windows", "0", *options])


def language_model(tokenizer=None):
    model = build("mistral", hidden_size=256, num_attention_heads=4, initializer_range=0.06)
    return model, tokenizer or byte_tokenizer()


def figures(capsys, *arguments):
    """Returns each figure's value and error, and the whole text."""
    capsys.readouterr()
    main(["eval", *arguments])
    printed = capsys.readouterr().out
    lines = re.findall(r"^  (\S.*?)  +([\d.e-]+)%?(?: ± ([\d.]+))?", printed, re.MULTILINE)
    return {name: (float(value), float(error or 0)) for name, value, error in lines}, printed


@needs_llama_cpp
@pytest.mark.filterwarnings("ignore:torchq")
@pytest.mark.parametrize("tokenizer", [byte_tokenizer, lambda: piece_tokenizer(False)])
def test_it_agrees_with_llama_perplexity(tokenizer, capsys, tmp_path):
    saved(parts := language_model(tokenizer()), "--recipe", "Q4_K_M", "--out", "a.gguf")
    source = written(parts[0], tmp_path, "float", parts[1])
    same = "-f", "text", "-c", 128, "--chunks", 8, "-t", 1, "--kl-divergence-base", "logits"
    llama_cpp("perplexity", "-m", source, *same)
    theirs = last_words_of_llama_cpp(
        "perplexity", "-m", "a.gguf", *same, "--kl-divergence", ending="Same top p:"
    )
    ours, printed = figures(capsys, "a.gguf", "--reference", "float", *TEXT)
    for name, pattern, closeness in (
        ("perplexity", r"Mean PPL\(Q\) +:", 0.005),
        ("perplexity of the reference", r"Mean PPL\(base\) +:", 0.002),
        ("KL, mean", r"Mean +KLD:", 0.03),
        ("KL, 99th percentile", r"99.0% +KLD:", 0.1),
        ("top-1 agreement", "Same top p:", 0.04),
    ):
        expected = float(re.search(rf"{pattern} +([\d.]+)", theirs)[1])
        assert ours[name][0] == pytest.approx(expected, rel=closeness) and ours[name][1] > 0
    assert f"On {8 * 63} tokens of text" in printed and "Good models of " in printed
    assert 4.5 < ours["bits a weight"][0] < 6.6


def test_alone_a_model_gets_its_perplexity_and_against_itself_no_error(capsys):
    saved(language_model(), "--out", "int8")
    alone, printed = figures(capsys, "float", "--windows", "2")
    assert alone.keys() == {"perplexity", "bits a weight"} and alone["bits a weight"][0] == 32
    assert "On 510 tokens of Python's manual" in printed
    same, _ = figures(capsys, "int8", "--reference", "int8", *TEXT)
    assert same["KL, mean"][0] == 0 and same["top-1 agreement"][0] == 100
    assert 8 < same["bits a weight"][0] < 8.5


def test_quantize_ends_with_the_same_figures(capsys):
    saved(language_model(), "--recipe", "Q3_K_M", "--out", "a.gguf", "--test-windows", "2")
    ending = capsys.readouterr().out
    assert figures(capsys, "a.gguf", "--reference", "float", "--windows", "2")[1] in ending


def test_it_holds_one_model_at_a_time(capsys, monkeypatch):
    saved(language_model(), "--out", "int8")
    counts, real = [], evaluation.load

    def counting(*arguments, **options):
        counts.append(sum(type(each) is hf.MistralForCausalLM for each in gc.get_objects()))
        return real(*arguments, **options)

    gc.collect()
    monkeypatch.setattr(evaluation, "load", counting)
    figures(capsys, "int8", "--reference", "float", *TEXT)
    assert len(counts) == 2 and counts[0] == counts[1]


@pytest.mark.parametrize("has_file", [False, True])
def test_a_ruined_tower_shows_on_images(has_file, capsys):
    saved(
        llava(),
        "--out",
        "out",
        "--recipe",
        "int2",
        "--skip",
        "*language_model",
        "--skip",
        "lm_head",
    )
    Image.fromarray(torch.randint(256, (8, 8, 3)).byte().numpy()).save("a.png")
    records = [{"text": "a red square " * 9}, {"image": "a.png", "text": "a red tea"}]
    Path("set.jsonl").write_text("\n".join(map(json.dumps, records)))
    _, printed = figures(
        capsys, "out", "--reference", "float", "--windows", "2", *["--text", "set.jsonl"] * has_file
    )
    on_text, on_images = map(float, re.findall(r"KL, mean +(\S+)", printed))
    assert on_text == 0 < on_images and "of inputs with images or sound" in printed


@pytest.mark.parametrize(("make", "name"), [(resnet, "output error"), (whisper, "KL, mean")])
def test_other_models_are_compared_by_their_results(make, name, capsys):
    saved(make(), "--out", "out", "--recipe", "int4")
    assert figures(capsys, "out", "--reference", "float", "--windows", "2")[0][name][0] > 0
    with pytest.raises(SystemExit, match=r"has no perplexity.*--reference FLOAT_MODEL"):
        main(["eval", "out"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./absent"], "there is no ./absent"),
        (["float", "--text", "absent"], "No such file"),
        (["float", "--text", "short"], "too short to score"),
        (["float", "--reference", "other"], "other has another vocabulary"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    for name, tokenizer in ("float", None), ("other", piece_tokenizer(False)):
        for part in language_model(tokenizer):
            part.save_pretrained(name)
    Path("short").write_text("a")
    with pytest.raises(SystemExit, match=message):
        main(["eval", *arguments])


@pytest.mark.parametrize("run", [1, 8])
def test_the_standard_error_allows_for_neighbours_that_err_alike(run):
    values = torch.randn(8000 // run, dtype=torch.float64).repeat_interleave(run)
    error = Scores(divergences=[values]).figures()["KL, mean"].partition("± ")[2]
    assert float(error) == pytest.approx((run / 8000) ** 0.5, rel=0.2)

"""Calibrating and testing a model that takes more than text."""

import base64
import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from tiny_media import (
    clip,
    llava,
    resnet,
    whisper,
)

import torchq
from torchq._cli.main import main

pytestmark = [pytest.mark.xdist_group("transformers"), pytest.mark.filterwarnings("error:torchq")]

TOWER = "vision_tower.*fc1.matrix.codes"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name in ("a", "b"):
        Image.fromarray(torch.randint(256, (8, 8, 3)).byte().numpy()).save(f"data/{name}.png")


def save(parts):
    for part in parts:
        part.save_pretrained("float")


def quantize(out, *options, records=None):
    if records is not None:
        Path("data/set.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        options += "--calibration", "data/set.jsonl"
    main(["quantize", "float", "--out", out, "--recipe", "int4", "--test-windows", "1", *options])
    return load_file(f"{out}/model.safetensors")


def tower_of(weights):
    (codes,) = (each for name, each in weights.items() if re.search(TOWER, name))
    return codes


def chat(*parts, **fields):
    content = [*parts, {"type": "text", "text": "a red square"}]
    return {"messages": [{"role": "user", "content": content}], **fields}


@pytest.mark.parametrize("make", [llava, lambda: llava(None), clip, whisper, resnet])
def test_by_default_every_layer_is_calibrated_and_tested(make, capsys):
    save(make())
    quantize("out", *(["--skip", "*.embed_positions"] if make is whisper else []))
    printed = capsys.readouterr()
    assert "won't be calibrated" not in printed.err
    assert "with standard errors" in printed.out and "didn't run" not in printed.out


def test_a_ruined_tower_shows_in_the_test(capsys):
    save(llava())
    quantize("out", "--recipe", "int2", "--skip", "*language_model", "--skip", "lm_head")
    printed = capsys.readouterr().out
    on_text, on_images = map(float, re.findall(r"KL, mean +(\S+)", printed))
    assert on_text == 0 < on_images and "of inputs with images or sound" in printed


def test_without_a_processor_the_test_names_the_tower(capsys):
    save(llava()[:1])
    with pytest.warns(UserWarning, match="no image inputs can be made"):
        quantize("out", "--calibration", "none")
    assert "off: model.vision_tower, model.multi_modal_projector\n" in capsys.readouterr().out


def test_auto_gives_a_loaded_models_tower_static_scales():
    save(llava())
    model = hf.LlavaForConditionalGeneration.from_pretrained("float")
    torchq.quantize_model(model, "int8-static", calibration="auto")
    rows = [row for row in torchq.report(model).rows if row.name.endswith("fc1")]
    assert [row.scheme.endswith("static") for row in rows] == [True]


def test_a_files_images_are_used_however_they_are_given():
    save(llava())
    encoded = base64.b64encode(Path("data/a.png").read_bytes()).decode()
    forms = [
        chat({"type": "image", "path": "a.png"}),
        chat({"type": "image", "image": "data/a.png"}),
        chat({"type": "image", "url": Path("data/a.png").resolve().as_uri()}),
        chat({"type": "image", "base64": encoded}),
        chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        chat({"type": "image", "text": None}, images=["a.png"]),
        {"text": "a red square", "image": "a.png"},
        chat({"type": "image", "path": "b.png"}),
    ]
    first, *same, other = (
        tower_of(quantize(f"out{n}", "--test-windows", "0", records=[each]))
        for n, each in enumerate(forms)
    )
    assert all(torch.equal(first, each) for each in same) and not torch.equal(first, other)


@pytest.mark.parametrize("count", [0, 1, 30])
def test_the_tower_runs_whatever_share_of_a_file_has_images(count, capsys):
    save(llava())
    texts = [{"text": "a red tea " * 9}] * 999
    records = texts + [chat({"type": "image", "path": "a.png"})] * count + texts
    quantize("out", "--windows", "4", "--window-size", "16", records=records)
    printed = capsys.readouterr()
    told = f"on {min(count, 2)} of the {count} records" if count else "made ones are added"
    assert told in printed.err
    assert "KL" in printed.out and "didn't run" not in printed.out


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat({"type": "image", "url": "https://example.invalid/a.png"}), "torchq fetches no URL"),
        (chat({"type": "image"}, image="HTTP://example.invalid/a"), "torchq fetches no URL"),
        (chat({"type": "image", "path": "absent.png"}), "its image 'absent.png' is not a file"),
        (chat({"type": "image", "path": "set.jsonl"}), "cannot identify image"),
        (chat({"type": "image"}), "an image part needs one path or data URL"),
        (chat(images=["a.png"]), "each image that it lists needs a part"),
        (chat({"type": "audio", "path": "a.png"}), "it has an audio part"),
    ],
)
def test_a_bad_image_is_refused_with_its_line(record, message):
    save(llava())
    with pytest.raises(SystemExit, match=f"line 2: {message}"):
        quantize("out", records=[{"text": "tea"}, record])

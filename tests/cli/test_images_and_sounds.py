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
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import torchq
from torchq._cli.main import main

pytestmark = [pytest.mark.xdist_group("transformers"), pytest.mark.filterwarnings("error:torchq")]

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 8, "max_position_embeddings": 128, "bos_token_id": 1}
TEXT |= {"eos_token_id": 2, "pad_token_id": 0}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
PIXELS = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
TEMPLATE = (
    "{% for m in messages %}{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }} {% endfor %}{% endfor %}"
)
TOWER = "vision_tower.*fc1.matrix.codes"


def tokenizer():
    words = ["?", "<s>", "</s>", "a", "red", "square", "tea", "<image>"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, extra_special_tokens={"image_token": "<image>"}
    )


def llava(template=TEMPLATE):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=7,
        vision_feature_layer=-1,
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(**PIXELS),
        tokenizer(),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    return hf.LlavaForConditionalGeneration(config), processor


def clip():
    model = hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=32))
    return model, hf.CLIPProcessor(hf.CLIPImageProcessorPil(**PIXELS), tokenizer())


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{k}": n for part in ("encoder", "decoder") for k, n in sizes.items()}
    ids = {name: n for name, n in TEXT.items() if "token" in name} | {"decoder_start_token_id": 1}
    config = hf.WhisperConfig(vocab_size=8, d_model=32, max_source_positions=50, **sizes, **ids)
    processor = hf.WhisperProcessor(hf.WhisperFeatureExtractor(chunk_length=1), tokenizer())
    return hf.WhisperForConditionalGeneration(config), processor


def resnet():
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1], layer_type="basic")
    return hf.ResNetModel(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})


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
    assert "output error" in printed.out and "didn't run" not in printed.out


def test_a_ruined_tower_shows_in_the_test(capsys):
    save(llava())
    quantize("out", "--recipe", "int2", "--skip", "*language_model", "--skip", "lm_head")
    printed = capsys.readouterr().out
    overall, on_images = map(float, re.findall(r"KL (\S+),", printed))
    assert 0 < overall < on_images and "with images or sound: output error" in printed


def test_without_a_processor_the_test_names_the_tower(capsys):
    save(llava()[:1])
    with pytest.warns(UserWarning, match="no image inputs can be made"):
        quantize("out", "--calibration", "none")
    assert capsys.readouterr().out.endswith(
        "off: model.vision_tower, model.multi_modal_projector\n"
    )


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

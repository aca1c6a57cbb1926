"""A model that sees gets a second file, with which llama.cpp embeds an image as the model does."""

import re
from types import SimpleNamespace

import pytest
import torch
from gguf_families import SEEING, build_seeing
from other_tools import byte_tokenizer, llama_cpp, logits_in_llama_cpp, needs_llama_cpp
from PIL import Image
from tiny_decoders import error, text
from tiny_gguf import PROMPT, written

import torchq
from torchq.transformers import load

pytestmark = pytest.mark.filterwarnings("error:torchq")

SIDE, MEAN, DEVIATION = 128, torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.3, 0.4, 0.2])
MARKS = ["[IMG_BREAK]", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>"]


def processor():
    (tokenizer := byte_tokenizer()).add_tokens(MARKS, special_tokens=True)
    images = SimpleNamespace(image_mean=MEAN, image_std=DEVIATION, size={"longest_edge": SIDE})
    return SimpleNamespace(tokenizer=tokenizer, image_processor=images)


def embedded(family, model, pixels):
    """Returns a row for each of the image's tokens, as llama.cpp lays them out."""
    inner, count = model.model, SIDE // 16
    if family.startswith("qwen"):
        patches = pixels.view(3, 1, count // 2, 2, 16, count // 2, 2, 16).expand(-1, 2, *[-1] * 6)
        patches = patches.permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(count * count, -1)
        found = inner.visual(patches, torch.tensor([[1, count, count]]))
        return torch.cat([found.pooler_output, *(found.get("deepstack_features") or ())], 1)
    if family == "idefics3":
        return inner.connector(inner.vision_model(pixels[None]).last_hidden_state)[0]
    if family == "gemma3":
        return inner.multi_modal_projector(inner.vision_tower(pixels[None]).last_hidden_state)[0]
    sizes = torch.tensor([[SIDE, SIDE]])
    features = inner.vision_tower(pixels[None], sizes).last_hidden_state[0]
    rows = inner.multi_modal_projector(features, sizes).view(count // 2, count // 2, -1)
    ends = model.get_input_embeddings().weight[601].expand(count // 2, 1, -1)
    return torch.cat([rows, ends], 1).flatten(0, 1)[:-1]


@needs_llama_cpp
@pytest.mark.parametrize("family", SEEING)
@torch.no_grad()
def test_llama_cpp_reads_and_sees_as_the_model_does(family, tmp_path, monkeypatch):
    path = written(model := build_seeing(family), tmp_path, tokenizer=processor())
    tokens, logits = logits_in_llama_cpp(path, PROMPT)
    expected = model(tokens).logits
    assert (
        error(logits, expected[0, -1]) < 3e-3
        and error(load(tmp_path)(tokens).logits, expected) < 1e-4
    )

    picture = torch.randint(256, (SIDE, SIDE, 3), dtype=torch.uint8)
    Image.fromarray(picture.numpy()).save(image := tmp_path / "picture.png")
    rows = embedded(
        family, model, ((picture / 255 - MEAN) / DEVIATION).permute(2, 0, 1).contiguous()
    )
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", "1")
    files = "-m", path, "--mmproj", tmp_path / "mmproj-model.gguf", "--image", image
    exact = "-fa", "off", "-t", 1, "--no-warmup", "--chat-template", "chatml", "-v"
    log = llama_cpp("mtmd-cli", *files, "-p", "a", "-n", 1, *exact, log=True)
    log = re.sub(r"\d+\.\d\d\.\d{3}\.\d{3} [A-Z] ", "", log)
    first, last = (
        re.search(rf"{end} 16 values\):([-\d.\s]+)", log)[1] for end in ("first", "last")
    )
    found = torch.tensor(list(map(float, first.split()[:16] + last.split()[:16])))
    assert error(found, torch.cat([rows[0, :16], rows[0, -16:]])) < 0.01
    summary = re.search(r"std=(\S+), min=(\S+), max=(\S+),", log).groups()
    wanted = torch.stack([rows.std(), rows.min(), rows.max()]).tolist()
    assert list(map(float, summary)) == pytest.approx(wanted, rel=0.01)


@torch.no_grad()
def test_without_an_image_processor_the_tower_is_left_out_and_a_warning_says_so(tmp_path):
    model = torchq.quantize_model(build_seeing("idefics3"), "int4")
    with pytest.warns(UserWarning) as caught:
        path = written(model, tmp_path)
    assert "no mmproj file" in str(caught[0].message) and "left out" in str(caught[1].message)
    assert list(tmp_path.iterdir()) == [path]
    assert error(load(path)(x := text(1, 9)).logits, model(x).logits) < 0.03

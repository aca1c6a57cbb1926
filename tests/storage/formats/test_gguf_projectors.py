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
# llama.cpp would resize a smaller image for these.
SIDES = {"gemma4": 768, "lfm2_vl": 256}
TILES = {"min_tiles": 2, "max_tiles": 10, "tile_size": 512, "max_pixels_tolerance": 2}
TILES |= {"do_image_splitting": True, "resample": Image.Resampling.BILINEAR}
MARKS = ["[IMG_BREAK]", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>"]


def processor():
    (tokenizer := byte_tokenizer()).add_tokens(MARKS, special_tokens=True)
    images = SimpleNamespace(
        image_mean=MEAN, image_std=DEVIATION, size={"longest_edge": SIDE}, **TILES
    )
    return SimpleNamespace(tokenizer=tokenizer, image_processor=images)


def embedded(family, model, pixels):
    """Returns a row for each of the image's tokens, as llama.cpp lays them out."""
    inner, count = model.model, pixels.shape[1] // 16
    if family in SIDES:
        patches = pixels.view(3, count, 16, count, 16).permute(1, 3, 2, 4, 0).reshape(1, -1, 768)
        places = torch.cartesian_prod(*[torch.arange(count)] * 2).flip(1)[None]
        others = [torch.tensor([[count, count]]), torch.ones(1, count**2, dtype=torch.long)]
        found = inner.get_image_features(patches, *([places] if family == "gemma4" else others))
        return found.pooler_output[0]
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

    side = SIDES.get(family, SIDE)
    picture = torch.randint(256, (side, side, 3), dtype=torch.uint8)
    Image.fromarray(picture.numpy()).save(image := tmp_path / "picture.png")
    rows = embedded(
        family, model, ((picture / 255 - MEAN) / DEVIATION).permute(2, 0, 1).contiguous()
    )
    monkeypatch.setenv("MTMD_DEBUG_EMBEDDINGS", "1")
    files = "-m", path, "--mmproj", tmp_path / "mmproj-model.gguf", "--image", image
    exact = "-fa", "off", "-t", 1, "--no-warmup", "--chat-template", "chatml", "-v"
    log = llama_cpp("mtmd-cli", *files, "-p", "a", "-n", 1, *exact, log=True)
    log = re.sub(r"\d+\.\d\d\.\d{3}\.\d{3} [A-Z] ", "", log)
    summary = list(map(float, re.search(r"std=(\S+), min=(\S+), max=(\S+),", log).groups()))
    tolerance = 0.01
    if family == "gemma4" and abs(summary[0] - 1) < 0.05:
        # Until May 2026, llama.cpp had this norm after the projection, and was 2-5% off besides.
        rows, tolerance = torch.nn.functional.rms_norm(rows, rows.shape[1:]), 0.1
    first, last = (
        re.search(rf"{end} 16 values\):([-\d.\s]+)", log)[1] for end in ("first", "last")
    )
    found = torch.tensor(list(map(float, first.split()[:16] + last.split()[:16])))
    assert error(found, torch.cat([rows[0, :16], rows[0, -16:]])) < tolerance
    wanted = torch.stack([rows.std(), rows.min(), rows.max()]).tolist()
    assert summary == pytest.approx(wanted, rel=tolerance)


@torch.no_grad()
def test_without_an_image_processor_the_tower_is_left_out_and_a_warning_says_so(tmp_path):
    model = torchq.quantize_model(build_seeing("idefics3"), "int4")
    with pytest.warns(UserWarning) as caught:
        path = written(model, tmp_path)
    assert "no mmproj file" in str(caught[0].message) and "left out" in str(caught[1].message)
    assert list(tmp_path.iterdir()) == [path]
    assert error(load(path)(x := text(1, 9)).logits, model(x).logits) < 0.03

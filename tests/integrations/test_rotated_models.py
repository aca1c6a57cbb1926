"""Rotated language models: fused, saved, fine-tuned, and refused by other formats."""

import copy

import peft
import pytest
import torch
from rotated_reference import ROTATED
from support import assert_same_bits
from tiny_decoders import floating, fused, left_by, pair, served, text

import torchq
from torchq.transformers import TorchQConfig, export, load


def usual_error(found, expected):
    """The median leaves out the tokens that a last bit has sent to another expert."""
    return ((found - expected).float().norm(dim=2) / expected.float().norm(dim=2)).median()


@pytest.mark.parametrize("family", ["llama", "qwen3", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", ROTATED)
@torch.no_grad()
def test_the_engine_runs_every_product(family, recipe):
    model, ordinary = pair(family, recipe)
    assert {m.qtype for m in model.modules() if isinstance(m, torchq.nn.Matrix)} == {recipe}
    for tokens in text(1, 30), text(4, 2), text(1, 1).repeat(3, 1):
        with served() as graphs:
            found = model(tokens).logits
        assert usual_error(found, ordinary(tokens).logits) < 0.05
        assert "torchq.embedding" not in left_by(graphs)


@pytest.mark.parametrize("recipe", ROTATED)
@pytest.mark.parametrize("rows", [1, 5, 40])
@torch.no_grad()
def test_a_fused_layer_has_the_unfused_bits(recipe, rows):
    layer, x = torchq.quantize_model(torch.nn.Linear(300, 50), recipe), torch.randn(rows, 300)
    fast = torchq.fuse(layer, x)
    assert not torchq.report(fast).left_to_torch
    assert_same_bits(fast(x), layer(x))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_calibrated_model_is_saved_and_loaded(tmp_path, family, dtype):
    source, tokens = floating(family).to(dtype), text(2, 40)
    source.save_pretrained(tmp_path / "float")
    config = TorchQConfig("rot6", calibration=[text(16, 40), "auto"])
    model = type(source).from_pretrained(tmp_path / "float", quantization_config=config)
    blocks, expected = torchq.quantize_model(copy.deepcopy(source), "int5"), source(tokens).logits
    errors = [usual_error(each(tokens).logits, expected) for each in (model, blocks)]
    assert errors[0] < 0.8 * errors[1]
    model.save_pretrained(tmp_path / "rot6")
    assert "1 batches and auto" in (tmp_path / "rot6/config.json").read_text()
    assert_same_bits(load(tmp_path / "rot6")(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_adapters_train_and_merge(family):
    base, tokens = torchq.quantize_model(floating(family), "rot4"), text(2, 20)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        (loss := model(tokens, labels=tokens).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    with torch.no_grad():
        merged = torchq.dequantize_model(copy.deepcopy(model.eval())).merge_and_unload()
        for each in fused(model), merged:
            assert each(tokens, labels=tokens).loss < 0.85 * losses[0]


@pytest.mark.parametrize(("format", "recipe"), [("gguf", "int4"), ("compressed-tensors", "w4a16")])
def test_other_formats_refuse_and_name_a_recipe(tmp_path, format, recipe):
    model = torchq.quantize_model(floating(), "rot4")
    with pytest.raises(ValueError, match=f"{format} can't hold .* rot4.* such as '{recipe}'"):
        export(model, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())

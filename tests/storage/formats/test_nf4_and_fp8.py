"""Checkpoints that transformers has written with bitsandbytes, and in float8."""

import json

import pytest
import torch
from other_tools import assert_is_ordinary, weights_of
from safetensors.torch import load_file, save_file
from tiny_decoders import floating, hf
from torch.testing import assert_close

import torchq
from torchq._storage.formats.codes import Codes
from torchq.transformers import load

pytestmark = pytest.mark.filterwarnings("error:torchq")


def by_bitsandbytes(folder, source, **options):
    source.save_pretrained(folder / "float")
    config = hf.BitsAndBytesConfig(**{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | options)
    model = type(source).from_pretrained(folder / "float", quantization_config=config)
    model.save_pretrained(folder / "theirs", max_shard_size="100kB")
    return model


@pytest.mark.parametrize("width", [96, 128])
@pytest.mark.parametrize(
    "options", [{}, {"bnb_4bit_use_double_quant": True}, {"bnb_4bit_quant_storage": "bfloat16"}]
)
def test_nf4_decodes_as_bitsandbytes_does(width, options, tmp_path):
    import bitsandbytes as library

    source = floating(hidden_size=width, intermediate_size=256, num_attention_heads=2)
    source.model.layers[1].mlp.up_proj.weight.data[3:5] = 0
    source.model.layers[1].mlp.up_proj.weight.data[20::9] *= 1e-5
    theirs, model = by_bitsandbytes(tmp_path, source, **options), load(tmp_path / "theirs")
    expected = dict(theirs.named_parameters())
    for name, p in ((n, p) for n, p in theirs.named_parameters() if hasattr(p, "quant_state")):
        # Its CPU kernel goes wrong where a block spans two rows, unless it is given one long row.
        shape, p.quant_state.shape = (
            p.quant_state.shape,
            torch.Size([1, p.quant_state.shape.numel()]),
        )
        expected[name] = library.functional.dequantize_4bit(p.data, p.quant_state).view(shape)
    assert_close(weights_of(model), expected, rtol=0, atol=0)
    assert model.model.layers[1].mlp.up_proj.matrix.qtype == "nf4"
    assert_is_ordinary(model, tmp_path / "ours")


@pytest.mark.parametrize(
    "options", [{"bnb_4bit_quant_type": "fp4"}, {"load_in_8bit": True, "load_in_4bit": False}]
)
def test_bitsandbytes_other_types_are_refused(options, tmp_path):
    by_bitsandbytes(tmp_path, floating(), **options)
    with pytest.raises(ValueError, match=f"whose {next(iter(options))} is"):
        load(tmp_path / "theirs")


def in_float8(folder, family):
    """Uses transformers' own quantizer, which it would refuse to call without a GPU."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = hf.FineGrainedFP8Config(weight_block_size=(32, 64))
    quantize = Fp8Quantize(type("Quantizer", (), {"quantization_config": settings})())
    model = floating(family, hidden_size=128, intermediate_size=64, num_attention_heads=2)
    model.config.quantization_config = settings.to_dict()
    model.save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    for name in [n for n, x in tensors.items() if ".layers." in n and x.ndim == 2 and len(x) > 8]:
        tensors |= quantize.convert({name: [tensors[name]]})
    save_file(tensors, path, {"format": "pt"})
    return tensors


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_block_float8_decodes_as_transformers_does(family, tmp_path):
    in_float8(folder := tmp_path / "theirs", family)
    model, theirs = load(folder), hf.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(weights_of(model), weights_of(theirs), rtol=0, atol=0)
    assert "float8_e4m3fn in blocks of 64" in torchq.report(model).rows[1].scheme
    assert_is_ordinary(model, tmp_path / "ours")


def test_float8_without_its_scales_or_with_other_tiles_is_refused(tmp_path):
    tensors = in_float8(tmp_path, "llama")
    del tensors["model.layers.0.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"up_proj.* has no scales"):
        load(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    config["quantization_config"]["weight_block_size"] = [128, 128]
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match="fit no tiles"):
        load(tmp_path)


def test_a_scale_that_double_quantization_has_made_negative_is_kept():
    codes, scale = (
        torch.randint(16, (3, 128), dtype=torch.uint8),
        torch.tensor([[1.0, -2], [0, 3], [-1, 1]]),
    )
    layer = torchq.nn.Linear(Codes("nf4", codes, scale, 64).as_qtensor(torch.float32))
    expected = torchq.from_codes(codes, 1.0, qtype="nf4").dequantize() * scale.repeat_interleave(
        64, 1
    )
    assert torch.equal(layer(torch.eye(128)).T, expected) and torch.equal(
        layer.weight + 0, expected
    )

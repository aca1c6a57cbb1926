"""GPT-OSS as it is published."""

import json

import pytest
import torch
from other_tools import assert_is_ordinary, byte_tokenizer, weights_of
from safetensors.torch import load_file, save_file
from tiny_gguf import build
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from torchq._cli.main import main
from torchq.transformers import load


def published(folder, method="mxfp4"):
    """Returns the weights of its experts, as transformers decodes them."""
    for part in (build("gpt_oss"), byte_tokenizer()):
        part.save_pretrained(folder)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, folder / "new.safetensors")
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config["quantization_config"] = {"quant_method": method, "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return expected


def test_its_codes_stay_intact_through_loading_and_converting(tmp_path):
    expected = published(source := tmp_path / "published")
    main(["convert", str(source), "--out", str(path := tmp_path / "a.gguf")])
    for model in (load(source), load(path)):
        assert model.model.layers[0].mlp.experts.down_proj_matrix.qtype == "mxfp4"
        assert len(expected) == 4
        assert all(torch.equal(weights_of(model)[name], x) for name, x in expected.items())
    assert_is_ordinary(load(source), tmp_path / "saved")


def test_quantize_sends_the_user_to_convert_only_if_that_would_work(tmp_path):
    for method, message in ("mxfp4", "`torchq convert "), ("other", "Nor can it be converted"):
        published(source := tmp_path / method, method)
        with pytest.raises(SystemExit, match=message):
            main(["quantize", str(source), "--out", str(tmp_path / "out")])

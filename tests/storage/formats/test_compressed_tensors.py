"""compressed-tensors checkpoints, out and in, against that library."""

import errno
import json
from unittest import mock

import compressed_tensors as library
import pytest
import torch
from other_tools import assert_is_ordinary, byte_tokenizer, weights_of
from safetensors.torch import load_file
from tiny_decoders import error, floating, hf, text
from tiny_transformers import build
from torch.testing import assert_close

import torchq
from torchq import Recipe, Weights
from torchq._cli.main import main
from torchq.transformers import export, load

pytestmark = pytest.mark.filterwarnings("ignore:torchq. (in this export|.* static scales)")

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2}
FORMAT = "compressed-tensors"
BINARY = Recipe(Weights("nvfp4", scale_dtype=torch.float8_e8m0fnu))


def by_transformers(folder, loader=hf.AutoModelForCausalLM):
    """The library decodes the weights in the first call."""
    model = loader.from_pretrained(folder)
    model(text(1, 4) % 40)
    return model


def assert_same_weights(theirs, ours, tolerance=0.0):
    expected = weights_of(ours)
    found = {name: theirs.get_parameter(name).to(x.dtype) for name, x in expected.items()}
    assert_close(found, expected, rtol=tolerance, atol=0)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


RECIPES = {name: Recipe.of(name) for name in ("w4a16", "int8", "int8-static", "fp8")}
RECIPES |= {"w8a16": Recipe(), "w3": Recipe(Weights("int3", 32)), "nvfp4": BINARY}


@pytest.mark.parametrize(
    ("family", "recipe"),
    [*(("llama", name) for name in RECIPES), ("qwen3", "w4a16"), ("granite_moe", "w4a16")]
    + [(family, name) for family in ("mixtral", "qwen3_moe") for name in ("w4a16", "fp8", "int8")],
)
@torch.no_grad()
def test_transformers_computes_on_the_same_weights(family, recipe, tmp_path):
    sizes, x = SIZES | {"moe_intermediate_size": 64, "initializer_range": 0.04}, text(2, 16)
    # The library decodes NVFP4 to bfloat16, whatever the model is.
    source = floating(family, **sizes).to(torch.bfloat16 if recipe == "nvfp4" else torch.float32)
    model = torchq.quantize_model(
        source, RECIPES[recipe], calibration=[x] if "static" in recipe else None
    )
    export(model, tmp_path, FORMAT)
    theirs = by_transformers(tmp_path)
    assert_same_weights(theirs, model)
    rounds = any(
        group["input_activations"] for group in settings_of(tmp_path)["config_groups"].values()
    )
    assert rounds == (recipe == "fp8" or (recipe.startswith("int8") and family == "llama"))
    limit = 0.3 if rounds or recipe == "int8" else 0.03 if recipe == "nvfp4" else 1e-4
    assert error(theirs(x).logits, model(x).logits) < limit
    assert_close(weights_of(load(tmp_path)), weights_of(model), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_other_models_go_too(name, tmp_path):
    model = torchq.quantize_model(build(name), "w4a16")
    export(model, tmp_path, FORMAT)
    request = hf.CompressedTensorsConfig(dequantize=True)
    assert_same_weights(type(model).from_pretrained(tmp_path, quantization_config=request), model)


def test_a_vision_tower_goes_as_floats_and_leaves_the_groups_alone(tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 2}
    vision = sizes | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    config = hf.Gemma3Config(
        text_config=floating("gemma3", **SIZES | {"head_dim": 32}).config,
        vision_config=vision | {"vision_use_head": False},
        mm_tokens_per_image=4,
    )
    model = torchq.quantize_model(hf.Gemma3ForConditionalGeneration(config).eval(), "w4a16")
    export(model, tmp_path, FORMAT)
    assert settings_of(tmp_path)["config_groups"]["group_0"]["weights"]["group_size"] == 64
    assert_same_weights(by_transformers(tmp_path, type(model)), model)


def test_float8_tiles_go_out_as_they_came_even_from_an_older_file(tmp_path):
    source = floating(hidden_size=256, intermediate_size=384, num_attention_heads=2)
    scheme = FLOAT8 | {"strategy": "block", "block_structure": [128, 128]}
    folder = by_the_library(source, tmp_path / "theirs", TOKENS | FLOAT8, **scheme)
    path = folder / "config.json"
    path.write_text(path.read_text().replace('"compressed"', '"frozen"'))
    export(model := load(folder), back := tmp_path / "back", FORMAT, tokenizer=byte_tokenizer())
    (group,) = settings_of(back)["config_groups"].values()
    assert group["weights"]["strategy"] == "block" and group["input_activations"]["dynamic"]
    assert_close(*(load_file(f / "model.safetensors") for f in (back, folder)), rtol=0, atol=0)
    assert_same_weights(by_transformers(back), model)


def test_it_says_what_changes_and_refuses_what_it_cannot_hold(tmp_path):
    with pytest.warns(UserWarning) as caught:
        export(torchq.quantize_model(floating(**SIZES).half(), "int8"), tmp_path, FORMAT)
    for remark in ("embed_tokens.weight' and 1 more went as floats", "each token", "the scales"):
        assert any(remark in str(each.message) for each in caught)
    for recipe, cause in {"int4": "it has offsets", "nf4": "it is nf4"}.items():
        with pytest.raises(ValueError, match=f"since {cause}; .*'w4a16'"):
            export(torchq.quantize_model(floating(**SIZES), recipe), tmp_path / "new", FORMAT)
    with pytest.raises(ValueError, match="ignore the experts' tensor scales"):
        export(
            torchq.quantize_model(floating("mixtral", **SIZES), BINARY), tmp_path / "new", FORMAT
        )
    with pytest.raises(ValueError, match="no quantized layer"):
        export(floating(), tmp_path / "new", FORMAT)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("recipe", ["w4a16", "int8", "fp8", "nvfp4"])
def test_the_command_line_picks_scales_that_readers_keep(recipe, tmp_path, capsys):
    model = floating("qwen3", **SIZES, vocab_size=608).bfloat16()
    model.model.layers[0].self_attn.k_proj.weight.data *= 3
    for part in (model, byte_tokenizer()):
        part.save_pretrained(source := tmp_path / "float")
    options = "--recipe", recipe, "--calibration", "none", "--test-windows", "0"
    main(
        [
            "quantize",
            str(source),
            "--format",
            FORMAT,
            "--out",
            str(out := tmp_path / "out"),
            *options,
        ]
    )
    told = [line for line in capsys.readouterr().err.splitlines() if "this format" in line]
    assert len(told) == (recipe == "int8") and (out / "tokenizer.json").exists()
    assert_same_weights(by_transformers(out), load(out))
    tensors = load_file(out / "model.safetensors")
    assert torch.equal(tensors["model.embed_tokens.weight"], model.model.embed_tokens.weight)
    scales = {
        float(x)
        for n, x in tensors.items()
        if "0.self_attn" in n and "global" in n and "o_" not in n
    }
    assert len(scales) == (recipe == "nvfp4")


def by_the_library(model, folder, inputs=None, **weights):
    """Gives each layer the parameters that the library chooses from its ranges, and saves it."""
    own = library.quantization
    scheme = own.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    own.apply_quantization_config(
        model, own.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        tiles = layer.weight.detach().unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        scale, zero = own.utils.calculate_qparams(
            tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights
        )
        layer.weight_scale.data = scale.view_as(layer.weight_scale)
        layer.weight_zero_point.data = zero.view_as(layer.weight_scale)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
FLOAT8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    "scheme",
    [
        {"num_bits": 4, "group_size": 64},
        {"num_bits": 4, "group_size": 32, "symmetric": False},
        {"num_bits": 3, "group_size": 32, "symmetric": False},
        {"num_bits": 8, "strategy": "channel"},
        {"num_bits": 8, "strategy": "channel", "inputs": TOKENS},
        {"num_bits": 8, "strategy": "tensor", "symmetric": False, "inputs": TOKENS},
        FLOAT8 | {"strategy": "tensor"},
        FLOAT8 | {"strategy": "channel", "inputs": TOKENS | FLOAT8},
        FLOAT8 | {"strategy": "block", "block_structure": [64, 64]},
    ],
)
def test_what_the_library_wrote_loads_as_it_reads_it(scheme, tmp_path):
    folder = by_the_library(
        floating(**SIZES, initializer_range=0.04), tmp_path / "theirs", **scheme
    )
    model = load(folder)
    assert_same_weights(by_transformers(folder), model)
    rounds = scheme.get("inputs") == TOKENS
    assert ("input int8" in torchq.report(model).rows[1].scheme) == rounds
    assert_is_ordinary(model, tmp_path / "ours", 0.03 if rounds else 1e-3)
    if "block_structure" in scheme:
        with pytest.raises(ValueError, match="only for rows, or for tiles of 128"):
            export(model, tmp_path / "back", FORMAT)
    else:
        export(model, tmp_path / "back", FORMAT, tokenizer=byte_tokenizer())
        assert_same_weights(by_transformers(tmp_path / "back"), model)


@pytest.mark.parametrize(
    "change",
    [
        {"format": "marlin-24"},
        {"moe_sparsity_config": {"pruned": [1]}},
        {"quantization_status": "calibration"},
        {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
        {"sparsity_config": {"format": "sparse-24-bitmask"}},
    ],
)
def test_a_variant_that_we_cannot_hold_is_refused(change, tmp_path):
    export(torchq.quantize_model(floating(**SIZES), "w4a16"), tmp_path, FORMAT)
    config = json.loads((path := tmp_path / "config.json").read_text())
    config["quantization_config"] |= change
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"whose {next(iter(change)).removesuffix('_config')}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actorder": "group"}, "has no weight_g_idx"),
        ({"sub_block_structure": [1, 16]}, "whose sub_block_structure"),
        ({"dynamic": True}, "whose dynamic"),
    ],
)
def test_a_group_s_settings_are_accounted_for(change, message, tmp_path):
    export(torchq.quantize_model(floating(**SIZES), "w4a16"), tmp_path, FORMAT)
    config = json.loads((path := tmp_path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= change
    path.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_the_tokenizer_s_and_processor_s_files_are_carried_unchanged(tmp_path):
    for part in (floating(**SIZES), byte_tokenizer()):
        part.save_pretrained(source := tmp_path / "float")
    (source / "preprocessor_config.json").write_text('{"size": 16}')
    (path := source / "tokenizer.json").write_text(json.dumps(json.loads(path.read_text())))
    model = torchq.quantize_model(hf.AutoModelForCausalLM.from_pretrained(source), "w4a16")
    (tmp_path / "private").write_text("secret")
    (source / "video_preprocessor_config.json").symlink_to(tmp_path / "private")
    with pytest.warns(UserWarning, match="video_preprocessor_config.json' was not copied"):
        export(model, out := tmp_path / "out", FORMAT)
    assert not (out / "video_preprocessor_config.json").exists()
    for name in ("tokenizer.json", "chat_template.jinja", "preprocessor_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()


def test_an_export_that_fails_at_its_last_file_leaves_the_folder_as_it_was(tmp_path):
    export(torchq.quantize_model(floating(**SIZES), "w4a16"), tmp_path, FORMAT)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    tokenizer = mock.Mock(["save_pretrained"])
    tokenizer.save_pretrained.side_effect = OSError(errno.ENOSPC, "No space left on device")
    model = torchq.quantize_model(floating(**SIZES), "fp8")
    with pytest.raises(OSError, match="No space"):
        export(model, tmp_path, FORMAT, tokenizer=tokenizer)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

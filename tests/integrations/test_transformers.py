"""Tiny transformers models, built from configs, through from_pretrained and save_pretrained."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same_bits
from tiny_models import quantized_names, relative_error, snapshot, tokens
from tiny_transformers import (
    MODELS,
    assert_same_model,
    batch_for,
    build,
    enable_checkpointing,
    hf,
    output,
)

import torchq
from torchq._integrations.transformers import internals
from torchq.transformers import TorchQConfig

pytestmark = pytest.mark.xdist_group("transformers")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_loading_saving_and_reloading(name, dtype, tmp_path):
    (source := build(name)).save_pretrained(tmp_path / "float")
    load = type(source).from_pretrained
    model = load(tmp_path / "float", dtype=dtype, quantization_config=TorchQConfig("int4"))
    assert [n for n, p in model.named_parameters() if p.ndim == 2] == []
    assert (model.dtype, model.device.type) == (dtype, "cpu")
    assert 0 < relative_error(output(model), output(source)) < 0.2
    assert_same_model(model, torchq.quantize_model(load(tmp_path / "float", dtype=dtype), "int4"))

    model.save_pretrained(tmp_path / "int4")
    reloaded, problems = load(tmp_path / "int4", output_loading_info=True)
    assert not any(problems.values())
    reloaded.tie_weights()
    assert_same_model(reloaded, model)
    sizes = [(tmp_path / each / "model.safetensors").stat().st_size for each in ("float", "int4")]
    assert sizes[1] < (0.7 if name == "resnet" else 0.3) * sizes[0]


@pytest.mark.parametrize("name", MODELS)
def test_each_way_of_saving_opens_in_the_other(name, tmp_path):
    source = build(name)
    model = torchq.quantize_model(copy.deepcopy(source), calibration=[batch_for(source)])
    assert torchq.report(model, source, batch_for(source)).output_error < 0.03
    model.save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model)
    assert_same_model(torchq.load(source, tmp_path / "model.safetensors"), model)

    torchq.save(model, tmp_path / "model.safetensors")
    assert_same_model(type(model).from_pretrained(tmp_path), model)
    with torch.device("meta"):
        empty = build(name)
    assert_same_model(torchq.load(empty, tmp_path / "model.safetensors"), model)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_generate_takes_the_likeliest_tokens(device, name, tmp_path):
    torchq.quantize_model(source := build(name)).save_pretrained(tmp_path)
    model = type(source).from_pretrained(tmp_path, device_map=device)
    prompt = tokens(1, device)[:, 1:]
    made = model.generate(prompt, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    logits = model(prompt, decoder_input_ids=made)[0] if name == "t5" else model(made)[0]
    logits[..., model.config.eos_token_id] = -torch.inf
    assert torch.equal(logits[:, -5:-1].argmax(2), made[:, -4:])


def test_the_config_takes_calibration_skip_and_overrides(tmp_path):
    (source := build("gpt2")).save_pretrained(tmp_path)
    options = {
        "calibration": [batch_for(source)],
        "skip": [lambda name, module: name.endswith("wpe")],
        "overrides": {"*.mlp": "nf4"},
    }
    config = TorchQConfig("int4", **options)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert_same_model(model, torchq.quantize_model(source, "int4", **options))
    assert model.transformer.h[0].mlp.c_fc.weight.shape == (64, 256)


def test_shards_other_heads_and_saving_over_the_source(tmp_path):
    model = torchq.quantize_model(build("llama"))
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    reloaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_model(hf.AutoModel.from_pretrained(tmp_path), model.model)
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same_model(classifier.model, model.model)
    assert output(classifier).isfinite().all()
    reloaded.save_pretrained(tmp_path)
    assert_same_model(reloaded, model)
    assert_same_model(hf.AutoModelForCausalLM.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_base_model_gains_its_tied_head(name, tmp_path):
    model = torchq.quantize_model(build(name))
    model.base_model.save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("name", "part"),
    [("llama", "model"), ("llama", "model.layers.0.mlp"), ("t5", "encoder"), ("vit", "vit")],
)
def test_the_whole_saves_after_a_part_is_quantized(name, part, tmp_path):
    model = build(name)
    torchq.quantize_model(model.get_submodule(part), "int4")
    model.save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model)


def test_a_layer_placed_by_hand_is_saved(tmp_path):
    model = build("untied")
    model.lm_head = torchq.nn.Linear.from_float(model.lm_head, "int4")
    model.save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model)


def test_a_float_tie_that_the_config_denies_is_kept(tmp_path):
    model = build("untied")
    model.lm_head.weight = model.model.embed_tokens.weight
    torchq.quantize_model(model, skip="lm_head").save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model)


def test_a_weight_of_another_size_is_left_to_transformers(tmp_path):
    build("vit").save_pretrained(tmp_path)
    options = {"num_labels": 5, "quantization_config": TorchQConfig()}
    with pytest.raises(RuntimeError, match="mismatch"):
        hf.ViTForImageClassification.from_pretrained(tmp_path, **options)
    options["ignore_mismatched_sizes"] = True
    model = hf.ViTForImageClassification.from_pretrained(tmp_path, **options)
    assert type(model.classifier) is torch.nn.Linear and output(model).shape == (2, 5)


@pytest.mark.filterwarnings("error")
def test_an_outdated_transformers_gets_a_warning(monkeypatch):
    monkeypatch.setattr(internals.transformers, "__version__", "5.23.0.dev0")
    internals.warn_if_outdated()
    monkeypatch.setattr(internals.transformers, "__version__", "5.9.0")
    with pytest.warns(UserWarning, match=r"transformers 5\.9\.0 is older than 5\.23"):
        internals.warn_if_outdated()


def test_a_config_never_falls_back_to_another_recipe(tmp_path):
    (source := build("gpt2")).save_pretrained(tmp_path)
    given = {"quant_method": "torchq", "recipe": "nf4"}
    model = type(source).from_pretrained(tmp_path, quantization_config=given)
    assert model.transformer.h[0].mlp.c_fc.weight.qtype == "nf4"
    with pytest.raises(ValueError, match="has no recipe"):
        type(source).from_pretrained(tmp_path, quantization_config=model.config.quantization_config)


def test_a_report_looks_past_the_loss():
    source, batch = build("llama"), {"input_ids": tokens()}
    model = torchq.quantize_model(copy.deepcopy(source), "int2")
    reports = [torchq.report(model, source, each) for each in (batch, batch | {"labels": tokens()})]
    assert reports[0].output_error == reports[1].output_error


def test_quantizing_one_model_leaves_another_of_the_same_config(tmp_path):
    model = build("llama")
    other = type(model)(model.config).eval()
    torchq.quantize_model(model)
    other.save_pretrained(tmp_path)
    assert_same_model(type(other).from_pretrained(tmp_path), other)


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet"])
def test_without_our_import_a_folder_is_refused_and_not_loaded_at_random(name, tmp_path):
    torchq.quantize_model(model := build(name)).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("torchq", "unregistered"))
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)


def test_a_folder_that_lost_a_tensor_is_refused(tmp_path):
    torchq.quantize_model(build("llama"), "int4").save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with hf.modeling_utils.safe_open(path, "pt") as file:
        metadata = file.metadata()
    for part in ("codes", "offset"):
        lost = f"model.layers.0.mlp.up_proj.matrix.{part}"
        save_file({name: t for name, t in tensors.items() if name != lost}, path, metadata)
        with pytest.raises(ValueError, match="up_proj' is damaged"):
            hf.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_language_model_exports_and_compiles_whole():
    model, inputs = torchq.quantize_model(build("gpt2"), "int4"), {"use_cache": False}
    expected = model(tokens(), **inputs)[0]
    exported = torch.export.export(model, (tokens(),), inputs).module()
    for each in (exported, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert relative_error(each(tokens(), **inputs)[0], expected) < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_training_resuming_converting_and_reloading(name, tmp_path):
    model, resumed = (torchq.prepare_qat(build(name), "int4") for _ in range(2))
    if model.supports_gradient_checkpointing:
        enable_checkpointing(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    output(model.train()).sin().mean().backward()
    optimizer.step()
    model.eval().save_pretrained(tmp_path / "state")
    resumed.load_state_dict(model.state_dict())
    expected = output(model)
    assert relative_error(output(torchq.convert(resumed)), expected) < 0.01
    resumed.save_pretrained(tmp_path / "int4")
    assert_same_model(type(model).from_pretrained(tmp_path / "int4"), resumed)


def test_weights_that_the_checkpoint_lacks_stay_floating(tmp_path):
    build("bert", max_position_embeddings=8).save_pretrained(tmp_path)
    load = hf.AutoModelForSequenceClassification.from_pretrained
    for calibration in (None, [tokens()]):
        config = TorchQConfig("int4", calibration=calibration)
        with pytest.warns(UserWarning, match="'bert.pooler.dense': the checkpoint has no weights"):
            model = load(tmp_path, quantization_config=config)
        floating = [name for name, p in model.named_parameters() if p.ndim == 2]
        assert floating == ["bert.pooler.dense.weight", "classifier.weight"]
        assert "still to be trained" in torchq.report(model).rows[-1].reason
    assert "classifier" in quantized_names(torchq.quantize_model(model))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dequantize", [torchq.dequantize_model, lambda model: model.dequantize()])
def test_a_dequantized_model_is_an_ordinary_one(name, dequantize, tmp_path):
    (source := build(name)).save_pretrained(tmp_path / "float")
    load = type(source).from_pretrained
    load(tmp_path / "float", quantization_config=TorchQConfig("nf4")).save_pretrained(tmp_path)
    expected = output(model := load(tmp_path))
    assert dequantize(model) is model and not model.is_quantized
    torch.testing.assert_close(output(model), expected)
    assert list(dict(model.named_parameters())) == list(dict(source.named_parameters()))
    assert model.all_tied_weights_keys == source.all_tied_weights_keys

    model.save_pretrained(tmp_path / "again")
    assert "torchq" not in (tmp_path / "again" / "config.json").read_text()
    files = (load_file(tmp_path / each / "model.safetensors") for each in ("float", "again"))
    assert next(files).keys() == next(files).keys()
    assert_same_bits(output(load(tmp_path / "again")), output(model))
    torchq.quantize_model(model).save_pretrained(tmp_path / "int8")
    assert_same_model(load(tmp_path / "int8"), model)


def test_dequantize_takes_a_dtype():
    model = torchq.quantize_model(build("llama")).dequantize(torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_resizing_the_embeddings_says_to_dequantize_and_then_works():
    model = torchq.quantize_model(build("llama"), "nf4")
    expected = output(model)
    with pytest.raises(RuntimeError, match=r"torchq.dequantize_model\(model\).*model.dequantize"):
        model.resize_token_embeddings(48)
    assert_same_bits(output(model), expected)
    model.dequantize().resize_token_embeddings(48)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(output(model)[..., :40], expected)


def test_a_model_with_folded_norms_reloads_once_it_is_floating_again(tmp_path):
    model = torchq.dequantize_model(torchq.convert(torchq.prepare_qat(build("resnet"))))
    assert any(isinstance(module, torchq.nn.Folded) for module in model.modules())
    model.save_pretrained(tmp_path)
    assert_same_model(type(model).from_pretrained(tmp_path), model)


@pytest.mark.parametrize("change", [torchq.quantize_model, torchq.prepare_qat])
@pytest.mark.parametrize("part", ["", "model.layers"])
def test_a_model_that_bitsandbytes_quantized_is_refused(change, part, tmp_path):
    build("llama").save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    before = snapshot(model)
    with pytest.raises(ValueError, match="bitsandbytes has already quantized"):
        change(model.get_submodule(part))
    assert snapshot(model) == before and model.config.quantization_config.load_in_4bit


@pytest.mark.parametrize(
    "change",
    [
        "torchq.quantize_model(model.lm_head)",
        "model.lm_head = torchq.nn.Linear(torchq.quantize(model.lm_head.weight.detach(), axis=0))",
    ],
)
def test_transformers_is_touched_only_once_one_of_its_models_is_involved(change, tmp_path):
    program = f"""
import sys, torch, torchq
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel
model = LlamaForCausalLM(LlamaConfig(**{MODELS["untied"][1]}))
save = PreTrainedModel.save_pretrained
assert not torch.nn.modules.module._global_module_registration_hooks
torchq.save(torchq.quantize_model(torch.nn.Linear(8, 8)), "plain")
assert PreTrainedModel.save_pretrained is save and "torchq.transformers" not in sys.modules
{change}
model.save_pretrained("folder")
"""
    path = os.pathsep.join([str(Path(torchq.__file__).parents[1]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, env=environment)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "folder")
    assert quantized_names(model) == ["lm_head"]


def test_codes_are_not_quantized_as_if_they_were_weights(tmp_path):
    build("llama").save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: (100 * tensors[name]).to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)}
    save_file({key: x.clone() for key, x in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="is already quantized"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=TorchQConfig())


def test_a_state_dict_that_saving_would_ignore_is_refused(tmp_path):
    model = torchq.quantize_model(build("llama"), "int4")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=state)
    state["model.norm.weight"] *= 2
    with pytest.raises(ValueError, match=r"has another 'model\.norm\.weight'"):
        model.save_pretrained(tmp_path, state_dict=state)
    assert_same_model(type(model).from_pretrained(tmp_path), model)

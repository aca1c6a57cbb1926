"""Tiny transformers models, built from configs, through from_pretrained and save_pretrained."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same_bits
from tiny_models import quantized_names, relative_error, tokens

import torchq

hf = pytest.importorskip("transformers")
from torchq.transformers import TorchQConfig  # noqa: E402

pytestmark = pytest.mark.xdist_group("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGES = {"image_size": 16, "patch_size": 8}
T5 = {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 1, "num_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES | TEXT | {"tie_word_embeddings": True}),
    "untied": ("LlamaForCausalLM", SIZES | TEXT),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_layer": 1, "n_head": 2} | TEXT),
    "t5": ("T5ForConditionalGeneration", T5 | TEXT | {"decoder_start_token_id": 0}),
    "bert": ("BertForMaskedLM", SIZES | TEXT),
    "no_norm_weights": ("OlmoForCausalLM", SIZES | TEXT),
    "attention": ("SiglipVisionModel", SIZES | IMAGES),
    "vit": ("ViTForImageClassification", SIZES | IMAGES | {"num_labels": 40}),
    "resnet": ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [64], "depths": [1]}),
}


def build(name):
    kind, options = getattr(hf, MODELS[name][0]), MODELS[name][1]
    return kind(kind.config_class(**options)).eval()


def batch_for(model):
    if model.main_input_name == "pixel_values":
        pixels = torch.arange(2 * 3 * 16 * 16).view(2, 3, 16, 16).sin()
        return {"pixel_values": pixels.to(model.dtype)}
    decoder = {"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {}
    return {"input_ids": tokens(), **decoder}


def output(model):
    return model(**batch_for(model))[0]


def matrices(model):
    return len({model.get_submodule(name).matrix for name in quantized_names(model)})


def assert_same_model(actual, expected):
    assert quantized_names(actual) == quantized_names(expected)
    assert matrices(actual) == matrices(expected)
    assert_same_bits(output(actual), output(expected))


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
    assert model.classifier.weight.qtype == "int8" and output(model).shape == (2, 5)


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
        model.activation_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    output(model.train()).sin().mean().backward()
    optimizer.step()
    model.eval().save_pretrained(tmp_path / "state")
    resumed.load_state_dict(model.state_dict())
    expected = output(model)
    assert relative_error(output(torchq.convert(resumed)), expected) < 0.01
    resumed.save_pretrained(tmp_path / "int4")
    assert_same_model(type(model).from_pretrained(tmp_path / "int4"), resumed)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", "all-linear"), ("gpt2", "all-linear"), ("untied", ["embed_tokens", "lm_head"])],
)
def test_lora_trains_on_a_frozen_model(device, name, targets, tmp_path):
    peft = pytest.importorskip("peft")
    (source := build(name)).save_pretrained(tmp_path)

    def frozen():
        config = TorchQConfig("int4")
        return type(source).from_pretrained(tmp_path, quantization_config=config).to(device)

    base, x = frozen(), tokens(device=device)
    base.activation_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets, lora_alpha=32))
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
    assert trained and all("lora_" in n for n in trained)
    optimizer, losses = torch.optim.Adam(trained.values(), 0.005), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(model.train()(x, labels=x).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5
    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(frozen(), tmp_path / "adapter")
    assert_same_bits(reloaded(x).logits, model.eval()(x).logits)
    with pytest.raises(RuntimeError, match="read-only"):
        reloaded.merge_and_unload()

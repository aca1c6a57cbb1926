"""Quantized models with PEFT's adapters."""

import copy
import pickle

import peft
import pytest
import torch
from support import assert_same_bits
from tiny_models import Mixed, quantized_names, relative_error, tokens
from tiny_transformers import build, enable_checkpointing, hf, output
from torch import nn

import torchq
from torchq.transformers import TorchQConfig

pytestmark = [
    pytest.mark.xdist_group("peft"),
    pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers|fan_in)"),
]


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def train(model, run=output):
    """Takes a few steps, and checks that every trainable parameter moved."""
    before = {name: p.detach().clone() for name, p in trainable(model).items()}
    optimizer = torch.optim.Adam(trainable(model).values(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        run(model.eval()).sin().mean().backward()
        optimizer.step()
    assert [name for name, p in trainable(model).items() if torch.equal(p, before[name])] == []
    return model


def lora(**options):
    return lambda: peft.LoraConfig(**{"target_modules": "all-linear"} | options)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", "all-linear"), ("gpt2", "all-linear"), ("untied", ["embed_tokens", "lm_head"])],
)
def test_lora_trains_on_a_frozen_model(device, name, targets, tmp_path):
    (source := build(name)).save_pretrained(tmp_path)

    def frozen():
        config = TorchQConfig("int4")
        return type(source).from_pretrained(tmp_path, quantization_config=config).to(device)

    base, x = frozen(), tokens(device=device)
    enable_checkpointing(base)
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
    with pytest.raises(RuntimeError, match=r"read-only.*dequantize_model"):
        reloaded.merge_and_unload()


ADAPTERS = {
    "lora": ("llama", lora()),
    "transposed": ("gpt2", lora()),
    "dora": ("llama", lora(use_dora=True)),
    "tied_table": ("llama", lora(target_modules=["embed_tokens", "q_proj"])),
    "whole_head": ("llama", lora(modules_to_save=["lm_head"])),
    "whole_table": ("untied", lora(modules_to_save=["embed_tokens", "norm"])),
    "whole_block": ("untied", lora(target_modules=["q_proj"], modules_to_save=["mlp"])),
    "known_head": ("vit", lora(target_modules=["q_proj"], modules_to_save=["classifier"])),
    "tokens": ("untied", lora(trainable_token_indices=[3, 6])),
    "tied_tokens": ("llama", lora(trainable_token_indices=[3, 6])),
    "tied_copies": ("llama", lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "convolution": ("resnet", lora(target_modules=["convolution"])),
    "ia3": ("llama", peft.IA3Config),
    "ln_tuning": ("llama", lambda: peft.LNTuningConfig(target_modules=["q_proj", "norm"])),
}


@pytest.mark.filterwarnings("ignore:torchq.*needs float weights")
@pytest.mark.parametrize("case", ADAPTERS)
@pytest.mark.parametrize("quantizes_first", [True, False])
def test_what_peft_is_asked_to_train_trains_saves_and_merges(case, quantizes_first, tmp_path):
    name, config = ADAPTERS[case]
    source = build(name)
    expected = trainable(peft.get_peft_model(copy.deepcopy(source), config())).keys()

    def adapted(adapt):
        model = copy.deepcopy(source)
        if quantizes_first:
            return adapt(torchq.quantize_model(model, "nf4"))
        return torchq.quantize_model(adapt(model), "nf4")

    model = train(adapted(lambda base: peft.get_peft_model(base, config())))
    assert trainable(model).keys() == expected
    assert quantized_names(model) or (case == "convolution" and quantizes_first)
    trained = output(model)
    model.save_pretrained(tmp_path)
    reloaded = adapted(lambda base: peft.PeftModel.from_pretrained(base, tmp_path))
    assert relative_error(output(reloaded), trained) < 1e-6

    if quantized_names(model):
        torchq.dequantize_model(model)
    assert trainable(model).keys() == expected
    if quantizes_first or case != "tied_table":
        assert relative_error(output(model.merge_and_unload()), trained) < 1e-5


@pytest.mark.parametrize("case", ["tied_tokens", "tied_copies"])
def test_an_adapter_that_was_trained_on_a_float_tied_model_loads_on_a_quantized_one(case, tmp_path):
    source = build("llama")
    model = train(peft.get_peft_model(copy.deepcopy(source), ADAPTERS[case][1]()))
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="a table and its tied head needs float weights"):
        loaded = peft.PeftModel.from_pretrained(torchq.quantize_model(source), tmp_path)
    assert relative_error(output(loaded), output(model)) < 0.03


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PromptEncoderConfig])
def test_prompts_train_on_a_quantized_table(name, config, tmp_path):
    base = torchq.quantize_model(build(name), "nf4")
    options = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    if config is peft.PromptTuningConfig:
        options["prompt_tuning_init"] = "SAMPLE_VOCAB"
    model = train(peft.get_peft_model(copy.deepcopy(base), config(**options)))
    assert isinstance(model.word_embeddings, torchq.nn.Embedding)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        output(peft.PeftModel.from_pretrained(base, tmp_path)), output(model)
    )


def test_torchs_fused_encoder_does_not_bypass_an_adapter_after_dequantizing():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 3, 16)
    config = peft.LoraConfig(target_modules=["linear1"], init_lora_weights=False)
    model = peft.get_peft_model(torchq.quantize_model(layer, "nf4"), config).eval()
    with torch.no_grad():
        expected = model(x)
        torch.testing.assert_close(torchq.dequantize_model(model)(x), expected)


def test_a_new_head_trains_and_saves(tmp_path):
    build("llama").save_pretrained(tmp_path)

    def base():
        options = {"num_labels": 3, "quantization_config": TorchQConfig("int4")}
        return hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)

    model = train(peft.get_peft_model(base(), peft.LoraConfig(task_type="SEQ_CLS")))
    assert "base_model.model.score.modules_to_save.default.weight" in trainable(model)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert_same_bits(output(reloaded), output(model))


@pytest.mark.parametrize("quantizes_first", [True, False])
def test_a_second_adapter_on_a_copy_trains_its_head_too(quantizes_first):
    config, model = lora(modules_to_save=["lm_head"]), build("untied")
    if quantizes_first:
        model = peft.get_peft_model(torchq.quantize_model(model), config())
    else:
        model = torchq.quantize_model(peft.get_peft_model(model, config()))
    model = pickle.loads(pickle.dumps(model))
    model.add_adapter("second", config())
    model.set_adapter("second")
    assert "base_model.model.lm_head.modules_to_save.second.weight" in trainable(train(model))
    assert isinstance(model.base_model.model.lm_head.original_module, torchq.nn.Linear)


def test_adapters_on_a_float_model_have_nothing_of_ours():
    model = peft.get_peft_model(build("untied"), lora(modules_to_save=["lm_head"])())
    assert b"torchq" not in pickle.dumps(model)


def test_a_layer_that_an_adapter_makes_floating_is_named():
    model = torchq.quantize_model(nn.Sequential(nn.Conv2d(16, 8, 3)), "int4")
    with pytest.warns(UserWarning, match="the Conv2d that it wraps is no longer quantized"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))


def test_a_prompt_encoder_and_adapted_attention_stay_floating():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(build("llama"), config)
    expected = trainable(model).keys()
    assert trainable(torchq.quantize_model(model)).keys() == expected

    model = peft.get_peft_model(Mixed(), peft.LoraConfig(target_modules=["attention"]))
    with pytest.warns(UserWarning, match="its adapter rewrites its weight"):
        train(torchq.quantize_model(model, "nf4"), lambda model: model(tokens()))


def test_a_wrapped_head_is_still_stored_as_a_head():
    model = peft.get_peft_model(build("untied"), peft.LoraConfig(target_modules=["lm_head"]))
    assert torchq.quantize_model(model, "int4").lm_head.base_layer.weight.qtype == "int8"


def test_an_adapter_can_be_taken_off():
    model = torchq.quantize_model(build("llama"), "int4")
    expected = output(model)
    adapted = peft.get_peft_model(model, lora(init_lora_weights=False)())
    assert not torch.equal(output(adapted), expected)
    assert_same_bits(output(adapted.unload()), expected)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_preparing_for_training_checkpoints_and_widens_as_with_bitsandbytes(name, tmp_path):
    build(name).save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "quantization_config": TorchQConfig("nf4")}
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)
    model = peft.prepare_model_for_kbit_training(model)
    assert model.is_gradient_checkpointing
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).train()
    assert model.get_input_embeddings()(tokens()).dtype == torch.float32
    output(model).sum().backward()
    assert all(parameter.grad is not None for parameter in trainable(model).values())
    # IA3 would look for bitsandbytes' layers, even where that isn't installed.
    assert not hasattr(model, "is_loaded_in_8bit")


def test_a_tie_that_an_adapter_hid_is_saved_after_merging(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    adapter = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[4, 5])
    adapted = peft.get_peft_model(torchq.quantize_model(hf.LlamaForCausalLM(config)), adapter)
    merged = torchq.dequantize_model(adapted).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same_bits(
        hf.LlamaForCausalLM.from_pretrained(tmp_path).lm_head.weight, merged.lm_head.weight
    )


def test_an_adapter_on_a_weight_norm_is_merged_before_the_norm_returns():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)))
    names, x = list(model.state_dict()), torch.randn(3, 32)
    adapter = peft.LoraConfig(target_modules="0", init_lora_weights=False)
    adapted = peft.get_peft_model(torchq.quantize_model(model, "nf4"), adapter)
    expected = adapted(x)
    with pytest.warns(UserWarning, match="call dequantize_model again"):
        merged = torchq.dequantize_model(adapted).merge_and_unload()
    assert sorted(torchq.dequantize_model(merged).state_dict()) == sorted(names)
    assert relative_error(merged(x), expected) < 1e-5


def test_a_copy_that_peft_keeps_in_an_unknown_place_is_refused(monkeypatch):
    monkeypatch.setattr(torchq._integrations.peft, "_HOLDERS_OF_COPIES", ())
    config = peft.LoraConfig(target_modules=["head"], modules_to_save=["narrow"])
    with pytest.raises(RuntimeError, match="would train a quantized layer in 'modules_to_save'"):
        peft.get_peft_model(torchq.quantize_model(Mixed()), config)


@pytest.mark.parametrize("target", ["c_attn", "attn.c_proj"], ids=["oblong", "square"])
def test_dora_trains_on_transposed_layers_that_are_already_quantized(target):
    model = torchq.quantize_model(build("gpt2"), "nf4")
    before = output(model).detach()
    config = peft.LoraConfig(use_dora=True, target_modules=[target])
    model = peft.get_peft_model(model, config).eval()
    assert relative_error(output(model), before) < 1e-5
    train(model)
    trained = output(model.eval()).detach()
    assert relative_error(output(torchq.dequantize_model(model).merge_and_unload()), trained) < 1e-4

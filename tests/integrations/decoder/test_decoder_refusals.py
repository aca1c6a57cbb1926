"""What the kernels can't serve takes the ordinary path, and a fused model is still a model."""

import copy
import gc
import inspect
import json
import logging
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits
from tiny_decoders import EXACT, cache_of, error, floating, fused, hf, pair, served, text, using
from tiny_transformers import build

import torchq
from torchq.transformers import fuse_decoder

CLOSE = 1e-3


def test_gradients_are_the_ordinary_ones():
    model, ordinary = pair()
    tokens = text(2, 6)
    with served(False):
        model(tokens, labels=tokens).loss.backward()
    ordinary(tokens, labels=tokens).loss.backward()
    for mine, theirs in zip(model.parameters(), ordinary.parameters(), strict=True):
        assert_same_bits(mine.grad, theirs.grad)

    model.requires_grad_(False)
    with served():
        model(tokens)
    with served(False):
        assert model(inputs_embeds=torch.randn(1, 3, 96, requires_grad=True)).logits.requires_grad


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda _: {"output_hidden_states": True}, "argument output_hidden_states"),
        (lambda _: {"output_attentions": True}, "argument output_attentions"),
        (lambda _: {"is_causal": False}, "argument is_causal"),
        (lambda _: {"attention_mask": torch.zeros(2, 1, 6, 6)}, "attention mask"),
        (lambda _: {"attention_mask": torch.ones(2, 0)}, "mask is empty"),
        (
            lambda _: {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
            "packs several texts",
        ),
        (lambda model: using(hf.StaticCache(model.config, 9)), "StaticCache"),
    ],
)
@torch.no_grad()
def test_a_call_that_cannot_be_served_is_ordinary_and_logs_why(arguments, reason, caplog):
    model, ordinary = pair(attn_implementation="eager")
    tokens = text(2, 6)
    with served(False), caplog.at_level(logging.INFO, "torchq"):
        actual = model(tokens, **arguments(model))
    expected = ordinary(tokens, **arguments(ordinary))
    assert_same_bits(actual.logits, expected.logits)
    assert actual.keys() == expected.keys() and reason in caplog.text
    with served():
        model(tokens)


@torch.no_grad()
def test_autocast_vmap_and_hooks_for_all_modules_take_the_ordinary_path():
    model, ordinary = pair(attn_implementation="eager")
    tokens, seen = text(1, 4), []
    with served(False), torch.autocast("cpu"):
        assert_same_bits(model(tokens).logits, ordinary(tokens).logits)
    unbuilt = copy.deepcopy(model)
    with served(False):
        torch.vmap(lambda x: unbuilt(inputs_embeds=x).logits)(torch.ones(2, 1, 3, 96))
    register = torch.nn.modules.module.register_module_forward_hook
    with served(False), register(lambda module, *_: seen.append(module)):
        model(tokens)
    assert model.model.layers[1].mlp in seen


def wrap_forward(block):
    forward = block.mlp.forward
    block.mlp.forward = lambda x: 2 * forward(x)


def requantize(block):
    torchq.dequantize_model(block.mlp)
    torchq.quantize_model(block.mlp, "nf4")


@pytest.mark.parametrize(
    ("change", "is_served"),
    [
        (lambda block: block.register_forward_hook(lambda *args: 2 * args[-1]), False),
        (lambda block: block.mlp.up_proj.register_forward_pre_hook(lambda _, x: -x[0]), False),
        (wrap_forward, False),
        (lambda block: torchq.dequantize_model(block.mlp.to(torch.float32)), False),
        (lambda block: setattr(block.mlp, "act_fn", torch.nn.Tanh()), False),
        (lambda block: setattr(block.mlp, "act_fn", torch.nn.GELU()), True),
        (requantize, True),
        (lambda block: block.input_layernorm.weight.mul_(2), True),
        (lambda block: block.mlp.up_proj.matrix.codes.neg_(), True),
        (lambda block: setattr(block.mlp.up_proj.bias, "data", torch.ones(104)), True),
        (lambda block: setattr(block.mlp.up_proj, "bias", None), True),
        (lambda block: block.share_memory(), True),
    ],
)
@torch.no_grad()
def test_a_change_between_two_tokens_is_followed(change, is_served):
    prompt, token, logits = text(1, 5), text(1, 1), []
    model, ordinary = pair()
    caches = [cache_of(each(prompt)) for each in (model, ordinary)]
    change(model.model.layers[1])
    change(ordinary.model.layers[1])
    with served(is_served):
        logits = model(token, **using(caches[0])).logits
    assert error(logits, ordinary(token, **using(caches[1])).logits) < CLOSE


@torch.no_grad()
def test_the_kernels_return_once_the_obstacle_is_gone():
    model, _ = pair(attention_dropout=0.5)
    tokens = text(1, 5)
    expected = model(tokens).logits
    with served(False), model.model.norm.register_forward_hook(lambda *_: None):
        model(tokens)
    with served(False):
        model.train()(tokens)
    with served(False):
        model.eval().double()(tokens)
    with served():
        assert_same_bits(model.to(torch.float32)(tokens).logits, expected)


@torch.no_grad()
def test_changed_attributes_and_loaded_weights_are_followed():
    (model, _), (_, other) = pair(), pair()
    model.load_state_dict(other.state_dict())
    for each in (model, other):
        each.model.layers[0].self_attn.scaling = 0.5
    tokens = text(1, 5)
    with served():
        assert error(model(tokens).logits, other(tokens).logits) < CLOSE


def double_the_mlp(model, monkeypatch):
    kind = type(model.model.layers[0].mlp)
    doubled = type("Doubled", (kind,), {"forward": lambda self, x: 2 * kind.forward(self, x)})
    model.model.layers[0].mlp.__class__ = doubled


def patch_the_mlp(model, monkeypatch):
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)


def use_a_function(model, monkeypatch):
    del model.model.layers[0].mlp.act_fn
    model.model.layers[0].mlp.act_fn = torch.relu


@pytest.mark.parametrize(
    ("family", "change", "is_served"),
    [
        ("mistral", lambda m, _: setattr(m.config, "sliding_window", None), True),
        ("phi3", lambda m, _: setattr(m.config, "sliding_window", 5), True),
        ("qwen2", lambda m, _: setattr(m.config, "sliding_window", 5), False),
        ("gemma3", lambda m, _: m.config.layer_types.reverse(), False),
        ("gemma3", lambda m, _: m.model.layers.pop(0), False),
        ("gemma3", lambda m, _: m.model.layers.pop(1), True),
        ("gemma3", lambda m, _: setattr(m.model, "norm", torch.nn.LayerNorm(96)), False),
        ("llama", lambda m, _: setattr(m.model, "norm", torch.nn.Identity()), False),
        ("llama", double_the_mlp, False),
        ("llama", patch_the_mlp, False),
        ("llama", use_a_function, False),
    ],
)
@torch.no_grad()
def test_surgery_after_fusing_is_followed(family, change, is_served, monkeypatch):
    model, ordinary = pair(family)
    change(model, monkeypatch)
    change(ordinary, monkeypatch)
    tokens = text(1, 40)
    with served(is_served):
        actual = model(tokens, use_cache=False).logits
    assert error(actual, ordinary(tokens, use_cache=False).logits) < CLOSE


@torch.no_grad()
def test_offloading_is_ordinary_until_its_hooks_are_removed():
    import accelerate

    model, _ = pair()
    tokens = text(1, 5)
    expected = model(tokens).logits
    accelerate.cpu_offload(model, execution_device="cpu")
    assert error(model(tokens).logits, expected) < CLOSE
    accelerate.hooks.remove_hook_from_submodules(model)
    with served():
        assert_same_bits(model(tokens).logits, expected)
        assert_same_bits(fused(model)(tokens).logits, expected)


@torch.no_grad()
def test_adapters_are_ordinary_until_they_are_unloaded():
    import peft

    model, ordinary = pair()
    tokens, adapted = text(1, 5), []
    for each in (model, ordinary):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(each, config))
    with served(False):
        assert_same_bits(adapted[0](tokens).logits, adapted[1](tokens).logits)
    with served():
        assert error(adapted[0].unload()(tokens).logits, adapted[1].unload()(tokens).logits) < CLOSE


def without_first_block(model):
    del model.model.layers[0]
    return model


def with_hook(model):
    model.model.layers[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torchq.quantize_model(build("gpt2")), "none of the decoders.*LlamaModel"),
        (floating, "layers.0.self_attn.q_proj is not quantized"),
        (
            lambda: torchq.quantize_model(floating(), skip=["*.1.mlp.up_proj"]),
            "1.mlp.up_proj is not",
        ),
        (lambda: torchq.quantize_model(floating(hidden_act="relu")), "neither SiLU nor GELU"),
        (lambda: torchq.quantize_model(floating().double()), "float64"),
        (lambda: with_hook(torchq.quantize_model(floating())), "layers.1 has a hook"),
        (lambda: without_first_block(torchq.quantize_model(floating())), "has the layer_idx 1"),
        (
            lambda: torchq.quantize_model(floating(), torchq.Recipe(torchq.Weights("int8", 5))),
            "q_proj has no CPU kernel",
        ),
        (
            lambda: torchq.quantize_model(floating("gemma3", attn_logit_softcapping=30.0)),
            "attn_logit_softcapping is set",
        ),
        (
            lambda: torchq.quantize_model(floating("gemma3", use_bidirectional_attention=True)),
            "not causal",
        ),
    ],
)
def test_a_model_that_cannot_be_fused_is_left_with_a_warning(make, reason):
    model = make()
    with pytest.warns(UserWarning, match=f"left this .* as it is, because .*{reason}") as caught:
        assert fuse_decoder(model) is model
    assert not any("forward" in vars(module) for module in model.modules())
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"norm_shift": 0.0}, "keys of block 0"),
        ({"key_norm": None}, "keys of block 0"),
        ({"query_norm": None}, "output of block 0"),
        ({"after_mlp": None}, "output of block 0"),
        ({"mlp_inputs": ("mlp.up_proj", "mlp.gate_proj")}, "output of block 0"),
        ({"window": None}, "sliding windows"),
        ({"mlp_output": "mlp.renamed"}, "not laid out as expected.*renamed"),
    ],
)
def test_an_entry_that_no_longer_matches_its_family_is_not_trusted(mistake, reason, monkeypatch):
    monkeypatch.setitem(
        FAMILIES, "Gemma3TextModel", replace(FAMILIES["Gemma3TextModel"], **mistake)
    )
    with pytest.warns(UserWarning, match=reason):
        fuse_decoder(torchq.quantize_model(floating("gemma3")))


def test_bad_arguments_are_errors():
    model, _ = pair()
    with pytest.raises(ValueError, match="cache must be None or \"int8\", but got 'int4'"):
        fuse_decoder(model, cache="int4")
    with pytest.raises(TypeError, match="torchq"):
        fuse_decoder("a name")
    with torch.no_grad(), pytest.raises(ValueError, match="exactly one of input_ids"):
        model()


def contents(folder):
    """safetensors writes the keys of its metadata in any order, so its header is parsed."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    weights = files.pop("model.safetensors")
    end = 8 + int.from_bytes(weights[:8], "little")
    return files, json.loads(weights[8:end]), weights[end:]


def test_saving_gives_the_same_files(tmp_path):
    model, ordinary = pair("qwen3", "int4")
    model.generate(text(1, 3), max_new_tokens=2)
    model.save_pretrained(tmp_path / "fused")
    ordinary.save_pretrained(tmp_path / "ordinary")
    assert contents(tmp_path / "fused") == contents(tmp_path / "ordinary")
    loaded = fused(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "fused"))
    tokens = text(1, 4)
    with torch.no_grad(), served():
        assert_same_bits(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@torch.no_grad()
def test_a_copy_is_fused_and_independent(duplicate):
    model, _ = pair(cache="int8")
    tokens = text(1, 4)
    expected, twin = model(tokens).logits, duplicate(model)
    model.model.norm.weight.zero_()
    with served():
        assert_same_bits(twin(tokens).logits, expected)


def test_deleting_a_model_frees_it_at_once():
    model, _ = pair()
    model.generate(text(1, 3), max_new_tokens=2)
    gc.collect()
    gc.disable()
    try:
        layer = weakref.ref(model.model.layers[0].mlp.up_proj)
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_training_a_dequantized_model_frees_its_codes():
    model, _ = pair()
    codes = weakref.ref(model.model.layers[0].mlp.up_proj.matrix.codes)
    torchq.dequantize_model(model)(text(1, 3))
    gc.collect()
    assert codes() is None


@torch.no_grad()
def test_the_decoder_takes_its_arguments_as_before():
    model, ordinary = pair()
    assert inspect.signature(model.model.forward) == inspect.signature(ordinary.model.forward)
    arguments = text(2, 4), torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]])
    with served():
        hidden, cache = model.model(*arguments, return_dict=False)
        assert cache_of(model.model(*arguments, use_cache=False)) is None
    assert error(hidden[:, 1:], ordinary.model(*arguments)[0][:, 1:]) < CLOSE
    assert type(cache) is hf.DynamicCache and cache.get_seq_length() == 4


@torch.no_grad()
def test_exporting_records_the_ordinary_layers():
    model, ordinary = pair(recipe=EXACT, use_cache=False)
    tokens = text(1, 4)
    for strict in (False, True):
        program = torch.export.export(model, (tokens,), strict=strict)
        assert error(program.module()(tokens).logits, ordinary(tokens).logits) < 1e-5

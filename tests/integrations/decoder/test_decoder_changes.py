"""A fused model follows any change, says when it runs its own code, and is still a model."""

import copy
import gc
import inspect
import json
import pickle
import signal
import weakref

import pytest
import torch
from support import assert_same_bits
from tiny_decoders import (
    CLOSE,
    EXACT,
    IN_PARTS,
    cache_of,
    error,
    floating,
    fused,
    hf,
    pair,
    served,
    text,
    using,
)
from transformers.models.llama import modeling_llama

import torchq
from torchq.transformers import fuse_decoder

pytestmark = pytest.mark.filterwarnings("ignore:torchq. a .* runs unfused")


def test_gradients_are_the_ordinary_ones():
    model, ordinary = pair()
    tokens = text(2, 6)
    with served(False), pytest.warns(UserWarning, match="needs gradients"):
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
    "arguments",
    [
        {"output_hidden_states": True},
        {"output_attentions": True},
        {"is_causal": False},
        {"attention_mask": torch.zeros(2, 1, 6, 6)},
        {"attention_mask": torch.ones(2, 0)},
        {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
@torch.no_grad()
def test_unusual_arguments_mean_what_they_did(arguments):
    model, ordinary = pair(attn_implementation="eager")
    tokens = text(2, 6)
    # The first call for hidden states or attentions adds transformers' own hooks.
    first, expected = model(tokens, **arguments), ordinary(tokens, **arguments)
    with served():
        again = model(tokens, **arguments)
    for actual in (first, again):
        assert actual.keys() == expected.keys()
        assert error(actual.logits, expected.logits) < CLOSE
        for name in actual.keys() & {"hidden_states", "attentions"}:
            assert error(torch.stack(actual[name]), torch.stack(expected[name])) < CLOSE
    with served():
        assert error(model(tokens).logits, ordinary(tokens).logits) < CLOSE


@torch.no_grad()
def test_a_static_cache_leaves_attention_to_the_model_with_one_warning():
    model, ordinary = pair()
    tokens = text(2, 6)
    expected = ordinary(tokens, **using(hf.StaticCache(model.config, 9))).logits
    with served(IN_PARTS), pytest.warns(UserWarning, match="cache is a StaticCache") as caught:
        for _ in range(2):
            actual = model(tokens, **using(hf.StaticCache(model.config, 9))).logits
    assert error(actual, expected) < CLOSE and len(caught) == 1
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
        (lambda block: block.register_forward_hook(lambda *args: 2 * args[-1]), IN_PARTS),
        (lambda block: block.mlp.up_proj.register_forward_pre_hook(lambda _, x: -x[0]), IN_PARTS),
        (wrap_forward, True),
        (lambda block: torchq.dequantize_model(block.mlp.to(torch.float32)), True),
        (lambda block: setattr(block.mlp, "act_fn", torch.nn.Tanh()), True),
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
    with served(IN_PARTS), model.model.norm.register_forward_hook(lambda *_: None):
        model(tokens)
    assert not torch.equal(model.train()(tokens).logits, model(tokens).logits)
    assert error(model.eval().double()(tokens).logits, expected.double()) < CLOSE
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
    ("family", "change"),
    [
        ("mistral", lambda m, _: setattr(m.config, "sliding_window", None)),
        ("phi3", lambda m, _: setattr(m.config, "sliding_window", 5)),
        ("qwen2", lambda m, _: setattr(m.config, "sliding_window", 5)),
        ("gemma3", lambda m, _: m.config.layer_types.reverse()),
        ("gemma3", lambda m, _: m.model.layers.pop(0)),
        ("gemma3", lambda m, _: m.model.layers.pop(1)),
        ("gemma3", lambda m, _: setattr(m.model, "norm", torch.nn.LayerNorm(96))),
        ("llama", lambda m, _: setattr(m.model, "norm", torch.nn.Identity())),
        ("llama", double_the_mlp),
        ("llama", patch_the_mlp),
        ("llama", use_a_function),
    ],
)
@torch.no_grad()
def test_surgery_after_fusing_is_followed(family, change, monkeypatch):
    model, ordinary = pair(family)
    model(text(1, 40), use_cache=False)
    change(model, monkeypatch)
    change(ordinary, monkeypatch)
    tokens = text(1, 40)
    with served():
        actual = model(tokens, use_cache=False).logits
    assert error(actual, ordinary(tokens, use_cache=False).logits) < CLOSE


def patch_the_rotation(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, -k))


def patch_the_attention(monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda *a, **k: (-forward(*a, **k)[0], None)
    )


def register_an_attention(monkeypatch):
    attend = hf.AttentionInterface._global_mapping["sdpa"]
    monkeypatch.setitem(
        hf.AttentionInterface._global_mapping,
        "sdpa",
        lambda module, query, *rest, **options: attend(module, 3 * query, *rest, **options),
    )


@pytest.mark.parametrize("is_later", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("patch", [patch_the_rotation, patch_the_attention, register_an_attention])
@torch.no_grad()
def test_patched_code_is_followed_and_so_is_its_removal(patch, is_later, monkeypatch):
    ordinary, tokens = torchq.quantize_model(floating(), EXACT), text(1, 9)
    unpatched = ordinary(tokens).logits
    if not is_later:
        patch(monkeypatch)
    model = fused(copy.deepcopy(ordinary))
    model(tokens)
    if is_later:
        patch(monkeypatch)
    expected = ordinary(tokens).logits
    with served():
        assert error(model(tokens).logits, expected) < CLOSE < 0.1 < error(unpatched, expected)
        monkeypatch.undo()
        assert error(model(tokens).logits, unpatched) < CLOSE


@torch.no_grad()
def test_a_shallow_copy_of_the_decoder_runs_its_own_layers():
    tokens, results = text(1, 9), []
    for each in pair():
        before, twin = each.model(tokens)[0], copy.copy(each.model)
        twin._modules = twin._modules | {"layers": twin.layers[:1]}
        results.append(twin(tokens)[0])
        assert_same_bits(each.model(tokens)[0], before)
    assert error(*results) < CLOSE


@torch.no_grad()
def test_ctrl_c_is_noticed_within_a_long_prefill():
    model, ordinary = pair(hidden_size=192, max_position_embeddings=40_000)
    tokens, cache = text(1, 40_000), hf.DynamicCache(config=model.config)
    with served() as graphs:
        model(tokens[:, :50], **using(copy.deepcopy(cache)), logits_to_keep=1)
    program = next(n for n, line in enumerate(graphs[0].source.splitlines(), 1) if "] = " in line)
    ticks = []

    def interrupt(_, frame):
        """Were signals noticed only between lines, the engine's line could have just one."""
        if (frame.f_code.co_filename, frame.f_lineno) == ("<torchq graph>", program):
            ticks.append(None)
            if len(ticks) == 3:
                raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.005, 0.005)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(tokens, **using(cache), logits_to_keep=1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
    assert cache.get_seq_length() == 0
    actual = model(tokens[:, :50], **using(cache)).logits
    assert error(actual, ordinary(tokens[:, :50]).logits) < CLOSE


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
def test_adapters_can_be_added_and_unloaded():
    import peft

    model, ordinary = pair()
    tokens, adapted = text(1, 5), []
    for each in (model, ordinary):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(each, config))
    with served():
        assert error(adapted[0](tokens).logits, adapted[1](tokens).logits) < CLOSE
    with served():
        assert error(adapted[0].unload()(tokens).logits, adapted[1].unload()(tokens).logits) < CLOSE


def without_first_block(model):
    del model.model.layers[0]
    return model


def with_hook(model):
    model.model.layers[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchq.quantize_model(floating(hidden_act="relu"), EXACT),
        lambda: torchq.quantize_model(floating().double(), EXACT),
        lambda: with_hook(torchq.quantize_model(floating(), EXACT)),
        lambda: without_first_block(torchq.quantize_model(floating(), EXACT)),
        lambda: torchq.quantize_model(floating(), torchq.Recipe(torchq.Weights("int8", 5))),
        lambda: torchq.quantize_model(floating("gemma3", attn_logit_softcapping=3.0), EXACT),
        lambda: torchq.quantize_model(floating("gemma3", use_bidirectional_attention=True), EXACT),
    ],
)
@torch.no_grad()
def test_unusual_models_mean_what_they_did(make):
    ordinary, tokens = make(), text(2, 30)
    model = fused(copy.deepcopy(ordinary))
    for _ in range(2):
        assert error(model(tokens).logits, ordinary(tokens).logits) < CLOSE


def test_a_floating_model_is_left_with_a_warning():
    model = floating()
    with pytest.warns(UserWarning, match="as it is, because it has no quantized layer") as caught:
        assert fuse_decoder(model) is model
    assert not any("forward" in vars(module) for module in model.modules())
    assert caught[0].filename == __file__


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
    model.generate(text(1, 3), max_new_tokens=2)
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

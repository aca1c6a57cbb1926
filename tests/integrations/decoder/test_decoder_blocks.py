"""A fused decoder computes what the unfused one does."""

import copy
from dataclasses import replace

import pytest
import torch
from support import ISAS, assert_same_bits
from tiny_decoders import (
    CLOSE,
    EXACT,
    FAMILIES,
    IN_PARTS,
    cache_of,
    error,
    floating,
    fused,
    in_pieces,
    pair,
    served,
    text,
)

import torchq

native = torchq._library.native


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_past_its_window_and_across_pages(family):
    model, ordinary = pair(family)
    sizes = [1, 2, 59, 1, 1, 1, 1, 3, 130, 1, 70, 1, 2]
    tokens = text(2, sum(sizes))
    expected = ordinary(tokens).logits
    for isa in ISAS:
        native.use_isa(isa)
        with served():
            assert error(in_pieces(model, tokens, sizes), expected) < CLOSE, isa
            assert error(model(tokens, use_cache=False).logits, expected) < CLOSE, isa


@pytest.mark.parametrize(
    ("heads", "cached_heads", "width"),
    [
        (1, 1, 2),
        (2, 1, 6),
        (5, 5, 16),
        (5, 1, 80),
        (6, 1, 96),
        (12, 3, 128),
        (9, 1, 32),
        (50, 1, 8),
    ],
)
def test_any_count_and_width_of_heads(heads, cached_heads, width):
    shape = {"num_attention_heads": heads, "num_key_value_heads": cached_heads, "head_dim": width}
    model, ordinary = pair("qwen3", **shape)
    tokens, sizes = text(1, 263), [259, 1, 2, 1]
    expected = ordinary(tokens).logits
    smaller = fused(copy.deepcopy(model), cache="int8")
    for isa in ISAS:
        native.use_isa(isa)
        with served():
            assert error(in_pieces(model, tokens, sizes), expected) < CLOSE, isa
            assert error(in_pieces(smaller, tokens, sizes), expected) < 0.06, isa


@pytest.mark.parametrize(("sequences", "tokens"), [(1, 800), (2, 390), (5, 100), (400, 1)])
def test_inputs_that_take_several_passes(sequences, tokens):
    model, ordinary = pair("gemma3")
    given = text(sequences, tokens)
    positions = torch.arange(tokens) + torch.arange(sequences)[:, None] * torch.arange(tokens) // 7
    with served():
        actual = model(given, position_ids=positions).logits
    assert error(actual, ordinary(given, position_ids=positions).logits) < CLOSE


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.5] * 16,
            "long_factor": [5.0] * 16,
            "original_max_position_embeddings": 16,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rotary_scalings(rope):
    model, ordinary = pair(rope_parameters=rope | {"rope_theta": 500.0}, max_position_embeddings=32)
    tokens, sizes = text(1, 50), [10, 1, 5, 1, 1, 14, 1, 1, 15, 1]
    # These two change their own buffers, which a graph leaves to their code.
    is_stateful = rope["rope_type"] in ("dynamic", "longrope")
    with served(IN_PARTS if is_stateful else True):
        actual = in_pieces(model, tokens, sizes)
    assert error(actual, in_pieces(ordinary, tokens, sizes)) < CLOSE


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh"])
def test_activations(activation):
    model, ordinary = pair(hidden_act=activation)
    tokens = text(1, 5)
    with served():
        assert error(model(tokens).logits, ordinary(tokens).logits) < 2e-4


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_mask_hides_tokens_anywhere(family):
    model, ordinary = pair(family)
    tokens, mask = text(4, 150), torch.ones(4, 150, dtype=torch.long)
    mask[0, :70] = mask[1, 100:] = mask[2, 5:140:3] = 0
    with served():
        actual = in_pieces(model, tokens, [140, 1, 9], mask)
    expected = ordinary(tokens, attention_mask=mask).logits
    assert error(actual[mask == 1], expected[mask == 1]) < CLOSE
    assert actual.isfinite().all()


def in_16_bits(x):
    """Rounds as the engine does on x86, for the input of a head of int8."""
    blocks = x.unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True) / 32767
    return ((blocks / scales).round() * scales).flatten(-2)


@pytest.mark.parametrize(
    "recipe",
    [
        "int8",
        "int4",
        "int2",
        "nf4",
        "int8-static",
        torchq.Recipe(torchq.Weights("int8"), torchq.Activations(block_size=-1, min_rows=3)),
        torchq.Recipe(torchq.Weights("float8_e4m3fn")),
    ],
    ids=str,
)
def test_inputs_are_rounded_as_the_layers_round_them(recipe):
    """A last bit can move a code by a step, so this compares the typical token."""
    tokens, ordinary = text(8, 6), floating(num_hidden_layers=1)
    # The cache's rounding would move codes too, so attention is left with nothing to add.
    ordinary.model.layers[0].self_attn.o_proj.weight.zero_()
    torchq.quantize_model(ordinary, recipe, calibration=[tokens])
    model = fused(copy.deepcopy(ordinary))
    if torchq._library.native.current_isa().startswith("avx"):
        ordinary.lm_head.register_forward_pre_hook(lambda _, given: in_16_bits(*given))
    for rows in (1, 3, 48):
        batches = tokens.view(-1, 1, rows)
        with served():
            actual = torch.cat([model(batch).logits for batch in batches])
        expected = torch.cat([ordinary(batch).logits for batch in batches])
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.median() < 1e-5 and errors.max() < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_of_one_block_may_have_different_recipes(family):
    overrides = {"*.k_proj": "int4", "*.v_proj": EXACT, "*.up_proj": "nf4", "*.o_proj": "int4"}
    model = floating(family)
    names = [name.rpartition(".")[2] for name, _ in model.named_modules()]
    overrides = {key: value for key, value in overrides.items() if key[2:] in names}
    ordinary = torchq.quantize_model(model, "int8", overrides=overrides)
    model, tokens = fused(copy.deepcopy(ordinary)), text(2, 12)
    with served():
        assert error(in_pieces(model, tokens, [10, 1, 1]), ordinary(tokens).logits) < 0.08


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_models_are_at_least_as_close_to_float32_as_before(family, dtype):
    model, ordinary = pair(family, dtype=dtype)
    tokens = text(2, 30)
    exact = copy.deepcopy(ordinary).to(torch.float32)(tokens).logits
    with served():
        actual = in_pieces(model, tokens, [28, 1, 1])
    assert actual.dtype == dtype
    assert error(actual.float(), exact) < error(ordinary(tokens).logits.float(), exact) + CLOSE


def test_the_int8_cache_keeps_keys_that_have_an_outlying_channel():
    model = floating("qwen2", head_dim=64)
    for block in model.model.layers:
        # This channel turns so slowly that it adds nearly the same to every score.
        block.self_attn.k_proj.bias[31] = 100
    ordinary = torchq.quantize_model(model, EXACT)
    model, tokens = fused(copy.deepcopy(ordinary), cache="int8"), text(1, 40)
    with served():
        assert error(model(tokens).logits, ordinary(tokens).logits) < 0.12


def test_the_int8_cache_keeps_keys_that_have_large_biases():
    model = floating("qwen2", head_dim=64)
    for block in model.model.layers:
        block.self_attn.k_proj.bias[[30, 31, 62, 63]] = torch.tensor([120.0, -120.0, -120.0, 120.0])
    ordinary = torchq.quantize_model(model, EXACT)
    model, tokens = fused(copy.deepcopy(ordinary), cache="int8"), text(1, 40)
    cache = cache_of(model(tokens))
    assert {layer.pages.format[3:] for layer in cache.layers} == {(2, 1)}
    with served():
        assert error(in_pieces(model, tokens, [30, 1, 9]), ordinary(tokens).logits) < 0.05


@pytest.mark.parametrize("recipe", [EXACT, "int8"], ids=["floating", "rounded"])
@pytest.mark.parametrize("cache", [None, "int8"])
def test_nan_reaches_only_the_tokens_that_see_it(recipe, cache):
    model, _ = pair(recipe=recipe, cache=cache)
    embeddings, mask = torch.randn(3, 9, 96), torch.ones(3, 9, dtype=torch.long)
    embeddings[:2, 4, 7] = torch.nan
    mask[1, 4] = 0
    with served():
        logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
    spoiled = torch.zeros(3, 9, dtype=torch.bool)
    spoiled[0, 4:] = spoiled[1, 4] = True
    assert torch.equal(logits.isnan().any(-1), spoiled)


def test_the_number_of_threads_changes_no_bit():
    recipe = replace(torchq.Recipe.of("int4"), weights=torchq.Weights("uint4", 32, offsets=True))
    model, _ = pair("qwen3", recipe, hidden_size=256, intermediate_size=512)
    tokens, results = text(1, 402), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        with served():
            results.append(in_pieces(model, tokens, [400, 1, 1]))
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])

"""The clipping search, GPTQ and static ranges, each against a plain definition."""

import copy
from dataclasses import replace

import pytest
import torch
from support import ISAS, assert_same_bits
from tiny_models import PRESETS, LanguageModel, Mixed, relative_error, tokens
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights
from torchq._calibration import observers
from torchq._rounding import gptq
from torchq._rounding.corrections import DAMPING

SEARCHED = [
    Weights("uint4", 32, True),
    Weights("int4", 32, True),
    Weights("uint2", 32, True),
    Weights("int3", -1, True),
    Weights("int4", 32),
    Weights("uint4", 16),
    Weights("int2", 32),
    Weights("int8"),
    Weights("nf4", 32),
    Weights("float4_e2m1", 16),
    Weights("float8_e4m3fn", 32),
]
each_searched = pytest.mark.parametrize(
    "weights", SEARCHED, ids=lambda w: f"{w.qtype}-{w.block_size}-{w.offsets}"
)


def quantized(weight, recipe, *batches):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight)
    return torchq.quantize_model(layer, recipe, calibration=batches or None)


def decoded(weight, weights, *batches, **options):
    return quantized(weight, Recipe(weights, **options), *batches).weight.dequantize()


def correlated(rows, columns, device="cpu"):
    mixing = torch.randn(columns // 8, columns) * torch.randn(columns).exp()
    return (torch.randn(rows, len(mixing)) @ mixing + 0.2 * torch.randn(rows, columns)).to(device)


@each_searched
def test_a_search_lowers_the_error_of_every_row(device, weights):
    w = torch.randn(37, 150, device=device)
    plain, searched = (
        (decoded(w, replace(weights, search=each)) - w).square().sum(1) for each in (False, True)
    )
    assert (searched <= plain * 1.0001).all() and searched.sum() < 0.99 * plain.sum()


@pytest.mark.parametrize("bits", [2, 4])
def test_a_search_comes_close_to_trying_every_range(bits):
    w, top = torch.randn(64, 32), 2**bits - 1
    low, high = w.aminmax(dim=1, keepdim=True)
    moves = torch.linspace(-0.05, 0.45, 60)
    bottom = low + (high - low) * moves[:, None, None, None]
    scale = (high - (high - low) * moves[:, None, None] - bottom) / top
    tried = ((w - bottom) / scale).round().clamp(0, top) * scale + bottom
    least = (tried - w).square().sum(-1).amin((0, 1)).sum()
    found = decoded(w, Weights(f"uint{bits}", 32, True, search=True))
    assert (found - w).square().sum() < 1.02 * least


@each_searched
def test_a_search_gives_the_same_bits_everywhere(weights):
    w, results = torch.randn(70, 333), []
    for threads, isa in enumerate(ISAS, 1):
        torchq._library.native.use_isa(isa)
        torch.set_num_threads(threads)
        results.append(decoded(w, replace(weights, search=True)))
        assert_same_bits(results[-1], results[0])


@each_searched
@pytest.mark.parametrize("magnitude", [1e-37, 1e-9, 1.0, 1e6, 1e37])
def test_a_search_copes_with_flat_blocks_at_any_magnitude(weights, magnitude):
    w = torch.zeros(5, 33, dtype=torch.float64)
    w[1], w[2], w[3, 7], w[4, ::2] = 1, -1, 1, -1
    weights = replace(weights, search=True, scale_dtype=torch.float16)
    found = decoded((w * magnitude).float(), weights).double() / magnitude
    assert not found[0].any() and (found - w).abs().max() < 0.01


def test_batches_steer_the_search_to_the_strong_inputs():
    w, x = torch.randn(64, 128), torch.randn(500, 128)
    x[:, ::16] *= 30
    weights = Recipe.of("int4").weights
    blind, steered = (decoded(w, weights, *batches, gptq=False) for batches in ([], [x]))
    assert relative_error(x @ steered.T, x @ w.T) < 0.5 * relative_error(x @ blind.T, x @ w.T)


@pytest.mark.parametrize("sparsity", [0, 0.5])
def test_gptq_is_optimal_brain_surgery_in_order_of_strength(sparsity):
    w, x = torch.randn(6, 150, dtype=torch.float64), correlated(400, 150).double()
    w[torch.rand_like(w) < sparsity] = 0
    scale = torchq.quantize(w, qtype="int4", axis=0).scale
    squares = x.square().sum(0)
    trusted = squares + observers._PRIOR_ROWS * 150 / 400 * (squares + squares.median()) / 2
    damped = (1 + DAMPING) * (trusted + gptq._FLOOR * trusted.median())
    inverse = torch.linalg.inv(x.T @ x + (damped - squares).diag())
    expected = w.clone()
    for i in squares.argsort(descending=True).tolist():
        codes = (expected[:, i] / scale).round().clamp(-8, 7) * (w[:, i] != 0)
        error = expected[:, i] - codes * scale
        expected -= error[:, None] * inverse[i] / inverse[i, i]
        inverse = inverse - inverse[:, i, None] * inverse[i] / inverse[i, i]
    torch.testing.assert_close(decoded(w, Weights("int4"), *x.double().chunk(3)), expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_gptq_lowers_the_error_on_unseen_inputs(device, preset):
    w, (seen, unseen) = torch.randn(24, 200, device=device), correlated(1200, 200, device).chunk(2)
    weights = Recipe.of(preset).weights
    without, with_gptq = (
        relative_error(unseen @ decoded(w, weights, seen, gptq=each).T, unseen @ w.T)
        for each in (False, True)
    )
    assert with_gptq < 0.6 * without


HOLDING_ZERO = [
    *(weights for weights in SEARCHED if not weights.offsets),
    *(replace(weights, search=True) for weights in SEARCHED if not weights.offsets),
    Weights("uint3", 32, scale_dtype=torch.float16, search=True),
    *map(Weights, ("int16", "float8_e5m2", "mxfp8", "mxfp4", "nvfp4")),
]


@pytest.mark.parametrize("weights", HOLDING_ZERO, ids=lambda w: f"{w.qtype}-search={w.search}")
def test_pruned_weights_stay_zero_and_gptq_still_helps(device, weights):
    w, (seen, unseen) = torch.randn(24, 200, device=device), correlated(1200, 200, device).chunk(2)
    pruned = torch.rand_like(w) < 0.5
    pruned[0], pruned[1, :64], pruned[:, 5] = True, True, True
    w[pruned] = 0
    blind = decoded(w, weights)
    without, with_gptq = (decoded(w, weights, seen, gptq=each) for each in (False, True))
    for result in (blind, without, with_gptq):
        assert not result[pruned].any()
    before, after = (relative_error(unseen @ q.T, unseen @ w.T) for q in (without, with_gptq))
    assert after < 0.7 * before


@pytest.mark.parametrize(
    "x",
    [
        torch.zeros(4, 64),
        torch.ones(1, 64),
        torch.eye(64)[:1],
        torch.eye(64)[:2] * 1e-22,
    ],
)
def test_poor_batches_do_little_harm(x):
    w = torch.randn(16, 64)
    assert relative_error(decoded(w, Recipe.of("int4").weights, x), w) < 0.15


def test_inputs_of_very_different_strengths_are_served():
    w, x = torch.randn(16, 64), torch.randn(300, 1) * torch.logspace(-12, 12, 64)
    assert relative_error(x @ decoded(w, Recipe.of("int4").weights, x).T, x @ w.T) < 0.01


def static_scale(method, *batches, **options):
    inputs = Activations(static=method, **options)
    weight = torch.ones(2, 1, device=batches[0].device)
    layer = quantized(weight, Recipe(Weights(), inputs, inputs), *(x[:, None] for x in batches))
    return layer.input_scale.item()


def heavy_tailed(device="cpu"):
    return torch.distributions.StudentT(5).sample([200_000]).to(device)


def test_minmax_and_percentile_clip_where_they_say(device):
    x = heavy_tailed(device)
    assert static_scale("minmax", x) == pytest.approx(x.abs().max().item() / 127)
    assert static_scale("minmax", x, qtype="float8_e4m3fn") == pytest.approx(
        x.abs().max().item() / 448
    )
    clipped = x.abs().quantile(0.99).item()
    assert static_scale("percentile", x, percentile=99) == pytest.approx(clipped / 127, rel=0.01)


def test_mse_finds_the_scale_of_least_error():
    x = torch.distributions.Laplace(0, 1).sample([200_000])

    def error(scale):
        return (torchq.fake_quantize(x, scale) - x).square().sum()

    least = min(error(reach / 127) for reach in torch.linspace(2, x.abs().max(), 100).tolist())
    assert error(static_scale("mse", x)) < min(1.01 * least, error(static_scale("minmax", x)))


def test_entropy_drops_rare_outliers_and_keeps_an_even_spread():
    x = torch.cat([torch.randn(200_000), torch.tensor([40.0, -50.0])])
    assert 3 < 127 * static_scale("entropy", x) < 10
    assert 127 * static_scale("entropy", torch.rand(200_000)) > 0.98


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse", "entropy"])
def test_a_range_does_not_depend_on_how_batches_are_cut(method):
    x = heavy_tailed()
    growing = x[x.abs().argsort()].split([10, 1000, 100_000, 98_990])
    assert static_scale(method, *growing) == static_scale(method, x, torch.zeros(10**5))
    assert static_scale(method, torch.zeros(3)) == 1


def test_a_static_layer_computes_what_it_says():
    w, x = torch.randn(8, 64), torch.randn(20, 64)
    layer = quantized(w, Recipe(Weights(), Activations(static="minmax")), x)
    used = torchq.fake_quantize(2 * x, x.abs().max() / 127)
    torch.testing.assert_close(layer(2 * x), used @ layer.weight.dequantize().T)


def test_each_form_of_batch_gives_the_same_model_and_trains_nothing():
    source, x, states = Mixed().train(), tokens(8), []
    for batch in (x, (x,), [x], {"tokens": x}):
        model = torchq.quantize_model(copy.deepcopy(source), "int4", calibration=iter([batch]))
        assert all(module.training for module in model.modules())
        assert model.norm.num_batches_tracked == 0
        states.append(model.state_dict())
        torch.testing.assert_close(states[-1], states[0], rtol=0, atol=0)


def test_batches_are_safe_from_a_loader_that_refills_and_a_model_that_writes():
    buffer, recipe = torch.empty(4), Recipe(Weights(), Activations(static="minmax"))
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4))
    torchq.quantize_model(model, recipe, calibration=(buffer.fill_(x) for x in (127, -1)))
    assert model[1].input_scale == 1 and buffer.tolist() == [-1] * 4


def test_a_layer_that_is_never_called_is_named():
    model = LanguageModel()
    model.spare = nn.Linear(64, 4)
    recipe = Recipe(Weights(), Activations(static="mse"))
    with pytest.warns(UserWarning, match="never called 1 .* 'spare'"):
        torchq.quantize_model(model, recipe, calibration=[tokens()])
    assert model.spare.input_scale is None and model.blocks[0].input_scale > 0


def test_an_input_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match="'0' got an input that is not finite"):
        batch = torch.tensor([1, torch.nan])
        torchq.quantize_model(nn.Sequential(nn.Linear(2, 2)), calibration=[batch])

"""Each step of a fused model against the unfused one, on every instruction set.

Each model rounds only its own inputs, where it can, so that the two agree to float32's precision.
"""

import math
import random
from dataclasses import replace

import pytest
import torch
from fused_models import Calls, assert_served
from random_graphs import FLOATING_INPUT, left_to_torch
from support import ISAS, SEEDS, reseed
from tiny_models import relative_error
from tiny_networks import Attention, normalized, quantized
from torch import nn
from torch.nn import functional as F

import torchq
from torchq._runtime import steps

ACTIVATIONS = [F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.hardtanh]
ACTIVATIONS += [lambda x: F.gelu(x, approximate="tanh"), lambda x: x.clamp(max=0.3), lambda x: x]
STATIC_INT4 = replace(torchq.Recipe.of("int4"), cpu_activations=torchq.Activations(static="minmax"))
PER_ROW = replace(torchq.Recipe.of("int8"), cpu_activations=torchq.Activations(block_size=-1))


@pytest.fixture(params=ISAS, autouse=True)
def isa(request):
    torchq._library.native.use_isa(request.param)
    with torch.no_grad():
        yield


class Ending(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x, residual=None):
        y = self.layer(x) * 1.5
        return self.activation(y if residual is None else residual + y)


def kinds_of(fused):
    (graph,) = fused.forward.graphs
    return [type(step.kind) for program in graph.programs for step in program]


def assert_all_fused(fused):
    (graph,) = fused.forward.graphs
    assert len(graph.programs) == 1 and not left_to_torch(fused)


def assert_agree(model, *inputs, bound=2e-5):
    fused = torchq.fuse(model, inputs)
    actual, expected = fused(*inputs), model(*inputs)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= bound * expected.abs().max().clamp(min=1)
    return fused


@pytest.mark.parametrize("seed", SEEDS[:24])
def test_linear_layers_with_their_epilogues(seed):
    rng = random.Random(seed)
    reseed(seed)
    torch.set_num_threads(rng.choice([1, 2, 3]))
    recipes = ["int8", "int8", "int8-static", "int4", "nf4", STATIC_INT4, FLOATING_INPUT, PER_ROW]
    columns, outputs = rng.choice([1, 7, 64, 100, 259, 640]), rng.choice([1, 10, 48, 64, 150])
    shape = rng.choice([[1], [2], [7], [3, 17], [200], [2, 700]])
    inputs = [torch.randn(*shape, columns), torch.randn(*shape, outputs)][: rng.choice([1, 2])]
    model = Ending(nn.Linear(columns, outputs, bias=rng.random() < 0.7), ACTIVATIONS[seed % 9])
    fused = assert_agree(quantized(model, recipes[seed % 8], *inputs), *inputs)
    assert_all_fused(fused)


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_convolutions_with_their_epilogues(seed):
    rng = random.Random(seed)
    reseed(seed)
    torch.set_num_threads(rng.choice([1, 2, 3]))
    inputs, outputs, groups = [(3, 20, 1), (70, 130, 1), (32, 48, 2), (40, 40, 40), (64, 64, 64)][
        seed % 5
    ]
    layer = normalized(inputs, outputs, rng.choice([1, 3, 5]), rng.choice([1, 2]), groups).eval()
    x = torch.randn(rng.choice([2, 3]), inputs, rng.choice([2, 9, 30]), rng.choice([3, 17]))
    x = x.contiguous(memory_format=rng.choice([torch.contiguous_format, torch.channels_last]))
    given = [x, torch.randn_like(layer(x))][: rng.choice([1, 2])]
    recipe = ["int8", "int8-static", "int4", STATIC_INT4][seed % 4]
    fused = assert_agree(quantized(Ending(layer, ACTIVATIONS[seed % 9]), recipe, *given), *given)
    assert_all_fused(fused)


@pytest.mark.parametrize(
    "recipe", ["int8", "int8-static", STATIC_INT4], ids=["int8", "static", "int4"]
)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_a_chain_of_layers_passes_on_codes_ranges_and_nan(recipe, activation):
    layers = [normalized(3, 72, 3), activation(), nn.MaxPool2d(3, 2, 1)]
    layers += [normalized(72, 72, 3, groups=72), activation(), normalized(72, 64, 1), activation()]
    model, x = nn.Sequential(*layers, nn.Conv2d(64, 8, 1)), torch.randn(3, 3, 15, 18)
    fused = torchq.fuse(quantized(model, recipe, x), x)
    # The last bit of a product can move a few codes by a step.
    assert relative_error(clean := fused(x), model(x)) < 3e-3
    assert kinds_of(fused).count(steps.Round) == (3 if recipe == "int8" else 1)
    x[1, 0, 7, 7] = math.nan
    spoiled = fused(x)
    assert spoiled[1].isnan().all() and torch.equal(spoiled[::2], clean[::2])


def test_static_linear_layers_pass_on_codes_and_nan():
    model, x = nn.Sequential(nn.Linear(40, 70), nn.ReLU(), nn.Linear(70, 9)), torch.randn(4, 5, 40)
    fused = torchq.fuse(quantized(model, "int8-static", x), x)
    assert kinds_of(fused) == [steps.Round, steps.Product, steps.Product]
    assert relative_error(fused(x), model(x)) < 2e-3
    x[2, 3, 0] = math.nan
    assert torch.equal(fused(x).isnan(), model(x).isnan())


def test_a_long_line():
    model = nn.Sequential(nn.Conv1d(3, 24, 10, stride=5, padding=3, dilation=2), nn.GELU())
    assert_agree(quantized(model, "int8"), torch.randn(2, 3, 999))


@pytest.mark.parametrize("width", [5, 64, 200])
def test_a_norm_far_from_zero(width):
    norm = nn.LayerNorm(width, bias=width != 64)
    nn.init.normal_(norm.weight)
    model = quantized(nn.Sequential(norm, nn.Linear(width, 8)), FLOATING_INPUT)
    assert_agree(model, torch.randn(3, 11, width) + 30, bound=1e-4)


@pytest.mark.parametrize(
    ("width", "heads", "queries", "keys", "mask"),
    [
        (128, 2, 50, 50, "causal"),
        (64, 2, 7, 100, "padding"),
        (30, 3, 100, 17, "floats"),
        (160, 2, 2, 3, None),
    ],
)
def test_attention(width, heads, queries, keys, mask):
    model = quantized(Attention(width, heads, is_causal=mask == "causal"), FLOATING_INPUT)
    inputs = [4 * torch.randn(3, queries, width), 4 * torch.randn(3, keys, width)]
    if mask == "padding":
        # The first sequence can see nothing.
        inputs.append((torch.arange(keys) < torch.tensor([[0], [1], [70]]))[:, None, None])
    elif mask == "floats":
        inputs.append(torch.randn(heads, queries, keys))
    fused = assert_agree(model, *inputs)
    assert steps.Attention in kinds_of(fused)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("fill", [-1e4, -torch.finfo().max])
def test_a_query_whose_keys_are_all_hidden_has_the_models_weights(fill, has_bias):
    def attending(layer, x, hidden, bias):
        y = layer(x)
        scores = (y @ y.mT).masked_fill(hidden, fill)
        return (scores + bias if has_bias else scores).softmax(-1) @ y

    model, hidden = Calls(attending), torch.ones(5, 5).triu() > 0
    fused = torchq.fuse(model)
    assert_served(fused, model, torch.randn(2, 5, 8), hidden, torch.randn(5, 5))
    assert (steps.Attention in kinds_of(fused)) is not (has_bias and fill == -1e4)


def test_a_large_batch_goes_through_in_parts():
    model = quantized(Attention(256, 4), FLOATING_INPUT)
    x, mask = torch.randn(61, 60, 256), torch.rand(61, 1, 1, 60) < 0.8
    assert_agree(model, x, torch.randn_like(x), mask)
    assert_agree(quantized(normalized(3, 8, 3), "int8"), torch.randn(11, 3, 200, 210))


class Around(nn.Module):
    """Calls a function of its inputs, and of the layers or parameters that it is given by name."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "columns", "outputs"), [(1, 1, 1), (5, 37, 7), (70, 130, 18)])
def test_a_floating_layer_after_a_quantized_one(rows, columns, outputs, dtype):
    def forward(m, x):
        return F.linear(m.first(x), m.weight.float(), m.bias.float())

    weight, bias = (
        nn.Parameter(torch.randn(n, dtype=dtype)) for n in ([outputs, columns], outputs)
    )
    model = quantized(Around(forward, first=nn.Linear(9, columns)), FLOATING_INPUT)
    model.weight, model.bias = weight, bias
    assert steps.FloatLinear in kinds_of(assert_agree(model, torch.randn(rows, 9)))


@pytest.mark.parametrize(("channels", "groups", "size"), [(18, 18, 2), (35, 5, 9), (96, 1, 40)])
def test_a_group_norm_far_from_zero(channels, groups, size):
    norm = nn.GroupNorm(groups, channels)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    layer = nn.Conv2d(3, channels, 1)
    nn.init.constant_(layer.bias, 10)
    model = quantized(nn.Sequential(layer, norm, nn.SiLU()), "int8")
    assert_all_fused(assert_agree(model, torch.randn(3, 3, size, size + 1), bound=2e-4))


@pytest.mark.parametrize("channels", [16, 21, 70])
def test_squeeze_and_excite(channels):
    def forward(m, x):
        y = m.first(x)
        return y * F.hardsigmoid(m.excite(m.squeeze(y.mean((2, 3))).relu()))[..., None, None]

    layers = {"squeeze": nn.Linear(channels, 3), "excite": nn.Linear(3, channels)}
    model = quantized(Around(forward, **layers), FLOATING_INPUT)
    model.first = quantized(normalized(3, channels, 3), "int8")
    fused = assert_agree(model, torch.randn(9, 3, 31, 17))
    assert_all_fused(fused)
    assert steps.Mean in kinds_of(fused)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("width", [3, 33, 272])
def test_an_rms_norm_and_a_gated_mlp(width, scale):
    def forward(m, x):
        gate, up = m.widen(m.norm(x)).chunk(2, -1)
        return m.narrow(F.silu(gate) * up)

    layers = {"widen": nn.Linear(width, 2 * 37), "narrow": nn.Linear(37, width)}
    model = quantized(Around(forward, norm=nn.RMSNorm(width, 1e-30), **layers), FLOATING_INPUT)
    nn.init.normal_(model.norm.weight)
    fused = assert_agree(model, torch.randn(2, 7, width) * scale)
    assert kinds_of(fused) == [steps.Linear, steps.Linear] and not fused.forward.graphs[0].left


@pytest.mark.parametrize("is_interleaved", [False, True])
@pytest.mark.parametrize(("heads", "width", "turned"), [(1, 2, 2), (3, 22, 6), (2, 64, 64)])
def test_packed_attention_with_a_rotation(heads, width, turned, is_interleaved):
    def rotated(x, angles):
        part = x[..., :turned]
        if is_interleaved:
            crossed = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
        else:
            crossed = torch.cat([-part[..., turned // 2 :], part[..., : turned // 2]], -1)
        return torch.cat([part * angles.cos() + crossed * angles.sin(), x[..., turned:]], -1)

    def forward(m, x, angles):
        q, k, v = m.packed(x).unflatten(-1, (3, heads, width)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(rotated(q, angles), rotated(k, angles), v)

    model = quantized(Around(forward, packed=nn.Linear(20, 3 * heads * width)), FLOATING_INPUT)
    fused = assert_agree(model, torch.randn(3, 19, 20), torch.randn(19, turned) * 3)
    assert len(fused.forward.graphs[0].programs) == 1 and steps.Attention in kinds_of(fused)

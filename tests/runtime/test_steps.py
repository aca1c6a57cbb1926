"""Each step of a fused model against the unfused one, on every instruction set.

Each model rounds only its own inputs, where it can, so that the two agree to float32's precision.
"""

import math
import random
from dataclasses import replace

import pytest
import torch
from support import ISAS, SEEDS, reseed
from tiny_models import relative_error
from tiny_networks import Attention, normalized, quantized
from torch import nn
from torch.nn import functional as F

import torchq
from torchq._fusion.steps import Kind

ACTIVATIONS = [F.relu, F.relu6, F.gelu, F.silu, F.hardswish, F.hardtanh]
ACTIVATIONS += [lambda x: F.gelu(x, approximate="tanh"), lambda x: x.clamp(max=0.3), lambda x: x]
FLOATING_INPUT = replace(torchq.Recipe.of("int8"), cpu_activations=None)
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


def steps_of(fused):
    return [step for program in fused._graphs[0].run.programs for step in program]


def assert_all_fused(fused, residual=None):
    """A residual that is an input may be broadcast in other calls, and then is left to torch."""
    remaining = fused._graphs[0].run.remaining
    may_broadcast = residual is not None and 1 in residual.shape
    assert not remaining or (may_broadcast and remaining[0] is torch.ops.aten.add.Tensor)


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
    assert_all_fused(fused, *inputs[1:])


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
    assert_all_fused(fused, *given[1:])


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
    roundings = sum(step.kind == Kind.ROUND for step in steps_of(fused))
    assert roundings == (3 if recipe == "int8" else 1)
    x[1, 0, 7, 7] = math.nan
    spoiled = fused(x)
    assert spoiled[1].isnan().all() and torch.equal(spoiled[::2], clean[::2])


def test_static_linear_layers_pass_on_codes_and_nan():
    model, x = nn.Sequential(nn.Linear(40, 70), nn.ReLU(), nn.Linear(70, 9)), torch.randn(4, 5, 40)
    fused = torchq.fuse(quantized(model, "int8-static", x), x)
    assert [step.kind for step in steps_of(fused)] == [Kind.ROUND, Kind.PRODUCT, Kind.PRODUCT]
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
    assert Kind.ATTENTION in [step.kind for step in steps_of(fused)]


def test_a_large_batch_goes_through_in_parts():
    model = quantized(Attention(256, 4), FLOATING_INPUT)
    x, mask = torch.randn(61, 60, 256), torch.rand(61, 1, 1, 60) < 0.8
    assert_agree(model, x, torch.randn_like(x), mask)
    assert_agree(quantized(normalized(3, 8, 3), "int8"), torch.randn(11, 3, 200, 210))

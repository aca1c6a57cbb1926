"""Quantized convolutions against torch's, given the same values for their weights."""

import copy

import pytest
import torch
from support import conversions
from tiny_models import relative_error
from torch import nn

import torchq
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call

LAYERS = [
    lambda: nn.Conv1d(16, 6, 5, stride=2, padding=3, dilation=2),
    lambda: nn.Conv1d(16, 6, 4, padding="same", padding_mode="circular", bias=False),
    lambda: nn.Conv2d(16, 6, (3, 2), stride=(1, 2), padding=(2, 1), padding_mode="reflect"),
    lambda: nn.Conv2d(16, 6, 3, padding="same", dilation=(2, 1)),
    lambda: nn.Conv2d(16, 32, 3, groups=16),
]
INTEGER_LAYERS = [
    lambda: nn.Conv1d(16, 8, 5, stride=2, padding=3, dilation=2),
    lambda: nn.Conv1d(16, 8, 4, padding="same", bias=False),
    lambda: nn.Conv2d(16, 16, (3, 2), stride=(1, 2), padding=(2, 1), groups=2),
    lambda: nn.Conv2d(16, 8, 3, padding=(2, 1), padding_mode="reflect"),
]


def input_for(layer, *batch):
    return torch.randn(*batch, 16, *[11] * len(layer.kernel_size), device=layer.weight.device)


@pytest.mark.parametrize("make", LAYERS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_values_and_gradients(device, make, calibrated):
    source = make().to(device)
    x = input_for(source, 2).requires_grad_()
    batches = [x, x[0]] if calibrated else None
    layer = torchq.quantize_model(copy.deepcopy(source), "int4", calibration=batches)
    assert 0 < relative_error(layer(x), source(x)) < 0.09
    source.weight.data = layer.weight.clone().dequantize()
    if calibrated:
        source.bias = layer.bias
    results = [(y := each(x), torch.autograd.grad(y.sum(), x)) for each in (layer, source)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("make", LAYERS[:4])
def test_calibration_sees_the_patches_that_the_filters_meet(make):
    layer = make()
    layer.bias, x = None, input_for(layer, 2)
    patches = kind_of(layer).input_rows(layer, "weight", Call((x,), {}, None))
    products = torch.stack([layer.weight.flatten(1) @ rows.T for rows in patches])
    torch.testing.assert_close(products, layer(x).flatten(2))


def test_short_filters_keep_eight_bits():
    model = torchq.quantize_model(nn.Sequential(LAYERS[3](), LAYERS[4]()), "int4")
    assert [layer.matrix.qtype for layer in model] == ["uint4", "int8"]


def rounded(layer, x):
    if layer.input_scale is not None:
        return torch.ops.torchq.fake_quantize(x, layer.input_scale, layer.input_zero_point, "uint8")
    return torchq.fake_quantize(x, qtype="uint8", axis=0, symmetric=False)


@pytest.mark.parametrize("make", INTEGER_LAYERS)
@pytest.mark.parametrize("recipe", ["int8", "int4", "int8-static"])
def test_it_rounds_its_input_and_training_rounds_it_alike(make, recipe):
    source = make()
    x = input_for(source, 3) + 1
    prepared = torchq.prepare_qat(copy.deepcopy(source), recipe)
    prepared(x)
    expected = prepared.eval()(x)
    layer = torchq.convert(prepared)
    source.weight.data = layer.weight.clone().dequantize()
    for reference in (expected, source(rounded(layer, x))):
        torch.testing.assert_close(layer(x), reference, atol=2e-5, rtol=1e-4)
    assert relative_error(layer(x), source(x)) > 1e-3
    assert torch.equal(layer(x[1]), layer(x)[1])


@pytest.mark.parametrize("make", INTEGER_LAYERS)
@pytest.mark.parametrize(
    "convert",
    conversions(
        {
            "script": lambda layer, x: torch.jit.script(layer),
            "trace": lambda layer, x: torch.jit.trace(layer, x),
            "export": lambda layer, x: torch.export.export(layer, (x,)).module(),
            "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        }
    ),
)
def test_graphs_give_the_same_bits(make, convert):
    torch.compiler.reset()
    source = make()
    x = input_for(source, 2)
    prepared = torchq.prepare_qat(copy.deepcopy(source), "int8-static")
    prepared(x)
    for layer in (torchq.quantize_model(source), prepared.eval()):
        assert torch.equal(convert(layer, x)(x), layer(x))


@pytest.mark.parametrize(
    ("layer", "recipe", "rounds"),
    [
        (nn.Conv2d(3, 8, 3), "int8", True),
        (nn.Conv1d(1, 64, 3), "int8", False),
        (nn.Conv2d(64, 3, 3), "int8", False),
        (nn.Conv2d(32, 32, 3, groups=8), "int8", False),
        (nn.Conv2d(32, 32, 3, groups=32), "int8", False),
        (nn.Conv2d(32, 32, 3, groups=32), "int8-static", True),
        (nn.Conv2d(32, 32, 3), "nf4", False),
    ],
)
def test_a_layer_that_would_not_gain_keeps_its_input_floating(layer, recipe, rounds):
    batch = torch.randn(1, layer.in_channels, *[5] * len(layer.kernel_size))
    torchq.quantize_model(layer, recipe, calibration=[batch])
    assert ("input uint8" in torchq.report(layer).rows[0].scheme) == rounds


def test_calibration_finds_the_ranges_of_the_input_and_the_result():
    source = nn.Conv2d(2, 8, 1, stride=2)
    batches = [torch.rand(2, 2, 4, 4), torch.rand(2, 4, 4)]
    # The filters never meet these two.
    batches[0][0, 0, 1, 1], batches[1][0, 1, 1] = 4.1, -1.0
    results = torch.cat([source(batches[0]), source(batches[1][None])]).transpose(0, 1).flatten(1)
    layer = torchq.quantize_model(source, "int8-static", calibration=batches)
    assert (float(layer.input_scale), int(layer.input_zero_point)) == (pytest.approx(0.02), 50)
    torch.testing.assert_close(layer.output_range, torch.stack(results.aminmax(dim=1)))
    assert list(torchq.dequantize_model(layer).state_dict()) == ["weight", "bias"]


def test_a_state_dict_keeps_the_rounding_without_its_metadata():
    x = torch.randn(2, 16, 11, 11)
    saved, model = (torchq.quantize_model(INTEGER_LAYERS[2]()) for _ in range(2))
    model.load_state_dict(dict(saved.state_dict()))
    assert torch.equal(model(x), saved(x))


def test_a_float_state_dict_in_a_prepared_layer_is_not_silent():
    layer = torchq.prepare_qat(INTEGER_LAYERS[2]())
    with pytest.warns(UserWarning, match="load it before prepare_qat"):
        layer.load_state_dict(INTEGER_LAYERS[2]().state_dict())

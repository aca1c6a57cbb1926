"""Quantized convolutions against torch's, given the same values for their weights."""

import copy

import pytest
import torch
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

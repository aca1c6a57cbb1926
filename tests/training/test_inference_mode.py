"""A model that was changed or made inside inference_mode still trains outside it."""

import pytest
import torch
from tiny_models import Mixed, tokens
from torch import nn

import torchq

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def assert_trains(model, x):
    optimizer = torch.optim.SGD(model.requires_grad_().parameters(), 0.1)
    before = [parameter.detach().clone() for parameter in model.parameters()]
    for _ in range(2):
        model.train()(x).square().mean().backward()
        optimizer.step()
    assert any(not torch.equal(a, b) for a, b in zip(model.parameters(), before, strict=True))


@pytest.mark.parametrize("recipe", ["int4", "int8-static"])
@pytest.mark.parametrize("is_built_inside", [False, True])
def test_prepare_qat_and_convert(recipe, is_built_inside):
    with torch.inference_mode(is_built_inside):
        model = Mixed()
    with torch.inference_mode():
        torchq.prepare_qat(model, recipe, input_scales="learned")
    assert_trains(model, tokens())
    with torch.inference_mode():
        torchq.convert(model)
    assert_trains(model, tokens())


def test_from_torch():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))
    with torch.inference_mode():
        torchq.from_torch(model)
    assert_trains(model, torch.randn(3, 8))


def test_constructors():
    with torch.inference_mode():
        weight = torchq.quantize(torch.randn(8, 8))
        model = nn.Sequential(
            torchq.nn.Embedding(weight),
            torchq.nn.Linear(weight, torch.zeros(8)),
            torchq.nn.FakeQuantize(scales="learned", example=torch.ones(1)),
            torchq.nn.Linear.from_float(nn.Linear(8, 2), "int4"),
        )
        bag = torchq.nn.EmbeddingBag(weight, mode="sum")
    assert_trains(model, torch.arange(8))
    shares = torch.ones(1, 8, requires_grad=True)
    bag(torch.arange(8)[None], per_sample_weights=shares).sum().backward()
    torch.testing.assert_close(shares.grad[0], bag.weight.sum(1))

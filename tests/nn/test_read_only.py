"""No write to a quantized layer's weights is lost in silence, however the layer stores them."""

import copy
import io

import pytest
import torch
from torch import nn

import torchq

WEIGHTS = {
    "linear": (lambda: nn.Linear(64, 8), "weight"),
    "embedding": (lambda: nn.Embedding(8, 64), "weight"),
    "conv1d": (lambda: nn.Conv1d(32, 8, 3), "weight"),
    "conv2d": (lambda: nn.Conv2d(16, 8, 3), "weight"),
    "projections": (lambda: nn.MultiheadAttention(64, 2), "in_proj_weight"),
    "biases": (lambda: nn.MultiheadAttention(64, 2), "in_proj_bias"),
    "absent_biases": (lambda: nn.MultiheadAttention(64, 2, bias=False), "in_proj_bias"),
}
WRITES = [
    lambda w: w.mul_(2),
    lambda w: w.__iadd__(1),
    lambda w: w.copy_(torch.ones(w.shape)),
    lambda w: w.data.copy_(w * 2),
    lambda w: w.detach()[:2].zero_(),
    lambda w: w.chunk(2)[1].zero_(),
    lambda w: w.__setitem__(0, 1.0),
    lambda w: setattr(w, "data", torch.ones(w.shape)),
    lambda w: nn.init.normal_(w),
    lambda w: torch.ones(w.shape, out=w),
]


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("recipe", ["int8", "int4", "mxfp4"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_raises(name, recipe, mode):
    make, attribute = WEIGHTS[name]
    layer = torchq.quantize_model(make(), recipe)
    before = getattr(layer, attribute) + 0
    for write in WRITES:
        with mode(), pytest.raises(RuntimeError, match="read-only"):
            write(getattr(layer, attribute))
    assert torch.equal(getattr(layer, attribute), before)


def test_copies_of_a_decoded_filter_are_plain_and_writable():
    layer = torchq.quantize_model(nn.Conv2d(16, 8, 3), "int4")
    weight, expected = layer.weight, layer.matrix.values().view(8, 16, 3, 3)
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    copies = [weight.clone(), weight.double(), copy.deepcopy(weight), torch.load(file)]
    for each in [*copies, torch.zeros(weight.shape).add_(weight)]:
        assert type(each) is torch.Tensor
        assert torch.equal(each.neg_().float(), -expected)


def test_gradients_pass_through_joined_projections():
    layer = torchq.prepare_qat(nn.MultiheadAttention(64, 2))
    weight, bias = layer.in_proj_weight, layer.in_proj_bias
    nn.functional.linear(torch.ones(3, 64), weight, bias).sum().backward()
    assert (layer.k_proj.weight.grad == 3).all() and (layer.v_proj.bias.grad == 3).all()


@pytest.mark.parametrize("name", ["linear", "embedding", "conv2d"])
def test_only_its_own_values_can_be_assigned_to_a_weight(name):
    layer = torchq.quantize_model(WEIGHTS[name][0](), "int4")
    layer.weight = layer.weight
    for other in (layer.weight + 1, nn.Parameter(layer.weight + 0), None):
        with pytest.raises(RuntimeError, match=r"read-only.*dequantize_model"):
            layer.weight = other
    assert "weight" not in vars(layer)


def test_an_adapter_on_a_convolution_can_not_be_merged_into_the_codes():
    import peft

    model = torchq.quantize_model(nn.Sequential(nn.Conv2d(16, 8, 3)), "int4")
    config = peft.IA3Config(target_modules=["0"], feedforward_modules=[], init_ia3_weights=False)
    adapted, x = peft.get_peft_model(model, config), torch.randn(1, 16, 5, 5)
    assert not torch.equal(adapted(x), model[0].base_layer(x))
    with pytest.raises(RuntimeError, match="read-only"):
        adapted.merge_and_unload()

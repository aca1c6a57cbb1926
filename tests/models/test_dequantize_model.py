"""dequantize_model on small models."""

import copy
import pickle

import pytest
import torch
from support import assert_same_bits
from tiny_models import PRESETS, RECIPES, Mixed, quantized_mixed, relative_error, tokens
from torch import nn

import torchq


def outline(model):
    classes = [(name, type(module).forward) for name, module in model.named_modules()]
    return classes, [(n, p.shape, p.dtype, p.requires_grad) for n, p in model.named_parameters()]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_model_has_its_float_layers_again_with_the_decoded_weights(device, recipe):
    model = quantized_mixed(recipe).to(device)
    decoded = {name: model.get_submodule(name).weight * 1 for name in ("line", "plane", "head")}
    joined, expected = model.attention.in_proj_weight * 1, model(tokens(device=device))
    assert torchq.dequantize_model(model) is model
    assert outline(model) == outline(Mixed())
    assert model.state_dict().keys() == Mixed().state_dict().keys()
    assert model.head.weight is model.embedding.weight
    assert_same_bits(model.attention.in_proj_weight, joined)
    for name, weight in decoded.items():
        assert_same_bits(model.get_submodule(name).weight, weight)
    assert relative_error(model(tokens(device=device)), expected) < 0.03
    assert b"torchq" not in pickle.dumps(model)


@pytest.mark.parametrize("recipe", PRESETS)
def test_it_trains_and_can_be_quantized_again(recipe):
    with torch.inference_mode():
        model = torchq.dequantize_model(quantized_mixed(recipe))
    assert (
        not model.narrow.weight.is_inference() and not model.attention.in_proj_weight.is_inference()
    )
    model = torchq.dequantize_model(quantized_mixed(recipe).bfloat16())
    model(tokens()).sum().backward()
    assert {p.grad.dtype for p in model.parameters()} == {torch.bfloat16}
    assert torchq.quantize_model(model, recipe)(tokens()).isfinite().all()


def test_a_frozen_model_stays_frozen():
    model = torchq.dequantize_model(quantized_mixed("int8").requires_grad_(False))
    assert not any(parameter.requires_grad for parameter in model.parameters())
    model = quantized_mixed("int8")
    model.narrow.requires_grad_(False)
    torchq.dequantize_model(model)
    assert model.line.weight.requires_grad and not model.narrow.weight.requires_grad


@pytest.mark.parametrize("options", [{}, {"kdim": 8, "vdim": 4}, {"bias": False}])
def test_attention_is_joined_again(options):
    source = nn.MultiheadAttention(16, 2, **options)
    layer = torchq.quantize_model(copy.deepcopy(source), "mxfp8")
    inputs = [torch.randn(3, size) for size in (16, source.kdim, source.vdim)]
    expected = layer(*inputs)
    torch.testing.assert_close(torchq.dequantize_model(layer)(*inputs), expected)
    assert outline(layer) == outline(source)


def test_attention_stays_open_while_a_projection_has_a_hook():
    layer, calls = torchq.quantize_model(nn.MultiheadAttention(16, 2)), []
    layer.q_proj.register_forward_hook(lambda *arguments: calls.append(1))
    torchq.dequantize_model(layer)(*[torch.randn(3, 16)] * 3)
    assert calls == [1] and type(layer.q_proj) is nn.Linear


def test_an_encoder_gets_its_fused_path_back():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    assert not torchq.quantize_model(model).use_nested_tensor
    assert torchq.dequantize_model(model).use_nested_tensor
    assert model.layers[0].activation_relu_or_gelu == 1


def test_folded_norms_stay_folded_and_reload(tmp_path):
    def make():
        return nn.Sequential(nn.Conv1d(4, 4, 3, bias=False), nn.BatchNorm1d(4)).eval()

    model, x = (
        torchq.dequantize_model(torchq.convert(torchq.prepare_qat(make()))),
        torch.randn(2, 4, 5),
    )
    torchq.save(model, tmp_path / "model")
    assert_same_bits(torchq.load(make(), tmp_path / "model")(x), model(x))


def test_a_model_with_nothing_to_dequantize_says_so():
    with pytest.warns(UserWarning, match="found no quantized layer"):
        torchq.dequantize_model(Mixed())
    with pytest.raises(TypeError, match="but got OrderedDict"):
        torchq.dequantize_model(Mixed().state_dict())

"""Exported models that ONNX Runtime runs on its integer kernels, with the same results."""

import copy
from dataclasses import replace

import onnx
import pytest
import torch
from onnx_support import Session
from tiny_models import relative_error
from tiny_networks import Attention, Network, PooledBranch, images, quantized
from torch import nn

import torchq

AUTO = torch.export.Dim.AUTO


def in_runtime(model, example, inputs, folder, target=None):
    """The result for these inputs, and the operators that the runtime settled on."""
    free = {2: [0, 1], 3: [0, 1], 4: [0, 2, 3]}
    sizes = [dict.fromkeys(free[tensor.ndim], AUTO) for tensor in example]
    torchq.onnx.export(model, example, folder / "model.onnx", target, dynamic_shapes=sizes)
    written = onnx.load(folder / "model.onnx")
    assert target or {node.domain for node in written.graph.node} == {""}
    run = Session(folder / "model.onnx")
    return run(*inputs)[0], run.operators


def trained(model):
    torchq.prepare_qat(model, "int8-static")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(30):
        optimizer.zero_grad()
        model(images(16)).square().mean().backward()
        optimizer.step()
    return torchq.convert(model.eval())


@pytest.mark.parametrize("how", ["calibrated", "trained", "reloaded"])
def test_a_static_network_runs_on_integers(how, tmp_path):
    model = (
        trained(Network()) if how == "trained" else quantized(Network(), "int8-static", images(32))
    )
    if how == "reloaded":
        torchq.save(model, tmp_path / "model.safetensors")
        model = torchq.load(Network().eval(), tmp_path / "model.safetensors")
    x = images(3, 56, 44)
    actual, operators = in_runtime(model, (images(),), [x], tmp_path)
    assert (operators["QLinearConv"], operators["QLinearAdd"], operators["QGemm"]) == (9, 3, 1)
    assert not {"Conv", "FusedConv", "BatchNormalization", "Gemm", "MatMul"} & set(operators)
    assert relative_error(actual, model(x)) < 0.03


def test_a_sum_is_not_clipped_to_the_range_of_its_pool(tmp_path):
    model = quantized(
        nn.Sequential(PooledBranch(), nn.Conv2d(16, 8, 1)), "int8-static", x := images()
    )
    assert relative_error(in_runtime(model, (x,), [x], tmp_path)[0], model(x)) < 0.02


@pytest.mark.parametrize("activation", [nn.SiLU, nn.GELU, nn.Hardswish, nn.Sigmoid, nn.Tanh])
def test_a_range_leaves_out_what_the_activation_flattens(activation, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), activation(), nn.Conv2d(16, 8, 1))
    model[0].bias.data[0] = -200
    quantized(model, "int8-static", x := images())
    assert relative_error(in_runtime(model, (x,), [x], tmp_path)[0], model(x)) < 0.04


def test_a_dead_channel_keeps_its_bias(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
    model[1].weight.data[:3], model[1].bias.data[:] = torch.tensor([0, 1e-12, -1]), 1
    x = images()
    actual, _ = in_runtime(quantized(model, "int8-static", x), (x,), [x], tmp_path)
    torch.testing.assert_close(actual, model(x), atol=1e-3, rtol=0)


def test_static_linear_layers_run_on_integers(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8)), torch.randn(3, 5, 64)
    actual, operators = in_runtime(quantized(model, "int8-static", x), (x[:2],), [x], tmp_path)
    assert operators["MatMulIntegerToFloat"] == 2
    assert relative_error(actual, model(x)) < 2e-3


@pytest.mark.parametrize(("recipe", "products"), [("int8", 4), ("int4", 1)])
def test_a_network_for_the_runtime(recipe, products, tmp_path):
    model, x = quantized(Network(), recipe), images(3, 57, 44)
    actual, operators = in_runtime(model, (images(),), [x], tmp_path, "onnxruntime")
    # The stem, the depthwise layer, narrow 1x1 layers and filters of 4 bits stay floating.
    assert operators["MatMulIntegerToFloat"] + operators["MatMulNBits"] == products
    assert "BatchNormalization" not in operators
    assert relative_error(actual, model(x)) < 0.03


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention(64, 2)
        self.rest = nn.Sequential(nn.Linear(64, 100), nn.GELU(), nn.Linear(100, 64))

    def forward(self, x, mask):
        return self.rest(self.attention(x, mask=mask[:, None, None]))


SIGNED = torchq.Recipe(torchq.Weights("int4", 64))


@pytest.mark.parametrize(
    ("recipe", "expected", "bound"),
    [
        ("int8", {"MatMulIntegerToFloat": 6, "QuantizeLinear": 4}, 0.02),
        ("int4", {"MatMulNBits": 6}, 0.02),
        (replace(torchq.Recipe.of("int4"), cpu_activations=None), {"MatMulNBits": 6}, 1e-5),
        (SIGNED, {"MatMulNBits": 6, "MatMul": 0}, 1e-5),
    ],
    ids=["int8", "int4", "floating input", "signed"],
)
def test_an_encoder_for_the_runtime(recipe, expected, bound, tmp_path):
    def batch(rows, tokens):
        return torch.randn(rows, tokens, 64), torch.arange(tokens) < 2 + torch.arange(rows)[:, None]

    model, inputs = quantized(Block(), recipe), batch(4, 9)
    actual, operators = in_runtime(model, batch(2, 5), inputs, tmp_path, "onnxruntime")
    assert {name: operators[name] for name in expected} == expected
    # No heads are transposed, only the flags of the queries that have keys.
    assert (operators["MultiHeadAttention"], operators["Transpose"]) == (1, 1)
    assert relative_error(actual, model(*inputs)) < bound


def test_a_row_of_zeros_gives_the_bias(tmp_path):
    model, x = quantized(nn.Linear(64, 8), "int8"), torch.randn(3, 64) * torch.arange(3)[:, None]
    actual, _ = in_runtime(copy.deepcopy(model), (x,), [x], tmp_path, "onnxruntime")
    assert torch.equal(actual[0], model.bias)


def test_an_unknown_target():
    with pytest.raises(ValueError, match="target must be None or 'onnxruntime'"):
        torchq.onnx.export(nn.Linear(2, 2), torch.ones(2), None, "tensorrt")

"""Exported models give torch's results for unlike samples, unlike channels and odd values."""

import errno
import math
import resource
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from onnx_support import Branches, Session, bell_shaped
from support import ops
from tiny_models import relative_error
from tiny_networks import quantized
from torch import nn

import torchq


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def exported(tmp_path):
    def exported(model, *inputs, **options):
        torchq.onnx.export(model, inputs, tmp_path / "model.onnx", **options)
        return Session(tmp_path / "model.onnx")

    return exported


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_a_sample_does_not_depend_on_its_batch(exported, target):
    convolutions = nn.Conv2d(32, 24, 3, 2, 1), nn.Conv1d(64, 64, 4, dilation=2)
    linear = nn.Linear(64, 128), nn.Linear(64, 8), nn.Linear(64, 32)
    model = bell_shaped(Branches(*linear, *convolutions))
    signed = torchq.Recipe(torchq.Weights("int4", 32), torchq.Activations(block_size=32))
    torchq.quantize_model(model, "int8", overrides={"models.2": signed})
    shapes = (64,), (3, 64), (64,), (32, 5, 6), (64, 9)
    inputs = [torch.randn(6, *shape) + 0.5 for shape in shapes]
    run = exported(model, *inputs, target=target)
    assert run.operators["MatMulIntegerToFloat"] == (4 if target else 0)
    usual = run(*inputs)
    for x in inputs:
        x[0] *= 100
        x[1].view(-1)[9], x[2].view(-1)[9], x[3] = math.inf, math.nan, 0
    for actual, before, expected in zip(run(*inputs), usual, model(*inputs), strict=True):
        assert actual[4:].equal(before[4:])
        assert actual.isnan().equal(expected.isnan())
        assert max(relative_error(actual[i], expected[i]) for i in (0, 3, 4, 5)) < 0.02


def with_unlike_channels():
    """Gives four channels of boxes in pixels, and then four of scores."""
    layer = nn.Conv2d(16, 8, 1)
    layer.weight.data[:4] *= 200
    layer.bias.data[:4] = 320
    return layer


@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_a_head_gives_its_boxes_and_scores_unrounded(exported, target):
    def decode(y):
        return torch.cat([y[:, :4], y[:, 4:].sigmoid()], 1).flatten(2)

    model = nn.Sequential(with_unlike_channels(), Function(decode))
    model = quantized(model, "int8-static", x := torch.randn(4, 16, 8, 8))
    run = exported(model, x, target=target)
    (actual,), expected = run(x), model(x)
    assert relative_error(actual[:, 4:], expected[:, 4:]) < 0.01
    assert relative_error(actual[:, :4], expected[:, :4]) < 0.01
    assert len(actual[:, :4].unique()) > 0.9 * actual[:, :4].numel()
    assert run.operators["MatMulIntegerToFloat"] == bool(target)


def test_unlike_channels_keep_their_detail_inside_a_model(exported):
    pooled = Function(lambda y: y[:, 4:].mean((2, 3)))
    model = Branches(
        nn.Sequential(with_unlike_channels(), nn.InstanceNorm2d(8), nn.Conv2d(8, 8, 1)),
        nn.Sequential(with_unlike_channels(), nn.ReLU(), pooled),
    )
    inputs = [torch.randn(4, 16, 8, 8) for _ in range(2)]
    run = exported(quantized(model, "int8-static", *inputs), *inputs)
    assert run.operators["QLinearConv"] == 2
    assert max(map(relative_error, run(*inputs), model(*inputs))) < 0.04


def test_a_skipped_layer_and_a_residual_output_are_not_rounded(exported):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1)

        def forward(self, x):
            y = self.first(x).relu()
            return y + 0.1 * self.second(y)

    skipping = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1))
    skipping[1].weight.data[0, 0] = 300
    model, inputs = (
        Branches(skipping, Residual()),
        (torch.randn(4, 3, 8, 8), torch.randn(4, 3, 8, 8)),
    )
    torchq.quantize_model(model, "int8-static", calibration=[inputs], skip="models.0.1")
    assert max(map(relative_error, exported(model, *inputs)(*inputs), model(*inputs))) < 1e-3


def test_static_linear_layers_of_fixed_shape_run_on_integers(exported):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def perceptron(activation):
        return nn.Sequential(nn.Linear(64, 96), activation, nn.Linear(96, 8))

    unbiased = Residual(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False))
    model = Branches(perceptron(nn.GELU()), perceptron(nn.ReLU()), perceptron(nn.ReLU()), unbiased)
    inputs = [torch.randn(*shape, 64) for shape in [(3, 5), (2, 3, 5), (4,), (4,)]]
    run = exported(quantized(model, "int8-static", *inputs), *inputs)
    assert run.operators["QGemm"] + run.operators["MatMulIntegerToFloat"] == 8
    assert max(map(relative_error, run(*inputs), model(*inputs))) < 2e-3


@pytest.mark.parametrize("static", [None, "minmax"])
def test_four_bit_filters_keep_their_codes(exported, static, tmp_path):
    recipe = replace(torchq.Recipe.of("int4"), cpu_activations=torchq.Activations(static=static))
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.BatchNorm2d(128))
    # These are on the levels that the input is rounded to, so only the filters could differ.
    x = torch.randint(256, (2, 128, 4, 4)).float()
    run = exported(quantized(model, recipe, x), x, target="onnxruntime")
    assert relative_error(run(x)[0], model(x)) < 1e-5
    assert (tmp_path / "model.onnx").stat().st_size < 128 * 128 * 9
    assert not {"DequantizeLinear", "BatchNormalization"} & set(run.operators)


@pytest.mark.parametrize("options", [{}, {"target": "onnxruntime"}, {"opset_version": 23}], ids=str)
def test_a_query_with_no_key_gives_zeros(exported, options):
    def attend(x, shown, bias):
        masks = shown, shown[0, 0], shown[:, :1, :1], bias, bias.clamp(min=torch.finfo().min)
        return [F.scaled_dot_product_attention(x, x + 1, x + 2, mask) for mask in masks]

    x, shown = torch.randn(2, 2, 5, 8), torch.rand(2, 2, 5, 5) < 0.6
    shown[0, 0, 1] = shown[1, 0, 0] = False
    inputs = x, shown, torch.randn(shown.shape).masked_fill(~shown, -math.inf)
    run = exported(Function(attend), *inputs, **options)
    torch.testing.assert_close(run(*inputs), attend(*inputs))
    assert run.operators["MultiHeadAttention"] == 5 * ("target" in options)


def test_values_that_are_not_finite_get_torchs_codes_and_parameters(exported):
    def function(x):
        results = [ops.quantize(x, 0.25, 3, qtype) for qtype in ("int8", "uint4", "int3", "int32")]
        results.append(ops.quantize_offset(x, torch.tensor(0.5), torch.tensor(-3.0), "uint4"))
        results.append(ops.quantize_range(x, torch.tensor(-1.0), torch.tensor(2.0), "int8")[0])
        for symmetric in True, False:
            results += ops.quantize_dynamic(x, "int8", 0, symmetric=symmetric)
            results.append(torchq.fake_quantize(x, block_size=8, symmetric=symmetric))
        return [*results, torchq.fake_quantize(x[:4], axis=0, scale_dtype=torch.float16)]

    x = torch.randn(5, 24)
    x[0, 9], x[1, 3], x[2, 20], x[4, 0], x[4, 1] = math.nan, math.inf, -math.inf, 3e38, -3e38
    actual = exported(Function(function), torch.randn(5, 24))(x)
    torch.testing.assert_close(actual, function(x), rtol=0, atol=0, equal_nan=True)


def test_the_runtime_does_not_round_a_floating_input(exported, tmp_path):
    weight = nn.Parameter(torchq.quantize(torch.randn(128, 32), qtype="int4", block_size=[32, 1]))
    model = Branches(nn.Linear(128, 32), Function(lambda x: x @ weight))
    model.models[1].weight = weight
    torchq.quantize_model(model, torchq.Recipe(torchq.Weights("int8")))
    inputs = torch.randn(4, 128), torch.randn(4, 128)
    assert max(map(relative_error, exported(model, *inputs)(*inputs), model(*inputs))) < 1e-5
    assert __file__.encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("external_data", [False, True])
def test_a_full_disk_leaves_the_former_files(tmp_path, external_data):
    small, large = (quantized(nn.Linear(64, outputs), "int8") for outputs in (32, 8192))
    path, x = tmp_path / "model.onnx", torch.randn(2, 64)
    program = torchq.onnx.export(small, x, path, external_data=external_data)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert len(before) == 1 + external_data
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            torchq.onnx.export(large, x, path, external_data=external_data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    for run in Session(path), program:
        assert relative_error(run(x)[0], small(x)) < 1e-3

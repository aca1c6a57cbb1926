"""A QTensor under torch.compile and torch.export."""

import io

import pytest
import torch
from support import assert_holds
from torch import nn

import torchq
from torchq import QTensor

SCHEMES = [{"axis": 0, "symmetric": False}, {"qtype": "int4", "block_size": 4}]
SCHEMES += [{"qtype": name} for name in ("mxfp8", "nvfp4")]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def network(scheme):
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU())
    model[0].weight = nn.Parameter(torchq.quantize(model[0].weight.detach(), **scheme))
    return model


@each_scheme
def test_a_compiled_model_with_a_quantized_parameter_trains(device, scheme):
    model, x = network(scheme).to(device), torch.randn(3, 8, device=device, requires_grad=True)
    results = [m(x) for m in (torch.compile(model, fullgraph=True), model)]
    torch.testing.assert_close(*results)
    leaves = x, model[0].weight
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in results))


@each_scheme
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_enters_and_leaves_compiled_code(scheme, dynamic):
    def function(qt):
        return (
            torch.cat([qt[1:], qt]).relu().t(),
            qt.dequantize() * qt.scale.float().sum(),
            qt.int_repr(),
        )

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (4, 7):
        whole = torchq.quantize(torch.randn(rows + 2, 8), **scheme)
        for qt in (whole, whole[2:]):
            actual, expected = compiled(qt), function(qt)
            assert isinstance(actual[0], QTensor)
            assert_holds(actual[0], expected[0].dequantize())
            torch.testing.assert_close(actual[1:], expected[1:])


class Quantizing(nn.Module):
    def __init__(self, scheme):
        super().__init__()
        self.scheme = scheme

    def forward(self, x):
        return torchq.quantize(x, **self.scheme).relu() * torchq.quantize(x, 0.01, 3).dequantize()


@each_scheme
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_is_made_inside_compiled_code(scheme, mode):
    model, x = Quantizing(scheme), torch.randn(4, 8, requires_grad=True)
    with mode():
        results = [m(x) for m in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)]
    torch.testing.assert_close(*results)
    if mode is torch.enable_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


@each_scheme
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_flow_through_one_that_leaves_compiled_code(scheme, dynamic):
    def function(x):
        return torchq.quantize(x * 2, **scheme)

    x, grad = torch.randn(4, 8, requires_grad=True), torch.randn(8, 4)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x).t(), x, grad) for f in (compiled, function))
    )


@each_scheme
@pytest.mark.parametrize("build", [network, Quantizing])
def test_an_exported_program_saves_and_decomposes(scheme, build):
    model, file = build(scheme).requires_grad_(False), io.BytesIO()
    rows = [{0: torch.export.Dim("rows", min=2)}]
    program = torch.export.export(model, (torch.randn(4, 8),), dynamic_shapes=rows)
    torch.export.save(program, file)
    file.seek(0)
    x = torch.randn(5, 8)
    for form in (program, torch.export.load(file), program.run_decompositions()):
        torch.testing.assert_close(form.module()(x), model(x))

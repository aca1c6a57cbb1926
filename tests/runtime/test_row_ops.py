"""Each row op against torch in float64, on every instruction set, at awkward widths and values."""

import math

import pytest
import torch
from random_graphs import left_to_torch, quantized_layer
from support import ISAS
from torch import nn
from torch.nn import functional as F

import torchq
from torchq._runtime.steps import ROW_OPS

SIZES = [0, 1e-38, 1e-20, 1e-4, 0.1, 1, 3, 19, 21, 80, 88.5, 100, 1e4, 1e19, 3e38, math.inf]
EXTREMES = torch.tensor([*SIZES, *(-size for size in SIZES), math.nan])
TABLE = torch.arange(300.0 * 19).view(300, 19)


def ranked(x):
    """Has no ties, whose order torch doesn't define."""
    return (x * 0 + torch.arange(x.shape[-1]) * 7919 % 307).topk(min(3, x.shape[-1])).indices


ELEMENTWISE = {
    "Copy": lambda a, b: torch.cat([a, b], -1),
    "Abs": lambda a, b: a.abs(),
    "Exp": lambda a, b: a.exp(),
    "Log": lambda a, b: a.log(),
    "Sqrt": lambda a, b: a.sqrt(),
    "Rsqrt": lambda a, b: a.rsqrt(),
    "Tanh": lambda a, b: a.tanh(),
    "Sigmoid": lambda a, b: a.sigmoid(),
    "Softplus": lambda a, b: F.softplus(a),
    "Erf": lambda a, b: a.erf(),
    "Gelu": lambda a, b: F.gelu(a),
    "GeluTanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "Silu": lambda a, b: F.silu(a),
    "Hardswish": lambda a, b: F.hardswish(a),
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Min": torch.minimum,
    "Max": torch.maximum,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Equal": torch.eq,
    "MulAdd": lambda a, b: torch.addcmul(b, a, b),
    "Where": lambda a, b: torch.where(a > b, b, a),
    "Greatest": lambda a, b: a.softmax(-1),
    "TopK": lambda a, b: a.argmax(-1),
}
ALONG_ROWS = {
    "Sum": lambda a, b: a.mean(-1),
    "SumSquares": lambda a, b: a.square().sum(-1),
    "LayerNorm": lambda a, b: F.layer_norm(a, a.shape[-1:]),
    "Gather": lambda a, b: a.gather(-1, ranked(b)),
    "Scatter": lambda a, b: a.scatter(-1, ranked(b), 2.0),
    "LookUp": lambda a, b: TABLE[ranked(b)],
}


class Probe(nn.Module):
    """Brings its inputs into the engine unchanged, by adding them to a layer's zeros."""

    def __init__(self, function, width):
        super().__init__()
        self.function, self.layer = function, quantized_layer(nn.Linear(1, width, bias=False))

    def forward(self, zeros, a, b):
        zeros = self.layer(zeros).abs()
        return self.function(a - zeros, b - zeros)


def check(name, function, a, b):
    inputs = torch.zeros(len(a), 1), a, b
    with torch.no_grad():
        fused = torchq.fuse(Probe(function, a.shape[1]).eval(), inputs)
        (graph,) = fused.forward.graphs
        chains = [step.chain for program in graph.programs for step in program if step.chain]
        assert ROW_OPS[name] in {each[0] for chain in chains for each in chain.instructions}
        assert not left_to_torch(fused)
        expected = function(a.double(), b.double())
        for isa in ISAS:
            torchq._library.native.use_isa(isa)
            actual = fused(*inputs)
            torch.testing.assert_close(
                actual, expected.to(actual.dtype), rtol=1e-5, atol=2e-6, equal_nan=True
            )


def test_each_op_is_tested():
    assert {*ELEMENTWISE, *ALONG_ROWS} == set(ROW_OPS)


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_pair_of_extreme_values(name):
    # The error of these is a share of their argument's size.
    values = (
        EXTREMES[~(EXTREMES.abs() > 1e30)] if name in ("Gelu", "GeluTanh", "Silu") else EXTREMES
    )
    check(name, ELEMENTWISE[name], *torch.meshgrid(values, values, indexing="ij"))


@pytest.mark.parametrize("width", [2, 7, 16, 67, 300])
@pytest.mark.parametrize("name", ELEMENTWISE | ALONG_ROWS)
def test_any_width(name, width):
    a, b = torch.randn(2, 9, width) * 2
    a[3, -1], a[5, 0] = math.nan, 1e30 if name == "Gelu" else math.inf
    check(name, (ELEMENTWISE | ALONG_ROWS)[name], a, b)

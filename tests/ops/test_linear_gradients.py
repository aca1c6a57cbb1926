"""linear and embedding under autograd, torch.func and autocast."""

import pytest
import torch
import torch.nn.functional as F
from support import operands, ops
from torch.autograd import gradcheck, gradgradcheck

import torchq

each_scheme = pytest.mark.parametrize(
    "scheme",
    [{"axis": 0}, {"qtype": "uint4", "block_size": 32, "symmetric": False}, {"qtype": "nvfp4"}],
    ids=["int8", "uint4", "nvfp4"],
)


def layer(device, dtype=torch.float32, **scheme):
    qt = torchq.quantize(torch.randn(5, 37, dtype=dtype, device=device), **scheme)
    x = torch.randn(2, 3, 37, dtype=dtype, device=device, requires_grad=True)
    return qt, x, torch.randn(5, dtype=dtype, device=device, requires_grad=True)


@each_scheme
def test_gradcheck(device, scheme):
    qt, x, bias = layer(device, torch.float64, **scheme)

    def function(x, bias):
        return ops.linear(x, **operands(qt), bias=bias)

    options = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(function, (x, bias), check_forward_ad=True, **options)
    assert gradgradcheck(function, (x, bias), check_fwd_over_rev=True, **options)


@each_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chosen_input_scales_pass_the_gradient_straight_through(device, scheme, dtype):
    qt, x, bias = layer(device, dtype, **scheme)
    bias = bias.detach().float().requires_grad_()
    y = ops.linear(x, **operands(qt), bias=bias, input_qtype="int8", input_block_size=32)
    grad = torch.randn_like(y)
    for_x, for_bias = torch.autograd.grad(y, (x, bias), grad)
    tolerance = {"rtol": 0.02, "atol": 0.05} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(for_x, grad @ qt.dequantize(), **tolerance)
    torch.testing.assert_close(for_bias, grad.float().sum((0, 1)), **tolerance)


def test_a_calibrated_scale_has_fake_quantizes_gradients(device):
    qt, x, _ = layer(device, axis=0)
    scale = torch.tensor(0.01, device=device, requires_grad=True)
    actual = ops.linear(x, **operands(qt), input_qtype="int8", input_scale=scale)
    expected = F.linear(torchq.fake_quantize(x, scale), qt.dequantize())
    grads = [torch.autograd.grad(y.sum(), (x, scale)) for y in (actual, expected)]
    assert not grads[0][0].all()
    torch.testing.assert_close(*grads)


def test_recorded_codes_and_scales_get_their_gradients(device):
    weight = torch.randn(5, 37, device=device, requires_grad=True)
    scale = torch.full((5,), 0.01, device=device, requires_grad=True)
    x, indices = torch.randn(3, 37, device=device), torch.tensor([1, 1, 4], device=device)
    codes, values = ops.quantize(weight, scale, axis=0), ops.fake_quantize(weight, scale, axis=0)
    actual = ops.linear(x, codes, scale, axis=0).sum()
    actual += ops.embedding(indices, codes, scale, axis=0).sum()
    expected = F.linear(x, values).sum() + values[indices].sum()
    grads = [torch.autograd.grad(y, (weight, scale)) for y in (actual, expected)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=2e-3)


@each_scheme
def test_the_backward_pass_keeps_only_the_stored_weights(device, scheme):
    qt, x, bias = layer(device, **scheme)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        ops.linear(x, **operands(qt), bias=bias, input_qtype="int8")
    assert sum(saved) == qt.nbytes


@each_scheme
def test_per_example_gradients(device, scheme):
    qt, x, bias = layer(device, **scheme)
    parts, values = operands(qt), qt.dequantize()
    results = [
        torch.vmap(torch.func.grad(lambda x, b, f=f: f(x, b).square().sum(), (0, 1)), (1, None))(
            x, bias
        )
        for f in (lambda x, b: ops.linear(x, **parts, bias=b), lambda x, b: F.linear(x, values, b))
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_vmap_over_weights_and_indices(device):
    codes = torch.randint(-128, 128, (4, 5, 37), dtype=torch.int8, device=device)
    scale, x = torch.rand(4, 5, device=device) / 100, torch.randn(37, device=device)
    values = codes * scale[..., None]
    actual = torch.vmap(lambda codes, scale: ops.linear(x, codes, scale, axis=0))(codes, scale)
    torch.testing.assert_close(actual, values @ x)
    indices = torch.tensor([[0, 4], [2, 2]], device=device)
    rows = torch.vmap(lambda i: ops.embedding(i, codes[0], scale[0], axis=0))(indices)
    assert rows.equal(values[0][indices])


def test_autocast_gives_its_dtype(device):
    qt, x, bias = layer(device, axis=0)
    with torch.autocast(device, torch.bfloat16):
        y = ops.linear(x, **operands(qt), bias=bias)
    assert y.equal(ops.linear(x.bfloat16(), **operands(qt), bias=bias))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


@each_scheme
def test_opcheck(device, scheme):
    qt, x, bias = layer(device, **scheme)
    parts = operands(qt)
    parts["scale"] = qt._scale  # opcheck can't compare float8
    torch.library.opcheck(ops.linear, (x,), {**parts, "bias": bias, "input_qtype": "int8"})
    indices = torch.tensor([[4, 0]], device=device)
    torch.library.opcheck(ops.embedding, (indices,), {**parts, "columns": 37})

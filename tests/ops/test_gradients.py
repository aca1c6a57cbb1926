"""gradcheck, forward mode and torch.func. test_properties.py holds the kernels to the table."""

from functools import partial

import pytest
import reference
import torch
import torch.utils.checkpoint
from support import assert_same_bits, ops
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck

GRANULARITIES = [{}, {"axis": 0}, {"axis": -1}, {"block_size": 2}, {"block_size": [2, 3]}]
OPS = ["quantize", "dequantize", "fake_quantize"]
EVERY_MODE = {"check_forward_ad": True, "check_batched_grad": True}
SHAPE = (3, 5)

each_granularity = pytest.mark.parametrize("blocks", GRANULARITIES, ids=str)
each_op = pytest.mark.parametrize("name", OPS)


def operands(name, device, blocks, batch=()):
    """float64, with about a third of the values beyond int4's range."""
    scale_shape = (*batch, *reference.block_index(SHAPE, **blocks)[0])
    x = torch.randn(*batch, *SHAPE) * 4
    tensors = x.round() if name == "dequantize" else x, torch.rand(scale_shape) / 2 + 0.25
    tensors += (torch.randint(-3, 3, scale_shape),)
    return tuple(t.to(device, torch.float64) for t in tensors)


def bound(name, blocks, qtype="int4"):
    return lambda *tensors: getattr(ops, name)(*tensors, qtype, **blocks)


def table(name, blocks, grad, *tensors):
    cpu = [t.detach().cpu() for t in (grad, *tensors)]
    for_input, (for_scale, _), (for_zero_point, _) = reference.gradients(
        name, *cpu, "int4", **blocks
    )
    return [t.to(grad.device) for t in (for_input, for_scale, for_zero_point)]


@each_granularity
@pytest.mark.parametrize("name", ["quantize", "fake_quantize", "both"])
def test_gradcheck_passes_with_eps_of_one_step(device, name, blocks):
    x, scale, zero_point = operands(name, device, blocks)
    x[0, :2] = torch.tensor([-100, 100])
    scale.fill_(0.25)

    def function(x):
        if name != "both":
            # gradcheck makes its finite differences with recording off.
            return bound(name, blocks, "int8")(x, scale, zero_point).double()
        codes = ops.quantize(x, scale, zero_point, **blocks)
        return ops.dequantize(codes, scale, zero_point, **blocks)

    assert gradcheck(function, x.requires_grad_(), eps=0.25, **EVERY_MODE)
    assert gradgradcheck(function, x, eps=0.25, check_fwd_over_rev=True)


@each_granularity
def test_gradcheck_of_dequantize(device, blocks):
    codes, scale, zero_point = (t.requires_grad_() for t in operands("dequantize", device, blocks))
    function = bound("dequantize", blocks)
    assert gradcheck(lambda q, s: function(q, s, zero_point), (codes, scale), **EVERY_MODE)
    assert gradgradcheck(lambda q, s: function(q, s, zero_point), (codes, scale))
    assert gradcheck(lambda z: function(codes, scale, z), zero_point, eps=1, **EVERY_MODE)


@each_granularity
def test_gradcheck_of_quantizes_parameters_on_a_fine_grid(device, blocks):
    x, scale, zero_point = operands("quantize", device, blocks)

    def function(x, scale, zero_point):
        fine = 2.0**-24
        return bound("quantize", blocks, "int32")(x, scale * fine, zero_point / fine) * fine

    inputs = [t.requires_grad_() for t in (x, scale, zero_point)]
    assert gradcheck(function, inputs, eps=1e-3, **EVERY_MODE)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True)


@each_op
@each_granularity
def test_every_mode_gives_the_table(device, name, blocks):
    inputs, function = operands(name, device, blocks), bound(name, blocks)
    grad = torch.randn_like(inputs[0])
    expected = table(name, blocks, grad, *inputs)

    leaves = [t.clone().requires_grad_() for t in inputs]
    for create_graph in (False, True):
        actual = torch.autograd.grad(function(*leaves), leaves, grad, create_graph=create_graph)
        torch.testing.assert_close(actual, expected)

    def loss(*tensors):
        return (function(*tensors) * grad).sum()

    for transform in (func.grad, func.jacrev, func.jacfwd):
        torch.testing.assert_close(transform(loss, (0, 1, 2))(*inputs), expected)

    tangents = tuple(map(torch.randn_like, inputs))
    slope = sum((g * t).sum() for g, t in zip(expected, tangents, strict=True))
    torch.testing.assert_close(func.jvp(loss, inputs, tangents)[1], slope)
    with forward_ad.dual_level():
        dual = loss(*map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, slope)


@each_granularity
def test_fake_quantize_has_the_gradients_of_the_two_ops_chained(device, blocks):
    leaves = [t.requires_grad_() for t in operands("quantize", device, blocks)]
    chained = bound("dequantize", blocks)(bound("quantize", blocks)(*leaves), *leaves[1:])
    fused = bound("fake_quantize", blocks)(*leaves)
    grad = torch.randn_like(fused)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (chained, fused)))


def test_an_enclosing_transform_counts_as_recording(device):
    def outer(x):
        return func.grad(lambda w: (w * ops.quantize(x, 0.25)).sum())(torch.ones_like(x)).sum()

    x = torch.tensor([0.3, 99.0], device=device)
    assert func.grad(outer)(x).tolist() == func.jacfwd(outer)(x).tolist() == [4, 0]
    batched = func.vmap(lambda row: ops.quantize(row, 0.25))
    assert func.grad(lambda x: batched(x).sum())(x).tolist() == [4, 0]


def test_chosen_parameters_carry_no_gradient(device):
    x = torch.randn(4, 9, device=device, requires_grad=True)
    codes, scale, zero_point = ops.quantize_dynamic(x, axis=0)
    assert not scale.requires_grad and not ops.choose_qparams(x)[0].requires_grad
    ops.dequantize(codes, scale, zero_point, axis=0).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))


@each_op
@each_granularity
@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, None), (None, None, 0), (-1, 0, -1)])
def test_vmap_equals_a_loop(device, name, blocks, dims):
    batches, function = operands(name, device, blocks, batch=(4,)), bound(name, blocks)
    pairs = list(zip(batches, dims, strict=True))
    given = [t[0] if dim is None else t.movedim(0, dim) for t, dim in pairs]
    examples = [[t[0 if dim is None else i] for t, dim in pairs] for i in range(4)]
    expected = torch.stack([function(*example) for example in examples])
    assert_same_bits(func.vmap(function, dims)(*given), expected)

    gradients = func.grad(lambda *tensors: function(*tensors).sum(), (0, 1, 2))
    expected = [torch.stack(g) for g in zip(*(gradients(*e) for e in examples), strict=True)]
    torch.testing.assert_close(func.vmap(gradients, dims)(*given), expected)


@each_granularity
@pytest.mark.parametrize("op", [ops.choose_qparams, ops.quantize_dynamic])
def test_nested_vmap_chooses_for_each_example(device, op, blocks):
    def function(x):
        return op(x, "uint4", symmetric=False, **blocks)

    x = torch.randn(2, 3, 4, 5, device=device)
    results = func.vmap(func.vmap(function, 1), 0)(x)
    for actual, expected in zip(results, function(x[1, :, 2]), strict=True):
        assert_same_bits(actual[1, 2], expected)


def test_vmap_calls_the_kernel_once():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        func.vmap(ops.quantize)(torch.randn(100, 8), torch.rand(100) + 0.1)
    # One call enters the batching rule, and one leaves it.
    assert [event.name for event in profile.events()].count("torchq::_quantize") == 2


def test_checkpointing_gives_the_same_gradients(device):
    def function(x, scale):
        return ops.dequantize(ops.quantize(x, scale), scale).square().sum()

    def gradients(run):
        x, scale = (t.clone().requires_grad_() for t in inputs)
        run(x, scale).backward()
        return x.grad, scale.grad

    inputs = torch.randn(9, device=device), torch.tensor(0.01, device=device)
    for reentrant in (False, True):
        checkpoint = partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=reentrant)
        torch.testing.assert_close(gradients(checkpoint), gradients(function), rtol=0, atol=0)

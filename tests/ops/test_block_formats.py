"""MX and NVFP4."""

import math
import random

import level_reference as levels
import pytest
import reference
import torch
from support import SEEDS, assert_same_bits, bits_of, ops, random_shape, relaid, reseed
from torch import func

each_format = pytest.mark.parametrize("qtype", levels.BLOCK_FORMATS)


def round_trip(x, qtype, *tensor_scale):
    return ops.dequantize_blocks(*ops.quantize_blocks(x, qtype, *tensor_scale), qtype, x.dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_form_matches_the_reference(kernels, seed):
    rng = random.Random(seed)
    reseed(seed)
    shape, qtype = random_shape(rng, 60_000), rng.choice([*levels.BLOCK_FORMATS])
    element, dtype = levels.BLOCK_FORMATS[qtype][0], rng.choice([torch.float32, *reference.FLOATS])
    x = torch.randn(shape).double() * (torch.randn([*shape[:-1], 1][: len(shape)]) * 3).exp()
    x = x * (1 if dtype == torch.float16 else rng.choice([1, 1, 1e-25, 1e25]))
    for special in [math.nan, math.inf, -math.inf, -0.0] if seed % 2 else []:
        x = x.masked_fill(torch.rand(shape) < 0.001, special)
    x = x.to(dtype)
    given = None
    if qtype == "nvfp4" and seed % 3 == 0:
        given = torch.tensor(0.003, dtype=reference.precision(dtype))
    ratio, spread, scale_bits, tensor_scale = levels.block_format(x, qtype, given)
    bits, nearest = levels.nearest(ratio, element), levels.levels_of(ratio, element)
    values = (nearest * spread).to(dtype)
    x, given = relaid(x, rng, kernels), None if given is None else given.to(kernels)

    codes, *scales = ops.quantize_blocks(x, qtype, given)
    assert codes.dtype == levels.storage(element)
    assert scales[0].dtype == (torch.float8_e4m3fn if qtype == "nvfp4" else torch.float8_e8m0fnu)
    assert_same_bits(bits_of(codes), bits)
    assert_same_bits(bits_of(scales[0]), scale_bits)
    assert_same_bits(scales[1], tensor_scale)
    floating = ops.quantize_blocks(x, qtype, given, torch.float32)[0]
    assert_same_bits(floating, nearest.float())
    for form in (codes, bits_of(codes), floating):
        assert_same_bits(ops.dequantize_blocks(form, *scales, qtype, dtype), values)
    assert_same_bits(ops.fake_quantize_blocks(x, qtype, given), values)
    if qtype != "mxfp8":
        used = scales[1] if qtype == "nvfp4" else None
        packed, scale = ops._quantize_blocks(x, used, qtype, True, True)
        assert_same_bits(packed, reference.pack(bits, "uint4"))
        assert_same_bits(bits_of(scale), scale_bits)

    leaf = x.detach().requires_grad_()
    for create_graph in (False, True):
        fake = ops.fake_quantize_blocks(leaf, qtype, given)
        (grad,) = torch.autograd.grad(fake, leaf, torch.ones_like(x), create_graph=create_graph)
        quotient = x.cpu().to(spread.dtype) / spread
        assert_same_bits(grad, levels.inside(quotient, element).to(dtype))


@each_format
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_spoils_its_own_block_alone(kernels, qtype, dtype, special):
    block = levels.BLOCK_FORMATS[qtype][1]
    clean = torch.randn(3, 4 * block + 5, device=kernels).to(dtype)
    clean[1, block] = clean[2, -1] = 0
    x, expected = clean.clone(), round_trip(clean, qtype)
    x[1, block] = x[2, -1] = special
    expected[1, block : 2 * block] = expected[2, -5:] = math.nan
    assert_same_bits(round_trip(x, qtype), expected)


@each_format
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_zeros_stay_zeros_and_extremes_stay_finite(kernels, qtype, dtype):
    x = torch.zeros(2, 64, device=kernels, dtype=dtype)
    assert_same_bits(round_trip(x, qtype), x)
    limits = torch.finfo(dtype)
    for value in (
        limits.tiny * limits.eps,
        limits.tiny,
        *(limits.max * (1 - n * limits.eps) for n in range(9)),
    ):
        x[1] = value
        y = round_trip(x, qtype)
        assert y.isfinite().all() and (y[0] == 0).all() and (y[1] >= 0).all()
        if value > 1 and dtype != torch.float64:  # which is beyond what an MX scale reaches
            torch.testing.assert_close(y, x, rtol=0.25, atol=0)


@each_format
@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (0,)])
def test_empty_tensors(device, qtype, shape):
    x = torch.ones(shape, device=device)
    assert round_trip(x, qtype).shape == ops.fake_quantize_blocks(x, qtype).shape == shape


@each_format
@pytest.mark.parametrize("shape", [(3, 4, 40), (3,)])
def test_vmap_treats_each_example_as_a_tensor(device, qtype, shape):
    x = torch.randn(shape, device=device)
    x[1] *= 1000
    calls = [
        lambda x: round_trip(x, qtype),
        lambda x: ops.fake_quantize_blocks(x, qtype),
        func.grad(lambda x: round_trip(x, qtype).square().sum()),
        lambda x: func.jvp(lambda x: ops.fake_quantize_blocks(x, qtype), (x,), (x,))[1],
    ]
    for call in calls:
        assert_same_bits(func.vmap(call)(x), torch.stack([call(example) for example in x]))


@each_format
def test_the_two_ops_chained_have_fake_quantizes_gradient(device, qtype):
    x, grad = torch.randn(2, 50, 64, device=device)
    x.requires_grad_()
    chained, fused = round_trip(x, qtype), ops.fake_quantize_blocks(x, qtype)
    assert_same_bits(chained, fused)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (chained, fused)))


X, ONE = torch.ones(2, 32), torch.tensor(1.0)
LEARNED = torch.ones((), requires_grad=True)
MISTAKES = {
    "mxfp4 is a block format": lambda: ops.quantize(X, 1.0, 0, "mxfp4"),
    "nvfp4 is a block format": lambda: ops.quantize_dynamic(X, "nvfp4"),
    r"block format \(mxfp8, mxfp4, nvfp4\), but got 'nf4'": lambda: ops.quantize_blocks(X, "nf4"),
    "mxfp8 takes no tensor_scale": lambda: ops.quantize_blocks(X, "mxfp8", ONE),
    "tensor_scale must have one element": lambda: ops.quantize_blocks(X, "nvfp4", X),
    "tensor_scale must be finite and at least": lambda: ops.quantize_blocks(X, "nvfp4", ONE * 0),
    "needs the tensor_scale": lambda: ops.dequantize_blocks(X, X[:, :2].byte(), None, "nvfp4"),
    "x must be float32": lambda: ops.quantize_blocks(X.int(), "mxfp4"),
    "scale must be float8_e8m0fnu": lambda: ops.dequantize_blocks(X, X[:, :1], None, "mxfp4"),
    r"scale must have shape \[2, 2\]": lambda: ops.dequantize_blocks(X, X.byte(), ONE, "nvfp4"),
    "scales have no gradient": lambda: (
        ops.fake_quantize_blocks(X, "nvfp4", LEARNED).sum().backward()
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments_are_named(message):
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message]()

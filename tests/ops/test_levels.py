"""float8, float4 and NF4."""

import math
import random

import level_reference as levels
import pytest
import reference
import torch
from support import (
    SEEDS,
    assert_same_bits,
    bits_of,
    ops,
    random_blocks,
    random_shape,
    relaid,
    reseed,
)
from torch import func

each_type = pytest.mark.parametrize("qtype", levels.ELEMENT_TYPES)


def random_case(seed, specials=True):
    """Values on levels, on ties, beside both, and beyond the range."""
    rng = random.Random(seed)
    reseed(seed)
    shape, qtype = random_shape(rng, 60_000), rng.choice(levels.ELEMENT_TYPES)
    blocks = random_blocks(rng, len(shape))
    scale = torch.rand(reference.block_index(shape, **blocks)[0], dtype=torch.float64) * 0.9 + 0.05
    scale = scale.to(rng.choice([torch.float32] * 3 + reference.FLOATS))
    grid = levels.finite_levels(qtype).double()
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    ratio = points[torch.randint(len(points), shape)]
    ratio = ratio * (1 + torch.randn(shape).clamp(-1, 1) * 0.14 * (torch.rand(shape) < 0.5))
    x = ratio * reference.spread(scale.double(), shape, **blocks)
    for special in [math.nan, math.inf, -math.inf, 1e30, -1e-30, -0.0] if specials else []:
        x = x.masked_fill(torch.rand(shape) < 0.003, special)
    return rng, x.to(rng.choice([torch.float32, *reference.FLOATS])), scale, qtype, blocks


@pytest.mark.parametrize("seed", SEEDS)
def test_every_form_matches_the_reference(kernels, seed):
    rng, x, scale, qtype, blocks = random_case(seed)
    spread = levels.spread(scale, x, **blocks)
    ratio = x.to(spread.dtype) / spread
    bits, nearest = levels.nearest(ratio, qtype), levels.levels_of(ratio, qtype)
    x, scale = (relaid(t, rng, kernels) for t in (x, scale))
    arguments = scale, None, qtype

    codes = ops.quantize(x, *arguments, **blocks)
    assert codes.dtype == levels.storage(qtype)
    assert_same_bits(bits_of(codes), bits)
    held_in = rng.choice([torch.float32, torch.float64] if qtype == "nf4" else reference.FLOATS)
    floating = ops.quantize(x, *arguments, **blocks, dtype=held_in)
    assert_same_bits(floating, nearest.to(held_in))
    assert_same_bits(ops.fake_quantize(x, *arguments, **blocks), (nearest * spread).to(x.dtype))

    dtype = rng.choice(reference.FLOATS)
    stored = levels.LEVELS[qtype][bits.long()]
    values = reference.dequantize(stored, scale.cpu(), dtype=dtype, **blocks)
    assert_same_bits(ops.dequantize(codes, *arguments, **blocks, dtype=dtype), values)
    assert_same_bits(
        ops.dequantize(floating, *arguments, **blocks, dtype=dtype),
        values.masked_fill(ratio.isnan(), math.nan),
    )
    if codes.dtype == torch.uint8:
        size = blocks.get("block_size")
        leaf = blocks.get("axis"), [size] if isinstance(size, int) else size, False, None
        packed = ops._quantize_packed(x, *arguments, *leaf, True)
        assert_same_bits(packed, reference.pack(bits, "uint4"))
        assert_same_bits(ops._dequantize_packed(packed, *arguments, *leaf, x.shape, dtype), values)


@pytest.mark.parametrize("seed", SEEDS)
def test_chosen_scales_put_the_largest_value_on_the_largest_level(kernels, seed):
    rng, x, _, qtype, blocks = random_case(1000 + seed, specials=False)
    most = levels.magnitudes(x, **blocks)
    scale = levels.divided(most, levels.largest(qtype)).where(most > 0, 1)
    bits = levels.nearest(x.to(scale.dtype) / levels.spread(scale, x, **blocks), qtype)
    zero_point = torch.zeros(scale.shape).to(levels.storage(qtype))
    x = relaid(x, rng, kernels)
    parameters = ops.choose_qparams(x, qtype, **blocks)
    codes, *dynamic = ops.quantize_dynamic(x, qtype, **blocks)
    for pair in zip([*parameters, *dynamic], [scale, zero_point] * 2, strict=True):
        assert_same_bits(*pair)
    assert_same_bits(bits_of(codes), bits)
    assert_same_bits(ops.quantize(x, *parameters, qtype, **blocks), codes)
    if codes.dtype == torch.uint8:
        size = blocks.get("block_size")
        leaf = qtype, blocks.get("axis"), [size] if isinstance(size, int) else size
        assert_same_bits(
            ops._quantize_dynamic(x, *leaf, True, True)[0], reference.pack(bits, "uint4")
        )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_follow_the_table(kernels, seed, create_graph):
    rng, x, scale, qtype, blocks = random_case(2000 + seed, specials=False)
    op = ("quantize", "dequantize", "fake_quantize")[seed % 3]
    x = x.bfloat16() if x.dtype == torch.float16 else x  # its gradients would overflow
    scale = scale.to(reference.precision(x.dtype))
    spread = levels.spread(scale, x, **blocks)
    ratio = x.to(spread.dtype) / spread
    s, r, q = spread.double(), ratio.double(), levels.levels_of(ratio, qtype).double()
    inside = levels.inside(ratio, qtype)
    for_input, for_scale = {
        "quantize": (inside / s, inside * -r / s),
        "dequantize": (s, q),
        "fake_quantize": (inside.double(), q - inside * r),
    }[op]
    if op == "dequantize":
        x = rng.choice([q.to(scale.dtype), levels.nearest(ratio, qtype)])

    operands = [relaid(t, rng, kernels) for t in (x, scale)]
    leaves = [t.requires_grad_() for t in operands if t.is_floating_point()]
    result = getattr(ops, op)(*operands, None, qtype, **blocks)
    grad = torch.randn(result.shape).to(result.dtype)
    found = torch.autograd.grad(result, leaves, grad.to(kernels), create_graph=create_graph)
    if x.is_floating_point():
        rtol = 2 * torch.finfo(x.dtype).eps
        torch.testing.assert_close(found[0].cpu().double(), grad * for_input, rtol=rtol, atol=0)
    index, terms = reference.block_index(x.shape, **blocks)[1].flatten(), grad * for_scale
    total, size = (
        s.new_zeros(scale.numel()).index_add(0, index, t.flatten()) for t in (terms, terms.abs())
    )
    assert (
        (found[-1].cpu().flatten() - total).abs() <= 64 * torch.finfo(scale.dtype).eps * size
    ).all()


@each_type
def test_every_code_decodes(kernels, qtype):
    table = levels.LEVELS[qtype]
    codes = torch.arange(len(table), device=kernels).byte().view(levels.storage(qtype))
    for dtype in reference.FLOATS:
        assert_same_bits(ops.dequantize(codes, 1.0, 0, qtype, dtype=dtype), table.to(dtype))


@each_type
@pytest.mark.parametrize("exponent", [-149, -135, -70, -60, 0, 60, 70, 110])
def test_neighbours_of_ties_give_true_division_at_any_scale(kernels, qtype, exponent):
    grid = levels.finite_levels(qtype)
    scale = (torch.rand(64, 1, dtype=torch.float64) + 1).mul(2.0**exponent).float()
    ties = ((grid[1:] + grid[:-1]) / 2 * scale).view(torch.int32)
    x = torch.cat([(ties + step).view(torch.float32) for step in range(-2, 3)], 1)
    codes = ops.quantize(x.to(kernels), scale.to(kernels), None, qtype, block_size=-1)
    assert_same_bits(bits_of(codes), levels.nearest(x / scale.expand_as(x).contiguous(), qtype))


@each_type
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_blocks_of_zeros_extremes_nan_and_infinities(kernels, qtype, dtype):
    x = torch.randn(6, 70).to(dtype)
    x[0], x[1] = 0, torch.finfo(dtype).max
    x[2, 3], x[3, 69], x[4, 0] = math.nan, math.inf, -math.inf
    codes, scale, _ = ops.quantize_dynamic(x.to(kernels), qtype, 0)
    y = ops.dequantize(codes, scale, None, qtype, 0, dtype=dtype).cpu()
    assert scale[0] == 1 and (y[0] == 0).all() and y[2:5].isnan().all()
    torch.testing.assert_close(y[1], x[1])
    assert_same_bits(codes[5], ops.quantize_dynamic(x[5].to(kernels), qtype)[0])


@each_type
def test_transforms_agree_with_plain_autograd(device, qtype):
    x = torch.randn(3, 4, 5, device=device, dtype=torch.float64) * 3
    scale = torch.rand_like(x[..., 0]) + 0.5

    def loss(x, scale):
        codes = ops.quantize(x, scale, None, qtype, 0)
        return ops.dequantize(codes, scale, None, qtype, 0).square().sum()

    leaves = [t.clone().requires_grad_() for t in (x, scale)]
    expected = torch.autograd.grad(sum(map(loss, *leaves)), leaves)
    for transform in (func.grad, func.jacfwd):
        torch.testing.assert_close(func.vmap(transform(loss, (0, 1)))(x, scale), expected)


def test_a_float8_cast_keeps_its_gradient_and_a_pinned_dtype_ends_it(device):
    x = torch.ones(4, device=device, requires_grad=True)
    ops.dequantize(x.to(torch.float8_e4m3fn), 0.5).sum().backward()
    assert x.grad.tolist() == [0.5] * 4
    assert not ops.quantize(x, 0.5, 0, "float8_e5m2", dtype=torch.float8_e5m2).requires_grad


def test_float8_codes_feed_scaled_mm():
    a, b = torch.randn(32, 64), torch.randn(48, 64)
    (qa, sa, _), (qb, sb, _) = (ops.quantize_dynamic(t, "float8_e4m3fn") for t in (a, b))
    product = torch._scaled_mm(qa, qb.t(), sa, sb, out_dtype=torch.float32)
    expected = ops.dequantize(qa, sa) @ ops.dequantize(qb, sb).t()
    torch.testing.assert_close(product, expected, rtol=1e-4, atol=1e-4)


def test_requantizing_to_and_from_them(device):
    x, one, half = torch.randn(50, device=device), torch.tensor(0.02), torch.tensor(0.01)
    for source, target in (("int8", "nf4"), ("float8_e5m2", "int8")):
        q = ops.quantize(x, one, None, source)
        assert_same_bits(
            ops.requantize(q, one, None, half, None, target),
            ops.quantize(ops.dequantize(q, one), half, None, target),
        )


X, ONE = torch.ones(4), torch.tensor(1.0)
MISTAKES = {
    "zero_point must be 0 for nf4, but got 7": lambda: ops.quantize(X, 1.0, 7, "nf4"),
    "must be 0 for float8_e5m2, but got 0.25 at flat index 2": lambda: ops.fake_quantize(
        X, X, torch.tensor([0, 0, 0.25, 0]), "float8_e5m2", 0
    ),
    "must be 0 for float8_e4m3fn": lambda: ops.dequantize(X.to(torch.float8_e4m3fn), ONE, ONE),
    "zero_point is always 0": lambda: (
        ops.fake_quantize(X, ONE, torch.zeros((), requires_grad=True), "nf4").sum().backward()
    ),
    "only integer types take an offset": lambda: ops.quantize_offset(X, ONE, ONE, "float4_e2m1"),
    "symmetric must be True": lambda: ops.choose_qparams(X, "nf4", symmetric=False),
    "holds every nf4 code exactly": lambda: ops.quantize(X, 1.0, 0, "nf4", dtype=torch.bfloat16),
    "can't hold the codes of qtype float8_e4m3fn": lambda: ops.dequantize(
        X.to(torch.float8_e5m2), 1.0, 0, "float8_e4m3fn"
    ),
    "can't hold the codes of qtype uint8": lambda: ops.dequantize(
        X.to(torch.float8_e5m2), 1.0, 0, "uint8"
    ),
    "x must be float32": lambda: ops.quantize(X.to(torch.float8_e5m2), 1.0),
    "scale must be float32": lambda: ops.quantize(X, ONE.to(torch.float8_e5m2)),
    "zero_point must be int8": lambda: ops.quantize(X, ONE, ONE.to(torch.float8_e5m2)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments_are_named(message):
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message]()

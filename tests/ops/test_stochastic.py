"""Stochastic rounding."""

import random
from functools import partial

import level_reference as levels
import pytest
import reference
import torch
import torch.utils.checkpoint
from support import SEEDS, assert_same_bits, bits_of, conversions, ops, random_case
from torch import func

import torchq

TYPES = ["int8", "uint3", "int16", *levels.ELEMENT_TYPES]


def grid_of(qtype):
    if qtype in levels.ELEMENT_TYPES:
        return levels.finite_levels(qtype)
    qmin, qmax = reference.limits(qtype)
    return torch.arange(qmin, qmax + 1.0)


def seeded(call, *arguments, seed=0, **options):
    torch.manual_seed(seed)
    return call(*arguments, **options)


def noise(seed, count):
    """csrc/core/noise.h, in 64-bit integers."""

    def scramble(bits):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
        return bits ^ bits >> 16

    bits = scramble(scramble(torch.arange(count) ^ seed & 0xFFFFFFFF) ^ seed >> 32)
    return ((bits >> 9).double() + 0.5) / 2**23


@pytest.mark.parametrize("seed", SEEDS)
def test_a_seed_gives_the_same_bits_everywhere(kernels, seed):
    case = random_case(7000 + seed, largest=60_000)
    key, x, qtype = random.Random(seed).getrandbits(63), case.x, case.qtype
    torch.set_num_threads(1 + seed % 3)
    spread = levels.spread(case.scale, x, **case.blocks)
    ratio, chance = x.to(spread.dtype) / spread, noise(key, x.numel()).view(x.shape)
    if seed % 2:
        zero_point = reference.zero_points(case.zero_point, qtype, x.shape, **case.blocks)
        ratio = ratio.double().clamp(*(end - zero_point for end in reference.limits(qtype)))
        error = ratio - ratio.round()
        steps = ratio.round() + error.sign() * (error.abs() > chance) + 0.0
        floating = steps + zero_point
        codes = (steps.nan_to_num() + zero_point).long().to(reference.storage(qtype))
    else:
        qtype, case.zero_point = case.rng.choice(levels.ELEMENT_TYPES), None
        grid, near = grid_of(qtype).to(ratio.dtype), levels.levels_of(ratio, qtype)
        index = torch.bucketize(near, grid) + (ratio - near).nan_to_num().sign().long()
        far = grid[index.clamp(0, len(grid) - 1)]
        steps = far.where((ratio - near).abs() > chance.to(far.dtype) * (far - near).abs(), near)
        floating = steps = steps if qtype == "nf4" else steps.copysign(ratio)
        codes = levels.nearest(steps, qtype)

    x, key = x.to(kernels), torch.tensor([key], device=kernels)
    parameters = case.on(kernels, case.scale, case.zero_point)
    operands = x, *parameters, qtype, *case.leaf_scheme[1:], False, key
    assert_same_bits(ops._quantize(*operands, codes.dtype, True), codes)
    held_in = torch.float64 if qtype == "int32" else torch.float32
    assert_same_bits(ops._quantize(*operands, held_in, True), floating.to(held_in))
    values = (steps.to(spread.dtype) * spread).to(x.dtype)
    assert_same_bits(ops._fake_quantize(*operands, x.dtype, True), values)
    if qtype in ("nf4", "float4_e2m1", *reference.PACKED_QTYPES):
        packed = reference.pack(codes, "uint4" if qtype in levels.QTYPES else qtype)
        assert_same_bits(ops._quantize_packed(*operands, True), packed)


@pytest.mark.parametrize("qtype", TYPES)
def test_it_picks_a_neighbour_and_is_unbiased(device, qtype):
    grid, draws = grid_of(qtype).double(), 20_000
    index, fraction = torch.randint(len(grid) - 1, (48, 1)), torch.randint(64, (48, 1)) / 64
    low, high = grid[index], grid[index + 1]
    x = (low + fraction * (high - low)).float().to(device).expand(-1, draws)
    y = ops.fake_quantize_stochastic(x, torch.tensor(1.0), None, qtype).cpu()
    assert ((y == low) | (y == high)).all()
    deviation = (fraction * (1 - fraction) / draws).sqrt()
    assert (((y == high).double().mean(1, keepdim=True) - fraction).abs() <= 4.5 * deviation).all()


def test_neighbours_and_successive_calls_are_independent(device):
    x = torch.full((1 << 18,), 0.5, device=device)
    first, second = (ops.quantize_stochastic(x, torch.tensor(1.0)) * 2.0 - 1 for _ in range(2))
    for other in (second, *(first.roll(lag) for lag in (1, 2, 16, 64, 4096, 8192, 65536))):
        assert (first * other).mean().abs() < 4.5 / 512


@pytest.mark.parametrize("qtype", ["int8", "int3", *levels.QTYPES])
def test_the_python_functions_follow_manual_seed_and_agree(device, qtype):
    x = torch.randn(40, 100, device=device)
    options = {"qtype": qtype, "stochastic": True}
    qt, fake = seeded(torchq.quantize, x, **options), seeded(torchq.fake_quantize, x, **options)
    assert_same_bits(qt.dequantize(), fake)
    assert_same_bits(seeded(qt.quantizer.quantize, x, stochastic=True).int_repr(), qt.int_repr())
    assert not fake.equal(torchq.fake_quantize(x, **options))
    assert not fake.equal(seeded(torchq.fake_quantize, x, seed=1, **options))
    if qtype not in levels.BLOCK_FORMATS:
        codes = seeded(ops.quantize_stochastic, x, qt.scale, None, qtype)
        assert_same_bits(bits_of(codes), bits_of(qt.int_repr()))


@pytest.mark.parametrize("qtype", ["int4", "float4_e2m1"])
def test_the_scales_gradient_uses_the_codes_that_were_drawn(device, qtype):
    x = (torch.randn(30, 8, device=device) * 2).requires_grad_()
    scale = (torch.rand(30, device=device) + 0.3).requires_grad_()
    arguments = scale, None, qtype, 0

    def fake(x):
        return ops.fake_quantize_stochastic(x, *arguments)

    def stored(x):
        return torchq.quantize(x, scale, qtype=qtype, axis=0, stochastic=True).dequantize()

    def recomputed(x):
        return torch.utils.checkpoint.checkpoint(fake, x, use_reentrant=False)

    chained = ops.dequantize(seeded(ops.quantize_stochastic, x, *arguments), *arguments)
    expected = torch.autograd.grad(chained.sum(), (x, scale))
    for call in (fake, stored, recomputed):
        result = seeded(call, x)
        assert_same_bits(result, chained)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), (x, scale)), expected)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    "function", [ops.quantize_stochastic, partial(torchq.fake_quantize, stochastic=True)]
)
def test_vmap_honours_its_randomness(device, function, batched):
    x, scale = torch.full((3, 200), 0.5, device=device), torch.tensor(1.0)

    def call(example):
        return function(example if batched else x[0], scale)

    assert len(func.vmap(call, randomness="same")(x).unique(dim=0)) == 1
    assert len(func.vmap(call, randomness="different")(x).unique(dim=0)) == 3
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(call)(x)


class Twice(torch.nn.Module):
    """A compiler that took the op for a pure one would merge the calls."""

    def forward(self, x, scale):
        first = torch.ops.torchq.fake_quantize_stochastic(x, scale)
        second = torch.ops.torchq.fake_quantize_stochastic(x, scale)
        codes = torch.ops.torchq.quantize_stochastic(x, scale)
        return first - second, codes - torch.ops.torchq.quantize_stochastic(x, scale)


class TwiceFromPython(torch.nn.Module):
    def forward(self, x, scale):
        fakes = [torchq.fake_quantize(x, scale, stochastic=True) for _ in range(2)]
        stored = [torchq.quantize(x, scale, stochastic=True).dequantize() for _ in range(2)]
        return fakes[0] - fakes[1], stored[0] - stored[1]


CONVERSIONS = {
    "script": lambda inputs: torch.jit.freeze(torch.jit.script(Twice().eval())),
    "trace": lambda inputs: torch.jit.trace(Twice(), inputs, check_trace=False),
    "compile": lambda inputs: torch.compile(Twice(), fullgraph=True),
    "compile Python": lambda inputs: torch.compile(TwiceFromPython(), fullgraph=True),
    "export": lambda inputs: torch.export.export(Twice(), inputs).run_decompositions().module(),
}


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("convert", conversions(CONVERSIONS))
def test_graph_compilers_see_it_as_random(convert, recording):
    inputs = torch.full((300,), 0.5, requires_grad=recording), torch.tensor(1.0)
    converted = convert(inputs)
    runs = [converted(*inputs) for _ in range(4)]
    for differences in zip(*runs, strict=True):
        assert all(difference.any() for difference in differences)
        assert len(torch.stack(differences).unique(dim=0)) == 4
    for op in (ops.quantize_stochastic, ops.fake_quantize_stochastic):
        assert torch.Tag.nondeterministic_seeded in op.default.tags

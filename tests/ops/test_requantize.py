"""requantize is dequantize and then quantize."""

import pytest
import reference
import torch
from support import SEEDS, assert_same_bits, ops, random_case


@pytest.mark.parametrize("seed", SEEDS)
def test_codes_match_the_two_steps(kernels, seed):
    source = random_case(8000 + seed, ["int32", "int32", "int32", "int8", "uint8", "int16"])
    rng, blocks = source.rng, source.blocks
    codes = reference.quantize(*source.operands, **blocks)
    scale, zero_point = source.scale, source.zero_point
    if rng.random() < 0.3:
        scale, zero_point = scale.flatten()[0], None
    qtype = rng.choice(["int8", "uint8"] * 8 + reference.QTYPES)
    qmin, qmax = reference.limits(qtype)
    shape = rng.choice([source.scale.shape, ()])
    ratio = reference.limits(source.qtype)[1] / qmax
    new_scale = (torch.rand(shape) + 0.5) * scale.float().mean() * ratio
    new_zero_point = rng.choice([None, torch.randint(qmin, qmax + 1, shape)])

    wide = reference.precision(scale.dtype)
    values = reference.dequantize(codes, scale, zero_point, source.qtype, wide, **blocks)
    operands = source.on(kernels, codes, scale, zero_point, new_scale, new_zero_point)
    assert_same_bits(
        ops.requantize(*operands, qtype, **blocks),
        reference.quantize(values, new_scale, new_zero_point, qtype, **blocks),
    )


def test_gradients_pass_through_both_steps(device):
    codes = torch.tensor([4.0, 4000.0], device=device, requires_grad=True)
    scale, new_scale = torch.tensor(0.5), torch.tensor(2.0)
    result = ops.requantize(codes, scale, None, new_scale)
    assert result.tolist() == [1, 127]
    assert torch.autograd.grad(result.sum(), codes)[0].tolist() == [0.25, 0]


def test_a_bad_new_scale_is_refused():
    codes, scale = torch.ones(2, 3, dtype=torch.int32), torch.tensor(1.0)
    with pytest.raises(RuntimeError, match="positive and finite"):
        ops.requantize(codes, scale, None, torch.tensor(0.0))
    with pytest.raises(RuntimeError, match="scale"):
        ops.requantize(codes, scale, None, torch.ones(3), axis=0)

"""quantize_range and dequantize_range. tests/systems holds them to MXNet's own outputs."""

import math

import pytest
import reference
import torch
from support import SEEDS, assert_same_bits, ops, random_case

each_qtype = pytest.mark.parametrize("qtype", ["uint8", "int8"])


def ends(low, high, device="cpu"):
    return [torch.tensor([end], dtype=torch.float32, device=device) for end in (low, high)]


@pytest.mark.parametrize("seed", SEEDS)
def test_values_match_the_reference(kernels, seed):
    case = random_case(9000 + seed, ["int8"])
    qtype = ["uint8", "int8"][seed % 2]
    low, high = case.rng.choice([(0, 255), (-127, 127), (-90.3, 41.7), (3.1, 77.7), (50, -20)])
    low, high = (end[0] for end in ends(low, high))
    x, *given = case.on(kernels, case.x, low, high)
    codes = reference.range_codes(case.x, low, high, qtype)
    reach = torch.maximum(low.abs(), high.abs())
    used = (low, high) if qtype == "uint8" else (-reach, reach)
    expected = codes, *(end.reshape(1) for end in used)
    for pair in zip(ops.quantize_range(x, *given, qtype), expected, strict=True):
        assert_same_bits(*pair)
    assert_same_bits(
        ops.dequantize_range(*case.on(kernels, codes), *given),
        reference.range_values(codes, low, high),
    )


def test_the_two_types_round_differently_just_below_one_half(kernels):
    x = torch.full((40,), 0.49999997, device=kernels)
    assert ops.quantize_range(x, *ends(0, 255, kernels))[0].tolist() == [0] * 40
    assert ops.quantize_range(x, *ends(0, 127, kernels), "int8")[0].tolist() == [1] * 40


def test_an_empty_range_saturates(kernels):
    x = torch.tensor([-1.0, 0, 1], device=kernels)
    assert ops.quantize_range(x, *ends(0, 0, kernels))[0].tolist() == [0, 0, 255]
    assert ops.quantize_range(x, *ends(0, 0, kernels), "int8")[0].tolist() == [-127, 0, 127]


def test_an_empty_tensor_still_gets_its_range(device):
    codes, low, high = ops.quantize_range(torch.ones(0, 3).to(device), *ends(-1, 2, device), "int8")
    assert (codes.shape, low.item(), high.item()) == ((0, 3), -2, 2)
    assert ops.dequantize_range(codes, low, high).shape == (0, 3)


@each_qtype
def test_gradients_pass_straight_through_inside_the_range(device, qtype):
    x = torch.tensor([-9, -0.7, 0.2, 1.9, 9], device=device, requires_grad=True)
    low, high = (end.requires_grad_() for end in ends(-1, 2, device))
    values = ops.dequantize_range(*ops.quantize_range(x, low, high, qtype))
    with torch.no_grad():
        assert_same_bits(values, ops.dequantize_range(*ops.quantize_range(x, low, high, qtype)))
    grads = torch.autograd.grad(values, (x, low, high), x.new_tensor([1, 1, 1, 1, 3]))
    torch.testing.assert_close(grads[0], x.new_tensor([0, 1, 1, 1, 0]))
    # A clipped value is an end of the range. The others add only their rounding error.
    expected = [1, 3] if qtype == "uint8" else [0, 2]
    assert [grad.item() for grad in grads[1:]] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.quantize_range(x, *ends(0, math.inf)), "max_range"),
        (lambda x: ops.quantize_range(x, *ends(math.nan, 1)), "min_range"),
        (lambda x: ops.quantize_range(x, x, x), "one element"),
        (lambda x: ops.quantize_range(x, *ends(0, 1), "int4"), "uint8 or int8"),
        (lambda x: ops.quantize_range(x.int(), *ends(0, 1)), "x must"),
        (lambda x: ops.dequantize_range(x.int(), *ends(0, 1)), "int32"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(3))

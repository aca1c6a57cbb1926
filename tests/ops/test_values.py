"""Values at which quantizers go wrong, in a vector's body and in its tail."""

import math

import pytest
import reference
import torch
from support import assert_same_bits, ops

LENGTH = 1031
GRANULARITIES = [{}, {"axis": 0}, {"axis": 1}, {"block_size": 32}, {"block_size": [2, 5]}]


def repeated(values, device, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device).repeat(LENGTH)


@pytest.mark.parametrize("qtype", reference.QTYPES)
@pytest.mark.parametrize(
    ("value", "scale"),
    [(math.inf, 0.5), (1e30, 0.5), (2.0**32, 0.5), (torch.finfo(torch.float32).max, 1e-7)],
)
def test_huge_values_saturate(kernels, qtype, value, scale):
    codes = ops.quantize(repeated([-value, value], kernels), scale, 1, qtype)
    assert codes.tolist() == list(reference.limits(qtype)) * LENGTH


def test_ties_round_to_even_before_the_zero_point_is_added(kernels):
    codes = ops.quantize(repeated([0.125, 0.375, 0.625], kernels), 0.25, 3)
    assert codes.tolist() == [3, 5, 5] * LENGTH


def test_int32_zero_point_is_added_exactly(kernels):
    codes = ops.quantize(repeated([1, 2, -3], kernels), 1.0, 2**30 + 1, "int32")
    assert codes.tolist() == [2**30 + 2, 2**30 + 3, 2**30 - 2] * LENGTH
    assert ops.dequantize(codes, 1.0, 2**30 + 1).tolist() == [1, 2, -3] * LENGTH


@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_nan_is_the_zero_point_as_an_integer_and_stays_nan_as_a_float(kernels, dtype):
    x = repeated([1, math.nan, -1], kernels, dtype)
    assert ops.quantize(x, 0.5, 7).tolist() == [9, 7, 5] * LENGTH
    assert_same_bits(ops.fake_quantize(x, 0.5, 7), x)
    assert_same_bits(ops.quantize(x, 0.5, 7, dtype=dtype), x * 2 + 7)


@pytest.mark.parametrize("exponent", [-149, -135, -126, -100, -61, -60, 60, 61, 100, 119])
def test_extreme_scales_give_true_division(kernels, exponent):
    scale = ((torch.rand(8, dtype=torch.float64) + 1) * 2.0**exponent).float()
    x = (torch.randint(-300, 300, (8, LENGTH)) / 2 * scale.double()[:, None]).float()
    for values, axis in ((x, 0), (x.T.contiguous(), 1)):
        operands = values.to(kernels), scale.to(kernels)
        for op in ("quantize", "fake_quantize"):
            expected = getattr(reference, op)(values, scale, axis=axis)
            assert_same_bits(getattr(ops, op)(*operands, axis=axis), expected)


@pytest.mark.parametrize("qtype", ["int8", "uint16"])
def test_neighbours_of_ties_give_true_division(kernels, qtype):
    scale = torch.exp(torch.randn(200) * 10)
    qmin, qmax = reference.limits(qtype)
    ties = (torch.randint(qmin, qmax, (200, 500)) + 0.5) * scale[:, None]
    x = torch.cat([(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)], 1)
    codes = ops.quantize(x.to(kernels), scale.to(kernels), None, qtype, 0)
    assert_same_bits(codes, reference.quantize(x, scale, None, qtype, axis=0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1.0, 0.013, 3e-7, 300.0])
def test_every_half_precision_value_acts_as_in_float32(kernels, dtype, scale):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    scale = torch.tensor(scale)
    assert_same_bits(ops.quantize(x.to(kernels), scale), reference.quantize(x.float(), scale))
    expected = reference.fake_quantize(x.float(), scale, None, "int16").to(dtype)
    assert_same_bits(ops.fake_quantize(x.to(kernels), scale, None, "int16"), expected)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("qtype", reference.QTYPES)
def test_blocks_of_zeros_and_of_one_value(kernels, qtype, symmetric):
    x = torch.tensor([0, 0.7, -3.1], device=kernels)[:, None].repeat(1, 37)
    codes, scale, zero_point = ops.quantize_dynamic(x, qtype, 0, None, symmetric)
    decoded = ops.dequantize(codes, scale, zero_point, qtype, 0)
    assert scale[0] == 1
    torch.testing.assert_close(decoded, x, rtol=3e-7, atol=0)


@pytest.mark.parametrize("qtype", ["int4", "int8", "uint8"])
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [
        (torch.float32, 1e-8),
        (torch.float32, 3e38),
        (torch.float32, torch.finfo(torch.float32).max),
        (torch.float16, 1e-3),
        (torch.float16, 65504),
    ],
)
def test_symmetric_ranges_round_trip_within_half_a_step(kernels, qtype, dtype, limit):
    x = (torch.linspace(-1, 1, LENGTH, dtype=torch.float64) * limit).to(kernels, dtype)
    codes, scale, zero_point = ops.quantize_dynamic(x, qtype)
    assert ops.dequantize(codes, scale, zero_point, dtype=dtype).isfinite().all()
    error = ops.dequantize(codes, scale, zero_point).double() - x.double()
    assert error.abs().max() <= scale.double() * 0.5001


@pytest.mark.parametrize("qtype", ["int2", "uint4", "int8", "int16", "int32"])
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_asymmetric_ranges_up_to_the_largest_value_stay_finite(kernels, qtype, dtype):
    shares = torch.linspace(0, 1, 101, dtype=torch.float64)
    ends = torch.stack([-torch.ones(101), shares], dim=1).repeat(1, 32)
    x = (torch.cat([ends, -ends]) * torch.finfo(dtype).max).to(kernels, dtype)
    codes, scale, zero_point = ops.quantize_dynamic(x, qtype, block_size=-1, symmetric=False)
    assert_same_bits(ops.choose_qparams(x, qtype, block_size=-1, symmetric=False)[0], scale)
    y = ops.dequantize(codes, scale, zero_point, block_size=-1, dtype=dtype)
    rounding = 2 * torch.finfo(dtype).eps * torch.finfo(dtype).max
    # With the zero point at most half a step off, lowering the scale costs at most one more.
    assert ((y.double() - x.double()).abs() <= scale.double() * 1.5 + rounding).all()
    assert ops.choose_qparams(torch.zeros_like(x), qtype, symmetric=False)[0] == 1


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("limit", [2.0**-149, 1e-42, torch.finfo(torch.float32).max])
def test_finite_blocks_get_positive_finite_scales(kernels, limit, symmetric):
    x = repeated([-limit, limit], kernels)
    scale, _ = ops.choose_qparams(x, block_size=64, symmetric=symmetric)
    assert ((scale > 0) & scale.isfinite()).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("blocks", GRANULARITIES[1:], ids=str)
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_a_non_finite_value_spoils_its_own_block_alone(kernels, dtype, special, blocks, symmetric):
    def round_trip(x):
        parts = ops.quantize_dynamic(x.to(kernels), symmetric=symmetric, **blocks)
        return ops.dequantize(*parts, **blocks).cpu()

    x = torch.randn(6, 100).to(dtype)
    clean = round_trip(x)
    index = reference.block_index(x.shape, **blocks)[1]
    spoiled = (index == index[3, 40]) | (index == index[5, 99])
    x[3, 40] = x[5, 99] = special
    assert_same_bits(round_trip(x), clean.masked_fill(spoiled, math.nan))


@pytest.mark.parametrize("block_size", [16, 32, 64, [3, 32]], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
def test_long_rows_of_short_blocks(kernels, block_size, symmetric):
    x = torch.randn(7, 5120)
    scale, zero_point = reference.choose_qparams(x, "int4", symmetric, block_size=block_size)
    x[0, 0], scale[0, 0] = math.nan, math.nan
    actual = ops.choose_qparams(x.to(kernels), "int4", None, block_size, symmetric)
    assert_same_bits(actual[0], scale)
    assert_same_bits(actual[1].flatten()[1:], zero_point.flatten()[1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float64_product_goes_through_float32_to_16_bits(kernels, dtype):
    above_a_tie = torch.tensor(1 + torch.finfo(dtype).eps / 2 + 2**-40, dtype=torch.float64)
    codes = torch.ones(LENGTH, dtype=torch.int8, device=kernels)
    assert_same_bits(ops.dequantize(codes, above_a_tie, dtype=dtype), codes.to(dtype))


def test_a_short_block_takes_its_parameters_from_real_elements(kernels):
    memory = torch.full((64,), 1e6, device=kernels)
    x = memory[:37].fill_(7)
    x[32:] = 0.875
    assert ops.choose_qparams(x, "int4", None, 32)[0].tolist() == [1, 0.125]


def test_dequantize_takes_any_scale(kernels):
    scale = torch.tensor([0, -2, math.inf, math.nan], device=kernels)
    codes = torch.ones(4, 50, dtype=torch.int8, device=kernels)
    assert_same_bits(ops.dequantize(codes, scale, axis=0), scale[:, None].expand(4, 50))
    assert ops.dequantize(codes, -2.0).unique().tolist() == [-2]


def test_float64_codes_do_not_raise_the_precision(device):
    codes = torch.arange(2**24, 2**24 + 99, dtype=torch.int32, device=device)
    expected = codes.cpu().float() * torch.tensor(0.3)
    assert_same_bits(ops.dequantize(codes.double(), 0.3), expected)
    assert_same_bits(ops.dequantize(codes, 0.3, dtype=torch.float64), codes.cpu().double() * 0.3)


@pytest.mark.parametrize("op", [ops.quantize, ops.fake_quantize])
@pytest.mark.parametrize("bad", [0.0, -1.0, math.nan, math.inf, 1e-60, 1e60])
def test_bad_scales_raise(kernels, op, bad):
    x = torch.ones(LENGTH, 2, device=kernels)
    for scale in (bad, torch.tensor(bad, dtype=torch.float64)):
        with pytest.raises(RuntimeError, match="scale must be positive and finite"):
            op(x, scale)
    for index in (0, 500, LENGTH - 1):
        scales = torch.ones(LENGTH, dtype=torch.float64)
        scales[index] = bad
        for given in (scales, scales.float()):
            with pytest.raises(RuntimeError, match=f"at flat index {index}"):
                op(x.cpu(), given, axis=0)


@pytest.mark.parametrize("op", [ops.quantize, ops.fake_quantize, ops.dequantize])
@pytest.mark.parametrize("bad", [300, -1, 2**40])
def test_zero_points_out_of_range_raise(kernels, op, bad):
    x, one = torch.ones(40, 2, device=kernels), torch.tensor(1.0)
    message = rf"zero_point must be in \[0, 255\] for uint8, but got {bad}"
    for scale, zero_point in ((1.0, bad), (one, bad), (one, torch.tensor(bad))):
        with pytest.raises(RuntimeError, match=message):
            op(x, scale, zero_point, "uint8")
    with pytest.raises(RuntimeError, match=message + " at flat index 39"):
        op(x.cpu(), torch.ones(40), torch.tensor([0] * 39 + [bad]), "uint8", 0)

"""A QTensor of the types that aren't integers. test_law.py covers their ops."""

import level_reference as levels
import pytest
import torch
from support import assert_holds, assert_same_bits, bits_of, ops

import torchq

each_type = pytest.mark.parametrize("qtype", levels.QTYPES)
X = torch.arange(-64.0, 64).reshape(2, 64) / 7


@pytest.mark.parametrize(("qtype", "bits"), [("mxfp8", 8.25), ("mxfp4", 4.25), ("nvfp4", 4.5)])
def test_block_formats_hold_their_real_size(device, qtype, bits):
    qt = torchq.quantize(torch.randn(64, 256, device=device), qtype=qtype)
    assert qt.nbytes == qt.numel() * bits / 8 + 4 * (qtype == "nvfp4")


@each_type
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_codes_values_and_gradients_are_those_of_the_ops(device, qtype, dtype):
    x = torch.randn(6, 70, device=device).to(dtype).requires_grad_()
    if qtype in levels.BLOCK_FORMATS:
        options, fake = {}, ops.fake_quantize_blocks(x, qtype)
        codes, scale, _ = ops.quantize_blocks(x.detach(), qtype)
    else:
        options = {"block_size": 32}
        codes, scale, zero_point = ops.quantize_dynamic(x.detach(), qtype, **options)
        fake = ops.fake_quantize(x, scale, zero_point, qtype, **options)
    qt = torchq.quantize(x, qtype=qtype, **options)
    assert_same_bits(qt.int_repr(), codes)
    assert_same_bits(qt.scale, scale)
    assert qt.qtype == qtype and not bits_of(qt.zero_point).any()
    expected = torch.autograd.grad(fake.sum(), x)
    for y in (qt.dequantize(), torchq.fake_quantize(x, qtype=qtype, **options)):
        assert_same_bits(y, fake)
        assert_same_bits(*torch.autograd.grad(y.sum(), x), *expected)


@each_type
def test_its_parts_and_its_quantizer_rebuild_it(device, qtype):
    x = X.to(device)
    qt = torchq.quantize(x, qtype=qtype)
    rebuilt = torchq.from_codes(qt.int_repr(), qt.scale, qtype=qtype, tensor_scale=qt.tensor_scale)
    copied = torchq.quantize(torch.zeros_like(x), qtype=qtype).copy_(qt)
    for twin in (rebuilt, copied, qt.quantizer.quantize(x), qt.t().quantizer.quantize(x.t()).t()):
        assert_same_bits(twin.codes, qt.codes)
        assert_holds(twin, qt.dequantize())
    assert_holds(qt[0, 3].quantizer.quantize(x[0, 3]), qt.dequantize()[0, 3])
    assert_holds(qt.copy_(-x / 3), qt.quantizer.quantize(-x / 3).dequantize())


@pytest.mark.parametrize("qtype", ["int4", *levels.QTYPES])
def test_from_codes_takes_its_zero_points_and_a_nan_block(qtype):
    qt = torchq.quantize(X.masked_fill(X == 1, torch.nan), qtype=qtype)
    parts = qt.int_repr(), qt.scale, qt.zero_point, qtype
    assert_holds(torchq.from_codes(*parts, tensor_scale=qt.tensor_scale), qt.dequantize())


@pytest.mark.parametrize("qtype", levels.BLOCK_FORMATS)
@pytest.mark.parametrize("shape", [(), (0, 4)])
def test_a_reshaped_tensor_of_one_element_or_none_takes_a_copy(qtype, shape):
    qt = torchq.quantize(torch.full(shape, 3.0), qtype=qtype).flatten().clone()
    values = -qt.dequantize()
    assert_holds(qt.copy_(values), values)


def test_q_scale_includes_the_tensor_scale():
    assert torchq.quantize(torch.tensor([1.0, 3.0]), qtype="nvfp4")[0].q_scale() == pytest.approx(
        0.5
    )


@pytest.mark.parametrize("qtype", ["int8", "uint4", "int7", "int16", *levels.ELEMENT_TYPES])
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16])
def test_16_bit_scales_keep_the_largest_values_finite(qtype, scale_dtype):
    x = torch.tensor([65504, -65504], dtype=torch.float16)
    y = torchq.fake_quantize(x, qtype=qtype, scale_dtype=scale_dtype)
    torch.testing.assert_close(y, x, rtol=2 * torch.finfo(scale_dtype).eps, atol=0)


@each_type
def test_requantizing_to_and_from_integers(qtype):
    integers, qt = torchq.quantize(X), torchq.quantize(X, qtype=qtype)
    for source, quantizer in ((integers, qt.quantizer), (qt, integers.quantizer)):
        assert_holds(
            quantizer.quantize(source), quantizer.quantize(source.dequantize()).dequantize()
        )


def test_torch_dtypes_name_them():
    for dtype, name in (
        (torch.float8_e5m2, "float8_e5m2"),
        (torch.float4_e2m1fn_x2, "float4_e2m1"),
    ):
        assert torchq.quantize(X, qtype=dtype).qtype == name
    assert_holds(
        torchq.from_codes(X.to(torch.float8_e4m3fn), 2.0), X.to(torch.float8_e4m3fn).float() * 2
    )


def test_a_given_tensor_scale_is_used_and_copied():
    given = torch.tensor([0.01])
    qt, expected = (
        torchq.quantize(X, qtype="nvfp4", tensor_scale=given),
        ops.fake_quantize_blocks(X, "nvfp4", given),
    )
    given.zero_()
    assert_holds(qt, expected)
    assert_holds(torchq.quantize(X, qtype="nvfp4", tensor_scale=0.01), expected)


@pytest.mark.parametrize("qtype", ["float8_e4m3fn", "float8_e5m2"])
def test_relu_of_every_code(qtype):
    qt = torchq.from_codes(torch.arange(256).byte(), 1.0, qtype=qtype)
    assert_holds(qt.relu(), qt.dequantize().relu())


NAN_BYTES = torch.full((2, 2), 255, dtype=torch.uint8)
MISTAKES = {
    "zero_point must be 0 for nf4": lambda: torchq.quantize(X, 1.0, 3, "nf4"),
    "symmetric must be True": lambda: torchq.quantize(X, qtype="float8_e5m2", symmetric=False),
    "only integer types take an offset": lambda: torchq.quantize(X, 1.0, qtype="nf4", offset=1.0),
    "mxfp4 has blocks of 32": lambda: torchq.quantize(X, qtype="mxfp4", block_size=16),
    "nvfp4 has blocks of 16": lambda: torchq.fake_quantize(X, qtype="nvfp4", axis=0),
    "mxfp8 is symmetric": lambda: torchq.quantize(X, qtype="mxfp8", symmetric=False),
    "int8 takes no tensor_scale": lambda: torchq.quantize(X, tensor_scale=1.0),
    "tensor_scale must be finite": lambda: torchq.quantize(X, qtype="nvfp4", tensor_scale=-1.0),
    "scale must be a tensor of torch.float8_e8m0fnu": lambda: torchq.quantize(
        X, 0.5, qtype="mxfp4"
    ),
    "needs the tensor_scale": lambda: torchq.quantize(X, NAN_BYTES, qtype="nvfp4"),
    "but got the byte 255": lambda: torchq.quantize(X, NAN_BYTES, qtype="mxfp4"),
    "torch's quantized tensors hold integers": lambda: torchq.to_torch(
        torchq.quantize(X, qtype="nf4")
    ),
    "its quantized tensors hold integers": lambda: torchq.onnxifi.describe(
        torchq.quantize(X, qtype="float8_e5m2")
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments_are_named(message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        MISTAKES[message]()

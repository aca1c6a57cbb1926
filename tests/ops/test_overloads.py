"""Numbers in place of tensors, out=, and the form that codes take."""

import pytest
import reference
import torch
from support import assert_same_bits, ops

OPS = ["quantize", "dequantize", "fake_quantize"]


def operand(name, device, shape=(5, 70)):
    x = torch.randn(shape, device=device) * 20
    return x.to(torch.int8) if name == "dequantize" else x


@pytest.mark.parametrize("name", OPS)
def test_every_overload_gives_the_same_result(device, name):
    op, x, scale = getattr(ops, name), operand(name, device), torch.tensor(0.3)
    expected = getattr(reference, name)(x.cpu(), scale, torch.tensor(3))
    out = torch.empty_like(expected, device=device)
    results = [
        op(x, scale, torch.tensor(3)),
        op(x, scale, 3),
        op(x, 0.3, 3),
        op.int_zero_point(x, scale, 3),
        op.scalar(x, 0.3, 3),
        op(x, scale, torch.tensor(3), out=out),
    ]
    assert results[-1] is out
    for result in results:
        assert_same_bits(result, expected)


@pytest.mark.parametrize("name", OPS)
def test_an_int_zero_point_keeps_the_scales_gradient(device, name):
    op, x = getattr(ops, name), operand(name, device)
    scale = torch.tensor(0.3, device=device, requires_grad=True)
    given = 3, torch.tensor(3, device=device)
    assert_same_bits(*(torch.autograd.grad(op(x, scale, z).sum(), scale)[0] for z in given))


def test_a_number_keeps_its_precision_for_float64(device):
    x = torch.randn(100, dtype=torch.float64)
    expected = reference.fake_quantize(x, torch.tensor(0.1, dtype=torch.float64))
    assert_same_bits(ops.fake_quantize(x.to(device), 0.1), expected)


@pytest.mark.parametrize("dtype", reference.FLOATS)
def test_dequantize_returns_the_scales_dtype_by_default(device, dtype):
    codes = operand("dequantize", device)
    assert ops.dequantize(codes, torch.ones((), dtype=dtype)).dtype == dtype
    assert ops.dequantize(codes, 0.5).dtype == torch.float32
    assert ops.dequantize(codes, 0.5, dtype=dtype).dtype == dtype


@pytest.mark.parametrize("name", OPS)
def test_out_may_be_strided_or_empty(device, name):
    op, x, scale = getattr(ops, name), operand(name, device), torch.tensor(0.3)
    expected = op(x, scale)
    memory = expected.new_zeros(70, 5, 2)
    assert_same_bits(op(x, scale, out=memory[..., 0].T), expected)
    assert not memory[..., 1].any()
    assert_same_bits(op(x, scale, out=expected.new_empty(0)), expected)


@pytest.mark.parametrize("shift", [0, 1, -1, 100])
def test_out_may_overlap_the_input(device, shift):
    memory, scale = torch.randn(100_200, device=device), torch.tensor(0.3)
    x, out = memory[100:-100], memory[100 + shift :][:100_000]
    expected = ops.fake_quantize(x, scale)
    assert_same_bits(ops.fake_quantize(x, scale, out=out), expected)


def test_out_may_hold_the_scale(device):
    x, out = torch.randn(300, 300, device=device), torch.rand(300, 300, device=device) + 0.1
    expected = ops.fake_quantize(x, out[0], axis=1)
    assert_same_bits(ops.fake_quantize(x, out[0], axis=1, out=out), expected)


def test_autograd_notices_a_write_through_out(device):
    x, out = torch.randn(2, 9, device=device)
    product = x.clone().requires_grad_() * out
    ops.fake_quantize(x, torch.tensor(0.3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_out_refuses_what_it_cannot_do():
    x, scale = torch.randn(9), torch.tensor(0.3)
    with pytest.raises(RuntimeError, match="out= has no gradient"):
        ops.fake_quantize(x.clone().requires_grad_(), scale, out=x)
    with pytest.raises(RuntimeError, match=r"dtype must be int8.*got int32"):
        ops.quantize(x, scale, out=x.int())
    with pytest.raises(RuntimeError, match="out has dtype int8 but dtype is float32"):
        ops.quantize(x, scale, dtype=torch.float32, out=x.char())
    with pytest.raises(RuntimeError, match="single memory location"):
        ops.fake_quantize(x, scale, out=torch.ones(1).expand(9))


@pytest.mark.parametrize("qtype", ["int4", "uint8", "int16", "int32"])
@pytest.mark.parametrize("dtype", reference.FLOATS)
@pytest.mark.parametrize("recorded", range(3))
def test_codes_are_floating_only_while_recording(device, qtype, dtype, recorded):
    operands = [torch.randn(50).to(dtype), torch.tensor(0.25), torch.tensor(2.0)]
    operands = [t.to(device) for t in operands]
    operands[recorded].requires_grad_()
    floating = ops.quantize(*operands, qtype)
    with torch.no_grad():
        integer = ops.quantize(*operands, qtype)
    wide = dtype == torch.float64 or qtype == "int32"
    assert floating.requires_grad and floating.dtype == (torch.float64 if wide else torch.float32)
    assert integer.dtype == reference.storage(qtype)
    assert floating.tolist() == integer.tolist()
    assert_same_bits(*(ops.dequantize(q, *operands[1:], qtype) for q in (floating, integer)))


def test_dtype_pins_the_form(device):
    x = torch.randn(9, device=device)
    assert ops.quantize(x, 0.1, dtype=torch.bfloat16).dtype == torch.bfloat16
    codes = ops.quantize(x.requires_grad_(), 0.1, dtype=torch.int8)
    assert codes.dtype == torch.int8 and not codes.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(device, dtype):
    def results():
        codes, scale, zero_point = ops.quantize_dynamic(x, axis=0)
        fake = ops.fake_quantize(x, scale, zero_point, axis=0)
        y = ops.dequantize(codes, scale, zero_point, axis=0)
        return codes, scale, fake, y, *torch.autograd.grad((y * fake).sum(), x)

    x = torch.randn(4, 50, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        actual = results()
    for pair in zip(actual, results(), strict=True):
        assert_same_bits(*pair)

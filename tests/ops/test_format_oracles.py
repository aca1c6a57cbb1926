"""The low-precision types against other libraries. docs/types.md lists where we differ."""

import level_reference as levels
import ml_dtypes
import pytest
import torch
from support import assert_same_bits, bits_of, ops

import torchq

pytestmark = pytest.mark.xdist_group("oracles")
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def weights(dtype):
    """Rows of very different sizes, with a block of zeros and one of ties."""
    x = torch.randn(96, 1024) * (torch.randn(96, 1) * 2).exp()
    x[0, :64], x[1, :64] = 0, torch.arange(-32, 32) / 4
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("qtype", levels.ELEMENT_TYPES[:3])
def test_every_half_precision_value_against_ml_dtypes(kernels, qtype, dtype):
    theirs = getattr(ml_dtypes, qtype.replace("e2m1", "e2m1fn"))
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    top, numbers = levels.largest(qtype), ~x.isnan()
    cast = x[numbers].float().clamp(-top, top).numpy().astype(theirs)
    codes = ops.quantize(x.to(kernels), 1.0, 0, qtype)
    values = ops.dequantize(codes, 1.0, 0, qtype).cpu()
    assert_same_bits(bits_of(codes).cpu()[numbers], torch.from_numpy(cast.view("uint8")))
    assert_same_bits(values[numbers], torch.from_numpy(cast.astype("float32")))
    assert (values[~numbers] == 0 if qtype == "float4_e2m1" else values[~numbers].isnan()).all()


@each_dtype
@pytest.mark.parametrize("qtype", ["mxfp8", "mxfp4"])
def test_mx_against_torchao(kernels, qtype, dtype):
    import torchao.prototype.mx_formats.mx_tensor as mx

    x, element = weights(dtype), torch.float8_e4m3fn if qtype == "mxfp8" else torch.float4_e2m1fn_x2
    scale, codes = mx.to_mx(x, element, 32)
    qt = torchq.quantize(x.to(kernels), qtype=qtype)
    assert_same_bits(bits_of(qt.scale), bits_of(scale))
    assert_same_bits(bits_of(qt.codes), bits_of(codes))
    assert_same_bits(qt.float().dequantize(), mx.to_dtype(codes, scale, element, 32, torch.float32))


@each_dtype
def test_nvfp4_against_torchao(kernels, dtype):
    import torchao.prototype.mx_formats.nvfp4_tensor as nv

    x = weights(dtype)
    theirs = nv.NVFP4Tensor.to_nvfp4(x, 16, nv.per_tensor_amax_to_scale(x.abs().max()))
    qt = torchq.quantize(x.to(kernels), qtype="nvfp4")
    assert_same_bits(qt.tensor_scale, theirs.per_tensor_scale)
    assert_same_bits(qt.scale, theirs.scale)
    assert_same_bits(qt.codes, bits_of(theirs.qdata))
    assert_same_bits(qt.float().dequantize(), theirs.dequantize(torch.float32))


@each_dtype
def test_nf4_against_bitsandbytes(kernels, dtype):
    import bitsandbytes.functional as bnb

    x = weights(dtype)
    packed, state = bnb.quantize_4bit(x, blocksize=64, quant_type="nf4")
    qt = torchq.quantize(x.to(kernels), qtype="nf4", block_size=64)
    assert_same_bits(qt.codes.flatten(), (packed << 4 | packed >> 4).flatten())
    assert_same_bits(qt.scale.flatten()[1:], state.absmax[1:])  # the first block is zeros
    assert_same_bits(qt.dequantize(), bnb.dequantize_4bit(packed, state))

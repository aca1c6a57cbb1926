"""The ops whose grid is shifted by a real-valued offset."""

import math

import pytest
import reference
import torch
from support import SEEDS, assert_same_bits, ops, random_case
from torch import func


@pytest.mark.parametrize("seed", SEEDS)
def test_values_match_the_reference(kernels, seed):
    case = random_case(7000 + seed)
    qtype, blocks, dtype = case.qtype, case.blocks, case.x.dtype
    offset = (torch.randn(case.rng.choice([case.scale.shape] * 3 + [()])) * 3).to(case.scale.dtype)
    x, *parameters = case.on(kernels, case.x, case.scale, offset)
    floating = reference.offset_codes(case.x, case.scale, offset, qtype, **blocks)
    codes = floating.nan_to_num().long().to(reference.storage(qtype))
    values = reference.offset_values(codes, case.scale, offset, dtype, **blocks)

    assert_same_bits(ops.quantize_offset(x, *parameters, qtype, **blocks), codes)
    assert_same_bits(
        ops.dequantize_offset(*case.on(kernels, codes), *parameters, **blocks, dtype=dtype), values
    )
    scale = case.scale.to(reference.precision(dtype))
    assert_same_bits(
        ops.fake_quantize_offset(x, *parameters, qtype, **blocks),
        reference.offset_values(floating, scale, offset, dtype, **blocks),
    )
    if qtype in reference.PACKED_QTYPES:
        scheme = (*parameters, *case.leaf_scheme, True, None)
        packed = ops._quantize_packed(x, *scheme, True)
        assert_same_bits(packed, reference.pack(codes, qtype))
        assert_same_bits(ops._dequantize_packed(packed, *scheme, x.shape, dtype), values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("blocks", [{}, {"axis": 0}, {"axis": 1}, {"block_size": 16}], ids=str)
def test_gradients_are_those_of_shifting_around_the_plain_ops(kernels, blocks, dtype):
    shape = (5, 70)
    scale_shape = reference.block_index(shape, **blocks)[0]
    tensors = torch.randn(shape) * 4, torch.rand(scale_shape) / 2 + 0.25, torch.randn(scale_shape)
    leaves = [t.to(kernels, dtype).requires_grad_() for t in tensors]
    grad = torch.randn_like(leaves[0])

    def shifted(x, scale, offset):
        offset = reference.spread(offset, shape, **blocks)
        return ops.fake_quantize(x - offset, scale, None, "int4", **blocks) + offset

    def fused(*operands):
        return ops.fake_quantize_offset(*operands, "int4", **blocks)

    def chained(x, *parameters):
        codes = ops.quantize_offset(x, *parameters, "int4", **blocks)
        return ops.dequantize_offset(codes, *parameters, **blocks)

    expected = torch.autograd.grad(shifted(*leaves), leaves, grad)
    for function in (fused, chained):
        for create_graph in (False, True):
            actual = torch.autograd.grad(function(*leaves), leaves, grad, create_graph=create_graph)
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        forward = func.jacfwd(lambda *t, f=function: (f(*t) * grad).sum(), (0, 1, 2))(*leaves)
        torch.testing.assert_close(forward, expected, rtol=1e-4, atol=1e-4)


def test_vmap_batches_the_offset(device):
    x, scale, offsets = (torch.rand(shape, device=device) + 0.1 for shape in [(3, 9), 3, (4, 3)])

    def function(offset):
        return ops.fake_quantize_offset(x, scale, offset, axis=0)

    assert_same_bits(func.vmap(function)(offsets), torch.stack([*map(function, offsets)]))


@pytest.mark.parametrize(
    "offset", [torch.tensor(math.nan), torch.tensor(-math.inf), torch.tensor(1), torch.ones(2)]
)
def test_a_bad_offset_is_named(offset):
    with pytest.raises(RuntimeError, match="offset"):
        ops.quantize_offset(torch.ones(3), torch.tensor(1.0), offset)

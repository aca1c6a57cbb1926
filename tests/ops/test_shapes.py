"""Layouts, empty and enormous tensors, and arguments that don't fit."""

import pytest
import reference
import torch
from support import assert_same_bits, ops

import torchq

VIEWS = {
    "every other row": lambda x: x[::2],
    "transposed": lambda x: x.transpose(1, 3),
    "expanded": lambda x: x[:1].expand(x.shape),
    "offset by one": lambda x: x.flatten()[1 : 1 + x[1:].numel()].view(x[1:].shape),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "negative bit": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("blocks", [{}, {"axis": 1}, {"block_size": [2, 3, 4]}], ids=str)
def test_views_give_the_results_of_their_copies(kernels, view, blocks):
    def results(x, relay):
        codes, scale, zero_point = ops.quantize_dynamic(x, symmetric=False, **blocks)
        parameters = relay(scale), relay(zero_point)
        return [
            codes,
            ops.quantize(x, *parameters, **blocks),
            ops.dequantize(codes, *parameters, **blocks),
            ops.fake_quantize(x, *parameters, **blocks),
        ]

    x = view(torch.randn(4, 20, 6, 9, device=kernels))
    strided = results(x, lambda parameter: torch.stack([parameter, parameter], -1)[..., 1])
    copy = torch.empty(x.shape, device=kernels).copy_(x)
    for actual, expected in zip(strided, results(copy, torch.clone), strict=True):
        assert_same_bits(actual, expected)
        assert actual.stride() == torch.empty_like(x).stride() or actual.is_contiguous()


def test_channels_last_is_kept(device):
    x = VIEWS["channels last"](torch.randn(2, 3, 4, 5, device=device))
    codes = ops.quantize(x, 0.1)
    results = codes, ops.dequantize(codes, 0.1), ops.fake_quantize(x, 0.1)
    assert {t.stride() for t in (*results, ops.quantize_dynamic(x)[0])} == {x.stride()}


def test_zero_dimensions(device):
    x = torch.tensor(0.75, device=device)
    assert_same_bits(ops.quantize(x, 0.25), torch.tensor(3, dtype=torch.int8))
    assert_same_bits(torchq.quantize(x, 0.25, qtype="int4").dequantize(), x)


@pytest.mark.parametrize("shape", [(0, 64), (64, 0), (0, 0)])
@pytest.mark.parametrize(
    "blocks", [{}, {"axis": 0}, {"axis": 1}, {"block_size": -1}, {"block_size": 32}], ids=str
)
def test_empty_tensors(device, shape, blocks):
    x = torch.empty(shape, device=device)
    codes, scale, zero_point = ops.quantize_dynamic(x, **blocks)
    assert_same_bits(scale, torch.ones(reference.block_index(shape, **blocks)[0]))
    assert codes.shape == ops.dequantize(codes, scale, zero_point, **blocks).shape == shape
    assert torchq.quantize(x, qtype="int4", **blocks).dequantize().shape == shape
    ops.fake_quantize(x.requires_grad_(), scale.requires_grad_(), **blocks).sum().backward()
    assert x.grad.shape == shape
    assert_same_bits(scale.grad, torch.zeros_like(scale))


@pytest.mark.parametrize("extent", [7, 2**31, 2**62, 2**63 - 1])
def test_a_block_larger_than_its_dimension_covers_it(device, extent):
    x = torch.randn(3, 6, device=device)
    assert_same_bits(*(ops.choose_qparams(x, block_size=size)[0] for size in (extent, -1)))


@pytest.mark.huge
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("blocks", [{}, {"axis": 1}, {"block_size": 1000}], ids=str)
def test_more_than_two_billion_elements(device, blocks):
    rows, columns = 2**16 + 1, 2**15
    row = torch.randn(columns).bfloat16()
    sample = torch.stack([row, row * 2])
    x = row.to(device).repeat(rows, 1)
    x[-1] = sample[1]
    parameters = reference.choose_qparams(sample, "int4", **blocks)
    codes = reference.quantize(sample, *parameters, "int4", **blocks)
    expected = reference.dequantize(codes, *parameters, dtype=x.dtype, **blocks)

    qt = torchq.quantize(x, qtype="int4", **blocks)
    assert_same_bits(ops.quantize(x, qt.scale, None, "int4", **blocks)[-2:], codes)
    del x
    decoded = qt.dequantize()
    assert_same_bits(decoded[[0, rows // 2, -2, -1]], expected[[0, 0, 0, 1]])


X, ONE = torch.ones(4, 6), torch.tensor(1.0)
CODES = X.to(torch.int8)
MISTAKES = {
    "axis 5 is out of range": lambda: ops.quantize(X, torch.ones(4), axis=5),
    "axis -3 is out of range": lambda: ops.choose_qparams(X, axis=-3),
    r"scale must have shape \[4\].*has shape \[3\]": lambda: ops.quantize(X, torch.ones(3), axis=0),
    r"scale must have shape \[4, 2\]": lambda: ops.dequantize(CODES, ONE, block_size=4),
    r"scale must have one element.*\[0\]": lambda: ops.fake_quantize(X, torch.ones(0)),
    "block_size entries must be positive": lambda: ops.quantize_dynamic(X, block_size=0),
    r"-1 for a whole dimension, but got \[-2\]": lambda: ops.choose_qparams(X, block_size=-2),
    "more entries than": lambda: ops.choose_qparams(X, block_size=[1, 1, 1]),
    "axis or block_size, not both": lambda: ops.choose_qparams(X, axis=0, block_size=2),
    "scale is on device meta": lambda: ops.quantize(X, ONE.to("meta")),
    "zero_point is on device cpu": lambda: ops.quantize(X.to("meta"), ONE, torch.ones(1)),
    "x must be float32.*got int64": lambda: ops.quantize(X.long(), ONE),
    "x must be float32.*got complex64": lambda: ops.choose_qparams(X.cfloat()),
    "scale must be float32.*got int64": lambda: ops.quantize(X, torch.tensor(1)),
    "zero_point must be int8.*got bool": lambda: ops.quantize(X, ONE, torch.tensor(True)),
    "zero_point must have one element": lambda: ops.quantize(X, ONE, torch.ones(2)),
    "unknown qtype 'int9'": lambda: ops.quantize(X, ONE, None, "int9"),
    "q must be int8.*got int64": lambda: ops.dequantize(X.long(), ONE),
    "can't hold the codes of qtype uint8": lambda: ops.dequantize(CODES, ONE, None, "uint8"),
    "holds every int16 code": lambda: ops.quantize(X, ONE, None, "int16", dtype=torch.float16),
    "dtype must be int8.*got uint8": lambda: ops.quantize(X, ONE, dtype=torch.uint8),
    "dtype must be float32.*got int32": lambda: ops.dequantize(CODES, ONE, dtype=torch.int32),
    r"must be uint8 of shape \[4, 7\]": lambda: ops._unpack(X.byte(), "int4", [4, 13]),
    "size must not be negative": lambda: ops._unpack(X.byte(), "int4", [4, -1]),
    "only types below 8 bits": lambda: ops._unpack(X.byte(), "int8", [4, 6]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(RuntimeError, match=message):
        MISTAKES[message]()

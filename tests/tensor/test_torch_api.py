"""Against PyTorch's own quantized tensors, while it has them."""

import subprocess
import sys

import pytest
import torch
from support import assert_same_bits

import torchq

needs_torchs = pytest.mark.skipif(not hasattr(torch, "quantize_per_tensor"), reason="removed")
X = torch.arange(-52.0, 53).reshape(3, 5, 7) / 16 + 0.01  # on no tie, where roundings differ
SCALES = torch.tensor([0.25, 0.5, 0.125, 1, 2])

CALLS = {
    "qint8": lambda t: t.quantize_per_tensor(X, 0.125, -3, t.qint8),
    "keywords": lambda t: t.quantize_per_tensor(input=X, scale=0.5, zero_point=9, dtype=t.quint8),
    "tensors": lambda t: t.quantize_per_tensor(X, SCALES[0], torch.tensor(3), torch.qint32),
    "quint4x2": lambda t: t.quantize_per_tensor(X, 0.5, 8, t.quint4x2),
    "quint2x4": lambda t: t.quantize_per_tensor(X, 1.0, 2, torch.quint2x4),
    "list": lambda t: t.quantize_per_tensor([X, X], SCALES[:2], torch.arange(2), t.qint8)[1],
    "channels": lambda t: t.quantize_per_channel(X, SCALES.double(), torch.arange(5), 1, t.quint8),
    "fractional": lambda t: t.quantize_per_channel(X, SCALES, SCALES + 7.25, 1, t.quint8),
    "fractional 4-bit": lambda t: t.quantize_per_channel(X, SCALES, SCALES + 4, 1, t.quint4x2),
    "transposed": lambda t: t.quantize_per_tensor(X, 0.125, 0, t.qint8).transpose(0, 2),
}


def accessors(library, tensor):
    if tensor.qscheme() == library.per_tensor_affine:
        return library.q_scale(tensor), library.q_zero_point(tensor)
    scales, axis = library.q_per_channel_scales(tensor), library.q_per_channel_axis(tensor)
    zero_points = library.q_per_channel_zero_points(tensor)
    return (
        tensor.qscheme(),
        scales.dtype,
        scales.tolist(),
        zero_points.dtype,
        zero_points.tolist(),
        axis,
    )


@needs_torchs
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_same_call_gives_the_same_tensor_and_converts_both_ways(call):
    theirs, ours = call(torch), call(torchq)
    for qt in (ours, torchq.from_torch(theirs)):
        assert accessors(torchq, qt) == accessors(torch, theirs)
        assert_same_bits(torchq.dequantize([qt])[0], theirs.dequantize())
        assert_same_bits(torchq.int_repr(qt), ours.int_repr())
        back = torchq.to_torch(qt)
        assert (back.dtype, accessors(torch, back)) == (theirs.dtype, accessors(torch, theirs))
        assert_same_bits(back.int_repr(), theirs.int_repr())


@needs_torchs
@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("dtype", ["quint8", "qint8"])
def test_dynamic_quantization_chooses_torchs_parameters(dtype, reduce_range):
    theirs, ours = (
        t.quantize_per_tensor_dynamic(X + 1, getattr(t, dtype), reduce_range)
        for t in (torch, torchq)
    )
    assert accessors(torchq, ours) == pytest.approx(accessors(torch, theirs))
    assert_same_bits(ours.int_repr(), theirs.int_repr())
    assert torchq.quantize_per_tensor_dynamic(X, torch.half, reduce_range).dtype == torch.half


@needs_torchs
@pytest.mark.parametrize("qtype", ["int4", "uint4", "uint7", "uint16"])
def test_types_that_torch_lacks_are_widened(qtype):
    qt = torchq.quantize(X, qtype=qtype, axis=0, symmetric=False)
    assert_same_bits(torchq.to_torch(qt).int_repr().long(), qt.int_repr().long())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchq.to_torch(torchq.quantize(X, block_size=2)), "block_size"),
        (lambda: torchq.to_torch(torchq.quantize(X, 1.0, offset=0.5)), "an offset"),
        (lambda: torchq.from_torch(X), "float32"),
        (lambda: torchq.q_scale(X), "takes a QTensor"),
        (lambda: torchq.quantize_per_channel(X, SCALES, SCALES[1:], 1, "int8"), "zero_points"),
        (lambda: torchq.quantize_per_tensor([X], SCALES, SCALES, "int8"), "1 tensors"),
        (lambda: torchq.quantize_per_tensor_dynamic(X, "int4", True), "reduce_range"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_it_works_on_a_torch_without_quantized_tensors():
    script = r"""
import re, torch
for name in dir(torch):
    if re.match("qu?int|q_|per_|int_repr|qscheme|(de)?quantize|_empty.*quantized", name):
        delattr(torch, name)
import torchq
qt = torchq.quantize_per_tensor(torch.ones(2), 0.5, 1, torchq.quint8)
assert qt.qscheme() == torchq.per_tensor_affine and qt.tolist() == [1, 1]
torchq.to_torch(qt)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("has no quantized tensors\n"), result.stderr

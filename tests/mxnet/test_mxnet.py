import json
import math
from pathlib import Path

import pytest
import torch
from support import assert_holds, assert_same_bits

import torchq
from torchq import mxnet

CASES = json.loads(Path(__file__).with_name("mxnet_vectors.json").read_text())["cases"]


def tensor_of(entry):
    return torch.tensor(entry["data"], dtype=getattr(torch, entry["dtype"])).reshape(entry["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_outputs_match_bit_for_bit(kernels, case):
    inputs = [tensor_of(entry).to(kernels) for entry in case["inputs"]]
    results = getattr(mxnet, case["op"])(*inputs, **case["attrs"])
    results = [results] if isinstance(results, torch.Tensor) else results
    for actual, expected in zip(results, case["outputs"], strict=True):
        assert_same_bits(actual, tensor_of(expected))


def test_8_bit_data_is_copied():
    data = torch.tensor([1, -128], dtype=torch.int8)
    codes, low, high = mxnet.quantize_v2(data)
    assert (codes.tolist(), low.tolist(), high.tolist()) == ([1, -128], [-127], [127])
    assert codes.data_ptr() != data.data_ptr()
    assert mxnet.quantize_v2(data.byte())[2] == 255
    assert mxnet.quantize_v2(data, "auto", -2, 3)[1:] == (-2, 3)


def test_constant_data_comes_back():
    data = torch.full((3,), 1.5)
    assert_same_bits(mxnet.dequantize(*mxnet.quantize_v2(data, "uint8")), data)


def test_split_keeps_a_qtensor_quantized_and_returns_one_piece_bare():
    qt = torchq.quantize(torch.randn(2, 6), qtype="uint8", axis=1)
    for piece, expected in zip(mxnet.split(qt, 3), qt.dequantize().split(2, 1), strict=True):
        assert piece.q_per_channel_axis() == 1
        assert_holds(piece, expected)
    assert_holds(mxnet.split(qt, 1), qt.dequantize())


def plain_divergence(counts, half_width, levels):
    centre = len(counts) // 2
    first, end = centre - half_width, centre + half_width + 1
    window, p = counts[first:end], counts[first:end]
    p[0] += sum(counts[:first])
    p[-1] += sum(counts[end:])
    window[0], width, q = 0, len(window) // levels, []
    for level in range(levels):
        group = window[level * width : None if level == levels - 1 else (level + 1) * width]
        q += [sum(group) / max(1, sum(map(bool, group)))] * len(group)
    q = [value if mass else 0 for value, mass in zip(q, p, strict=True)]
    if not any(q):
        return math.inf

    def smoothed(values):
        zeros = values.count(0)
        values = [v - 1e-4 * zeros / (len(values) - zeros) if v else 1e-4 for v in values]
        return [v / sum(values) for v in values]

    return sum(a * math.log(a / b) for a, b in zip(smoothed(p), smoothed(q), strict=True))


@pytest.mark.parametrize("shape", [torch.relu, lambda x: x, lambda x: x**3, lambda x: x.round()])
def test_calibrate_entropy_follows_the_description(shape):
    hist, edges = torch.histogram(shape(torch.randn(20_000)), 201, range=(-9, 9))
    scores = {i: plain_divergence(hist.tolist(), i, 15) for i in range(7, 101)}
    best = min(scores, key=scores.get)
    threshold, divergence = mxnet.calibrate_entropy(hist, edges, 15)
    assert_same_bits(threshold, edges[100 + best + 1].reshape(1))
    assert divergence.item() == pytest.approx(scores[best], rel=1e-5, abs=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, end: mxnet.quantize(x, end, end, "auto"), "out_type"),
        (lambda x, end: mxnet.dequantize(x.byte(), end, end, "float16"), "out_type"),
        (lambda x, end: mxnet.requantize(x.int(), end, end, "uint8"), "out_type"),
        (lambda x, end: mxnet.requantize(x.char(), end, end), "int32"),
        (lambda x, end: mxnet.quantize_v2(x * math.nan), "finite"),
        (lambda x, end: mxnet.split(x, 0, 0), "num_outputs"),
        (lambda x, end: mxnet.split(x, 4, 0), "divide"),
        (lambda x, end: mxnet.split(x, 2, 1), "out of range"),
        (lambda x, end: mxnet.split(x, 2, 0, True), "squeeze_axis"),
        (lambda x, end: mxnet.calibrate_entropy(x, x), "odd number"),
        (lambda x, end: mxnet.calibrate_entropy(x[1:], x), "num_quantized_bins"),
        (lambda x, end: mxnet.calibrate_entropy(x[1:] * 0, x, 3), "not all zero"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
        call(torch.ones(6), torch.ones(1))

"""Exported files on an x86 CPU without VNNI, which an emulator provides."""

import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx_support import Branches, Session, bell_shaped
from tiny_models import relative_error
from tiny_networks import quantized
from torch import nn

import torchq
from torchq.onnx._records import Int8Rows
from torchq.onnx._saturation import without_saturation

RUNNER = """
import sys, numpy, onnxruntime
inputs = numpy.load(sys.argv[1]).values()
for path in sys.argv[2:]:
    session = onnxruntime.InferenceSession(path)
    feed = {each.name: x for each, x in zip(session.get_inputs(), inputs)}
    numpy.savez(path, *session.run(None, feed))
"""


def mirrored(model):
    """In some rows, repeats each weight in the next channel, which gives the largest pairs."""
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[1] > 1:
            weight.data[::16, 1::2] = weight.data[::16, :-1:2]
    return model


def layers():
    """Each kind of kernel: for an image, direct, depthwise, grouped, and with floating results."""
    shapes = (3, 32, 3, 1), (32, 32, 3, 1), (32, 32, 3, 32), (32, 32, 1, 2), (32, 24, 3, 1)
    stages = [nn.Conv2d(*shape[:3], padding=1, groups=shape[3]) for shape in shapes]
    network = nn.Sequential(*(part for stage in stages for part in (stage, nn.ReLU())))
    linear = nn.Sequential(nn.Linear(64, 33), nn.Linear(33, 8), twice := nn.Linear(8, 8), twice)
    return Branches(mirrored(bell_shaped(network)), mirrored(bell_shaped(linear)), nn.Linear(64, 8))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The inputs, and for each case its file and torch's results. Large inputs saturate most."""
    torch.manual_seed(0)
    folder, files = tmp_path_factory.mktemp("files"), {}
    inputs = (
        torch.randn(2, 3, 6, 6).sign(),
        torch.randn(2, 3, 64).sign(),
        torch.randn(1, 4, 64).sign(),
    )
    static, dynamic = quantized(layers(), "int8-static", *inputs), quantized(layers(), "int8")
    prepared = torchq.prepare_qat(layers(), "int8-static").train()
    prepared(*inputs)
    cases = {
        "static": (static, {}),
        "static for the runtime": (static, {"target": "onnxruntime"}),
        "dynamic for the runtime": (dynamic, {"target": "onnxruntime"}),
        "unoptimized": (static, {"optimize": False}),
        "prepared": (prepared.eval(), {}),
        "vnni": (static, {"vnni": True, "target": "onnxruntime"}),
        "unoptimized vnni": (static, {"vnni": True, "optimize": False}),
    }
    for name, (model, options) in cases.items():
        torchq.onnx.export(model, inputs, folder / f"{name}.onnx", **options)
        files[name] = folder / f"{name}.onnx", [y.detach() for y in model(*inputs)]
    return inputs, files


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates this Python on an older CPU")
def test_only_a_file_for_vnni_needs_it(exported, tmp_path):
    inputs, files = exported
    np.savez(tmp_path / "inputs.npz", *(x.numpy() for x in inputs))
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", RUNNER]
    paths = [path for path, _ in files.values()]
    subprocess.run([*command, tmp_path / "inputs.npz", *paths], check=True)
    for name, (path, expected) in files.items():
        emulated = [torch.from_numpy(y) for y in np.load(f"{path}.npz").values()]
        errors = [relative_error(*pair) for pair in zip(emulated, expected, strict=True)]
        if "vnni" in name:
            assert max(errors) > 0.05, name
            continue
        assert max(errors) < 0.025, name
        for actual, here in zip(emulated, Session(path)(*inputs), strict=True):
            assert relative_error(actual, here) < 1e-5, name


def test_every_file_runs_with_the_option_against_saturation(exported):
    inputs, files = exported
    for name, (path, expected) in files.items():
        results = Session(path, x64quantprecision="1")(*inputs)
        assert max(map(relative_error, results, expected)) < 0.025, name
        # Some versions of the runtime abort where a weight's zero point is left out.
        for node in onnx.load(path).graph.node:
            if index := {"DequantizeLinear": 2, "MatMulIntegerToFloat": 5}.get(node.op_type):
                assert any(node.input[index : index + 1]), name


def test_trained_weights_keep_the_fast_kernels(exported):
    graph = onnx.load(exported[1]["static"][0]).graph
    signed = [list(t.dims) for t in graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert all(dims in signed for dims in ([32, 32, 3, 3], [32, 1, 3, 3], [32, 16, 1, 1], [33, 64]))


@pytest.mark.parametrize("shape", [(64, 256), (64, 32, 3, 3), (64, 2, 5), (64, 6, 1, 1)], ids=str)
def test_no_pair_saturates_and_the_error_is_below_that_of_seven_bits(shape):
    weight = torch.randn(shape)
    codes, scale, _ = torch.ops.torchq.quantize_dynamic(weight, "int8", 0)
    new = without_saturation(Int8Rows(codes, scale, torch.zeros(64)))
    assert new.codes.dtype == torch.int8
    assert (new.codes[:, ::2].int() + new.codes[:, 1::2]).abs().max() * 255 < 2**15
    decoded = torch.ops.torchq.dequantize(new.codes, new.scale, axis=0)
    seven_bits = torchq.fake_quantize(weight, qtype="int7", axis=0)
    assert relative_error(decoded, weight) < relative_error(seven_bits, weight)
    assert without_saturation(new).codes.equal(new.codes)

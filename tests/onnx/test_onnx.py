"""Exported models, run by ONNX Runtime."""

import onnx
import onnxruntime
import pytest
import reference
import torch
import torch.nn.functional as F
from support import assert_same_bits, needs, ops
from torch import nn

import torchq

GRANULARITIES = [{}, {"axis": 1}, {"block_size": 4}, {"block_size": -1}, {"block_size": [2, 4]}]


class Function(nn.Module):
    def __init__(self, function, **weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterDict(weights)
        self.eval()

    def forward(self, x):
        return self.function(x, **self.weights)


@pytest.fixture
def check(tmp_path):
    """Exports with a dynamic first dimension, compares every bit, and gives the graph."""

    def check(model, *inputs, **options):
        path = tmp_path / "model.onnx"
        torchq.onnx.export(model, inputs[:1], path, dynamic_shapes=[{0: "batch"}], **options)
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.load(path).graph
        assert {node.domain for node in graph.node} == {""}
        session = onnxruntime.InferenceSession(path)
        for x in inputs:
            with torch.no_grad():
                expected = model(x)
            results = session.run(None, {graph.input[0].name: x.numpy()})
            for actual, wanted in zip(results, expected, strict=True):
                assert_same_bits(torch.from_numpy(actual), wanted)
        return graph

    return check


def batches():
    """With ties, and values beyond the narrow ranges."""
    return [(torch.randn(rows, 5, 10) * 64).round() / 16 for rows in (3, 7)]


def attributes(graph, op_type):
    nodes = [node for node in graph.node if node.op_type == op_type]
    return [{attribute.name: attribute.i for attribute in node.attribute} for node in nodes]


@pytest.mark.parametrize("blocks", GRANULARITIES, ids=str)
def test_chosen_and_given_parameters_give_the_same_codes(check, blocks):
    def function(x):
        results = []
        for qtype in (
            "int4",
            "uint4",
            "int8",
            "uint8",
            "int16",
            "uint16",
            "int3",
            "uint6",
            "int32",
        ):
            symmetric = qtype in ("int4", "uint8", "int16", "int3", "int32")
            codes, scale, zero_point = ops.quantize_dynamic(x, qtype, symmetric=symmetric, **blocks)
            results += [codes, scale, ops.dequantize(codes, scale, zero_point, qtype, **blocks)]
            results.append(ops.fake_quantize(x, scale * 0.5, 1, qtype, **blocks))
        return results

    check(Function(function), *batches())


@pytest.mark.parametrize("qtype", ["int4", "uint8", "int16"])
@pytest.mark.parametrize(
    ("blocks", "expected"),
    [({}, {}), ({"axis": 1}, {"axis": 1}), ({"block_size": 4}, {"axis": 1, "block_size": 4})],
    ids=str,
)
def test_a_trainable_weight_becomes_codes_before_one_standard_node(check, qtype, blocks, expected):
    weight = torch.randn(101, 10)
    scale, zero_point = ops.choose_qparams(weight, qtype, symmetric=False, **blocks)

    def function(x, weight, scale, zero_point):
        codes = ops.quantize(weight, scale, zero_point, qtype, **blocks)
        return [x[:, :1] * ops.dequantize(codes, scale, zero_point, qtype, **blocks)]

    model = Function(function, weight=weight, scale=scale, zero_point=zero_point.float())
    graph = check(model, *batches())
    assert not attributes(graph, "QuantizeLinear")
    (found,) = attributes(graph, "DequantizeLinear")
    assert found.items() >= expected.items()
    (stored,) = [tensor for tensor in graph.initializer if tensor.dims == [101, 10]]
    assert onnx.TensorProto.DataType.Name(stored.data_type) == qtype.upper()
    assert len(stored.raw_data) == 1010 * reference.bits_of(qtype) // 8


@pytest.mark.parametrize("qtype", ["uint4", "int8", "uint16"])
@pytest.mark.parametrize("zero_point", [0, 3])
def test_fake_quantizing_an_input_is_one_pair_of_nodes(check, qtype, zero_point):
    graph = check(Function(lambda x: [ops.fake_quantize(x, 0.125, zero_point, qtype)]), *batches())
    assert [node.op_type for node in graph.node] == ["QuantizeLinear", "DequantizeLinear"]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"axis": 0},
        {"qtype": "int4", "block_size": 32},
        {"qtype": "uint3", "block_size": [16, 32], "symmetric": False},
        {
            "qtype": "uint4",
            "block_size": 32,
            "scale": torch.ones(300, 4),
            # Sixteenths keep the product exact, in whatever order a kernel sums it.
            "offset": torch.randint(-16, 1, (300, 4)) / 16,
        },
    ],
    ids=["int8", "int4", "tiles", "offsets"],
)
def test_a_qtensor_parameter_stays_small(check, options, optimize):
    weight = nn.Parameter(torchq.quantize(torch.randn(300, 127), **options))
    model = Function(lambda x, weight: [F.linear(x, weight)], weight=weight)
    graph = check(model, torch.eye(127), optimize=optimize)
    assert sum(len(tensor.raw_data) for tensor in graph.initializer) < 300 * 127 * 1.1
    assert weight.requires_grad


@needs("onnxruntime", "1.24")  # for the greater of two bytes
def test_qtensors_made_from_inputs(check):
    def function(x):
        qt = torchq.quantize(x, qtype="int3", block_size=4)
        return qt.dequantize(), qt.transpose(0, 1)[1:, :, 8:].relu().dequantize()

    check(Function(function), *batches())


def test_offsets_ranges_requantizing_and_half_precision(check):
    def function(x, scale, offset):
        codes = ops.quantize_offset(x, scale, offset, "uint4", 1)
        results = [codes, ops.dequantize_offset(codes, scale, offset, 1)]
        results.append(ops.requantize((x * 999).int(), scale, None, scale[0] * 50, None, "int8", 1))
        results.append(ops.fake_quantize(x.half(), 0.3))
        results.append(ops.dequantize(ops.quantize(x, 0.3, dtype=torch.float32), 0.3, 2))
        for qtype in ("uint8", "int8"):
            outputs = ops.quantize_range(x, x.min() / 2, x.max(), qtype)
            results += [*outputs, ops.dequantize_range(*outputs)]
        return results

    check(Function(function, scale=torch.rand(5) + 0.1, offset=torch.randn(5)), *batches())


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scales_in_16_bits_are_chosen_as_in_eager_mode(check, scale_dtype, optimize):
    def function(x):
        results = []
        for options in (
            {"qtype": "int4", "block_size": 4},
            {"qtype": "uint8", "symmetric": False, "axis": 0},
            {},
        ):
            options["scale_dtype"] = scale_dtype
            qt = torchq.quantize(x, **options)
            results += [qt.dequantize(), torchq.fake_quantize(x, **options)]
            results.append(torchq.nn.FakeQuantize(**options)(x))
        return results

    # The rows' scales run from below float16's least value to above its greatest.
    wide = torch.randn(40, 5, 10) * torch.logspace(-9, 9, 40)[:, None, None]
    check(Function(function), *batches(), wide, optimize=optimize)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_nextafter_is_exact_for_every_16_bit_value(check, dtype):
    def function(x):
        goals = -torch.inf, 0.0, 1.0, torch.inf
        return [x.to(dtype).nextafter(x.new_full((), g).to(dtype)).float() for g in goals]

    every = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    check(Function(function), every[~every.isnan()])


@needs("onnxruntime", "1.24")
def test_a_newer_opset(check):
    check(Function(lambda x: [ops.fake_quantize(x, 0.125, 3)]), *batches(), opset_version=23)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        *(({"qtype": name}, name) for name in ("nf4", "float8_e5m2", "mxfp4", "nvfp4")),
        ({"stochastic": True}, "stochastic"),
    ],
)
def test_other_types_and_roundings_are_refused_by_name(options, name):
    with pytest.raises(NotImplementedError, match=name):
        torchq.onnx.export(
            Function(lambda x: torchq.fake_quantize(x, **options)), torch.ones(2, 32), None
        )


def test_what_it_cannot_write_is_refused_by_name(tmp_path):
    model, path = Function(lambda x: ops.fake_quantize(x, 0.1)), tmp_path / "model.onnx"
    with pytest.raises(NotImplementedError, match="float64"):
        torchq.onnx.export(model, torch.ones(2).double(), path)
    with pytest.raises(ValueError, match="at least 21"):
        torchq.onnx.export(model, torch.ones(2), path, opset_version=18)
    assert not path.exists()

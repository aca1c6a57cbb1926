"""linear and embedding, against products of dequantized values in float64."""

import itertools
import math
import random

import pytest
import torch
from support import (
    EMULATES_CUDA,
    ISAS,
    SEEDS,
    assert_same_bits,
    operands,
    ops,
    random_qtensor,
    relaid,
    reseed,
)

import torchq
from torchq._rounding.weights import quantize_weights

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
COMMON = ["int8", "int8", "uint8", "int4", "uint4", "uint4", "int2", "uint2"]
COMMON += ["float8_e4m3fn", "float8_e5m2", "nf4", "float4_e2m1", "mxfp8", "mxfp4", "nvfp4"]
SPREAD = ["int3", "uint3", "int5", "uint5", "int6", "uint6"]
INTEGERS = ["int8", "uint8", "int4", "uint4", "int2", "uint2", *SPREAD]
each_path = pytest.mark.parametrize("rows", [1, 3, 7, 80])
each_input = pytest.mark.parametrize(
    "inputs",
    [{}, {"input_qtype": "int8"}, {"input_qtype": "int8", "input_block_size": 32}],
    ids=["floating", "per row", "blocks"],
)
each_width = pytest.mark.parametrize(
    "scheme",
    [{"axis": 0}, {"qtype": "int4", "block_size": 32}, {"qtype": "int6", "block_size": 16}],
    ids=["int8", "int4", "int6"],
)


def rounded(x, input_qtype=None, input_block_size=-1, input_scale=None):
    if input_qtype is None:
        return x
    blocks = {"block_size": input_block_size} if input_scale is None else {}
    return torchq.fake_quantize(x.float(), input_scale, qtype=input_qtype, **blocks)


def assert_product(actual, x, qt, bias=None, **inputs):
    """Within the rounding of the sum's terms and of the result."""
    assert (actual.dtype, actual.shape) == (x.dtype, (*x.shape[:-1], len(qt)))
    weight = qt.double().dequantize().cpu()
    values = rounded(x.cpu(), **inputs).double()
    bias = torch.zeros(len(qt)) if bias is None else bias.cpu()
    expected = values @ weight.T + bias
    terms = values.abs() @ (weight.abs() + weight.abs().mean()).T + bias.abs()
    # GPUs, and CPUs that have bfloat16 products, round the operands to x's dtype.
    rounds_operands = (
        x.is_cuda or EMULATES_CUDA or (x.dtype == torch.bfloat16 and x[..., 0].numel() >= 128)
    )
    eps = torch.finfo(x.dtype).eps
    allowed = terms * max(eps * rounds_operands, 3e-6 * min(1, eps * 2**23)) + expected.abs() * eps
    allowed += torch.finfo(x.dtype).tiny * eps
    assert ((actual.cpu() - expected).abs() <= allowed).all()


def random_weight(rng, outputs, columns, device):
    if rng.random() < 0.15:
        return random_qtensor(rng, (outputs, columns), device, dtype=torch.float32)
    qtype = rng.choice(COMMON)
    w = torch.randn(outputs, columns, device=device) * torch.rand(outputs, 1, device=device) + 0.1
    if qtype in ("mxfp8", "mxfp4", "nvfp4"):
        return torchq.quantize(w, qtype=qtype)
    sizes = [-1, 16, 32, 32, 32, 64, 96, 128, 512, [5, 32], [16, 128], [-1, 64]]
    blocks = rng.choice([{}, {"axis": 0}, {"axis": 0}, *({"block_size": n} for n in sizes)])
    blocks["scale_dtype"] = rng.choice([None, None, torch.float16, torch.bfloat16])
    kind = rng.choice(["symmetric", "asymmetric", "offset"]) if "int" in qtype else "symmetric"
    return quantized_as(kind, w, qtype, **blocks)


def quantized_as(kind, w, qtype, **blocks):
    qt = torchq.quantize(w, qtype=qtype, symmetric=kind != "asymmetric", **blocks)
    if kind != "offset":
        return qt
    offset = torch.randn_like(qt.scale) * 0.2
    return torchq.quantize(w, qt.scale, qtype=qtype, offset=offset, **blocks)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers(kernels, seed):
    rng = random.Random(seed)
    reseed(seed)
    columns = rng.choice([1, 7, 32, 36, 64, 100, 256, 257, 512, 576, 1024, 1100])
    qt = random_weight(rng, rng.choice([1, 3, 8, 16, 17, 48, 50, 100, 200]), columns, kernels)
    for lead in ((), (2,), rng.choice([(3,), (5, 1), (2, 8), (23,), (7, 10), (400,)])):
        dtype = rng.choice([torch.float32, *FLOATS])
        x = relaid(torch.randn(*lead, columns).to(dtype), rng, kernels)
        bias = relaid(torch.randn(len(qt)).to(rng.choice([dtype, torch.float32])), rng, kernels)
        bias = rng.choice([None, bias])
        blocks = {"input_block_size": rng.choice([-1, 20, 32, 32, 64, 64, 96, 128, 512])}
        calibrated = {"input_scale": torch.tensor(0.02)}
        for inputs in ({}, {"input_qtype": "int8", **rng.choice([blocks, blocks, calibrated])}):
            actual = ops.linear(x, **operands(qt), bias=bias, **inputs)
            assert_product(actual, x, qt, bias, **inputs)


@pytest.mark.parametrize("qtype", INTEGERS)
@pytest.mark.parametrize("block_size", [-1, 16, 32, 48, 128])
def test_every_width_and_block_size(kernels, qtype, block_size):
    rng = random.Random(f"{qtype} {block_size}")
    kinds = itertools.cycle(rng.sample(["symmetric", "asymmetric", "offset"], 3))
    for columns in (5, 17, 129, 256, 515, 2067):
        w = torch.randn(rng.choice([1, 7, 17, 50]), columns, device=kernels) + 0.1
        qt = quantized_as(next(kinds), w, qtype, block_size=block_size)
        for rows in (1, 3, rng.choice([4, 13, 31])):
            x = torch.randn(rows, columns, device=kernels).to(rng.choice([torch.float32, *FLOATS]))
            blocks = {"input_block_size": rng.choice([-1, 32, 64, 96])}
            for inputs in ({}, {"input_qtype": "int8", **blocks}):
                actual = ops.linear(x, **operands(qt), bias=w[:, 0], **inputs)
                assert_product(actual, x, qt, w[:, 0], **inputs)


@each_path
@each_input
@pytest.mark.parametrize("qtype", SPREAD)
@pytest.mark.parametrize("block_size", [16, 32, 48])
def test_a_nan_scale_spoils_its_own_output_alone(kernels, rows, inputs, qtype, block_size):
    w = torch.randn(6, 100, device=kernels)
    w[3, 1] = math.nan
    qt = torchq.quantize(w, qtype=qtype, block_size=block_size)
    actual = ops.linear(torch.randn(rows, 100, device=kernels), **operands(qt), **inputs)
    assert actual.isnan().tolist() == [[output == 3 for output in range(6)]] * rows


@each_input
@pytest.mark.parametrize("qtype", ["int8", "uint8", "int4", "uint4", "int3", "uint6"])
@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("kind", ["symmetric", "offset"])
def test_float16_parameters_are_read_for_their_own_row(kernels, inputs, qtype, block_size, kind):
    """For few rows these are read in place, in vectors that reach into the next row's."""
    w, x = torch.randn(70, 600, device=kernels), torch.randn(2, 600, device=kernels)
    qt = quantized_as(kind, w, qtype, block_size=block_size, scale_dtype=torch.float16)
    given = operands(qt)
    assert_product(ops.linear(x, **given, **inputs), x, qt, **inputs)
    given["scale"] = given["scale"].index_fill(0, torch.tensor(9, device=kernels), math.nan)
    assert ops.linear(x, **given, **inputs).isnan().tolist() == [[i == 9 for i in range(70)]] * 2


F16, BF16 = {"scale_dtype": torch.float16}, {"scale_dtype": torch.bfloat16}
# On a GPU, each of these has its own kernel on tensor cores, or takes its codec's general one.
TENSOR_CORE_SCHEMES = [
    ("uint2", "offset", {"block_size": 32, **F16}),
    ("int2", "asymmetric", {"block_size": 64}),
    ("uint4", "offset", {"block_size": 32, **F16}),
    ("int4", "offset", {"block_size": 64, **F16}),
    ("int4", "symmetric", {"block_size": 128, **BF16}),
    ("int4", "symmetric", {"block_size": 128, **F16}),
    ("int4", "asymmetric", {"block_size": 32, **F16}),
    ("uint4", "asymmetric", {"block_size": [4, 64], **F16}),
    ("uint4", "symmetric", {"block_size": 32}),
    ("int4", "offset", {"axis": 0}),
    ("int8", "symmetric", {"axis": 0}),
    ("int8", "asymmetric", {}),
    ("uint8", "asymmetric", {"axis": 0, **BF16}),
    ("int8", "symmetric", {"block_size": 16, **F16}),
    ("uint8", "offset", {"block_size": 32}),
    ("float8_e4m3fn", "symmetric", {"axis": 0}),
    ("float8_e4m3fn", "symmetric", {"block_size": [128, 128]}),
    ("float8_e4m3fn", "symmetric", {"block_size": 32, **BF16}),
    ("nf4", "symmetric", {"block_size": 32, **F16}),
    ("nf4", "symmetric", {"block_size": 64}),
    ("float4_e2m1", "symmetric", {}),
    *((name, "symmetric", {}) for name in ("mxfp8", "mxfp4", "nvfp4")),
]
each_tensor_core_scheme = pytest.mark.parametrize(
    ("qtype", "kind", "blocks"), TENSOR_CORE_SCHEMES, ids=str
)


@pytest.mark.parametrize("rows", [1, 16, 17, 33, 70, 256])
@pytest.mark.parametrize("dtype", FLOATS[1:])
@each_tensor_core_scheme
def test_shapes_that_suit_tensor_cores(device, rows, dtype, qtype, kind, blocks):
    rng = random.Random(f"{rows} {dtype} {qtype} {kind} {blocks}")
    # The emulation takes this as its choice of card.
    torch.set_num_threads(rng.choice([1, 2]))
    outputs, columns = rng.choice([(5, 1312), (33, 160), (300, 32), (130, 544)][rows > 70 :])
    w = torch.randn(outputs, columns, device=device)
    qt = quantized_as(kind, w, qtype, **blocks)
    x, bias = torch.randn(rows, columns, device=device).to(dtype), w[:, 0].to(dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = ops.linear(x, **operands(qt), bias=bias)
    assert_product(actual, x, qt, bias)
    if EMULATES_CUDA or (x.is_cuda and torch.cuda.get_device_capability() >= (8, 0)):
        assert "aten::linear" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("rows", [1, 17, 33])
@pytest.mark.parametrize("qtype", ["int2", "int4", "int8", "float8_e4m3fn", "nf4"])
def test_a_16_bit_product_that_fills_the_card_refills_its_stages(device, rows, qtype):
    """A smaller one is split along its inputs, into parts that use each stage only once."""
    is_cuda = torch.device(device).type == "cuda"
    count = torch.cuda.get_device_properties(device).multi_processor_count if is_cuda else 1
    qt = torchq.quantize(torch.randn(256 * count, 1312, device=device), qtype=qtype, block_size=32)
    x = torch.randn(rows, 1312, device=device).bfloat16()
    assert_product(ops.linear(x, **operands(qt)), x, qt)


@pytest.mark.parametrize("dtype", FLOATS[1:])
@each_tensor_core_scheme
def test_each_weight_is_within_16_bit_rounding(device, dtype, qtype, kind, blocks):
    """A sum would hide the errors of single weights. Some are tiny, and some blocks are flat."""
    w = torch.randn(40, 256, device=device) * torch.logspace(-3, 2, 40, device=device)[:, None]
    w[::3, :128] = w[::3, :1]
    qt = quantized_as(kind, w, qtype, **blocks)
    actual = ops.linear(torch.eye(256, device=device, dtype=dtype), **operands(qt)).T
    limits = torch.finfo(dtype)
    expected = qt.double().dequantize()
    allowed = 2 * limits.eps * (expected.abs() + limits.tiny)
    if kind != "symmetric" and not (w.is_cuda or EMULATES_CUDA):
        # The CPU's kernels sum the codes and their shift apart, and then cancel them in float32.
        largest = w.abs().amax(1, keepdim=True) if blocks else w.abs().max()
        allowed += torch.finfo(torch.float32).eps * largest
    assert ((actual - expected).abs() <= allowed).all()


@each_tensor_core_scheme
def test_a_nan_in_16_bits_spoils_its_own_row_or_output(device, qtype, kind, blocks):
    w, x = torch.randn(9, 288, device=device), torch.randn(20, 288, device=device).bfloat16()
    qt = quantized_as(kind, w, qtype, **blocks)
    given, x[4, -1] = operands(qt), math.nan
    expected = torch.zeros(20, 9, dtype=torch.bool, device=device)
    expected[4] = True
    if qt.scale.ndim and len(qt.scale) == 9:
        given["scale"] = given["scale"].clone()
        # All ones are NaN in every type of scale.
        given["scale"].view(9, -1)[7, -1:].view(torch.uint8).fill_(255)
        expected[:, 7] = True
    assert ops.linear(x, **given).isnan().equal(expected)


@pytest.mark.parametrize("qtype", ["int3", "uint6", "int7", "int16", "uint16", "int32", "int8"])
@pytest.mark.parametrize("blocks", [{"axis": 0}, {"axis": 1}, {"block_size": [100, 20]}], ids=str)
def test_other_schemes_are_decoded_a_tile_at_a_time(device, qtype, blocks):
    w = torch.randn(700, 2050, device=device)
    qt = torchq.quantize(w, qtype=qtype, symmetric=False, **blocks)
    x, bias = torch.randn(3, 2050, device=device, requires_grad=True), w[:, 0]
    y = ops.linear(x, **operands(qt), bias=bias)
    assert_product(y.detach(), x.detach(), qt, bias)
    grad = torch.randn_like(y)
    assert_product(torch.autograd.grad(y, x, grad)[0], grad, qt.t())


def test_float64_is_computed_in_float64(device):
    qt = torchq.quantize(torch.randn(5, 64, dtype=torch.float64, device=device), axis=0)
    x = torch.randn(3, 64, dtype=torch.float64, device=device)
    assert_product(ops.linear(x, **operands(qt)), x, qt)


@each_path
@pytest.mark.parametrize("qtype", INTEGERS)
@pytest.mark.parametrize("block_size", [None, 16])
def test_sums_at_the_ends_of_the_range_are_exact(kernels, rows, qtype, block_size):
    ends = torch.tensor([[1000.0], [-1000.0]], device=kernels).expand(2, 480)
    scale = 1.0 if block_size is None else ends.new_ones(2, 480 // block_size)
    qt = torchq.quantize(ends, scale, qtype=qtype, block_size=block_size)
    for value in (127, -128):
        x = torch.full((rows, 480), float(value), device=kernels)
        actual = ops.linear(x, **operands(qt), input_qtype="int8", input_scale=torch.tensor(1.0))
        assert (
            actual.tolist()
            == [[480 * value * code for code in qt.int_repr()[:, 0].tolist()]] * rows
        )


@each_path
@each_input
@each_width
def test_a_long_row_does_not_wrap(kernels, rows, inputs, scheme):
    qt = torchq.quantize(torch.ones(2, 140_000, device=kernels), **scheme)
    actual = ops.linear(torch.ones(rows, 140_000, device=kernels), **operands(qt), **inputs)
    torch.testing.assert_close(actual, torch.full_like(actual, 140_000), rtol=1e-4, atol=0)


@each_path
@each_input
@each_width
@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 36), (torch.float16, 4096)])
def test_half_precision_is_right_and_finite(kernels, rows, inputs, scheme, dtype, columns):
    qt = torchq.quantize(torch.randn(9, columns, device=kernels), **scheme)
    x = (torch.randn(rows, columns, device=kernels) * 10).to(dtype)
    assert_product(ops.linear(x, **operands(qt), **inputs), x, qt, **inputs)


@pytest.mark.parametrize("rows", [2, 7])
@each_width
@pytest.mark.parametrize("inputs", [None, {}, {"input_block_size": 32}, {"input_scale": 0.03}])
def test_rows_do_not_affect_one_another(kernels, rows, scheme, inputs):
    inputs = {} if inputs is None else {"input_qtype": "int8", **inputs}
    if "input_scale" in inputs:
        inputs["input_scale"] = torch.tensor(inputs["input_scale"])
    qt = torchq.quantize(torch.randn(20, 100, device=kernels), **scheme)
    x = torch.randn(rows, 100, device=kernels)
    before = ops.linear(x, **operands(qt), **inputs)
    x[0] *= 100
    assert_same_bits(ops.linear(x, **operands(qt), **inputs)[1:], before[1:])
    x[0, 70] = math.nan
    after = ops.linear(x, **operands(qt), **inputs)
    assert_same_bits(after[1:], before[1:])
    assert after[0].isnan().all()


def test_an_infinity_saturates_under_a_calibrated_scale(device):
    qt = torchq.quantize(torch.ones(1, 2, device=device), 1.0)
    x = torch.tensor([math.inf, 1], device=device)
    assert ops.linear(x, **operands(qt), input_qtype="int8", input_scale=torch.tensor(1.0)) == 128


@each_path
@pytest.mark.parametrize("qtype", ["int8", "int4", "float8_e4m3fn", "float8_e5m2", "nf4"])
@pytest.mark.parametrize("scale", [None, 0.1])
def test_a_nan_weight_spoils_its_own_output_alone(kernels, rows, qtype, scale):
    w = torch.randn(6, 100, device=kernels)
    w[3, 1] = math.nan
    qt = torchq.quantize(w, scale, qtype=qtype, block_size=None if scale else 32)
    actual = ops.linear(torch.randn(rows, 100, device=kernels), **operands(qt))
    assert actual.isnan().equal(qt.dequantize().isnan().any(1).expand(rows, 6))


@pytest.mark.parametrize("qtype", ["float8_e4m3fn", "float8_e5m2"])
@each_path
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_float8_code_decodes_exactly(kernels, qtype, rows, dtype):
    codes = torch.zeros(256, 64, dtype=torch.uint8)
    codes[torch.arange(256), torch.arange(256) % 64] = torch.arange(256).byte()
    x = torch.ones(rows, 64, device=kernels, dtype=dtype)
    actual = ops.linear(x, codes.to(kernels), x.new_ones(()), None, qtype)
    expected = torch.arange(256).byte().view(getattr(torch, qtype)).to(dtype).expand(rows, -1)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(EMULATES_CUDA, reason="CUDA sums in an order that suits the number of rows")
@each_input
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("columns", [32, 100, 576, 1184])
@pytest.mark.parametrize(
    "weights",
    [
        torchq.Weights("int8"),
        torchq.Weights("int8", 32, scale_dtype=torch.float16),
        torchq.Weights("uint8", 16, offsets=True),
        torchq.Weights("int4", 32, scale_dtype=torch.float16),
        torchq.Weights("int4", 128, scale_dtype=torch.bfloat16),
        *(torchq.Weights(f"uint{bits}", 32, True, torch.float16) for bits in range(2, 7)),
        torchq.Weights("int6", 16, scale_dtype=torch.float16),
        *map(torchq.Weights, ["mxfp4", "nvfp4", "mxfp8", "float8_e4m3fn"]),
    ],
    ids=lambda weights: f"{weights.qtype}-{weights.block_size}",
)
def test_a_row_has_the_same_bits_among_any_others(weights, columns, isa, inputs):
    torchq._library.native.use_isa(isa)
    given = operands(quantize_weights(torch.randn(83, columns), weights)) | inputs
    x = torch.randn(70, columns)
    expected = ops.linear(x, **given)
    for rows in (1, 2, 3, 4, 5, 8, 9, 23, 33):
        assert torch.equal(ops.linear(x[-rows:], **given), expected[-rows:]), rows


@each_path
@each_input
@pytest.mark.parametrize("qtype", ["int8", "uint8", "int4", "uint4", *SPREAD])
@pytest.mark.parametrize("symmetric", [False, True])
def test_blocks_of_zeros_add_nothing_beside_tiny_weights(kernels, rows, inputs, qtype, symmetric):
    w = torch.randn(4, 256, device=kernels) * 1e-9
    w[0], w[:, 32:96] = 0, 0
    qt = torchq.quantize(w, qtype=qtype, block_size=32, symmetric=symmetric)
    x = torch.rand(rows, 256, device=kernels)
    actual = ops.linear(x, **operands(qt), **inputs)
    assert not actual[:, 0].any()
    assert_product(actual, x, qt, **inputs)


@pytest.mark.parametrize(("rows", "columns", "outputs"), [(0, 8, 3), (2, 0, 3), (2, 8, 0)])
@each_input
@each_width
def test_empty_layers(device, rows, columns, outputs, inputs, scheme):
    qt = torchq.quantize(torch.randn(outputs, columns, device=device), **scheme)
    x = torch.randn(rows, columns, device=device, requires_grad=True)
    bias = torch.randn(outputs, device=device)
    y = ops.linear(x, **operands(qt), bias=bias, **inputs)
    assert y.equal(bias.expand(rows, outputs))
    assert torch.autograd.grad(y.sum(), x)[0].equal(torch.zeros_like(x))


@pytest.mark.skipif(EMULATES_CUDA, reason="CUDA leaves many rows to ATen's product")
@each_path
@each_input
@pytest.mark.parametrize(("qtype", "block_size"), [("int4", 32), ("int3", 16), ("uint6", 32)])
def test_threads_do_not_change_the_bits(rows, inputs, qtype, block_size):
    qt = torchq.quantize(torch.randn(500, 1000), qtype=qtype, block_size=block_size)
    x, results = torch.randn(rows, 1000), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(ops.linear(x, **operands(qt), **inputs))
    assert_same_bits(*results)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [3, 80])
def test_float8_inputs_from_a_number_of_rows_up(device, dtype, rows):
    qt = torchq.quantize(torch.randn(32, 64, device=device), qtype="float8_e4m3fn", axis=0)
    x, bias = torch.randn(rows, 64, device=device).to(dtype), torch.randn(32, device=device)
    inputs = {"input_qtype": "float8_e4m3fn"}
    actual = ops.linear(x, **operands(qt), bias=bias, **inputs, input_min_rows=4)
    assert_product(actual, x, qt, bias, **(inputs if rows >= 4 else {}))


def test_a_size_that_torchs_float8_product_refuses_takes_another_path(device, capfd, recwarn):
    if device == "cpu" and not EMULATES_CUDA:
        pytest.skip("only GPUs use that product")
    qt = torchq.quantize(torch.randn(48, 80, device=device), qtype="float8_e4m3fn", axis=0)
    x, inputs = torch.randn(127, 80, device=device).bfloat16(), {"input_qtype": "float8_e4m3fn"}
    calls = []

    def refuse(*args, **kwargs):
        calls.append(args)
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    if x.is_cuda and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no float8 product")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_mm", refuse, device.upper())
        for _ in range(2):
            assert_product(ops.linear(x, **operands(qt), **inputs), x, qt, **inputs)
    assert len(calls) == 1
    # torch.ops prints a native warning, where other calls would give it to Python.
    said = capfd.readouterr().err + "".join(str(each.message) for each in recwarn)
    assert "refused 127 rows of 80 inputs and 48 outputs" in said


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 9)}, "9 columns"),
        ({"x": torch.ones(())}, "at least one dimension"),
        ({"x": torch.ones(2, 8).long()}, "x must be float32"),
        ({"x": torch.ones(2, 8, device="meta")}, "x is on device meta"),
        ({"codes": torch.ones(8).char()}, "codes must be a matrix"),
        ({"codes": torch.ones(3, 8).int()}, "int8 codes must be int8"),
        ({"qtype": "int4"}, r"packed int4 codes of shape \[3, 8\]"),
        ({"scale": torch.ones(4)}, r"scale must have shape \[3\]"),
        ({"zero_point": torch.tensor(300)}, "zero_point must be"),
        ({"zero_point": torch.tensor(0), "offset": torch.ones(3)}, "not both"),
        ({"tensor_scale": torch.ones(())}, "takes no tensor_scale"),
        ({"qtype": "nvfp4"}, "needs the tensor_scale"),
        ({"bias": torch.ones(2)}, r"bias must have shape \[3\]"),
        ({"input_qtype": "int4"}, "input_qtype must be"),
        ({"input_block_size": 32}, "need an input_qtype"),
        ({"input_qtype": "int8", "input_block_size": 0}, "input_block_size must be positive"),
        ({"input_qtype": "int8", "input_scale": torch.ones(2)}, "one element"),
        ({"input_qtype": "int8", "input_scale": torch.zeros(())}, "scale must be positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"x": torch.ones(2, 8), "codes": torch.ones(3, 8).char(), "scale": torch.ones(3)}
    with pytest.raises(RuntimeError, match=message):
        ops.linear(**good | {"axis": 0} | change)


@pytest.mark.parametrize("seed", SEEDS)
def test_embedding_gives_the_dequantized_rows(device, seed):
    rng = random.Random(seed)
    qt = random_qtensor(rng, (rng.choice([1, 5, 40]), rng.choice([1, 7, 32, 50, 2100])), device)
    indices = torch.randint(len(qt), rng.choice([(), (0,), (1,), (9,), (2, 3)]), device=device)
    indices = indices.to(rng.choice([torch.int32, torch.int64]))
    actual = ops.embedding(indices, **operands(qt), columns=qt.shape[1], dtype=qt.dtype)
    assert_same_bits(actual, qt.dequantize()[indices.long()])


def test_embedding_defaults_to_whole_bytes_and_the_scales_dtype():
    qt = torchq.quantize(torch.randn(4, 6), qtype="int4", axis=0, scale_dtype=torch.float16)
    assert_same_bits(ops.embedding(torch.tensor(2), **operands(qt)), qt.half().dequantize()[2])


@pytest.mark.parametrize(("index", "message"), [(4, "range"), (-1, "range"), (1.0, "int64")])
def test_embedding_refuses_bad_indices(index, message):
    with pytest.raises((IndexError, RuntimeError), match=message):
        ops.embedding(torch.tensor([index]), **operands(torchq.quantize(torch.randn(4, 6))))

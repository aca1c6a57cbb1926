"""convolution, against torch's in float64 on the rounded input and the decoded filters."""

import math
import random

import pytest
import torch
from support import SEEDS, assert_same_bits, operands, ops, relaid, reseed

import torchq

SCHEMES = [
    *[{"qtype": "int8", "axis": 0}] * 5,
    {"qtype": "int8"},
    {"qtype": "uint8", "axis": 0, "symmetric": False},
    {"qtype": "int8", "block_size": 64},
    {"qtype": "int4", "block_size": 32},
    {"qtype": "uint4", "block_size": 32, "symmetric": False},
    {"qtype": "int2", "axis": 0},
    {"qtype": "int3", "axis": 0},
    {"qtype": "uint5", "block_size": 32, "symmetric": False},
    {"qtype": "int6", "block_size": 16},
    # These have no kernel.
    {"qtype": "int7", "axis": 0},
    {"qtype": "int4", "block_size": (2, 20)},
]


def convolve(x, qt, bias=None, **options):
    return ops.convolution(x, bias=bias, **matrix_of(qt), **options)


def matrix_of(qt):
    return {name: part for name, part in operands(qt).items() if name != "tensor_scale"}


def rounded(x, input_scale=None, input_zero_point=None):
    if input_scale is not None:
        return ops.fake_quantize(x, input_scale, input_zero_point, "uint8")
    return torchq.fake_quantize(x, qtype="uint8", axis=0, symmetric=False)


def expected_of(x, qt, bias, kernel_size, input_scale=None, input_zero_point=None, **window):
    """The exact result, and the sum of its terms' magnitudes."""
    function = torch.conv1d if len(kernel_size) == 1 else torch.conv2d
    values = rounded(x.float(), input_scale, input_zero_point).double()
    filters = qt.double().dequantize().view(len(qt), -1, *kernel_size)
    bias = torch.zeros(len(qt)) if bias is None else bias
    # Zero points and offsets are made up for after the sum, so each term counts at its full range.
    reach = values.abs().max() * filters.abs().max() * math.sqrt(filters[0].numel())
    terms = function(values.abs(), filters.abs(), bias.double().abs(), **window) + 8 * reach
    return function(values, filters, bias.double(), **window), terms


def random_case(rng):
    dimensions = rng.choice([1, 2, 2])
    groups, inputs, outputs = (
        1,
        rng.choice([1, 2, 3, 4, 5, 16, 24, 64, 67, 130]),
        rng.randint(1, 150),
    )
    kind = rng.random()
    if kind < 0.2:
        groups, inputs, outputs = rng.choice([2, 7, 16, 40, 64, 100]), 1, 1
    elif kind < 0.4:
        groups, inputs, outputs = rng.randint(2, 5), rng.randint(1, 20), rng.randint(1, 70)

    def each(*choices):
        return [rng.choice(choices) for _ in range(dimensions)]

    window = {"kernel_size": each(1, 2, 3, 3, 5, 7), "stride": each(1, 1, 2, 3)}
    window |= {"padding": each(0, 1, 1, 2, 8), "dilation": each(1, 1, 1, 2, 3), "groups": groups}
    if rng.random() < 0.25:
        window |= {"kernel_size": each(1), "stride": each(1), "padding": each(0)}
    extents = each(0, 0, 1, 5, 12, 30, 300 if dimensions == 1 else 20)
    sizes = [
        max((size - 1) * dilation + 1 - 2 * padding, 1) + extent
        for size, dilation, padding, extent in zip(
            window["kernel_size"], window["dilation"], window["padding"], extents, strict=True
        )
    ]
    x = torch.randn(rng.choice([1, 1, 2, 5]), groups * inputs, *sizes) + rng.choice([0, 0, 2, -2])
    filters = torch.randn(groups * outputs, inputs * math.prod(window["kernel_size"]))
    if rng.random() < 0.3:
        window["input_scale"] = torch.tensor(0.02)
        window["input_zero_point"] = torch.tensor(rng.choice([0, 128, 255, 37]))
    return x.relu() if rng.random() < 0.3 else x, filters, window


@pytest.mark.parametrize("seed", SEEDS)
def test_random_shapes(kernels, seed):
    rng = random.Random(seed)
    reseed(seed)
    torch.set_num_threads(rng.choice([1, 2, 3]))
    x, filters, window = random_case(rng)
    x = x.to(rng.choice([torch.float32] * 5 + [torch.bfloat16, torch.float16]))
    scheme = rng.choice(SCHEMES)
    # Without a kernel, torch's convolution would sum in x's own precision.
    x = x.float() if scheme in SCHEMES[-2:] or kernels != "cpu" else x
    qt = torchq.quantize(filters, **scheme)
    bias = rng.choice([None, torch.randn(len(filters))])
    expected, terms = expected_of(x, qt, bias, **window)
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    given = rng.choice([x, channels_last, relaid(x, rng)]).to(kernels)
    with torch.backends.cudnn.flags(allow_tf32=False):
        actual = convolve(
            given, qt.to(kernels), bias if bias is None else bias.to(kernels), **window
        )
    assert (actual.dtype, actual.shape) == (x.dtype, expected.shape)
    bound = 2e-6 * terms + torch.finfo(x.dtype).eps * expected.abs()
    assert ((actual.cpu() - expected).abs() <= bound).all()
    on_meta = convolve(
        given.to("meta"), qt.to("meta"), **{**window, "input_scale": None, "input_zero_point": None}
    )
    assert on_meta.shape == actual.shape
    assert on_meta.is_contiguous() == actual.is_contiguous()


@pytest.fixture
def small():
    filters = torchq.quantize(torch.randn(24, 8 * 9), axis=0)
    return torch.randn(3, 8, 9, 11), filters, {"kernel_size": [3, 3], "padding": [1, 1]}


STATIC = {"input_scale": torch.tensor(0.02), "input_zero_point": torch.tensor(100)}


def test_extreme_codes_do_not_saturate(kernels):
    x = torch.ones(1, 256, 3, 3, device=kernels)
    qt = torchq.from_codes(torch.full((16, 256 * 9), -128, dtype=torch.int8), 1.0).to(kernels)
    torch.testing.assert_close(
        convolve(x, qt, kernel_size=[3, 3]), x.new_full((1, 16, 1, 1), -128.0 * 2304)
    )


@pytest.mark.parametrize("static", [{}, STATIC], ids=["dynamic", "static"])
@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[-5]], ids=["int8", "int4"])
@pytest.mark.parametrize("size", [1, 7])
@pytest.mark.parametrize("groups", [1, 32])
def test_a_nan_spoils_its_own_image_alone(kernels, static, scheme, size, groups):
    x, qt = torch.randn(5, 32, size, size), torchq.quantize(torch.randn(32, 32 // groups), **scheme)
    options = {"kernel_size": [1, 1], "groups": groups, **static}
    clean = convolve(x, qt, **options)
    x[1, 5, 0, 0] = math.nan
    spoiled = convolve(x, qt, **options)
    assert spoiled[1].isnan().all()
    assert_same_bits(spoiled[[0, 2, 3, 4]], clean[[0, 2, 3, 4]])


def test_results_depend_on_neither_threads_nor_batch_nor_layout(small):
    _, qt, window = small
    x = torch.randn(3, 8, 60, 50)
    torch.set_num_threads(1)
    expected = convolve(x, qt, **window)
    torch.set_num_threads(5)
    assert_same_bits(convolve(x, qt, **window), expected)
    assert_same_bits(convolve(x[1], qt, **window), expected[1])
    last = convolve(x.contiguous(memory_format=torch.channels_last), qt, **window)
    assert last.is_contiguous(memory_format=torch.channels_last) and expected.is_contiguous()
    assert_same_bits(last, expected)


def test_an_empty_batch(small):
    x, qt, window = small
    assert convolve(x[:0], qt, **window).shape == (0, 24, 9, 11)


@pytest.mark.parametrize("static", [{}, STATIC], ids=["dynamic", "static"])
def test_gradients_pass_straight_through_unless_clipped(small, static):
    x, qt, _ = small
    window = {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
    x, bias = x.requires_grad_(), torch.randn(24, requires_grad=True)
    actual = convolve(x, qt, bias, kernel_size=[3, 3], **window, **static)
    through = rounded(x, **static) if static else x
    expected = torch.conv2d(through, qt.dequantize().view(24, 8, 3, 3), bias, **window)
    grad = torch.randn_like(actual)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, bias), grad) for y in (actual, expected))
    )


def test_the_backward_pass_keeps_no_input(small):
    x, qt, window = small
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        convolve(x.requires_grad_(), qt, **window)
    assert saved and all(tensor.ndim < 4 for tensor in saved)


def test_vmap_and_autocast(small):
    x, qt, window = small
    expected = convolve(x, qt, **window)
    mapped = torch.vmap(lambda image: convolve(image, qt, **window))(x)
    torch.testing.assert_close(mapped, expected, atol=1e-4, rtol=1e-4)
    with torch.autocast("cpu"):
        assert_same_bits(convolve(x, qt, **window), convolve(x.bfloat16(), qt, **window))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_opcheck(small, memory_format):
    x, qt, _ = small
    x = x.contiguous(memory_format=memory_format).requires_grad_()
    arguments = {"x": x, "bias": None, "kernel_size": [3, 3], "stride": [2, 1], "padding": [1, 0]}
    arguments |= {"dilation": [1, 1], "groups": 1, "input_scale": None, "input_zero_point": None}
    parts = dict.fromkeys(["zero_point", "offset", "block_size"]) | matrix_of(qt)
    names = [argument.name for argument in ops._convolution.default._schema.arguments]
    torch.library.opcheck(ops._convolution.default, tuple((arguments | parts)[n] for n in names))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_size": [3, 3, 1]}, "one or two sizes"),
        ({"kernel_size": [3, 2]}, "expected codes with 48 columns"),
        ({"stride": [0]}, "stride must be from 1"),
        ({"stride": [1, 1, 1]}, "stride must have one size, or one for each"),
        ({"padding": [-1]}, "padding must be from 0"),
        ({"padding": [2**62]}, "padding must be from 0"),
        ({"dilation": [7]}, "too small"),
        ({"groups": 3}, "8 channels, which don't make 3 groups"),
        ({"groups": 0}, "groups must be positive"),
        ({"bias": torch.zeros(3)}, r"bias must have shape \[24\]"),
        ({"input_scale": torch.tensor(1.0)}, "both input_scale and input_zero_point"),
        (STATIC | {"input_scale": torch.ones(2)}, "input_scale must have one element"),
        (STATIC | {"input_scale": torch.tensor(0.0)}, "scale must be"),
        (STATIC | {"input_zero_point": torch.tensor(300)}, "zero_point must be"),
        ({"x": torch.zeros(8, 9)}, "x must have 3 dimensions, or 4"),
        ({"x": torch.zeros(1, 8, 9, 9, dtype=torch.int32)}, "x must be"),
    ],
)
def test_bad_arguments(small, change, message):
    x, qt, window = small
    with pytest.raises((RuntimeError, TypeError), match=message):
        convolve(qt=qt, **({"x": x} | window | change))

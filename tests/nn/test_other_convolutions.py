"""3-D and transposed convolutions, against torch's on the rounded input and the decoded filters."""

import copy
import pickle
import random
from dataclasses import replace

import pytest
import torch
from support import SEEDS, assert_holds, assert_same_bits, captures, conversions, relaid, reseed
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchq
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call

INT8 = torchq.Recipe.of("int8")
FLOATING = replace(INT8, cpu_activations=None)
RECIPES = [
    *[
        "int8",
        "int8",
        "int8",
        "int8-static",
        "int4",
        "int4",
        "int2",
        "nf4",
        "fp8",
        "mxfp4",
        "nvfp4",
    ],
    FLOATING,
    replace(INT8, weights=torchq.Weights("uint8", offsets=True)),
    replace(INT8, weights=torchq.Weights("int4", block_size=64)),
    torchq.Recipe(torchq.Weights("int7", block_size=20)),
]
TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def quantized(layer, recipe, x):
    calibration = [x] if recipe == "int8-static" else None
    recipe = replace(torchq.Recipe.of(recipe), gptq=False)
    return torchq.quantize_model(copy.deepcopy(layer), recipe, calibration=calibration)


def rounded(layer, x):
    """The input as the layer rounds it."""
    if layer._cpu_input is None or x.is_cuda:
        return x
    if layer.input_scale is not None:
        return torch.ops.torchq.fake_quantize(x, layer.input_scale, layer.input_zero_point, "uint8")
    axis = 0 if x.ndim == len(layer.kernel_size) + 2 else None
    return torchq.fake_quantize(x, qtype="uint8", axis=axis, symmetric=False)


def assert_matches_torch(layer, x, *arguments, note=""):
    plain = torchq.dequantize_model(copy.deepcopy(layer)).double()
    with torch.no_grad():
        actual, expected = layer(x, *arguments), plain(rounded(layer, x).double(), *arguments)
    assert_close(actual.double(), expected, rtol=1e-5, atol=5e-5, msg=lambda m: f"{note} {m}")


def random_layer(rng):
    """Returns a float layer, and the shape of a batch for it."""
    kind = rng.choice([nn.Conv3d, nn.Conv3d, *TRANSPOSED])
    dimensions, groups = int(kind.__name__[-2]), rng.choice([1, 1, 1, 2, 3])

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(dimensions))

    size, stride, dilation = each(1, 2, 3, 4), each(1, 2, 2, 3), each(1, 1, 1, 2)
    options = {"padding": each(0, 0, 1, 2), "bias": rng.random() < 0.7, "groups": groups}
    extents = each(*{1: (0, 9, 300), 2: (0, 2, 7, 20), 3: (0, 1, 5)}[dimensions])
    if kind is nn.Conv3d:
        options["padding_mode"] = rng.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
        least = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        if options["padding_mode"] != "zeros":
            least = [max(each, 3) for each in least]
        if rng.random() < 0.1:
            stride, options["padding"] = 1, "same"
    else:
        options["output_padding"] = tuple(rng.randrange(step) for step in stride)
        least = [1 + 2 * padding for padding in options["padding"]]
    inputs, outputs = rng.choice([1, 3, 8, 16, 20, 32, 48, 64]), rng.choice([1, 3, 8, 17, 40])
    layer = kind(groups * inputs, groups * outputs, size, stride, dilation=dilation, **options)
    return layer, (
        rng.choice([1, 1, 2, 5]),
        groups * inputs,
        *map(sum, zip(least, extents, strict=True)),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_random_layers(kernels):
    for seed in SEEDS:
        rng = random.Random(seed)
        reseed(seed)
        source, shape = random_layer(rng)
        x = torch.randn(shape) + 0.5
        layer = quantized(source, rng.choice(RECIPES), x).to(kernels)
        assert type(layer) is getattr(torchq.nn, type(source).__name__)
        layouts = x, x[0], x.movedim(1, -1).contiguous().movedim(-1, 1), relaid(x, rng)
        assert_matches_torch(layer, rng.choice(layouts).to(kernels), note=f"seed {seed}:")


@pytest.mark.parametrize("recipe", ["int8", "int4", "nf4"])
@pytest.mark.parametrize(
    ("source", "shape"),
    [
        # These have more terms than are made at once, in one sample or in several.
        (nn.ConvTranspose1d(32, 64, 16, 8, 4), (2, 32, 700)),
        (nn.ConvTranspose2d(32, 70, 4, 2, 1, output_padding=1), (1, 32, 31, 23)),
        (nn.ConvTranspose3d(32, 40, 3, (2, 1, 4), 1), (1, 32, 9, 7, 11)),
        (nn.ConvTranspose2d(32, 64, 4, 2, 1), (37, 32, 4, 4)),
        (nn.ConvTranspose2d(32, 200, 3, 2), (37, 32, 3, 4)),
        (nn.ConvTranspose3d(48, 200, 2, 2), (2, 48, 7, 6, 9)),
        (nn.ConvTranspose1d(32, 1, 16, 8), (1, 32, 20000)),
        # These have one pixel for each sample.
        (nn.ConvTranspose2d(100, 32, 4), (9, 100, 1, 1)),
        (nn.Conv3d(3, 40, (2, 6, 6), (2, 6, 6)), (50, 3, 2, 6, 6)),
        (nn.Conv3d(16, 24, 3, padding=1), (2, 16, 5, 20, 30)),
    ],
    ids=str,
)
def test_large_and_tiny_samples(source, shape, recipe):
    x = torch.randn(shape) * torch.rand(shape[0], *[1] * (len(shape) - 1))
    layer = quantized(source, recipe, x)
    assert_matches_torch(layer, x)
    assert_matches_torch(layer, x.movedim(1, -1).contiguous().movedim(-1, 1))
    assert layer(x[:0]).shape == source(x[:0]).shape


def test_output_size():
    x = torch.randn(2, 16, 5, 6)
    source = nn.ConvTranspose2d(16, 8, 3, 3, 1)
    layer, prepared = quantized(source, "int8", x), torchq.prepare_qat(source)
    for image, size in ((x, [14, 18]), (x, torch.Size([2, 8, 15, 16])), (x[0], [13, 17])):
        assert_matches_torch(layer, image, size)
        assert_close(prepared(image, output_size=size), layer(image, output_size=size))
    with pytest.raises(ValueError, match="requested an output size"):
        layer(x, [16, 16])


@pytest.mark.parametrize(
    ("source", "shape", "message"),
    [
        (nn.Conv3d(8, 8, 3), (1, 8, 2, 5, 5), "too small"),
        (nn.Conv3d(8, 8, 3), (1, 9, 5, 5, 5), "expected codes with 243 columns"),
        (nn.ConvTranspose2d(8, 8, 3), (8, 5), "must have 3 dimensions"),
        (nn.ConvTranspose1d(8, 8, 3, padding=4), (1, 8, 2), "too small"),
        (nn.ConvTranspose1d(8, 8, 3), (1, 8, 0), "too small"),
        (nn.ConvTranspose1d(8, 8, 3, 2, output_padding=2), (1, 8, 5), "output_padding must be"),
    ],
)
def test_bad_inputs_raise(source, shape, message):
    with pytest.raises(RuntimeError, match=message):
        quantized(source, "int8", None)(torch.randn(shape))


@pytest.mark.parametrize(
    ("source", "rounds"),
    [
        (nn.ConvTranspose1d(64, 32, 4, 2), True),
        (nn.ConvTranspose1d(64, 1, 16, 8), False),
        (nn.ConvTranspose1d(1, 64, 16, 8), False),
        (nn.ConvTranspose2d(64, 64, 4, 2, groups=64), False),
        (nn.Conv3d(3, 16, 3), True),
        (nn.Conv3d(16, 16, 3, groups=16), False),
    ],
    ids=str,
)
def test_recordings_and_depthwise_layers_keep_their_input_floating(source, rounds):
    x = torch.randn(1, source.in_channels, *[6] * len(source.kernel_size))
    layer = quantized(source, "int8-static", x)
    error = (layer(x) - torchq.dequantize_model(copy.deepcopy(layer))(x)).abs().max()
    assert bool(error > 1e-4) == rounds


@pytest.mark.parametrize("source", [nn.Conv3d(8, 8, 2), nn.ConvTranspose3d(8, 8, 2)], ids=str)
@pytest.mark.parametrize("recipe", ["int8", "int8-static"])
@pytest.mark.parametrize("extent", [1, 2, 4])
def test_a_nan_spoils_no_other_sample(source, recipe, extent):
    x = torch.randn(5, 8, *[max(extent, 1 + (type(source) is nn.Conv3d))] * 3)
    layer = quantized(source, recipe, x)
    expected = layer(x)
    x[1, 0, 0, 0, 0] = torch.nan
    actual = layer(x)
    assert actual[1].isnan().all()
    assert_same_bits(actual[[0, 2, 3, 4]], expected[[0, 2, 3, 4]])


@pytest.mark.parametrize("recipe", ["int8", "nvfp4"])
@pytest.mark.parametrize(
    "source", [nn.Conv3d(16, 8, 2, 2), nn.ConvTranspose3d(32, 16, 3, 2, 1, 1, groups=2)], ids=str
)
def test_gradients_dtypes_and_batching(source, recipe, device):
    x = torch.randn(2, source.in_channels, 4, 5, 6, device=device, requires_grad=True)
    layer = quantized(source, recipe, x).to(device)
    plain = torchq.dequantize_model(copy.deepcopy(layer))
    assert_holds(layer.weight.clone(), plain.weight)
    # Sums of small integers are the same in any order.
    grad = torch.randint_like(plain(x), -3, 4)
    assert_close(*(torch.autograd.grad(m(x), (x, m.bias), grad) for m in (layer, plain)))
    assert_close(torch.vmap(layer)(x), layer(x))
    with torch.autocast(device, torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    last = x.detach().contiguous(memory_format=torch.channels_last_3d)
    assert layer(last).stride() == plain(last).stride()
    assert_matches_torch(layer.double(), x.double())


def test_calibration_sees_the_rows_that_the_matrix_meets():
    for seed in SEEDS[:40]:
        reseed(seed)
        layer, shape = random_layer(random.Random(seed))
        if layer.groups == 1 and layer.padding != "same":
            kind, x = kind_of(layer), torch.randn(shape)
            output = layer(x)
            rows = torch.cat(list(kind.input_rows(layer, "weight", Call((x,), {}, output))))
            matrix = kind.as_matrix(layer, "weight", layer.weight)
            expected = output.movedim(1, -1).flatten(0, -2)
            assert_close(nn.functional.linear(rows, matrix, layer.bias), expected)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv3d(4, 32, 3, 2, 1, padding_mode="replicate")
        self.norm = nn.BatchNorm3d(32)
        self.volume = nn.ConvTranspose3d(32, 32, 3, 2, 1)
        self.picture = nn.ConvTranspose2d(32, 32, 4, 2, 1, groups=2, bias=False)
        self.line = nn.ConvTranspose1d(32, 2, 5, 3, output_padding=1, dilation=2)
        self.eval()

    def forward(self, x):
        small = self.down(x)
        volume = self.volume(self.norm(small), output_size=[x.size(2), x.size(3), x.size(4)])
        return self.line(self.picture(volume[:, :, 0]).flatten(2))


def example(batch=2, extent=8):
    return torch.randn(batch, 4, 5, extent, extent + 1)


def assert_near(actual, expected, within):
    """A last bit's difference can move a later layer's input by a whole step."""
    assert actual.shape == expected.shape
    assert (actual - expected).norm() < within * expected.norm()


ANY_SIZES = [dict.fromkeys([0, 3, 4], Dim.DYNAMIC)]


@pytest.mark.parametrize("source", [nn.Conv3d(4, 16, 3), nn.ConvTranspose2d(32, 8, 4, 2)], ids=str)
def test_calibration_lowers_the_error(source):
    # The channels move together, which is what calibration can make use of.
    shape = 4, source.in_channels, *[9] * len(source.kernel_size)
    x = torch.randn(4, 1, *shape[2:]) * torch.randn(shape[1], *[1] * len(shape[2:]))
    x = x.cumsum(-1) + 0.05 * torch.randn(shape)
    blind, calibrated = (
        torchq.quantize_model(copy.deepcopy(source), "int4", calibration=each)
        for each in (None, [x])
    )
    assert (calibrated(x) - source(x)).norm() < 0.6 * (blind(x) - source(x)).norm()


@pytest.mark.parametrize("recipe", ["int8-static", "int4"])
def test_checkpoints(tmp_path, recipe):
    x = example()
    model, other = quantized(Model(), recipe, x), quantized(Model(), recipe, x)
    torchq.save(model, tmp_path / "model.safetensors")
    other.load_state_dict(model.state_dict())
    loaded = torchq.load(Model(), tmp_path / "model.safetensors")
    for each in (other, loaded, pickle.loads(pickle.dumps(model))):
        assert_same_bits(each(x), model(x))
    assert "picture" in str(torchq.report(loaded, Model(), [x]))
    assert torchq.dequantize_model(loaded).state_dict().keys() == Model().state_dict().keys()


@pytest.mark.filterwarnings("ignore:torchq")
def test_a_weight_that_is_tied_to_a_plain_convolution_stays_floating():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ConvTranspose2d(8, 8, 3))
    model[1].weight = model[0].weight
    assert list(map(type, torchq.quantize_model(model))) == [nn.Conv2d, nn.ConvTranspose2d]


CAPTURES = captures(ANY_SIZES)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("capture", conversions(CAPTURES))
def test_captured_models_take_other_sizes(capture):
    model = quantized(Model(), "int4", None)
    captured = capture(model, example())
    for x in (example(), example(batch=3, extent=11)):
        assert_near(captured(x), model(x), 1e-3)


@pytest.mark.parametrize("recipe", ["int8-static", "int4", "nf4"])
def test_training_rounds_as_the_converted_model_does(recipe):
    model, x = torchq.prepare_qat(Model(), recipe), example()
    assert type(model.volume) is torchq.nn.qat.ConvTranspose3d
    model.train()(x)
    trained = model.eval()(x)
    plain = torchq.dequantize_model(torchq.convert(copy.deepcopy(model)))
    grad = torch.randn_like(trained)
    for output in (trained, plain(x)):
        output.backward(grad)
    for name in ("down", "volume", "picture", "line"):
        actual, expected = (m.get_submodule(name).weight.grad for m in (model, plain))
        # A weight that its block clips has no gradient.
        assert actual.count_nonzero() > 0.8 * expected.count_nonzero()
        assert_near(actual, expected * (actual != 0), 0.15)
    assert_near(torchq.convert(model)(x), trained, 1e-3)
    assert type(model.norm) is nn.BatchNorm3d


@pytest.mark.torchscript
def test_a_prepared_model_scripts():
    model, x = torchq.prepare_qat(Model()), example()
    assert_close(CAPTURES["script"](model, x)(x), model(x))


@pytest.mark.parametrize(("recipe", "target"), [("int8-static", None), ("int4", "onnxruntime")])
def test_onnx_stores_the_codes(tmp_path, recipe, target):
    import onnx

    onnxruntime = pytest.importorskip("onnxruntime")

    model, path = quantized(Model(), recipe, example()), tmp_path / "model.onnx"
    torchq.onnx.export(model, example(), path, target, dynamic_shapes=ANY_SIZES)
    onnx.checker.check_model(path, full_check=True)
    stored = sum(len(each.raw_data) for each in onnx.load(path).graph.initializer)
    assert stored < sum(p.nbytes for p in Model().parameters()) / 2
    session = onnxruntime.InferenceSession(path)
    for x in (example(), example(batch=3, extent=11)):
        assert_near(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x), 2e-3)

"""torchq.nn's layers: their values, their bytes, and what Modules have done to them."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, conversions
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

RECIPES = ["int8", "int4", "fp8", Recipe(Weights("nvfp4"), embeddings=Weights("int3", 8))]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=[*RECIPES[:3], "others"])


class Network(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.embedding = torchq.nn.Embedding.from_float(nn.Embedding(11, 70), recipe)
        self.hidden = torchq.nn.Linear.from_float(nn.Linear(70, 70), recipe)
        self.head = torchq.nn.Linear(self.embedding.matrix)

    def forward(self, tokens):
        return self.head(self.hidden(self.embedding(tokens)) + self.hidden.weight[0])


def tokens(rows=3, device="cpu"):
    return torch.randint(11, (rows, 2), device=device)


def held_bytes(module):
    storages = {
        t.data_ptr(): t.untyped_storage().nbytes()
        for t in [*module.parameters(), *module.buffers()]
    }
    return sum(storages.values())


@pytest.mark.parametrize(
    ("recipe", "block", "error"), [("int8", 64, 0.01), ("int4", 32, 0.08), ("fp8", None, 0.04)]
)
def test_a_preset_computes_what_it_says(device, recipe, block, error):
    source, x = nn.Linear(200, 50, device=device), torch.randn(9, 200, device=device)
    layer = torchq.nn.Linear.from_float(source, recipe)
    used = torchq.fake_quantize(x, block_size=block) if block and device == "cpu" else x
    torch.testing.assert_close(layer(x), F.linear(used, layer.weight.dequantize(), source.bias))
    assert (layer(x) - source(x)).norm() < error * source(x).norm()


def test_a_calibrated_scale_survives_a_cast(device):
    weight, x = torchq.quantize(torch.randn(4, 64), axis=0), torch.randn(3, 64, device=device)
    inputs = dict.fromkeys(("cpu_activations", "cuda_activations"), Activations())
    layer = torchq.nn.Linear(weight, **inputs, input_scale=0.0123).to(device).bfloat16().float()
    expected = F.linear(torchq.fake_quantize(x, 0.0123), weight.dequantize().to(device))
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize(("recipe", "bits"), [("int8", 8), ("int4", 5), ("fp8", 8)])
def test_a_layer_holds_only_its_quantized_bytes_after_it_has_run(recipe, bits):
    def tensors():
        gc.collect()
        return {id(t): t for t in gc.get_objects() if type(t) in (torch.Tensor, nn.Parameter)}

    before = tensors()
    layer = torchq.nn.Linear.from_float(nn.Linear(512, 256, bias=False), recipe)
    for rows in (1, 100):
        layer(torch.randn(rows, 512, requires_grad=True)).sum().backward()
    held = sum(t.untyped_storage().nbytes() for key, t in tensors().items() if key not in before)
    assert held == layer.weight.nbytes <= 1.01 * 512 * 256 * bits / 8


def test_a_view_is_stored_compactly_and_in_rows():
    whole = torchq.quantize(torch.randn(64, 64), qtype="int4", block_size=[8, 32])
    for view in (whole[:8], whole.t()):
        layer = torchq.nn.Linear(view)
        assert held_bytes(layer) == view.nbytes
        assert_same_bits(layer.weight.dequantize(), view.dequantize())


@each_recipe
@pytest.mark.parametrize(
    "cast", [nn.Module.half, lambda m: m.to(torch.float16), lambda m: m.type(torch.float16)]
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_cast_changes_the_dtype_and_not_the_precision(device, recipe, cast, mode):
    model = Network(recipe)
    before = copy.deepcopy(model.hidden.matrix.state_dict())
    with mode():
        cast(model.to(device))
        assert model(tokens(device=device)).dtype == model.hidden.weight.dtype == torch.float16
    assert model.head.matrix is model.embedding.matrix
    for name, part in model.hidden.matrix.state_dict().items():
        assert_same_bits(part, before[name])


def reloaded(library, value, **options):
    file = io.BytesIO()
    library.save(value, file)
    file.seek(0)
    return library.load(file, **options)


@each_recipe
def test_copies_are_equal_and_tied(recipe):
    model, x = Network(recipe), tokens()
    restored, empty = Network(recipe), Network(recipe).to("meta").to_empty(device="cpu")
    for target in (restored, empty):
        target.load_state_dict(reloaded(torch, model.state_dict()))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), restored, empty):
        assert twin.head.matrix is twin.embedding.matrix is not model.head.matrix
        assert_same_bits(twin(x), model(x))
    assert model.share_memory().hidden.weight.is_shared()


def test_torch_function_sees_the_op_and_errors_stay_short():
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Marked(torch.Tensor):
        pass

    layer, x, seen = torchq.nn.Linear.from_float(nn.Linear(4, 4)), torch.randn(4), []
    with Watching():
        watched = layer(x)
    assert torch.ops.torchq.linear in seen and torch.equal(watched, layer(x))
    assert type(layer(x.as_subclass(Marked))) is Marked
    with pytest.raises(RuntimeError, match=r"\Atorchq: the weights have 4 columns.*\Z"):
        layer(x[:3])


def exported(model, x):
    shapes = [{0: torch.export.Dim("rows")}]
    return reloaded(torch.export, torch.export.export(model, (x,), dynamic_shapes=shapes)).module()


CONVERSIONS = {
    "script": lambda model, x: reloaded(torch.jit, torch.jit.script(model)),
    "trace": lambda model, x: reloaded(torch.jit, torch.jit.trace(model, x)),
    "export": exported,
    "compile": lambda model, x: torch.compile(
        model, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
}


@each_recipe
@pytest.mark.parametrize("convert", conversions(CONVERSIONS))
def test_a_converted_model_runs_and_trains_as_the_original(device, recipe, convert):
    torch.compiler.reset()
    model = Network(recipe).to(device)
    converted = convert(model, tokens(device=device))
    for rows in (3, 8):
        x, results = tokens(rows, device), []
        for each in (converted, model):
            y = each(x)
            results.append((y, torch.autograd.grad(y.sum(), list(each.parameters()))))
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_inductor_compiles_a_model(device):
    model, x = Network("int4").to(device), tokens(device=device)
    torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_onnx_keeps_the_weights_quantized(recipe, tmp_path):
    import onnx

    onnxruntime = pytest.importorskip("onnxruntime")

    model = nn.Sequential(nn.Embedding(11, 256), nn.Linear(256, 300), nn.Linear(300, 128)).eval()
    torchq.quantize_model(model, recipe)
    path = tmp_path / "model.onnx"
    torchq.onnx.export(model, tokens(), path, dynamic_shapes=[{0: "rows"}])
    onnx.checker.check_model(path, full_check=True)
    stored = sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)
    assert stored < 1.3 * held_bytes(model)
    x = tokens(5)
    actual = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})[0])
    # A last bit's difference in one layer can move the next layer's input by a step.
    assert (actual - model(x)).norm() < 1e-3 * actual.norm()


def test_an_adapter_trains_beside_a_frozen_layer(device):
    source = nn.Linear(64, 32, bias=False, device=device)
    frozen = torchq.nn.Linear.from_float(source, "int4")
    adapter, x = nn.Linear(64, 64, device=device), torch.randn(256, 64, device=device)
    target, optimizer = source(x.roll(1, 1)).detach(), torch.optim.Adam(adapter.parameters(), 0.02)
    losses = []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(F.mse_loss(frozen(adapter(x)), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.01 * losses[0]


@pytest.mark.parametrize("magnitude", [1e-9, 1e-3, 1.0, 1e6])
@pytest.mark.parametrize("block", [32, -1])
def test_offsets_span_each_block_at_any_magnitude(magnitude, block):
    source = nn.Linear(40, 8).requires_grad_(False)
    source.weight.uniform_(magnitude, 2 * magnitude)
    source.weight[0], source.weight[1] = 0, magnitude
    recipe = Recipe(Weights("uint4", block, True, torch.float16))
    weight = torchq.nn.Linear.from_float(source, recipe).weight.dequantize()
    assert not weight[0].any()
    assert (weight - source.weight).abs().max() < 1.05 * magnitude / 30


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torchq.nn.Linear(torch.ones(2, 2)), "must be a QTensor"),
        (lambda: torchq.nn.Embedding(torchq.quantize(torch.ones(2))), r"shape \[2\]"),
        (lambda: torchq.nn.Linear(torchq.quantize(torch.ones(2, 2)), input_scale=1), "activations"),
        (lambda: torchq.nn.Embedding.from_float(nn.Embedding(2, 2, max_norm=1)), "max_norm"),
        (lambda: Recipe.of("int9"), "int8, int8-static, int4"),
        (lambda: Weights("nf4", offsets=True), "offsets"),
        (lambda: Weights(block_size=0), "block_size"),
        (lambda: Weights("mxfp4", 64), "blocks of 32"),
        (lambda: Weights(scale_dtype=torch.int8), "scale_dtype"),
        (lambda: Activations("int4"), "'int8' or"),
        (lambda: Activations(static="kl"), "minmax, percentile"),
        (lambda: Activations(percentile=0.999), "from 50 to 100"),
        (lambda: Weights("mxfp4", search=True), "search is for"),
        (lambda: Recipe("int4"), "must be torchq.Weights"),
        (lambda: Recipe(Weights(), Activations(static="mse"), Activations()), "must agree"),
        (lambda: torchq.nn.Conv2d(1, 1, 1), "quantize_model"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("recipe", ["int8", "int5", "int4", "int2", "nf4", "w4a16", "rot4"])
@pytest.mark.parametrize(("columns", "given"), [(63, 64), (34, 33)])
@pytest.mark.parametrize(
    "form", conversions({"eager": lambda layer: layer, "script": lambda m: torch.jit.script(m)})
)
def test_an_input_of_another_width_is_refused_though_it_fits_the_bytes(
    recipe, columns, given, form
):
    layer = form(torchq.nn.Linear.from_float(nn.Linear(columns, 8), recipe))
    with pytest.raises((RuntimeError, torch.jit.Error), match=f"{columns} columns.* has {given}"):
        layer(torch.randn(2, given))


def test_layers_that_share_pages_are_freed_one_by_one():
    weights = [torchq.quantize(torch.randn(rows, 1000)) for rows in (1, 70, 333, 5000) * 14]
    layers = [torchq.nn.Linear(weight) for weight in weights]
    del weights[::3], layers[::3]
    weights.append(torchq.from_codes(torch.ones(70_000, 1000, dtype=torch.int8), 0.5))
    layers.append(torchq.nn.Linear(weights[-1]))
    layers[0].share_memory()
    for layer, weight in zip(layers, weights, strict=True):
        assert torch.equal(layer.matrix.codes, weight.codes)


@pytest.mark.torchscript
def test_a_scripted_layer_refuses_scales_that_a_cast_has_rounded():
    layer, x = torchq.quantize_model(torch.nn.Linear(64, 8)), torch.randn(2, 64)
    scripted = torch.jit.script(copy.deepcopy(layer))
    assert torch.equal(scripted(x), layer(x))
    with pytest.raises(torch.jit.Error, match="cast before scripting"):
        scripted.half()(x.half())


def test_a_matrix_that_was_made_in_inference_mode_trains():
    with torch.inference_mode():
        matrix = torchq.nn.Matrix(torchq.quantize(torch.randn(8, 64), axis=0))
    x = torch.randn(2, 64, requires_grad=True)
    torchq.nn.Linear(matrix)(x).sum().backward()
    torch.testing.assert_close(x.grad[0], matrix.values().sum(0))

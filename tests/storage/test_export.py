"""A quantized model runs the same, and stays small, in each of torch's formats."""

import pytest
import torch
from support import conversions
from tiny_models import quantized_mixed, relative_error, tokens

import torchq

ROWS = [{0: torch.export.Dim.DYNAMIC}]


def through_script(model, path):
    torch.jit.save(torch.jit.script(model), path)
    return torch.jit.load(path)


def through_trace(model, path):
    torch.jit.save(torch.jit.trace(model, tokens()), path)
    return torch.jit.load(path)


def through_export(model, path):
    torch.export.save(torch.export.export(model, (tokens(),), dynamic_shapes=ROWS), path)
    return torch.export.load(path).module()


def assert_small(path, model):
    assert path.stat().st_size < 1.2 * torchq.report(model).bytes_after + 200_000


@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "static"])
@pytest.mark.parametrize(
    "convert",
    conversions({"script": through_script, "trace": through_trace, "export": through_export}),
)
def test_a_file_is_small_and_gives_the_same_bits(recipe, convert, tmp_path):
    model, path = quantized_mixed(recipe, 256), tmp_path / "model.pt2"
    assert torch.equal(convert(model, path)(tokens(5)), model(tokens(5)))
    assert_small(path, model)


@pytest.mark.parametrize("table", [torchq.Weights("uint4", offsets=True), torchq.Weights("nvfp4")])
@pytest.mark.parametrize("convert", conversions({"script": through_script, "trace": through_trace}))
def test_a_tied_table_with_more_than_scales(table, convert, tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256))
    model[1].weight = model[0].weight
    torchq.quantize_model(model, torchq.Recipe(embeddings=table))
    assert torch.equal(convert(model, tmp_path / "model.pt")(tokens(5)), model(tokens(5)))


@pytest.mark.parametrize("recipe", ["int4", "static"])
def test_it_compiles_as_one_graph(device, recipe):
    torch.compiler.reset()
    model, x = quantized_mixed(recipe).to(device), tokens(device=device)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("recipe", ["int8", "int4", "static"])
def test_onnx_runtime_runs_a_small_file(recipe, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    model, path = quantized_mixed(recipe, 256), tmp_path / "model.onnx"
    x = torch.randint(10, (100, 7))
    # Optimizing would round a static convolution's result too, which test_onnx_speed.py tests.
    torchq.onnx.export(model, tokens(), path, dynamic_shapes=ROWS, optimize=recipe != "static")
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"tokens": x.numpy()})
    # A last bit's difference in one layer can move the next layer's input by a step.
    assert relative_error(torch.from_numpy(actual), model(x)) < 2e-3
    assert_small(path, model)

"""Models that accelerate has hooked give what they would without its hooks."""

import copy
import weakref
from unittest.mock import Mock

import accelerate
import pytest
import torch
from support import assert_same_bits
from tiny_models import RECIPES, Mixed, quantized_names, relative_error, tokens
from tiny_transformers import assert_same_model, build, hf, output
from torch import nn

import torchq
from torchq._integrations.transformers.device_map import DeviceMap
from torchq.transformers import TorchQConfig

pytestmark = [
    pytest.mark.xdist_group("offloading"),
    pytest.mark.filterwarnings(
        "ignore:Attempting to save a model with offloaded", "ignore:The following device_map"
    ),
]
PRELOADED = {"preload_module_classes": ["MultiheadAttention"]}
MIXED_MAP = dict.fromkeys(["embedding", "head", "gain", "norm", "plane"], "cpu")
MIXED_MAP |= dict.fromkeys(["attention", "line", "narrow"], "disk")


def only_hooked(model, folder):
    """Has the hooks that a model on several GPUs has."""
    return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)


def in_memory(model, folder):
    return accelerate.cpu_offload(model, "cpu", **PRELOADED)


def with_buffers(model, folder):
    return accelerate.cpu_offload(model, "cpu", offload_buffers=True, **PRELOADED)


def partly_on_disk(model, folder):
    return accelerate.dispatch_model(model, MIXED_MAP, offload_dir=folder / "disk", **PRELOADED)


@pytest.fixture(params=[only_hooked, in_memory, with_buffers, partly_on_disk])
def hook(request, tmp_path):
    return lambda model: request.param(copy.deepcopy(model), tmp_path)


def assert_same(actual, expected):
    assert quantized_names(actual) == quantized_names(expected)
    for _ in range(2):
        assert_same_bits(actual(tokens()), expected(tokens()))
    assert str(torchq.report(actual)) == str(torchq.report(expected))


def is_offloaded(layer):
    return layer.matrix.codes.is_meta


@pytest.mark.parametrize("recipe", ["int4", "static"])
def test_quantizing_reporting_saving_and_dequantizing(hook, recipe, tmp_path):
    source = Mixed()
    hooked, options = hook(source), {"calibration": [tokens(8)]}
    was_offloaded = hooked.narrow.weight.is_meta
    model = torchq.quantize_model(hooked, RECIPES[recipe], **options)
    expected = torchq.quantize_model(copy.deepcopy(source), RECIPES[recipe], **options)
    assert_same(model, expected)
    assert model.head.matrix is model.embedding.matrix
    assert is_offloaded(model.narrow) == was_offloaded
    reports = (
        torchq.report(model, hook(source), tokens()),
        torchq.report(expected, source, tokens()),
    )
    assert reports[0] == reports[1]

    torchq.save(model, tmp_path / "model")
    assert_same(torchq.load(Mixed(), tmp_path / "model"), expected)
    loaded = torchq.load(hook(Mixed()), tmp_path / "model")
    assert_same(loaded, expected)
    assert is_offloaded(loaded.narrow) == was_offloaded

    torchq.dequantize_model(model), torchq.dequantize_model(expected)
    assert relative_error(model(tokens()), expected(tokens())) < 1e-5
    assert not quantized_names(model) and model.narrow.weight.is_meta == was_offloaded


def test_a_model_that_lives_in_inference_mode_is_calibrated(hook):
    with torch.inference_mode():
        model = torchq.quantize_model(hook(source := Mixed()), calibration=[tokens(8)])
        assert_same(model, torchq.quantize_model(source, calibration=[tokens(8)]))


def test_calibration_runs_an_offloaded_model_no_more_often(hook):
    for model in (Mixed(), hook(Mixed())):
        model.register_forward_pre_hook(counter := Mock(return_value=None))
        torchq.quantize_model(model, calibration=[tokens(8)])
        # The first run finds any convolution whose input must stay floating.
        assert counter.call_count == 2


def test_preparing_and_converting(hook):
    source, options = Mixed(), {"fold_batch_norm": {"plane": "norm"}}
    model = torchq.prepare_qat(hook(source), "int4", **options)
    assert_same(model, torchq.prepare_qat(source, "int4", **options))
    assert_same(torchq.convert(model), torchq.convert(source))


def test_exporting_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    model, path = torchq.quantize_model(partly_on_disk(Mixed(), tmp_path)), tmp_path / "model.onnx"
    torchq.onnx.export(model, tokens(), path)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {"tokens": tokens().numpy()})
    # A last bit's difference in one layer can move the next layer's input by a step.
    assert relative_error(torch.from_numpy(actual), model(tokens())) < 2e-3
    assert is_offloaded(model.narrow)


def test_a_failure_leaves_the_hooks_working(hook):
    source = Mixed()
    model = hook(source)
    with pytest.raises(ValueError, match="matches no module"):
        torchq.quantize_model(model, skip="absent")
    assert type(model.attention) is nn.MultiheadAttention
    assert relative_error(model(tokens()), source(tokens())) < 1e-5


@pytest.mark.parametrize("removes_first", [True, False])
def test_the_hooks_can_be_removed_before_or_after(removes_first):
    source = Mixed()
    source.head.weight = nn.Parameter(torch.randn(10, 16))
    model = in_memory(copy.deepcopy(source), None)
    if not removes_first:
        torchq.quantize_model(model)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    if removes_first:
        torchq.quantize_model(model)
    assert_same(model, torchq.quantize_model(source))
    assert not any(tensor.is_meta for tensor in model.state_dict().values())


@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "static"])
@pytest.mark.parametrize("to_disk", [False, True])
def test_a_quantized_model_offloads_its_codes(recipe, to_disk, tmp_path):
    model = torchq.quantize_model(Mixed(), RECIPES[recipe], calibration=[tokens(8)])
    expected, options = copy.deepcopy(model), {"execution_device": "cpu", "offload_buffers": True}
    if to_disk:
        accelerate.disk_offload(model, tmp_path, **options)
    else:
        accelerate.cpu_offload(model, **options)
    assert_same(model, expected)
    assert all(is_offloaded(model.get_submodule(name)) for name in quantized_names(model))
    assert_same_bits(model.narrow.weight.dequantize(), expected.narrow.weight.dequantize())


def test_offloaded_codes_serve_a_compiled_model():
    expected = torchq.quantize_model(nn.Sequential(nn.Linear(8, 8, bias=False)))
    model = accelerate.cpu_offload(copy.deepcopy(expected), "cpu", offload_buffers=True)
    x = torch.randn(2, 8)
    assert_same_bits(torch.compile(model, backend="eager")(x), expected(x))


def test_a_layer_with_a_forward_of_its_own_under_the_hook_is_left():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].forward = lambda x: x
    with pytest.warns(UserWarning, match="'0': it has its own forward"):
        assert quantized_names(torchq.quantize_model(only_hooked(model, None))) == ["1"]


def test_a_tied_float_table_is_not_kept_alive_by_the_hooks(tmp_path):
    model = only_hooked(Mixed(), tmp_path)
    table = weakref.ref(model.embedding.weight)
    torchq.quantize_model(model)
    assert table() is None


def device_map(*on_disk):
    names = "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"
    return {name: "disk" if name in on_disk else "cpu" for name in (*names, "model.rotary_emb")}


MAPS = {
    "block": device_map("model.layers.1"),
    "table": device_map("model.embed_tokens", "lm_head"),
    "all": {"": "disk"},
}


@pytest.mark.parametrize("name", ["llama", "untied", "no_norm_weights"])
@pytest.mark.parametrize("devices", MAPS)
@pytest.mark.parametrize("extra", [{}, {"offload_buffers": True}, {"calibration": [tokens()]}])
def test_from_pretrained_with_a_device_map_quantizes_whole_and_saves(
    name, devices, extra, tmp_path
):
    build(name, num_hidden_layers=2).save_pretrained(tmp_path / "float")
    load, options = hf.AutoModelForCausalLM.from_pretrained, dict(extra)
    config = TorchQConfig("int4", calibration=options.pop("calibration", None))
    options |= {"device_map": MAPS[devices], "offload_folder": tmp_path / "offload"}
    expected = load(tmp_path / "float", quantization_config=config)
    model = load(tmp_path / "float", quantization_config=config, **options)
    model.save_pretrained(tmp_path / "int4")
    reloaded, problems = load(tmp_path / "int4", output_loading_info=True, **options)
    assert not any(problems.values())
    for each in (model, reloaded):
        assert_same_model(each, expected)
        layers = each.model.layers[1].mlp.up_proj, each.lm_head
        assert list(map(is_offloaded, layers)) == [devices != "table", devices != "block"]
    assert_same_model(load(tmp_path / "int4"), expected)


def test_a_model_that_was_offloaded_as_floats_is_quantized_and_dequantized(tmp_path):
    (source := build("llama", num_hidden_layers=2)).save_pretrained(tmp_path)
    model = type(source).from_pretrained(tmp_path, device_map=MAPS["block"])
    output(model)
    expected = torchq.quantize_model(copy.deepcopy(source), "int4")
    assert_same_model(torchq.quantize_model(model, "int4"), expected)
    model.dequantize().save_pretrained(tmp_path / "again")
    assert_same_model(type(source).from_pretrained(tmp_path / "again"), expected.dequantize())


def test_a_tied_table_on_disk_saves_after_it_is_dequantized_and_used(tmp_path):
    build("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    options = {"device_map": MAPS["table"], "quantization_config": TorchQConfig("nf4")}
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    with pytest.raises(ValueError, match="can't cast an offloaded model"):
        model.dequantize(torch.bfloat16)
    assert accelerate.Accelerator(cpu=True).prepare(model) is model and model.is_quantized
    expected = output(model.dequantize())
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(output(type(model).from_pretrained(tmp_path / "again")), expected)


def test_layers_that_wait_on_the_cpu_are_quantized_as_they_are_read(tmp_path, monkeypatch):
    """With a GPU, "cpu" means offloaded. Here one block is taken to be so."""
    build("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    load, config = hf.AutoModelForCausalLM.from_pretrained, TorchQConfig("int4")
    expected = load(tmp_path, quantization_config=config)
    monkeypatch.setattr(DeviceMap, "is_offloaded", lambda self, name: ".layers.1." in name)
    model = load(tmp_path, quantization_config=config, device_map=device_map())
    assert_same_model(model, expected)
    assert [is_offloaded(layer.mlp.up_proj) for layer in model.model.layers] == [False, True]


def test_a_map_is_read_as_accelerate_reads_it():
    devices = DeviceMap({"a": "cpu", "a.b": "cuda:1", "c": "disk", "d": "cuda:0"})
    assert [devices.is_offloaded(n) for n in ("a.bb", "a.b.c", "c.d")] == [True, False, True]
    assert [devices.execution_device(n).index for n in ("a", "a.b", "c", "d")] == [1, 1, 1, 0]


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_automatic_map_is_planned_by_the_quantized_size(is_saved, tmp_path):
    build("llama", num_hidden_layers=8).save_pretrained(tmp_path)
    load, options = hf.AutoModelForCausalLM.from_pretrained, {}
    expected = load(tmp_path, quantization_config=TorchQConfig("int4"))
    if is_saved:
        expected.save_pretrained(tmp_path)
    else:
        options["quantization_config"] = TorchQConfig("int4")
    size = torchq.report(expected).bytes_after
    for budget, fits in ((1.3 * size, True), (0.7 * size, False)):
        model = load(tmp_path, device_map="auto", max_memory={"cpu": int(budget)}, **options)
        assert_same_model(model, expected)
        resident = sum(t.nbytes for t in (*model.parameters(), *model.buffers()) if not t.is_meta)
        assert resident <= budget and (resident >= size) == fits

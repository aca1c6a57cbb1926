"""Layers whose weights are llama.cpp's k-quants."""

import copy
import io
import pickle

import pytest
import torch
from tiny_models import relative_error
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

# The error of Gaussian weights that llama-quantize b9222 has.
ERRORS = {"q2_k": 0.296, "q3_k": 0.151, "q4_k": 0.0713, "q5_k": 0.0361, "q6_k": 0.0177}
ERRORS |= {"iq4_xs": 0.0767, "iq4_nl": 0.0761}
each_type = pytest.mark.parametrize("qtype", ERRORS)


def recipe_of(qtype, search=True, activations=None):
    return Recipe(weights := Weights(qtype, search=search), activations, embeddings=weights)


def gaussian_layer(columns=512, rows=96):
    layer = nn.Linear(columns, rows, bias=False)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


@each_type
def test_a_search_is_as_good_as_llama_cpps_and_better_than_none(device, qtype):
    layer = gaussian_layer().to(device)
    searched, spanned = (
        relative_error(
            torchq.quantize_model(copy.deepcopy(layer), recipe_of(qtype, search)).matrix.values(),
            layer.weight,
        )
        for search in (True, False)
    )
    assert searched < 1.02 * ERRORS[qtype] and searched < spanned < 1.4 * ERRORS[qtype]


@each_type
@torch.no_grad()
def test_calibration_halves_the_squared_error_on_unseen_inputs(device, qtype):
    layer, mixing = gaussian_layer().to(device), torch.randn(24, 512, device=device)
    seen, unseen = torch.randn(2, 2048, 24, device=device) @ mixing + torch.randn(
        2, 2048, 512, device=device
    )
    plain, calibrated = (
        relative_error(
            torchq.quantize_model(copy.deepcopy(layer), recipe_of(qtype), calibration=data)(unseen),
            layer(unseen),
        )
        for data in (None, [seen])
    )
    assert calibrated < 0.7 * plain


ODD_WEIGHTS = {
    "zeros": torch.zeros_like,
    "positive constant": lambda w: 0 * w + 0.5,
    "negative constant": lambda w: 0 * w - 0.5,
    "loud block": lambda w: w * (1 + 99 * (torch.arange(512) < 32)),
    "positive": lambda w: w.abs() + 0.1,
}


@each_type
@pytest.mark.parametrize("kind", ODD_WEIGHTS)
@torch.no_grad()
def test_odd_weights_are_kept(qtype, kind):
    expected = ODD_WEIGHTS[kind](gaussian_layer(rows=6).weight)
    for calibration in (None, [torch.randn(2048, 512)]):
        (layer := gaussian_layer(rows=6)).weight.copy_(expected)
        found = torchq.quantize_model(layer, recipe_of(qtype), calibration=calibration).weight
        assert (found - expected).norm() < 1.2 * ERRORS[qtype] * expected.norm() + 1e-5


@pytest.mark.parametrize("magnitude", [1e-9, 1e9])
def test_weights_beyond_float16s_range_are_refused(magnitude):
    (layer := gaussian_layer()).weight.data *= magnitude
    with pytest.raises(ValueError, match="float16 factors, which can't serve"):
        torchq.quantize_model(layer, recipe_of("q4_k"))


def test_layers_that_cannot_have_them_get_types_that_gguf_holds_too():
    model = nn.Sequential(nn.Linear(256, 96), nn.Linear(96, 8), nn.Conv1d(256, 8, 1))
    with pytest.raises(ValueError, match="rows of 96 are no multiple of 256"):
        torchq.quantize_model(model, overrides={"1": Weights("q4_k")})
    with pytest.raises(ValueError, match="q3_k weights can't be trained"):
        torchq.prepare_qat(model, recipe_of("q3_k"))
    torchq.quantize_model(model, recipe_of("q3_k"))
    assert [layer.matrix.qtype for layer in model] == ["q3_k", "uint4", "uint4"]


def small_model(qtype):
    model = nn.Sequential(nn.Embedding(20, 256), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 5))
    return model.eval(), recipe_of(qtype, activations=Activations(block_size=32))


@each_type
def test_a_weight_acts_as_its_values(qtype):
    weight = torchq.quantize_model(*small_model(qtype))[1].weight
    values = weight.dequantize()
    for use in (
        torch.t,
        torch.abs,
        torch.max,
        lambda x: x[3:9, 5:],
        lambda x: x @ x.T,
        torch.clone,
    ):
        torch.testing.assert_close(use(weight) + 0, use(values))
    if qtype[0] == "q":
        size = 256 // weight.scale.shape[1]
        offset = 0 if weight.offset is None else weight.offset.repeat_interleave(size, 1)
        assert torch.equal(
            weight.int_repr() * weight.scale.repeat_interleave(size, 1) + offset, values
        )


@each_type
@torch.no_grad()
def test_it_is_saved_fused_and_exported(qtype, tmp_path):
    (model, recipe), x = small_model(qtype), torch.tensor([[3, 19, 0]])
    empty = copy.deepcopy(model)
    expected = torchq.quantize_model(model, recipe)(x)
    torchq.save(model, path := tmp_path / "model.safetensors")
    torch.export.save(torch.export.export(model, (x,)), program := io.BytesIO())
    program.seek(0)
    copies = (
        torchq.load(empty, path),
        pickle.loads(pickle.dumps(model)),
        torch.export.load(program).module(),
    )
    assert all(torch.equal(each(x), expected) for each in copies)
    assert torch.equal(pickle.loads(pickle.dumps(model[1].weight)), model[1].weight)
    assert relative_error(torchq.fuse(model)(x), expected) < 1e-5
    assert relative_error(copy.deepcopy(model).bfloat16()(x).float(), expected) < 0.03


@pytest.mark.parametrize("qtype", ["q4_k", "q6_k", "iq4_xs"])
@pytest.mark.parametrize("target", [None, "onnxruntime"])
@torch.no_grad()
def test_onnx_gets_a_scale_for_each_block(qtype, target, tmp_path):
    model, x = torchq.quantize_model(*small_model(qtype)), torch.tensor([[3, 19, 0]])
    torchq.onnx.export(model, x, path := tmp_path / "model.onnx", target=target)
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert relative_error(torch.tensor(found), model(x)) < 0.02 and model[1].matrix.qtype == qtype


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize("columns", [512, 100])
@torch.no_grad()
def test_a_search_lowers_nvfp4s_error_too(device, calibrates, columns):
    layer, x = gaussian_layer(columns).to(device), torch.randn(4096, columns, device=device)
    x *= torch.rand(columns, device=device)
    searched, spanned = (
        torchq.quantize_model(
            copy.deepcopy(layer),
            recipe_of("nvfp4", search),
            calibration=[x] if calibrates else None,
        )
        for search in (True, False)
    )
    assert relative_error(searched(x), layer(x)) < 0.9 * relative_error(spanned(x), layer(x))

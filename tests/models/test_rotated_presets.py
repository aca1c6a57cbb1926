"""The presets rot2 to rot6, in models and through the tools that take the other presets."""

import copy
import io
import os

import pytest
import rotated_reference as reference
import torch
from rotated_reference import ROTATED
from support import assert_same_bits, captures, conversions
from tiny_models import LanguageModel, Mixed, relative_error, tokens
from torch import nn

import torchq
from torchq import Recipe, Weights

# The mean squared error of the best quantizer that rounds each normal value alone (Max, 1960).
LLOYD_MAX = {"rot2": 0.1175, "rot3": 0.03454, "rot4": 0.009497, "rot5": 0.002499, "rot6": 0.000644}


def layer_with(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def decoded(weight, recipe, *batches):
    layer = torchq.quantize_model(layer_with(weight), recipe, calibration=batches or None)
    return layer.weight.dequantize()


@pytest.mark.parametrize("recipe", ROTATED)
def test_a_preset_beats_any_rounding_of_single_weights_for_a_tenth_of_a_bit(device, recipe):
    w = torch.randn(384, 576, device=device)
    matrix = torchq.quantize_model(layer_with(w), recipe).weight
    assert matrix.qtype == recipe and 8 * matrix.nbytes / w.numel() < int(recipe[-1]) + 0.1
    assert relative_error(matrix.dequantize(), w) ** 2 < 0.75 * LLOYD_MAX[recipe]


@pytest.mark.parametrize("columns", [64, 100, 127, 576, 1000])
def test_outliers_and_a_mean_cost_little(columns):
    w = torch.distributions.StudentT(3).sample([64, columns]) + 1
    w[:, [1, columns // 2, -1]] *= 10
    assert relative_error(decoded(w, "rot4"), w) ** 2 < LLOYD_MAX["rot4"]


@pytest.mark.parametrize("magnitude", [1e-30, 1e-9, 1.0, 1e25])
@pytest.mark.parametrize("columns", [1, 2, 3, 33])
def test_flat_rows_of_any_width_and_magnitude_are_kept(columns, magnitude):
    w = torch.zeros(4, columns, dtype=torch.float64)
    w[1], w[2], w[3, 0] = 1, -1, 1
    found = decoded((w * magnitude).float(), "rot6").double() / magnitude
    assert not found[0].any() and (found - w).abs().max() < 0.1


@pytest.mark.parametrize("recipe", ROTATED)
@pytest.mark.parametrize("columns", [70, 300])
def test_calibration_lowers_the_error_on_unseen_inputs(device, recipe, columns):
    mixing = torch.randn(columns // 8, columns) * torch.randn(columns).exp()
    x = (torch.randn(3000, len(mixing)) @ mixing + 0.2 * torch.randn(3000, columns)).to(device)
    w, (seen, unseen) = torch.randn(24, columns, device=device), x.chunk(2)
    blind, fitted = (
        relative_error(unseen @ decoded(w, recipe, *batches).T, unseen @ w.T)
        for batches in ([], [seen])
    )
    assert fitted < 0.5 * blind


@pytest.mark.parametrize("x", [torch.zeros(4, 64), torch.ones(1, 64), torch.eye(64)[:2] * 1e-22])
def test_poor_batches_do_little_harm(x):
    w = torch.randn(16, 64)
    assert relative_error(decoded(w, "rot4", x), w) < 0.15


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("calibration", [None, [tokens(8)]])
def test_tables_and_heads_are_rotated_too(device, tied, calibration):
    source, x = LanguageModel(tied).to(device), tokens(device=device)
    batches = calibration and [each.to(device) for each in calibration]
    model = torchq.quantize_model(copy.deepcopy(source), "rot5", calibration=batches)
    assert {m.qtype for m in model.modules() if isinstance(m, torchq.nn.Matrix)} == {"rot5"}
    assert (model.head.matrix is model.embedding.matrix) == tied
    assert relative_error(model(x), source(x)) < 0.1
    assert relative_error(torchq.dequantize_model(copy.deepcopy(model))(x), model(x)) < 0.02


def test_other_kinds_of_layer_get_blocks_of_the_same_width():
    source = Mixed(64)
    model = torchq.quantize_model(copy.deepcopy(source), "rot4")
    assert model.narrow.weight.qtype == "rot4" and model.line.matrix.qtype == "uint4"
    assert relative_error(model(tokens()), source(tokens())) < 0.25
    schemes = [row.scheme for row in torchq.report(model).rows]
    assert "rot4 per channel, input int8 per row" in schemes
    with pytest.raises(ValueError, match="'line' can't have rotated weights"):
        torchq.quantize_model(source, overrides={"line": Weights("int4", rotate=True)})


def test_a_weight_acts_as_its_values():
    weight = torchq.quantize_model(nn.Linear(48, 6), "rot3").weight
    values = reference.decoded(weight._stored.codes, weight.scale, weight.tensor_scale, "rot3")
    x = torch.randn(5, 48)
    uses = [
        lambda w: w.t(),
        lambda w: w[2:4, ::3],
        lambda w: w[torch.tensor([5, 0])],
        lambda w: w.reshape(4, -1),
        lambda w: torch.cat([w, w]),
        lambda w: w.clone().detach(),
        lambda w: w.contiguous().double(),
        lambda w: w[None].expand(2, -1, -1),
        lambda w: x @ w.T,
        lambda w: x[:, :6] @ w,
        lambda w: nn.functional.linear(x, w),
        lambda w: nn.functional.embedding(torch.tensor([1]), w),
        lambda w: (-2 * w).sum(0),
        copy.deepcopy,
    ]
    for use in uses:
        assert relative_error(use(weight) + 0, use(values.float())) < 1e-5


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w.qscheme(),
        lambda w: w.q_per_channel_scales(),
        lambda w: w.q_per_channel_zero_points(),
        lambda w: w.quantizer,
        lambda w: w.clone().copy_(w.dequantize()),
    ],
)
def test_a_weight_does_not_pass_for_codes_times_scales(use):
    with pytest.raises(RuntimeError, match="can't describe rot4"):
        use(torchq.quantize_model(nn.Linear(48, 6), "rot4").weight)


@pytest.mark.parametrize("recipe", ROTATED)
def test_it_is_saved_in_every_way(tmp_path, recipe):
    model = torchq.quantize_model(LanguageModel(), recipe)
    torchq.save(model, tmp_path / "model.safetensors")
    torch.save((model, model.head.weight), file := io.BytesIO())
    pickled, weight = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    other = torchq.quantize_model(LanguageModel(), recipe)
    other.load_state_dict(model.state_dict())
    for each in torchq.load(LanguageModel(), tmp_path / "model.safetensors"), pickled, other:
        assert_same_bits(each(tokens()), model(tokens()))
    assert_same_bits(weight.dequantize(), model.head.weight.dequantize())


@pytest.mark.parametrize("capture", conversions(captures([{0: torch.export.Dim.DYNAMIC}])))
@torch.no_grad()
def test_it_is_captured_in_every_way(capture):
    model = torchq.quantize_model(LanguageModel(), "rot4").eval()
    captured = capture(model, tokens())
    for rows in (2, 5):
        assert relative_error(captured(tokens(rows)), model(tokens(rows))) < 0.01


def test_one_loud_row_does_not_spoil_the_others():
    w = torch.randn(256, 256) / 16
    w[0, :8] = 50
    assert relative_error(decoded(w, "rot4")[1:], w[1:]) < 0.085


@pytest.mark.parametrize("columns", [896, 1000])
def test_rows_that_fill_only_half_of_the_width_are_mixed_with_the_other_half(columns):
    w = torch.block_diag(*torch.randn(2, 64, columns // 2))
    assert relative_error(decoded(w, "rot4"), w) < 0.085


def test_max_bytes_chooses_among_rotated_widths(tmp_path):
    source = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    x, path, errors = torch.randn(600, 256), tmp_path / "model.safetensors", []
    for most in (100_000, 125_000, 155_000):
        model = torchq.quantize_model(
            copy.deepcopy(source), "rot4", calibration=[x], max_bytes=most
        )
        torchq.save(model, path)
        assert most - 12_000 < os.path.getsize(path) <= most
        assert {layer.weight.qtype for layer in model} <= set(ROTATED)
        errors.append(relative_error(model(x), source(x)))
    assert errors[0] > 1.3 * errors[1] > 1.3**2 * errors[2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Weights("int8", rotate=True), "2 to 6 bits"),
        (lambda: Weights("nf4", rotate=True), "2 to 6 bits"),
        (lambda: Weights("int4", 32, rotate=True), "no block_size"),
        (lambda: torchq.prepare_qat(LanguageModel(), "rot4"), "such as 'int4'"),
        (lambda: decoded(torch.full((2, 2), 1e35), "rot4"), "too large to rotate"),
        (lambda: decoded(torch.full((2, 2), 6e4).half(), "rot4"), "rotate in torch.float16"),
    ],
)
def test_what_cannot_be_rotated_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_weights_with_rotate_are_the_preset_with_a_floating_input():
    w = torch.randn(8, 64)
    assert_same_bits(decoded(w, Recipe(Weights("int4", rotate=True))), decoded(w, "rot4"))


def test_onnx_refuses_and_names_a_recipe(tmp_path):
    from torchq.onnx import export

    model = torchq.quantize_model(LanguageModel(), "rot4")
    with pytest.raises(ValueError, match=r"ONNX can't hold 'embedding', which is rot4.*'int4'"):
        export(model, (tokens(),), tmp_path / "model.onnx")
    with pytest.raises(NotImplementedError, match=r"rot4.*'int4'"):
        export(torch.export.export(model, (tokens(),)), (), tmp_path / "model.onnx")

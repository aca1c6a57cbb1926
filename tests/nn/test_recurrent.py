"""Recurrent layers and cells compute what torch's do on the decoded weights."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits
from tiny_models import RECIPES, relative_error
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import torchq
from torchq import Activations, Recipe, Weights
from torchq._torch_internals import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

EXACT = replace(Recipe.of("int8"), cpu_activations=None)
LAYERS = {
    "lstm": lambda **options: nn.LSTM(20, 36, **options),
    "projected": lambda **options: nn.LSTM(20, 36, proj_size=13, **options),
    "gru": lambda **options: nn.GRU(20, 36, **options),
    "tanh": lambda **options: nn.RNN(20, 36, **options),
    "relu": lambda **options: nn.RNN(20, 36, nonlinearity="relu", **options),
}
CELLS = {
    "lstm": lambda: nn.LSTMCell(20, 36),
    "gru": lambda: nn.GRUCell(20, 36, bias=False),
    "tanh": lambda: nn.RNNCell(20, 36),
    "relu": lambda: nn.RNNCell(20, 36, nonlinearity="relu"),
}
DEEP = {"num_layers": 2, "bidirectional": True}


def pair(source, recipe=EXACT, **options):
    """Returns a quantized copy of the layer, and torch's own with the same weights."""
    layer = torchq.quantize_model(copy.deepcopy(source), recipe, **options)
    return layer, torchq.dequantize_model(copy.deepcopy(layer))


def random_state(layer, *batch):
    count = [layer.num_layers * (1 + layer.bidirectional)] if hasattr(layer, "num_layers") else []
    hidden = torch.randn(*count, *batch, getattr(layer, "proj_size", 0) or layer.hidden_size)
    has_cell = isinstance(layer, nn.LSTM | nn.LSTMCell)
    return (hidden, torch.randn(*count, *batch, layer.hidden_size)) if has_cell else hidden


def packed(*lengths):
    return pack_sequence([torch.randn(length, 20) for length in lengths], enforce_sorted=False)


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(
        tree_leaves(actual), tree_leaves(expected), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("options", [{"bias": False}, DEEP | {"batch_first": True}])
@torch.no_grad()
def test_each_form_of_input_and_state(name, options, kernels):
    layer, reference = pair(LAYERS[name](**options))
    layer.to(kernels)
    for x, state in [
        (torch.randn(5, 70, 20), None),
        (torch.randn(5, 70, 20), random_state(layer, 5 if layer.batch_first else 70)),
        (torch.randn(150, 20), random_state(layer)),
        (packed(3, 9, 1, 9, 4), None),
        (packed(3, 9, 1, 9, 4), random_state(layer, 5)),
    ]:
        given = tree_map_only(torch.Tensor, lambda each: each.to(kernels), state)
        actual, expected = layer(x.to(kernels), given), reference(x, state)
        assert type(actual[0]) is type(expected[0])
        assert_close([t if t is None else t.cpu() for t in tree_leaves(actual)], expected)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("batch", [(), (1,), (6,), (0,)])
def test_cells(name, batch):
    cell, reference = pair(CELLS[name]())
    x, state = torch.randn(*batch, 20), random_state(cell, *batch)
    assert_close(cell(x), reference(x))
    assert_close(cell(x, hx=state), reference(x, state))


def stepped(layer, x):
    """Defines a GRU whose products are those of quantized linear layers."""
    scheme, hidden, outputs = layer._cpu_input, x.new_zeros(x.shape[1], layer.hidden_size), []
    for step in layer.weight_ih_l0_matrix._multiply(x, layer.bias_ih_l0, scheme):
        a = step.chunk(3, 1)
        by_rows = scheme and scheme._replace(block_size=-1)
        b = layer.weight_hh_l0_matrix._multiply(hidden, layer.bias_hh_l0, by_rows).chunk(3, 1)
        keep = (a[1] + b[1]).sigmoid()
        hidden = (1 - keep) * (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh() + keep * hidden
        outputs.append(hidden)
    return torch.stack(outputs)


ODD_RECIPES = {
    "whole rows": Recipe(cpu_activations=Activations(block_size=-1)),
    "no kernel": Recipe(Weights("int7", 24), Activations(block_size=24)),
    "many rows": Recipe(cpu_activations=Activations(min_rows=12)),
}


@pytest.mark.parametrize("recipe", RECIPES | ODD_RECIPES)
@pytest.mark.parametrize("batch", [1, 11])
@torch.no_grad()
def test_each_recipe_rounds_as_a_linear_layer_does(recipe, batch, kernels):
    layer = torchq.quantize_model(nn.GRU(64, 160), (RECIPES | ODD_RECIPES)[recipe])
    x = torch.randn(16, batch, 64)
    # Inputs that stayed floating would differ by 1e-3 or more.
    assert relative_error(layer(x)[0], stepped(layer, x)) < 4e-4


@pytest.mark.parametrize("name", ["projected", "gru"])
@torch.no_grad()
def test_packed_weights_serve_sequences_that_end_early(name, kernels):
    layer, reference = pair(LAYERS[name](**DEEP), "int8")
    x, state = packed(12, 30, 2, 30, 29, 17, 80, 75, 70, 66), random_state(layer, 10)
    assert_close(layer(x, state), reference(x, state), 0.03)


@torch.no_grad()
def test_threads_change_no_bit_and_a_nan_stays_in_its_sequence():
    layer, x = torchq.quantize_model(nn.LSTM(32, 256)), torch.randn(20, 9, 32)
    torch.set_num_threads(1)
    alone = layer(x)[0]
    torch.set_num_threads(3)
    x[5, 2, 7] = torch.nan
    output = layer(x)[0]
    assert output[5:, 2].isnan().all()
    output[5:, 2] = alone[5:, 2]
    assert_same_bits(output, alone)


@pytest.mark.parametrize("size", [1e-4, 1e-2, 0.2, 3, 1e30])
def test_the_activations_keep_their_precision_at_any_size(size, kernels):
    cell = nn.RNNCell(64, 64, bias=False)
    nn.init.eye_(cell.weight_ih)
    x = size * torch.linspace(-1, 1, 64)
    actual = torchq.quantize_model(cell, EXACT).to(kernels)(x.to(kernels)).cpu()
    torch.testing.assert_close(actual, x.tanh(), rtol=3e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_and_autocast(dtype):
    layer, reference = pair(LAYERS["projected"](**DEEP))
    x = torch.randn(6, 2, 20)
    if dtype != torch.float64:
        with torch.autocast("cpu", dtype):
            assert relative_error(layer(x)[0].float(), reference(x)[0]) < 0.02
    output, states = layer.to(dtype)(x.to(dtype))
    assert {each.dtype for each in (output, *states)} == {dtype}
    assert relative_error(output.float(), reference(x)[0]) < 0.02


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_reach_the_input_the_state_and_the_biases(name):
    layer, reference = pair(LAYERS[name](**DEEP))
    x, state = packed(2, 4, 3), random_state(layer, 3)
    given = [each.requires_grad_() for each in (x.data, *tree_leaves(state))]

    def gradients(module):
        output, final = module(x, state)
        loss = output.data.square().sum() + tree_leaves(final)[-1].sum()
        return torch.autograd.grad(loss, [*given, module.bias_hh_l0, module.bias_ih_l1_reverse])

    assert_close(gradients(layer), gradients(reference), 2e-4)


def test_second_and_forward_derivatives_and_torch_func():
    layer, reference = (each.double() for each in pair(nn.LSTM(3, 2)))
    x = torch.randn(3, 2, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: layer(x)[0], x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x)
    expected = torch.autograd.grad(reference(x)[0].sum(), x)[0]
    each = torch.vmap(torch.func.grad(lambda one: layer(one)[0].sum()), 1, 1)(x)
    assert_close(each, expected)


def test_dropout_applies_between_layers_in_training_alone():
    layer, x = torchq.quantize_model(nn.GRU(20, 36, 2, dropout=0.5)), torch.randn(4, 20)
    first, second = layer(x)[1], layer(x)[1]
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    assert torch.equal(layer.eval()(x)[1], layer(x)[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(20),), "2 or 3 dimensions"),
        ((torch.ones(3, 2, 21),), "20 features"),
        ((torch.ones(0, 2, 20),), "at least one step"),
        ((torch.ones(3, 2, 20), torch.ones(1, 3, 36)), r"shape \[1, 2, 36\]"),
        ((torch.ones(3, 20), torch.ones(1, 1, 36)), r"shape \[1, 36\]"),
        ((torch.ones(3, 20, dtype=torch.int64),), "x must be"),
        ((PackedSequence(torch.ones(3, 20), torch.tensor([2, 2])),), "add up to the input's 3"),
        ((PackedSequence(torch.ones(3, 20), torch.tensor([1, 2])),), "batch_sizes must fall"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=f"torchq: .*{message}"):
        torchq.quantize_model(LAYERS["gru"]())(*arguments)


class Tagger(nn.Module):
    def __init__(self, name="projected"):
        super().__init__()
        self.layer = LAYERS[name](**DEEP)
        self.cell = nn.LSTMCell(20, 36)

    def forward(self, x):
        order = torch.nn.utils.rnn.pack_padded_sequence(x, torch.tensor([4, 2]))
        tags = self.layer(x)[0].sum(0).sum(1) + self.layer(order)[0].data.sum()
        return tags + self.cell(x[0])[1].sum(1)


@pytest.mark.torchscript
@pytest.mark.parametrize("name", ["projected", "gru"])
@pytest.mark.parametrize("change", [torchq.quantize_model, torchq.prepare_qat])
def test_torchscript(name, change):
    model, x, file = change(Tagger(name), "int4"), torch.randn(4, 2, 20), io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    assert_same_bits(torch.jit.load(file)(x), model(x))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_layer_without_biases_is_scripted_and_traced_alone():
    layer, x = torchq.quantize_model(LAYERS["gru"](bias=False)), torch.randn(4, 2, 20)
    assert_close(torch.jit.script(nn.Sequential(layer))(x), layer(x), 0)
    assert_close(torch.jit.trace(layer, torch.randn(7, 3, 20))(x), layer(x), 0)


def test_export_for_any_length_and_batch():
    layer, any_size = torchq.quantize_model(LAYERS["projected"](**DEEP)), torch.export.Dim.DYNAMIC
    sizes = [{0: any_size, 1: any_size}]
    program = torch.export.export(layer, (torch.randn(4, 2, 20),), dynamic_shapes=sizes)
    x = torch.randn(9, 5, 20)
    assert_close(program.module()(x), layer(x), 0)
    with torch.no_grad():
        assert_close(program.run_decompositions().module()(x), layer(x), 0)
        assert_close(torchq.fuse(layer.eval(), x)(x), layer(x), 0.02)


def test_compile_with_gradients():
    cell, x = torchq.quantize_model(CELLS["lstm"]()), torch.randn(3, 20, requires_grad=True)
    compiled = torch.compile(cell, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(each(x)[0].sum(), x) for each in (compiled, cell)))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_onnx_holds_the_decoded_layer_and_says_so():
    runtime = pytest.importorskip("onnxruntime")

    layer, reference = pair(LAYERS["lstm"]().eval(), "int4")
    x = torch.randn(4, 2, 20)
    with pytest.warns(UserWarning, match="no quantized form of LSTM"):
        program = torchq.onnx.export(layer, x, None)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    assert_close(torch.tensor(session.run(None, {"input": x.numpy()})[0]), reference(x)[0])
    assert type(layer) is torchq.nn.LSTM and relative_error(layer(x)[0], reference(x)[0]) < 0.02


def test_onnx_refuses_a_projection():
    layer = torchq.quantize_model(torch.nn.LSTM(8, 16, proj_size=4))
    with pytest.warns(UserWarning), pytest.raises(NotImplementedError, match="proj_size"):
        torchq.onnx.export(layer, torch.randn(4, 2, 8), None)
    assert type(layer) is torchq.nn.LSTM


@pytest.mark.parametrize(("saved", "side"), [(1, "here"), (3, "there")])
def test_a_checkpoint_of_another_depth_names_the_odd_weight(saved, side, tmp_path):
    torchq.save(torchq.quantize_model(torch.nn.GRU(8, 8, saved)), tmp_path / "gru")
    with pytest.raises(ValueError, match=f"'weight_hh_l.' is only {side}"):
        torchq.load(torch.nn.GRU(8, 8, 2), tmp_path / "gru")


def test_a_cell_names_the_size_that_it_takes():
    with pytest.raises(RuntimeError, match="must have 8 features, but has 9"):
        torchq.quantize_model(torch.nn.GRUCell(8, 8))(torch.randn(2, 9))


@pytest.mark.parametrize("name", LAYERS)
def test_calibration_sees_what_each_weight_meets(name):
    source = LAYERS[name](**DEEP).double()
    x, state = packed(3, 6, 2).double(), random_state(source, 3)
    state = tuple(each.double() for each in state) if isinstance(state, tuple) else state.double()
    kind = torchq.nn._kinds.kind_of(source)
    call = torchq.nn._kinds.kind.Call((x,), {"hx": state}, source(x, state))
    call.output[0].data.square().sum().backward()
    # The gradient of a weight lies in the span of the rows that it met, and there are only 11.
    for weight in kind.weight_names(source):
        (rows,) = kind.input_rows(source, weight, call)
        gradient = getattr(source, weight).grad
        assert len(rows) == 11 < gradient.shape[1]
        assert relative_error(gradient @ rows.pinverse() @ rows, gradient) < 1e-6


@pytest.mark.parametrize("make", [lambda: LAYERS["projected"](**DEEP), CELLS["lstm"]])
def test_calibration_lowers_the_error_and_the_report_shows_it(make):
    source = make()
    batches = list(torch.randn(3, 50, 3) @ torch.randn(3, 20))
    plain, calibrated = (pair(source, "int4", calibration=data)[0] for data in (None, batches))
    before, after = (torchq.report(each, source, batches[0]) for each in (plain, calibrated))
    assert 0 < after.output_error < 0.7 * before.output_error
    assert after.bytes_before == sum(p.nbytes for p in source.parameters()) > 2 * after.bytes_after


def test_it_is_saved_copied_and_restored(tmp_path):
    source, x = Tagger(), torch.randn(4, 2, 20)
    model, restored = pair(source, "int8-static")
    assert model.layer.weight_hr_l1.qtype == "int8" and len(model.layer.all_weights) == 4
    model.layer.flatten_parameters()
    with pytest.raises(RuntimeError, match="read-only"):
        model.layer.weight_hh_l0 = nn.Parameter(torch.ones(144, 13))
    torchq.save(model, tmp_path / "model.safetensors")
    torch.save(model, tmp_path / "model.pt")
    with torch.device("meta"):
        empty = Tagger()
    assert_same_bits(torchq.load(empty, tmp_path / "model.safetensors")(x), model(x))
    assert_same_bits(torch.load(tmp_path / "model.pt", weights_only=False)(x), model(x))
    assert list(restored.state_dict()) == list(source.state_dict())
    assert vars(restored.layer).keys() == vars(source.layer).keys()


@pytest.mark.parametrize("name", LAYERS)
def test_training_rounds_the_weights_that_convert_stores(name):
    model, x = torchq.prepare_qat(Tagger(name), "nf4"), torch.randn(4, 2, 20)
    model(x).sum().backward()
    assert model.layer.weight_hh_l1.grad.any() and model.cell.weight_ih.grad.any()
    expected = model.eval()(x)
    assert_close(torchq.convert(model)(x), expected, 1e-4)

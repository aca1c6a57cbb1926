"""quantize_model on small models."""

import copy
import math
import pickle
import warnings
import weakref

import pytest
import torch
from tiny_models import (
    PRESETS,
    LanguageModel,
    Mixed,
    quantized_names,
    relative_error,
    snapshot,
    tokens,
)
from torch import nn

import torchq
from torchq import Activations, Recipe, Weights

# Twice the error of each preset on Mixed, or less.
ERRORS = dict(zip(PRESETS, [0.03, 0.2, 0.8, 0.1, 0.25, 0.1, 0.3, 0.3], strict=True))


@pytest.mark.parametrize("recipe", PRESETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_each_preset_covers_every_kind_of_layer(device, recipe, dtype):
    model, x = Mixed(32).to(dtype), tokens(device=device)
    expected = model(x.cpu())
    actual = torchq.quantize_model(model, recipe).to(device)(x).cpu()
    assert [name for name, p in model.named_parameters() if p.ndim > 1] == []
    assert actual.dtype == dtype and 0 < relative_error(actual, expected) < ERRORS[recipe]


def test_the_first_override_that_matches_applies():
    overrides = {
        "attention.q_proj": "fp8",
        lambda name, module: isinstance(module, nn.Conv1d): None,
        "attention": Weights("int3", 8),
        "head": Weights("nf4"),
        "narrow": "int8",
    }
    model = torchq.quantize_model(Mixed(), "int4", overrides=overrides, skip="narrow")
    assert {name: model.get_submodule(name).weight.qtype for name in quantized_names(model)} == {
        "embedding": "nf4",
        "attention.q_proj": "float8_e4m3fn",
        **{f"attention.{name}_proj": "int3" for name in ("k", "v", "out")},
        "plane": "int8",
        "head": "nf4",
    }


def test_a_predicate_may_match_nothing_and_skipped_attention_stays_as_it_is():
    model = torchq.quantize_model(Mixed(), skip=["attention", lambda name, module: False])
    assert type(model.attention) is nn.MultiheadAttention
    assert quantized_names(model) == ["embedding", "line", "plane", "narrow", "head"]


def test_a_second_call_quantizes_what_the_first_skipped():
    model = torchq.quantize_model(Mixed(), "int4", skip="*.v_proj")
    attention = torchq.quantize_model(model, "int8").attention
    assert (attention.k_proj.weight.qtype, attention.v_proj.weight.qtype) == ("uint4", "int8")


def test_each_float_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), nn.MultiheadAttention(8, 1))
    weights, alive = [weakref.ref(p) for p in model.parameters() if p.ndim == 2][:4], []
    build = torchq.nn.Matrix.__init__

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        build(*arguments)

    monkeypatch.setattr(torchq.nn.Matrix, "__init__", counting)
    torchq.quantize_model(model)
    assert alive == [4, 3, 2, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(("recipe", "error"), [("int8", 0.02), ("int4", 0.12), ("fp8", 0.05)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_is_stored_as_an_embedding_and_keeps_its_input(device, recipe, error, tied):
    model, ids = LanguageModel(tied).to(device), torch.randint(50, (4, 9), device=device)
    expected, weight = model(ids).detach(), weakref.ref(model.head.weight)
    assert torchq.quantize_model(model, recipe) is model
    assert weight() is None
    assert quantized_names(model) == ["embedding", "blocks.0", "blocks.2", "head"]
    assert (model.head.matrix is model.embedding.matrix) == tied
    assert (model.head.weight.qtype, model.head.weight.scale.shape) == ("int8", (50, 2))
    x = torch.randn(3, 64, device=device)
    torch.testing.assert_close(model.head(x), x @ model.head.weight.dequantize().T)
    assert (model(ids) - expected).norm() < error * expected.norm()


def test_the_last_layer_is_not_taken_for_a_head():
    model = torchq.quantize_model(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2)), "int4")
    assert model[1].weight.qtype == "uint4"


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        ("blocks", ["embedding", "head"]),
        (["*.2"], ["embedding", "blocks.0", "head"]),
        (["head"], ["blocks.0", "blocks.2"]),
    ],
)
def test_skipping_a_layer_leaves_those_tied_to_it(skip, expected):
    model = torchq.quantize_model(LanguageModel(True), skip=skip)
    assert quantized_names(model) == expected


def test_hooks_modes_and_shared_modules_carry_over():
    layer, calls = nn.Linear(8, 8).eval(), []
    bias = layer.bias
    layer.register_forward_hook(lambda *arguments: calls.append(1))
    model = torchq.quantize_model(nn.Sequential(layer, layer))
    model(torch.ones(8))
    assert model[0] is model[1] and model[0].bias is bias and len(calls) == 2
    assert not any(module.training for module in model[0].modules())
    assert isinstance(torchq.quantize_model(nn.Linear(2, 2)), torchq.nn.Linear)


def test_layers_that_do_more_than_ours_are_left_with_a_warning():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * x @ self.weight.T

    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    layers = Doubling(4, 4), normed, nn.Embedding(4, 4, max_norm=1), nn.LazyLinear(4)
    with pytest.warns(UserWarning, match="no layer"):
        assert quantized_names(torchq.quantize_model(nn.Sequential(*layers))) == []


@pytest.mark.parametrize("name", ["__call__", "from_float", "matrix"])
def test_a_subclass_that_would_lose_something_is_left(name):
    kinds = type("Adding", (nn.Linear,), {name: print}), type("Plain", (nn.Linear,), {})
    model = torchq.quantize_model(nn.ModuleList(kind(4, 4) for kind in kinds))
    assert [row.reason for row in torchq.report(model).rows] == [f"it has its own {name}", None]


def test_a_model_that_stays_mostly_floating_says_so():
    with pytest.warns(UserWarning, match="most of .* '1': no recipe covers Bilinear"):
        torchq.quantize_model(nn.Sequential(nn.Linear(8, 8), nn.Bilinear(8, 8, 8)))


@pytest.mark.parametrize("change", [torchq.quantize_model, torchq.prepare_qat])
def test_a_large_layer_that_stays_floating_is_named_unless_it_was_skipped(change):
    def make():
        return nn.Sequential(
            nn.Embedding(12000, 256), nn.Bilinear(64, 64, 96), nn.LayerNorm([8, 8])
        )

    with pytest.warns(
        UserWarning, match=r"1.57 MB of .* '1': no recipe covers Bilinear\. "
    ) as caught:
        change(make())
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        change(make(), skip="1")


def test_a_table_that_is_tied_to_a_skipped_head_is_named():
    with pytest.warns(UserWarning, match="'embedding': it shares its weight with a skipped layer"):
        torchq.quantize_model(LanguageModel(), skip="head")


def test_a_layer_that_another_library_quantized_is_refused_unless_it_is_skipped():
    from torchao import quantization

    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    quantization.quantize_(model[1], quantization.Int8WeightOnlyConfig())
    with pytest.raises(ValueError, match="torchao has already quantized '1'"):
        torchq.quantize_model(model)
    assert quantized_names(model) == []
    assert quantized_names(torchq.quantize_model(model, skip="1")) == ["0"]


class Casting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)

    def forward(self, x):
        return self.linear(x.to(next(self.parameters()).dtype))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_module_with_no_parameter_left_still_tells_its_dtype(duplicate):
    source, x = nn.Sequential(Casting(), nn.LayerNorm(8)), torch.randn(2, 8, dtype=torch.float64)
    original = torchq.quantize_model(copy.deepcopy(source))
    model = duplicate(original).bfloat16()
    assert (original(x).dtype, model(x).dtype) == (torch.float32, torch.bfloat16)
    assert next(model[0].linear.parameters()).dtype == torch.bfloat16
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    # An optimizer's saved state goes by these lists.
    assert list(model.parameters()) == [model[1].weight, model[1].bias]
    assert list(model[0].linear.parameters()) == []


def test_a_module_that_loops_over_its_own_parameters_finds_its_dtype():
    class Listing(Casting):
        def forward(self, x):
            return self.linear(x.to(next(p.dtype for p in self.parameters())))

    assert torchq.quantize_model(Listing()).half()(torch.ones(8)).dtype == torch.float16


def test_parameters_that_are_added_later_are_listed():
    model = torchq.quantize_model(nn.Sequential(Casting(), Casting()))
    del model[1]
    model.append(nn.Linear(8, 2))
    assert list(model.parameters()) == [model[1].weight, model[1].bias]


def test_a_model_with_no_parameter_left_is_freed_at_once():
    model = torchq.quantize_model(Casting())
    codes = weakref.ref(model.linear.matrix.codes)
    del model
    assert codes() is None


@pytest.mark.parametrize(
    ("name", "offer"),
    [
        ("vision_tower", "'model.vision_tower'"),
        ("vison_tower", "'model.vision_tower'"),
        ("model.layer.0", "'model.layers.0'"),
        ("linear", "'\\*.linear', which matches 4"),
    ],
)
def test_a_name_that_matches_nothing_gets_the_nearest(name, offer):
    parts = {"vision_tower": nn.Linear(2, 2), "layers": nn.ModuleList(Casting() for _ in range(4))}
    with pytest.raises(ValueError, match=f"did you mean {offer}"):
        torchq.quantize_model(nn.ModuleDict({"model": nn.ModuleDict(parts)}), skip=[name])


@pytest.mark.parametrize("skip", ["*.self_attn", "layers.0"])
def test_an_encoder_takes_padding_whatever_is_skipped(skip):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    source, padding = nn.TransformerEncoder(layer, 2).eval(), torch.arange(5) > torch.ones(2, 1)
    batch = {"src": torch.randn(2, 5, 32), "src_key_padding_mask": padding}
    model = torchq.quantize_model(copy.deepcopy(source), skip=skip, calibration=[batch])
    assert torchq.report(model, source, batch).output_error < 0.02 and source.use_nested_tensor
    with torch.no_grad():
        assert model(**batch).isfinite().all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_parent_that_reads_the_weights(device, mode):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
    quantized, x = torchq.quantize_model(copy.deepcopy(model)), torch.randn(2, 5, 64, device=device)
    assert quantized_names(quantized) == [
        *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
        "linear1",
        "linear2",
    ]
    with mode():
        assert (quantized(x) - model(x)).norm() < 0.01 * model(x).norm()


@pytest.mark.parametrize("recipe", ["int8", "int4", "fp8"])
def test_a_meta_model_gets_the_shapes_of_a_real_one(recipe):
    with torch.device("meta"):
        empty = LanguageModel(True)
    models = [torchq.quantize_model(model, recipe) for model in (LanguageModel(True), empty)]
    real, meta = ({k: (v.shape, v.dtype) for k, v in m.state_dict().items()} for m in models)
    assert real == meta


@pytest.mark.parametrize("recipe", ["int8", "int4", "int8-static"])
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_model_that_was_quantized_in_inference_mode_trains(recipe, is_made_inside):
    source, options = Mixed(), {} if recipe == "int8" else {"calibration": [tokens(8)]}
    with torch.inference_mode(is_made_inside):
        model = copy.deepcopy(source)
    with torch.inference_mode():
        torchq.quantize_model(model, recipe, **options)
        assert torch.is_inference_mode_enabled()
    for each in (model, torchq.quantize_model(source, recipe, **options)):
        each.train()(tokens()).square().sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert model.norm.weight.grad.any()
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_bad_weight_is_named_and_changes_nothing():
    model = Mixed()
    model.narrow.weight.data[0, 0] = math.inf
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"'narrow'.*infinity"):
        torchq.quantize_model(model)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"skip": ["haed"]}, "'haed', which matches no"),
        ({"skip": [nn.Linear]}, "takes names, or functions"),
        ({"skip": None}, "takes names, or functions"),
        ({"overrides": {"haed": "int4"}}, "overrides has 'haed'"),
        ({"overrides": {"head": "int9"}}, "recipe must be"),
        ({"overrides": ["head"]}, "must be a dict"),
        ({"recipe": "int9"}, "recipe must be"),
        ({"recipe": Recipe(cpu_activations=Activations(static="mse"))}, "need calibration"),
        ({"calibration": tokens()}, r"such as \[batch\]"),
        ({"calibration": iter([])}, "no batches"),
        ({"calibration": ["some text"]}, "but got str"),
        ({"calibration": [tokens(), {"ids": tokens()}]}, "unexpected keyword"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = Mixed().train()
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        torchq.quantize_model(model, **arguments)
    assert snapshot(model) == before
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("place", ["input", "state"])
def test_a_batch_that_is_bad_only_for_a_later_layer_changes_nothing(place):
    class Recurrent(nn.ModuleList):
        def forward(self, x, state):
            return self[1](self[0](x[0]) + x[1], state)

    model, good = Recurrent([nn.Linear(8, 8), nn.GRUCell(8, 8)]), torch.ones(2, 3, 8)
    bad, before = good.index_fill(0, torch.tensor(1), math.nan), snapshot(model)
    batch = (bad, good[1]) if place == "input" else (good, bad[1])
    with pytest.raises(ValueError, match=r"'1\.weight_..' got an input that is not finite"):
        torchq.quantize_model(model, "int4", calibration=[(good, good[1]), batch])
    assert snapshot(model) == before


def test_a_state_dict_is_not_a_model():
    with pytest.raises(TypeError, match="but got OrderedDict"):
        torchq.quantize_model(Mixed().state_dict())


def test_an_interruption_leaves_a_model_that_runs_and_can_be_finished(monkeypatch):
    model, build, calls = Mixed(), torchq.nn.Matrix.__init__, iter(range(3))
    expected = model(tokens())
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(torchq.nn.Matrix, "__init__", lambda *a: (next(calls), build(*a))[1])
        torchq.quantize_model(model)
    assert len(quantized_names(model)) == 4 and relative_error(model(tokens()), expected) < 0.03
    assert len(quantized_names(torchq.quantize_model(model))) == 9

"""prepare_qat, training and convert."""

import copy
import math
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, conversions
from tiny_models import RECIPES, LanguageModel, Mixed, relative_error, snapshot, tokens
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torchq
from torchq import Activations, Recipe, Weights


def train(model, steps=3, call=None, optimizer=None, mode=nullcontext):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.003)
    x, losses = tokens(4, next(model.parameters()).device), []
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        with mode():
            losses.append(
                cross_entropy(
                    (model if call is None else call)(x).flatten(0, 1), (x.flatten() + 1) % 10
                )
            )
        losses[-1].backward()
        optimizer.step()
    model.eval()
    return torch.stack(losses).detach()


def structure(model):
    tensors = {name: (t.shape, t.dtype) for name, t in model.state_dict().items()}
    return repr(model), tensors, [sorted(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("scales", [None, "data", "average", "learned"])
def test_converting_gives_quantize_models_model_with_the_trained_outputs(device, recipe, scales):
    model, x = Mixed().to(device), tokens(device=device)
    untrained = torchq.quantize_model(copy.deepcopy(model), RECIPES[recipe], calibration=[x])
    inputs = "learned" if scales == "learned" else "average"
    options = {"weight_scales": scales, "input_scales": inputs, "fold_batch_norm": False}
    assert torchq.prepare_qat(model, RECIPES[recipe], **options) is model
    losses = train(model, 8)
    assert losses[-1] < losses[0] and all(p.grad is not None for p in model.parameters())
    expected = model(x)
    with torch.no_grad():
        evaluated = model(x)
    assert relative_error(evaluated, expected) < 0.003
    assert torchq.convert(model) is model
    assert structure(model) == structure(untrained)
    assert model.head.matrix is model.embedding.matrix
    assert relative_error(model(x), expected) < 0.003


@pytest.mark.parametrize("recipe", ["int8", "int4", "nf4", "nvfp4"])
def test_training_starts_from_what_quantize_model_gives(recipe):
    source = LanguageModel()
    trained = torchq.convert(torchq.prepare_qat(copy.deepcopy(source), recipe))
    assert (
        relative_error(trained(tokens()), torchq.quantize_model(source, recipe)(tokens())) < 0.003
    )


@pytest.mark.parametrize("weights", [Weights("uint8"), Recipe.of("int4").weights, Weights("nvfp4")])
@pytest.mark.parametrize("static", [None, "minmax"])
def test_evaluating_gives_the_converted_models_bits(device, weights, static):
    inputs = Activations(block_size=32, static=static)
    model = nn.Sequential(*(nn.Linear(96, 96, device=device) for _ in range(3)))
    torchq.prepare_qat(model, Recipe(weights, inputs, inputs))(x := torch.randn(9, 96).to(device))
    with torch.inference_mode():
        evaluated = model.eval()(x)
    with torch.no_grad():
        assert_same_bits(evaluated, torchq.convert(model)(x))


def test_an_input_with_few_rows_stays_floating_as_it_will_once_converted():
    layer = torchq.prepare_qat(nn.Linear(8, 4), Recipe(Weights(), Activations(min_rows=3)))
    converted = torchq.convert(copy.deepcopy(layer))
    for rows in (2, 3):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(layer(x), converted(x))


class Block(nn.Module):
    def __init__(self, affine=True):
        super().__init__()
        self.first, self.shared = nn.Conv2d(8, 12, 3, bias=False), nn.Conv2d(12, 12, 1)
        self.first_norm, self.shared_norm = nn.BatchNorm2d(12, affine=affine), nn.BatchNorm2d(12)
        self.rest = nn.Sequential(nn.Flatten(2), nn.Conv1d(12, 6, 6), nn.BatchNorm1d(6))
        self.apart = nn.Sequential(nn.Conv1d(6, 6, 1), nn.ReLU(), nn.BatchNorm1d(6))

    def forward(self, x):
        x = self.shared(self.first_norm(self.first(x)).relu())
        return self.apart(self.rest(x + self.shared_norm(x)))


def folded_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, torchq.nn.Folded)]


@pytest.mark.parametrize("recipe", ["int8", "int4", "nf4", "mxfp4", "nvfp4", "static"])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_is_folded_where_it_alone_takes_a_convolutions_result(recipe, affine, tmp_path):
    model, x = Block(affine), torch.randn(4, 8, 7, 7)
    if affine:
        model.first_norm.weight.data.normal_()[0] = 0
        model.first_norm.bias.data.normal_()
    chosen = torchq.Recipe.of(RECIPES[recipe])
    # Folding rounds int4's scales to 16 bits, and rounding the next input would amplify that.
    torchq.prepare_qat(model, replace(chosen, cpu_activations=None) if recipe == "int4" else chosen)
    for _ in range(20):
        model(3 * x + 1)
    expected = model.eval()(x)
    torchq.convert(model)
    assert folded_names(model) == ["first_norm", "rest.2"]
    assert sum("BatchNorm" in type(module).__name__ for module in model.modules()) == 2
    assert relative_error(model(x), expected) < 0.002

    torchq.save(model, tmp_path / "model")
    with torch.device("meta"):
        empty = Block(affine).eval()
    assert_same_bits(torchq.load(empty, tmp_path / "model")(x), model(x))


def test_batch_norm_trains_as_it_did_before_folding():
    source, x = Block(), torch.randn(4, 8, 7, 7)
    model = torchq.prepare_qat(copy.deepcopy(source), Recipe(Weights("int16")))
    assert relative_error(model(x), source(x)) < 1e-3
    assert list(model.state_dict()) == list(source.state_dict())
    assert relative_error(model.first_norm.running_var, source.first_norm.running_var) < 1e-3


def test_a_pair_that_anything_else_can_see_between_is_not_folded():
    class Peeking(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)
            self.pair = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
            self.hooked = copy.deepcopy(self.pair)
            self.hooked[1].register_forward_hook(lambda module, x, y: 2 * y)

        def forward(self, x):
            y, z = self.first(x), self.pair[0](x)
            return self.norm(y) + (0 if self.training else y) + self.pair[1](z) + z + self.hooked(x)

    assert folded_names(torchq.convert(torchq.prepare_qat(Peeking()))) == []


def test_a_batch_norm_may_be_exchanged_after_preparing():
    model, x = torchq.prepare_qat(Block(), "mxfp8"), torch.randn(4, 8, 7, 7)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).double().eval()
    model.first_norm.running_var *= 3
    expected = model(x.double())
    assert relative_error(torchq.convert(model)(x.double()), expected) < 1e-5


def test_a_frozen_layer_has_nothing_to_train():
    layer = torchq.prepare_qat(nn.Linear(64, 4).requires_grad_(False), "int4")
    assert [parameter.requires_grad for parameter in layer.parameters()] == [False] * 4


def test_a_model_prepared_on_the_meta_device_can_be_initialized():
    with torch.device("meta"):
        model = torchq.prepare_qat(nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 10)), "int4")
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(math.nan)
    model.apply(lambda module: getattr(module, "reset_parameters", list)())
    losses = train(model, 10)
    assert losses[-1] < 0.9 * losses[0]


def test_a_forward_that_cannot_be_traced_folds_what_it_is_told_to():
    class Branching(Block):
        def forward(self, x):
            self.seen = x
            return super().forward(x if x.sum() > 0 else -x)

    model = torchq.convert(torchq.prepare_qat(Branching()))
    assert folded_names(model) == ["rest.2"] and not hasattr(model, "seen")
    told = torchq.prepare_qat(Branching(), fold_batch_norm={"first": "first_norm"})
    assert folded_names(torchq.convert(told)) == ["first_norm"]


WRAPPERS = {
    "script": lambda model: torch.jit.script(model),
    "compile": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
}


@pytest.mark.parametrize("recipe", ["int4", "static", "nvfp4"])
@pytest.mark.parametrize("wrap", conversions(WRAPPERS))
def test_a_wrapped_model_trains_as_the_plain_one(recipe, wrap):
    torch.compiler.reset()
    # Checkpointing moves a batch norm's statistics twice, which block formats would round by.
    plain = torchq.prepare_qat(Mixed(), RECIPES[recipe], fold_batch_norm=recipe != "nvfp4")
    model = copy.deepcopy(plain).train()
    torch.testing.assert_close(train(model, call=wrap(model)), train(plain))


def test_inductor_trains_a_model(device):
    plain = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 10)).to(device)
    recipe = Recipe(Recipe.of("int4").weights, *[Activations(static="minmax")] * 2)
    model = copy.deepcopy(torchq.prepare_qat(plain, recipe))
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(train(model, call=compiled), train(plain), rtol=0.01, atol=0)


@pytest.mark.parametrize("recipe", ["int4", "static", "mxfp8"])
@pytest.mark.parametrize("way", ["autocast", "cast"])
def test_it_trains_in_16_bits(device, recipe, way):
    def mode():
        return torch.autocast(device, torch.bfloat16, enabled=way == "autocast")

    model, x = Mixed().to(device, torch.bfloat16 if way == "cast" else None), tokens(device=device)
    losses = train(torchq.prepare_qat(model, RECIPES[recipe]), 10, mode=mode)
    assert losses[-1] < 0.7 * losses[0]
    expected = copy.deepcopy(model).float()(x)
    assert relative_error(torchq.convert(model).float()(x), expected) < 0.01


@pytest.mark.parametrize("scales", ["average", "learned"])
def test_resuming_from_a_state_dict_gives_the_same_run(scales, tmp_path):
    def start():
        recipe = Recipe(Recipe.of("int4").weights, Activations(static="minmax"))
        model = torchq.prepare_qat(Mixed(), recipe, weight_scales=scales, input_scales=scales)
        return model, torch.optim.Adam(model.parameters(), 0.003)

    first, second = start(), start()
    train(first[0], optimizer=first[1])
    torch.save([each.state_dict() for each in first], tmp_path / "state")
    for each, state in zip(second, torch.load(tmp_path / "state"), strict=True):
        each.load_state_dict(state)
    assert_same_bits(*(train(model, optimizer=optimizer) for model, optimizer in (first, second)))


def test_frozen_ranges_stay_while_the_weights_train():
    model = torchq.prepare_qat(LanguageModel(), RECIPES["static"], weight_scales="learned")
    train(model)
    torchq.freeze_ranges(model)
    before = torchq.convert(copy.deepcopy(model)).blocks.state_dict()
    train(model)
    after = torchq.convert(model).blocks.state_dict()
    changed = {name.rpartition(".")[2] for name in after if not after[name].equal(before[name])}
    assert changed == {"bias", "codes"}


def test_a_sparse_table_keeps_its_sparse_gradient():
    table = torchq.prepare_qat(nn.Embedding(10, 40, padding_idx=0, sparse=True))
    table(torch.tensor([[0, 3]])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().sum(1).tolist() == [0, 0, 0, 40, *[0] * 6]


@pytest.mark.parametrize("skip", [(), "*.self_attn"])
def test_an_encoder_in_eval_mode_still_rounds(skip):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = torchq.prepare_qat(nn.TransformerEncoder(layer, 1).eval(), "int2", skip=skip)
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert relative_error(model(x, src_key_padding_mask=padding), expected) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight_scales": "lsq"}, "weight_scales must be"),
        ({"input_scales": "data"}, "input_scales must be"),
        ({"fold_batch_norm": {"line": "norm"}}, "can't fold 'norm' into 'line'"),
        ({"fold_batch_norm": "norm"}, "a bool or a dict"),
        ({"skip": "haed"}, "matches no"),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = Mixed()
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        torchq.prepare_qat(model, **arguments)
    assert snapshot(model) == before


def test_calls_out_of_order_say_so():
    model = Mixed()
    with pytest.raises(ValueError, match="takes a model from prepare_qat"):
        torchq.convert(model)
    torchq.prepare_qat(model, RECIPES["static"])
    for call in (torchq.prepare_qat, torchq.quantize_model):
        with pytest.warns(UserWarning, match="found no layer"):
            call(model)
    assert torchq.report(model).rows[0].reason == "it is prepared for training"
    with pytest.warns(UserWarning, match="no nonzero input to 6"):
        assert torchq.convert(model).narrow.input_scale is None


def test_a_run_that_diverged_is_not_converted():
    model = torchq.prepare_qat(Mixed(), "int4")
    model.narrow.weight_quantizer.log_gain.data[0] = math.inf
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"'narrow'.*infinity"):
        torchq.convert(model)
    assert snapshot(model) == before

"""Prepared layers that a model uses in other ways than by calling each of them once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_bits, conversions
from tiny_models import relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchq


class Reading(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.layer, self.use = layer, use

    def forward(self, x):
        return self.use(self.layer, x)

    def decode(self, x):
        return self.use(self.layer, x)


def linear():
    return nn.Linear(64, 64)


def product(layer, x):
    return F.linear(x, layer.weight)


READS = {
    "product": (linear, product),
    "head": (lambda: nn.Embedding(9, 64), lambda m, x: x @ m.weight.T),
    "positions": (lambda: nn.Embedding(9, 64), lambda m, x: m.weight[: len(x)] + 0 * x),
    "joined": (linear, lambda m, x: F.linear(x, torch.cat([m.weight, m.weight.detach()]))),
    "cosine": (linear, lambda m, x: F.linear(x, weight=F.normalize(m.weight.to(x.dtype)))),
    "filters": (lambda: nn.Conv1d(64, 8, 3), lambda m, x: F.conv1d(x.T, m.weight)),
    "transposed": (
        lambda: nn.ConvTranspose1d(64, 8, 3),
        lambda m, x: F.conv_transpose1d(x.T, m.weight),
    ),
    "attention": (lambda: nn.MultiheadAttention(64, 2), lambda m, x: x @ m.in_proj_weight.T),
    "cell": (lambda: nn.GRUCell(64, 64), lambda m, x: F.linear(x, m.weight_hh)),
    "recurrent": (lambda: nn.GRU(64, 64), lambda m, x: F.linear(x, m.weight_ih_l0)),
}


@pytest.mark.parametrize("name", READS)
def test_a_parent_that_reads_a_weight_trains_with_it_rounded(name):
    make, use = READS[name]
    model, x = Reading(make(), use), torch.randn(5, 64)
    unrounded, weights = model(x), torchq.Recipe.of("int2").weights
    torchq.prepare_qat(model, "int2", overrides={"layer": weights})
    assert relative_error(model(x), unrounded) > 0.1
    before = model(x)
    before.square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        trained = model.eval()(x)
    assert not torch.equal(trained, before)
    assert relative_error(torchq.convert(model)(x), trained) < 1e-5


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


CALLS = {
    "method": lambda model: model.decode,
    "later parent": lambda model: Reading(model.layer, product),
    "checkpoint": lambda model: lambda x: checkpoint(model, x, use_reentrant=False),
    "checkpointed function": lambda model: Reading(
        model.layer, lambda layer, x: checkpoint(product, layer, x, use_reentrant=True)
    ),
    "functional": lambda model: Reading(
        model, lambda m, x: torch.func.functional_call(m, dict(m.named_parameters()), x)
    ),
    "compile": compiled,
    "export": lambda model: torch.export.export(model, (torch.ones(5, 64),)).module(),
}


@pytest.mark.parametrize("call", conversions(CALLS))
def test_a_read_has_the_values_and_gradients_of_a_call(call):
    layer = torchq.prepare_qat(nn.Linear(64, 8, bias=False), "w4a16")
    model, x = Reading(copy.deepcopy(layer), product), torch.randn(5, 64, requires_grad=True)
    parameters, results = list(model.parameters()), []
    for run, owner in ((call(model), model), (layer, layer)):
        x.grad = None
        (y := run(x)).square().sum().backward()
        results.append((y, x.grad, [p.grad for p in owner.parameters()]))
    torch.testing.assert_close(*results)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_to_other_code_the_weight_is_the_float_parameter():
    layer = linear()
    weight, values = layer.weight, layer.weight.detach().clone()
    torchq.prepare_qat(layer, "int2")(torch.randn(64)).sum().backward()
    assert layer.weight is weight and layer.weight.grad is not None
    assert_same_bits(layer.weight + 0, values)


def test_a_parent_writes_to_the_parameter_and_asks_its_dtype_for_nothing():
    def use(layer, x):
        with torch.no_grad():
            nn.init.constant_(layer.weight, 3.0)
            layer.weight *= 2
            layer.weight.data += 1
            layer.weight[0] = 0
        return x.to(layer.weight.dtype).view(layer.weight.size(1))

    model, calls = torchq.prepare_qat(Reading(linear(), use), "int2"), []
    weight = model.layer.weight
    model.layer.weight_quantizer.register_forward_hook(lambda *_: calls.append(1))
    model(torch.ones(64))
    assert model.layer.weight is weight and weight[:2, 0].tolist() == [0, 7] and not calls
    model.use = lambda layer, x: layer.weight.detach()[0].zero_()
    with pytest.raises(RuntimeError, match="read-only"):
        model(torch.ones(64))


def shrink(layer, x):
    layer.weight.copy_(0.5 * layer.weight)


def shrink_data(layer, x):
    layer.weight.data = 0.5 * layer.weight


def shrink_rows(layer, x):
    layer.weight[:] *= 0.5


@pytest.mark.parametrize("use", [shrink, shrink_data, shrink_rows])
def test_upkeep_in_training_keeps_the_float_values_or_is_refused(use):
    model, x = torchq.prepare_qat(Reading(linear(), use), "int2"), torch.ones(64)
    expected = 0.5 * model.layer.weight.detach()
    with torch.no_grad():
        model.decode(x)
    refused = pytest.raises(RuntimeError, match=r"lose its float values|read-only")
    with refused, torch.set_grad_enabled(use is shrink_data):
        model(x)
    assert_same_bits(model.layer.weight.detach(), expected)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_rounded_values_are_not_written_back_through_data(with_gradients):
    def shrink_from(source):
        return lambda layer, x: layer.weight.data.copy_(0.5 * source(layer.weight))

    model = torchq.prepare_qat(Reading(linear(), shrink_from(lambda w: w.data)), "int2")
    expected, x = 0.5 * model.layer.weight.detach(), torch.ones(64)
    with torch.set_grad_enabled(with_gradients):
        model(x)
        model.use = shrink_from(lambda w: w)
        with pytest.raises(RuntimeError, match="lose its float values"):
            model(x)
    assert_same_bits(model.layer.weight.detach(), expected)


class Twice(nn.Module):
    def __init__(self, layer, gains):
        super().__init__()
        self.layer, (self.first, self.second) = layer, gains

    def forward(self, x):
        return self.layer(self.first * x) + self.layer(self.second * x)


def train(model, call, x, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    for _ in range(steps):
        optimizer.zero_grad()
        call(x).square().mean().backward()
        optimizer.step()


WRAPPERS = {
    "plain": lambda model: model,
    "script": lambda model: torch.jit.script(model),
    "compile": compiled,
    "checkpoint": CALLS["checkpoint"],
}


@pytest.mark.parametrize("wrap", conversions(WRAPPERS))
@pytest.mark.parametrize(
    ("scales", "gains"),
    [("average", (10.0, 1.0)), ("average", (1.0, 10.0)), ("learned", (1.0, 10.0))],
)
def test_a_static_range_covers_every_call_of_a_step(wrap, scales, gains):
    source, x = Twice(nn.Conv1d(16, 8, 3), gains), torch.randn(4, 16, 9)
    model = torchq.prepare_qat(
        copy.deepcopy(source), "int8-static", input_scales=scales, momentum=0.5
    )
    train(model, wrap(model), x)
    assert model.layer.input_quantizer.range.high.item() == pytest.approx(
        10 * x.max().item(), rel=1e-4
    )
    assert relative_error(torchq.convert(model)(x), source(x)) < 0.03
    outputs = source.layer(10 * x)
    extremes = torch.stack([outputs.amin((0, 2)), outputs.amax((0, 2))])
    assert relative_error(model.layer.output_range, extremes) < 0.03


@pytest.mark.parametrize("steps", [False, True])
def test_a_range_covers_separate_calls_whether_or_not_the_weights_train(steps):
    layer, x = torchq.prepare_qat(linear(), "int8-static", momentum=0.5), torch.randn(8, 64)
    for _ in range(4):
        loss = layer(x).sum() + layer(10 * x).sum() + layer(x * torch.nan).detach().nansum()
        layer.weight.data += 1e-3 * steps
    assert loss.isfinite()
    assert layer.input_quantizer.range.high.item() == pytest.approx(10 * x.max().item(), rel=1e-4)


@pytest.mark.parametrize(("scales", "expected"), [("average", 9.25), ("learned", 8.0)])
def test_separate_steps_are_still_averaged(scales, expected):
    layer = torchq.prepare_qat(linear(), "int8-static", input_scales=scales, momentum=0.25)
    for size in (8.0, 0.0, 4.0, 16.0):
        train(layer, layer, torch.full([64], size), steps=1)
    high = layer.input_quantizer.range.high.item()
    assert high == pytest.approx(expected)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)
        self.norm.running_var.fill_(9.0)

    def forward(self, x):
        return self.norm(self.conv(x))


SECOND_USES = {
    "convolution": lambda pair, x: pair.conv(x),
    "norm": lambda pair, x: pair.norm(x),
    "weight": lambda pair, x: F.conv1d(x, pair.conv.weight),
    "untraceable call": lambda pair, x: pair.conv(x) if x.any() else x,
    "untraceable norm": lambda pair, x: pair.norm(x) if x.any() else x,
    "untraceable read": lambda pair, x: F.conv1d(x, pair.conv.weight) if x.any() else x,
}


@pytest.mark.parametrize("name", SECOND_USES)
def test_a_norm_is_not_folded_if_a_module_above_uses_half_of_the_pair(name):
    model = Reading(nn.Sequential(Pair()), lambda m, x: m(x) + SECOND_USES[name](m[0], x))
    trained = torchq.prepare_qat(model.eval())(x := torch.randn(2, 8, 5))
    assert relative_error(torchq.convert(model)(x), trained) < 1e-3
    assert not model.layer[0].norm._forward_pre_hooks


def test_looking_for_other_uses_leaves_no_trace_and_still_folds():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair, self.seen, self.calls = Pair(), [], nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.seen.append(x)
            self.calls += 1
            return self.pair(x.to(self.pair.conv.weight.dtype))

    model = torchq.prepare_qat(Counting())
    assert model.seen == [] and model.calls == 0
    checkpoint(model, torch.randn(2, 8, 5), use_reentrant=False).sum().backward()
    assert isinstance(torchq.convert(model).pair.norm, torchq.nn.Folded)


@pytest.mark.torchscript
def test_torchscript_is_refused_where_it_would_round_otherwise():
    model = torchq.prepare_qat(Reading(linear(), product), "int4")
    scripted = torch.jit.script(copy.deepcopy(model.layer)).to(torch.bfloat16)
    with pytest.raises(torch.jit.Error, match="cast before scripting"):
        scripted(torch.ones(64, dtype=torch.bfloat16))
    model(torch.ones(64))
    with pytest.raises(RuntimeError, match="would leave unrounded"):
        torch.jit.script(model)

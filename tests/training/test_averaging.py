"""Averages of a model in training, such as SWA and EMA, made in each of the usual ways."""

import copy
import io
from pathlib import Path

import pytest
import torch
from support import assert_same_bits, conversions
from tiny_models import relative_error
from torch import nn
from torch.optim import swa_utils

import torchq
from torchq import Activations, Recipe
from torchq.nn import FakeQuantize, Range

STATIC_INT4 = Recipe(Recipe.of("int4").weights, *[Activations(static="minmax")] * 2)
SAVED = Path(__file__).with_name("saved") / "ranges1.pt"


def averaged_model(**options):
    def start(model):
        average = swa_utils.AveragedModel(model, **options)
        return lambda: average.update_parameters(model), lambda: average.module

    return start


def ema_over(tensors):
    def start(model):
        average = copy.deepcopy(model)

        def update():
            for mine, theirs in zip(tensors(average), tensors(model), strict=True):
                mine.data.mul_(0.95).add_(theirs.data, alpha=0.05)

        return update, lambda: average

    return start


def mean_of_state_dicts(model):
    average, states = copy.deepcopy(model), [copy.deepcopy(model.state_dict())]

    def finish():
        mean = {key: sum(state[key] for state in states) / len(states) for key in states[0]}
        average.load_state_dict(mean)
        return average

    return lambda: states.append(copy.deepcopy(model.state_dict())), finish


# Each takes a model, and returns a function to call after each step and one that gives the average.
WAYS = {
    "swa": averaged_model(),
    "swa-buffers": averaged_model(use_buffers=True),
    "swa-foreach": averaged_model(multi_avg_fn=swa_utils.get_swa_multi_avg_fn(), use_buffers=True),
    "ema": averaged_model(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.95)),
    "ema-buffers": averaged_model(avg_fn=swa_utils.get_ema_avg_fn(0.95), use_buffers=True),
    "parameters": ema_over(nn.Module.parameters),
    "state": ema_over(lambda model: model.state_dict().values()),
    "saved": mean_of_state_dicts,
}
each_way = pytest.mark.parametrize("way", WAYS)
each_form = pytest.mark.parametrize("offsets", [False, True])


@pytest.fixture(params=["read", "unread"])
def flags(request, monkeypatch):
    """On a GPU the flags are not read in each call. This makes the CPU behave in the same way."""
    if request.param == "unread":
        monkeypatch.setattr(Range, "_is_free_to_read", lambda self: False)


def learned(offsets, device="cpu"):
    """Returns a module whose learned range is far from its first one, and an input."""
    x = torch.randn(4, 32, device=device)
    module = FakeQuantize("int8", axis=0, offsets=offsets, scales="learned", example=x)
    for parameter in module.parameters():
        parameter.data.fill_(-0.08)
    return module, x


def assert_same_grid(actual, expected, x, rtol=1e-4):
    actual, expected = (module.quantize(x) for module in (actual, expected))
    torch.testing.assert_close(
        (actual.scale, actual.offset), (expected.scale, expected.offset), rtol=rtol, atol=0
    )


@each_way
@each_form
@pytest.mark.parametrize("frozen", ["0011", "1111", "1100", "0110"])
def test_freezing_does_not_change_an_average(device, flags, way, offsets, frozen):
    module, x = learned(offsets, device)
    expected = copy.deepcopy(module)
    module.freeze(frozen[0] == "1")
    update, finish = WAYS[way](module)
    for flag in frozen:
        module.freeze(flag == "1")
        for _ in range(3):
            update()
    average = finish()
    assert_same_grid(average, expected, x)
    assert relative_error(average(x), expected(x)) < 2e-3
    assert relative_error(average.eval()(x), expected(x)) < 2e-3
    for again in (True, False):
        average.freeze(again)
        assert_same_grid(average, expected, x)


@pytest.mark.parametrize("way", [way for way in WAYS if way != "parameters"])
@pytest.mark.parametrize("scales", ["average", "learned"])
def test_models_with_no_range_yet_do_not_shrink_the_average(device, flags, way, scales):
    module, x = FakeQuantize(scales=scales).to(device), torch.randn(50, device=device)
    for parameter in module.parameters():
        parameter.data.fill_(0.08)
    module.unused = nn.Linear(1, 1, device=device)  # AveragedModel needs a parameter
    update, finish = WAYS[way](module)
    update()
    for step in range(4):
        module(x)
        module.freeze(step > 1)
        update()
    average = finish()
    assert_same_grid(average, module, 3 * x)
    average.train()(x)
    assert_same_grid(average, module, 3 * x)


def test_an_average_that_was_copied_from_a_frozen_model_is_frozen(flags):
    module, x = FakeQuantize(scales="average", momentum=0.5), torch.randn(50)
    update, finish = WAYS["swa"](module.eval())
    module.train()(x)
    module.freeze()
    update()
    assert_same_bits(finish().train()(9 * x), module(9 * x))


WRAPPERS = {
    "script": lambda module: torch.jit.script(module),
    "compile": lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("wrap", conversions(WRAPPERS))
@pytest.mark.parametrize("way", ["swa", "swa-buffers"])
def test_a_wrapped_average_follows_its_buffers(wrap, way):
    torch.compiler.reset()
    module, x = learned(offsets=True)
    update, finish = WAYS[way](module)
    wrapped = wrap(finish().eval())
    for frozen in (False, True):
        module.freeze(frozen)
        update()
        assert relative_error(wrapped(x), module(x)) < 2e-3


def reloaded(module):
    fresh = learned(module.offsets)[0]
    fresh.load_state_dict(module.state_dict())
    return fresh


def unpickled(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("resume", [lambda module: module, copy.deepcopy, reloaded, unpickled])
def test_weight_decay_moves_neither_a_frozen_range_nor_its_average(resume):
    module, x = learned(offsets=True)
    average, before = copy.deepcopy(module), module(x)
    module.freeze()
    module = resume(module)
    optimizer = torch.optim.AdamW(module.parameters(), 0.01, weight_decay=0.2)
    for _ in range(100):
        optimizer.zero_grad()
        module(x).sum().backward()
        optimizer.step()
        for mine, theirs in zip(average.parameters(), module.parameters(), strict=True):
            mine.data.lerp_(theirs.data, 0.1)
    assert_same_bits(module(x), before)
    # The average sees one step of decay, which is 0.2% of each parameter, and not all 100.
    assert_same_grid(average, module, x, rtol=0.01)

    module.freeze(False)
    for _ in range(2):
        module.log_gain.data.fill_(0.01)
        module(x).sum().backward()
    assert (module.log_gain == 0.01).all()


@pytest.mark.filterwarnings("ignore:torchq.*no nonzero input")
@pytest.mark.parametrize("recipe", ["int4", STATIC_INT4], ids=["int4", "static"])
def test_a_converted_average_is_as_good_as_the_trained_model(recipe):
    layers = nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8)
    model, x = nn.Sequential(*layers), torch.randn(256, 64)
    target = model(x).detach()
    torchq.prepare_qat(model, recipe, input_scales="learned")
    averages = {name: start(model) for name, start in WAYS.items()}
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)
    for step in range(60):
        if step == 40:
            torchq.freeze_ranges(model)
        optimizer.zero_grad()
        (model(x) - target).square().mean().backward()
        optimizer.step()
        for update, _ in averages.values():
            update()
    error = relative_error(torchq.convert(model)(x), target)
    for name, (_, finish) in averages.items():
        assert relative_error(torchq.convert(finish())(x), target) < 1.5 * error, name


@pytest.mark.parametrize("stage", ["new", "trained", "frozen"])
@pytest.mark.parametrize("form", ["pickle", "state", "assigned state"])
def test_what_the_first_release_saved_keeps_its_meaning(stage, form):
    saved = torch.load(SAVED, weights_only=False)[stage]
    model = saved["model"]
    if form != "pickle":
        model = torchq.prepare_qat(nn.Linear(32, 4), STATIC_INT4, input_scales="learned")
        model.load_state_dict(saved["state"], strict=True, assign=form == "assigned state")
    assert model.input_quantizer.range.is_frozen == (stage == "frozen")
    average = swa_utils.AveragedModel(model.eval(), use_buffers=True)
    for frozen in (stage == "frozen", False, True):
        torchq.freeze_ranges(model, frozen)
        torch.testing.assert_close(model(saved["input"]), saved["output"])
        if not average.n_averaged:
            average.update_parameters(model)
            average.update_parameters(model)
    torch.testing.assert_close(average(saved["input"]), saved["output"])


def test_a_model_from_the_meta_device_can_be_copied_before_its_first_batch():
    with torch.device("meta"):
        model = torchq.prepare_qat(nn.Sequential(nn.Linear(64, 8)), "int4")
    model.to_empty(device="cpu").apply(lambda module: getattr(module, "reset_parameters", list)())
    average, x = copy.deepcopy(model), torch.randn(4, 64)
    expected = model(x)
    for mine, theirs in zip(*(m.state_dict().values() for m in (average, model)), strict=True):
        mine.lerp_(theirs, 0.1)
    assert relative_error(average.eval()(x), expected) < 1e-5

"""Models with a state or with settings, wherever they keep those."""

import argparse
import collections
import contextvars
import itertools
import os
import random
import sys
import threading
import weakref
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy
import pytest
import torch
from fused_models import Calls, assert_same, assert_served, tiny_bert
from torch import nn

import torchq

pytestmark = pytest.mark.filterwarnings("error:torchq")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.state = torchq.quantize_model(nn.LSTM(8, 8)), None

    def forward(self, x):
        y, self.state = self.lstm(x, self.state)
        return y


def in_an_attribute():
    def remembering(layer, x):
        layer.last = layer(x) + getattr(layer, "last", 0)
        return layer.last

    return Calls(remembering)


def in_a_buffer():
    model = Calls(lambda layer, x: layer(x) * layer.calls.add_(1))
    model.layer.register_buffer("calls", torch.zeros(()))
    return model


def in_a_closure():
    count = 0

    class Counting(Calls):
        def forward(self, x):
            nonlocal count
            count += 1
            return self.layer(x) * count

    return Counting(None)


def in_a_class():
    class Counting(Calls):
        count = 0

        def forward(self, x):
            type(self).count += 1
            return self.layer(x) * self.count

    return Counting(None)


def in_a_global():
    def counting(layer, x):
        global CALLS
        CALLS += 1
        return layer(x) * CALLS

    globals()["CALLS"] = 0
    return Calls(counting)


def in_a_deque():
    past = collections.deque(maxlen=3)
    return Calls(lambda layer, x: past.append(layer(x)) or sum(past))


def in_a_default():
    return Calls(lambda layer, x, past=[]: past.append(1) or layer(x) * len(past))


def in_an_array():
    count = numpy.zeros(1)
    return Calls(lambda layer, x: layer(x) * float(numpy.add(count, 1, out=count)[0]))


def in_an_iterator():
    counter = itertools.count()
    return Calls(lambda layer, x: layer(x) * next(counter))


def in_a_listed_iterator():
    counters = [itertools.count()]
    return Calls(lambda layer, x: layer(x) * next(counters[0]))


def in_a_long_list():
    past = [0] * 5000
    return Calls(lambda layer, x: past.append(1) or layer(x) * sum(past))


def in_a_function():
    def counting(layer, x):
        counting.calls = getattr(counting, "calls", 0) + 1
        return layer(x) * counting.calls

    return Calls(counting)


def in_python():
    return Calls(lambda layer, x: layer(x) * random.random())


def in_numpy():
    return Calls(lambda layer, x: layer(x) * numpy.random.rand())


@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        *(Recurrent, in_an_attribute, in_a_buffer, in_a_closure, in_a_class, in_a_deque),
        *(in_a_global, in_a_default, in_an_array, in_an_iterator, in_python, in_numpy),
        *(in_a_listed_iterator, in_a_long_list, in_a_function),
    ],
)
def test_a_state_is_kept_and_the_cause_is_told(make, has_example):
    def results(prepare):
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        model = prepare(make())
        return [model(x) for x in batches]

    batches = torch.randn(5, 2, 8)
    with pytest.warns(UserWarning, match="runs unfused, because it") as warned:
        actual = results(lambda model: torchq.fuse(model, batches[0] if has_example else None))
    assert len(warned) == 1
    assert_same(actual, results(lambda model: model))


def test_a_state_in_an_argument_is_kept():
    def counting(layer, x, counter, memory):
        memory["sum"] = memory["sum"] + layer(x) * counter.calls
        counter.calls += counter.step

    def result(model, step):
        counter, memory = SimpleNamespace(calls=1, step=step), {"sum": torch.zeros(2, 8)}
        for _ in range(4):
            model(torch.ones(2, 8), counter, memory)
        return memory, counter.calls

    fused = torchq.fuse(model := Calls(counting))
    assert_same(result(fused, 0), result(model, 0))
    assert fused.forward.cause is None
    with pytest.warns(UserWarning, match="it changes its 'calls'"):
        assert_same(result(fused, 1), result(model, 1))


def test_an_example_is_captured_though_the_first_call_fills_a_cache():
    def caching(layer, x):
        if not hasattr(layer, "table"):
            layer.table = torch.arange(8.0)
        return layer(x) + layer.table

    model, x = Calls(caching), torch.randn(2, 8)
    fused = torchq.fuse(model, x)
    graphs = list(fused.forward.graphs)
    assert len(graphs) == 1 and not hasattr(model.layer, "table")
    assert_served(fused, model, x)
    assert fused.forward.graphs == graphs


class Slotted:
    __slots__ = ("gain",)


GAIN = 1


@pytest.mark.parametrize("place", ["slot", "class", "local", "context", "array", "cell", "global"])
def test_a_setting_is_followed(place, monkeypatch):
    class Settings:
        gain = 1

    def set_cell(value):
        nonlocal cell
        cell = value

    slotted, local, context = Slotted(), threading.local(), contextvars.ContextVar("gain")
    array, cell = numpy.ones(1), 1
    read, write = {
        "slot": (lambda: slotted.gain, lambda value: setattr(slotted, "gain", value)),
        "class": (lambda: Settings.gain, lambda value: setattr(Settings, "gain", value)),
        "local": (lambda: local.gain, lambda value: setattr(local, "gain", value)),
        "context": (lambda: context.get(), context.set),
        "array": (lambda: float(array[0]), array.fill),
        "cell": (lambda: cell, set_cell),
        "global": (lambda: GAIN, lambda value: monkeypatch.setitem(globals(), "GAIN", value)),
    }[place]
    fused = torchq.fuse(model := Calls(lambda layer, x: layer(x) * read()))
    for gain in (2, 2, 3, 2):
        write(gain)
        assert_served(fused, model, torch.randn(2, 8))
    assert len(fused.forward.graphs) == 2


class Table(dict):
    pass


def nested(value, depth):
    return [nested(value, depth - 1)] if depth else value


def innermost(value):
    return innermost(value[0]) if isinstance(value[0], list) else value


@pytest.mark.parametrize(
    "make",
    [
        lambda: [1] * 5000,
        lambda: dict.fromkeys(range(5000), 1),
        lambda: (*range(5000), [1]),
        lambda: numpy.ones(5000),
        lambda: nested([1], 12),
        lambda: collections.UserDict({0: 1}),
        lambda: collections.UserList([1]),
        lambda: collections.ChainMap({0: 1}),
        lambda: bytearray(1),
    ],
)
def test_an_item_of_any_container_is_followed(make):
    def holder(layer):
        return layer.table[-1] if type(layer.table) is tuple else innermost(layer.table)

    model = Calls(lambda layer, x: layer(x) * float(holder(layer)[0]))
    model.layer.table = make()
    fused = torchq.fuse(model)
    for gain in (2, 2, 3, 2):
        holder(model.layer)[0] = gain
        assert_served(fused, model, torch.randn(2, 8))
    assert len(fused.forward.graphs) == 2


@pytest.mark.parametrize(
    "read", [lambda it: it.gain, lambda it: getattr(it, "GAIN".lower())], ids=["named", "computed"]
)
@pytest.mark.parametrize(
    "make", [argparse.Namespace, SimpleNamespace, Table, lambda: ModuleType("settings")]
)
def test_an_attribute_of_any_object_is_followed(make, read):
    model = Calls(lambda layer, x: layer(x) * read(layer.settings))
    model.layer.settings = settings = make()
    fused = torchq.fuse(model)
    for settings.gain in (2, 2, 3):
        assert_served(fused, model, torch.randn(2, 8))


def test_the_environment_and_a_view_of_a_dict_are_followed(monkeypatch):
    view = MappingProxyType(table := {})
    fused = torchq.fuse(model := Calls(lambda f, x: f(x) * int(os.getenv("GAIN")) + view["shift"]))
    for gain, table["shift"] in [("2", 0), ("3", 0), ("3", 1)]:
        monkeypatch.setenv("GAIN", gain)
        assert_served(fused, model, torch.randn(2, 8))


def test_settings_that_are_imported_tagged_on_or_weakly_held_are_followed(monkeypatch):
    def reading(layer, x):
        from model_settings import shift

        return layer(x) * layer.bias.gain * reference().gain + shift

    monkeypatch.setitem(sys.modules, "model_settings", settings := ModuleType("model_settings"))
    fused, reference = torchq.fuse(model := Calls(reading)), weakref.ref(held := Table())
    for values in [(1, 1, 1), (2, 1, 1), (2, 2, 1), (2, 2, 2)]:
        settings.shift, model.layer.bias.gain, held.gain = values
        assert_served(fused, model, torch.randn(2, 8))


def test_a_method_that_a_subclass_gains_is_followed():
    class Base(Calls):
        def gain(self):
            return 2

        def forward(self, x):
            return self.layer(x) * self.gain()

    class Derived(Base):
        pass

    fused, x = torchq.fuse(model := Derived(None)), torch.randn(2, 8)
    assert_served(fused, model, x)
    Derived.gain = lambda self: 3
    assert_served(fused, model, x)


def test_a_cache_that_is_kept_by_a_weights_version_is_renewed():
    def caching(layer, x):
        if getattr(layer, "version", None) != layer.gain._version:
            layer.version, layer.table = layer.gain._version, layer.gain * 2
        return layer(x) * layer.table

    model, x = Calls(caching), torch.randn(2, 8)
    model.layer.register_buffer("gain", torch.ones(8))
    fused = torchq.fuse(model, x)
    model.layer.gain.add_(1)
    assert_same(fused(x), model(x))


def test_a_tensor_that_the_call_does_not_read_may_be_replaced():
    fused, x = torchq.fuse(model := Calls(lambda layer, x: layer(x))), torch.randn(2, 8)
    fused.offsets = torch.zeros(1)
    fused(x)
    graphs, fused.offsets = list(fused.forward.graphs), torch.ones(2)
    assert_served(fused, model, x)
    assert fused.forward.graphs == graphs


def test_hooks_that_the_model_and_its_copy_each_install_are_not_doubled():
    fused, ids = torchq.fuse(model := tiny_bert().eval()), torch.randint(50, (2, 7))
    for each in (fused, model, fused, fused):
        assert len(each(ids, output_hidden_states=True).hidden_states) == 3
    assert fused.forward.graphs


def test_blocks_that_are_fused_alone_still_give_their_hidden_states():
    model, ids = tiny_bert().eval(), torch.randint(50, (2, 7))
    model.embeddings.register_forward_hook(lambda *_: None)
    fused = torchq.fuse(model)
    with pytest.warns(UserWarning, match="embeddings has a hook"):
        for wanted in (True, False, True, True, True, False):
            actual, expected = (each(ids, output_hidden_states=wanted) for each in (fused, model))
            assert_same(actual.to_tuple(), expected.to_tuple())

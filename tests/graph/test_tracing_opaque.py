"""Code that tracing can't look into, and objects that leave a call."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import numpy
import pytest
import torch
from fused_models import Calls, assert_same, assert_served
from torch import nn

import torchq
from torchq._torch_internals import DisableTorchFunction

pytestmark = pytest.mark.filterwarnings("error:torchq")


@pytest.fixture(scope="module")
def ops():
    """Their kernels write through a pointer, as those in C++ do, which torch doesn't count."""
    library, draws = torch.library.Library("test_opaque", "DEF"), iter(range(1000))

    def clip(x):
        numpy.minimum(x.numpy(), 50, out=x.numpy())

    def double(x):
        x.numpy()[...] *= 2
        return x.sum()

    for schema, kernel in {
        "clip(Tensor(a!) x) -> ()": clip,
        "clip_in_secret(Tensor x) -> ()": clip,
        "double_in_secret(Tensor x) -> Tensor": double,
        "draw(Tensor x) -> Tensor": lambda x: x + next(draws),
    }.items():
        library.impl(library.define(schema), kernel, "CPU")
    yield torch.ops.test_opaque


@pytest.mark.parametrize("name", ["clip", "clip_in_secret", "double_in_secret"])
def test_a_write_by_a_custom_op_is_kept(name, ops):
    def writing(layer, x):
        getattr(ops, name)(y := layer(x))
        return y

    fused = torchq.fuse(model := Calls(writing))
    with pytest.warns(UserWarning, match=f"{name} writes to one of its arguments"):
        for x in (torch.randn(2, 8), torch.randn(2, 8) * 500):
            assert_same(fused(x), model(x))


def test_a_custom_op_runs_each_time_that_it_is_called(ops):
    fused = torchq.fuse(
        Calls(lambda f, x: (f(x), ops.draw(torch.ones(())), ops.draw(torch.ones(()))))
    )
    draws = [float(each) for _ in range(2) for each in fused(torch.randn(2, 8))[1:]]
    assert numpy.diff(draws).tolist() == [1, 1, 1] and fused.forward.cause is None


@pytest.mark.parametrize(
    "write",
    [
        lambda count: torch.ops.aten.add_(count, 1),
        lambda count: torch.ops.aten.add_.Scalar(count, 1),
        lambda count: torch.batch_norm(
            torch.ones(2, 1), None, None, count, count + 1, True, 0.5, 1, False
        ),
    ],
)
def test_an_op_that_writes_to_a_buffer_does_so_once(write):
    def results(prepare):
        torch.manual_seed(0)
        model = Calls(lambda f, x: (write(f.count), f(x) * f.count)[1])
        model.layer.register_buffer("count", torch.zeros(1))
        model = prepare(model)
        return [model(torch.ones(2, 8)) for _ in range(3)]

    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(results(torchq.fuse), results(lambda model: model))


def test_a_write_that_no_mode_sees_is_kept():
    def writing(layer, x):
        view = (y := layer(x))[:, :4]
        with DisableTorchFunction():
            view.mul_(2)
        return y

    fused, x = torchq.fuse(model := Calls(writing)), torch.randn(2, 8)
    with pytest.warns(UserWarning, match="writes to a tensor outside torch's functions"):
        assert_same(fused(x), model(x))


@pytest.mark.parametrize("is_called", [False, True])
def test_an_extension_that_is_called_runs_in_each_call(is_called):
    from safetensors import _safetensors_rust as extension

    def calling(layer, x):
        if is_called:
            extension.serialize({})
        return layer(x)

    fused, x = torchq.fuse(model := Calls(calling)), torch.randn(2, 8)
    if is_called:
        with pytest.warns(UserWarning, match="it uses 'serialize', which is compiled code"):
            assert_same(fused(x), model(x))
    else:
        assert_served(fused, model, x)


def test_a_model_that_catches_everything_does_not_hide_a_branch():
    def catching(layer, x):
        try:
            return layer(x) * (2 if layer(x).sum() < 1e9 else 3)
        except BaseException:
            return x

    fused, x = torchq.fuse(model := Calls(catching)), torch.randn(2, 8)
    with pytest.warns(UserWarning, match="catches an error"):
        assert_same(fused(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda f, x, p: nn.functional.dropout(f(x), p),
        lambda f, x, p: nn.functional.dropout(f(x), 0.5, inplace=True),
        lambda f, x, p: nn.functional.scaled_dot_product_attention(*[f(x)[None]] * 3, dropout_p=p),
    ],
)
def test_dropout_draws_what_the_model_does(function):
    fused, x, results = torchq.fuse(model := Calls(function)), torch.randn(4, 8), []
    for each in (fused, model):
        torch.manual_seed(1)
        results.append([each(x, p) for p in (0.0, 0.5, 0.5)])
    assert_same(*results)


def test_a_memo_holds_plain_numbers():
    @functools.cache
    def times(count, factor):
        return factor * count

    fused = torchq.fuse(model := Calls(lambda f, x: f(x).sum() + torch.ones(times(x.shape[0], 2))))
    for rows in (2, 3, 2):
        assert_served(fused, model, torch.randn(rows, 8))
        assert type(times(rows, 2)) is int


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Listed(list):
    pass


class Plain:
    def __init__(self, value):
        self.value = value


@pytest.mark.usefixtures("may_fall_back")
@pytest.mark.parametrize("content", [lambda y: y, lambda y: y.shape[0], lambda y: 7])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (Slotted, lambda it: it.value),
        (Plain, lambda it: it.value),
        (lambda value: SimpleNamespace(value=value), lambda it: it.value),
        (lambda value: Listed([value]), Listed.pop),
        (lambda value: collections.deque([value]), collections.deque.pop),
        (lambda value: {value}, set.pop),
        (lambda value: {value: 0}, lambda it: it.popitem()[0]),
        (lambda value: [slice(value)], lambda it: it[0].stop),
        (lambda value: iter([value]), next),
    ],
)
def test_each_call_returns_objects_of_its_own(wrap, unwrap, content):
    fused, last = torchq.fuse(model := Calls(lambda f, x: wrap(content(f(x))))), None
    for rows in (2, 2, 3, 2):
        actual, expected = (each(x) for x in [torch.randn(rows, 8)] for each in (fused, model))
        assert type(actual) is type(expected) and actual is not last
        last, actual, expected = actual, unwrap(actual), unwrap(expected)
        assert type(actual) is type(expected)
        assert_same(actual, expected)


@pytest.mark.parametrize("make", [dict, list, set, lambda: Plain(1), lambda: Slotted(1)])
def test_a_result_that_is_the_models_own_object_stays_so(make):
    own = make()
    fused, x = torchq.fuse(Calls(lambda f, x: (f(x), own))), torch.randn(2, 8)
    assert fused(x)[1] is own and fused.forward.cause is None


@pytest.mark.usefixtures("may_fall_back")
@pytest.mark.parametrize("wrap", [Slotted, lambda x: Listed([x])])
def test_an_argument_keeps_its_class_and_its_slots(wrap):
    def reading(layer, given):
        return layer(
            given[0] if isinstance(given, Listed) else getattr(given, "value", torch.ones(8))
        )

    fused = torchq.fuse(model := Calls(reading))
    for x in torch.randn(2, 3, 8):
        assert_same(fused(wrap(x)), model(wrap(x)))

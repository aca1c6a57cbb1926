"""What a traced model may do with its tensors and numbers, and when a graph holds."""

from types import SimpleNamespace

import numpy
import pytest
import torch
from fused_models import Calls, assert_same, assert_served
from torch import nn

import torchq

pytestmark = pytest.mark.filterwarnings("error:torchq")


def test_each_branch_on_a_size_is_followed():
    def branching(layer, x):
        return layer(x) * (2 if len(x) == 1 else 3 if len(x) % 2 or len(x) > 9 else 4)

    model = Calls(branching)
    fused = torchq.fuse(model, torch.randn(4, 8))
    for rows in (4, 1, 3, 6, 10, 7):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(fused(x), model(x))


def test_writes_through_views_keep_their_meaning():
    def writing(layer, x):
        y = layer(x)
        view = y[:, :4]
        y.relu_()
        y[:, 0] = 7
        return view + 1, y

    model, x = Calls(writing), torch.randn(5, 8)
    torch.testing.assert_close(torchq.fuse(model, x)(x), model(x))


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
def test_a_reshaped_view_is_shared_only_where_torch_shares_it(sizes):
    def writing(layer, x):
        y = layer(x)
        y[:, -1].contiguous().mul_(2)
        return y

    fused = torchq.fuse(model := Calls(writing))
    for rows in sizes:
        assert_served(fused, model, torch.randn(rows, 3, 8))


def test_a_squeezed_batch_of_one_keeps_its_shape():
    def squeezing(layer, x):
        y = layer(x).squeeze()
        return y.unsqueeze(0) if y.dim() == 1 else y

    for sizes in ([1, 3, 1], [3, 1, 2]):
        fused = torchq.fuse(model := Calls(squeezing))
        for rows in sizes:
            assert_served(fused, model, torch.randn(rows, 8))


def views_in_place(layer, x):
    y = layer(x)
    same = y
    y.unsqueeze_(0).transpose_(1, 2)
    y[0, 0] += 1
    return same * 2, layer(x).t_()


def windows(layer, x):
    y = layer(x)
    return y.as_strided((y.shape[0], 6, 3), (y.stride(0), y.stride(1), y.stride()[1]))


@pytest.mark.parametrize(
    "function",
    [
        views_in_place,
        windows,
        lambda layer, x: layer(x) * divmod(x.shape[0], 3)[1],
        lambda layer, x: layer(x) + x.new(x.shape).fill_(1),
        lambda layer, x: layer(x).view(-1, numpy.int64(4)) * numpy.float32(0.1),
    ],
)
def test_one_graph_serves_all_sizes(function):
    fused = torchq.fuse(model := Calls(function))
    for rows in (2, 5, 3):
        assert_served(fused, model, torch.randn(rows, 8))
    assert len(fused.forward.graphs) == 1


def test_numbers_are_variables():
    fused = torchq.fuse(model := Calls(lambda layer, x, step, gain: layer(x + step / 9) * gain))
    for step, gain in [(900, 0.5), (800, 0.25), (0, 1.0)]:
        assert_served(fused, model, torch.randn(2, 8), step, gain)
    assert len(fused.forward.graphs) == 1


def test_a_number_has_its_very_type():
    fused = torchq.fuse(model := Calls(lambda f, x, n: f(x) * (n if type(n) is int else -1)))
    for number in (2, 3, 2.0):
        assert_served(fused, model, torch.randn(2, 8), number)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("factor", ["x.size(n)", "x.stride(n)", "x.shape[n]", "2 if n is 1 else 3"])
def test_a_number_that_makes_a_choice_is_guarded(factor):
    fused = torchq.fuse(model := Calls(eval(f"lambda f, x, n: f(x) * ({factor})")))
    for number in (0, 1, 0):
        assert_served(fused, model, torch.randn(2, 8), number)


def test_objects_among_the_arguments_matter_only_if_they_are_read():
    def reading(layer, batch, is_read):
        return layer(batch["x"]) * (batch["notes"][-1].gain if is_read else 1), batch["notes"]

    fused = torchq.fuse(model := Calls(reading))
    for is_read, graphs in [(False, 1), (True, 4)]:
        for count in (1, 2, 3):
            batch = {"x": torch.randn(2, 8), "notes": [SimpleNamespace(gain=count)] * count}
            actual, notes = fused(batch, is_read)
            assert_same(actual, model(batch, is_read)[0])
            assert notes is batch["notes"]
        assert len(fused.forward.graphs) == graphs


def test_keywords_keep_their_order():
    fused = torchq.fuse(model := Calls(lambda f, **given: f(torch.cat(list(given.values())))))
    a, b = torch.randn(2, 1, 8)
    assert_served(fused, model, a=a, b=b)
    assert_served(fused, model, b=b, a=a)


@pytest.mark.torchscript
def test_a_scripted_function_is_traced_as_python():
    @torch.jit.script
    def scaled(y: torch.Tensor, count: int):
        return y.relu_() * count

    fused = torchq.fuse(model := Calls(lambda f, x: scaled(y := f(x), x.shape[0]) + y))
    for rows in (2, 5):
        assert_served(fused, model, torch.randn(rows, 8))
    assert len(fused.forward.graphs) == 1


def test_a_caller_may_write_to_any_result():
    model = Calls(lambda f, x: (f(x), f(x), torch.ones(3), torch.arange(9.0)[: x.shape[0]]))
    fused, x = torchq.fuse(model), torch.randn(2, 8)
    assert_same([each.add_(1) for each in fused(x)], [each + 1 for each in model(x)])
    assert_served(fused, model, x)


def test_random_numbers_are_the_models_own():
    fused, x = (
        torchq.fuse(model := Calls(lambda f, x: f(x) + torch.randn_like(x))),
        torch.ones(2, 8),
    )
    results = []
    for each in (fused, model):
        torch.manual_seed(1)
        results.append([each(x), each(x)])
    assert_same(*results)
    assert fused.forward.cause is None


def test_the_default_dtype_is_followed():
    fused, x = torchq.fuse(model := Calls(lambda f, x: f(x) + torch.ones(8))), torch.randn(2, 8)
    assert_served(fused, model, x)
    torch.set_default_dtype(torch.float64)
    try:
        assert_served(fused, model, x)
    finally:
        torch.set_default_dtype(torch.float32)


def overlapping(layer, x):
    y = layer(x)
    y[..., None].expand(*y.shape, 2)[..., 0] = 1.5
    return y


def catching(layer, x):
    try:
        return layer(x).view(3, 8)
    except RuntimeError:
        return -layer(x)


def seeded(layer, x):
    torch.manual_seed(3)
    return layer(x) + torch.rand(8)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda f, x: f(x) if f(x).sum() > 0 else x, "depends on the values in a tensor"),
        (lambda f, x: f(x.mul_(2)), "writes to one of its arguments"),
        (lambda f, x: f(x.unsqueeze_(0)), "writes to one of its arguments"),
        (lambda f, x: f(torch.ops.aten.mul_(x, 2)), "writes to one of its arguments"),
        (lambda f, x: f(x) + float(numpy.tanh(x.numpy()).sum()), "uses a tensor's numpy"),
        (lambda f, x: f(x).t().as_strided((4,), (1,)), "uses a tensor's as_strided"),
        (overlapping, "elements may overlap"),
        (catching, "catches an error"),
        (seeded, "seeds torch's random numbers"),
    ],
)
def test_a_model_that_cannot_be_captured_is_right_and_says_why_once(function, cause):
    fused = torchq.fuse(model := Calls(function))
    with pytest.warns(UserWarning, match=f"a Calls runs unfused, because .*{cause}") as warned:
        for mine in torch.randn(4, 2, 8):
            mine, theirs = mine.clone(), mine.clone()
            assert_same((fused(mine), mine), (model(theirs), theirs))
    assert [each.filename for each in warned] == [__file__]


def test_a_branch_on_an_input_is_a_guard():
    fused = torchq.fuse(model := Calls(lambda f, x: f(x) if x.sum() > 0 else -f(x)))
    for sign in (1, -1, 1):
        assert_served(fused, model, sign * torch.rand(2, 8))


def test_a_result_may_hold_any_object():
    marker, x = object(), torch.randn(2, 8)
    assert torchq.fuse(Calls(lambda f, x: (f(x), marker)), x)(x)[1] is marker


def test_a_failure_to_compile_falls_back_with_its_cause(monkeypatch):
    monkeypatch.setattr("torchq._runtime.compiling.Schedule", lambda lines: 1 / 0)
    model, x = torchq.quantize_model(nn.Sequential(nn.Sequential(nn.Linear(8, 8)))), torch.ones(8)
    fused = torchq.fuse(model)
    with pytest.warns(UserWarning, match="failed to compile it, with ZeroDivisionError") as warned:
        assert torch.equal(fused(x), model(x)) and torch.equal(fused(x), model(x))
    assert len(warned) == 1

"""A graph lays out its tensors as it likes, but the model's code must see its own layouts."""

import pytest
import torch
from fused_models import Calls, assert_same, assert_served

import torchq

pytestmark = pytest.mark.filterwarnings("error:torchq")


def writes_to_a_reshaped_tensor(layer, x):
    y = x * 2
    y.reshape(-1).add_(1)
    return layer(y)


INPUTS = [
    lambda: torch.randn(3, 8),
    lambda: torch.randn(8, 3).t(),
    lambda: torch.randn(3, 16)[:, :8],
    lambda: torch.randn(8).expand(3, 8),
    lambda: torch.randn(1, 8),
    lambda: torch.randn(2, 8),
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: f(x) + x.is_contiguous(),
        lambda f, x: f(x) + (x * 2).is_contiguous(),
        lambda f, x: f(x) + f(x).t().is_contiguous(),
        lambda f, x: f(x) + f(x)[:, :3].is_contiguous(),
        lambda f, x: f(x) + f(x)[:, : x.shape[0] * 3].is_contiguous(),
        lambda f, x: f(x) + (f(x).t() * 2).is_contiguous(),
        writes_to_a_reshaped_tensor,
        lambda f, x: (y := f(x)).sum_to_size(1, 8).add_(1) + y,
    ],
)
def test_a_result_that_depends_on_a_layout_follows_it(function, order):
    fused = torchq.fuse(model := Calls(function))
    for make in INPUTS[::order] * 2:
        assert_served(fused, model, make())


def test_asking_whether_a_tensor_is_contiguous_needs_no_graph_for_each_size():
    def asking(layer, x):
        y = layer(x).transpose(0, 1)
        return y if y.is_contiguous() else y.contiguous()

    fused = torchq.fuse(model := Calls(asking))
    for size in [(2, 3), (4, 2), (5, 5)]:
        assert_served(fused, model, torch.randn(*size, 8))
    assert len(fused.forward.graphs) == 1


@pytest.mark.usefixtures("may_fall_back")
@pytest.mark.parametrize(
    "function",
    [
        lambda f, x: f((x * 2).as_strided((1, 8), (8, 1))),
        lambda f, x: f(x) + x.stride(0) + (x * 2).stride()[1],
    ],
)
def test_strides_follow_the_layout_of_the_input(function):
    fused = torchq.fuse(model := Calls(function))
    for x in (make() for make in INPUTS):
        assert_same(fused(x), model(x))


def test_an_input_that_is_lazily_negated_has_its_sign():
    fused = torchq.fuse(model := Calls(lambda f, x: f(x) + x))
    for x in (torch.randn(3, 8), torch.randn(3, 8, dtype=torch.complex64).conj().imag):
        assert_served(fused, model, x)

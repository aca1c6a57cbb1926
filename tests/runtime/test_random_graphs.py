"""Each rule alone, and random graphs of them, against the unfused model at many sizes."""

import math
import random
import re

import pytest
import torch
from random_graphs import (
    FOR_IMAGES,
    IN_THE_ENGINE,
    OTHERS,
    Expressions,
    assert_close,
    assert_same_call,
    left_to_torch,
    random_model,
)
from support import SEEDS

import torchq


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def is_smooth(code):
    """Returns whether a small change in a value can make only a small change in the results."""
    return not re.search("[<>]=? |topk|argm|bool|complex", code)


def is_linear_in_batch(model):
    """Broadcasts can square the batch, and a large one would then fill the memory."""
    try:
        few, more = (max(map(torch.numel, model.results(*model.inputs(n, 8)))) for n in (20, 40))
    except (RuntimeError, IndexError, ValueError):
        return False
    return more <= 2 * few


def check(model, *sizes):
    fused = torchq.fuse(model)
    for size in sizes:
        assert_same_call(fused, model, model.inputs(*size))
    return fused


@pytest.mark.parametrize("expression", IN_THE_ENGINE)
def test_one_graph_runs_an_expression_in_one_program(expression):
    model = Expressions().append(expression)
    fused = check(model, (3, 5), (2, 2), (1, 12), (4, 1), (1, 1))
    (graph,) = fused.forward.graphs
    assert len(graph.programs) == 1
    assert {op for op, _ in left_to_torch(fused)} <= {"arange", "invert"}


# torch doesn't define the order of ties, nor whether a hidden key can spoil a query.
@pytest.mark.parametrize(
    "expression", [each for each in IN_THE_ENGINE if not re.search("topk|causal|~mask", each)]
)
def test_an_expression_passes_on_nan(expression):
    model = Expressions().append(expression)
    x, mask = model.inputs(3, 5)
    x[1, 2, 0] = math.nan
    assert_same_call(torchq.fuse(model), model, (x, mask))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("expression", [each for each in IN_THE_ENGINE if is_smooth(each)][::2])
def test_an_expression_in_16_bits(expression, dtype):
    model = Expressions().append(expression).to(dtype)
    x, mask = model.inputs(3, 5)
    fused = torchq.fuse(model)
    assert_close(*fused(x.to(dtype), mask), *model(x.to(dtype), mask), 8 * torch.finfo(dtype).eps)
    assert fused.forward.cause is None


@pytest.mark.parametrize("expression", OTHERS)
def test_a_graph_for_sizes_of_one_serves_no_call_wrongly(expression):
    check(Expressions().append(expression), (1, 1), (1, 3), (2, 2), (3, 1), (4, 12))


@pytest.mark.parametrize("expression", FOR_IMAGES)
def test_an_expression_on_images(expression):
    fused = check(Expressions(takes_images=True).append(expression), (1, 4), (3, 5), (2, 1))
    assert all(len(graph.programs) == 1 for graph in fused.forward.graphs)


@pytest.mark.parametrize(
    "expression",
    [
        "{a}.unflatten(1, (x.shape[1] // 2, -1)).transpose(1, 2)",
        "{a} + x[:1]",
        "{a} * x[:1, :, None, 0]",
        "{a} + x.sin()",
    ],
)
def test_a_graph_for_one_sample_serves_a_batch(expression):
    fused = check(Expressions().append(expression), (1, 6), (3, 4), (2, 8))
    assert len(fused.forward.graphs) == 1


def test_one_program_computes_several_results():
    model = Expressions().append("{a}.relu()").append("{b}.mean(1).tanh()")
    model.outputs = [0, 2, 3]
    fused = check(model, (3, 5))
    assert len(fused.forward.graphs[0].programs) == 1


def test_a_graph_for_an_empty_batch_serves_no_other():
    fused = check(Expressions().append("{a}.relu()"), (0, 5), (3, 5))
    assert fused.forward.graphs[0].programs


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_graphs(seed):
    model, rng = random_model(seed), random.Random(seed)
    code = "\n".join(f"t{i} = {line}" for i, line in enumerate(model.lines, 2))
    print(code, model.outputs, sep="\n")
    sizes = [(1, 1), (1, 5), (3, 1), (2, 2), (12, 12), (2, 6), (0, 3), (2, 0), (3, 5)]
    sizes = [*rng.sample(sizes, 5), (2, 7)]
    # Among enough values for several passes, some would lie on the edge of a comparison.
    if seed % 5 == 0 and is_smooth(code) and is_linear_in_batch(model):
        sizes.append((2300 if model.takes_images else 9100, 8))
    for op, reason in left_to_torch(check(model, *sizes)):
        assert "doesn't know" not in reason
        assert not op.startswith("torchq.") or reason == "it is empty"

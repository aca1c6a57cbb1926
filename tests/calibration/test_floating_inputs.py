"""Calibration leaves an input floating where rounding it would spoil the result."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from tiny_models import relative_error
from torch import nn

import torchq


@torch.no_grad()
def network_and_images(loudness):
    """One loud channel, which the first layer ignores, leaves the others few steps."""
    source = nn.Sequential(nn.Conv2d(16, 16, 1), nn.Conv2d(16, 256, 3), nn.Conv2d(256, 16, 1))
    x = torch.randn(16, 16, 9, 9)
    x[:, 0] *= loudness
    source[0].weight[:, 0] = 0
    return source, x


def rounded_inputs(model):
    return ["input" in row.scheme for row in torchq.report(model).rows]


@pytest.mark.parametrize("options", [{}, {"max_bytes": 10**6}], ids=["plain", "max_bytes"])
@pytest.mark.parametrize("size", [8, 1, None], ids=["one batch", "several", "single images"])
@torch.no_grad()
def test_a_small_convolution_that_rounding_would_spoil_keeps_its_input_floating(options, size):
    source, x = network_and_images(100)
    batches = list(x[:8].split(size) if size else x[:8])
    free, pinned = (
        torchq.quantize_model(
            copy.deepcopy(source), calibration=batches, overrides=overrides, **options
        )
        for overrides in ({}, {"0": "int8"})
    )
    assert rounded_inputs(free) == [False, True, True] and all(rounded_inputs(pinned))
    errors = [relative_error(model(x[8:]), source(x[8:])) for model in (free, pinned)]
    assert errors[0] < 0.1 * errors[1]


@pytest.mark.parametrize("result", [dataclasses.make_dataclass("Result", ["x"]), SimpleNamespace])
def test_a_result_is_found_in_any_object(result):
    source, x = network_and_images(100)
    source.register_forward_hook(lambda module, args, output: result(x=output))
    assert rounded_inputs(torchq.quantize_model(source, calibration=[x])) == [False, True, True]


@pytest.mark.parametrize(("recipe", "loudness"), [("int8", 5), ("int8-static", 100), ("int4", 100)])
def test_a_small_error_and_other_recipes_keep_the_integer_kernels(recipe, loudness):
    source, x = network_and_images(loudness)
    assert all(rounded_inputs(torchq.quantize_model(source, recipe, calibration=[x])))


@torch.no_grad()
def test_the_choice_goes_with_a_state_dict_and_with_a_checkpoint(tmp_path):
    source, x = network_and_images(100)
    model = torchq.quantize_model(copy.deepcopy(source), calibration=[x])
    torchq.save(model, tmp_path / "model.safetensors")
    plain = torchq.quantize_model(copy.deepcopy(source))
    plain.load_state_dict(model.state_dict())
    for other in (plain, torchq.load(source, tmp_path / "model.safetensors")):
        assert torch.equal(other(x), model(x))
    assert relative_error(torchq.fuse(model)(x), model(x)) < 0.02

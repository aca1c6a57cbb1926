"""A state dict says what its codes are, however it is copied or stored."""

from copy import deepcopy

import accelerate
import pytest
import safetensors.torch
import torch
from support import assert_same_bits
from tiny_models import RECIPES, Mixed, quantized_mixed, tokens
from torch import nn

import torchq
from torchq import Activations, Recipe

STATIC_TYPES = "int8", "float8_e4m3fn"
COPIES = {
    "itself": lambda state: state,
    "items": dict,
    "clones": lambda state: {name: tensor.clone() for name, tensor in state.items()},
    "safetensors": lambda state: safetensors.torch.load(safetensors.torch.save(state)),
}
each_copy = pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)


def on_meta():
    with torch.device("meta"):
        return Mixed()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_round_trips(recipe, assign, tmp_path):
    model, path = quantized_mixed(recipe), tmp_path / "state.pt"
    torch.save(model.state_dict(), path)
    target = torchq.quantize_model(on_meta(), RECIPES[recipe])
    target = target if assign else target.to_empty(device="cpu")
    target.load_state_dict(torch.load(path), assign=assign)
    target.gain = model.gain
    assert_same_bits(target.cpu()(tokens()), model(tokens()))


@each_copy
@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: layer.matrix])
def test_a_state_dict_of_another_recipe_is_refused(copy, wrap):
    nf4, int4, twin = (
        wrap(torchq.quantize_model(nn.Linear(64, 8), torchq.Recipe(torchq.Weights(qtype, 32))))
        for qtype in ("nf4", "int4", "int4")
    )
    with pytest.raises(RuntimeError, match="qtype is 'nf4' there, and 'int4' here"):
        int4.load_state_dict(copy(nf4.state_dict()), strict=False)
    twin.load_state_dict(copy(int4.state_dict()))
    torch.testing.assert_close(twin.state_dict(), int4.state_dict(), rtol=0, atol=0)


@each_copy
@pytest.mark.parametrize(
    ("source", "target", "field"),
    [
        (nn.Conv2d(16, 16, (1, 7)), nn.Conv2d(16, 16, (7, 1)), "kernel_size"),
        (nn.Conv1d(32, 16, 2), nn.Conv1d(16, 16, 4), "kernel_size"),
        (nn.Conv3d(16, 16, (1, 2, 3)), nn.Conv3d(16, 16, (3, 2, 1)), "kernel_size"),
        (nn.Conv1d(32, 16, 3, groups=2), nn.Conv1d(16, 16, 3), "groups"),
        (nn.ConvTranspose1d(32, 16, 3, groups=2), nn.ConvTranspose1d(16, 16, 3), "groups"),
        (nn.ConvTranspose3d(16, 16, 2), nn.Conv3d(16, 16, 2), "transposed"),
        (nn.Conv1d(16, 16, 4), nn.Linear(64, 16), "kernel_size"),
        (nn.Linear(64, 16), nn.Conv1d(16, 16, 4), "kernel_size"),
    ],
)
def test_a_state_dict_of_another_shape_or_grouping_is_refused(copy, source, target, field):
    source, target = (torchq.quantize_model(deepcopy(each), "fp8") for each in (source, target))
    assert source.matrix.codes.shape == target.matrix.codes.shape
    with pytest.raises(RuntimeError, match=f"{field} is .* there"):
        target.load_state_dict(copy(source.state_dict()))


def test_a_static_scale_for_another_type_is_refused():
    recipes = (Recipe(cpu_activations=Activations(q, static="minmax")) for q in STATIC_TYPES)
    source, target = (
        torchq.quantize_model(nn.Linear(64, 8), recipe, calibration=[torch.randn(4, 64)])
        for recipe in recipes
    )
    with pytest.raises(RuntimeError, match="input_qtype is 'int8' there"):
        target.load_state_dict(source.state_dict())


def test_a_damaged_description_is_refused():
    layer = torchq.quantize_model(nn.Linear(64, 8))
    state = layer.state_dict()
    state["matrix._extra_state"] = state["matrix._extra_state"][1:]
    with pytest.raises(RuntimeError, match="_extra_state is damaged"):
        layer.load_state_dict(state)


def test_a_state_dict_brings_scales_that_did_not_fit_16_bits():
    source, target = nn.Linear(64, 8), torchq.quantize_model(nn.Linear(64, 8), "int4")
    source.weight.data *= 1e-9
    target.load_state_dict(torchq.quantize_model(source, "int4").state_dict())
    assert_same_bits(target.weight.dequantize(), source.weight.dequantize())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_round_trips(tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    source, target = quantized_mixed("int4"), quantized_mixed("int4")
    checkpoint.save(get_model_state_dict(source), checkpoint_id=tmp_path)
    checkpoint.load(state := get_model_state_dict(target), checkpoint_id=tmp_path)
    set_model_state_dict(target, state)
    target.gain = source.gain
    assert_same_bits(target(tokens()), source(tokens()))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_accelerate_loads_a_state_item_by_item(place, tmp_path):
    def build(qtype):
        layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
        return torchq.quantize_model(layers, Recipe(torchq.Weights(qtype, 32)))

    def loaded(qtype):
        options = {"offload_folder": tmp_path / "offloaded", "offload_buffers": True}
        devices = {"0": "cpu", "1": place}
        return accelerate.load_checkpoint_and_dispatch(build(qtype), path, devices, **options)

    source, path, x = build("nf4"), str(tmp_path / "state.safetensors"), torch.randn(64)
    safetensors.torch.save_model(source, path)
    assert_same_bits((model := loaded("nf4"))(x), source(x))
    torchq.save(model, tmp_path / "again.safetensors")
    assert_same_bits(torchq.load(build("nf4"), tmp_path / "again.safetensors")(x), source(x))
    model[0].load_state_dict(source[0].state_dict())
    with pytest.raises(ValueError, match="_extra_state"):
        loaded("int4")

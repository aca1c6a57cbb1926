"""Writes a transformers model as a compressed-tensors folder, which vLLM and transformers read."""

import copy
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._integrations.transformers import internals
from torchq._models.modules import joined
from torchq._models.slots import Slot, quantized_layers, slots_of
from torchq._quantize_model import quantize_model
from torchq._recipes import Recipe, Weights
from torchq._storage import files
from torchq._storage.formats import compressed_schemes, compressed_writing
from torchq._storage.formats.compressed_schemes import ADVICE, FORMAT, LayerScheme, StoredLayer
from torchq._storage.formats.notes import Notes, refusal

# vLLM keeps floating what chooses among experts or tokens, and has no parameter for its codes.
_ROUTER = re.compile(r"\.(gate|\w*router|indexer|compressor)\.")
_IN_A_BLOCK = re.compile(r"\.\d+\.")


class _Contents(NamedTuple):
    """What a model's checkpoint will hold.

    Attributes:
        twin: The float model, on the meta device.
        floats: Tensors, and matrices to decode, by their names in the model.
        layers: Those that hold codes, by their names in the checkpoint.
    """

    twin: Any
    floats: dict[str, Tensor | Slot]
    layers: dict[str, StoredLayer]
    schemes: dict[str, LayerScheme]
    settings: dict[str, Any]


def exact_recipe(name: str, model: Any) -> Recipe:
    """Returns the preset with scales that every reader will hold as they are."""
    recipe, dtype = Recipe.of(name), model.dtype
    if name not in ("w4a16", "int8", "int8-static", "fp8", "nvfp4"):
        raise ValueError(f"torchq: {FORMAT} can't hold the recipe {name!r}; {ADVICE}")
    if name == "nvfp4":
        return replace(recipe, weights=Weights("nvfp4", scale_dtype=torch.float8_e8m0fnu))
    if dtype.itemsize == 2 and not recipe.weights.scale_dtype:
        return replace(recipe, weights=replace(recipe.weights, scale_dtype=dtype))
    return recipe


def layers_without_codes(model: Any) -> list[str]:
    """Names the float model's layers that would be decoded, and so gain nothing from rounding."""
    return [
        name
        for name, layer in model.named_modules()
        if any(not _pieces(model, model, joined(name, s.name), s) for s in slots_of(layer))
    ]


def check_request(model: Any, recipe: Recipe, skip: Iterable[str]) -> None:
    """Raises what `write` would, had this float model on the meta device been quantized so."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trial = quantize_model(copy.deepcopy(model), recipe, skip=skip, progress=False)
    _contents(trial, Notes())


def write(model: Any, drafts: Path, notes: Notes) -> None:
    twin, floats, layers, schemes, settings = _contents(model, notes)
    values = {n: x.decoded_weight() if isinstance(x, Slot) else x for n, x in floats.items()}
    tensors = internals.as_checkpoints_have_them(twin, {n: x.cpu() for n, x in values.items()})
    tensors |= compressed_writing.tensors_of(layers, schemes, model.dtype, notes)
    files.write(drafts / "model.safetensors", tensors, {"format": "pt"})
    config = copy.deepcopy(model.config)
    internals.forget_quantization(config)
    config.quantization_config = settings
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(drafts)
    if model.can_generate():
        model.generation_config.to_json_file(drafts / "generation_config.json")


def _contents(model: Any, notes: Notes) -> _Contents:
    config = copy.deepcopy(model.config)
    internals.forget_quantization(config)
    with torch.device("meta"):
        twin = type(model)(config)
    for name, module in twin.named_modules():
        if internals.is_replaced_for(FORMAT, module):
            cause = "transformers would look for other layers in its place"
            raise refusal(name, FORMAT, cause, "save it in torchq's own format")
    floats, layers = _floats_and_layers(model, twin, notes)
    expected = twin.state_dict()
    shapes = internals.as_checkpoints_have_them(twin, {name: expected[name] for name in floats})
    floating = {name.removesuffix(".weight") for name, x in shapes.items() if x.ndim == 2}
    linear = {name for name, layer in twin.named_modules() if isinstance(layer, torch.nn.Linear)}
    floating |= linear - {layer.module for layer in layers.values()}
    schemes = compressed_schemes.choose_schemes(layers, floating, notes)
    settings = compressed_schemes.settings_of(layers, schemes, floating)
    return _Contents(twin, floats, layers, schemes, settings)


def _floats_and_layers(
    model: Any, twin: Any, notes: Notes
) -> tuple[dict[str, Tensor | Slot], dict[str, StoredLayer]]:
    floats, layers = dict[str, Tensor | Slot](), dict[str, StoredLayer]()
    held: dict[str, Any] = model.state_dict(keep_vars=True)
    slots = {
        joined(module, slot.name): slot
        for module, layer in quantized_layers(model).items()
        for slot in slots_of(layer)
    }
    held |= {name: slot.matrix for name, slot in slots.items()}
    ties = twin.all_tied_weights_keys
    for name in twin.state_dict():
        if name in ties and held.get(name) is held.get(ties[name]):
            continue
        if name not in held:
            raise refusal(name, FORMAT, "torchq has rebuilt its layer", "skip it")
        if (slot := slots.get(name)) is None:
            floats[name] = held[name].detach()
        elif pieces := _pieces(model, twin, name, slot):
            module = name.rpartition(".")[0]
            layers |= {piece: StoredLayer(module, slot, rows) for piece, rows in pieces.items()}
        else:
            floats[name] = slot
            notes.add("only the main blocks' linear layers hold codes, so {} went as floats", name)
    if not layers:
        raise ValueError(
            f"torchq: the model has no quantized layer that {FORMAT} holds, which is a Linear or "
            "an expert in one of its blocks, and not a convolution or GPT-2's Conv1D"
        )
    return floats, layers


def _pieces(model: Any, twin: Any, name: str, slot: Slot) -> dict[str, Tensor]:
    """Returns the linear layers that a checkpoint has for this matrix, each with its rows."""
    # Readers expect a model that also sees or hears to keep those parts floating.
    has_towers = model.can_generate() and hasattr(model.config, "text_config")
    if (
        slot.kind.name not in ("Linear", "Experts")
        or not _IN_A_BLOCK.search(name)
        or _ROUTER.search(name)
        # A single output is a gate.
        or slot.size[0] == 1
        or (has_towers and slot.layer not in model.get_decoder().modules())
    ):
        return {}
    rows = slot.kind.as_weight(slot.layer, slot.name, torch.arange(slot.size[0])[:, None])
    pieces = internals.as_checkpoints_have_them(twin, {name: rows})
    pattern = compressed_schemes.EXPERT_LAYERS if slot.kind.name == "Experts" else ".*"
    if all(
        re.fullmatch(rf"{pattern}\.weight", n) and p.shape[1:] == (1,) for n, p in pieces.items()
    ):
        return {n.removesuffix(".weight"): piece[:, 0] for n, piece in pieces.items()}
    return {}

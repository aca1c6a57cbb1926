"""Writes a compressed-tensors checkpoint, which vLLM and transformers read."""

import copy
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._integrations.transformers import internals
from torchq._models.modules import joined
from torchq._models.slots import Slot, quantized_layers, slots_of
from torchq._models.swapping import InputSchemes
from torchq._recipes import Recipe, Weights
from torchq._storage import files
from torchq._storage.formats.codes import Codes, held_exactly, packed
from torchq._storage.formats.fp8 import for_each_row
from torchq._storage.formats.notes import Notes, codes_to_export, refusal

_ADVICE = "quantize the float model with 'w4a16', 'int8', 'fp8' or 'nvfp4'"
# vLLM joins each of these sets of layers into one, with one scheme and one tensor scale.
_JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3")
_SMALLEST_GROUP, _SMALLEST_USUAL_GROUP, _TILE = 16, 32, 128
_NO_NVFP4_EXPERTS = "transformers would ignore the experts' tensor scales", "use 'w4a16' or 'fp8'"


class _Layer(NamedTuple):
    """A linear layer or one expert of the checkpoint. `module` is its name in the model."""

    module: str
    slot: Slot
    codes: Codes


def exact_recipe(name: str, model: Any) -> Recipe:
    """Returns the preset with scales that every reader will hold as they are."""
    recipe, dtype = Recipe.of(name), model.dtype
    if name not in ("w4a16", "int8", "int8-static", "fp8", "nvfp4"):
        raise ValueError(f"torchq: compressed-tensors can't hold the recipe {name!r}; {_ADVICE}")
    if name == "nvfp4":
        if any(s.kind.name == "Experts" for layer in model.modules() for s in slots_of(layer)):
            raise refusal("experts", "compressed-tensors", *_NO_NVFP4_EXPERTS)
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


def write(model: Any, folder: Path, tokenizer: Any, notes: Notes) -> None:
    if (folder / "model.safetensors.index.json").exists():
        raise FileExistsError(f"torchq: {folder} holds another model's shards; name a new folder")
    config = copy.deepcopy(model.config)
    internals.forget_quantization(config)
    with torch.device("meta"):
        twin = type(model)(copy.deepcopy(config))
    floats, layers = _contents(model, twin, notes)
    _share_group_sizes(layers, notes)
    _share_tensor_scales(layers, notes)
    tensors = internals.as_checkpoints_have_them(twin, floats)
    ignored = {name.removesuffix(".weight") for name, x in tensors.items() if x.ndim == 2}
    modules = {layer.module for layer in layers.values()}
    ignored |= {n for n, m in twin.named_modules() if isinstance(m, torch.nn.Linear)} - modules
    schemes: dict[str, list[str]] = {}
    # transformers joins int8 experts only if they are packed, which means with a floating input.
    has_experts = any(layer.slot.kind.name == "Experts" for layer in layers.values())
    for name, layer in layers.items():
        may_round = not has_experts or layer.codes.zero_point is None
        scheme, own = _encoded(layer, model.dtype, notes, may_round=may_round)
        tensors |= {f"{name}.{role}": tensor for role, tensor in own.items()}
        schemes.setdefault(json.dumps(scheme), []).extend({name: 0, layer.module: 0})
    config.quantization_config = _settings(schemes, ignored)
    config.architectures, config.dtype = [type(model).__name__], model.dtype

    folder.mkdir(parents=True, exist_ok=True)
    files.write(folder / "model.safetensors", tensors, {"format": "pt"})
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _settings(schemes: dict[str, list[str]], ignored: set[str]) -> dict[str, Any]:
    groups = [
        json.loads(scheme) | {"targets": ["Linear"] if len(schemes) == 1 else sorted(set(names))}
        for scheme, names in schemes.items()
    ]
    first, *others = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if others else first,
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }


def _contents(model: Any, twin: Any, notes: Notes) -> tuple[dict[str, Tensor], dict[str, _Layer]]:
    """Returns the float tensors by their names in the model, and the layers by the checkpoint's."""
    expected, layers = twin.state_dict(), dict[str, _Layer]()
    held: dict[str, Any] = model.state_dict(keep_vars=True)
    slots = {
        joined(module, slot.name): slot
        for module, layer in quantized_layers(model).items()
        for slot in slots_of(layer)
    }
    held |= {name: slot.matrix for name, slot in slots.items()}
    ties = twin.all_tied_weights_keys
    floats = {}
    for name in (n for n in expected if n not in ties or held.get(n) is not held.get(ties[n])):
        if name not in held:
            raise refusal(name, "compressed-tensors", "torchq has rebuilt its layer", "skip it")
        if (slot := slots.get(name)) is None:
            floats[name] = held[name].detach().cpu()
        elif pieces := _pieces(model, twin, name, slot):
            codes = codes_to_export(slot, name, "compressed-tensors", _ADVICE)
            module = name.rpartition(".")[0]
            layers |= {n: _Layer(module, slot, codes.rows(rows)) for n, rows in pieces.items()}
        else:
            floats[name] = slot.decoded_weight().cpu()
            notes.add("only the main blocks' linear layers hold codes, so {} went as floats", name)
    if not layers:
        raise ValueError(
            "torchq: the model has no quantized layer that compressed-tensors holds, which is a "
            "Linear or an expert, and not a convolution or GPT-2's Conv1D"
        )
    return floats, layers


def _pieces(model: Any, twin: Any, name: str, slot: Slot) -> dict[str, Tensor]:
    """Returns the linear layers that a checkpoint has for this matrix, each with its rows."""
    # Readers expect a model that also sees or hears to keep those parts floating.
    has_towers = model.can_generate() and hasattr(model.config, "text_config")
    is_spared = slot.layer is model.get_output_embeddings() or (
        has_towers and slot.layer not in model.get_decoder().modules()
    )
    if slot.kind.name in ("Linear", "Experts") and not is_spared:
        rows = slot.kind.as_weight(slot.layer, slot.name, torch.arange(slot.size[0])[:, None])
        pieces = internals.as_checkpoints_have_them(twin, {name: rows})
        if all(n.endswith(".weight") and p.shape[1:] == (1,) for n, p in pieces.items()):
            return {n.removesuffix(".weight"): piece[:, 0] for n, piece in pieces.items()}
    return {}


def _share_group_sizes(layers: dict[str, _Layer], notes: Notes) -> None:
    """Gives each type one size of group, which divides every row, since readers expect that."""
    grouped = {name: layer for name, layer in layers.items() if layer.slot.matrix.block_size}
    sizes: dict[str, int] = {}
    for module, _, codes in grouped.values():
        own = math.gcd(codes.block_size, columns := codes.codes.shape[1])
        if own < _SMALLEST_GROUP:
            cause = f"its {columns} columns are not whole groups"
            raise refusal(module, "compressed-tensors", cause, "skip it")
        if own < _SMALLEST_USUAL_GROUP and codes.tensor_scale is None:
            notes.add(
                f"{{}} made the groups as small as {own}, which a server may not take", module
            )
        sizes[codes.qtype] = math.gcd(own, sizes.get(codes.qtype, 0))
    for name, layer in grouped.items():
        layers[name] = layer._replace(codes=layer.codes.in_blocks_of(sizes[layer.codes.qtype]))


def _share_tensor_scales(layers: dict[str, _Layer], notes: Notes) -> None:
    """Gives the layers that vLLM joins one tensor scale, where that changes no value."""
    for parent, _, role in [name.rpartition(".") for name in layers]:
        roles = next((each for each in _JOINED if each[0] == role), ())
        own = {n: layers[n].codes for n in (f"{parent}.{r}" for r in roles) if n in layers}
        if len({(codes.qtype, codes.block_size) for codes in own.values()}) > 1:
            notes.add("vLLM won't load {}, whose joined layers differ in scheme", parent)
        known = {name: c.tensor_scale for name, c in own.items() if c.tensor_scale is not None}
        if not known:
            continue
        shared = max(known.values(), key=float)
        scales = {
            name: own[name].scale.view(torch.float8_e4m3fn).double() * mine / shared
            for name, mine in known.items()
        }
        if not all(held_exactly(scale, torch.float8_e4m3fn) for scale in scales.values()):
            notes.add(
                "vLLM would give wrong results, since it keeps one tensor scale for the layers of "
                "{}; quantize with Weights('nvfp4', scale_dtype=torch.float8_e8m0fnu)",
                parent,
            )
            continue
        for name, scale in scales.items():
            bits = scale.to(torch.float8_e4m3fn).view(torch.uint8)
            codes = replace(own[name], scale=bits, tensor_scale=shared)
            layers[name] = layers[name]._replace(codes=codes)


def _encoded(
    layer: _Layer, dtype: torch.dtype, notes: Notes, *, may_round: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns the layer's scheme as the config has it, and its tensors."""
    name, slot, codes = layer
    is_integer, size = codes.zero_point is not None, codes.block_size
    if not is_integer and codes.qtype not in ("float8_e4m3fn", "nvfp4"):
        cause = "it has offsets" if codes.offset is not None else f"it is {codes.qtype}"
        raise refusal(name, "compressed-tensors", cause, _ADVICE)
    weights: dict[str, Any] = {"num_bits": codes.bits, "type": "int" if is_integer else "float"}
    weights["symmetric"] = codes.is_symmetric or not is_integer
    is_grouped = size < codes.codes.shape[1] or bool(slot.matrix.block_size)
    weights |= {"strategy": "group", "group_size": size} if is_grouped else {"strategy": "channel"}
    tiles = codes.scale[::_TILE]
    is_tiled = codes.qtype == "float8_e4m3fn" and is_grouped and size == _TILE
    is_tiled = is_tiled and torch.equal(for_each_row(tiles, _TILE, len(codes.scale)), codes.scale)
    may_round = may_round and codes.bits == 8 and (is_tiled or not is_grouped)
    inputs = _inputs(layer, notes) if may_round else None
    if is_tiled:
        codes = replace(codes, scale=tiles)
        weights |= {"strategy": "block", "group_size": None, "block_structure": [_TILE, _TILE]}
        inputs = inputs and inputs | {"strategy": "group", "group_size": _TILE}
    if inputs is None and any(InputSchemes.of(slot.layer)):
        notes.add("the input of {} will stay floating", name)
    tensors = {"weight_scale": codes.scale}
    if inputs and not inputs["dynamic"] and slot.input_scale is not None:
        tensors["input_scale"] = slot.input_scale.cpu().reshape(1)
    if codes.tensor_scale is not None:
        if slot.kind.name == "Experts":
            raise refusal(name, "compressed-tensors", *_NO_NVFP4_EXPERTS)
        form = "nvfp4-pack-quantized"
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        tensors = {
            "weight_packed": packed(codes.codes, 4),
            "weight_scale": codes.scale.view(torch.float8_e4m3fn),
            "weight_global_scale": 1 / codes.tensor_scale.reshape(1),
        }
    elif not is_integer:
        form = "float-quantized" if inputs else "naive-quantized"
        tensors["weight"] = codes.codes.view(torch.float8_e4m3fn)
    elif inputs:
        form, tensors["weight"] = "int-quantized", (codes.codes - 128).view(torch.int8)
    else:
        form, tensors["weight_packed"] = "pack-quantized", _words(codes.codes, codes.bits)
        tensors["weight_shape"] = torch.tensor(codes.codes.shape)
        if codes.zero_point is not None and not codes.is_symmetric:
            tensors["weight_zero_point"] = _words(codes.zero_point.T, codes.bits).T
    if codes.tensor_scale is None and held_exactly(codes.scale, dtype):
        tensors["weight_scale"] = codes.scale.to(dtype)
    elif codes.tensor_scale is None:
        notes.add(f"readers may round the scales of {{}} to {dtype}; use that as scale_dtype", name)
    return {"format": form, "weights": weights, "input_activations": inputs}, tensors


def _inputs(layer: _Layer, notes: Notes) -> dict[str, Any] | None:
    """Says how readers are to round the input of 8-bit weights that have a scale for each row."""
    is_integer = layer.codes.zero_point is not None
    wanted = "int8" if is_integer else "float8_e4m3fn"
    own = next((s for s in InputSchemes.of(layer.slot.layer) if s and s.qtype == wanted), None)
    if own is None or (is_integer and not layer.codes.is_symmetric):
        return None
    is_dynamic = layer.slot.input_scale is None
    if own.block_size != -1:
        notes.add(
            "the input of {} will have one scale for each token, and not for each block. That is "
            "less faithful, so use a Recipe with no cpu_activations to keep it floating",
            layer.module,
        )
    kind, strategy = "int" if is_integer else "float", "token" if is_dynamic else "tensor"
    return {
        "num_bits": 8,
        "type": kind,
        "symmetric": True,
        "strategy": strategy,
        "dynamic": is_dynamic,
    }


def _words(fields: Tensor, bits: int) -> Tensor:
    stream = packed(fields, bits)
    return pad(stream, (0, -stream.shape[1] % 4)).flatten().view(torch.int32).view(len(fields), -1)

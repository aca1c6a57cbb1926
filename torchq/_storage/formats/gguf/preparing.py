"""Says how to quantize a float model so that GGUF holds its codes as they are."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torchq._calibration.options import Cost, FormatLimits
from torchq._models.slots import Slot, slots_of
from torchq._recipes import Recipe, Weights
from torchq._storage.formats.gguf import mixes
from torchq._storage.formats.gguf.blocks import width_of
from torchq._storage.formats.gguf.contents import Contents, plan_for
from torchq._storage.formats.gguf.mixes import WEIGHTS
from torchq._storage.formats.gguf.parameters import HEAD, Parameter
from torchq._storage.formats.notes import Notes

_PRESETS = {"int4": "Q4_1", "int5": "Q5_1", "int8": "Q8_0", "mxfp4": "MXFP4", "nvfp4": "NVFP4"}
_SHORT_BLOCKS = "Q4_0", "IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0"
_K_QUANTS = "Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K"
# A k-quant has the best weights for its size, but llama.cpp rounds the others' inputs more finely.
_LONG_ROWS = *_K_QUANTS, "IQ4_NL", "Q5_0", "Q8_0"
# A bound on the settings other than the tokenizer's, with any rotary factors.
_SETTINGS_BYTES = 8192


class Request(NamedTuple):
    """`skip` names the layers that the files hold as floats."""

    recipe: Recipe
    skip: list[str]
    limits: FormatLimits


def request_for(model: Any, processor: Any, name: str, notes: Notes) -> Request:
    """Checks that GGUF can describe the float model, which may be empty.

    It notes now what the file won't hold, so that the caller can stop before any work.

    Args:
        name: A preset's, or llama.cpp's for a mix of types.
    """
    if name.islower() and name not in _PRESETS:
        raise ValueError(
            f"torchq: GGUF can't hold the recipe {name!r}; use a name such as Q4_K_M, or "
            f"{', '.join(_PRESETS)}"
        )
    architecture, contents, _ = plan = plan_for(model, processor, notes)
    if name == "nvfp4" and not plan.takes_tensor_scales:
        raise ValueError(
            f"torchq: llama.cpp misses NVFP4's tensor scales in this {architecture.name}; use "
            "--recipe Q4_K_M"
        )
    labels, skip = _labels(model, contents)
    widths = {label: _longest_block(contents.parameters[key]) for key, label in labels.items()}

    if name in _PRESETS:
        main = _PRESETS[name]
        unfit = [label for label, width in widths.items() if width % width_of(main)]
        usual, surplus = dict.fromkeys(unfit, WEIGHTS["IQ4_NL"]), None
    else:
        main = mixes.main_type(name := mixes.full_name(name))
        kinds, surplus = _usual_types(name, contents, labels)
        usual = {
            label: WEIGHTS[_within(kinds[key], widths[label])] for key, label in labels.items()
        }
        surplus = surplus if main in _K_QUANTS[:-1] else None
    base = Recipe.of(name if name in ("mxfp4", "nvfp4") else "int4")
    limits = FormatLimits(
        narrow=(),
        widest=WEIGHTS["Q8_0"],
        extra_bytes=_extra_bytes(model, contents),
        costs={label: _costs(key, contents) for key, label in labels.items()},
        usual=usual,
        surplus=surplus,
    )
    return Request(replace(base, weights=WEIGHTS[main]), skip, limits)


def _labels(model: Any, contents: Contents) -> tuple[dict[str, str], list[str]]:
    """Returns the label of each parameter that gets codes, and the names of the other layers."""
    modules = reversed(list(model.named_modules(remove_duplicate=False)))
    names = {layer: name for name, layer in modules if slots_of(layer)}
    slots = {key: held for key, held in contents.weights.items() if isinstance(held, Slot)}
    floating = {
        slot.layer
        for key, slot in slots.items()
        if not contents.parameters[key].takes_codes or _longest_block(contents.parameters[key]) < 32
    }
    labels = {k: s.label(names[s.layer]) for k, s in slots.items() if s.layer not in floating}
    # A tied head is not written, and goes as its table does.
    written = {slot.layer for slot in slots.values()} | {model.get_output_embeddings()}
    return labels, [
        name for layer, name in names.items() if layer in floating or layer not in written
    ]


def _costs(key: str, contents: Contents) -> dict[Weights, Cost]:
    parameter, own = contents.parameters[key], _own_settings(contents)
    name, count = parameter.pieces[0].name, math.prod(parameter.shape)
    # These are the shares of it that one token meets, and that each token of a prompt does.
    shares = [own["expert_used_count"] / own["expert_count"] if "_exps." in name else 1.0] * 2
    if "token_embd" in name or key == HEAD:
        is_head = name == ("output.weight" if HEAD in contents.weights else "token_embd.weight")
        shares = [float(is_head), 0.0]
    return {
        WEIGHTS[kind]: Cost(
            mixes.bytes_of(kind, count),
            tuple(count * a * b for a, b in zip(shares, mixes.TIMES[kind], strict=True)),
            width_of(kind),
        )
        for kind in (_LONG_ROWS if _longest_block(parameter) == 256 else _SHORT_BLOCKS)
    }


def _own_settings(contents: Contents) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in contents.settings.items()}


def _longest_block(parameter: Parameter) -> int:
    """Returns the greatest power of two of columns that stay together, up to a super-block."""
    width = math.gcd(parameter.pieces[0].shape[-1], 256)
    while parameter.columns is not None and (parameter.columns.view(-1, width).diff() != 1).any():
        width //= 2
    return width


def _within(kind: str, width: int) -> str:
    """Gives the best type of no more bytes, if reordered columns would split super-blocks."""
    if width % width_of(kind) == 0:
        return kind
    smaller = [k for k in _SHORT_BLOCKS if mixes.bytes_of(k, 256) <= mixes.bytes_of(kind, 256)]
    return smaller[-1] if smaller else "IQ4_NL"


def _usual_types(
    name: str, contents: Contents, labels: Mapping[str, str]
) -> tuple[dict[str, str], int]:
    """Returns each parameter's type in llama.cpp's mix, and a bound on our bytes beyond those."""
    own = _own_settings(contents)
    heads, shared = own["attention.head_count"], own.get("attention.head_count_kv")
    # llama.cpp goes by the first block.
    shared = shared[0] if isinstance(shared, list) else shared or heads
    traits = mixes.Traits(
        own["block_count"],
        heads // shared if shared else 0,
        own.get("expert_count", 0),
        HEAD not in contents.weights,
    )
    matrices = {
        key: parameter
        for key, parameter in contents.parameters.items()
        if key in contents.weights and (parameter.takes_codes or parameter.whole)
    }
    by_piece = mixes.usual_types(
        name, [p for each in matrices.values() for p in each.pieces], traits
    )
    kinds, surplus = {key: by_piece[each.pieces[0].name] for key, each in matrices.items()}, 1024
    for key, parameter in matrices.items():
        count, held = math.prod(parameter.shape), contents.weights[key]
        if key in labels:
            kind = _within(kinds[key], _longest_block(parameter))
            surplus += mixes.bytes_of(kind, count) - mixes.bytes_of(kinds[key], count)
        elif isinstance(held, Slot) and parameter.pieces[0].shape[-1] % 32 == 0:
            surplus += held.weight.nbytes - mixes.bytes_of(kinds[key], count)
    return kinds, surplus


def _extra_bytes(model: Any, contents: Contents) -> int:
    """Returns a bound on what the file takes beyond a checkpoint, apart from its codes."""
    settings = contents.settings.values()
    values = (x for each in settings for x in (each if type(each) is list else [each]))
    size = sum(8 + len(each.encode()) if isinstance(each, str) else 4 for each in values)
    # A checkpoint holds what the file leaves out, and may have fewer bits for what it keeps.
    size -= sum(each.nbytes for each in model.parameters())
    for key, held in contents.weights.items():
        weight = held.weight if isinstance(held, Slot) else held
        is_widened = not isinstance(held, Slot) or contents.parameters[key].needs_float32
        is_copy = key == HEAD and weight is model.get_input_embeddings().weight
        size += (
            weight.numel() * 17 // 16
            if is_copy
            else weight.numel() * (4 if is_widened else weight.itemsize)
        )
    return size + _SETTINGS_BYTES

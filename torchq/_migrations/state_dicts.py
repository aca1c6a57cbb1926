"""Lets the state dicts of release 1 load as they were stored, where recipes have changed since.

Adapters, and heads that are still to be trained, now stay floating. Each gets a hook, which makes
the change after all if a state dict has the tensors for it. Pickles name these hooks.

Other layers were floating then, and are covered now. Each is marked, and is made floating again if
a state dict has it so.
"""

import warnings
from collections.abc import Container, Mapping
from copy import deepcopy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq._models import weight_norms
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import (
    NEWLY_COVERED,
    PREPARED_MARKER,
    QuantizedWeight,
    Quantizers,
    adopt_quantized_weights,
    attach_quantizers,
    restore_float_weights,
)
from torchq.nn._combining import own_class_of
from torchq.nn._layers import PreparedLayer, QuantizedLayer, before_loading

_KINDS_OF_RELEASE_1 = "Linear", "TransposedLinear", "Embedding", "Conv1d", "Conv2d"
# Tied layers are loaded one by one. The first leaves its new weight here for the others.
_floating_ties: WeakKeyDictionary[Module, Parameter] = WeakKeyDictionary()


def is_beyond_release_1(layer: Module) -> bool:
    """Returns whether release 1 could not have made this quantized or prepared layer."""
    is_new_kind = slots_of(layer)[0].kind.name not in _KINDS_OF_RELEASE_1
    return is_new_kind or bool(own_class_of(layer) or weight_norms.folded_norms_of(layer))


def mark_if_newly_covered(layers: list[Any]) -> None:
    """Takes layers that have just changed together, and marks them if release 1 left them all."""
    for layer in layers if any(map(is_beyond_release_1, layers)) else ():
        setattr(layer, NEWLY_COVERED, True)
        if isinstance(layer, PreparedLayer):
            marker = slots_of(layer)[0].weight.new_ones((), dtype=torch.int64)
            layer.register_buffer(PREPARED_MARKER, marker)


@torch.inference_mode(False)
@torch.no_grad()
def float_if_stored_so(layer: Module, state: Container[str], prefix: str) -> None:
    slots = slots_of(layer) if NEWLY_COVERED in vars(layer) else []
    is_floating = [weight_norms.holds_float_weight(state, prefix, slot.name) for slot in slots]
    if not slots or not all(is_floating) or prefix + PREPARED_MARKER in state:
        return
    # An empty weight beside codes is only a guard against readers that don't know them.
    if f"{prefix}{slots[0].attributes.matrix}.codes" in state:
        return
    restore_float_weights(layer, {slot: _float_weight(slot) for slot in slots})
    weight_norms.unfold(layer)
    warnings.warn(
        f"torchq: this state has a {type(layer).__name__} in floating point, as torchq 0.1 left "
        "it, so that layer is floating again. If the state is a float model's, load it before "
        "quantizing instead",
        stacklevel=1,
    )


before_loading.append(float_if_stored_so)


def _float_weight(slot: Slot) -> Any:
    if isinstance(slot.layer, PreparedLayer):
        return slot.weight
    if slot.matrix not in _floating_ties:
        values = slot.decoded_weight()
        trains = all(bias.requires_grad for bias in slot.layer.parameters(recurse=False))
        _floating_ties[slot.matrix] = Parameter(values.contiguous(), trains)
    return _floating_ties[slot.matrix]


def expect_codes(layer: Module, weights: Mapping[Slot, QuantizedWeight]) -> None:
    """Has the layer quantized as `weights` are, if it is ever given codes. It keeps no values."""
    empty = {
        slot.name: QuantizedWeight(
            deepcopy(weights[slot].matrix, _as_meta(weights[slot].matrix)),
            weights[slot].inputs,
            None if weights[slot].input_scale is None else 1.0,
            None if weights[slot].input_zero_point is None else 0,
        )
        for slot in slots_of(layer)
    }
    layer.register_load_state_dict_pre_hook(partial(quantize_if_given_codes, empty))


def expect_quantizers(layer: Module, quantizers: Mapping[Slot, Quantizers]) -> None:
    """Has the layer prepared with these quantizers, if it is ever given a state for them."""
    by_name = {slot.name: quantizers[slot] for slot in slots_of(layer)}
    layer.register_load_state_dict_pre_hook(partial(prepare_if_given_ranges, by_name))


def quantize_if_given_codes(
    empty: dict[str, QuantizedWeight], layer: Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    slots = slots_of(layer)
    if _is_floating(layer) and f"{prefix}{slots[0].attributes.matrix}.codes" in state:
        weights = {}
        for slot in slots:
            matrix = deepcopy(empty[slot.name].matrix).to_empty(device=slot.weight.device)
            weights[slot] = empty[slot.name]._replace(matrix=matrix.to(slot.weight.dtype))
        adopt_quantized_weights(layer, weights)
        slots[0].kind.follow_state(layer, state, prefix)


def prepare_if_given_ranges(
    by_name: dict[str, Quantizers], layer: Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    slots = slots_of(layer)
    names = slots[0].attributes.weight_quantizer, slots[0].attributes.input_quantizer
    if _is_floating(layer) and any(f"{prefix}{name}.range.low" in state for name in names):
        attach_quantizers(layer, {slot: deepcopy(by_name[slot.name]) for slot in slots})
        layer.to(slots[0].weight.device)
        slots[0].kind.follow_state(layer, state, prefix)


def take_stored_copies(model: Module, state: dict[str, Any], adapter_name: str) -> None:
    """Quantizes the copies that an adapter holds as codes, as those of release 1 may."""
    for name, wrapper in model.named_modules():
        copies: Any = dict(wrapper.named_children()).get("modules_to_save", {})
        if adapter_name not in copies:
            continue
        own = {k.removeprefix(f"{name}."): v for k, v in state.items() if k.startswith(f"{name}.")}
        if any(key.endswith("matrix.codes") for key in own):
            copies[adapter_name].load_state_dict(own, strict=False)
            warnings.warn(
                f"torchq: this adapter holds {name!r} as codes, so that layer won't train "
                "further unless you call torchq.dequantize_model on it",
                stacklevel=4,
            )


def _is_floating(layer: Module) -> bool:
    return not isinstance(layer, QuantizedLayer | PreparedLayer)


def _as_meta(module: Module) -> dict[int, Tensor]:
    """Returns a memo that makes `deepcopy` put a module's buffers on the meta device."""
    return {id(buffer): torch.empty_like(buffer, device="meta") for buffer in module.buffers()}

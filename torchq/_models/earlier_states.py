"""Lets the state dicts of release 1 load into layers that it changed, and that now stay floating.

Those are adapters, and heads that are still to be trained. Each gets a hook, which makes the change
after all if a state dict that is being loaded has the tensors for it. Pickles name these hooks.
"""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._models.rewriting import (
    QuantizedWeight,
    Quantizers,
    adopt_quantized_weights,
    attach_quantizers,
)
from torchq._models.slots import Slot, slots_of
from torchq.nn._layers import PreparedLayer, QuantizedLayer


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

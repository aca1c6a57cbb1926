"""Loads the adapters and new heads that 0.1 quantized, and that now stay floating to be trained.

Such a layer is torch's own, so only a hook can see its state. The hook makes the change after all
if that state has the tensors for it.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch.nn import Module

from torchq import nn
from torchq._migrations.state_dicts import upgrade_state
from torchq._models.plan import Job
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import (
    QuantizedWeight,
    Quantizers,
    adopt_quantized_weights,
    attach_quantizers,
)
from torchq._rounding.weights import quantize_weights
from torchq.nn._layers import PreparedLayer, QuantizedLayer
from torchq.nn._state import Loading


class _Hook(functools.partial[None]):
    """Stays out of pickles, which get a function that does nothing in its place."""

    def __deepcopy__(self, memo: object) -> "_Hook":
        return self

    def __reduce__(self) -> Any:
        return getattr, ("", "format")


def expect_codes(jobs: Iterable[Job]) -> None:
    """Has each of these jobs done after all, if its layers are ever given codes."""
    for planned in (planned for job in jobs for planned in job.matrices):
        source, is_static = planned.slot.as_matrix().to("meta"), bool(planned.recipe._static)
        matrix = nn.Matrix(quantize_weights(source, planned.recipe.weights, None))
        static = (1.0, 0) if is_static else ()
        weight = QuantizedWeight(matrix, planned.input_schemes(is_static=is_static), *static)
        expect_codes_like(dict.fromkeys(planned.slots.values(), weight))


def expect_codes_like(weights: Mapping[Slot, QuantizedWeight]) -> None:
    """Has float layers quantized as these weights are, if they are ever given codes."""
    # 0.1 quantized no layer that has several matrices.
    for slot, weight in ((slot, each) for slot, each in weights.items() if slot.name == "weight"):
        on_meta = {id(b): torch.empty_like(b, device="meta") for b in weight.matrix.buffers()}
        empty = weight._replace(matrix=deepcopy(weight.matrix, on_meta), input_order=None)
        hook = _Hook(quantize_if_given_codes, {slot.name: empty})
        slot.layer.register_load_state_dict_pre_hook(hook)


def expect_quantizers(layer: Module, quantizers: Mapping[Slot, Quantizers]) -> None:
    """Has the layer prepared with these quantizers, if it is ever given a state for them."""
    by_name = {slot.name: quantizers[slot] for slot in slots_of(layer)}
    layer.register_load_state_dict_pre_hook(_Hook(prepare_if_given_ranges, by_name))


def quantize_if_given_codes(empty: dict[str, QuantizedWeight], layer: Module, *rest: Any) -> None:
    loading, slots = Loading(*rest), slots_of(layer)
    if _is_floating(layer) and f"{loading.prefix}matrix.codes" in loading.state:
        weights = {}
        for slot in slots:
            matrix = deepcopy(empty[slot.name].matrix).to_empty(device=slot.weight.device)
            weights[slot] = empty[slot.name]._replace(matrix=matrix.to(slot.weight.dtype))
        adopt_quantized_weights(layer, weights)
        upgrade_state(layer, loading)


def prepare_if_given_ranges(by_name: dict[str, Quantizers], layer: Module, *rest: Any) -> None:
    loading, slots = Loading(*rest), slots_of(layer)
    names = slots[0].attributes.weight_quantizer, slots[0].attributes.input_quantizer
    if _is_floating(layer) and any(
        f"{loading.prefix}{n}.range.low" in loading.state for n in names
    ):
        attach_quantizers(layer, {slot: deepcopy(by_name[slot.name]) for slot in slots})
        layer.to(slots[0].weight.device)
        upgrade_state(layer, loading)


def for_peft(set_state: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `set_peft_model_state_dict`, which would fail to find a head's `weight`."""

    @functools.wraps(set_state)
    def wrapper(model: Module, state: Any, adapter_name: str = "default", **kwargs: Any) -> Any:
        state = _take_stored_copies(model, state, adapter_name)
        return set_state(model, state, adapter_name, **kwargs)

    return wrapper


def for_transformers(load: Callable[..., Any], read: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `load_adapter`, which would skip a head's codes. `read` reads an adapter's tensors."""

    @functools.wraps(load)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(model, *args, **kwargs)
        if any(key.endswith("matrix.codes") for key in result.unexpected_keys):
            given = inspect.signature(load).bind(model, *args, **kwargs).arguments
            state = given.get("adapter_state_dict") or read(
                str(given["peft_model_id"]), device="cpu", **given.get("adapter_kwargs") or {}
            )
            state = {name.removeprefix("base_model.model."): x for name, x in state.items()}
            _take_stored_copies(model, state, given.get("adapter_name") or "default")
        return result

    return wrapper


def _take_stored_copies(model: Module, state: dict[str, Any], adapter_name: str) -> dict[str, Any]:
    """Quantizes the copies that an adapter holds as codes, and returns its upgraded state."""
    for name, wrapper in model.named_modules():
        copies: Any = dict(wrapper.named_children()).get("modules_to_save", {})
        if adapter_name not in copies:
            continue
        own = {k.removeprefix(f"{name}."): v for k, v in state.items() if k.startswith(f"{name}.")}
        if any(key.endswith("matrix.codes") for key in own):
            copies[adapter_name].load_state_dict(own, strict=False)
            state = copies[adapter_name].state_dict(prefix=f"{name}.") | state
            warnings.warn(
                f"torchq: this adapter holds {name!r} as codes, so that layer won't train "
                "further unless you call torchq.dequantize_model on it",
                stacklevel=4,
            )
    return state


def _is_floating(layer: Module) -> bool:
    return not isinstance(layer, QuantizedLayer | PreparedLayer)

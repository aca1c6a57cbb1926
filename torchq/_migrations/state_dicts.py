"""Loads the state dicts of earlier releases as they were stored, where recipes have changed since.

0.1   left several kinds of layer floating, and its convolutions didn't round their inputs
0.2   described a matrix's scheme in the dict's `_metadata`, and not among its items
"""

import warnings
from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models import weight_norms
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import ROUNDS_WEIGHTS, restore_float_weights
from torchq.nn._combining import own_class_of
from torchq.nn._layers import PreparedLayer, QuantizedLayer
from torchq.nn._state import DESCRIPTION, Loading, describe

PLANAR_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.qat.Conv1d, nn.qat.Conv2d
_KINDS_OF_0_1 = "Linear", "TransposedLinear", "Embedding", "Conv1d", "Conv2d"
# Tied layers are loaded one by one, and all were floating if any one had to be. Until that one
# comes, the others wait here with their prefixes. Then it leaves its weight for the rest.
_waiting: WeakKeyDictionary[Module, WeakKeyDictionary[Module, str]] = WeakKeyDictionary()
_float_weights: WeakKeyDictionary[Module, Parameter] = WeakKeyDictionary()


def upgrade_state(module: Any, loading: Loading) -> None:
    """Brings a state up to date, or else the module that is about to load it back in time."""
    if isinstance(module, nn.Matrix):
        _describe_from_metadata(loading)
    elif isinstance(module, nn.Range):
        _add_range_flags(module, loading)
    else:
        for prefix in float_if_stored_so(module, loading.state, loading.prefix):
            for keys in (loading.missing_keys, loading.unexpected_keys):
                keys[:] = [key for key in keys if not key.startswith(prefix)]
        if isinstance(module, PLANAR_CONVOLUTIONS):
            _keep_input_as_stored(module, loading)


def was_floating_in_0_1(layer: Module) -> bool:
    """Returns whether 0.1 could not have made this quantized or prepared layer."""
    is_new_kind = slots_of(layer)[0].kind.name not in _KINDS_OF_0_1
    return is_new_kind or bool(own_class_of(layer) or weight_norms.folded_norms_of(layer))


def mark_prepared(layers: list[Any]) -> None:
    """Gives layers that were just prepared together a buffer, if 0.1 would have left them.

    Their state would otherwise be that of float layers, which is what 0.1 stored for them.
    """
    for layer in layers if any(map(was_floating_in_0_1, layers)) else ():
        marker = slots_of(layer)[0].weight.new_ones((), dtype=torch.int64)
        layer.register_buffer(ROUNDS_WEIGHTS, marker)


def float_if_stored_so(layer: Module, state: Container[str], prefix: str) -> list[str]:
    """Makes the layer floating if 0.1 stored it so.

    Returns:
        The prefixes of the layers before it that are tied to it, and have now become floating too.
    """
    if not _is_stored_floating(layer, state, prefix):
        return []
    waiting: dict[Module, str] = {}
    if isinstance(layer, QuantizedLayer):
        matrix = slots_of(layer)[0].matrix
        if not (was_floating_in_0_1(layer) or matrix in _float_weights):
            _waiting.setdefault(matrix, WeakKeyDictionary())[layer] = prefix
            return []
        waiting = dict(_waiting.pop(matrix, {}))
    with torch.inference_mode(False), torch.no_grad():
        for each in (*waiting, layer):
            restore_float_weights(each, {slot: _float_weight(slot) for slot in slots_of(each)})
            weight_norms.unfold(each)
    warnings.warn(
        f"torchq: this state has a {type(layer).__name__} in floating point, as torchq 0.1 left "
        "it, so that layer is floating again. If the state is a float model's, load it before "
        "quantizing instead",
        stacklevel=1,
    )
    return list(waiting.values())


def _is_stored_floating(layer: Any, state: Container[str], prefix: str) -> bool:
    if isinstance(layer, QuantizedLayer):
        # An empty weight beside codes is only a guard against readers that don't know them.
        sign = f"{slots_of(layer)[0].attributes.matrix}.codes"
    elif isinstance(layer, PreparedLayer) and hasattr(layer, ROUNDS_WEIGHTS):
        sign = ROUNDS_WEIGHTS
    else:
        return False
    return prefix + sign not in state and all(
        weight_norms.holds_float_weight(state, prefix, slot.name) for slot in slots_of(layer)
    )


def _float_weight(slot: Slot) -> Any:
    if isinstance(slot.layer, PreparedLayer):
        return slot.weight
    if slot.matrix not in _float_weights:
        trains = all(bias.requires_grad for bias in slot.layer.parameters(recurse=False))
        _float_weights[slot.matrix] = Parameter(slot.decoded_weight().contiguous(), trains)
    return _float_weights[slot.matrix]


def _keep_input_as_stored(layer: Any, loading: Loading) -> None:
    state, prefix = loading.state, loading.prefix
    if layer._cpu_input is None or f"{prefix}rounds_input" in state:
        return
    if isinstance(layer, QuantizedLayer):
        if f"{prefix}matrix.codes" in state:
            keep_input_floating(layer)
        return
    own = ["weight", *(f"weight_quantizer.{name}" for name in layer.weight_quantizer.state_dict())]
    if all(prefix + name in state for name in own):
        keep_input_floating(layer)
        warnings.warn(
            "torchq: this state dict is from a model whose convolutions did not round their "
            "inputs, so these no longer do. If it is a float model's, load it before "
            "prepare_qat instead",
            stacklevel=1,
        )


def keep_input_floating(convolution: Any) -> None:
    convolution._cpu_input = convolution._cuda_input = None
    buffers = ["rounds_input", "output_range"]
    if isinstance(convolution, QuantizedLayer):
        buffers += ["input_scale", "input_zero_point"]
    else:
        convolution.input_quantizer = None
    for name in buffers:
        convolution.register_buffer(name, None)


def _describe_from_metadata(loading: Loading) -> None:
    if "scheme" in loading.metadata:
        qtype, axis, block_size, *size = loading.metadata["scheme"]
        fields = {"qtype": qtype, "axis": axis, "block_size": block_size, "size": size}
        describe(loading.state, loading.prefix + DESCRIPTION, fields)


def _add_range_flags(range_: nn.Range, loading: Loading) -> None:
    """0.1 had a bool `frozen`, and no `started`."""
    state, prefix = loading.state, loading.prefix
    low, high, frozen = (state.get(prefix + name) for name in ("low", "high", "frozen"))
    if frozen is not None and not frozen.is_floating_point():
        state[prefix + "frozen"] = frozen.to(range_.frozen.dtype)
    is_missing = range_.started is not None and prefix + "started" not in state
    if is_missing and low is not None and high is not None:
        state[prefix + "started"] = (high > low).any().to(range_.frozen.dtype)

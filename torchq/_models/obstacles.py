"""The reasons why a layer can't be quantized, worded to follow its name in a message."""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized

from torchq._models.accelerate_hooks import forward_without_hook
from torchq._models.slots import slots_of
from torchq._torch_internals import parameter_table
from torchq.nn._kinds import any_kind_of
from torchq.nn._kinds.kind import CompoundKind
from torchq.nn._layers import PreparedLayer, QuantizedLayer

_HARMLESS_METHODS = "__init__", "__repr__", "extra_repr", "reset_parameters", "_reset_parameters"
# These packages put a tensor of a class of their own in the place of a quantized weight.
_OTHER_QUANTIZERS = {"bitsandbytes": "bitsandbytes", "torchao": "torchao", "optimum": "quanto"}


def obstacle(layer: Any) -> str | None:
    """Returns why this layer can't be quantized, or None if it can."""
    kind = any_kind_of(layer)
    is_opened = isinstance(kind, CompoundKind) and isinstance(layer, kind.opened_class)
    if is_opened or isinstance(layer, QuantizedLayer):
        return "already quantized"
    if isinstance(layer, PreparedLayer):
        return "it is prepared for training"
    if library := other_quantizer_of(layer):
        return f"{library} has quantized it"
    if kind is None:
        return f"no recipe covers {type(layer).__name__}"
    if getattr(forward_without_hook(layer), "__func__", None) is not kind.float_class.forward:
        return "it has its own forward"
    return (
        kind.obstacle(layer)
        or _obstacle_in_weights(layer, kind.weight_names(layer))
        or _obstacle_in_class(layer, kind.float_class)
    )


def other_quantizer_of(layer: Module) -> str | None:
    """Names the library other than torchq that has quantized the layer, if one has."""
    if type(vars(layer).get("quantization_scheme")).__module__.startswith("compressed_tensors"):
        return "compressed-tensors"
    packages = (type(p).__module__.partition(".")[0] for p in layer.parameters(recurse=False))
    return next((_OTHER_QUANTIZERS[name] for name in packages if name in _OTHER_QUANTIZERS), None)


def _obstacle_in_weights(layer: Module, names: list[str]) -> str | None:
    weights: list[Any] = [parameter_table(layer).get(name) for name in names]
    if any(weight is None for weight in weights) or is_parametrized(layer):
        return "its weight is computed"
    if any(torch.nn.parameter.is_lazy(weight) for weight in weights):
        return "its weight is not initialized yet"
    if any(hasattr(weight, "to_local") for weight in weights) or hasattr(layer, "unshard"):
        return "it is sharded"
    if not all(weight.is_floating_point() and weight.itemsize > 1 for weight in weights):
        return f"its weight is {weights[0].dtype}"
    return None


def _obstacle_in_class(layer: Module, float_class: type[Module]) -> str | None:
    """Finds a member that would be lost with the layer's class, or taken over by ours."""
    subclasses = [each for each in type(layer).__mro__ if each not in float_class.__mro__]
    added = [name for each in subclasses for name in vars(each) if _is_behaviour(each, name)]
    for slot in slots_of(layer):
        taken = (
            slot.attributes.matrix,
            slot.attributes.input_scale,
            slot.attributes.input_zero_point,
        )
        added += [name for name in taken if hasattr(layer, name)]
    return f"it has its own {added[0]}" if added else None


def _is_behaviour(subclass: type, name: str) -> bool:
    is_data = name.startswith("__") and not callable(vars(subclass)[name])
    return name not in _HARMLESS_METHODS and not is_data

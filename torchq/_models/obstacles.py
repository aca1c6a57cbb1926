"""The reasons why a layer can't be quantized, worded to follow its name in a message."""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from torchq._models.accelerate_hooks import forward_without_hook
from torchq._models.slots import slots_of
from torchq._torch_internals import parameter_table
from torchq.nn._kinds import any_kind_of
from torchq.nn._kinds.kind import CompoundKind, LayerKind, ModuleKind
from torchq.nn._layers import PreparedLayer, QuantizedLayer
from torchq.nn._wrappers import added_members, member_in_the_way

IS_A_ROUTER = "it is a router, whose choices rounding would change"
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
        name = type(layer).__name__
        is_router = name.endswith("Router") and hasattr(layer, "top_k")
        return IS_A_ROUTER if is_router else f"no recipe covers {name}"
    if getattr(forward_without_hook(layer), "__func__", None) is not type(layer).forward:
        return "it has its own forward"
    if any(map(torch.nn.parameter.is_lazy, layer.parameters(recurse=False))):
        return "its weight is not initialized yet"
    return (
        kind.obstacle(layer)
        or _obstacle_in_class(layer, kind)
        or _obstacle_in_weights(layer, kind.weight_names(layer))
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
    if any(hasattr(weight, "to_local") for weight in weights) or hasattr(layer, "unshard"):
        return "it is sharded"
    if not all(weight.is_floating_point() and weight.itemsize > 1 for weight in weights):
        return f"its weight is {weights[0].dtype}"
    return None


def _obstacle_in_class(layer: Module, kind: ModuleKind) -> str | None:
    """Finds a member that would bypass our class, or be taken over by it."""
    own, base = type_before_parametrizations(layer), kind.base_of(layer)
    if isinstance(kind, LayerKind):
        found = [member_in_the_way(own, base, kind.quantized_class, kind.weight_names(layer))]
    else:
        found = sorted(added_members(own, base), key=lambda name: name != "forward")
    for slot in slots_of(layer):
        found += [name for name in slot.attributes.of_a_quantized_layer if hasattr(layer, name)]
    return next((f"it has its own {name}" for name in found if name), None)

"""Recognizes PEFT's adapters in a model, without importing PEFT.

PEFT puts a wrapper in the place of a layer. The wrapper keeps that layer as `base_layer` or
`original_module`, and lists the attributes that hold its own weights in `adapter_layer_names`.
"""

from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from torchq.nn._kinds import compound_kind_of

IS_AN_ADAPTER = "it is an adapter, which stays trainable"
_WRAPPED = "base_layer", "original_module"


def is_wrapper(module: object) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def wrappers(model: Module) -> Iterator[Any]:
    return filter(is_wrapper, model.modules())


def unwrapped(layer: Any) -> Any:
    """Returns the layer that an adapter has wrapped, or the argument if it is no adapter."""
    while is_wrapper(layer):
        layer = next(getattr(layer, name) for name in _WRAPPED if hasattr(layer, name))
    return layer


def layers_to_keep(model: Module) -> dict[Module, str]:
    """Returns the layers that must stay floating for the adapters to work, each with the reason."""
    kept: dict[Module, str] = {}
    for wrapper in wrappers(model):
        for name, child in wrapper.named_children():
            if name not in _WRAPPED and not is_wrapper(child):
                kept |= dict.fromkeys(child.modules(), IS_AN_ADAPTER)
            elif name == "base_layer" and _writes_weights(wrapper):
                kept |= dict.fromkeys(child.modules(), "its adapter rewrites its weight")
    for module in model.modules():
        if hasattr(type(module), "get_prompt_embedding_to_save"):
            encoders = dict(module.named_children()).get("prompt_encoder", Module())
            kept |= dict.fromkeys(encoders.modules(), IS_AN_ADAPTER)
    return kept


def adapted_layers(model: Module) -> set[Module]:
    """Returns the layers whose weights a merge would change."""
    return {unwrapped(wrapper) for wrapper in wrappers(model) if hasattr(wrapper, "base_layer")}


def _writes_weights(wrapper: Any) -> bool:
    """These adapters put their sum in the place of the layer's weight during each call."""
    return "parameter_name" in vars(wrapper) or compound_kind_of(wrapper.base_layer) is not None

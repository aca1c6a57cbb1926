"""Recognizes and reads the layers that torch.ao has quantized, without importing it."""

from typing import Any

from torch import Tensor
from torch.nn import Module

CONVERT_FIRST = "torch.ao has quantized this model; convert it with torchq.from_torch first"
_PACKAGES = "torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized."
# These only hold a layer's packed weights, or compute in floating point.
_HELPERS = "LinearPackedParams", "EmbeddingPackedParams", "PackedParameter", "FloatFunctional"


def is_quantized_by_torch(module: Module) -> bool:
    """Returns whether this is one of torch.ao's converted modules, which may have no weights."""
    classes = [each for each in type(module).__mro__ if each.__module__.startswith(_PACKAGES)]
    return bool(classes) and classes[0].__name__ not in _HELPERS


def weights_of(layer: Any) -> dict[str, Tensor]:
    """Unpacks a module's weights, by their names in the float layer. Float16 ones are floating."""
    if not is_quantized_by_torch(layer):
        return {}
    if hasattr(layer, "get_weight"):
        return dict(layer.get_weight())
    return {"weight": layer.weight()} if callable(getattr(layer, "weight", None)) else {}


def biases_of(layer: Any) -> dict[str, Tensor]:
    if hasattr(layer, "get_bias"):
        biases = layer.get_bias()
    else:
        biases = {"bias": layer.bias()} if callable(getattr(layer, "bias", None)) else {}
    return {name: bias for name, bias in biases.items() if bias is not None}

"""Says why layers stay floating, and warns when large ones do that the caller didn't choose."""

import warnings
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from torchq._models import adapters
from torchq._models.obstacles import IS_A_ROUTER, obstacle
from torchq._models.slots import quantized_layers, slots_of
from torchq._models.swapping import is_opened
from torchq._models.ties import find_ties
from torchq._text import size_text
from torchq.nn._kinds import compound_kind_of
from torchq.nn._layers import PreparedLayer

NOT_SELECTED = "not selected"
# Layers that stay floating for one reason are large if together they reach either of these.
_LARGE_BYTES, _LARGE_SHARE = 1_000_000, 0.1

# Reasons that can't be seen from the layer itself, kept for its report.
remembered_reasons: WeakKeyDictionary[Module, str] = WeakKeyDictionary()


def floating_reasons(model: Module) -> dict[Module, str]:
    """Returns, for each module, why it isn't quantized."""
    kept = {**remembered_reasons, **adapters.layers_to_keep(model)}
    reasons: dict[Module, str] = {}
    for tie in find_ties(model):
        if blocker := tie.obstacle(kept):
            holder, reason = blocker
            shared = f"it shares its weight with {holder or 'the model'}, where {reason}"
            reasons |= {m: reason if name == holder else shared for name, m in tie.layers.items()}
    for module in model.modules():
        if (kind := compound_kind_of(module)) and is_opened(module):
            reasons[module] = kind.remainder_note
        else:
            own = kept.get(module) or obstacle(module)
            reasons[module] = own or reasons.get(module, NOT_SELECTED)
    return reasons


def own_parameters(layer: Module) -> list[Tensor]:
    """Lists a layer's parameters, and those that a parametrization computes its weight from."""
    if isinstance(layer, parametrize.ParametrizationList):
        return []
    is_computed = parametrize.is_parametrized(layer)
    sources = layer.get_submodule("parametrizations").named_parameters() if is_computed else ()
    return [*(parameter for _, parameter in sources), *layer.parameters(recurse=False)]


def float_bytes(tensor: Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def warn_of_large_floating_layers(
    model: Module, skipped: set[Module], stacklevel: int, *, is_training: bool = False
) -> None:
    """Warns once, of each reason that keeps many bytes floating though the caller didn't ask."""
    sizes = _bytes_left_floating(model, skipped, is_training)
    matrices = {slot.matrix for m in quantized_layers(model).values() for slot in slots_of(m)}
    total = sum(float_bytes(parameter) for _, parameter in model.named_parameters())
    total += sum(m.rows * m.columns * m.dtype_marker.itemsize for m in matrices)
    large = min(_LARGE_BYTES, _LARGE_SHARE * total)
    groups = sorted(sizes.items(), key=lambda group: -sum(group[1].values()))
    groups = [(reason, layers) for reason, layers in groups if sum(layers.values()) >= large]
    if not groups:
        return
    left = sum(sum(layers.values()) for _, layers in groups)
    amount = "most of the model's bytes" if left > total / 2 else f"{size_text(left)} of weights"
    examples = [f"{max(layers, key=layers.__getitem__)!r}: {why}" for why, layers in groups[:3]]
    warnings.warn(
        f"torchq: {amount} stay floating, such as {'; and '.join(examples)}. torchq.report(model) "
        "lists them all, and naming them in `skip` ends this warning",
        stacklevel=stacklevel + 1,
    )


def _bytes_left_floating(
    model: Module, skipped: set[Module], is_training: bool
) -> Mapping[str, dict[str, int]]:
    """Returns, for each reason, the bytes of weights in each layer. Vectors never count."""
    reasons = floating_reasons(model)
    counted: set[Tensor] = set()
    sizes: dict[str, dict[str, int]] = {}
    for name, layer in model.named_modules():
        is_done = is_training and isinstance(layer, PreparedLayer)
        if layer in skipped or is_done or reasons[layer] in (adapters.IS_AN_ADAPTER, IS_A_ROUTER):
            continue
        weights = [
            p for p in own_parameters(layer) if float_bytes(p) and max(p.shape or [1]) < p.numel()
        ]
        if size := sum(float_bytes(weight) for weight in weights if weight not in counted):
            counted.update(weights)
            is_tied = reasons[layer] == NOT_SELECTED
            reason = "it shares its weight with a skipped layer" if is_tied else reasons[layer]
            sizes.setdefault(reason, {})[name] = size
    return sizes

"""Gives a quantized model float layers again."""

import warnings
from itertools import chain

import torch
from torch.nn import Module, Parameter

from torchq._models import adapters, offloading, weight_norms
from torchq._models.listeners import notify_model_changed
from torchq._models.modules import Model, check_model
from torchq._models.parent_modules import adjust_parents
from torchq._models.slots import Slot, quantized_layers, slots_of
from torchq._models.swapping import close_layers, restore_float_weights


def dequantize_model(model: Model) -> Model:
    """Turns each quantized layer back into torch's own, with the decoded weights. It is in place.

    Use it before anything that writes to weights, such as merging adapters or resizing an
    embedding. Inputs are no longer rounded. Tied layers stay tied, unless an adapter wraps one of
    them, since merging that adapter must not change the others.

    The new weights require gradients, unless the layer's bias is frozen, the model's other
    parameters all are, or it has adapters.

    Args:
        model: A model that torchq has quantized.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.Linear(64, 8), "nf4")
        >>> torchq.dequantize_model(layer)
        Linear(in_features=64, out_features=8, bias=True)
    """
    check_model(model)
    folded = [layer for layer in model.modules() if weight_norms.folded_norms_of(layer)]
    if not quantized_layers(model) and not folded:
        warnings.warn("torchq: dequantize_model found no quantized layer", stacklevel=2)
    flags = [parameter.requires_grad for _, parameter in model.named_parameters()]
    is_frozen = any(adapters.wrappers(model)) or (bool(flags) and not any(flags))
    dequantize_layers(model, requires_grad=not is_frozen)
    if any(map(weight_norms.folded_norms_of, folded)):
        warnings.warn(
            "torchq: weight norms stay folded under adapters, since merging would otherwise have "
            "no effect; call dequantize_model again after merging, to put them back",
            stacklevel=2,
        )
    return model


@torch.inference_mode(False)
@torch.no_grad()
def dequantize_layers(
    model: Module, *, requires_grad: bool, groups: list[list[Module]] | None = None
) -> None:
    """Does the work of `dequantize_model`, for these groups of layers or else for all."""
    offloading.index(model)
    adapted = adapters.adapted_layers(model)
    try:
        for layers in groups or sharing_layers(model):
            with offloading.editing(layers):
                dequantize_together(layers, adapted, requires_grad)
        for layer in chain(*groups) if groups else list(model.modules()):
            if weight_norms.folded_norms_of(layer) and layer not in adapted:
                with offloading.editing([layer]):
                    weight_norms.unfold(layer)
        close_layers(list(model.modules()))
    finally:
        adjust_parents(model)
        notify_model_changed(model)


def sharing_layers(model: Module) -> list[list[Module]]:
    """Groups the quantized layers that share matrices. The result keeps no matrix alive."""
    by_matrix: dict[Module, list[Module]] = {}
    for layer in quantized_layers(model).values():
        matrices = [slot.matrix for slot in slots_of(layer)]
        group = [*dict.fromkeys(m for each in matrices for m in by_matrix.get(each, ())), layer]
        by_matrix |= {slot.matrix: group for member in group for slot in slots_of(member)}
    return list({id(group): group for group in by_matrix.values()}.values())


def dequantize_together(layers: list[Module], adapted: set[Module], requires_grad: bool) -> None:
    """Decodes layers that share matrices. Those that are `adapted` get weights of their own."""
    shared: dict[object, Parameter] = {}
    weights: dict[Slot, Parameter] = {}
    for slot in (slot for layer in layers for slot in slots_of(layer)):
        values = slot.decoded_weight()
        key = slot if slot.layer in adapted else (slot.matrix, values.shape, values.stride())
        trains = all(bias.requires_grad for bias in slot.layer.parameters(recurse=False))
        weight = Parameter(values.contiguous(), requires_grad and trains)
        weights[slot] = shared.setdefault(key, weight)
    for layer in layers:
        restore_float_weights(layer, weights)

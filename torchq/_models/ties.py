"""Finds the layers that share weights, which are quantized together or not at all."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torchq._models.obstacles import obstacle
from torchq._models.slots import Slot, slots_of


@dataclass(frozen=True)
class Tie:
    """Layers that their weights join together. Most ties have one layer, with one weight.

    Attributes:
        layers: Every module that holds one of the weights, by name.
        weights: For each weight, the places that hold it, by label.
    """

    layers: dict[str, Any]
    weights: list[dict[str, Slot]]

    def obstacle(self, kept: Mapping[Module, str]) -> tuple[str, str] | None:
        """Finds the first layer that keeps the others floating, and returns its name and reason.

        Args:
            kept: Layers that must stay floating although nothing is wrong with them, and why.
        """
        for name, layer in self.layers.items():
            if reason := kept.get(layer) or obstacle(layer):
                return name, reason
        for slots in self.weights if len(self.layers) > 1 else ():
            first = next(iter(slots.values()))
            for name, layer in self.layers.items():
                own = [slot for slot in slots.values() if slot.layer is layer]
                uses = sum(p is first.weight for p in layer.parameters(recurse=False))
                if uses > len(own) or any(
                    _arrangement(slot) != _arrangement(first) for slot in own
                ):
                    return name, "it uses the shared weight in another way"
        return None


def _arrangement(slot: Slot) -> tuple[tuple[int, ...], bool]:
    """Tells whether a layer reads a weight by its rows, by its columns, or in another order."""
    weight = torch.empty(slot.weight.shape, device="meta")
    matrix = slot.as_matrix(weight)
    return matrix.stride(), matrix.untyped_storage() is weight.untyped_storage()


def find_ties(model: Module) -> list[Tie]:
    """Groups the float weights that a kind of layer covers. The result keeps no weight alive."""
    modules = dict(model.named_modules())
    holders: dict[int, list[str]] = {}
    places: dict[int, dict[str, Slot]] = {}
    held: dict[str, list[int]] = {}
    for name, module in modules.items():
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        for parameter in parameters.values():
            holders.setdefault(id(parameter), []).append(name)
        for slot in slots_of(module):
            if slot.name in parameters:
                key = id(parameters[slot.name])
                places.setdefault(key, {})[slot.label(name)] = slot
                held.setdefault(name, []).append(key)

    ties = []
    while places:
        keys, layers, weights = [next(iter(places))], {}, []
        # The list grows as the loop finds layers with further weights.
        for key in keys:
            if key in places:
                weights.append(places.pop(key))
                for name in holders[key]:
                    layers[name] = modules[name]
                    keys += held.get(name, ())
        ties.append(Tie(layers, weights))
    return ties

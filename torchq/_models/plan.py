"""Decides how each of a model's weights will be stored."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch.nn import Module

from torchq import nn
from torchq._models.layers import (
    is_closed_attention,
    kind_of,
    matrix_of,
    named_layers,
    obstacle,
    open_attention,
)
from torchq._qtypes import find_qtype
from torchq._recipes import Recipe, Weights

Selector = str | Callable[[str, Module], bool]
Overrides = Mapping[Selector, Recipe | Weights | str | None]

# Shorter rows, as a depthwise convolution has, save little below 8 bits and lose much.
_SHORTEST_NARROW_FILTER = 64


@dataclass(frozen=True)
class Job:
    """One weight, with every layer that holds it, by name. Its recipe's `weights` apply."""

    layers: dict[str, Any]
    recipe: Recipe
    is_table: bool

    @property
    def name(self) -> str:
        return next(iter(self.layers))

    @property
    def layer(self) -> Any:
        return self.layers[self.name]


def plan(
    model: Module, recipe: Recipe, skip: Iterable[Selector] | Selector, overrides: Overrides | None
) -> list[Job]:
    """Also opens the attention layers that the jobs need."""
    if not isinstance(overrides, Mapping | None):
        raise TypeError(f"torchq: overrides must be a dict, but got {type(overrides).__name__}")
    skipped = selectors(skip)
    rules = [("skip", selector, None) for selector in skipped] + [
        ("overrides", selector, c if isinstance(c, Weights | None) else Recipe.of(c))
        for selector, c in (overrides or {}).items()
    ]

    def choices(strict: bool) -> dict[Module, Recipe | Weights | None]:
        chosen: dict[Module, Recipe | Weights | None] = {}
        for argument, selector, choice in rules:
            selected = _selected(model, selector, argument)
            if strict and not selected and isinstance(selector, str):
                raise ValueError(
                    f"torchq: {argument} has {selector!r}, which matches no module's name"
                )
            chosen = dict.fromkeys(selected, choice) | chosen
        return dict.fromkeys(model.modules(), recipe) | chosen

    wanted = choices(strict=False)
    open_attention([m for m in wanted if is_closed_attention(m) and wanted[m]])
    wanted, heads = choices(strict=True), _heads(model)
    return [
        _job(layers, [wanted[layer] for layer in layers.values()], recipe, heads)
        for layers in ties(model)
        if all(wanted[layer] for layer in layers.values()) and not tie_obstacle(layers)
    ]


def selectors(given: Iterable[Selector] | Selector) -> list[Selector]:
    many = isinstance(given, Iterable) and not isinstance(given, str | Module)
    return list(given) if many else [given]  # type: ignore[arg-type, list-item]


def ties(model: Module) -> list[dict[str, Module]]:
    """For each `weight`, every module that holds it, by name. It keeps no weight alive."""
    holders: dict[int, dict[str, Module]] = {}
    weights = set()
    for name, module in model.named_modules():
        for role, parameter in module.named_parameters(recurse=False):
            holders.setdefault(id(parameter), {})[name] = module
            if role == "weight":
                weights.add(id(parameter))
    return [layers for key, layers in holders.items() if key in weights]


def tie_obstacle(layers: dict[str, Any]) -> tuple[str, str] | None:
    """The first layer that keeps these from sharing one quantized matrix, and why."""
    first = next(iter(layers.values()))
    for name, layer in layers.items():
        if reason := obstacle(layer):
            return name, reason
        transposed = {kind_of(each) is nn.TransposedLinear for each in (first, layer)}
        if layer._parameters.get("weight") is not first.weight or len(transposed) > 1:
            return name, "it uses the shared weight in another way"
    return None


def _selected(model: Module, selector: Selector, argument: str) -> list[Module]:
    if not isinstance(selector, str) and (
        not callable(selector) or isinstance(selector, type | Module)
    ):
        raise TypeError(
            f"torchq: {argument} takes names, or functions of a name and a module, but got "
            f"{selector!r}"
        )
    return [
        inner
        for name, module in named_layers(model).items()
        if (fnmatchcase(name, selector) if isinstance(selector, str) else selector(name, module))
        for inner in module.modules()
    ]


def _heads(model: Module) -> list[Any]:
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return [getter() for getter in getters if getter is not None]


def _job(layers: dict[str, Any], choices: list[Any], default: Recipe, heads: list[Any]) -> Job:
    choice = next((choice for choice in choices if choice is not default), default)
    recipe = choice if isinstance(choice, Recipe) else default
    first = next(iter(layers.values()))
    is_table = any(kind_of(layer) is nn.Embedding or layer in heads for layer in layers.values())
    is_filter = kind_of(first) in (nn.Conv1d, nn.Conv2d)
    weights = recipe.weights
    if isinstance(choice, Weights):
        weights = choice
    elif is_table:
        weights = recipe.embeddings
    elif is_filter and matrix_of(first).shape[1] < _SHORTEST_NARROW_FILTER:
        weights = Weights("int8") if find_qtype(weights.qtype).bits < 8 else weights
    if is_table or is_filter:
        recipe = replace(recipe, cpu_activations=None, cuda_activations=None)
    return Job(layers, replace(recipe, weights=weights), is_table)

"""Quantizes a model's layers in place."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch.nn import Module

from torchq import nn
from torchq._recipes import Recipe
from torchq._weights import quantize_weights

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model, recipe: Recipe | str = "int8", *, skip: Iterable[str] | str = ()
) -> Model:
    """Turns each ``nn.Linear`` and ``nn.Embedding`` into its ``torchq.nn`` layer, in place.

    Tied layers stay tied. A head, which is a layer tied to an embedding or the one that
    ``get_output_embeddings()`` gives, is stored as an embedding is and keeps its input floating.

    Args:
        recipe: "int8", "int4", "fp8" or a :class:`Recipe`.
        skip: Names of modules to leave, with all that they hold. ``*`` matches anything.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 2))
    >>> torchq.quantize_model(model, "int4", skip=["1"])[0].weight.qtype
    'uint4'
    """
    recipe = Recipe.of(recipe)
    if not isinstance(model, Module) or isinstance(model, getattr(torch.jit, "ScriptModule", ())):
        raise TypeError(f"torchq: model must be an eager nn.Module, but got {type(model).__name__}")
    skipped, heads = _skipped(model, [skip] if isinstance(skip, str) else skip), _heads(model)
    ties = [
        layers
        for layers in _tied_layers(model)
        if all(_is_covered(layer) and layer not in skipped for layer in layers.values())
    ]
    if not ties:
        warnings.warn("torchq: quantize_model found no layer that it can quantize", stacklevel=2)
    for layers in ties:
        try:
            _quantize_tied(list(layers.values()), recipe, heads)
        except ValueError as error:
            cause = str(error).removeprefix("torchq: ")
            raise ValueError(f"torchq: can't quantize {next(iter(layers))!r}: {cause}") from error
    return model


def _skipped(model: Module, patterns: Iterable[str]) -> set[Module]:
    named = dict(model.named_modules(remove_duplicate=False))
    skipped: set[Module] = set()
    for pattern in patterns:
        matches = [module for name, module in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"torchq: skip has {pattern!r}, which matches no module's name")
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped


def _heads(model: Module) -> list[Any]:
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    return [getter() for getter in getters if getter is not None]


def _tied_layers(model: Module) -> list[dict[str, Module]]:
    """For each weight, every module that holds it, by name. It keeps no weight alive."""
    holders: dict[int, dict[str, Module]] = {}
    weights = set()
    for name, module in model.named_modules():
        for role, parameter in module.named_parameters(recurse=False):
            holders.setdefault(id(parameter), {})[name] = module
            if role == "weight":
                weights.add(id(parameter))
    return [layers for key, layers in holders.items() if key in weights]


def _is_covered(layer: Module) -> bool:
    """A layer whose `forward` is its own, or whose weight is computed, does more than we would."""
    forward = getattr(layer.forward, "__func__", None)
    plain = forward is torch.nn.Linear.forward or (
        forward is torch.nn.Embedding.forward and layer.max_norm is None
    )
    weight = layer._parameters.get("weight")
    return (
        plain
        and weight is not None
        and not torch.nn.parameter.is_lazy(weight)
        and weight.is_floating_point()
        and not torch.nn.utils.parametrize.is_parametrized(layer)
    )


def _quantize_tied(layers: list[Any], recipe: Recipe, heads: list[Any]) -> None:
    is_table = any(isinstance(layer, torch.nn.Embedding) or layer in heads for layer in layers)
    weights = recipe.embeddings if is_table else recipe.weights
    matrix = nn.Matrix(quantize_weights(layers[0].weight, weights))
    for layer in layers:
        if isinstance(layer, torch.nn.Embedding):
            _become(layer, nn.Embedding(matrix, layer.padding_idx))
        else:
            inputs = Recipe() if is_table else recipe
            linear = nn.Linear(
                matrix,
                layer.bias,
                cpu_activations=inputs.cpu_activations,
                cuda_activations=inputs.cuda_activations,
            )
            _become(layer, linear)


def _become(layer: Module, quantized: Module) -> None:
    """The object stays the same, so its hooks and every reference to it carry over."""
    del layer.weight
    layer.__class__ = type(quantized)
    machinery = vars(Module())
    vars(layer).update({k: v for k, v in vars(quantized).items() if k not in machinery})
    layer._buffers.update(quantized._buffers)
    layer._modules.update(quantized.train(layer.training)._modules)

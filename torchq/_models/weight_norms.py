"""Folds weight norms into the weights that they compute, and puts them back.

torch has two forms: a parametrization, and an older hook that reads `NAME_g` and `NAME_v`.
"""

import warnings
from collections.abc import Container
from typing import NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.weight_norm import WeightNorm

from torchq._torch_internals import (
    WeightNormParametrization,
    child_table,
    forward_hook_tables,
    load_hook_table,
    parameter_table,
)

# The attribute in which a layer remembers its folded norms, as plain tuples.
_FOLDED = "_folded_weight_norms"


class Norm(NamedTuple):
    name: str
    dim: int
    is_hook: bool

    @property
    def sources(self) -> tuple[str, str]:
        """The names of the magnitude and the direction."""
        if self.is_hook:
            return f"{self.name}_g", f"{self.name}_v"
        return tuple(f"parametrizations.{self.name}.original{i}" for i in (0, 1))  # type: ignore[return-value]


def norms_of(layer: Module) -> list[Norm]:
    """Lists the layer's weight norms. It gives none if another parametrization is beside them."""
    hooks = (h for h in forward_hook_tables(layer)[0].values() if isinstance(h, WeightNorm))
    norms = [Norm(hook.name, hook.dim, is_hook=True) for hook in hooks]
    chains = child_table(layer)["parametrizations"] if parametrize.is_parametrized(layer) else {}
    for name, chain in chains.items():
        if [type(each) for each in chain] != [WeightNormParametrization]:
            return []
        norms.append(Norm(name, chain[0].dim, is_hook=False))
    return norms


def folded_norms_of(layer: Module) -> list[Norm]:
    return [Norm(*fields) for fields in vars(layer).get(_FOLDED, ())]


@torch.no_grad()
def fold(layer: Module) -> None:
    """Makes each normalized weight a plain parameter.

    torch's own function would edit the layer's class, which every copy of the model shares.
    """
    norms, weights = norms_of(layer), {}
    for norm in norms:
        magnitude, direction = map(layer.get_parameter, norm.sources)
        weight = WeightNormParametrization(norm.dim)(magnitude, direction)
        weights[norm.name] = Parameter(weight, direction.requires_grad)
    if parametrize.is_parametrized(layer):
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del child_table(layer)["parametrizations"]
    for norm in (norm for norm in norms if norm.is_hook):
        for name in (norm.name, *norm.sources):
            delattr(layer, name)
    for table in (forward_hook_tables(layer)[0], load_hook_table(layer)):
        for key in [key for key, hook in table.items() if _belongs_to_a_norm(hook)]:
            del table[key]
    for name, weight in weights.items():
        setattr(layer, name, weight)
    vars(layer)[_FOLDED] = [tuple(norm) for norm in norms]


def _belongs_to_a_norm(hook: object) -> bool:
    # torch wraps each hook for loading.
    source = getattr(getattr(hook, "hook", None), "__module__", None)
    return isinstance(hook, WeightNorm) or source == parametrizations.__name__


def unfold(layer: Module) -> None:
    """Gives a float layer its norms back, so that its state dict fits the architecture again."""
    for norm in folded_norms_of(layer):
        trains = parameter_table(layer)[norm.name].requires_grad
        with warnings.catch_warnings():
            # The hook is deprecated, but the model chose it.
            warnings.simplefilter("ignore", FutureWarning)
            add = torch.nn.utils.weight_norm if norm.is_hook else parametrizations.weight_norm
            add(layer, norm.name, norm.dim)
        magnitude, direction = map(layer.get_parameter, norm.sources)
        # A part that is all zeros has no direction, and would be divided by zero.
        direction.data.masked_fill_(magnitude == 0, 1)
        for parameter in (magnitude, direction):
            parameter.requires_grad_(trains)
    vars(layer).pop(_FOLDED, None)


def holds_float_weight(state: Container[str], prefix: str, name: str) -> bool:
    """Returns whether a state dict has this weight, or what a norm would compute it from."""
    directions = (Norm(name, 0, is_hook).sources[1] for is_hook in (True, False))
    return any(prefix + key in state for key in (name, *directions))

"""Joins one of torchq's layer classes with a model's own, so that both keep their methods."""

from typing import Any

from torch.nn import Module

_OWN_CLASS = "_torchq_own_class"
_classes: dict[object, type[Module]] = {}


def combined(own: type[Module], ours: type[Module], *, ours_first: bool) -> type[Module]:
    """Returns a class with both bases. It has the name of the model's own, by which tools know it.

    Args:
        ours_first: Whether our `forward` replaces the model's. If not, the model's runs, and its
            call of ``super().forward`` reaches ours.
    """

    def reduce(layer: Module, protocol: int) -> tuple[Any, ...]:
        return blank_layer, (own, ours, ours_first), layer.__getstate__()

    bases = (ours, own) if ours_first else (own, ours)
    if bases not in _classes:
        members = {_OWN_CLASS: own, "__reduce_ex__": reduce, "__module__": __name__}
        _classes[bases] = type(own.__name__, bases, members)
    return _classes[bases]


def blank_layer(own: type[Module], ours: type[Module], ours_first: bool) -> Module:
    """Pickles name this function, because a combined class has no path of its own."""
    return object.__new__(combined(own, ours, ours_first=ours_first))


def own_class_of(layer: Module) -> type[Module] | None:
    """Returns the model's own class if the layer's is a combined one."""
    own: type[Module] | None = vars(type(layer)).get(_OWN_CLASS)
    return own

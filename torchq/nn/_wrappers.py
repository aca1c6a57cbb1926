"""Tells whether a subclass of a float layer would work the same around a quantized one.

Such a *thin wrapper* leaves the weights to ``super().forward``, as an embedding that scales its
output does. Its methods are judged by their bytecode, since only a call would show more.
"""

import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

from torch.nn import Module

_HARMLESS_METHODS = "__init__", "__repr__", "extra_repr", "reset_parameters", "_reset_parameters"
# These spell out what their base computes, so our `forward` can take the place of theirs.
_RESTATED_FORWARDS = {("transformers.models.falcon.modeling_falcon", "FalconLinear.forward")}
# What a method may read of a weight.
_METADATA = "dtype", "device", "shape", "size", "ndim", "dim"


def wraps_forward(own: type[Module], base: type[Module]) -> bool:
    """Returns whether the class's `forward` does anything that the base's doesn't."""
    path = own.forward.__module__, getattr(own.forward, "__qualname__", None)
    return own.forward is not base.forward and path not in _RESTATED_FORWARDS


def added_members(own: type[Module], base: type[Module]) -> dict[str, list[object]]:
    """Returns, by name, what the classes above the base define that could change its behaviour."""
    members: dict[str, list[object]] = {}
    for subclass in (each for each in own.__mro__ if each not in base.__mro__):
        for name, member in vars(subclass).items():
            is_data = name.startswith("__") and not callable(member)
            if name not in _HARMLESS_METHODS and not is_data:
                members.setdefault(name, []).append(member)
    return members


def member_in_the_way(
    own: type[Module], base: type[Module], ours: type[Module], weight_names: list[str]
) -> str | None:
    """Names the first member that keeps the class from being a thin wrapper, if there is one."""
    members = added_members(own, base)
    if not wraps_forward(own, base):
        members.pop("forward", None)
    for name in sorted(members, key=lambda name: name != "forward"):
        for member in members[name]:
            codes = list(_codes_of(member))
            if name == "forward":
                is_fine = bool(codes) and {"super", "forward"} <= set(codes[0].co_names)
            else:
                is_fine = name not in weight_names and not hasattr(ours, name)
            if not is_fine or any(_uses_values(code, weight_names) for code in codes):
                return name
    return None


def _codes_of(member: object) -> Iterator[CodeType]:
    """Yields a method's code, and then that of the functions inside it."""
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    code = getattr(inspect.unwrap(function), "__code__", member) if callable(function) else member
    if isinstance(code, CodeType):
        yield code
        for constant in code.co_consts:
            yield from _codes_of(constant)


def _uses_values(code: CodeType, weight_names: list[str]) -> bool:
    """Returns whether the code does anything with a weight but ask for its dtype and the like."""
    return any(
        step.argval in weight_names
        and not step.opname.endswith("_FAST")
        and after.argval not in _METADATA
        for step, after in pairwise(dis.get_instructions(code))
    )

"""The graph: a list of calls to torch, none of which changes its arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN_TYPES = (
    *(bool, int, float, complex, str, bytes, type(None), type(...), range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
CASTS = "to", "type", "type_as", "float", "half", "bfloat16"


class CaptureError(BaseException):
    """Says why a call has no graph. It is no `Exception`, so that a model can't catch it."""


class TracingError(CaptureError):
    """The model raised an error, which it may not do when it isn't traced."""


class SideEffectError(CaptureError):
    """The call changed the model. Many models do so only once, to fill a cache of their own."""


class MismatchError(Exception):
    """Says why a pass doesn't recognize a node."""


def summary_of(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:200]}"


class TensorInfo(NamedTuple):
    """What a tensor was like in the traced call. A plain one is dense, and of torch's own class."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_plain: bool
    is_contiguous: bool

    @staticmethod
    def of(tensor: Tensor) -> "TensorInfo":
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        is_contiguous = is_plain and tensor.is_contiguous()
        return TensorInfo(tuple(tensor.shape), tensor.dtype, is_plain, is_contiguous)


@dataclass(eq=False, slots=True)
class Node:
    """One tensor, number or sequence of those.

    Attributes:
        op: The function's name, which is the same for `add`, `add_` and `__add__`. An "input"
            has the name of its variable as its argument, and a "constant" its tensor. A "guard"
            says that its first argument must equal its second, or else the graph doesn't hold.
        example: A `TensorInfo`, or the value itself in the traced call.
        follows_product: Whether its values depend on a quantized layer's.
        place: The model's function that made the call.
    """

    op: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    example: Any = None
    has_effect: bool = False
    follows_product: bool = False
    place: str = ""

    @property
    def is_random(self) -> bool:
        return self.has_effect and self.op != "guard" and "assert" not in self.op

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def inputs(self) -> Iterator["Node"]:
        return (leaf for leaf in leaves_of((self.args, self.kwargs)) if type(leaf) is Node)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function within the containers that torch's functions take."""
    kind = type(value)
    if kind is list:
        return [map_leaves(function, each) for each in value]
    if issubclass(kind, tuple):
        return tuple([map_leaves(function, each) for each in value])
    if kind is dict:
        return {key: map_leaves(function, each) for key, each in value.items()}
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found

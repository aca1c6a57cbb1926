"""The sizes and numbers that a model sees while it is traced, which record what is done to them."""

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from torchq._graph.nodes import Node


class Recorder(Protocol):
    def compute(self, function: Callable[..., Any], *numbers: Any) -> Any:
        """Applies the function to numbers, of which some are traced."""

    def pin(self, node: Node) -> None:
        """Makes the graph hold only where the node has the value that it has now."""


class Number:
    """Passes for an int or a float. Code that needs its very value pins the graph to that."""

    def __init__(self, recorder: Recorder, source: Node) -> None:
        self.recorder, self.source = recorder, source

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.source.example)

    def pinned(self) -> Any:
        self.recorder.pin(self.source)
        return self.source.example

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.source.example, name)
        self.pinned()
        return found

    def __deepcopy__(self, memo: object) -> "Number":
        return self


def plain(value: Any) -> Any:
    return value.source.example if issubclass(type(value), Number) else value


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: self.recorder.compute(function, self, *rest)


def _binary(function: Callable[..., Any], order: int = 1) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.recorder.compute(function, *(self, other)[::order])

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: function(self.pinned(), *rest)


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
for _name in [*_ARITHMETIC, "lshift", "rshift"]:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), -1))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name)))
for _each in [operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc]:
    setattr(Number, f"__{_each.__name__}__", _unary(_each))  # type: ignore[attr-defined, arg-type]
for _each in [int, float, operator.index, hash, repr, str, format]:
    setattr(Number, f"__{_each.__name__}__", _pinning(_each))  # type: ignore[attr-defined, arg-type]


# torch's functions take their own symbolic classes wherever they take a number.
class TracedInt(Number, torch.SymInt):  # type: ignore[misc]
    pass


class TracedFloat(Number, torch.SymFloat):  # type: ignore[misc]
    pass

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

    def pin(self, node: Node, text: str | None = None) -> None:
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
        return bool(self.recorder.compute(operator.ne, self, 0))

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.source.example, name)
        self.pinned()
        return found

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __deepcopy__(self, memo: object) -> "Number":
        return self


def is_traced(value: Any) -> bool:
    """`isinstance` would ask the value for its class."""
    return issubclass(type(value), Number)


def plain(value: Any) -> Any:
    return value.source.example if is_traced(value) else value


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


def _formatting(function: Callable[..., str]) -> Callable[..., str]:
    def method(self: Number, *rest: Any) -> str:
        text = function(self.source.example, *rest)
        self.recorder.pin(self.source, text)
        return text

    return method


_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
for _name in [*_ARITHMETIC, "lshift", "rshift"]:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), -1))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(Number, f"__{_name}__", _binary(getattr(operator, _name)))
_METHODS: dict[Any, list[Any]] = {
    _unary: [
        operator.neg,
        operator.pos,
        operator.invert,
        abs,
        round,
        math.floor,
        math.ceil,
        math.trunc,
    ],
    _pinning: [int, float, operator.index, hash],
    _formatting: [repr, str, format],
}
for _make, _functions in _METHODS.items():
    for _each in _functions:
        setattr(Number, f"__{_each.__name__}__", _make(_each))


# torch's functions take their own symbolic classes wherever they take a number.
class TracedInt(Number, torch.SymInt):
    pass


class TracedFloat(Number, torch.SymFloat):
    pass

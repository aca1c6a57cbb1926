"""Stands in for a call's arguments while it is traced, and writes the code that goes around its
graph: the checks that a later call is like this one, and the building of its result.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property, partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import Module

from torchq._graph.extensions import STAND_INS, STATE_TYPES
from torchq._graph.holders import has_slots
from torchq._graph.layouts import copy_with_strides, layout_of
from torchq._graph.memory import Alias
from torchq._graph.nodes import PLAIN_TYPES, CaptureError, Node, TensorInfo, map_leaves
from torchq._graph.numbers import is_traced, plain
from torchq._graph.snapshot import is_library
from torchq._graph.tracer import Tracer

_MOST_DEPTH = 8
# These hold more than their attributes, or a dict's items.
_UNCOPIED = list, set, collections.deque, bytearray, numpy.ndarray, Iterator, FunctionType, partial


@dataclasses.dataclass(frozen=True)
class Code:
    """Python text, with a `{}` for each of its values."""

    template: str
    values: tuple[Any, ...] = ()


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An object that code refers to as it is, even if it is a container."""

    value: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Returned:
    """A tensor that leaves the graph. A fresh one must not share its memory with any other."""

    node: Node
    is_fresh: bool


def _is_state(value: Any) -> bool:
    return isinstance(value, tuple(STATE_TYPES))


def _is_record(value: Any, depth: int = 0) -> bool:
    """Returns whether an object is data for one call, as opposed to a setting or a tool."""
    if isinstance(value, Tensor) or is_traced(value) or _is_state(value):
        return True
    if depth > _MOST_DEPTH or isinstance(value, (Module, type, *PLAIN_TYPES)) or callable(value):
        return False
    items = value if isinstance(value, list | tuple) else _members(value).values()
    is_plain_data = dataclasses.is_dataclass(value) or isinstance(value, collections.UserDict)
    return (is_plain_data and not depth and not hasattr(value, "to_json_string")) or any(
        _is_record(each, depth + 1) for each in items
    )


def _is_mutable(value: Any) -> bool:
    """Returns whether it is a plain object, which one call must not share with the next."""
    is_open = isinstance(value, SimpleNamespace) or not is_library(type(value).__module__)
    is_tool = callable(value) or isinstance(value, Enum | ModuleType)
    return is_open and hasattr(value, "__dict__") and not is_tool


def _check_can_copy(value: Any, use: str) -> None:
    if isinstance(value, _UNCOPIED) or (
        has_slots(value) and not is_library(type(value).__module__)
    ):
        raise CaptureError(f"it {use} a {type(value).__name__}")


def _is_opaque(value: Any) -> bool:
    """Returns whether a graph could hold for such an argument only by its identity."""
    return not (
        isinstance(value, dict | list | tuple) or type(value) in PLAIN_TYPES or _is_record(value)
    )


class _UnreadList(collections.UserList[Any]):
    """Passes for a list of opaque objects, which need no check unless the model reads it.

    A tokenizer's result has such a list, which is new in each call.
    """

    def __init__(self, read: Callable[[], list[Any]]) -> None:
        self._read = read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        return self._read()


def _members(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _empty_like(value: Any) -> Any:
    if isinstance(value, collections.defaultdict):
        return type(value)(value.default_factory)
    kind: Any = type(value)
    return kind.__new__(kind)


def _filled(empty: Any, attributes: dict[str, Any], items: dict[Any, Any] | None) -> Any:
    """Fills an object as unpickling would, with none of its own class's code."""
    if attributes:
        vars(empty).update(attributes)
    base = collections.OrderedDict if isinstance(empty, collections.OrderedDict) else dict
    for key, item in (items or {}).items():
        base.__setitem__(empty, key, item)
    return empty


def _tuple_like(kind: Any, items: list[Any]) -> Any:
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


class Arguments:
    """Copies the containers among a call's arguments, so that tracing changes none of them.

    Attributes:
        checks: Statements over `args` and `kwargs`, which define the inputs or `return MISS`.
        is_whole: Whether the checks cover all the arguments, or one that no graph can take.
        settings: The objects that were passed as they are.
        replaced: The inputs that are states, and that the call gives new values.
        is_old: Tells the objects that were there before the call.
    """

    def __init__(self, tracer: Tracer, options: dict[str, Any]) -> None:
        self.tracer, self.options = tracer, options
        self.checks: list[Code] = []
        self.settings: list[Any] = []
        self.replaced: set[Node] = set()
        # By the identity of each original, and of each stand-in.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._variables: dict[int, tuple[Any, str]] = {}
        self._copied: list[tuple[Any, str, Any]] = []
        self._states: dict[int, Node] = {}
        self._returned: dict[int, Returned] = {}
        self.is_whole = False
        self.is_old: Callable[[Any], bool] = lambda value: False
        self.finishers: list[Any] = []
        self.shared: dict[object, Any] = {}

    def check(self, failure: str, *values: Any) -> None:
        self.checks.append(Code(f"if {failure}: return MISS", values))

    def variable(self, expression: str, *values: Any) -> str:
        name = f"a{len(self.checks)}"
        self.checks.append(Code(f"{name} = {expression}", values))
        return name

    def input(self, name: str, example: Any) -> Node:
        return self.tracer.add("input", None, (name,), {}, example)

    def stand_in_for_call(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self.check("torch.get_default_dtype() is not {}", torch.get_default_dtype())
        given = self.stand_in(args, "args"), self.stand_in(kwargs, "kwargs")
        self.is_whole = True
        return given

    def stand_in(self, value: Any, name: str, in_state: bool = False) -> Any:
        """Returns what the model is given for the value of this variable."""
        kind = type(value)
        if kind in (int, float):
            self.check(f"type({name}) is not {kind.__name__}")
            return self.tracer.number(self.input(name, value))
        if value is None or kind is bool:
            self.check(f"{name} is not {value}")
            return value
        if kind in PLAIN_TYPES:
            self.check(f"type({name}) is not {{}} or {name} != {{}}", kind, value)
            return value
        if id(value) in self._seen and kind is not tuple:
            twin, earlier = self._seen[id(value)]
            self.check(f"{name} is not {earlier}")
            return twin
        twin = STAND_INS[kind](self, value, name) if kind in STAND_INS else None
        if kind is list and value and self.tracer.is_symbolic and all(map(_is_opaque, value)):
            self.check(f"type({name}) is not list")
            self.settings += value
            twin = _UnreadList(lambda: self._container(value, name, in_state))
        elif twin is None and not _is_opaque(value):
            self.check(f"type({name}) is not {{}}", type(value))
            in_state = in_state or _is_state(value)
            make = self._tensor if isinstance(value, Tensor) else self._container
            twin = make(value, name, in_state)
        elif twin is None:
            self.check(f"{name} is not {{}}", twin := value)
            self.settings.append(value)
        self._seen[id(value)] = self._variables[id(twin)] = twin, name
        return twin

    def _tensor(self, tensor: Tensor, name: str, is_state: bool) -> Tensor:
        info = TensorInfo.of(tensor)
        if not (info.is_plain and tensor.is_cpu and not tensor.is_nested):
            raise CaptureError("one of its inputs is not a plain tensor on the CPU")
        self.check(
            f"{name}.dtype is not {{}} or {name}.ndim != {tensor.ndim} or not {name}.is_cpu"
            + ("" if is_state else f" or {name}.layout is not torch.strided or {name}.is_nested"),
            tensor.dtype,
        )
        if tensor.ndim == 4 and tensor.is_floating_point() and not is_state:
            # torch's layers give images the layout of their input.
            last = tensor.stride(1) == 1 and not info.is_contiguous
            self.check(f"({name}.stride(1) == 1 and not {name}.is_contiguous()) is not {last}")
        node = self.input(name, info)
        if is_state:
            self._states[id(twin := tensor.detach().clone())] = node
        else:
            twin, self.tracer.input_layouts[node] = copy_with_strides(tensor), layout_of(tensor)
        self.tracer.bind(twin, Alias.fresh(node, None if is_state else "one of its arguments"))
        return twin

    def _container(self, value: Any, name: str, in_state: bool) -> Any:
        def items_of(source: Any, variable: str) -> Any:
            keys = list(source) if isinstance(source, dict) else range(len(source))
            if isinstance(source, dict):
                self.check(f"list({variable}) != {{}}", keys)
            else:
                self.check(f"len({variable}) != {len(source)}")
            names = [self.variable(f"{variable}[{{}}]", key) for key in keys]
            return {
                key: self.stand_in(source[key], each, in_state)
                for key, each in zip(keys, names, strict=True)
            }

        if isinstance(value, tuple):
            return _tuple_like(type(value), list(items_of(value, name).values()))
        if type(value) is list:
            twin: Any = list(items_of(value, name).values())
            self._copied.append((twin, name, list(twin)))
            return twin
        _check_can_copy(value, "takes")
        twin = _empty_like(value)
        if hasattr(value, "__dict__"):
            variable = self.variable(f"{name}.__dict__")
            _filled(twin, items_of(vars(value), variable), None)
            self._copied.append((vars(twin), variable, dict(vars(twin))))
        if isinstance(value, dict):
            _filled(twin, {}, items_of(value, name))
            self._copied.append((twin, name, dict(twin)))
        return twin

    def result(self, value: Any) -> Any:
        """Returns what builds the value from the graph's nodes."""
        if is_traced(value):
            return self.tracer.node_of(value)
        if isinstance(value, Tensor):
            return self._returned.setdefault(id(value), self._returned_tensor(value))
        if id(value) in self._variables and type(value) is not tuple:
            return Code(self._variables[id(value)][1])
        if isinstance(value, tuple):
            return Code("{}({}, {})", (_tuple_like, type(value), list(map(self.result, value))))
        if type(value) in PLAIN_TYPES or self.is_old(value):
            return Opaque(value)
        if type(value) is slice:
            return map_leaves(self.result, value)
        if type(value) is list:
            return list(map(self.result, value))
        _check_can_copy(value, "returns")
        if isinstance(value, dict) or _is_record(value) or _is_mutable(value):
            attributes = self._results(getattr(value, "__dict__", {}))
            items = self._results(value if isinstance(value, dict) else {})
            empty = Code("{}({})", (_empty_like, Opaque(_empty_like(value))))
            return Code("{}({}, {}, {})", (_filled, empty, attributes, items))
        return Opaque(value)

    def _results(self, table: dict[Any, Any]) -> dict[Any, Any]:
        return {map_leaves(plain, key): self.result(each) for key, each in table.items()}

    def _returned_tensor(self, tensor: Tensor) -> Returned:
        alias, node = self.tracer.alias_of(tensor), self.tracer.node_of(tensor)
        if alias.memory.owner is not None or self._states.get(id(tensor)) is node:
            return Returned(node, is_fresh=False)
        if alias.views and not node.follows_product:
            # What it views may be made once for all calls, and the caller may write to it.
            copied = self.tracer.add("clone", Tensor.clone, (node,), {}, node.example)
            return Returned(copied, is_fresh=True)
        return Returned(node, is_fresh=not alias.views)

    def updates(self) -> list[Code]:
        """Returns the statements that change the arguments as the call changed their stand-ins."""
        found = [code for finish in self.finishers for code in finish()]
        for twin, name, before in self._copied:
            if isinstance(twin, list):
                if len(twin) != len(before) or any(map(self._differs, before, twin)):
                    found.append(Code(f"{name}[:] = {{}}", (list(map(self.result, twin)),)))
                continue
            found += [Code(f"del {name}[{{}}]", (k,)) for k in before if k not in twin]
            found += [
                Code(f"{name}[{{}}] = {{}}", (map_leaves(plain, key), self.result(item)))
                for key, item in twin.items()
                if key not in before or self._differs(before[key], item)
            ]
        return found

    def _differs(self, before: Any, now: Any) -> bool:
        node = self._states.get(id(before))
        differs = before is not now or (node is not None and self.tracer.node_of(now) is not node)
        if differs and node is not None:
            self.replaced.add(node)
        return differs

    def forget_stand_ins(self) -> None:
        for held in (self._seen, self._variables, self._copied, self.finishers, self.shared):
            held.clear()
        self.is_old = lambda value: False

"""Remembers all that a module's `forward` reads besides its arguments, to notice any change."""

import functools
import operator
import sys
from collections import OrderedDict, UserDict
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchq._graph.nodes import PLAIN_TYPES
from torchq._library import native
from torchq._torch_internals import tables_that_forward_ignores

_ABSENT: Any = object()
# A larger container is data, such as a vocabulary, and not a setting.
_MOST_ITEMS, _MOST_DEPTH = 4096, 5
_OPEN_STANDARD_TYPES = SimpleNamespace, UserDict, functools.partial


@functools.cache
def is_library(module_name: str) -> bool:
    """Returns whether a module is part of what models are written in, and holds no model's code."""
    package = module_name.partition(".")[0]
    return package in ("torch", "torchq", "numpy") or package in sys.stdlib_module_names


def are_alike(first: Any, second: Any) -> bool:
    """Returns whether no model could tell the two apart, short of asking for their identity."""
    if first is second:
        return True
    # A traced number has the class of its value, and comparing it adds a guard.
    if (kind := first.__class__) is not second.__class__:
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_alike, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_alike(first[k], second[k]) for k in first)
    return (kind in PLAIN_TYPES or kind in (MethodType, set, frozenset)) and bool(first == second)


def _are_the_same(before: Any, now: Any) -> bool:
    if type(before) is not type(now) or not isinstance(before, dict | list | set):
        return before is now
    if isinstance(before, dict):
        return list(before) == list(now) and all(map(operator.is_, before.values(), now.values()))
    return len(before) == len(now) and all(map(operator.is_, before, now))


def _contents(holder: Any) -> Any:
    if type(holder) is CellType:
        try:
            return holder.cell_contents
        except ValueError:
            return _ABSENT
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    return list(holder) if isinstance(holder, list) else set(holder)


class Snapshot:
    """Holds a copy of each container that is reached from a module's attributes.

    It doesn't hold the module itself, so that deleting a model can free its weights at once.

    Args:
        names: Those that the code mentions. Other attributes of objects that aren't modules are
            passed over. With None, none is.
    """

    def __init__(self, module: Module, names: set[str] | None = None) -> None:
        self._names = names
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._entries: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._classes: dict[int, tuple[object, type]] = {}
        self._class_tables: dict[type, Mapping[str, Any]] = {}
        self._partial: set[int] = set()
        self._watch: Any = None
        self._add_object(module, 0)

    def add_code(self, code: CodeType, namespace: dict[str, Any], seen: Any = None) -> None:
        """Adds the globals that a function reads, and what it reads of any Python modules."""
        seen = set() if seen is None else seen
        for name in code.co_names:
            if name in namespace and not name.startswith("__"):
                value = self._add_entry(namespace, name)
                if isinstance(value, ModuleType) and id(value) not in seen:
                    seen.add(id(value))
                    if value is not sys:
                        self.add_code(code, vars(value), seen)

    def add(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        if kind in PLAIN_TYPES or depth > _MOST_DEPTH or isinstance(value, Tensor | type):
            return
        if isinstance(value, dict | list | set | tuple):
            if len(value) <= _MOST_ITEMS and (isinstance(value, tuple) or self._add_copy(value)):
                for item in dict.values(value) if isinstance(value, dict) else value:
                    self.add(item, depth + 1)
        elif kind is FunctionType:
            for cell in () if is_library(value.__module__ or "") else value.__closure__ or ():
                if self._add_copy(cell):
                    self.add(_contents(cell), depth + 1)
        elif kind is MethodType:
            self.add(value.__self__, depth + 1), self.add(value.__func__, depth + 1)
        elif isinstance(value, Module) or (
            (isinstance(value, _OPEN_STANDARD_TYPES) or not is_library(kind.__module__))
            and not isinstance(value, ModuleType)
            and hasattr(value, "__dict__")
        ):
            if id(vars(value)) not in self._copies:
                self._classes[id(value)] = value, kind
                self._add_object(value, depth + 1)

    def _add_object(self, value: Any, depth: int) -> None:
        attributes, is_module = vars(value), isinstance(value, Module)
        self._add_copy(attributes)
        if not is_module:
            self._partial.add(id(attributes))
        for name, item in list(attributes.items()):
            if not is_module:
                is_read = self._is_named(name)
            elif isinstance(item, dict | list | tuple):
                is_read = name not in tables_that_forward_ignores()
            else:
                is_read = self._is_named(name) or callable(item)
            if is_read:
                self.add(item, 0 if is_module else depth)
        for kind in type(value).__mro__[:-1]:
            if kind not in self._class_tables:
                table = self._class_tables[kind] = vars(kind)
                is_open = not is_library(kind.__module__)
                for name in {"forward", *(filter(self._is_named, table) if is_open else ())}:
                    self._add_entry(table, name)

    def _is_named(self, name: str) -> bool:
        if self._names is None:
            return not name.startswith("__")
        return name in self._names and (not name.startswith("__") or name == "__call__")

    def _add_copy(self, holder: Any) -> bool:
        is_new = id(holder) not in self._copies
        if is_new:
            self._copies[id(holder)] = holder, _contents(holder)
        return is_new

    def _add_entry(self, table: Mapping[str, Any], name: str) -> Any:
        value = table.get(name, _ABSENT)
        if (id(table), name) not in self._entries:
            self._entries[id(table), name] = table, name, value
            if type(value) is not FunctionType:
                self.add(value, 1)
        return value

    def changes(self) -> list[tuple[str, Any]]:
        """Lists the name and the earlier value of each thing that now differs."""
        found = [
            (name, value)
            for table, name, value in self._entries.values()
            if not are_alike(value, table.get(name, _ABSENT))
        ]
        found += [
            ("class", each) for each, kind in self._classes.values() if type(each) is not kind
        ]
        for holder, before in self._copies.values():
            if are_alike(before, now := _contents(holder)):
                continue
            if not isinstance(holder, dict):
                found.append((type(holder).__name__, before))
                continue
            found += [
                (key, before.get(key))
                for key in before.keys() | now.keys()
                if not are_alike(before.get(key, _ABSENT), now.get(key, _ABSENT))
                and (id(holder) not in self._partial or self._is_named(key))
            ]
        return found

    def is_current(self) -> bool:
        """Takes one quick look, unless something has been replaced by an equal."""
        if (
            self._watch is not None
            and self._watch.is_unchanged()
            and all(are_alike(before, _contents(holder)) for holder, before in self._others)
        ):
            return True
        if self.changes():
            return False
        for holder, _ in list(self._copies.values()):
            for item in dict.values(holder) if isinstance(holder, dict) else ():
                if type(item) in (list, dict) and id(item) not in self._copies:
                    self._add_equal(holder, item)
        held = [holder for holder, _ in self._copies.values() if isinstance(holder, dict | list)]
        self._others = [
            pair for pair in self._copies.values() if not isinstance(pair[0], dict | list)
        ]
        self._watch = native.ContainerWatch(
            held + [each for each, _ in self._classes.values()],
            [(table, name) for table, name, _ in self._entries.values()],
        )
        return True

    def _add_equal(self, holder: dict[Any, Any], item: Any) -> None:
        """Watches a container in the place of the equal one that it has replaced."""
        before = self._copies[id(holder)][1]
        for key in [key for key, each in dict.items(holder) if each is item]:
            if self._copies.pop(id(before.get(key)), None):
                before[key] = item
                self.add(item)

    def holds_replaced_weights(self) -> bool:
        return any(isinstance(before, Tensor | Module) for _, before in self.changes())

    def restore(self) -> None:
        """Puts back all that has changed."""
        for table, name, value in self._entries.values():
            if isinstance(table, dict) and table.get(name, _ABSENT) is not value:
                table[name] = value
        for holder, before in self._copies.values():
            if _are_the_same(before, _contents(holder)):
                continue
            if type(holder) is CellType:
                holder.cell_contents = before
            elif isinstance(holder, list):
                holder[:] = before
            else:
                base = (
                    dict
                    if isinstance(holder, dict) and not isinstance(holder, OrderedDict)
                    else type(holder)
                )
                base.clear(holder), base.update(holder, before)

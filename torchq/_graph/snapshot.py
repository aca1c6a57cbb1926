"""Remembers all that a module's `forward` reads besides its arguments, to notice any change."""

import functools
import operator
import queue
import random
import sys
from collections import UserDict
from collections.abc import Collection, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
from torch import Tensor
from torch.nn import Module

from torchq._graph import holders
from torchq._graph.holders import ABSENT, are_alike, contents_of
from torchq._graph.nodes import PLAIN_TYPES
from torchq._library import native
from torchq._torch_internals import tables_that_forward_ignores

# A larger container is data, such as a vocabulary, and not a setting.
_MOST_ITEMS, _MOST_DEPTH = 4096, 6
_PLAIN_TYPES = frozenset(PLAIN_TYPES)
_OPEN_STANDARD_TYPES = Module, SimpleNamespace, UserDict
# These change as they are used, in ways that can't be seen or undone.
_STREAMS = Iterator, queue.Queue, random.Random, numpy.random.Generator, numpy.random.RandomState
_in_cell = operator.attrgetter("cell_contents")


@functools.cache
def is_library(module_name: str) -> bool:
    """Returns whether a module is part of what models are written in, and holds no model's code."""
    package = module_name.partition(".")[0]
    return package in ("torch", "torchq", "numpy") or package in sys.stdlib_module_names


class Snapshot:
    """Holds a copy of each container that is reached from a module's attributes.

    It doesn't hold the module itself, so that deleting a model can free its weights at once.

    Args:
        names: Those that the code mentions. Other attributes of objects that aren't modules are
            passed over. With None, none is.
        used: The identity of each tensor that the code has used.

    Attributes:
        streams: The names that it has found iterators and their like under.
    """

    def __init__(
        self, module: Module, names: set[str] | None = None, used: Collection[int] = ()
    ) -> None:
        self.streams: set[str] = set()
        self._names, self._used = names, used
        # Each of these is by the identity of an object, or of its table.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._entries: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._classes: dict[int, tuple[object, type]] = {}
        self._class_tables: dict[int, type] = {}
        self._partly_read: set[int] = set()
        self._unread_tensors: set[tuple[int, str]] = set()
        self._seen_classes: set[type] = set()
        self._watch: _Watch | None = None
        self._add_object(module, 0)

    def add_code(self, code: CodeType, namespace: dict[str, Any], *within: ModuleType) -> None:
        """Adds the globals that a function reads, and what it reads of any Python modules."""
        for name in code.co_names:
            if name in namespace and not name.startswith("__"):
                value = self._add_entry(namespace, name)
                if isinstance(value, ModuleType) and value not in (sys, *within):
                    self.add_code(code, vars(value), value, *within)

    def add(self, value: Any, depth: int = 0, name: str | None = None) -> None:
        kind = type(value)
        if kind in _PLAIN_TYPES or depth > _MOST_DEPTH:
            return
        if issubclass(kind, holders.COLLECTIONS):
            if len(value) <= _MOST_ITEMS:
                self._add_holder(value, depth)
        elif issubclass(kind, Tensor | ModuleType):
            return
        elif issubclass(kind, tuple):
            for item in value[:_MOST_ITEMS]:
                self.add(item, depth + 1)
        elif kind is FunctionType:
            self._add_function(value, depth)
        elif kind is MethodType:
            self.add((value.__self__, value.__func__), depth)
        elif kind is functools.partial:
            self.add((value.func, *value.args, value.keywords), depth)
        elif issubclass(kind, type):
            self._add_class(value)
        elif issubclass(kind, holders.BOXES):
            if not issubclass(kind, numpy.ndarray) or value.size <= _MOST_ITEMS:
                self._add_holder(value, depth)
        elif issubclass(kind, _OPEN_STANDARD_TYPES) or not is_library(kind.__module__):
            self._add_instance(value, depth)
        elif issubclass(kind, _STREAMS) and name is not None:
            self.streams.add(name)

    def _add_holder(self, holder: Any, depth: int) -> None:
        if id(holder) in self._copies:
            return
        contents = self._add_copy(holder)
        for item in contents.values() if isinstance(contents, dict) else contents:
            self.add(item, depth + 1)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if is_library(function.__module__ or ""):
            return
        self.add(function.__defaults__, depth)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name != "__class__" and id(cell) not in self._copies:
                for value in self._add_copy(cell):
                    self.add(value, depth + 1, name)

    def _add_instance(self, value: Any, depth: int) -> None:
        if id(value) in self._classes or id(getattr(value, "__dict__", None)) in self._copies:
            return
        self._classes[id(value)] = value, type(value)
        if hasattr(value, "__dict__"):
            self._add_object(value, depth + 1)
        elif hasattr(type(value), "__slots__"):
            self._add_holder(value, depth)
            self._add_class(type(value))

    def _add_object(self, value: Any, depth: int) -> None:
        table, is_module = vars(value), isinstance(value, Module)
        if not is_module:
            self._partly_read.add(id(table))
        ignored = tables_that_forward_ignores() if is_module else ()
        for name, item in self._add_copy(table).items():
            if type(item) in _PLAIN_TYPES or name in ignored:
                continue
            # The names that torch's own modules mention aren't known.
            is_member = is_module and (isinstance(item, dict | list | tuple) or callable(item))
            if is_member or self._is_named(name):
                self.add(item, 0 if is_module else depth, name)
            elif isinstance(item, Tensor) and id(item) not in self._used:
                self._unread_tensors.add((id(table), name))
        self._add_class(type(value))

    def _add_class(self, kind: type) -> None:
        if kind in self._seen_classes or kind is object:
            return
        self._seen_classes.add(kind)
        table = vars(kind)
        names = [] if is_library(kind.__module__) else list(filter(self._is_named, table))
        for name in ["forward", *names] if issubclass(kind, Module) else names:
            self._class_tables[id(table)] = kind
            self._add_entry(table, name)
        for base in kind.__bases__:
            self._add_class(base)

    def _is_named(self, name: str) -> bool:
        if self._names is None:
            return not name.startswith("__")
        return name in self._names and (not name.startswith("__") or name == "__call__")

    def _add_copy(self, holder: Any) -> Any:
        contents = contents_of(holder)
        self._copies[id(holder)] = holder, contents
        return contents

    def _add_entry(self, table: Mapping[str, Any], name: str) -> Any:
        value = table.get(name, ABSENT)
        if (id(table), name) not in self._entries:
            self._entries[id(table), name] = table, name, value
            self.add(value, 1, name)
        return value

    def changes(self) -> list[tuple[str, Any]]:
        """Lists the name and the earlier value of each thing that now differs."""
        found = [
            (name, value)
            for table, name, value in self._entries.values()
            if not are_alike(value, table.get(name, ABSENT))
        ]
        found += [("class", it) for it, kind in self._classes.values() if type(it) is not kind]
        for holder, before in list(self._copies.values()):
            if not are_alike(before, now := contents_of(holder)):
                found += self._changes_in(holder, before, now)
        return found

    def _changes_in(self, holder: Any, before: Any, now: Any) -> Iterator[tuple[str, Any]]:
        is_partly_read = id(holder) in self._partly_read
        if not isinstance(before, dict):
            yield type(holder).__name__, before
            return
        if before.keys() == now.keys() and list(before) != list(now) and not is_partly_read:
            yield "order", None
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            is_unread = (is_partly_read and not self._is_named(key)) or (
                (id(holder), key) in self._unread_tensors and isinstance(new, Tensor)
            )
            if not (is_unread or are_alike(old, new)):
                yield key, old

    def is_current(self) -> bool:
        """Takes one quick look, unless something has been replaced by an equal."""
        if self._watch is not None and self._watch.is_unchanged():
            return True
        # A change that another thread makes from here on must be seen by one or the other.
        self._follow_equals()
        objects = [each for each, _ in self._classes.values()]
        watch = _Watch(list(self._copies.values()), objects, list(self._entries.values()))
        self._watch = None if self.changes() else watch
        return self._watch is not None

    def _follow_equals(self) -> None:
        """Watches each container in the place of any equal one that it has replaced."""
        for holder, before in list(self._copies.values()):
            for key, item in list(dict.items(holder)) if isinstance(holder, dict) else ():
                if type(item) not in (list, dict) or (old := before.get(key)) is item:
                    continue
                if id(old) in self._copies and are_alike(self._copies[id(old)][1], item):
                    before[key] = item
                    self._copies.pop(id(old), None)
                    self.add(item)

    def holds_replaced_weights(self) -> bool:
        return any(isinstance(before, Tensor | Module) for _, before in self.changes())

    def restore(self) -> None:
        """Puts back all that has changed."""
        for table, name, value in self._entries.values():
            if table.get(name, ABSENT) is value or value is ABSENT:
                continue
            if isinstance(table, dict):
                table[name] = value
            else:
                setattr(self._class_tables[id(table)], name, value)
        for holder, before in self._copies.values():
            holders.restore(holder, before)


class _Watch:
    """Tells quickly whether all that a snapshot has reached is as it was when this was made."""

    def __init__(
        self, copies: list[tuple[Any, Any]], objects: list[Any], entries: list[Any]
    ) -> None:
        containers, self._cells, self._others = [], [], []
        for holder, before in copies:
            if isinstance(holder, dict | list):
                containers.append(holder)
            elif isinstance(holder, CellType) and contents_of(holder):
                self._cells.append(holder)
            else:
                self._others.append((holder, before))
        self._in_cells = list(map(_in_cell, self._cells))
        self._native = native.ContainerWatch(containers + objects, [e[:2] for e in entries])

    def is_unchanged(self) -> bool:
        if not self._native.is_unchanged():
            return False
        try:
            if not all(map(operator.is_, map(_in_cell, self._cells), self._in_cells)):
                return False
        except ValueError:  # A variable has been deleted.
            return False
        return all(are_alike(before, contents_of(holder)) for holder, before in self._others)

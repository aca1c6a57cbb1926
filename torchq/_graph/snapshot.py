"""Remembers all that a module's `forward` reads besides its arguments, to notice any change."""

import dis
import functools
import operator
import os
import queue
import random
import sys
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList
from collections.abc import Collection, Iterable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy
from torch import Tensor
from torch.distributions import Distribution
from torch.nn import Module, Parameter

from torchq._graph import holders
from torchq._graph.holders import ABSENT, are_alike, contents_of
from torchq._graph.nodes import PLAIN_TYPES
from torchq._library import native
from torchq._torch_internals import CHILD_TABLE, tables_that_forward_ignores

# What is larger or lies deeper may be a whole data set, so it is copied only if the code names it.
_MOST_ITEMS, _MOST_DEPTH = 4096, 6
_MOST_ARRAY_BYTES = 1 << 20
_PLAIN_TYPES = frozenset(PLAIN_TYPES)
# The code that reads the attributes of these isn't seen, so each of those counts as named.
_WRAPPERS = UserDict, UserList, ChainMap, Distribution
_OPEN_STANDARD_TYPES = Module, SimpleNamespace, Namespace, *_WRAPPERS
# These change as they are used, in ways that can't be seen or undone.
_STREAMS = Iterator, queue.Queue, random.Random, numpy.random.Generator, numpy.random.RandomState
_COMPILED_TYPES = "builtin_function_or_method", "cython_function_or_method", "nb_func"
_COMPILED_METHOD_TYPES = "instancemethod", "nb_method"
_MEMO = type(functools.cache(abs))
# Code that mentions one of these can read an attribute without naming it.
_REFLECTION = "getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"
_in_cell = operator.attrgetter("cell_contents")


@functools.cache
def is_library(module_name: str) -> bool:
    """Returns whether a module is part of what models are written in, and holds no model's code."""
    # The `__module__` of Cython's own types is a descriptor.
    package = str(module_name).partition(".")[0]
    return package in ("torch", "torchq", "numpy") or package in sys.stdlib_module_names


def names_in(code: CodeType) -> list[str]:
    """Lists the names by which a function might reach something."""
    found = (
        *code.co_names,
        *code.co_freevars,
        *code.co_varnames[: code.co_argcount],
        *code.co_consts,
    )
    return [name for name in found if type(name) is str]


def _imports_of(code: CodeType, namespace: dict[str, Any]) -> list[ModuleType]:
    """Lists the modules of a model's own that a function imports within itself."""
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return []
    names = (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    package = namespace.get("__package__")
    paths = (path for name in names for path in (name, f"{package}.{name}".rstrip(".")))
    return [sys.modules[path] for path in paths if sys.modules.get(path) and not is_library(path)]


def _is_large(value: Any) -> bool:
    if issubclass(type(value), (tuple, bytearray, *holders.COLLECTIONS)):
        return len(value) > _MOST_ITEMS
    return issubclass(type(value), (ModuleType, numpy.ndarray))


def _parts_of(value: Any) -> Iterable[Any] | None:
    """Returns what an object holds, if it will always hold the same."""
    kind = type(value)
    if issubclass(kind, tuple):
        return tuple(value)
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, *value.args, value.keywords
    if kind in (staticmethod, classmethod, _MEMO):
        return [value.__wrapped__]
    if kind is weakref.ref:
        return [value()]
    if kind is property:
        return [value.fget]
    return [holders.behind(value)] if kind is MappingProxyType else None


def _why_untraceable(value: Any) -> str | None:
    kind = type(value)
    if kind.__name__ in _COMPILED_TYPES:
        return None if is_library(value.__module__ or "builtins") else "is compiled code"
    if issubclass(kind, numpy.ndarray) and value.nbytes > _MOST_ARRAY_BYTES:
        return "is too large an array to check in each call"
    if is_library(kind.__module__):
        return "changes as it is used" if issubclass(kind, _STREAMS) else None
    is_compiled = any(type(each).__name__ in _COMPILED_METHOD_TYPES for each in vars(kind).values())
    return "is compiled code" if is_compiled else None


class Snapshot:
    """Holds a copy of each container that is reached from a module's attributes.

    It doesn't hold the module itself, so that deleting a model can free its weights at once.

    Args:
        names: Those that the code mentions. Other attributes of objects that aren't modules are
            passed over. With None, none is.
        used: The identity of each tensor that the code has used.

    Attributes:
        untraceable: The names of the things that no graph could follow a use of, each with why.
        memos: The `functools.cache` around each function's code that has one.
    """

    def __init__(
        self, module: Module, names: set[str] | None = None, used: Collection[int] = ()
    ) -> None:
        self.untraceable: dict[str | None, str] = {}
        self.memos: dict[CodeType, Any] = {}
        self._names, self._used = names, used
        self._is_reflective = names is not None and not names.isdisjoint(_REFLECTION)
        self._mentioned: set[str | None] = {None, CHILD_TABLE, *(names or ())}
        self._deferred: dict[str | None, list[Any]] = {}
        # Each of these is by the identity of an object, or of its table.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._entries: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._classes: dict[int, tuple[object, type]] = {}
        self._class_tables: dict[int, type] = {}
        self._partly_read: set[int] = set()
        self._unread_tensors: set[tuple[int, str]] = set()
        self._seen_classes: set[type] = set()
        self._watch: _Watch | None = None
        self._add_object(module, 0, None)
        self._add_class(type(module))

    def add_code(self, code: CodeType, namespace: dict[str, Any], *within: ModuleType) -> None:
        """Adds the globals that a function reads, and what it reads of any Python modules."""
        if not within:
            self._mention(code)
            for imported in _imports_of(code, namespace):
                self.add_code(code, vars(imported), imported)
        for name in code.co_names:
            if name in namespace and not name.startswith("__"):
                value = self._add_entry(namespace, name)
                if isinstance(value, ModuleType) and value not in (sys, *within):
                    self.add_code(code, vars(value), value, *within)
                if value is os.environ or value is os.getenv:
                    self.add(vars(os.environ))

    def _mention(self, code: CodeType) -> None:
        self._mentioned.update(names := names_in(code))
        for name in names:
            for value in self._deferred.pop(name, ()):
                self.add(value, 0, name)

    def add(self, value: Any, depth: int = 0, name: str | None = None) -> None:
        """`name` is that of the variable or attribute which has the value, or has it within."""
        kind = type(value)
        if kind in (Tensor, Parameter) and any(map(self._is_named, vars(value))):
            self._add_holder(vars(value), depth, name)
        if kind in _PLAIN_TYPES or issubclass(kind, Tensor):
            return
        if name not in self._mentioned and (depth > _MOST_DEPTH or _is_large(value)):
            self._deferred.setdefault(name, []).append(value)
        elif why := _why_untraceable(value):
            self.untraceable[name] = why
        elif issubclass(kind, holders.COLLECTIONS + holders.BOXES):
            self._add_holder(value, depth, name)
            if hasattr(value, "__dict__") and not is_library(kind.__module__):
                self._add_instance(value, depth, name)
        elif kind is FunctionType:
            self._add_function(value, depth)
        elif issubclass(kind, type):
            self._add_class(value)
        elif (parts := _parts_of(value)) is not None:
            for part in parts:
                self.add(part, depth + 1, name)
            if kind is _MEMO and hasattr(value.__wrapped__, "__code__"):
                self.memos[value.__wrapped__.__code__] = value
        elif issubclass(kind, _OPEN_STANDARD_TYPES) or not is_library(
            value.__name__ if kind is ModuleType else kind.__module__
        ):
            self._add_instance(value, depth, name)

    def has(self, value: Any) -> bool:
        """Returns whether it has reached this very object."""
        return id(value) in self._copies or id(getattr(value, "__dict__", None)) in self._copies

    def _add_holder(self, holder: Any, depth: int, name: str | None) -> None:
        if id(holder) in self._copies:
            return
        contents = self._add_copy(holder)
        for item in contents.values() if isinstance(contents, dict) else contents:
            self.add(item, depth + 1, name)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if is_library(function.__module__ or "") or self.has(function):
            return
        code, table = function.__code__, self._add_copy(vars(function))
        last_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = zip(last_names, reversed(function.__defaults__ or ()), strict=False)
        held = [*table.items(), *defaults, *(function.__kwdefaults__ or {}).items()]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and id(cell) not in self._copies:
                held += [(name, value) for value in self._add_copy(cell)]
        for name, value in held:
            self.add(value, depth + 1, name)

    def _add_instance(self, value: Any, depth: int, name: str | None) -> None:
        if id(value) in self._classes or id(getattr(value, "__dict__", None)) in self._copies:
            return
        self._classes[id(value)] = value, type(value)
        if hasattr(value, "__dict__"):
            self._add_object(value, depth + 1, name)
        if holders.has_slots(value) and not isinstance(value, holders.COLLECTIONS):
            self._add_holder(value, depth, name)
        self._add_class(type(value))

    def _add_object(self, value: Any, depth: int, own_name: str | None) -> None:
        table, is_module = vars(value), isinstance(value, Module)
        is_wrapper = not is_module and isinstance(value, _WRAPPERS)
        if not (is_module or is_wrapper or self._is_reflective):
            self._partly_read.add(id(table))
        ignored = tables_that_forward_ignores() if is_module else ()
        for name, item in self._add_copy(table).items():
            if type(item) in _PLAIN_TYPES or name in ignored:
                continue
            # The names that torch's own modules mention aren't known.
            is_member = is_module and (isinstance(item, dict | list | tuple) or callable(item))
            if is_wrapper:
                self.add(item, depth, own_name)
            elif is_member or self._is_named(name):
                self.add(item, 0 if is_module else depth, name)
            elif isinstance(item, Tensor) and id(item) not in self._used:
                self._unread_tensors.add((id(table), name))

    def _add_class(self, kind: type) -> None:
        if kind in self._seen_classes or kind is object:
            return
        self._seen_classes.add(kind)
        table = holders.behind(vars(kind))
        # It may come to override what it inherits.
        bases = [kind] if self._names is None else kind.__mro__
        owners = [] if is_library(kind.__module__) else bases
        names = [name for each in owners for name in vars(each) if self._is_named(name)]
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

    def _add_entry(self, table: dict[str, Any], name: str) -> Any:
        value = table.get(name, ABSENT)
        if (id(table), name) not in self._entries:
            self._entries[id(table), name] = table, name, value
            if not isinstance(value, ModuleType):  # `add_code` takes only what it needs of those.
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
        # One look at a class's table is quicker than one for each of its names.
        objects += [holders.behind(vars(kind)) for kind in self._class_tables.values()]
        entries = [each for each in self._entries.values() if id(each[0]) not in self._class_tables]
        watch = _Watch(list(self._copies.values()), objects, entries)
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
            if id(table) in self._class_tables:
                setattr(self._class_tables[id(table)], name, value)
            else:
                table[name] = value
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

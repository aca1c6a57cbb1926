"""A copy of a model's modules that shares its tensors, and follows what is done to the model."""

import copy
import threading
import weakref
from collections import OrderedDict
from functools import partial
from types import MethodType
from typing import Any

from torch.nn import Module

from torchq._library import native
from torchq._torch_internals import tables_that_forward_ignores

_ABSENT: Any = object()
_MODULE_TABLES = frozenset(vars(Module()))


class Mirror:
    """Gives each module a *twin*, with tables of its own for its members and hooks.

    Args:
        ignored: The attributes that a twin doesn't take from its module.
    """

    def __init__(self, model: Module, ignored: frozenset[str]) -> None:
        self._ignored, self._lock = ignored, threading.RLock()
        self._twins: weakref.WeakKeyDictionary[Module, weakref.ref[Module]] = (
            weakref.WeakKeyDictionary()
        )
        # Each of the model's dicts, with what it held, and the module whose twin it is copied to.
        self._tables: list[
            tuple[dict[Any, Any], dict[Any, Any], weakref.ref[Module], str | None]
        ] = []
        self._watch: Any = None
        self._class, self._classes = type(model), weakref.WeakKeyDictionary[Module, type]()
        self._model = weakref.ref(model, partial(_forget, weakref.ref(self)))

    def twin_of(self, module: Module) -> Module:
        known = self._twins.get(module)
        if (twin := known and known()) is not None:
            return twin
        twin = object.__new__(type(module))
        self._twins[module], self._watch = weakref.ref(twin), None
        vars(twin)["training"] = False
        self._add_table(module, None)
        return twin

    def _add_table(self, module: Module, name: str | None) -> None:
        table = vars(module) if name is None else vars(module)[name]
        self._tables.append(entry := (table, {}, weakref.ref(module), name))
        self._copy_changes(*entry)

    def _copy_changes(self, table: Any, before: Any, module: Any, name: str | None) -> None:
        twin = module() is not None and self._twins[module()]()
        if twin is None or twin is False:
            return
        target, now = vars(twin) if name is None else vars(twin)[name], dict(table)
        for key in before.keys() - now.keys():
            if key in target and not self._is_ignored(name, key, before[key]):
                del target[key]
        for key, value in now.items():
            if before.get(key, _ABSENT) is value or self._is_ignored(name, key, value):
                continue
            if name is None and key in _MODULE_TABLES and isinstance(value, dict):
                target[key] = OrderedDict() if type(value) is OrderedDict else {}
                self._add_table(module(), key)
            else:
                target[key] = (
                    copy.copy(value)
                    if name is None and key in _MODULE_TABLES
                    else self._translated(value)
                )
        if name == "_modules" and list(target) != list(now) and target.keys() == now.keys():
            target.update({key: target.pop(key) for key in now})
        before.clear(), before.update(now)

    def _is_ignored(self, table: str | None, key: Any, value: Any) -> bool:
        """A `forward` is copied unless it is a fused one, which has a `fusion`."""
        return (
            table is None
            and key in self._ignored
            and (key != "forward" or hasattr(value, "fusion"))
        )

    def _translated(self, value: Any) -> Any:
        """Makes an attribute refer to twins, and leaves it as it is if it refers to no module."""
        if isinstance(value, Module):
            return self.twin_of(value)
        if type(value) is MethodType and isinstance(value.__self__, Module):
            return MethodType(value.__func__, self.twin_of(value.__self__))
        if type(value) not in (list, tuple, dict):
            return value
        items = list(value.values() if type(value) is dict else value)
        found = list(map(self._translated, items))
        if all(a is b for a, b in zip(items, found, strict=True)):
            return value
        return dict(zip(value, found, strict=True)) if type(value) is dict else type(value)(found)

    def follow(self) -> bool:
        """Repeats each change to the model on its twins, and returns whether there may be any."""
        watch, model = self._watch, self._model()
        if model is None or (
            watch is not None and watch.is_unchanged() and type(model) is self._class
        ):
            return False
        with self._lock:
            for module, twin in list(self._twins.items()):
                if twin() is not None and type(twin()) is self._classes.get(module, type(module)):
                    twin().__class__ = type(module)  # type: ignore[assignment]
            for entry in list(self._tables):
                self._copy_changes(*entry)
            modules = set(model.modules())
            self._tables = [entry for entry in self._tables if entry[2]() in modules]
            self._classes = weakref.WeakKeyDictionary({each: type(each) for each in modules})
            held = [
                table
                for table, _, _, name in self._tables
                if name not in tables_that_forward_ignores()
            ]
            self._class, self._watch = (
                type(model),
                native.ContainerWatch([*held, *modules - {model}], []),
            )
        return True


def _forget(mirror: "weakref.ref[Mirror]", _: object) -> None:
    """Once the model is gone, nothing of it may be kept alive for the sake of following it."""
    if (found := mirror()) is not None:
        found._tables, found._watch = [], None

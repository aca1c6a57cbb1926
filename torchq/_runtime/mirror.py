"""A copy of a model's modules that shares its tensors, and follows what is done to the model."""

import copy
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq._graph.extensions import is_inert
from torchq._graph.holders import ABSENT
from torchq._library import native
from torchq._torch_internals import (
    CHILD_TABLE,
    FORWARD_HOOK_TABLES,
    WrappedHook,
    parameter_table,
    tables_that_forward_ignores,
)

_TORCHS_ATTRIBUTES = frozenset(vars(Module()))
_SHARED = Tensor, FunctionType, MethodType, ModuleType


@dataclass
class _Link:
    """One of a module's tables by `name`, or with None its attributes, as it was last copied."""

    source: dict[Any, Any]
    twin: weakref.ref[Module]
    name: str | None
    copied: dict[Any, Any] = field(default_factory=dict)


class Mirror:
    """Gives each module a *twin*, with tables of its own for its members and hooks.

    Args:
        ignored: The attributes that a twin doesn't take from its module.
    """

    def __init__(self, model: Module, ignored: frozenset[str]) -> None:
        self._ignored, self._lock = ignored, threading.RLock()
        self._twins = weakref.WeakKeyDictionary[Module, weakref.ref[Module]]()
        self._classes = weakref.WeakKeyDictionary[Module, type[Module]]()
        # By the identity of each twin, and the name of its table.
        self._links: dict[tuple[int, str | None], _Link] = {}
        self._watch: Any = None
        # A weak reference may be the first thing to ask for a twin.
        self._newest: list[Module] = []
        self._class = type(model)
        self._model = weakref.ref(model, partial(_end, weakref.ref(self)))

    def twin_of(self, module: Module) -> Module:
        if isinstance(module, torch.jit.ScriptModule):  # Its tables are in C++.
            return copy.deepcopy(module).eval() if module.training else module
        known = self._twins.get(module)
        if known is not None and (twin := known()) is not None:
            return twin
        twin = object.__new__(type(module))
        vars(twin)["training"] = False
        self._newest.append(twin)
        self._twins[module], self._classes[module] = weakref.ref(twin), type(module)
        self._link(vars(module), twin, None)
        return twin

    def have_hooks_changed(self, twin: Module) -> bool:
        for name in FORWARD_HOOK_TABLES:
            if (link := self._links.get((id(twin), name))) and link.source != link.copied:
                return True
        return False

    def follow(self) -> bool:
        """Repeats each change to the model on its twins, and returns whether there may be any."""
        watch, model = self._watch, self._model()
        if model is None or (watch and watch.is_unchanged() and type(model) is self._class):
            return False
        with self._lock:
            self._copy_changes()
            modules = set(model.modules())
            twins = {id(twin()) for each, twin in self._twins.items() if each in modules}
            self._links = {key: link for key, link in self._links.items() if key[0] in twins}
            unread = tables_that_forward_ignores()
            tables = [link.source for link in self._links.values() if link.name not in unread]
            self._watch = native.ContainerWatch([*tables, *modules - {model}], [])
            self._class = type(model)
        return True

    def _copy_changes(self) -> None:
        for module, reference in list(self._twins.items()):
            twin, before = reference(), self._classes[module]
            if twin is not None and type(twin) is before:
                twin.__class__ = self._classes[module] = type(module)
        # Copying a module's attributes may replace the link of one of its tables.
        for key in list(self._links):
            self._copy(self._links[key])
        self._newest.clear()

    def prepare_conversion(self, twin: Module, convert: Callable[[Tensor], Tensor]) -> None:
        """Gives a twin its own parameters for a cast or a move, since torch does those in place."""
        if self._model() is None:
            return
        own = {
            each: Parameter(each.detach(), each.requires_grad)
            for each in twin.parameters()
            if type(each) is Parameter and convert(probe := each.new_empty(0)) is not probe
        }
        for table in map(parameter_table, twin.modules()):
            table.update({name: own[each] for name, each in table.items() if each in own})

    def replace(self, gone: object, twin: Module) -> None:
        """Takes a weak reference to a twin that has gone, and another with its attributes."""
        with self._lock:
            for (key, name), link in list(self._links.items()):
                if link.twin is gone:
                    link.twin = weakref.ref(twin)
                    self._links[id(twin), name] = self._links.pop((key, name))
            self._twins.update({m: weakref.ref(twin) for m, t in self._twins.items() if t is gone})

    def end(self) -> None:
        """Takes the model's last changes, and keeps nothing of it alive."""
        self._copy_changes()
        self._links, self._watch = {}, None

    def _link(self, source: dict[Any, Any], twin: Module, name: str | None) -> None:
        link = self._links[id(twin), name] = _Link(source, weakref.ref(twin), name)
        self._copy(link)

    def _copy(self, link: _Link) -> None:
        if (twin := link.twin()) is None:
            return
        target = vars(twin) if link.name is None else vars(twin)[link.name]
        now = {k: v for k, v in link.source.items() if link.name or not self._is_ignored(k, v)}
        for key in link.copied.keys() - now.keys():
            target.pop(key, None)
        # A library adds its hooks to each model that needs them, and they must not be there twice.
        has_its_own = link.name in FORWARD_HOOK_TABLES and any(
            is_inert(hook) for key, hook in target.items() if key not in now
        )
        for key, value in now.items():
            if link.copied.get(key, ABSENT) is value or (has_its_own and is_inert(value)):
                continue
            if link.name or key not in _TORCHS_ATTRIBUTES:
                target[key] = self._translated(value)
            elif isinstance(value, dict):
                target[key] = OrderedDict() if isinstance(value, OrderedDict) else {}
                self._link(value, twin, key)
            else:
                target[key] = copy.copy(value)
        is_ordered = link.name in (CHILD_TABLE, *FORWARD_HOOK_TABLES)
        if is_ordered and list(now) != list(link.copied) and target.keys() == now.keys():
            target.update({key: target.pop(key) for key in now})
        link.copied = now

    def _is_ignored(self, name: str, value: Any) -> bool:
        """A `forward` is copied unless it is a fused one, which has a `fusion`."""
        return name in self._ignored and (name != "forward" or hasattr(value, "fusion"))

    def _translated(self, value: Any) -> Any:
        """Makes an attribute refer to twins, and leaves it as it is if it refers to no module."""
        if isinstance(value, Module):
            return self.twin_of(value)
        if type(value) is MethodType and isinstance(value.__self__, Module):
            return MethodType(value.__func__, self.twin_of(value.__self__))
        if type(value) is WrappedHook and value.with_module:
            return WrappedHook(value.hook, self._translated(value.module()))
        if self._is_weak_reference(value):
            return weakref.ref(self.twin_of(value()))
        if type(value) is partial:
            parts = value.func, value.args, value.keywords
            if (new := self._translated(parts)) is parts:
                return value
            return self._like(value, partial(new[0], *new[1], **new[2]))
        attributes = None if isinstance(value, _SHARED) else getattr(value, "__dict__", None)
        if type(attributes) is dict and any(map(self._is_weak_reference, attributes.values())):
            return self._like(value, copy.copy(value))
        if type(value) not in (list, tuple, dict):
            return value
        items = list(value.values() if type(value) is dict else value)
        found = list(map(self._translated, items))
        if all(a is b for a, b in zip(items, found, strict=True)):
            return value
        return dict(zip(value, found, strict=True)) if type(value) is dict else type(value)(found)

    def _like(self, value: Any, other: Any) -> Any:
        vars(other).update(self._translated(dict(vars(value))))
        return other

    def _is_weak_reference(self, value: Any) -> bool:
        """Returns whether it is one to a module of the model's, which the copy may outlive."""
        if type(value) is not weakref.ref or not isinstance(module := value(), Module):
            return False
        model = self._model()
        return module in self._twins or (model is not None and module in model.modules())


def _end(reference: "weakref.ref[Mirror]", _: object) -> None:
    if (mirror := reference()) is not None:
        mirror.end()

"""Reads and restores the mutable objects that a model may keep its settings and its state in."""

import gc
import operator
import threading
from collections import OrderedDict, deque
from contextvars import ContextVar
from types import CellType, MappingProxyType, MemberDescriptorType, MethodType
from typing import Any

import numpy

from torchq._graph.nodes import PLAIN_TYPES

ABSENT: Any = object()
COLLECTIONS = dict, list, set, deque
# What these hold is neither an item nor in a `__dict__` that all threads see.
BOXES = CellType, ContextVar, threading.local, numpy.ndarray, bytearray


def slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, each in members if type(each) is MemberDescriptorType]


def has_slots(value: Any) -> bool:
    return any(vars(base).get("__slots__") for base in type(value).__mro__)


def behind(view: MappingProxyType[Any, Any]) -> Any:
    """Returns the mapping that a read-only view shows, such as a class's own table."""
    return gc.get_referents(view)[0]


def contents_of(holder: Any) -> Any:
    """Copies what one of the above holds now, or the slots of any other object."""
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, list | deque):
        return list(holder)
    if isinstance(holder, set):
        return set(holder)
    if isinstance(holder, CellType):
        return [] if holder == CellType() else [holder.cell_contents]
    if isinstance(holder, ContextVar):
        return [holder.get(ABSENT)]
    if isinstance(holder, threading.local):
        return dict(vars(holder))
    if isinstance(holder, numpy.ndarray | bytearray):
        return [numpy.asarray(holder).tobytes()]
    return {name: getattr(holder, name, ABSENT) for name in slot_names(type(holder))}


def restore(holder: Any, contents: Any) -> None:
    if _are_identical(contents, contents_of(holder)):
        return
    if isinstance(holder, threading.local):
        holder = vars(holder)
    if isinstance(holder, dict | set):
        # A subclass may do more than store what it is given.
        base: Any = next(kind for kind in (OrderedDict, dict, set) if isinstance(holder, kind))
        base.clear(holder)
        base.update(holder, contents)
    elif isinstance(holder, list | deque):
        holder.clear()
        holder.extend(contents)
    elif isinstance(holder, bytearray):
        holder[:] = contents[0]
    elif isinstance(holder, numpy.ndarray):
        if holder.tobytes() != contents[0]:
            holder[...] = numpy.frombuffer(contents[0], holder.dtype).reshape(holder.shape)
    elif isinstance(holder, CellType | ContextVar):
        if contents and contents[0] is not ABSENT:
            _set(holder, contents[0])
    else:
        for name, value in contents.items():
            if value is not ABSENT:
                object.__setattr__(holder, name, value)


def _set(box: CellType | ContextVar[Any], value: Any) -> None:
    if isinstance(box, CellType):
        box.cell_contents = value
    else:
        box.set(value)


def _are_identical(before: Any, now: Any) -> bool:
    if isinstance(before, dict):
        return list(before) == list(now) and all(map(operator.is_, before.values(), now.values()))
    return len(before) == len(now) and all(map(operator.is_, before, now))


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
        return list(first) == list(second) and all(map(are_alike, first.values(), second.values()))
    return (kind in PLAIN_TYPES or kind in (MethodType, set, frozenset)) and bool(first == second)

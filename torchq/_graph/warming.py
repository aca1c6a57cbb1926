"""Lets a model fill its own caches before it is traced, but leaves any state as it was."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._graph.memory import are_equal
from torchq._graph.snapshot import Snapshot, is_library
from torchq.nn._matrix import Matrix


def fill_caches(model: Module, call: Callable[[], object]) -> bool:
    """Makes the call up to twice, and returns whether it then no longer changes the model.

    If it still does, the model has a state, which is put back.
    """
    first = Snapshot(model)
    if first.untraceable:
        return False
    saved = [(each, each.clone()) for each in _state_tensors(model)]
    is_settled = False
    try:
        is_settled = not _changes(first, call) or not _changes(Snapshot(model), call)
    finally:
        for tensor, values in saved:
            if tensor.shape == values.shape and not are_equal(tensor, values):
                tensor.data.copy_(values)
                is_settled = False
        if not is_settled:
            first.restore()
    return is_settled


def _changes(before: Snapshot, call: Callable[[], object]) -> bool:
    seen: set[CodeType] = set()

    def add_globals(frame: FrameType, event: str, _: Any) -> None:
        if not is_library(frame.f_globals.get("__name__", "")) and frame.f_code not in seen:
            seen.add(frame.f_code)
            before.add_code(frame.f_code, frame.f_globals)

    earlier = sys.gettrace()
    sys.settrace(add_globals)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return bool(before.changes())


def _state_tensors(model: Module) -> list[Tensor]:
    modules = (each for each in model.modules() if not isinstance(each, Matrix))
    held = (value for each in modules for value in (*each.buffers(False), *vars(each).values()))
    return [each for each in held if type(each) is Tensor and each.layout == torch.strided]

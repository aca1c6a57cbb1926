"""Replays the torch calls that a model made for one batch, and can stop before any layer."""

from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.activations import Activations, bytes_of
from torchq._calibration.batches import call_layer
from torchq._memory import limit_freed_memory
from torchq._models import offloading

_DEVICES = "cpu", "cuda"
# After smaller tensors, looking at the process's size would take longer than their op did.
_LARGE_BYTES = 2 << 20
# For each of those devices, the dtype that autocast gives, or None if it is off.
Autocast = tuple[torch.dtype | None, ...]


class Variable:
    """Stands for a tensor of which each replay has its own."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Member:
    """Stands for a module's parameter. It is looked up by name, since it may be replaced."""

    module: Module
    name: str


@dataclass(slots=True)
class Step:
    """One call of a layer or of a torch function.

    Attributes:
        result: Its numbers, such as shapes and items, are *guards*. The model's code saw them, so
            the later steps are only known to follow if the call gives them again.
        last_uses: The variables that no later step needs.
    """

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    autocast: Autocast
    last_uses: tuple[Variable, ...] = ()


@dataclass(frozen=True)
class Recording:
    """A run of the model from one of its layers to the end.

    Attributes:
        constants: The model's buffers and other tensors, where the run only read them.
        earlier: The modules that were called, or whose parameters were read, before the first step.
    """

    steps: list[Step]
    constants: dict[Variable, Tensor]
    earlier: frozenset[Module]


def autocast_state() -> Autocast:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in _DEVICES
    )


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps over a call's arguments. Unlike torch's pytrees, it looks inside slices."""
    if isinstance(tree, tuple | list) and not isinstance(tree, torch.Size):
        build = getattr(tree, "_make", list if isinstance(tree, list) else tuple)
        return build([map_leaves(function, each) for each in tree])
    if isinstance(tree, dict):
        return {name: map_leaves(function, each) for name, each in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_leaves(function, [tree.start, tree.stop, tree.step]))
    return function(tree)


class Replay:
    """One batch, part of the way through a recording. It runs each layer as that now is.

    Attributes:
        used: The modules that its activations have come from. It is stale once one of them changes.
    """

    def __init__(
        self, recording: Recording, activations: Activations[Variable], random_state: Tensor
    ) -> None:
        self._recording, self._activations = recording, activations
        self._limit, self._random_state, self._next = activations.limit, random_state, 0
        functions = (step.function for step in recording.steps)
        self._calls_left = Counter(each for each in functions if isinstance(each, Module))
        self.used = set(recording.earlier)

    def copy(self) -> "Replay":
        """Returns a second replay of one that has not begun."""
        activations = Activations(self._activations.load(copy=True), self._limit)
        return Replay(self._recording, activations, self._random_state)

    def calls_left(self, layer: Module) -> int:
        return self._calls_left[layer]

    def arguments_for(self, layer: Module) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """Returns what the next step passes, if it is a call of this layer."""
        if not self._stands_before([layer]):
            return None
        return self._arguments(self._recording.steps[self._next], self._activations.load())

    def advance(
        self,
        stops: Collection[Module],
        *,
        checks_guards: bool,
        watch: Callable[[Any], object] | None = None,
    ) -> bool:
        """Runs up to the next call of one of these layers. If it returns False, it is of no use.

        Args:
            checks_guards: They hold in any case while the layers are as they were when recorded.
            watch: Is shown the arguments of each layer that it calls.
        """
        if self._stands_before(stops):
            return True
        values = self._activations.load()
        del self._activations
        torch.set_rng_state(self._random_state)
        while self._next < len(self._recording.steps) and not self._stands_before(stops):
            try:
                holds = self._take_step(values, watch)
            except Exception:
                # If the fault is the model's own, a run from the start will raise it again.
                return False
            if checks_guards and not holds:
                return False
        self._activations = Activations(values, self._limit)
        self._random_state = torch.get_rng_state()
        return True

    def _stands_before(self, layers: Collection[Module]) -> bool:
        steps = self._recording.steps[self._next : self._next + 1]
        return any(isinstance(step.function, Module) and step.function in layers for step in steps)

    def _take_step(
        self, values: dict[Variable, Tensor], watch: Callable[[Any], object] | None
    ) -> bool:
        """Returns whether the step's guards hold."""
        step = self._recording.steps[self._next]
        args, kwargs = self._arguments(step, values)
        with nullcontext() if step.autocast == autocast_state() else _autocasting(step.autocast):
            if isinstance(step.function, Module):
                self._calls_left[step.function] -= 1
                self.used.add(step.function)
                if watch:
                    watch((args, kwargs))
                result = call_layer(step.function, args, kwargs)
            else:
                result = step.function(*args, **kwargs)
        holds = _assign(step.result, result, values)
        if bytes_of(values.pop(v) for v in step.last_uses if v in values) >= _LARGE_BYTES:
            limit_freed_memory()
        self._next += 1
        return holds

    def _arguments(
        self, step: Step, values: dict[Variable, Tensor]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def look_up(leaf: Any) -> Any:
            if isinstance(leaf, Variable):
                return values[leaf] if leaf in values else self._recording.constants[leaf]
            if isinstance(leaf, Member):
                self.used.add(leaf.module)
                return offloading.value_of(leaf.module, leaf.name)
            return leaf

        return map_leaves(look_up, step.args), map_leaves(look_up, step.kwargs)


def _autocasting(state: Autocast) -> ExitStack:
    stack = ExitStack()
    for device, wanted, present in zip(_DEVICES, state, autocast_state(), strict=True):
        if wanted != present:
            stack.enter_context(torch.autocast(device, wanted, enabled=wanted is not None))
    return stack


def _assign(recorded: Any, result: Any, values: dict[Variable, Tensor]) -> bool:
    """Gives a result's tensors to their variables, and returns whether the rest is as recorded."""
    if isinstance(recorded, Variable):
        values[recorded] = result
    if isinstance(recorded, Variable | Member):
        return isinstance(result, Tensor)
    if isinstance(recorded, tuple | list):
        matches = [_assign(*pair, values) for pair in zip(recorded, result, strict=False)]
        return all(matches) and len(recorded) == len(result)
    return type(recorded) is type(result) and bool(recorded == result)

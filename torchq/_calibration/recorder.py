"""Runs a batch through the model, and records the torch calls that it makes for a `Replay`.

The model's own code only ever runs from start to end, for one batch at a time. A replay repeats
what that code did to tensors, so it doesn't matter where the code kept them.
"""

import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchq._calibration.activations import (
    Activations,
    MemoryLimit,
    StorageCopies,
    copy_of,
    storage_of,
)
from torchq._calibration.batches import Batch, Watcher, run_seeded, watching
from torchq._calibration.outputs import floating_results
from torchq._calibration.replay import (
    Member,
    Recording,
    Replay,
    Step,
    Variable,
    autocast_state,
    map_leaves,
)
from torchq._models import offloading
from torchq._models.obstacles import obstacle
from torchq._torch_internals import buffer_table, is_in_func_transform, parameter_table, write_count
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call
from torchq.nn._layers import QuantizedLayer

_COMPARABLE = type(None), int, float, complex, str, torch.Size, torch.dtype, torch.device
# These give the same answers whatever the layers compute, so they need no guard.
_UNGUARDED = {Tensor.dim, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "layout", "requires_grad")
}
_SETS_DATA = vars(Tensor.__base__)["data"].__set__
# A replayed input may be this far off, as a share of its norm, since some kernels vary by run.
_TOLERANCE = 0.01


class Recorder:
    """Records runs of one model, and checks that their replays agree with them.

    Attributes:
        is_reliable: False once the model has done something that a replay would miss.
    """

    def __init__(self, model: Module, limit: MemoryLimit) -> None:
        self._model, self._limit, self.is_reliable = model, limit, True
        # A replay calls these as they then are, so what happens inside them is not recorded.
        self._layers = {
            m
            for m in model.modules()
            if isinstance(m, QuantizedLayer) or (kind_of(m) and not obstacle(m))
        }
        self._seen = WeakIdKeyDictionary()
        self._verified: set[tuple[Any, ...]] = set()
        self._settings: dict[tuple[Module, type], dict[str, Any]] = {}

    def run(
        self,
        batch: Batch,
        seed: int,
        watchers: Mapping[Module, Watcher],
        starts: Collection[Module],
    ) -> Replay | None:
        """Runs a batch, and returns a replay that stands before the first call of any of `starts`.

        It returns None if the run can't be replayed.
        """
        tracer = _Tracer(self._model, starts if self.is_reliable else (), self._seen)

        def start(module: Module) -> None:
            if module in self._layers:
                tracer.start_layer(module)

        def finish(module: Module, call: Call) -> None:
            if module in watchers:
                with tracer.paused():
                    watchers[module](call)
            if module in self._layers:
                self._check_settings(module)
                tracer.finish_layer(module, call)

        hooks = {module: partial(finish, module) for module in (*watchers, *self._layers)}
        with (
            watching(self._model, hooks, inside=True, before=start),
            offloading.around_loads(self._model, tracer.loading),
            tracer,
        ):
            run_seeded(self._model, batch, seed)
        # A replay would write to the parameters again.
        if tracer.writes_parameters or not self.is_reliable:
            return None
        replay = tracer.replay(self._limit)
        if (path := tuple(step.function for step in tracer.steps)) not in self._verified:
            self._verified.add(path)
            self.is_reliable = _agrees(replay.copy(), tracer.checksums)
        return replay

    def _check_settings(self, layer: Module) -> None:
        """A model may set a layer's stride, or the like, for each call."""
        settings = {
            name: value
            for name, value in vars(layer).items()
            if type(value) in (bool, int, float, str, tuple) and not _tensors_in(value)
        }
        self.is_reliable &= settings == self._settings.setdefault((layer, type(layer)), settings)


class _Tracer(TorchFunctionMode):
    """Records one run.

    Args:
        seen: The tensors that torch was seen to make or use, in any run. Any other was made by
            code that can't be replayed, such as NumPy's or another thread's.
    """

    def __init__(self, model: Module, starts: Collection[Module], seen: Any) -> None:
        super().__init__()
        self._starts, self._seen, self._local = starts, seen, threading.local()
        self.steps: list[Step] = []
        self.checksums: list[tuple[float, float]] = []
        self.writes_parameters, self._has_started = False, False
        self._random_state, self._earlier = torch.get_rng_state(), set[Module]()
        self._symbols: Any = WeakIdKeyDictionary()
        # What each tensor that no step made held when it was first used.
        self._inputs: dict[Variable, Tensor] = {}
        self._copies: StorageCopies = weakref.WeakKeyDictionary()
        self._parameter_storages: set[int] = set()
        self._written_storages: set[int] = set()
        self._attributes: list[Tensor] = []
        for module in model.modules():
            for name, parameter in parameter_table(module).items():
                if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
                    self._symbols[parameter] = Member(module, name)
                    self._parameter_storages.add(_storage_id(parameter))
            members = *buffer_table(module).values(), *vars(module).values()
            self._attributes += [each for each in members if isinstance(each, Tensor)]
        seen.update((tensor, None) for tensor in self._attributes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._local.is_paused = getattr(self._local, "is_paused", False), True
        try:
            yield
        finally:
            self._local.is_paused = was_paused

    @contextmanager
    def loading(self, owner: Module) -> Iterator[None]:
        """Leaves out accelerate's own work, and has a replay load the tensors by their names."""
        with self.paused():
            yield
            for module in owner.modules():
                for name, tensor in (parameter_table(module) | buffer_table(module)).items():
                    if tensor is not None and tensor not in self._seen:
                        self._symbols[tensor] = Member(module, name)

    def start_layer(self, layer: Module) -> None:
        self._local.is_paused = True
        if not self._has_started and layer in self._starts:
            self._has_started, self._random_state = True, torch.get_rng_state()

    def finish_layer(self, layer: Module, call: Call) -> None:
        if not self._has_started:
            self._earlier.add(layer)
        elif not is_in_func_transform():
            self.checksums.append(_checksum((call.args, call.kwargs)))
            self._add_step(layer, map_leaves(self._argument, (call.args, call.kwargs)), call.output)
        self._seen.update((tensor, None) for tensor in _tensors_in(call.output))
        self._local.is_paused = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_paused = getattr(self._local, "is_paused", False)
        # `Module.to` sets each parameter's data, even if that is to itself.
        is_idle = function in _UNGUARDED or (function == _SETS_DATA and args[0] is args[1])
        if is_paused or is_idle or is_in_func_transform():
            return function(*args, **kwargs)
        given = _tensors_in((args, kwargs))
        arguments = map_leaves(self._argument, (args, kwargs)) if self._has_started else None
        counts = [(x, write_count(x)) for x in given if not x.is_inference()]
        result = function(*args, **kwargs)
        written = given[:1] if function == _SETS_DATA else []
        for tensor in written + [x for x, count in counts if write_count(x) != count]:
            self._written_storages.add(_storage_id(tensor))
            is_member = isinstance(self._symbols.get(tensor), Member)
            self.writes_parameters |= is_member or _storage_id(tensor) in self._parameter_storages
        made = [x for x in _tensors_in(result) if not isinstance(self._symbols.get(x), Member)]
        symbols = [self._symbols.get(x) for x in given]
        if arguments is None and made:
            self._earlier.update(each.module for each in symbols if isinstance(each, Member))
        elif arguments and (made or any(isinstance(each, Variable) for each in symbols)):
            self._add_step(function, arguments, result)
        self._seen.update((tensor, None) for tensor in given + made)
        return result

    def _argument(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf not in self._symbols:
            if leaf not in self._seen and self.steps:
                # It may depend on the steps so far, so this guard never holds.
                self.steps.append(Step(bool, (), {}, True, autocast_state()))
            self._symbols[leaf] = Variable()
            self._inputs[self._symbols[leaf]] = copy_of(leaf, self._copies)
        return self._symbols[leaf]

    def _result(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._symbols.setdefault(leaf, Variable())
        # No other result, such as an array, can be told to be the same again.
        return leaf if isinstance(leaf, _COMPARABLE) else object()

    def _add_step(self, function: Any, arguments: Any, result: Any) -> None:
        args, kwargs = arguments
        recorded = map_leaves(self._result, result)
        self.steps.append(Step(function, args, kwargs, recorded, autocast_state()))

    def replay(self, limit: MemoryLimit) -> Replay:
        constants = {}
        for tensor in self._attributes:
            is_read_only = _storage_id(tensor) not in self._written_storages
            if is_read_only and (variable := self._symbols.get(tensor)) in self._inputs:
                constants[variable] = tensor
                del self._inputs[variable]
        needed: set[Variable] = set()
        for step in reversed(self.steps):
            own = set(_leaves_of((step.args, step.kwargs, step.result), Variable))
            step.last_uses = tuple(own - needed)
            needed |= own
        recording = Recording(self.steps, constants, frozenset(self._earlier))
        return Replay(recording, Activations(self._inputs, limit), self._random_state)


def _agrees(replay: Replay, checksums: list[tuple[float, float]]) -> bool:
    """Returns whether the replay gives each layer the input that the model gave it."""
    found: list[tuple[float, float]] = []
    ran = replay.advance((), checks_guards=False, watch=lambda x: found.append(_checksum(x)))
    return ran and all(
        math.dist(actual, expected) <= _TOLERANCE * expected[1]
        for actual, expected in zip(found, checksums, strict=True)
    )


def _checksum(arguments: Any) -> tuple[float, float]:
    """Returns the sum and the norm of a layer's input."""
    values = next(floating_results(arguments), torch.zeros((), device="cpu")).detach().float()
    if not math.isfinite(norm := float(torch.linalg.vector_norm(values))):
        return _checksum(values.nan_to_num(0, 0, 0).sign())
    return float(values.sum()), norm


def _leaves_of(tree: Any, leaf_class: type) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, leaf_class)]


_tensors_in: Callable[[Any], list[Tensor]] = partial(_leaves_of, leaf_class=Tensor)


def _storage_id(tensor: Tensor) -> int:
    return id(tensor if (storage := storage_of(tensor)) is None else storage)

"""The `forward` that stands in for a module's own, and what all those of one model share."""

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from torchq._graph.capture import obstacle_in
from torchq._graph.extensions import SHORTENERS
from torchq._graph.nodes import summary_of
from torchq._graph.snapshot import Snapshot
from torchq._memory import release_freed_memory
from torchq._models.listeners import notify_capture
from torchq._runtime import fallbacks
from torchq._runtime.capturing import Capturer, Refusal
from torchq._runtime.compiling import Compiled, compile_checks
from torchq._runtime.fallbacks import Fallback
from torchq._runtime.lines import MISS
from torchq._runtime.mirror import Mirror
from torchq._runtime.packing import Packer
from torchq._runtime.streaming import Planned
from torchq._torch_internals import CALL_WITH_HOOKS, CONVERT, REPLICATE, SAVE_STATE
from torchq.nn._layers import QuantizedLayer

# The methods that a fused module has its own of. Without the last two, a shallow copy would call
# the original's `forward`.
INSTALLED = frozenset(["forward", CALL_WITH_HOOKS, SAVE_STATE, CONVERT, "__getstate__", REPLICATE])
_METHOD_ATTRIBUTES = frozenset(
    f"__{name}__" for name in ("name", "qualname", "code", "func", "self", "globals", "annotations")
)
_REVIVAL = "_torchq_fusion"
# A model whose calls are all unlike one another must not be traced for each. So a capture spends
# the credit that this many calls earn.
_CALLS_FOR_A_CAPTURE, _MOST_GRAPHS = 16, 24
_MOST_CREDIT = _MOST_GRAPHS * _CALLS_FOR_A_CAPTURE
# A model that changes one thing in two calls running, or more than this many, isn't filling caches.
_MOST_CACHES = 2
_BUSY = Refusal(Fallback("another of the model's modules is being captured"))


class _Thread(threading.local):
    """Tells a fused module about those whose own code has called it."""

    fusion: "Fusion | None" = None
    is_unfused = has_warned = False


_thread = _Thread()


@contextmanager
def within(fusion: "Fusion", *, is_unfused: bool, warns: bool = False) -> Iterator[None]:
    """Surrounds a module's own code. With `is_unfused`, all that it calls runs its own code too."""
    outer, was_unfused = _thread.fusion, _thread.is_unfused
    _thread.fusion, _thread.is_unfused = fusion, is_unfused
    _thread.has_warned |= warns
    try:
        yield
    finally:
        _thread.fusion, _thread.is_unfused = outer, was_unfused
        _thread.has_warned &= outer is not None


class _Lock:
    """Gives each process its own, since one that another thread held at a fork would stay held."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


class Fusion:
    """What the fused modules of one model share.

    Args:
        cache: The type of the codes of keys and values, or None for 16 bits.
        is_for_inference: Whether weights are packed, and calls in eval mode have no gradient.
    """

    def __init__(self, cache: str | None = None, is_for_inference: bool = False) -> None:
        self.cache, self.is_for_inference = cache, is_for_inference
        self.packer = Packer() if is_for_inference else None
        self.mirror: Mirror | None = None
        self.lock = _Lock()
        self._logged: set[str] = set()
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.cache, self.is_for_inference)

    def install(self, root: Module, *, replaces: bool = True) -> bool:
        """Fuses the root, and each module within it that has a quantized layer within itself.

        Returns whether there is any such layer.
        """
        has_layer: dict[Module, bool] = {}
        for module in reversed(list(root.modules())):
            is_layer = isinstance(module, QuantizedLayer)
            has_layer[module] = is_layer or any(has_layer.get(c, True) for c in module.children())
            is_wanted = has_layer[module] and (module is root or not is_layer)
            if is_wanted and _can_take_forward(module, replaces=replaces):
                _attach(module, self)
        return has_layer[root]

    def follow_changes(self, module: Module) -> None:
        if self.mirror is not None and self.mirror.follow():
            self.install(module, replaces=False)
        if self.packer is not None:
            self.packer.settle()

    def tell(self, module: Module, cause: str, *, warns: bool) -> None:
        """Says once why a module runs its own code."""
        message = f"torchq: a {type(module).__name__} runs unfused, because {cause}"
        if message not in self._logged:
            self._logged.add(message)
            fallbacks.logger.info("%s", message)
        if warns and message not in self._warned:
            self._warned.add(message)
            fallbacks.warn_at_users_line(message)


def forward_of(module: Module) -> "FusedForward | None":
    forward = vars(module).get("forward")
    return forward if isinstance(forward, FusedForward) else None


def forwards_in(model: Module) -> "list[FusedForward]":
    return list(filter(None, map(forward_of, model.modules())))


def _can_take_forward(module: Module, *, replaces: bool) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is Module.forward:
        return False
    if forward_of(module) is not None:
        return replaces
    own = MethodType(type(module).forward, module)
    return bool(vars(module).get("forward", own) == own)


def _attach(module: Module, fusion: Fusion) -> None:
    notify_capture(module)
    forward = FusedForward(module, fusion.cache, fusion)
    vars(module).update({"forward": forward, "__getstate__": forward.state})
    vars(module)[REPLICATE] = forward.replica
    if fusion.mirror is not None:
        vars(module)[CALL_WITH_HOOKS] = forward.call_with_hooks
        vars(module)[SAVE_STATE] = forward.save_state
        vars(module)[CONVERT] = forward.convert


def _holds_blocks(module: Module) -> bool:
    """Returns whether it has a stack of fused blocks. The code around those costs little."""
    kinds = torch.nn.ModuleList, torch.nn.Sequential
    stacks = (each for each in module.modules() if isinstance(each, kinds))
    return any(forward_of(block) for stack in stacks for block in stack.children())


class _Revival:
    """Fuses a module again as it is unpickled or deep-copied. In a shallow copy it does nothing."""

    def __init__(self, module: Module, fusion: Fusion) -> None:
        self._arguments = module, fusion

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, self._arguments


def _detach(reference: "weakref.ref[FusedForward]", _: object) -> None:
    """Breaks the cycle between a `forward` and the attributes of its module, which has gone."""
    if (forward := reference()) is not None:
        forward.forget()
        for name in INSTALLED:
            if name != "forward" or forward.attributes.get(name) is forward:
                forward.attributes.pop(name, None)


class FusedForward:
    """Serves each call by a graph that holds for it, and captures one if there is none.

    If the module can't be captured, its own code runs, and its children are fused each alone. This
    refers to the module weakly, so that deleting a model frees its weights at once. If it outlives
    the module, it makes another of the same `attributes`.

    Attributes:
        graphs: The one that was used last is first.
        cause: Why the module's own code ran in the last call, if it did.
    """

    def __init__(self, module: Module, cache: str | None, fusion: Fusion | None = None) -> None:
        self._module: Callable[[], Module | None] = weakref.ref(module)
        self._on_deletion = weakref.ref(module, partial(_detach, weakref.ref(self)))
        self._class, self.attributes = type(module), vars(module)
        self.fusion = fusion or Fusion(cache)
        self.cause: str | None = None
        self._capturer, self._lock = Capturer(cache, self.fusion.packer), _Lock()
        self._code: object = None
        self._is_quiet, self._credit = False, _MOST_CREDIT
        self._side_effects: set[str] = set()
        self.forget()

    def forget(self) -> None:
        self.graphs: list[Compiled] = []
        # Each is for the module in training mode, or in eval mode.
        self._refusals: list[tuple[bool, Refusal]] = []
        self._unstreamed: list[Refusal] = []
        self._obstacle: tuple[Snapshot, Fallback] | None = None

    def drop_obsolete_graphs(self) -> None:
        """They would keep the earlier weights alive."""
        graphs = self.graphs
        if len(kept := [graph for graph in graphs if not graph.is_obsolete()]) < len(graphs):
            self.graphs, self._refusals, self._capturer.has_pages = kept, [], True
            self._unstreamed = []

    @property
    def module(self) -> Module:
        if (module := self._module()) is None:
            module = object.__new__(self._class)
            object.__setattr__(module, "__dict__", self.attributes)
            if self.fusion.mirror is not None:
                self.fusion.mirror.replace(self._module, module)
            self._module = lambda: module
        return module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`inspect`, and so TorchScript, finds the source only of what passes for a method."""
        return MethodType

    @property
    def __wrapped__(self) -> Any:
        """Gives `inspect` the signature and the source of the module's own method."""
        return MethodType(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in _METHOD_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module, self.fusion.cache, self.fusion)

    def state(self) -> dict[str, Any]:
        module = self.module
        self.fusion.follow_changes(module)
        state: dict[str, Any] = type(module).__getstate__(module)
        is_ours = state.get("forward") is self
        dropped = INSTALLED if is_ours else INSTALLED - {"forward"}
        kept = {name: value for name, value in state.items() if name not in dropped}
        return kept | {_REVIVAL: _Revival(module, self.fusion) if is_ours else None}

    def save_state(self, *args: Any, **kwargs: Any) -> None:
        self.fusion.follow_changes(self.module)
        getattr(type(self.module), SAVE_STATE)(self.module, *args, **kwargs)

    def convert(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        module = self.module
        self.fusion.follow_changes(module)
        if self.fusion.mirror is not None:
            self.fusion.mirror.prepare_conversion(module, fn)
        return getattr(type(module), CONVERT)(module, fn, *args, **kwargs)

    def replica(self) -> Module:
        replica: Module = getattr(type(self.module), REPLICATE)(self.module)
        for name in INSTALLED:
            vars(replica).pop(name, None)
        return replica

    def call_with_hooks(self, /, *args: Any, **kwargs: Any) -> Any:
        """Follows a change to the model's hooks, which torch reads before it calls `forward`."""
        try:
            module, mirror = self.module, self.fusion.mirror
        except AttributeError:  # torch 2.11's compiler sees only a method's attributes here
            module, mirror = self.__self__, None
        if not torch.compiler.is_compiling() and mirror and mirror.have_hooks_changed(module):
            self.fusion.follow_changes(module)
        return getattr(type(module), CALL_WITH_HOOKS)(module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling() or _thread.is_unfused:
            return type(module).forward(module, *args, **kwargs)
        if _thread.fusion is not self.fusion:
            self.fusion.follow_changes(module)
        if torch.jit.is_tracing():
            return type(module).forward(module, *args, **kwargs)
        if fallback := fallbacks.fallback_of_modes():
            return self._fall_back(fallback, args, kwargs)
        if not torch.is_grad_enabled():
            return self._serve(module, args, kwargs)
        trained = module if module.training or not self.fusion.is_for_inference else None
        if fallback := fallbacks.fallback_of_gradients(trained, (args, kwargs)):
            return self._fall_back(fallback, args, kwargs)
        with torch.no_grad():
            return self._serve(module, args, kwargs)

    def _serve(self, module: Module, args: Any, kwargs: Any) -> Any:
        if self._code is not type(module).forward:
            self._class, self._code = type(module), type(module).forward
            self.forget()
        graphs = self.graphs
        self._credit += 1
        for graph in graphs:
            if (result := graph(args, kwargs)) is not MISS:
                self.cause = None
                if graph is not graphs[0]:
                    self.graphs = [graph, *(other for other in self.graphs if other is not graph)]
                return result
        if fallback := self._known_fallback(module, args, kwargs) or self._new_obstacle(module):
            return self._fall_back(fallback, args, kwargs)
        with self._lock.get():
            is_news = any(graph not in graphs for graph in self.graphs)
            result = (
                None
                if is_news
                else self._capture_alone(module, args, kwargs, lambda graph: graph(args, kwargs))
            )
        if isinstance(result, Refusal):
            return self._refuse(result, args, kwargs)
        return self._serve(module, args, kwargs) if result is None else result[0]

    def plan(self, kwargs: dict[str, Any], tokens: Tensor, *, may_capture: bool) -> Planned | str:
        """Prepares to stream a call, in place of making it. Or else says why that can't be."""
        module = self.module
        self.fusion.follow_changes(module)
        if fallback := fallbacks.fallback_of_modes() or fallbacks.fallback_of_wrappers(module):
            return fallback.cause
        if _thread.is_unfused or self._code is not type(module).forward:
            return "it runs its own code"
        self._credit += 1
        found = (graph.plan(kwargs, tokens) for graph in self.graphs if not graph.stream_obstacle)
        if (result := next((each for each in found if each is not MISS), None)) is None:
            result = self._plan_anew(kwargs, tokens) if may_capture else "its text is too long"
        return cast(Planned | str, result)

    def _plan_anew(self, kwargs: dict[str, Any], tokens: Tensor) -> Any:
        module = self.module
        known = (
            each.fallback for each in self._unstreamed if each.matches and each.matches((), kwargs)
        )
        fallback = next(known, None) or self._known_fallback(module, (), kwargs)
        if fallback := fallback or self._new_obstacle(module):
            return fallback.cause

        def serve(graph: Compiled) -> Any:
            found = graph.plan(kwargs, tokens)
            is_refused = isinstance(found, str) and graph.stream_obstacle
            return Refusal(Fallback(found), compile_checks(graph.checks)) if is_refused else found

        with self._lock.get():
            result = self._capture_alone(module, (), kwargs, serve)
        if not isinstance(result, Refusal):
            return result[0]
        if result is not _BUSY:
            self._unstreamed = [result, *self._unstreamed[: _MOST_GRAPHS - 1]]
        return result.fallback.cause

    def _known_fallback(self, module: Module, args: Any, kwargs: Any) -> Fallback | None:
        if (obstacle := self._obstacle) and obstacle[0].is_current():
            return obstacle[1]
        for training, refusal in self._refusals:
            if training == module.training and refusal.matches and refusal.matches(args, kwargs):
                return refusal.fallback
        if self._credit < _CALLS_FOR_A_CAPTURE:
            return Fallback("each call needs another graph", is_minor=True)
        return None

    def _new_obstacle(self, module: Module) -> Fallback | None:
        self.drop_obsolete_graphs()
        self._obstacle = None
        self.fusion.install(module, replaces=False)
        if cause := obstacle_in(module):
            self._obstacle = Snapshot(module, set()), Fallback(cause)
        return fallbacks.fallback_of_device(module) or (Fallback(cause) if cause else None)

    def _capture_alone(
        self, module: Module, args: Any, kwargs: Any, serve: Callable[[Compiled], Any]
    ) -> tuple[Any] | Refusal:
        """Returns the call's result in a tuple, if a new graph has served it.

        A capture undoes any change to the model that it sees, so a model has one at a time. This
        can't wait for another, which may be waiting for this thread.
        """
        lock = self.fusion.lock.get()
        if not lock.acquire(blocking=False):
            return _BUSY
        try:
            self._credit = min(self._credit, _MOST_CREDIT) - _CALLS_FOR_A_CAPTURE
            for shorten in SHORTENERS:
                if (shorter := shorten(module, args, kwargs)) is not None:
                    found = self._try_graph(module, shorter, serve)
                    if not isinstance(found, Refusal):
                        return found
            return self._try_graph(module, (args, kwargs), serve)
        finally:
            lock.release()

    def _try_graph(
        self, module: Module, traced: Any, serve: Callable[[Compiled], Any]
    ) -> tuple[Any] | Refusal:
        with within(self.fusion, is_unfused=True):
            graph = self._capturer.capture(module, *traced)
        if isinstance(graph, Refusal):
            return graph
        if self.fusion.packer is not None:
            self.fusion.packer.settle()
        if isinstance(result := serve(graph), Refusal):
            return result
        if result is MISS:
            why = summary_of(graph.error) if graph.error else "one of its checks"
            return Refusal(Fallback(f"its graph failed, with {why}"), compile_checks(graph.checks))
        self.graphs = [graph, *self.graphs[: _MOST_GRAPHS - 1]]
        self.cause, self._side_effects = None, set()
        release_freed_memory()  # The graph's small objects lie among the holes that tracing left.
        return (result,)

    def _refuse(self, refusal: Refusal, args: Any, kwargs: Any) -> Any:
        module = self.module
        cause, passed = refusal.fallback.cause, self._side_effects
        if refusal is _BUSY or (
            refusal.may_pass and cause not in passed and len(passed) < _MOST_CACHES
        ):
            self._side_effects = passed if refusal is _BUSY else passed | {cause}
            with within(self.fusion, is_unfused=True):
                return type(module).forward(module, *args, **kwargs)
        # If the call is at fault, this raises its error, and later calls may still be captured.
        result = self._fall_back(refusal.fallback, args, kwargs)
        self._refusals = [(module.training, refusal), *self._refusals[: _MOST_GRAPHS - 1]]
        self._side_effects = set()
        return result

    def _fall_back(self, fallback: Fallback, args: Any, kwargs: Any) -> Any:
        """Runs the module's own code. Only the first module of a call to do so may warn."""
        module = self.module
        if self.cause != fallback.cause:
            self._is_quiet = fallback.is_minor and _holds_blocks(module)
            for forward in forwards_in(module) if fallback.is_total else []:
                forward.drop_obsolete_graphs()
        warns = not (self._is_quiet or _thread.has_warned)
        with within(self.fusion, is_unfused=fallback.is_total, warns=warns):
            result = type(module).forward(module, *args, **kwargs)
        self.cause = fallback.cause
        self.fusion.tell(module, fallback.cause, warns=warns)
        return result

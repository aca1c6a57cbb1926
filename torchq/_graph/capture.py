"""Traces one call of a module, and makes sure that a graph can stand in for it."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._graph.arguments import Arguments, Code
from torchq._graph.extensions import CALL_HOOKS, EQUIVALENTS, INERT_HOOKS
from torchq._graph.memory import Alias
from torchq._graph.nodes import CaptureError, Node, leaves_of, summary_of
from torchq._graph.snapshot import Snapshot, is_library
from torchq._torch_internals import forward_hook_tables
from torchq.nn._matrix import Matrix
from torchq.nn._read_only import read_only


class TracingError(CaptureError):
    """The model raised an error, which it may not do when it isn't traced."""


class SideEffectError(CaptureError):
    """The call changed the model. Many models do so only once, to fill a cache of their own."""


@dataclass
class Graph:
    """A call as nodes, between the code that reads its arguments and the code that ends it.

    Attributes:
        replaced: The inputs that are states whose old values nothing needs afterwards.
        take_snapshot: Records all else that the call read, as it is now.
    """

    checks: list[Code]
    nodes: list[Node]
    updates: list[Code]
    result: Any
    replaced: set[Node]
    take_snapshot: Callable[[], Snapshot]


def obstacle_in(module: Module) -> str | None:
    """Says why no call of the module can be captured as it is now, if there is such a reason."""
    for name, each in module.named_modules():
        hooks = (hook for table in forward_hook_tables(each) for hook in table.values())
        if name and not all(any(is_inert(hook) for is_inert in INERT_HOOKS) for hook in hooks):
            return f"{name} has a hook"
    return None


class _Observer:
    """Sees each Python function that this thread calls, without changing any of them."""

    def __init__(self, arguments: Arguments, before: Snapshot) -> None:
        self._arguments, self._tracer, self._before = arguments, arguments.tracer, before
        self.functions: dict[CodeType, dict[str, Any]] = {}
        self._ignored: set[CodeType] = set()

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code in self._ignored:
            return None
        if code is Matrix.forward.__code__ or code is read_only.__code__:
            return self._follow_weight(frame)
        if code not in self.functions:
            if is_library(frame.f_globals.get("__name__", "")):
                self._ignored.add(code)
                return None
            self.functions[code] = frame.f_globals
            self._before.add_code(code, frame.f_globals)
        if code in CALL_HOOKS and not self._tracer.is_paused:
            CALL_HOOKS[code](self._arguments, frame.f_locals)
        return self._substitute(frame) if code.co_name in EQUIVALENTS else None

    def _unseen(self, frame: FrameType, finish: Callable[[Any], None]) -> Any:
        """Leaves the rest of a function out of the graph, and then passes on what it returns."""
        if self._tracer.is_paused:
            return None

        def on_event(frame: FrameType, event: str, result: Any) -> Any:
            if event == "return":
                if result is not None:
                    finish(result)
                self._tracer.is_paused = False
            return on_event

        self._tracer.is_paused, frame.f_trace_lines = True, False
        return on_event

    def _follow_weight(self, frame: FrameType) -> Any:
        """A layer's `weight` is a new object each time, for the same memory."""
        tracer, given = self._tracer, frame.f_locals.get("weight")
        if given is None:
            return self._unseen(frame, lambda weight: tracer.bind_constant(weight, lambda: weight))
        alias = Alias.fresh(tracer.node_of(given), "a weight")
        return self._unseen(frame, lambda weight: tracer.bind(weight, alias))

    def _substitute(self, frame: FrameType) -> Any:
        tracer, name, given = self._tracer, frame.f_code.co_name, dict(frame.f_locals)
        found = None if tracer.is_paused else EQUIVALENTS[name](**given)
        if found is None:
            return None
        ours, written = found
        for argument in written:
            tracer.alias_of(given[argument]).check_writable()

        def finish(result: Any) -> None:
            theirs = leaves_of((result, [given[argument] for argument in written]))
            mine = leaves_of((ours, list(written.values())))
            if len(theirs) != len(mine) or not all(map(_agree, theirs, mine)):
                raise CaptureError(f"its {name} doesn't compute what that usually does")
            for each, equal in zip(leaves_of(result), mine, strict=False):
                if each is not None:
                    tracer.bind(each, Alias.fresh(tracer.node_of(equal)))
            for argument, value in written.items():
                tracer.alias_of(given[argument]).write(tracer.node_of(value), tracer.add)

        return self._unseen(frame, finish)


def _agree(theirs: Any, ours: Any) -> bool:
    if not (isinstance(theirs, Tensor) and isinstance(ours, Tensor)):
        return theirs is ours
    if theirs.shape != ours.shape or theirs.dtype != ours.dtype:
        return False
    # A model of 16 bits rounds between its ops, even on the way to a float32 result.
    error = (theirs.float() - ours.float()).norm()
    return not error > 0.03 * theirs.float().norm() + 1e-12


def capture(
    module: Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    arguments: Arguments,
) -> Graph:
    """Runs the module's own `forward` on stand-ins, and leaves it and the arguments as they were."""
    with torch.inference_mode(False):
        given = [arguments.stand_in(args, "args"), arguments.stand_in(kwargs, "kwargs")]
    arguments.is_whole = True
    tracer, before, random_state = arguments.tracer, Snapshot(module), torch.get_rng_state()
    observer = _Observer(arguments, before)
    try:
        with torch.inference_mode(False), torch.no_grad():
            result, updates = _trace(module, given.pop(0), given.pop(), arguments, observer)
        if changes := before.changes():
            raise SideEffectError(f"it changes its {changes[0][0]!r} as it runs")
    finally:
        before.restore()
        tracer.is_paused = True
        arguments.forget_stand_ins()
        if any(node.has_effect and node.op != "guard" for node in tracer.nodes):
            torch.set_rng_state(random_state)
    if tracer.has_leaked() and (gc.collect(), tracer.has_leaked())[1]:
        raise SideEffectError("it keeps a tensor from the call")
    if tracer.has_lost_constants():
        raise CaptureError("it makes a tensor outside torch's functions, as NumPy or C++ can")
    for node in tracer.nodes:
        if node.op == "constant":
            node.args, node.function = (node.function(),), None

    names = {
        name
        for code in observer.functions
        for name in (*code.co_names, *code.co_consts)
        if type(name) is str
    }

    def take_snapshot() -> Snapshot:
        snapshot = Snapshot(module, names)
        for code, namespace in observer.functions.items():
            snapshot.add_code(code, namespace)
        snapshot.add(tuple(arguments.settings))
        return snapshot

    return Graph(arguments.checks, tracer.nodes, updates, result, arguments.replaced, take_snapshot)


def _trace(
    module: Module, args: Any, kwargs: Any, arguments: Arguments, observer: _Observer
) -> tuple[Any, list[Code]]:
    earlier = sys.gettrace()
    try:
        with arguments.tracer:
            sys.settrace(observer)
            result = type(module).forward(module, *args, **kwargs)
    except Exception as error:  # A model can raise anything.
        raise TracingError(f"tracing it raised {summary_of(error)}") from error
    finally:
        sys.settrace(earlier)
    return arguments.result(result), arguments.updates()

"""Traces one call of a module, and makes sure that a graph can stand in for it."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch.nn import Module

from torchq._graph.arguments import Arguments, Code
from torchq._graph.extensions import is_inert
from torchq._graph.nodes import CaptureError, Node, SideEffectError, TracingError, summary_of
from torchq._graph.observer import Observer
from torchq._graph.random_states import RandomStates
from torchq._graph.snapshot import Snapshot, names_in
from torchq._torch_internals import forward_hook_tables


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
        if isinstance(each, torch.jit.ScriptModule):
            return f"{name} is TorchScript"
        hooks = (hook for table in forward_hook_tables(each) for hook in table.values())
        if name and not all(map(is_inert, hooks)):
            return f"{name} has a hook"
    return None


def capture(module: Module, args: Any, kwargs: Any, arguments: Arguments) -> Graph:
    """Runs the module's own `forward` on stand-ins, and changes neither it nor the arguments."""
    tracer, before = arguments.tracer, Snapshot(module)
    observer, random_states = Observer(arguments, before), RandomStates()
    try:
        with torch.inference_mode(False), torch.no_grad():
            result, updates = _trace(module, args, kwargs, arguments, observer)
        if changes := before.changes():
            raise SideEffectError(f"it changes its {changes[0][0]!r} as it runs")
        if random_states.has_drawn_outside_torch():
            raise SideEffectError("it draws random numbers from Python or NumPy")
    finally:
        tracer.is_paused = True
        before.restore()
        random_states.restore(torchs_too=any(node.is_random for node in tracer.nodes))
        arguments.forget_stand_ins()
    if tracer.has_leaked():
        gc.collect()
        if tracer.has_leaked():
            raise SideEffectError("it keeps a tensor from the call")
    if tracer.has_lost_constants():
        raise CaptureError("it makes a tensor outside torch's functions, as NumPy or C++ can")
    used = tracer.hold_constants()
    snapshot = partial(_snapshot, module, observer.functions, used, arguments.settings)
    return Graph(arguments.checks, tracer.nodes, updates, result, arguments.replaced, snapshot)


def _trace(
    module: Module, args: Any, kwargs: Any, arguments: Arguments, observer: Observer
) -> tuple[Any, list[Code]]:
    args, kwargs = arguments.stand_in_for_call(args, kwargs)
    observer.before.add(tuple(arguments.settings))
    if why := observer.before.untraceable.get(None):
        raise CaptureError(f"one of its arguments {why}")
    arguments.is_old = observer.before.has
    try:
        with arguments.tracer, observer.installed():
            result = type(module).forward(module, *args, **kwargs)
    except Exception as error:  # A model can raise anything.
        raise TracingError(f"tracing it raised {summary_of(error)}") from error
    if arguments.tracer.has_raised:
        raise CaptureError("it catches an error from one of torch's functions")
    return arguments.result(result), arguments.updates()


def _snapshot(
    module: Module, functions: dict[CodeType, dict[str, Any]], used: set[int], settings: list[Any]
) -> Snapshot:
    snapshot = Snapshot(module, {name for code in functions for name in names_in(code)}, used)
    for code, namespace in functions.items():
        snapshot.add_code(code, namespace)
    snapshot.add(tuple(settings))
    return snapshot

"""Turns a graph into one Python function, which checks a call and then serves it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._graph.arguments import Code
from torchq._graph.capture import Graph
from torchq._library import native
from torchq._runtime import rules  # noqa: F401
from torchq._runtime.lines import MISS, Lines, UnsupportedError
from torchq._runtime.lowering import Lowering
from torchq._runtime.scheduling import Schedule, Statement
from torchq._runtime.streaming import Planned, planning_statements


def _function(lines: Lines, checks: list[Code], body: Iterable[str]) -> tuple[Any, str]:
    statements = [*(lines.text_of(check, []) for check in checks), *body]
    source = "\n    ".join(["def run(args, kwargs, tokens=None):", *statements])
    exec(compile(source, "<torchq graph>", "exec"), lines.namespace)
    # Left in its own globals, the function would outlive its graph, with all the weights.
    return lines.namespace.pop("run"), source


def compile_checks(checks: list[Code]) -> Callable[[Any, Any], bool]:
    """Returns a function that tells whether a call's arguments are like the traced call's."""
    check, _ = _function(Lines(lambda value: value), checks, ["return None"])
    return lambda args, kwargs: check(args, kwargs) is not MISS


def _freeing(statements: list[Statement]) -> Iterable[str]:
    """Lets go of each tensor once nothing more reads it."""
    last_reads = {
        name: i for i, (_, made, read) in enumerate(statements) for name in (*made, *read)
    }
    assigned = {name for _, made, _ in statements for name in made}
    for i, (text, made, read) in enumerate(statements):
        yield text
        if spent := [
            n for n in dict.fromkeys((*made, *read)) if last_reads[n] == i and n in assigned
        ]:
            yield f"del {', '.join(spent)}"


class Compiled:
    """Serves the calls that its graph holds for.

    Args:
        owners: The `Matrix` that holds each tensor of codes.

    Attributes:
        checks: Those of its `Graph`.
        programs, left: Those of its `Schedule`.
        matrices: The identity of each `Matrix` that the engine runs.
        stream_obstacle: Why no call can be streamed, if none can.
        error: The last one that made it miss a call.
    """

    def __init__(
        self, graph: Graph, pack: Callable[..., Any], owners: Mapping[Tensor, Module]
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():
            low = Lowering(graph, pack)
            low.run()
            schedule = Schedule(low.lines)
        self.programs, self.left, self.checks = schedule.programs, schedule.left, graph.checks
        self.matrices = {id(each) for codes, each in owners.items() if id(codes) in schedule.codes}
        self._snapshot = snapshot = graph.take_snapshot()
        shared = [tensor for key, tensor in low.shared.items() if key not in low.copied]
        self._watch = watch = native.TensorWatch(shared, list(low.copied.values()))
        self._is_random = any(node.is_random for node in graph.nodes)
        self._writes_state = schedule.writes_state and not schedule.is_guarded_late
        low.lines.namespace["IN_PLACE"] = self._writes_state
        is_current = Code(
            "if not ({}() and {}()): return MISS", (snapshot.is_current, watch.is_unchanged)
        )
        self._run, self.source = _function(
            low.lines, [*graph.checks, is_current], _freeing(schedule.statements)
        )
        self._plan: Any = None
        try:
            body = planning_statements(schedule, low.lines)
            self._plan, _ = _function(low.lines, [*graph.checks, is_current], body)
            self.stream_obstacle = "it draws random numbers" if self._is_random else None
        except UnsupportedError as error:
            self.stream_obstacle = str(error)
        self.error: Exception | None = None
        low.forget()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns `MISS`, with nothing changed, if the graph doesn't hold for the call."""
        random_state = torch.get_rng_state() if self._is_random else None
        try:
            result = self._run(args, kwargs)
        except Exception as error:
            # The model's own code can say best what is wrong with a call, if it can start again.
            if self._writes_state or type(error) is torch.OutOfMemoryError:
                raise
            self.error, result = error.with_traceback(None), MISS
        if result is MISS and random_state is not None:
            torch.set_rng_state(random_state)
        return result

    def plan(self, kwargs: dict[str, Any], tokens: Tensor) -> Any:
        """Prepares to stream a call. Returns a `Planned`, the reason why it can't be, or `MISS`."""
        try:
            found = self.stream_obstacle or self._plan((), kwargs, tokens)
        except Exception as error:
            self.error = error.with_traceback(None)
            return MISS
        return found._replace(is_current=self._is_current) if isinstance(found, Planned) else found

    def _is_current(self) -> bool:
        return bool(self._snapshot.is_current() and self._watch.is_unchanged())

    def is_obsolete(self) -> bool:
        """A graph for other settings may be of use again, but one for other weights is not."""
        return not self._watch.is_unchanged() or (
            not self._snapshot.is_current() and self._snapshot.holds_replaced_weights()
        )

"""Sees each Python function that a traced model calls, without changing any of them."""

import dis
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from torchq._graph.arguments import Arguments
from torchq._graph.extensions import CALL_HOOKS, EQUIVALENTS
from torchq._graph.memory import Alias
from torchq._graph.nodes import CaptureError, TracingError, leaves_of
from torchq._graph.numbers import is_traced
from torchq._graph.snapshot import Snapshot, is_library, names_in
from torchq._torch_internals import running_scripts_as_python
from torchq.nn._matrix import Matrix
from torchq.nn._read_only import read_only

_SEEDS = torch.manual_seed.__code__, torch.set_rng_state.__code__
_WEIGHTS = Matrix.forward.__code__, read_only.__code__
# The bytecode of `type(x) is int`, `x is 1` and their like, which a traced number can't pass.
_TEST_OF_TYPE = re.compile(
    r"LOAD_GLOBAL:(int|float) (BUILD_\w+:\d+ )?(IS|COMPARE|CONTAINS)_OP"
    r"|LOAD_(CONST|SMALL_INT):\d+ IS_OP"
)


class Observer:
    """Is Python's trace function while a model is traced.

    Attributes:
        before: The model as it was, which gains each function's globals just before that runs.
        functions: The globals of each of the model's functions that has run.
    """

    def __init__(self, arguments: Arguments, before: Snapshot) -> None:
        self._arguments, self._tracer, self.before = arguments, arguments.tracer, before
        self.functions: dict[CodeType, dict[str, Any]] = {}
        # This is by identity, since code is slow to hash.
        self._ignored: dict[int, CodeType] = {}
        self._testing_types: set[CodeType] = set()
        # For a function, the lines that must not run, each with the reason.
        self._untraceable: dict[CodeType, dict[int | None, str]] = {}
        self._filled_memos: set[CodeType] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        earlier = sys.gettrace()
        with running_scripts_as_python(lambda: isinstance(sys.gettrace(), Observer)):
            sys.settrace(self)
            try:
                yield
                # Python drops a trace function that has raised.
                self._tracer.has_raised |= sys.gettrace() is not self
            finally:
                sys.settrace(earlier)
                for code in self._filled_memos:
                    self.before.memos[code].cache_clear()

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if id(code) in self._ignored:
            return None
        if code in _WEIGHTS:
            return None if self._tracer.is_paused else self._follow_weight(frame)
        if code in _SEEDS:
            raise CaptureError("it seeds torch's random numbers")
        if code not in self.functions:
            if is_library(frame.f_globals.get("__name__", "")):
                self._ignored[id(code)] = code
                return None
            self._add_function(code, frame.f_globals)
        if code in self._testing_types and _may_meet_sizes(frame):
            raise TracingError(f"{code.co_name} asks for the very type of a number")
        if code in CALL_HOOKS and not self._tracer.is_paused:
            CALL_HOOKS[code](self._arguments, frame.f_locals)
        if code in self.before.memos and _has_traced_numbers(frame):
            self._filled_memos.add(code)  # Later calls must not be given those.
        if code in self._untraceable:
            return self._check_line
        return self._substitute(frame) if code.co_name in EQUIVALENTS else None

    def _check_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and (why := self._untraceable[frame.f_code].get(frame.f_lineno)):
            raise CaptureError(why)
        return self._check_line

    def _add_function(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.functions[code] = namespace
        self.before.add_code(code, namespace)
        if names := self.before.untraceable.keys() & names_in(code):
            lines = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
            self._untraceable[code] = {
                lines[each.offset]: f"it uses {name!r}, which {self.before.untraceable[name]}"
                for each in dis.get_instructions(code)
                for name in names.intersection(leaves_of(each.argval))
            }
        if self._tracer.is_symbolic and _tests_types(code):
            self._testing_types.add(code)

    def _unseen(self, frame: FrameType, finish: Callable[[Any], object]) -> Any:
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

        def equivalent() -> Any:
            sys.settrace(self)  # It may read a quantized layer's weight, which must be observed.
            return EQUIVALENTS[name](**given)

        found = None if tracer.is_paused else sys.call_tracing(equivalent, ())
        if found is None:
            return None
        ours, written = found
        aliases = [tracer.alias_of(tensor) for tensor, _ in written]
        for alias in aliases:
            alias.check_writable()

        def finish(result: Any) -> None:
            theirs = leaves_of((result, [tensor for tensor, _ in written]))
            mine = leaves_of((ours, [value for _, value in written]))
            agree = partial(_agree, tolerance=_tolerance(given))
            if len(theirs) != len(mine) or not all(map(agree, theirs, mine)):
                raise CaptureError(f"its {name} doesn't compute what that usually does")
            for alias, (_, value) in zip(aliases, written, strict=True):
                alias.write(tracer.node_of(value), tracer.add)
            for each, equal in zip(leaves_of(result), mine, strict=False):
                if each is not None:
                    tracer.bind(each, Alias.fresh(tracer.node_of(equal)))

        return self._unseen(frame, finish)


def _tolerance(given: dict[str, Any]) -> float:
    """A model of 16 bits rounds between its ops, even on the way to a float32 result."""
    dtypes = {each.dtype for each in leaves_of(given) if isinstance(each, Tensor)}
    return 1e-3 if dtypes.isdisjoint([torch.float16, torch.bfloat16]) else 0.03


def _agree(theirs: Any, ours: Any, tolerance: float) -> bool:
    if not (isinstance(theirs, Tensor) and isinstance(ours, Tensor)):
        return theirs is ours
    if theirs.shape != ours.shape or theirs.dtype != ours.dtype:
        return False
    error = (theirs.float() - ours.float()).norm()
    return not error > tolerance * theirs.float().norm() + 1e-12


def _tests_types(code: CodeType) -> bool:
    names_types = "type" in code.co_names and not {"int", "float"}.isdisjoint(code.co_names)
    if not (names_types or dis.opmap["IS_OP"] in code.co_code[::2]):
        return False
    text = " ".join(f"{each.opname}:{each.argval}" for each in dis.get_instructions(code))
    return bool(_TEST_OF_TYPE.search(text))


def _may_meet_sizes(frame: FrameType) -> bool:
    reads_sizes = not {"shape", "size"}.isdisjoint(frame.f_code.co_names)
    return reads_sizes or _has_traced_numbers(frame)


def _has_traced_numbers(frame: FrameType) -> bool:
    return any(map(is_traced, leaves_of(dict(frame.f_locals))))

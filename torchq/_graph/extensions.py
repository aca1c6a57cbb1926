"""What tracing is told of other libraries, which `torchq._integrations` fills in."""

from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.nn import Module

Call = tuple[tuple[Any, ...], dict[str, Any]]

# A call may change an argument of these classes, such as a cache, and the graph then does so too.
STATE_TYPES: list[type] = []

# The attributes in which such a class counts the tokens that it has been given.
TOKEN_COUNTS: list[str] = []

# For the class of an argument, a function that stands in for it more cheaply than a copy would. It
# takes the `Arguments`, the value and its variable, and returns None to leave it to them.
STAND_INS: dict[type, Callable[[Any, Any, str], Any]] = {}

# For the name of a model's function, one of ours that takes its arguments. It returns the same
# result, and each tensor that the model's writes to with its new value; or None, to leave the call.
# The two are compared on the traced call, so a name that means something else does no harm.
EQUIVALENTS: dict[str, Callable[..., tuple[Any, list[tuple[Any, Any]]] | None]] = {}

# For a function's code, what is given the `Arguments` and its locals as the traced model enters it.
CALL_HOOKS: dict[CodeType, Callable[[Any, dict[str, Any]], None]] = {}

# Each may give the arguments of a smaller call of the same kind, which is quicker to trace.
SHORTENERS: list[Callable[[Module, tuple[Any, ...], dict[str, Any]], Call | None]] = []

# Each tells the hooks that a graph can stand in for.
INERT_HOOKS: list[Callable[[Any], bool]] = []


def is_inert(hook: Any) -> bool:
    return any(tells(hook) for tells in INERT_HOOKS)

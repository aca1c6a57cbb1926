"""Announces changes to a model, so that other libraries' records of it can be kept true.

The core knows none of its listeners. They are in `torchq._integrations`.
"""

from collections.abc import Callable
from typing import Any, Generic, ParamSpec

from torch.nn import Module

_P = ParamSpec("_P")


class Event(Generic[_P]):
    """Calls each of its listeners in turn."""

    def __init__(self) -> None:
        self.listeners: list[Callable[_P, None]] = []

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> None:
        for listener in self.listeners:
            listener(*args, **kwargs)


# Before anything changes. A listener may raise to refuse the model.
notify_model_will_change: Event[[Module]] = Event()
# Once layers have been quantized, loaded or made floating again.
notify_model_changed: Event[[Module]] = Event()
# After that, with the caller's choices, as JSON can hold them.
notify_model_quantized: Event[[Module, dict[str, Any]]] = Event()
# Before a call of a fused module is traced.
notify_capture: Event[[Module]] = Event()

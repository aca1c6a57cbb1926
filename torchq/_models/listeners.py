"""Announces changes to a model, so that other libraries' records of it can be kept true.

The core knows none of its listeners. They are in `torchq._integrations`.
"""

from typing import Any, Protocol

from torch.nn import Module


class Listener(Protocol):
    def model_will_change(self, model: Module) -> None:
        """Is called before anything changes, and may raise to refuse the model."""

    def model_changed(self, model: Module) -> None:
        """Is called once layers have been quantized, loaded or made floating again."""

    def model_quantized(self, model: Module, record: dict[str, Any]) -> None:
        """Is called after `model_changed` with the caller's choices, as JSON can hold them."""


LISTENERS: list[Listener] = []


def notify_model_will_change(model: Module) -> None:
    for listener in LISTENERS:
        listener.model_will_change(model)


def notify_model_changed(model: Module) -> None:
    for listener in LISTENERS:
        listener.model_changed(model)


def notify_model_quantized(model: Module, record: dict[str, Any]) -> None:
    for listener in LISTENERS:
        listener.model_quantized(model, record)

"""Runs a model on batches, and watches its layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._torch_internals import tree_map_only
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call
from torchq.nn._wrappers import wraps_forward

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Watcher = Callable[[Call], None]


def listed(batches: Iterable[Batch], argument: str) -> list[Batch]:
    """Checks the batches, and copies them into a list, since they are run more than once."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"torchq: {argument} must be an iterable of batches, such as [batch], but got "
            f"{type(batches).__name__}"
        )
    batches = [_copied(batch) for batch in batches]
    if not batches:
        raise ValueError(f"torchq: {argument} has no batches")
    for batch in batches:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise TypeError(
                f"torchq: a batch of {argument} must be a tensor, a tuple of arguments or a dict "
                f"of keyword arguments, but got {type(batch).__name__}"
            )
    return batches


def _copied(batch: Any) -> Any:
    """Copies a batch's tensors, since a loader may refill them and a model may write to them."""
    plain = dict(batch) if isinstance(batch, Mapping) else batch
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), plain)


def run(model: Module, batch: Batch) -> Any:
    batch = _copied(batch)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch) if isinstance(batch, Tensor) else model(*batch)


@contextmanager
def watching(
    model: Module, watchers: Mapping[Module, Watcher], *, inside: bool = False
) -> Iterator[None]:
    """Shows each call of a layer to its watcher, in eval mode and without gradients.

    Args:
        inside: Whether a thin wrapper's watcher is shown its calls of ``super().forward`` instead.
    """

    def hook(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        watchers[layer](Call(args, kwargs, output))

    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if getattr(module, "use_nested_tensor", False):
                stack.callback(setattr, module, "use_nested_tensor", True)
                vars(module)["use_nested_tensor"] = False
        model.eval()
        for layer in watchers:
            kind = kind_of(layer)
            if inside and kind and wraps_forward(type(layer), base := kind.base_of(layer)):
                stack.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = _with_inner_hook(type(layer), base, hook)
            else:
                handle = layer.register_forward_hook(hook, with_kwargs=True, prepend=True)
                stack.enter_context(handle)
        yield


def _with_inner_hook(own: type[Module], base: type[Module], hook: Callable[..., None]) -> Any:
    """Makes a subclass of `own` in which the hook sees each call of the base's `forward`."""

    def forward(layer: Module, *args: Any, **kwargs: Any) -> Any:
        output = base.forward(layer, *args, **kwargs)
        hook(layer, args, kwargs, output)
        return output

    return type(own.__name__, (own, type("Watched", (base,), {"forward": forward})), {})

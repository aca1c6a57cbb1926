"""Runs a model on batches, and watches its layers."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._torch_internals import running_eagerly, tree_map_only
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call
from torchq.nn._wrappers import wraps_forward

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
# A watcher may return another output, to take the place of the layer's.
Watcher = Callable[[Call], Any]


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


def kept_positions(model: Module, batch: Batch) -> Tensor | None:
    """Returns which positions are not padding, if the batch's `attention_mask` leaves any out."""
    if isinstance(batch, Tensor):
        return None
    names = inspect.signature(type(model).forward).parameters
    given = batch if isinstance(batch, Mapping) else dict(zip(list(names)[1:], batch, strict=False))
    mask = given.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.all() or (mask < 0).any():
        return None
    # A decoder's positions couldn't be told from the encoder's.
    decoded = given.get("decoder_input_ids", given.get("labels"))
    has_twin = "decoder_input_ids" in names and getattr(decoded, "shape", None) == mask.shape
    return None if has_twin else mask != 0


def without_padding(layer: Module, call: Call, kept: Tensor | None) -> Call:
    """Returns the call with a row for each kept position, if its input has just those positions."""
    kind = kind_of(layer)
    if kept is None or kind is None or not kind.is_positionwise:
        return call

    def cut(values: Tensor) -> Tensor:
        if values.shape[:-1] not in (kept.shape, (kept.numel(),)):
            return values
        return values.flatten(0, -2)[kept.flatten().to(values.device)]

    args, kwargs = tree_map_only(Tensor, cut, (call.args, call.kwargs))
    return Call(args, kwargs, output=None)


def calls_made_by(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call]:
    """Returns what a watcher inside the float layer would be shown, if it were called so."""
    kind, calls = kind_of(layer), list[Call]()
    assert kind is not None
    if wraps_forward(type(layer), kind.base_of(layer)):
        args, kwargs = _copied((args, kwargs))
        with watching(layer, {layer: calls.append}, inside=True):
            layer.forward(*args, **kwargs)
        return calls
    needs_output = not (kind.is_positionwise or kind.is_table)
    return [Call(args, kwargs, layer.forward(*args, **kwargs) if needs_output else None)]


@contextmanager
def watching(
    model: Module, watchers: Mapping[Module, Watcher], *, inside: bool = False
) -> Iterator[None]:
    """Shows each call of a layer to its watcher, in eval mode and without gradients.

    Args:
        inside: Whether a thin wrapper's watcher is shown its calls of ``super().forward`` instead.
    """

    def hook(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        return watchers[layer](Call(args, kwargs, output))

    with ExitStack() as stack, torch.no_grad(), running_eagerly():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            if getattr(module, "use_nested_tensor", False):
                stack.callback(setattr, module, "use_nested_tensor", True)
                vars(module)["use_nested_tensor"] = False
            # A transformers model would fill a cache that nothing reads.
            config: Any = vars(module).get("config")
            if hasattr(config, "to_diff_dict") and getattr(config, "use_cache", False) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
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


def _with_inner_hook(own: type[Module], base: type[Module], hook: Callable[..., Any]) -> Any:
    """Makes a subclass of `own` in which the hook sees each call of the base's `forward`."""

    def forward(layer: Module, *args: Any, **kwargs: Any) -> Any:
        output = base.forward(layer, *args, **kwargs)
        replacement = hook(layer, args, kwargs, output)
        return output if replacement is None else replacement

    return type(own.__name__, (own, type("Watched", (base,), {"forward": forward})), {})

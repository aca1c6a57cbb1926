"""Runs a model on batches, and watches its layers."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._models import offloading
from torchq._torch_internals import running_eagerly, tree_map_only
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call
from torchq.nn._layers import QuantizedLayer
from torchq.nn._wrappers import wraps_forward

Batch = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
# A watcher may return another output, to take the place of the layer's.
Watcher = Callable[[Call], Any]
# torch's losses leave out the positions that have this label.
_IGNORED_LABEL = -100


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


def _fresh(argument: Any) -> Any:
    """Copies an object such as a KV cache, which would otherwise keep what each run adds to it."""
    if hasattr(argument, "__dict__") and not (isinstance(argument, Tensor) or callable(argument)):
        with suppress(TypeError, RuntimeError):  # It may hold a lock, or a gradient's graph.
            return copy.deepcopy(argument)
    return argument


def run(model: Module, batch: Batch) -> Any:
    batch = tree_map_only(object, _fresh, _copied(batch))
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch) if isinstance(batch, Tensor) else model(*batch)


def run_seeded(model: Module, batch: Batch, seed: int) -> Any:
    """Gives a batch the same random numbers in each run. A model may draw even in eval mode."""
    torch.default_generator.manual_seed(seed)
    return run(model, batch)


def named_arguments(model: Module, batch: Batch) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    return dict(
        zip(_parameter_names(model), [batch] if isinstance(batch, Tensor) else batch, strict=False)
    )


def _parameter_names(model: Module) -> list[str]:
    return list(inspect.signature(type(model).forward).parameters)[1:]


def position_masks(model: Module, batch: Batch) -> list[Tensor]:
    """Marks the positions that are not padding, in a batch's tokens and then in a decoder's."""
    given = named_arguments(model, batch)
    masks = [_mask_of(given, "")]
    if "decoder_input_ids" in (*_parameter_names(model), *given):
        labels = given.get("labels")
        if isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point():
            is_needed = (labels != _IGNORED_LABEL).flip(1).cumsum(1).flip(1)
            given["decoder_attention_mask"] = _first_tensor(
                given.get("decoder_attention_mask"), is_needed
            )
        masks.append(_mask_of(given, "decoder_"))
    return [mask for mask in masks if mask is not None]


def _mask_of(given: dict[str, Any], prefix: str) -> Tensor | None:
    mask = given.get(f"{prefix}attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2 and not (mask < 0).any():
        return mask != 0
    tokens = _first_tensor(given.get(f"{prefix}input_ids"), given.get(f"{prefix}inputs_embeds"))
    return None if tokens is None else tokens.new_ones(tokens.shape[:2], dtype=torch.bool)


def _first_tensor(*values: Any) -> Tensor | None:
    return next((each for each in values if isinstance(each, Tensor)), None)


def kept_positions(model: Module, batch: Batch) -> Tensor | None:
    """Returns which positions of the model's result are not padding, if any are."""
    masks = position_masks(model, batch)
    return masks[-1] if masks and not masks[-1].all() else None


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Puts the model in eval mode for the block, without gradients or `torch.compile`."""
    with ExitStack() as stack, torch.no_grad(), running_eagerly():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


@contextmanager
def watching(
    model: Module,
    watchers: Mapping[Module, Watcher],
    *,
    inside: bool = False,
    before: Callable[[Module], None] = lambda layer: None,
) -> Iterator[None]:
    """Shows each call of a layer to its watcher, in eval mode and without gradients.

    Args:
        inside: Whether a thin wrapper's watcher is shown its calls of ``super().forward`` instead.
        before: Is told of each such call before it is made.
    """

    def after(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        return watchers[layer](Call(args, kwargs, output))

    with evaluating(model), ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("use_nested_tensor"):
                stack.callback(setattr, module, "use_nested_tensor", True)
                vars(module)["use_nested_tensor"] = False
            # A transformers model would fill a cache that nothing reads.
            config: Any = vars(module).get("config")
            if hasattr(config, "to_diff_dict") and getattr(config, "use_cache", False) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        for layer in watchers:
            if inside and (base := _wrapped_class(layer)):
                stack.callback(setattr, layer, "__class__", type(layer))
                layer.__class__ = _with_inner_hooks(type(layer), base, before, after)
            else:
                stack.enter_context(layer.register_forward_pre_hook(lambda m, _: before(m)))
                stack.enter_context(
                    layer.register_forward_hook(after, with_kwargs=True, prepend=True)
                )
        yield


def call_layer(layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Repeats a call that `watching` showed from inside, so without hooks or a thin wrapper."""
    base = _wrapped_class(layer)
    with offloading.reading([layer] if base or offloading.is_preloaded(layer) else []):
        return base.forward(layer, *args, **kwargs) if base else layer.forward(*args, **kwargs)


def _wrapped_class(layer: Module) -> type[Module] | None:
    """Returns the class whose `forward` a thin wrapper calls, or None for any other module."""
    if (kind := kind_of(layer)) is None:
        return None
    base = kind.quantized_class if isinstance(layer, QuantizedLayer) else kind.base_of(layer)
    return base if wraps_forward(type(layer), base) else None


def _with_inner_hooks(
    own: type[Module], base: type[Module], before: Callable[..., Any], after: Callable[..., Any]
) -> Any:
    """Makes a subclass of `own` in which the hooks see each call of the base's `forward`."""

    def forward(layer: Module, *args: Any, **kwargs: Any) -> Any:
        before(layer)
        output = base.forward(layer, *args, **kwargs)
        replacement = after(layer, args, kwargs, output)
        return output if replacement is None else replacement

    return type(own.__name__, (own, type("Watched", (base,), {"forward": forward})), {})

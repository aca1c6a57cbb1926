"""Measures how far a quantized model is from its reference, layer by layer."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import Module

from torchq._calibration.batches import Batch, kept_positions, run, watching
from torchq._calibration.outputs import first_result, floating_results, logits_of
from torchq._models import offloading
from torchq._models.modules import named_layers
from torchq._models.slots import quantized_layers, slots_of
from torchq._models.swapping import fold_weight_norms, is_opened, open_layers
from torchq._torch_internals import tree_map_only
from torchq.nn._kinds.kind import Call
from torchq.nn._layers import QuantizedLayer


class RelativeError:
    """The norm of the differences over the norm of the expected values."""

    def __init__(self) -> None:
        self.missed = self.total = 0.0
        self.is_known = False

    def add(self, actual: Tensor, expected: Tensor) -> "RelativeError":
        parts = (each.detach().reshape(-1).split(1 << 22) for each in (actual, expected))
        for ours, theirs in zip(*parts, strict=True):
            theirs = theirs.to(actual.device, torch.float64)
            self.missed += float(vector_norm(ours - theirs)) ** 2
            self.total += float(vector_norm(theirs)) ** 2
        self.is_known |= expected.numel() > 0
        return self

    @property
    def value(self) -> float | None:
        if not self.is_known:
            return None
        return math.sqrt(self.missed / self.total) if self.total else self.missed and math.inf


class Predictions:
    """Compares the distributions that two models' logits give."""

    def __init__(self) -> None:
        self._divergence, self._agreed, self._count = 0.0, 0, 0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        ours, theirs = (x.reshape(-1, x.shape[-1]).split(64) for x in (actual, expected))
        for q, p in zip(ours, theirs, strict=True):
            q, p = (x.to(actual.device, torch.float64).log_softmax(1) for x in (q, p))
            self._divergence += float((p.exp() * (p - q)).where(p != -math.inf, 0).sum())
            self._agreed += int((p.argmax(1) == q.argmax(1)).sum())
            self._count += len(p)

    @property
    def means(self) -> tuple[float, float] | tuple[None, None]:
        """The KL divergence, and the share of predictions whose likeliest class is the same."""
        count = self._count
        return (self._divergence / count, self._agreed / count) if count else (None, None)


def counterparts(model: Module, reference: Module) -> dict[str, Any]:
    """Finds the float layer for each quantized one. It rewrites the reference to do so."""
    theirs = named_layers(reference)
    opened = (name for name, layer in model.named_modules() if is_opened(layer))
    open_layers([theirs[name] for name in opened if name in theirs])
    fold_weight_norms([theirs[n] for n in quantized_layers(model) if n in theirs])
    theirs, found = named_layers(reference), {}
    for name, layer in quantized_layers(model).items():
        source = found[name] = theirs.get(name)
        if isinstance(source, QuantizedLayer):
            raise ValueError(
                f"torchq: reference must be the float model, but its {name!r} is quantized; "
                "quantize_model works in place, so copy the model first"
            )
        if source is None or _outline(source) != _outline(layer):
            raise ValueError(f"torchq: reference has no layer {name!r} of the same kind and size")
    return found


def _outline(layer: Module) -> list[object]:
    return [(slot.kind, slot.name, slot.size) for slot in slots_of(layer)]


def weight_error(layer: Module, source: Module) -> float | None:
    """Compares all of a layer's matrices, a few rows at a time. On meta it returns None."""
    error = RelativeError()
    for ours, theirs in zip(slots_of(layer), slots_of(source), strict=True):
        actual, expected = ours.matrix, theirs.as_matrix()
        if actual.codes.is_meta or expected.is_meta:
            return None
        if (order := ours.input_order) is not None:
            expected = expected[:, order.to(expected.device)]
        for rows in torch.arange(actual.rows, device=actual.codes.device).split(1024):
            error.add(actual.look_up(rows), expected[rows.to(expected.device)])
    return error.value


def output_errors(
    model: Module,
    reference: Module,
    sources: dict[str, Any],
    batches: list[Batch],
    *,
    are_logits: bool,
) -> tuple[dict[str, float | None], float | None, Predictions]:
    """Returns the error of each layer's output and of the model's, and compares predictions.

    Each layer is given the reference's input, so that its error is its own.
    """
    predictions = Predictions()
    errors, overall = {name: RelativeError() for name in sources}, RelativeError()

    def compare(name: str, call: Call) -> None:
        layer = model.get_submodule(name)
        with offloading.reading([layer]):
            output = _repeat(call, layer)
        for actual, expected in zip(
            floating_results(output), floating_results(call.output), strict=True
        ):
            errors[name].add(actual, expected)

    watchers = {source: partial(compare, name) for name, source in sources.items()}
    with watching(reference, watchers), watching(model, {}):
        for batch in batches:
            outputs = [_with_the_same_draws(each, batch) for each in (model, reference)]
            kept = kept_positions(model, batch)
            if pair := _comparable(map(first_result, outputs), kept):
                overall.add(*pair)
            if pair := _comparable(map(first_result if are_logits else logits_of, outputs), kept):
                predictions.add(*pair)
    return {name: error.value for name, error in errors.items()}, overall.value, predictions


def _with_the_same_draws(model: Module, batch: Batch) -> Any:
    """Runs a batch and puts torch's random state back, since a model may draw even in eval mode."""
    with torch.random.fork_rng(devices=[]):
        return run(model, batch)


def _comparable(results: Iterable[Tensor | None], kept: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the two results without their padding, or nothing if they aren't alike in shape."""
    actual, expected = results
    if actual is None or expected is None or actual.shape != expected.shape:
        return ()
    if kept is None or actual.ndim < 3 or actual.shape[:2] != kept.shape:
        return actual, expected
    return actual[kept.to(actual.device)], expected[kept.to(expected.device)]


def _repeat(call: Call, layer: Module) -> Any:
    """Makes a float layer's call again, on the quantized layer's device and in its dtype."""
    like = slots_of(layer)[0].matrix.dtype_marker

    def converted(x: Tensor) -> Tensor:
        return x.to(like.device, like.dtype if x.is_floating_point() else x.dtype)

    args, kwargs = tree_map_only(Tensor, converted, (call.args, call.kwargs))
    # The float layer may have another name for its one argument.
    return (
        layer.forward(*kwargs.values())
        if len(kwargs) == 1 and not args
        else layer.forward(*args, **kwargs)
    )

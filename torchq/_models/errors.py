"""Measures how far a quantized model is from its reference, layer by layer."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import Module

from torchq._models.batches import Batch, run, watching
from torchq._models.modules import named_layers
from torchq._models.offloading import Offloading
from torchq._models.rewriting import fold_weight_norms, is_opened, open_layers
from torchq._models.slots import quantized_layers, slots_of
from torchq._torch_internals import tree_map_only
from torchq.nn._kinds.kind import Call
from torchq.nn._layers import QuantizedLayer


class RelativeError:
    """The norm of the differences over the norm of the expected values."""

    def __init__(self) -> None:
        self.missed = self.total = 0.0
        self.is_known = False

    def add(self, actual: Tensor, expected: Tensor) -> "RelativeError":
        expected = expected.detach().to(actual.device, torch.float64)
        self.missed += float(vector_norm(actual.detach() - expected)) ** 2
        self.total += float(vector_norm(expected)) ** 2
        self.is_known = True
        return self

    @property
    def value(self) -> float | None:
        if not self.is_known:
            return None
        return math.sqrt(self.missed / self.total) if self.total else self.missed and math.inf


def counterparts(model: Module, reference: Module, offloading: Offloading) -> dict[str, Any]:
    """Finds the float layer for each quantized one. It rewrites the reference to do so."""
    theirs = named_layers(reference)
    opened = (name for name, layer in model.named_modules() if is_opened(layer))
    open_layers([theirs[name] for name in opened if name in theirs], offloading)
    fold_weight_norms([theirs[n] for n in quantized_layers(model) if n in theirs], offloading)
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
        for rows in torch.arange(actual.rows, device=actual.codes.device).split(1024):
            error.add(actual.look_up(rows), expected[rows.to(expected.device)])
    return error.value


def output_errors(
    model: Module, reference: Module, sources: dict[str, Any], batches: list[Batch]
) -> tuple[dict[str, float | None], float | None]:
    """Returns the error of each layer's output, and that of the model's.

    Each layer is given the reference's input, so that its error is its own.
    """
    offloading = Offloading(model)
    errors, overall = {name: RelativeError() for name in sources}, RelativeError()

    def compare(name: str, call: Call) -> None:
        layer = model.get_submodule(name)
        with offloading.reading([layer]):
            output = _repeat(call, layer)
        for actual, expected in zip(_results(output), _results(call.output), strict=True):
            errors[name].add(actual, expected)

    watchers = {source: partial(compare, name) for name, source in sources.items()}
    with watching(reference, watchers), watching(model, {}):
        for batch in batches:
            expected, actual = (_result(run(m, batch)) for m in (reference, model))
            if expected is not None and actual is not None and actual.shape == expected.shape:
                overall.add(actual, expected)
    return {name: error.value for name, error in errors.items()}, overall.value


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


def _result(output: Any) -> Tensor | None:
    """Picks a model's first floating result that is not a loss, which would come first."""
    return min(_results(output), key=lambda result: result.ndim == 0, default=None)


def _results(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _results(each)

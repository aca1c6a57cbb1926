"""Measures how far a quantized model is from its reference, layer by layer."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import Module

from torchq import nn
from torchq._models import layers
from torchq._models.batches import Batch, run, watching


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


def counterparts(model: Module, reference: Module) -> dict[str, Any]:
    """The float layer for each quantized one. It opens the reference's attention to find them."""
    ours, theirs = dict(model.named_modules()), layers.named_layers(reference)
    opened = [theirs.get(n) for n, m in ours.items() if isinstance(m, nn.MultiheadAttention)]
    layers.open_attention([m for m in opened if m and layers.is_closed_attention(m)])
    theirs, found = layers.named_layers(reference), {}
    for name, layer in ours.items():
        if not isinstance(layer, layers.QUANTIZED):
            continue
        source = found[name] = theirs.get(name)
        if isinstance(source, layers.QUANTIZED):
            raise ValueError(
                f"torchq: reference must be the float model, but its {name!r} is quantized; "
                "quantize_model works in place, so copy the model first"
            )
        if (
            source is None
            or not isinstance(layer, layers.kind_of(source) or ())
            or layers.matrix_of(source).shape != layers.matrix_of(layer).shape
        ):
            raise ValueError(f"torchq: reference has no layer {name!r} of the same kind and size")
    return found


def weight_error(layer: Any, source: Any) -> float | None:
    actual, expected = layer.matrix, layers.matrix_of(source)
    if actual.codes.is_meta or expected.is_meta:
        return None
    error = RelativeError()
    for rows in torch.arange(actual.rows, device=actual.codes.device).split(1024):
        error.add(actual.look_up(rows), expected[rows.to(expected.device)])
    return error.value


def output_errors(
    model: Module, reference: Module, sources: dict[str, Any], batches: list[Batch]
) -> tuple[dict[str, float | None], float | None]:
    """Each layer is given the reference's input, so that its error is its own."""
    errors, overall = {name: RelativeError() for name in sources}, RelativeError()

    def compare(name: str, x: Tensor, expected: Tensor) -> None:
        layer: Any = model.get_submodule(name)
        decoded = layer.matrix.decoded
        x = x.to(decoded.device, decoded.dtype if x.is_floating_point() else x.dtype)
        errors[name].add(layer.forward(x), expected)

    watchers = {source: partial(compare, name) for name, source in sources.items()}
    with watching(reference, watchers), watching(model, {}):
        for batch in batches:
            expected, actual = (_result(run(m, batch)) for m in (reference, model))
            if expected is not None and actual is not None and actual.shape == expected.shape:
                overall.add(actual, expected)
    return {name: error.value for name, error in errors.items()}, overall.value


def _result(output: Any) -> Tensor | None:
    """Given labels, a model puts its loss first."""
    return min(_results(output), key=lambda result: result.ndim == 0, default=None)


def _results(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _results(each)

"""Finds the tensors that matter in whatever a model returns."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def floating_results(output: Any) -> Iterator[Tensor]:
    """The output may be any object, but one within it, such as a cache, is no result."""
    is_plain = isinstance(output, Tensor | Mapping | tuple | list) or is_dataclass(output)
    return _results_in(output if is_plain else getattr(output, "__dict__", None))


def _results_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _results_in(each)
    elif is_dataclass(output):
        yield from _results_in([getattr(output, field.name) for field in fields(output)])


def first_result(output: Any) -> Tensor | None:
    """Picks a model's first floating result that is not a loss, which would come first."""
    return min(floating_results(output), key=lambda result: result.ndim == 0, default=None)


def logits_of(output: Any) -> Tensor | None:
    """Returns the result that is named `logits`, if its last dimension is one of classes."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    # A segmentation has four dimensions, and its classes are in the second.
    is_logits = isinstance(named, Tensor) and 1 <= named.ndim <= 3 and named.shape[-1] > 1
    return named if is_logits else None

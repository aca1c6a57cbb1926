"""Quantizes a model's layers in place."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from torchq import nn
from torchq._calibration.weights import quantize_weights, reach_of
from torchq._models.batches import Batch, listed
from torchq._models.layers import avoid_fused_paths, become, check_model, matrix_of, undoing
from torchq._models.observing import Observer, observe, stages
from torchq._models.plan import Job, Overrides, Selector, plan
from torchq._models.pretrained import tell_transformers
from torchq._models.report import NOT_SELECTED, report
from torchq._recipes import Recipe

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model,
    recipe: Recipe | str = "int8",
    *,
    calibration: Iterable[Batch] | None = None,
    skip: Iterable[Selector] | Selector = (),
    overrides: Overrides | None = None,
    progress: bool = True,
) -> Model:
    """Turns linear, embedding, attention and convolution layers into ``torchq.nn``'s, in place.

    Tied layers stay tied. A head, which is a layer tied to an embedding or the one that
    ``get_output_embeddings()`` gives, is stored as an embedding is and keeps its input floating.

    Args:
        recipe: A preset's name, such as "int8", "int4" or "fp8", or a :class:`Recipe`.
        calibration: Batches, each a tensor, a tuple of arguments or a dict of keyword arguments.
        skip: Modules to leave, with all that they hold. Each is a name, in which ``*`` matches
            anything, or a function of a name and a module.
        overrides: For modules chosen in the same way, another recipe, or :class:`Weights` to store
            them with whatever their kind. The first that matches applies.
        progress: Whether work that takes more than two seconds shows a bar.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 2))
    >>> torchq.quantize_model(model, "int4", overrides={"1": "int8"})[1].weight.qtype
    'int8'
    """
    recipe = Recipe.of(recipe)
    check_model(model)
    batches = [] if calibration is None else listed(calibration, "calibration")
    unreached: list[str] = []
    with tqdm(desc="Quantizing", delay=2, leave=False, disable=not progress) as bar:
        # Undoing keeps the float weights alive, so it covers only what is likely to fail.
        with undoing(model):
            jobs = plan(model, recipe, skip, overrides)
            for job in jobs:
                check_job(job, bool(batches))
            first, *later = stages(jobs) if batches else [jobs]
            bar.total = len(jobs) + len(batches) * (1 + len(later))
            observers = observe(model, first, batches, bar.update)
        try:
            while observers:
                observer = observers.pop(0)
                if batches and observer.is_needed and not observer.rows:
                    unreached.append(observer.job.name)
                quantize_job(observer.job, observer)
                bar.update()
                if later and not observers:
                    observers = observe(model, later.pop(0), batches, bar.update)
        finally:
            avoid_fused_paths(model)
            tell_transformers(model)
    if not jobs:
        warnings.warn(
            "torchq: quantize_model found no layer to quantize; torchq.report(model) says why",
            stacklevel=2,
        )
    _warn_if_mostly_floating(model)
    if unreached:
        warnings.warn(
            f"torchq: calibration never called {len(unreached)} of the layers, such as "
            f"{unreached[0]!r}; they were quantized without data, and have no static scale",
            stacklevel=2,
        )
    return model


def _warn_if_mostly_floating(model: Module) -> None:
    summary = report(model)
    left = [row for row in summary.rows if row.reason not in (None, NOT_SELECTED)]
    if summary.bytes_before / 2 < sum(row.bytes_after for row in left) < summary.bytes_before:
        largest = max(left, key=lambda row: row.bytes_after)
        warnings.warn(
            f"torchq: most of the model's bytes stay floating, such as {largest.name!r}: "
            f"{largest.reason}",
            stacklevel=3,
        )


def check_weight(name: str, weight: Tensor) -> None:
    try:
        reach_of(weight)
    except ValueError:
        raise ValueError(
            f"torchq: can't quantize {name!r}: it holds a NaN or an infinity"
        ) from None


def check_job(job: Job, has_batches: bool) -> None:
    weight = job.layer.weight
    check_weight(job.name, weight)
    if weight.is_meta and has_batches:
        raise ValueError(f"torchq: can't calibrate {job.name!r}, which is on the meta device")
    if job.recipe._static and not has_batches and not weight.is_meta:
        raise ValueError(f"torchq: {job.name!r} has static activations, which need calibration")


def quantize_job(job: Job, observer: Observer | None = None, weight: Tensor | None = None) -> None:
    """`weight` stands in for one that has not been loaded."""
    recipe, source = job.recipe, matrix_of(job.layer, weight)
    moments = observer.sums if observer else None
    matrix = nn.Matrix(quantize_weights(source, recipe.weights, moments))
    inputs: list[Any] = [
        each and replace(each, static=None)
        for each in (recipe.cpu_activations, recipe.cuda_activations)
    ]
    for layer in job.layers.values():
        scale = None
        if recipe._static and observer and (observer.rows or source.is_meta):
            scale = observer.histograms[layer].scale(recipe._static)
        become(layer, matrix, inputs[0], inputs[1], scale)

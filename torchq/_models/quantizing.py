"""Quantizes a model's layers in place."""

import warnings
from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from torchq import nn
from torchq._calibration.weights import quantize_weights, reach_of
from torchq._models import torch_ao
from torchq._models.batches import Batch, listed
from torchq._models.earlier_states import expect_codes, mark_if_newly_covered
from torchq._models.floating import remembered_reasons, warn_of_large_floating_layers
from torchq._models.listeners import notify_model_changed, notify_model_will_change
from torchq._models.memory import release_freed_memory, release_mapped_pages
from torchq._models.modules import Model, check_model, rollback_on_error
from torchq._models.observing import Observer, observe, stages
from torchq._models.offloading import Offloading
from torchq._models.parents import adjust_parents
from torchq._models.plan import Job, PlannedMatrix, plan
from torchq._models.rewriting import QuantizedWeight, adopt_quantized_weights
from torchq._models.selection import Overrides, Selection, Selector
from torchq._models.slots import Slot
from torchq._recipes import Recipe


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
    PEFT's adapters stay floating and trainable.

    Args:
        recipe: A preset's name, such as "int8", "int8-static" or "int4", or a :class:`Recipe`.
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
    selection = Selection(Recipe.of(recipe), skip, overrides)
    check_model(model)
    batches = [] if calibration is None else listed(calibration, "calibration")
    if not quantize_layers(model, selection, batches, progress=progress, kept={}):
        is_torchs = any(map(torch_ao.is_quantized_by_torch, model.modules()))
        advice = torch_ao.CONVERT_FIRST if is_torchs else "torchq.report(model) says why"
        warnings.warn(f"torchq: quantize_model found no layer to quantize; {advice}", stacklevel=2)
    return model


def quantize_layers(
    model: Module,
    selection: Selection,
    batches: list[Batch],
    *,
    progress: bool,
    kept: Mapping[Module, str],
) -> int:
    """Does the work of :func:`quantize_model`, and returns how many jobs that took.

    Args:
        kept: Layers that stay floating whatever the selection says, each with the reason.
    """
    notify_model_will_change(model)
    offloading, unreached = Offloading(model), []
    with tqdm(desc="Quantizing", delay=2, leave=False, disable=not progress) as bar:
        # A rollback keeps the float weights alive, so it covers only what is likely to fail.
        with rollback_on_error(model):
            planned = plan(model, selection, offloading, kept)
            for job in planned.jobs:
                with offloading.reading(job.layers):
                    _check_job(job, has_batches=bool(batches))
            all_stages = stages(planned.jobs) if batches else [planned.jobs]
            bar.total = len(planned.jobs) + len(batches) * len(all_stages)
            observers = observe(model, all_stages[0], batches, offloading, bar.update)
        try:
            for stage in all_stages:
                if stage is not all_stages[0]:
                    adjust_parents(model)
                    observers = observe(model, stage, batches, offloading, bar.update)
                if batches:
                    unreached += [
                        m.label for m, o in observers.items() if o.is_needed and not o.was_reached
                    ]
                for job in stage:
                    with offloading.editing(job.layers):
                        _quantize_job(job, observers)
                    release_freed_memory()
                    bar.update()
        finally:
            adjust_parents(model)
            notify_model_changed(model)
    remembered_reasons.update(kept)
    for job in planned.withheld:
        _expect_codes(job)
    warn_of_large_floating_layers(model, planned.skipped, stacklevel=3)
    if unreached:
        warnings.warn(
            f"torchq: calibration never called {len(unreached)} of the layers, such as "
            f"{unreached[0]!r}; they were quantized without data, and have no static scale",
            stacklevel=3,
        )
    return len(planned.jobs)


def check_weight(name: str, weight: Tensor) -> None:
    try:
        reach_of(weight)
    except ValueError:
        raise ValueError(
            f"torchq: can't quantize {name!r}: it holds a NaN or an infinity"
        ) from None


def _check_job(job: Job, *, has_batches: bool) -> None:
    for planned in job.matrices:
        name, weight = planned.label, planned.slot.weight
        check_weight(name, weight)
        if weight.is_meta and has_batches:
            raise ValueError(f"torchq: can't calibrate {name!r}, which is on the meta device")
        if planned.recipe._static and not has_batches and not weight.is_meta:
            raise ValueError(f"torchq: {name!r} has static activations, which need calibration")


def _quantize_job(job: Job, observers: dict[PlannedMatrix, Observer]) -> None:
    """Takes the job's observers out of the dict, so that their Hessians are freed with it."""
    weights: dict[Slot, QuantizedWeight] = {}
    summaries: dict[Slot, Tensor | None] = {}
    for planned in job.matrices:
        summaries |= observers[planned].summaries
        weights |= quantize_matrix(planned, planned.slot.weight, observers.pop(planned))
    for layer in job.layers:
        adopt_quantized_weights(layer, weights)
    mark_if_newly_covered(job.layers)
    for slot, summary in summaries.items():
        if summary is not None:
            slot.kind.keep_summary(slot.layer, summary)


def _expect_codes(job: Job) -> None:
    """Lets the layers of a job that was withheld take a state dict in which it was done."""
    weights: dict[Slot, QuantizedWeight] = {}
    for planned in job.matrices:
        weights |= quantize_matrix(planned, planned.slot.weight.to("meta"), Observer(planned))
    for layer in job.layers:
        expect_codes(layer, weights)


def quantize_matrix(
    planned: PlannedMatrix, weight: Tensor, observer: Observer | None = None
) -> dict[Slot, QuantizedWeight]:
    """Quantizes one weight, and returns what each place that holds it is to get."""
    source, static = planned.slot.as_matrix(weight), planned.recipe._static
    moments = [each.to(source.device) for each in observer.take_moments()] if observer else []
    matrix = nn.Matrix(quantize_weights(source, planned.recipe.weights, *moments))
    release_mapped_pages(weight)
    weights = {}
    for slot in planned.slots.values():
        scale, zero_point = None, None
        if static and observer and (observer.was_reached or source.is_meta):
            if slot.kind.has_input_zero_point:
                scale, zero_point = observer.histograms[slot].scale_and_zero_point(static)
            else:
                scale = observer.histograms[slot].scale(static)
        inputs = planned.input_schemes(is_static=scale is not None)
        weights[slot] = QuantizedWeight(matrix, inputs, scale, zero_point)
    return weights

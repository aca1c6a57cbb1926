"""Quantizes a model's layers in place."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq._calibration.activations import copy_of
from torchq._calibration.batches import Batch
from torchq._calibration.bit_allocation import BitAllocator
from torchq._calibration.calibrator import Calibrator, unobserved
from torchq._calibration.floating_inputs import with_floating_inputs
from torchq._calibration.jobs import is_settled, quantize_job
from torchq._calibration.journal import Journal
from torchq._calibration.options import CalibrationOptions
from torchq._calibration.progress import Phase, Progress, cost_of
from torchq._calibration.sensitivity import needs_sensitivities
from torchq._calibration.synthetic_batches import (
    explaining_synthetic_failures,
    matching_batch_norms,
    synthetic_batches,
)
from torchq._memory import release_freed_memory
from torchq._migrations.trainable_layers import expect_codes
from torchq._models import offloading, torch_ao_layers
from torchq._models.float_layers import remembered_reasons, warn_of_large_floating_layers
from torchq._models.listeners import (
    notify_model_changed,
    notify_model_quantized,
    notify_model_will_change,
)
from torchq._models.modules import Model, check_model, rollback_on_error
from torchq._models.parent_modules import adjust_parents
from torchq._models.plan import Job, plan
from torchq._models.selection import Overrides, Selection, Selector
from torchq._recipes import Recipe
from torchq._rounding.scale_search import max_magnitude
from torchq._torch_internals import buffer_table, parameter_table


def quantize_model(
    model: Model,
    recipe: Recipe | str = "int8",
    *,
    calibration: Iterable[Batch | Literal["auto"]] | Literal["auto"] | None = None,
    max_bytes: int | None = None,
    example: Batch | None = None,
    skip: Iterable[Selector] | Selector = (),
    overrides: Overrides | None = None,
    progress: bool = True,
    journal: str | os.PathLike[str] | None = None,
) -> Model:
    """Replaces the weights of a model's layers with codes, in place, and returns the model.

    It covers linear layers, embeddings, convolutions, attention, recurrent layers and experts. Tied
    layers stay tied. A head, which is a layer tied to an embedding or the one that
    ``get_output_embeddings()`` gives, is stored as an embedding is and keeps its input floating.
    PEFT's adapters stay floating and trainable.

    Args:
        model: Any float module, with its trained weights loaded.
        recipe: A preset's name, such as "int8", "int8-static" or "int4", or a `Recipe`.
        calibration: Batches, each a tensor, a tuple of arguments or a dict of keyword arguments.
            With "auto" it makes its own: text that a language model writes, random tokens for an
            encoder, or noise that is like `example`. A list of batches may hold "auto" too.
        max_bytes: The most that the saved file may take. Each layer then gets the width at which it
            harms the result least, as measured on the batches, or else on "auto" ones.
        example: One batch, which shows "auto" what the model takes.
        skip: Modules to leave, with all that they hold. Each is a name, in which ``*`` matches
            anything, or a function of a name and a module.
        overrides: For modules chosen in the same way, another recipe, or `Weights` to store them
            with whatever their kind. The first that matches applies.
        progress: Whether work that takes more than two seconds shows a bar.
        journal: A folder in which a long calibration keeps what it has finished. If the process is
            stopped, the same call on the float model goes on from there.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 2))
        >>> torchq.quantize_model(model, "int4", overrides={"1": "int8"})[1].weight.qtype
        'int8'
    """
    selection = Selection(Recipe.of(recipe), skip, overrides)
    check_model(model)
    options = CalibrationOptions.of(calibration, max_bytes, example, journal)
    if not quantize_layers(model, selection, options, progress=progress, kept={}):
        is_torchs = any(map(torch_ao_layers.is_quantized_by_torch, model.modules()))
        advice = torch_ao_layers.CONVERT_FIRST if is_torchs else "torchq.report(model) says why"
        warnings.warn(f"torchq: quantize_model found no layer to quantize; {advice}", stacklevel=2)
    return model


def quantize_layers(
    model: Module,
    selection: Selection,
    options: CalibrationOptions,
    *,
    progress: bool,
    kept: Mapping[Module, str],
    is_loading: bool = False,
) -> int:
    """Does the work of `quantize_model`, and returns how many jobs that took.

    Args:
        kept: Layers that stay floating whatever the selection says, each with the reason.
        is_loading: Whether a loader has just quantized some layers by the same selection.
    """
    notify_model_will_change(model)
    offloading.index(model)
    unreached = []
    is_synthetic = options.makes_batches and not options.batches
    with (
        closing(Progress(is_shown=progress)) as bar,
        _leaving_inference_mode(model),
        matching_batch_norms(model) if is_synthetic else nullcontext(),
        # A model may draw random numbers even in eval mode.
        torch.random.fork_rng(devices=[], enabled=options.has_batches),
    ):
        # A rollback keeps the float weights alive, so it covers only what is likely to fail.
        with rollback_on_error(model):
            _replace_inference_tensors(model)
            planned = plan(model, selection, kept, usual=options.container.usual)
            journal = Journal(model, planned.jobs, options)
            jobs, calibrator = _prepare(model, planned.jobs, options, bar, journal)
        settled = {job for job in jobs if is_settled(job, journal)}
        observed = calibrator.observed(jobs, settled=settled) if calibrator else unobserved(jobs)
        earlier = set(model.modules())
        bar.begin(Phase.ROUNDING, sum(cost_of(job) for job in jobs if job not in settled))
        try:
            with closing(observed):
                for job, observers in observed:
                    cost = 0 if job in settled else cost_of(job)
                    unreached += quantize_job(job, observers, calibrator, journal)
                    release_freed_memory()
                    bar.advance(cost)
        finally:
            # Calibration was in eval mode when it gave the layers their matrices.
            for layer in (layer for job in jobs for layer in job.layers):
                for new in (module for module in layer.modules() if module not in earlier):
                    new.training = layer.training
            adjust_parents(model)
            notify_model_changed(model)
    journal.discard()
    if jobs or is_loading:
        notify_model_quantized(model, selection.record() | options.record())
    remembered_reasons.update(kept)
    expect_codes(planned.withheld)
    warn_of_large_floating_layers(model, planned.skipped, stacklevel=3)
    if unreached:
        warnings.warn(
            f"torchq: calibration never called {len(unreached)} of the layers, such as "
            f"{unreached[0]!r}; they were quantized without data, and have no static scale",
            stacklevel=3,
        )
    return len(planned.jobs)


def _leaving_inference_mode(model: Module) -> AbstractContextManager[Any]:
    """Lets the model train later, unless accelerate could only load it in inference mode."""
    is_bound = any(p.is_meta and p.is_inference() for _, p in model.named_parameters())
    return nullcontext() if is_bound else torch.inference_mode(False)


def _replace_inference_tensors(model: Module) -> None:
    """Gives a model that was made in inference mode ordinary tensors, on the same memory."""
    replacements: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in (parameter_table(module), buffer_table(module), vars(module)):
            for name, old in table.items():
                if type(old) in (Tensor, Parameter) and old.is_inference() and not old.is_meta:
                    table[name] = replacements.setdefault(old, _ordinary(old))


def _ordinary(old: Tensor) -> Tensor:
    new = copy_of(old, {}, copy_bytes=lambda same: same)
    return Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new


def _prepare(
    model: Module, jobs: list[Job], options: CalibrationOptions, bar: Progress, journal: Journal
) -> tuple[list[Job], Calibrator | None]:
    """Checks the jobs, and does all the work that comes before the first layer changes."""
    for job in jobs:
        with offloading.reading(job.layers):
            _check_job(job, has_batches=options.has_batches)
    most, container = options.max_bytes, options.container
    allocates = most is not None or (options.has_batches and container.surplus is not None)
    allocator = BitAllocator(model, jobs, most, container) if allocates else None
    if not options.has_batches or not jobs:
        return jobs, None
    needs = {
        Phase.WRITING: options.makes_batches,
        Phase.GRADIENTS: needs_sensitivities(jobs, chooses_widths=bool(allocator)),
        Phase.WIDTHS: bool(allocator),
    }
    bar.phases = [phase for phase in Phase if needs.get(phase, True)]
    with nullcontext() if options.batches else explaining_synthetic_failures(model):
        batches = options.batches
        if options.makes_batches:
            bar.begin(Phase.WRITING, None)
            batches = batches + synthetic_batches(model, options.example)
        calibrator = Calibrator(
            model,
            jobs,
            batches,
            bar,
            journal,
            chooses_widths=bool(allocator),
            input_blocks=container.input_blocks,
        )
    release_freed_memory()
    if allocator:
        return allocator.allocate(calibrator, bar, journal), calibrator
    return with_floating_inputs(jobs, calibrator.sensitivities), calibrator


def check_weight(name: str, weight: Tensor) -> None:
    try:
        max_magnitude(weight)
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

"""Gathers what calibration needs to know of each layer's inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.ranges import Histogram
from torchq._models.batches import Batch, run, watching
from torchq._models.layers import input_rows, matrix_of
from torchq._models.plan import Job

# GPTQ needs a square matrix for each layer, so a large model is calibrated in stages. Each stage
# runs every batch again, and may hold this share of the weights' bytes.
_STAGE_SHARE, _LEAST_STAGE_BYTES = 0.25, 128 << 20


class Observer:
    def __init__(self, job: Job) -> None:
        self.job, self.rows = job, 0
        self.pairs, self.squares = _wants_pairs(job), _is_dense(job) and job.recipe.weights.search
        self.sums: Tensor | None = None
        static = job.layers.values() if job.recipe._static else ()
        self.histograms = {layer: Histogram() for layer in static}

    @property
    def is_needed(self) -> bool:
        return self.pairs or self.squares or bool(self.histograms)

    def watch(self, layer: Any, x: Tensor, output: Tensor) -> None:
        if not x.numel():
            return
        if not torch.stack(x.aminmax()).abs().max() < 2.0**48:
            raise ValueError(
                f"torchq: during calibration, {self.job.name!r} got an input that is not finite, "
                "or too large to square"
            )
        with torch.autocast(x.device.type, enabled=False):
            for rows in input_rows(layer, x.float()):
                self._add(layer, rows)

    def _add(self, layer: Any, rows: Tensor) -> None:
        self.rows += len(rows)
        if self.histograms:
            self.histograms[layer].add(rows)
        if self.pairs:
            self.sums = rows.T @ rows if self.sums is None else self.sums.addmm_(rows.T, rows)
        elif self.squares:
            self.sums = rows.square().sum(0) + (0 if self.sums is None else self.sums)


def _is_dense(job: Job) -> bool:
    """Whether every row of the matrix meets the same inputs."""
    return not job.is_table and all(getattr(m, "groups", 1) == 1 for m in job.layers.values())


def _wants_pairs(job: Job) -> bool:
    return job.recipe.gptq and _is_dense(job)


def stages(jobs: list[Job]) -> list[list[Job]]:
    budget = max(_STAGE_SHARE * sum(job.layer.weight.nbytes for job in jobs), _LEAST_STAGE_BYTES)
    grouped: list[list[Job]] = [[]]
    held = 0
    for job in jobs:
        size = 4 * matrix_of(job.layer).shape[1] ** 2 * _wants_pairs(job)
        if held and held + size > budget:
            grouped.append([])
            held = 0
        grouped[-1].append(job)
        held += size
    return grouped


def observe(
    model: Module, jobs: list[Job], batches: list[Batch], advance: Callable[[], object]
) -> list[Observer]:
    observers = [Observer(job) for job in jobs]
    watchers = {
        layer: partial(observer.watch, layer)
        for observer in observers
        for layer in observer.job.layers.values()
        if observer.is_needed
    }
    with watching(model, watchers):
        for batch in batches:
            if watchers:
                run(model, batch)
            advance()
    return observers

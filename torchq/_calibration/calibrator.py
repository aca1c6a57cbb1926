"""Shows each job the inputs that it has once the jobs before it are done.

Where it can, this takes one pass. All batches wait before a layer, it is quantized, and they go on.
A second copy of each batch gets through the layer first, and so has the float model's values.
Otherwise the jobs are done in a few stages, and each of those runs the batches from the start.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import (
    Batch,
    calls_made_by,
    kept_positions,
    run,
    watching,
    without_padding,
)
from torchq._calibration.lockstep import Runner, side_by_side
from torchq._calibration.observers import Observer
from torchq._calibration.survey import Survey
from torchq._calibration.upcasting import widening_for
from torchq._models import offloading
from torchq._models.parent_modules import adjust_parents, lend_parameters
from torchq._models.plan import Job, PlannedMatrix
from torchq._torch_internals import tree_leaves
from torchq.nn._kinds.kind import Call

Observers = dict[PlannedMatrix, Observer]

# GPTQ needs a square matrix for each layer. A stage's may take this share of the weights' bytes.
_STAGE_SHARE, _LEAST_STAGE_BYTES = 0.25, 128 << 20
# A longer row of real numbers is taken for a recording.
_LONGEST_ROW = 8192


@dataclass(frozen=True)
class Calibration:
    """A model with its batches, and what a first run of them showed."""

    model: Module
    batches: list[Batch]
    survey: Survey

    @cached_property
    def _has_signals(self) -> bool:
        """Whether the batches hold images or sounds, and not tokens or separate rows.

        All parts of an image are off in much the same way. Making up for the drift of a few images
        would therefore add their errors to every other image's.
        """
        tensors = (x for x in tree_leaves(self.batches) if isinstance(x, Tensor))
        return any(
            x.is_floating_point() and (x.ndim > 2 or math.prod(x.shape[1:]) > _LONGEST_ROW)
            for x in tensors
        )

    def _observers(self, jobs: list[Job]) -> Observers:
        matrices = (planned for job in jobs for planned in job.matrices)
        return {planned: Observer(planned, sees_signals=self._has_signals) for planned in matrices}

    def observed(
        self, jobs: list[Job], *, will_change: bool = True
    ) -> Generator[tuple[Job, Observers], None, None]:
        """Yields each job with what its matrices met. The caller does it before taking the next."""
        left = {id(job): job for job in jobs}
        if self.survey.can_interleave:
            for job, observers in self._in_one_pass(jobs, will_change):
                yield left.pop(id(job)), observers
        for stage in _stages(list(left.values()), jobs):
            adjust_parents(self.model)
            observers = self._observe_from_the_start(stage)
            yield from ((job, observers) for job in stage)

    def _in_one_pass(self, jobs: list[Job], will_change: bool) -> Iterator[tuple[Job, Observers]]:
        """Leaves out the jobs that have more than one call to see in a batch, or none."""
        places = {layer: place for place, layer in enumerate(self.survey.order)}
        stops: dict[Module, Job] = {}
        for job in jobs:
            needed = {slot.layer for planned in job.matrices for slot in planned.watched_slots}
            layer, *others = needed or job.layers[:1]
            if not others and layer in places and layer not in self.survey.repeated:
                stops[layer] = job
        ours = [Runner(self.model, batch) for batch in self.batches]
        has_gptq = any(planned.recipe.gptq for job in jobs for planned in job.matrices)
        compares = will_change and has_gptq and not self._has_signals
        exact = [Runner(self.model, batch) for batch in self.batches] if compares else []
        kept = [kept_positions(self.model, batch) for batch in self.batches]
        # Hooks keep torch's encoders from bypassing their layers.
        hooks = dict.fromkeys(stops, lambda call: None)
        with watching(self.model, hooks), side_by_side(ours + exact, stops) as gates:
            while waiting := {runner.pause.layer for runner in ours + exact if runner.pause}:
                layer = min(waiting, key=places.__getitem__)
                gates.open(layer)
                job = stops[layer]
                parents = _parents_of(self.model, job)
                observers = self._observers([job])
                for index, runner in enumerate(ours):
                    twin = exact[index] if exact else None
                    with offloading.inside(parents):
                        twins = iter(self._calls(twin, layer, kept[index]))
                        for call in self._calls(runner, layer, kept[index]):
                            self._show(observers, layer, call, next(twins, None))
                        if twin and twin.waits_at(layer) and gates.closed:
                            twin.resume()
                yield job, observers
                if not gates.closed:
                    return
                for parent in parents:
                    lend_parameters(parent)
                for runner in (runner for runner in ours if runner.waits_at(layer)):
                    with offloading.inside(parents):
                        runner.resume()

    def _calls(self, runner: Runner | None, layer: Module, kept: Tensor | None) -> list[Call]:
        if runner is None or runner.pause is None or not runner.waits_at(layer):
            return []
        return [without_padding(layer, call, kept) for call in calls_made_by(*runner.pause)]

    def _observe_from_the_start(self, jobs: list[Job]) -> Observers:
        observers = self._observers(jobs)
        by_layer: dict[Module, Observers] = {}
        for planned, observer in observers.items():
            for slot in planned.watched_slots:
                by_layer.setdefault(slot.layer, {})[planned] = observer
        kept = None

        def show(layer: Module, call: Call) -> None:
            # The model may have turned on inference mode, whose tensors couldn't be added to later.
            with torch.inference_mode(False), torch.no_grad():
                self._show(by_layer[layer], layer, without_padding(layer, call, kept), None)

        watchers = {layer: partial(show, layer) for layer in by_layer}
        with watching(self.model, watchers, inside=True), widening_for(self.model)():
            for batch in self.batches if by_layer.keys() & set(self.survey.order) else ():
                kept = kept_positions(self.model, batch)
                run(self.model, batch)
        return observers

    def _show(self, observers: Observers, layer: Module, call: Call, exact: Call | None) -> None:
        for planned, observer in observers.items():
            for slot in (slot for slot in planned.watched_slots if slot.layer is layer):
                with offloading.reading([layer] if slot.kind.calibrates_with_weights else []):
                    observer.watch(slot, call, exact)


def _parents_of(model: Module, job: Job) -> list[Module]:
    """Lists the modules that hold the job's layers, at any depth."""
    paths = [label.split(".") for planned in job.matrices for label in planned.slots]
    names = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    return [
        module for module in map(model.get_submodule, sorted(names)) if module not in job.layers
    ]


def _stages(jobs: list[Job], all_jobs: list[Job]) -> list[list[Job]]:
    """Splits the jobs into groups whose Hessians fit in memory together."""
    weight_bytes = sum(planned.float_bytes for job in all_jobs for planned in job.matrices)
    budget = max(_STAGE_SHARE * weight_bytes, _LEAST_STAGE_BYTES)
    grouped: list[list[Job]] = []
    held = 0
    for job in jobs:
        slots = [planned.slot for planned in job.matrices if planned.wants_hessian]
        size = sum(4 * slot.kind.bands(slot.layer) * slot.size[1] ** 2 for slot in slots)
        if not grouped or (held and held + size > budget):
            grouped.append([])
            held = 0
        grouped[-1].append(job)
        held += size
    return grouped

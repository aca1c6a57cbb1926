"""Gathers what calibration needs to know of each layer's inputs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.ranges import Histogram
from torchq._calibration.weights import add_prior
from torchq._models.batches import Batch, run, watching
from torchq._models.offloading import Offloading
from torchq._models.plan import Job, PlannedMatrix
from torchq._models.slots import Slot
from torchq.nn._kinds.kind import Call

# GPTQ needs a square matrix for each layer, so a large model is calibrated in stages. Each stage
# runs every batch again, and may hold this share of the weights' bytes.
_STAGE_SHARE, _LEAST_STAGE_BYTES = 0.25, 128 << 20


class Observer:
    """Sums up the input rows that one matrix meets, in every layer that holds it.

    Attributes:
        moments: For each band of the matrix's rows, the Hessian if GPTQ needs it. That is the sum
            of products of each pair of inputs. Otherwise its diagonal, if a search needs that.
        histograms: The magnitudes of each layer's inputs, if they are to have a static scale.
        summaries: Whatever else each such layer's kind gathers.
    """

    def __init__(self, planned: PlannedMatrix) -> None:
        self.planned, self.was_reached = planned, False
        self.wants_hessian = _wants_hessian(planned)
        self.wants_squares = _has_input_rows(planned) and planned.recipe.weights.search
        self.moments: dict[int, Tensor] = {}
        # For each band, the sum of its rows' squared norms, and that of their squares.
        self._energies: dict[int, Tensor] = {}
        static = planned.slots.values() if planned.recipe._static else ()
        self.histograms = {slot: Histogram() for slot in static}
        self.summaries: dict[Slot, Tensor | None] = {}

    @property
    def is_needed(self) -> bool:
        return self.wants_hessian or self.wants_squares or bool(self.histograms)

    def watch(self, slot: Slot, call: Call) -> None:
        if self.histograms:
            for values in self._checked(slot.kind.rounded_values(slot.layer, slot.name, call)):
                self.histograms[slot].add(values)
                self.summaries[slot] = slot.kind.summarize_call(
                    slot.layer, call, self.summaries.get(slot)
                )
        if self.wants_hessian or self.wants_squares:
            for band, given in slot.kind.rows_by_band(slot.layer, slot.name, call):
                for rows in self._checked([given]):
                    with torch.autocast(rows.device.type, enabled=False):
                        self._add_moments(band, rows)

    def take_moments(self) -> list[Tensor]:
        """Returns the moments of every band, or none if calibration gathered none.

        Bands share the rows out, so some get few. One that got none has zeros, which mean no data.
        """
        seen, self.moments = self.moments, {}
        bands = self.planned.slot.kind.bands(self.planned.slot.layer)
        if bands == 1 or not seen:
            return list(seen.values())
        for band, (total, of_squares) in self._energies.items():
            if total > 0:
                # Rows of unequal sizes tell as much as fewer equal ones.
                add_prior(seen[band], rows=float(total**2 / of_squares))
        nothing = torch.zeros_like(next(iter(seen.values())))
        return [seen.get(band, nothing) for band in range(bands)]

    def _checked(self, inputs: Iterable[Tensor]) -> Iterator[Tensor]:
        for values in filter(Tensor.numel, inputs):
            if not torch.stack(values.aminmax()).abs().max() < 2.0**48:
                raise ValueError(
                    f"torchq: during calibration, {self.planned.label!r} got an input that is not "
                    "finite, or too large to square"
                )
            self.was_reached = True
            yield values.float()

    def _add_moments(self, band: int, rows: Tensor) -> None:
        norms = rows.square().sum(1).cpu().double()
        energies = torch.stack([norms.sum(), norms.square().sum()])
        self._energies[band] = energies + self._energies.get(band, 0)
        sums = self.moments.get(band)
        if self.wants_hessian:
            self.moments[band] = rows.T @ rows if sums is None else sums.addmm_(rows.T, rows)
        else:
            self.moments[band] = rows.square().sum(0) + (0 if sums is None else sums)


def _has_input_rows(planned: PlannedMatrix) -> bool:
    slots = planned.slots.values()
    return not planned.is_table and all(slot.kind.has_input_rows(slot.layer) for slot in slots)


def _wants_hessian(planned: PlannedMatrix) -> bool:
    return planned.recipe.gptq and _has_input_rows(planned)


def _hessian_bytes(slot: Slot) -> int:
    return 4 * slot.kind.bands(slot.layer) * slot.size[1] ** 2


def stages(jobs: list[Job]) -> list[list[Job]]:
    """Splits the jobs into groups whose Hessians fit in memory together."""
    weight_bytes = sum(planned.slot.weight.nbytes for job in jobs for planned in job.matrices)
    budget = max(_STAGE_SHARE * weight_bytes, _LEAST_STAGE_BYTES)
    grouped: list[list[Job]] = [[]]
    held = 0
    for job in jobs:
        size = sum(_hessian_bytes(each.slot) for each in job.matrices if _wants_hessian(each))
        if held and held + size > budget:
            grouped.append([])
            held = 0
        grouped[-1].append(job)
        held += size
    return grouped


def observe(
    model: Module,
    jobs: list[Job],
    batches: list[Batch],
    offloading: Offloading,
    advance: Callable[[], object],
) -> dict[PlannedMatrix, Observer]:
    """Runs the batches, and returns what each of the jobs' matrices met."""
    observers = {planned: Observer(planned) for job in jobs for planned in job.matrices}
    by_layer: dict[Module, list[tuple[Observer, Slot]]] = {}
    for observer in (observer for observer in observers.values() if observer.is_needed):
        for slot in observer.planned.slots.values():
            by_layer.setdefault(slot.layer, []).append((observer, slot))

    def show(layer: Module, call: Call) -> None:
        needs_weights = by_layer[layer][0][1].kind.calibrates_with_weights
        with offloading.reading([layer] if needs_weights else []):
            for observer, slot in by_layer[layer]:
                observer.watch(slot, call)

    with watching(model, {layer: partial(show, layer) for layer in by_layer}, inside=True):
        for batch in batches:
            if by_layer:
                run(model, batch)
            advance()
    return observers

"""Does one job: rounds its matrices by what calibration saw, and gives them to their layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq import nn
from torchq._calibration.bias_correction import correct_mean, mean_error
from torchq._calibration.calibrator import Calibrator, Observers
from torchq._calibration.journal import Journal
from torchq._calibration.observers import Observer
from torchq._calibration.sensitivity import Sensitivity
from torchq._memory import release_mapped_pages
from torchq._models import offloading
from torchq._models.plan import Job, PlannedMatrix
from torchq._models.slots import Slot
from torchq._models.swapping import QuantizedWeight, adopt_quantized_weights
from torchq._rounding.weights import quantize_weights
from torchq._tensor.qtensor import QTensor


def is_settled(job: Job, journal: Journal) -> bool:
    return f"codes {job.label}" in journal


def quantize_job(
    job: Job, observers: Observers, calibrator: Calibrator | None, journal: Journal
) -> list[str]:
    """Returns the labels of the matrices that calibration should have reached, and didn't.

    It takes what is known of the job out of the dicts, so that its Hessians are freed with it.
    """
    weights: dict[Slot, QuantizedWeight] = {}
    known = calibrator.sensitivities if calibrator else {}
    is_offloaded = any(map(offloading.holds, job.layers))

    def round_all() -> list[tuple[Any, ...]]:
        return [tuple(_rounded(observers.pop(planned), known)) for planned in job.matrices]

    with offloading.editing(job.layers):
        found = journal.kept(f"codes {job.label}", round_all)
        results = {m: _Rounded(*own) for m, own in zip(job.matrices, found, strict=True)}
        for planned, result in results.items():
            weights |= _placed(planned, nn.Matrix(result.matrix), result.ranges)
            if calibrator and result.missing is not None:
                usage = calibrator.usage
                correct_mean(planned.slot, result.missing, usage, is_offloaded=is_offloaded)
        for layer in job.layers:
            adopt_quantized_weights(layer, weights)
        for planned, result in results.items():
            for label, summary in result.summaries.items():
                planned.slots[label].kind.keep_summary(planned.slots[label].layer, summary)
    for slot in weights:
        known.pop(slot, None)
    missed = (planned for planned, result in results.items() if not result.was_reached)
    return [planned.label for planned in missed if calibrator and planned.watched_slots]


class _Rounded(NamedTuple):
    """All that calibration chose for one matrix.

    Attributes:
        ranges: For the label of each place that holds it, its input's static scale and zero point.
        summaries: What each such place's kind gathered.
        missing: What each output lacks on average, if that is known.
    """

    matrix: QTensor
    ranges: dict[str, tuple[Any, Any]]
    summaries: dict[str, Tensor]
    missing: Tensor | None
    was_reached: bool


def _rounded(observer: Observer, known: dict[Slot, Sensitivity]) -> _Rounded:
    planned, static = observer.planned, observer.planned.recipe._static
    source = planned.slot.as_matrix()
    # The caller's autocast is for its model, and would spoil the solving.
    with torch.autocast("cpu" if source.is_meta else source.device.type, enabled=False):
        matrix = quantize_weights(source, planned.recipe.weights, observer.take_statistics(known))
    mean_rows = observer.mean_rows
    missing = None if mean_rows is None else mean_error(source, matrix, mean_rows)
    release_mapped_pages(planned.slot.weight)
    ranges: dict[str, tuple[Any, Any]] = {}
    summaries = {}
    for label, slot in planned.slots.items():
        if static and (observer.was_reached or source.is_meta):
            histogram = observer.histograms[slot]
            if slot.kind.has_input_zero_point:
                ranges[label] = histogram.scale_and_zero_point(static)
            else:
                ranges[label] = histogram.scale(static), None
        if (summary := observer.summaries.get(slot)) is not None:
            summaries[label] = summary
    return _Rounded(matrix, ranges, summaries, missing, observer.was_reached)


def quantize_matrix(planned: PlannedMatrix, weight: Tensor) -> dict[Slot, QuantizedWeight]:
    """Quantizes one weight without data, and returns what each place that holds it is to get."""
    matrix = nn.Matrix(quantize_weights(planned.slot.as_matrix(weight), planned.recipe.weights))
    release_mapped_pages(weight)
    return _placed(planned, matrix, {})


def _placed(
    planned: PlannedMatrix, matrix: nn.Matrix, ranges: dict[str, tuple[Any, Any]]
) -> dict[Slot, QuantizedWeight]:
    return {
        slot: QuantizedWeight(
            matrix, planned.input_schemes(is_static=label in ranges), *ranges.get(label, ())
        )
        for label, slot in planned.slots.items()
    }

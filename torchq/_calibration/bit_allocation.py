"""Chooses each matrix's width, so that the saved model fits a size and loses the least by it."""

import warnings
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.calibrator import Calibrator, Observers, unobserved
from torchq._calibration.floating_inputs import with_floating_inputs
from torchq._calibration.journal import Journal
from torchq._calibration.knapsack import choose_in_time
from torchq._calibration.observers import Observer
from torchq._calibration.options import FormatLimits
from torchq._calibration.progress import Phase, Progress, cost_of
from torchq._calibration.sensitivity import Sensitivity
from torchq._models import offloading
from torchq._models.plan import Job, PlannedMatrix
from torchq._models.slots import Slot, quantized_layers, slots_of
from torchq._recipes import Recipe, Weights
from torchq._rounding.corrections import Statistics
from torchq._rounding.scale_search import max_magnitude, scale_dtype_for
from torchq._rounding.weights import column_costs, quantize_weights, stored_bytes

# Each width's error is measured on this many rows.
_SAMPLED_ROWS = 128
# A choice of types may take this many times as long to run as the usual one.
_SLOWEST = 1.03
_ROTATED = [Recipe.of(f"rot{bits}").weights for bits in range(2, 7)]
# Beside their names, a file's header has at most this for a tensor, a matrix and the rest.
_TENSOR_HEADER, _MATRIX_HEADER, _FILE_HEADER = 110, 380, 300


class Option(NamedTuple):
    planned: PlannedMatrix
    size: int
    times: tuple[float, ...] = ()
    input_block: int | None = None


class Losses(NamedTuple):
    """What a matrix would add to the error of the model's result.

    Attributes:
        options: The loss of each way to store it.
        whole: The loss from zeroing all of it, or None if the result's gradient never reached it.
            The options' losses are then shares of that.
    """

    options: list[float]
    whole: float | None = 0


class BitAllocator:
    """The ways to store each matrix. It raises an error if even the smallest won't fit.

    Without `most`, the matrices are to take the bytes and the time that they would as planned.
    """

    def __init__(
        self,
        model: Module,
        jobs: list[Job],
        most: int | None,
        container: FormatLimits,
    ) -> None:
        self._jobs = jobs
        self._options: dict[PlannedMatrix, list[Option]] = {}
        for job in jobs:
            with offloading.reading(job.layers):
                self._options |= {
                    planned: _options_of(planned, container) for planned in job.matrices
                }
        least = sum(options[0].size for options in self._options.values())
        self._most_times: list[float] = []
        if most is None:
            usual = [container.costs[m.label][m.recipe.weights] for m in self._options]
            most = max(sum(cost.size for cost in usual) - (container.surplus or 0), least)
            by_kind = zip(*(cost.times for cost in usual), strict=True)
            self._most_times = [_SLOWEST * sum(times) for times in by_kind]
        else:
            least += _other_bytes(model, list(self._options), container)
        if least > most:
            raise ValueError(
                f"torchq: max_bytes is {most:,}, but the least possible size is {least:,} bytes"
            )
        self._spare = most - least

    def allocate(self, calibrator: Calibrator, progress: Progress, journal: Journal) -> list[Job]:
        """Returns the jobs with the widths that are best for these batches."""
        if reason := calibrator.no_gradient:
            warnings.warn(
                f"torchq: max_bytes goes by each layer's own error, and not by its effect on the "
                f"model's result, because {reason}",
                stacklevel=5,
            )
        estimates: dict[PlannedMatrix, Losses] = {}
        settled = {job for job in self._jobs if f"losses {job.label}" in journal}
        progress.begin(Phase.WIDTHS, sum(cost_of(job) for job in self._jobs if job not in settled))
        observed = (
            unobserved(self._jobs)
            if len(settled) == len(self._jobs)
            else calibrator.observed(self._jobs, will_change=False, settled=settled)
        )
        with closing(observed):
            for job, observers in observed:
                estimate = partial(self._estimate, job, observers, calibrator.sensitivities)
                found = journal.kept(f"losses {job.label}", estimate)
                estimates |= {m: Losses(*own) for m, own in zip(job.matrices, found, strict=True)}
                progress.advance(0 if job in settled else cost_of(job))
        chosen, loss = self._choose({planned: estimates[planned] for planned in self._options})
        jobs = [replace(job, matrices=[chosen[m] for m in job.matrices]) for job in self._jobs]
        return with_floating_inputs(jobs, calibrator.sensitivities, loss)

    def _estimate(
        self, job: Job, observers: Observers, known: dict[Slot, Sensitivity]
    ) -> list[tuple[Any, ...]]:
        first = job.matrices[0].slot
        with (
            offloading.reading(job.layers),
            torch.autocast(first.weight.device.type, enabled=False),
        ):
            return [
                tuple(_estimate_losses(observers.pop(planned), known, self._options[planned]))
                for planned in job.matrices
            ]

    def _choose(
        self, estimates: dict[PlannedMatrix, Losses]
    ) -> tuple[dict[PlannedMatrix, PlannedMatrix], float]:
        """Returns how to store each matrix, and what all of them will lose."""
        sizes = [[option.size for option in self._options[planned]] for planned in estimates]
        # A matrix that could not be measured is taken to matter as much as is usual for its size.
        usual = median([p.whole / m.float_bytes for m, p in estimates.items() if p.whole] or [1])
        losses = [
            [loss * (usual * m.float_bytes if p.whole is None else 1) for loss in p.options]
            for m, p in estimates.items()
        ]
        times: Any = [[option.times for option in self._options[m]] for m in estimates]
        chosen = choose_in_time(sizes, losses, self._spare, times, self._most_times)
        picks = dict(zip(estimates, chosen, strict=True))
        loss = sum(own[pick] for own, pick in zip(losses, picks.values(), strict=True))
        return {m: self._options[m][pick].planned for m, pick in picks.items()}, loss


def _options_of(planned: PlannedMatrix, container: FormatLimits) -> list[Option]:
    """Lists the ways to store a matrix, smallest first. Every option keeps the integer kernel."""
    if costs := container.costs.get(planned.label):
        offered = (Option(planned.stored_as(weights), *cost) for weights, cost in costs.items())
        return sorted(offered, key=lambda option: option.size)
    weight, (rows, columns) = planned.slot.weight, planned.slot.size
    reach, candidates = max_magnitude(weight), [planned]
    if planned.asked is not None and planned.recipe.weights.rotate:
        plain = Recipe().embeddings if planned.is_table else container.widest
        candidates = [planned.stored_as(weights) for weights in (*_ROTATED, plain)]
    elif planned.asked is not None:
        widest = planned.stored_as(
            planned.asked.embeddings if planned.is_table else container.widest
        )
        fitting = [
            each
            for each in container.narrow
            if each.block_size == 32 or not columns % each.block_size
        ]
        narrow = [planned.stored_as(weights) for weights in fitting]
        inputs = widest.recipe.cpu_activations
        candidates = [*(m for m in narrow if m.recipe.cpu_activations == inputs), widest]

    def size_of(weights: Weights) -> int:
        stored = replace(weights, scale_dtype=scale_dtype_for(reach, weights))
        return stored_bytes((rows, columns), weight.dtype, stored)

    unique = {each.recipe.weights: each for each in candidates}
    options = (Option(each, size_of(weights)) for weights, each in unique.items())
    return sorted(options, key=lambda option: option.size)


def _other_bytes(model: Module, matrices: list[PlannedMatrix], container: FormatLimits) -> int:
    """Returns a bound on all that a checkpoint holds beside these matrices."""
    buffers = dict(model.named_buffers(remove_duplicate=False)) if container.has_all_buffers else {}
    tensors = buffers | model.state_dict(keep_vars=True)
    total = sum({id(x): x.nbytes for x in tensors.values() if isinstance(x, Tensor)}.values())
    total += _FILE_HEADER + container.extra_bytes - sum(m.float_bytes for m in matrices)
    total += sum(_name_bytes(name) + _TENSOR_HEADER for name in tensors)
    for name, layer in quantized_layers(model).items():
        total += len(slots_of(layer)) * (2 * _name_bytes(name) + _MATRIX_HEADER)
    for planned in matrices:
        is_static = planned.recipe._static is not None
        for label, slot in planned.slots.items():
            # A static convolution also has a zero point, and two numbers for each channel.
            has_range = is_static and slot.kind.has_input_zero_point
            total += 2 * _name_bytes(label) + _MATRIX_HEADER + has_range * 8 * (slot.size[0] + 2)
            count = 3 + is_static + 2 * has_range
            total += count * (_name_bytes(f"{label}_matrix.scale") + _TENSOR_HEADER)
    return total


def _name_bytes(name: str) -> int:
    """A name may be escaped twice, as JSON within JSON."""
    return len(name) if name.isascii() else 14 * len(name)


def _estimate_losses(
    observer: Observer, known: dict[Slot, Sensitivity], options: list[Option]
) -> Losses:
    matrix = observer.planned.slot.as_matrix()
    if not matrix.numel():
        return Losses([0.0] * len(options))
    slots = observer.planned.slots.values()
    is_unmeasured = bool(known) and not any(known[slot].total for slot in slots)
    row_costs, costs = _costs(observer, {} if is_unmeasured else known, matrix)
    losses = _option_losses(matrix, row_costs, costs, options)
    for own in (known[slot] for slot in slots if known and not is_unmeasured):
        noise = _input_losses(matrix, own)
        pairs = zip(losses, options, strict=True)
        losses = [loss + noise.get(option.input_block, 0) for loss, option in pairs]
    whole = float((_weighted_squares(matrix, costs) * row_costs).double().sum())
    return Losses(losses, None if is_unmeasured else whole)


def _input_losses(matrix: Tensor, own: Sensitivity) -> dict[int | None, float]:
    """Returns the loss from rounding a layer's inputs, for each length of block."""
    if not own.block_noise or own.squares is None or not own.squares.any():
        return {}
    sample = _drawn_rows(matrix, own.squares.to(matrix.device).double().cumsum(0))
    # What all rows share moves all logits alike, and changes nothing.
    gain = float(sample.float().var(0, correction=0).sum())
    return {block: gain * noise for block, noise in own.block_noise.items()}


def _drawn_rows(matrix: Tensor, cumulative: Tensor) -> Tensor:
    """Draws rows in proportion to their shares, given the running sum of those."""
    marks = (torch.arange(_SAMPLED_ROWS, device=cumulative.device) + 0.5) / _SAMPLED_ROWS
    return matrix[torch.searchsorted(cumulative, marks * cumulative[-1])]


def _option_losses(
    matrix: Tensor, row_costs: Tensor | float, costs: Tensor, options: list[Option]
) -> list[float]:
    # A row's error goes with the size of all its weights, whichever of them meet strong inputs.
    cumulative = (_weighted_squares(matrix, 1) * row_costs).double().cumsum(0)
    if not cumulative[-1] > 0:
        return [0.0] * len(options)
    sample, losses = _drawn_rows(matrix, cumulative), []
    for option in options:
        rounded = quantize_weights(sample, option.planned.recipe.weights, Statistics([costs]))
        errors = _weighted_squares(rounded.dequantize() - sample, costs)
        losses.append(float(cumulative[-1] * (errors / _weighted_squares(sample, 1)).mean()))
    return losses


def _costs(
    observer: Observer, known: dict[Slot, Sensitivity], matrix: Tensor
) -> tuple[Tensor | float, Tensor]:
    """Returns a factor for each row and each column, whose product weights an error's square."""
    planned, own = observer.planned, known.get(observer.planned.slot)
    moments = [each.to(matrix.device) for each in observer.take_statistics(known).inputs]
    ones = matrix.new_ones(matrix.shape[1], dtype=torch.float32)
    diagonals = (m.diagonal() if m.ndim == 2 else m for m in moments)
    squares = sum(diagonals, 0 * ones) if moments else ones
    costs = sum(map(column_costs, moments), 0 * ones) if moments else ones
    if moments and observer.wants_hessian:
        # The prior spreads the inputs' strength to other directions, and shouldn't add to it.
        costs, squares = (
            each / (1 + observer.prior_for_other_subjects) for each in (costs, squares)
        )
    if own is not None and moments and any(slot.kind.is_table for slot in planned.slots.values()):
        return 1 / len(matrix), costs
    if own is not None and moments and own.squares is not None:
        return own.squares.to(matrix.device) / observer.row_count, costs
    # For any other kind of layer, its output is taken to be as far off as its products are.
    strength = 1 if own is None else own.total * own.energy / max(own.elements, 1)
    return strength / _weighted_squares(matrix, squares).sum().clamp(min=1e-30), costs


def _weighted_squares(matrix: Tensor, costs: Tensor | float) -> Tensor:
    return torch.cat([(rows.float().square() * costs).sum(1) for rows in matrix.split(1024)])

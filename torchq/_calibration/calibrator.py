"""Shows each layer the inputs that the model gives it once the layers before it are quantized.

That could always be done by running the batches from the start. To save the time, each run is
recorded, and for the next layers its replay goes on from where it stopped, as long as it can.
A second replay gets through each layer before it is quantized, and so has the float model's inputs.
"""

import math
from collections.abc import Callable, Collection, Container, Generator
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.activations import MemoryLimit
from torchq._calibration.batches import Batch, call_layer, evaluating, position_masks
from torchq._calibration.fast_products import fast_products_for
from torchq._calibration.journal import Journal
from torchq._calibration.layer_usage import BatchUsage, LayerUsage
from torchq._calibration.observers import Modality, Observer
from torchq._calibration.padding import with_distinct_lengths, without_padding
from torchq._calibration.progress import Phase, Progress
from torchq._calibration.recorder import Recorder
from torchq._calibration.replay import Replay
from torchq._calibration.sensitivity import (
    Sensitivity,
    measure_sensitivities,
    needs_all_gradients,
    needs_sensitivities,
)
from torchq._memory import release_freed_memory
from torchq._models import offloading
from torchq._models.parent_modules import adjust_parents
from torchq._models.plan import Job, PlannedMatrix
from torchq._models.slots import Slot
from torchq._torch_internals import tree_leaves
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call

Observers = dict[PlannedMatrix, Observer]
LayerWatcher = Callable[[Module, Call], None]

# Activations may take as many bytes as the weights do, within these bounds.
_LEAST_BYTES, _MOST_BYTES = 512 << 20, 8 << 30
# A stage's Hessians may take this share of the weights' bytes.
_STAGE_SHARE, _LEAST_STAGE_BYTES = 0.25, 128 << 20
# Gradients of this many tokens, in this many batches, say nearly all that more would.
_GRADIENT_TOKENS, _GRADIENT_BATCHES = 4096, 8
# A longer row of real numbers is taken for a sound.
_LONGEST_ROW = 8192


class _Stage(NamedTuple):
    """Jobs that are observed together. If it is one job with one call to see, that is `layer`'s."""

    jobs: list[Job]
    layer: Module | None = None


class Calibrator:
    """A model with its batches. Making one runs the float model, so a bad batch raises an error.

    Attributes:
        sensitivities: How the result depends on each matrix, unless `no_gradient` says why not.
    """

    def __init__(
        self,
        model: Module,
        jobs: list[Job],
        batches: list[Batch],
        progress: Progress,
        journal: Journal,
        *,
        chooses_widths: bool,
        input_blocks: Collection[int] = (),
    ) -> None:
        self._model, self._fast_products = model, fast_products_for(model)
        self._batches = [with_distinct_lengths(model, batch) for batch in batches]
        self._masks = [position_masks(model, batch) for batch in self._batches]
        self._modality = _modality_of(batches)
        matrices = [planned for job in jobs for planned in job.matrices]
        self._weight_bytes = sum(planned.float_bytes for planned in matrices)
        most_bytes = min(max(self._weight_bytes, _LEAST_BYTES), _MOST_BYTES)
        self.usage = LayerUsage.of(model)
        self._recorder = Recorder(model, MemoryLimit(most_bytes))
        self._replays: list[Replay | None] = []
        layers = {layer for job in jobs for layer in job.layers}
        self.sensitivities: dict[Slot, Sensitivity] = {}
        self.no_gradient: str | None = None
        # These runs come first, so that the plain ones replace any graph that the model keeps.
        if needs_sensitivities(jobs, chooses_widths=chooses_widths):
            tokens = sum(int(masks[-1].sum()) for masks in self._masks if masks)
            step = len(batches) // _GRADIENT_BATCHES
            if needs_all_gradients(jobs, chooses_widths=chooses_widths):
                step = min(step, tokens // _GRADIENT_TOKENS)
            sample = self._batches[:: max(step, 1)]
            progress.begin(Phase.GRADIENTS, len(sample))
            arguments = model, matrices, sample, most_bytes, progress.advance
            measure = partial(
                measure_sensitivities,
                *arguments,
                chooses_widths=chooses_widths,
                input_blocks=input_blocks,
            )
            found = journal.kept("sensitivities", measure)
            if isinstance(found, str):
                self.no_gradient = found
            else:
                slots = (item for planned in matrices for item in planned.slots.items())
                self.sensitivities = {slot: Sensitivity(**found[name]) for name, slot in slots}
            release_freed_memory()
        progress.begin(Phase.RECORDING, len(batches))
        with evaluating(model), self._fast_products():
            for index, batch in enumerate(self._batches):
                usage = BatchUsage(self._masks[index])
                watchers = usage.watchers(model, jobs)
                self._replays.append(self._recorder.run(batch, index, watchers, layers))
                self.usage.add(usage)
                progress.advance()

    def observed(
        self, jobs: list[Job], *, will_change: bool = True, settled: Container[Job] = ()
    ) -> Generator[tuple[Job, Observers], None, None]:
        """Yields each job with what its matrices met. The caller does it before taking the next.

        Args:
            settled: Jobs whose results the caller has already, so that they need to meet nothing.
        """
        stages = self._stages(jobs)
        stops = {stage.layer for stage in stages if stage.layer is not None}
        has_gptq = any(planned.recipe.gptq for job in jobs for planned in job.matrices)
        # All parts of an image are off in much the same way. Making up for the drift of a few
        # images would therefore add their errors to every other image's.
        corrects_drift = will_change and has_gptq and self._modality != "images"
        replays = self._replays if will_change else [r and r.copy() for r in self._replays]
        floats = [r.copy() if r and corrects_drift else None for r in self._replays]
        with evaluating(self._model):
            for stage in stages:
                matrices = (planned for job in stage.jobs for planned in job.matrices)
                observers = {m: Observer(m, self._modality) for m in matrices}
                watched = _watched_layers([job for job in stage.jobs if job not in settled])
                later = stops - {stage.layer}
                is_observed = not watched.isdisjoint(self.usage.order)
                with self._fast_products():
                    for index, batch in enumerate(self._batches):
                        exact = self._advanced(floats[index], stops, checks_guards=False)
                        reference = _next_call(exact, stage.layer) if is_observed else None
                        show = self._watcher(observers, index, reference)
                        replay = self._advanced(replays[index], stops, checks_guards=will_change)
                        if is_observed and not _shows_only_call(replay, stage.layer, show):
                            adjust_parents(self._model)
                            watchers = {layer: partial(show, layer) for layer in watched}
                            replay = self._recorder.run(batch, index, watchers, stops)
                        replays[index] = replay
                        floats[index] = self._advanced(exact, later, checks_guards=False)
                yield from ((job, observers) for job in stage.jobs)
                changed = [layer for job in stage.jobs for layer in job.layers if will_change]
                replays[:] = [r if r and r.used.isdisjoint(changed) else None for r in replays]
                stops = later

    def _advanced(
        self, replay: Replay | None, stops: set[Module], *, checks_guards: bool
    ) -> Replay | None:
        if replay is None or not stops or not self._recorder.is_reliable:
            return None
        return replay if replay.advance(stops, checks_guards=checks_guards) else None

    def _watcher(self, observers: Observers, index: int, exact: Call | None) -> LayerWatcher:
        """Returns what shows one batch's calls to the observers, beside the float model's call."""

        # The model may have turned on inference mode, whose tensors couldn't be added to later.
        @torch.inference_mode(False)
        @torch.no_grad()
        def show(layer: Module, call: Call) -> None:
            nonlocal exact
            parts = without_padding(layer, call, self._masks[index])
            references = without_padding(layer, exact, self._masks[index]) if exact else []
            exact = None
            for planned, observer in observers.items():
                for slot in (slot for slot in planned.watched_slots if slot.layer is layer):
                    with offloading.reading([layer] if slot.kind.calibrates_with_weights else []):
                        for part, reference in zip_longest(parts, references[: len(parts)]):
                            observer.watch(slot, part, reference)

        return show

    def _stages(self, jobs: list[Job]) -> list[_Stage]:
        """Puts the jobs in the order of their last calls.

        A job with several calls to see needs a run from the start. So that those runs are few,
        such jobs share a stage with as many others as there is memory for.
        """
        places = {layer: place for place, layer in enumerate(self.usage.order)}
        most_bytes = max(_STAGE_SHARE * self._weight_bytes, _LEAST_STAGE_BYTES)
        stages: list[_Stage] = []
        shared, held = None, 0

        def called_layers(job: Job) -> list[Module]:
            """A job that needs to see no input is done before any of its layers is called."""
            watched = _watched_layers([job])
            called = sorted(places.keys() & (watched or job.layers), key=places.__getitem__)
            return called if watched else called[:1]

        pairs = ((called_layers(job), job) for job in jobs)
        for called, job in sorted(pairs, key=lambda p: places[p[0][-1]] if p[0] else len(places)):
            layer = called[0] if called else None
            if len(called) < 2 and layer not in self.usage.repeated:
                stages.append(_Stage([job], layer))
                continue
            slots = [planned.slot for planned in job.matrices if planned.wants_hessian]
            size = sum(4 * slot.kind.bands(slot.layer) * slot.size[1] ** 2 for slot in slots)
            if shared is None or (held and held + size > most_bytes):
                stages.append(_Stage([job]))
                held = 0
            else:
                stages.append(_Stage([*stages.pop(shared).jobs, job]))
            shared, held = len(stages) - 1, held + size
        return stages


def unobserved(jobs: list[Job]) -> Generator[tuple[Job, Observers], None, None]:
    return ((job, {planned: Observer(planned) for planned in job.matrices}) for job in jobs)


def _watched_layers(jobs: list[Job]) -> set[Module]:
    return {slot.layer for job in jobs for m in job.matrices for slot in m.watched_slots}


def _next_call(replay: Replay | None, layer: Module | None) -> Call | None:
    """Returns the call that the replay is about to make, if it is one of this float layer."""
    arguments = replay.arguments_for(layer) if replay and layer is not None else None
    if layer is None or arguments is None or (kind := kind_of(layer)) is None:
        return None
    needs_output = not (kind.is_positionwise or kind.is_table)
    return Call(*arguments, call_layer(layer, *arguments) if needs_output else None)


def _shows_only_call(replay: Replay | None, layer: Module | None, show: LayerWatcher) -> bool:
    """Shows a batch's call of the layer from its replay, or returns False if that can't be done."""
    if replay is None or layer is None or layer in replay.used or replay.calls_left(layer) > 1:
        return False
    if call := _next_call(replay, layer):
        show(layer, call)
    return call is not None or not replay.calls_left(layer)


def _modality_of(batches: list[Batch]) -> Modality:
    """Takes sounds for images, and batches that hold only integers for text."""
    floats = [x for x in tree_leaves(batches) if isinstance(x, Tensor) and x.is_floating_point()]
    if any(x.ndim > 2 or math.prod(x.shape[1:]) > _LONGEST_ROW for x in floats):
        return "images"
    return "rows" if floats else "text"

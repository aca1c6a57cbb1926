"""Runs the float model once, before anything changes, to learn how it uses its layers."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import Batch, kept_positions, run, watching, without_padding
from torchq._calibration.observers import check_input
from torchq._calibration.outputs import floating_results
from torchq._calibration.sensitivity import Sensitivity, probe, recording
from torchq._calibration.upcasting import widening_for
from torchq._memory import release_freed_memory
from torchq._models.modules import BATCH_NORMS
from torchq._models.plan import Job, PlannedMatrix
from torchq._models.slots import Slot
from torchq._torch_internals import allows_forward_ad, buffer_table
from torchq.nn._kinds.kind import Call

# Activations may take as many bytes as the weights do, within these bounds.
_LEAST_BYTES, _MOST_BYTES = 512 << 20, 8 << 30
# A backward pass leaves holes in the heap. They are released after this many bytes of inputs.
_MOST_UNRELEASED = 64 << 20
# A wider layer, such as an MLP's first, has outputs whose errors hardly cancel.
_MOST_OUTPUTS_FOR_AN_INPUT = 2


@dataclass
class _Run:
    """What is known of the batch that is running.

    Attributes:
        kept: Which of its positions are not padding.
        anchor: The tensor whose gradient will be asked for, if there is to be a backward pass.
        input_bytes: For each layer that it has called.
        place: Where the next layer is expected in the survey's order.
        last: The last layer that it called, with that layer's output.
    """

    kept: Tensor | None = None
    anchor: Tensor | None = None
    called: set[Module] = field(default_factory=set)
    input_bytes: Counter[Module] = field(default_factory=Counter)
    place: int = 0
    last: tuple[Module, weakref.ref[Tensor]] | None = None


class Survey:
    """What the batches showed. A bad batch raises an error here.

    Attributes:
        order: The layers that were called, in the order of their calls.
        repeated: Those that one batch called more than once.
        shared: The parameters that more than one module holds.
        sensitivities: How the result depends on each matrix, unless `no_gradient` says why not.
    """

    def __init__(
        self,
        model: Module,
        jobs: list[Job],
        batches: list[Batch],
        advance: Callable[[], object],
        *,
        chooses_widths: bool,
    ) -> None:
        self.order: list[Module] = []
        self.repeated: set[Module] = set()
        holders = Counter(p for m in model.modules() for _, p in m.named_parameters(recurse=False))
        self.shared = {p for p, count in holders.items() if count > 1 and p.ndim == 1}
        self._norms: dict[tuple[Module, int], Any] = {}
        self.sensitivities: dict[Slot, Sensitivity] = {}
        self.no_gradient: str | None = None
        matrices = [planned for job in jobs for planned in job.matrices]
        weight_bytes = sum(planned.float_bytes for planned in matrices)
        self._budget = min(max(weight_bytes, _LEAST_BYTES), _MOST_BYTES)
        self._model, self._held, self._has_state = model, Counter[Module](), False
        self._changes_modes, self._now, self._unreleased = False, _Run(), 0
        self._labels = {slot.layer: m.label for m in matrices for slot in m.watched_slots}
        self._random = torch.Generator().manual_seed(0)
        self._followed: dict[Module, Sensitivity] = {}
        if chooses_widths or any(m.recipe.gptq and m.recipe.weights.search for m in matrices):
            self._follow(matrices, chooses_widths)

        layers = [layer for job in jobs for layer in job.layers]
        watchers = {layer: partial(self._watch_layer, layer) for layer in layers}
        norms = (module for module in model.modules() if isinstance(module, BATCH_NORMS))
        watchers |= {norm: partial(self._watch_norm, norm) for norm in norms}
        with watching(model, watchers, inside=True), widening_for(model)():
            self._modes = _modes()
            for index, batch in enumerate(batches):
                # A plain run comes first, since a model with a state would keep the graph in it.
                if index == 0 or not self._run_with_gradient(batch):
                    self._run(batch, anchor=None)
                self._held.update(self._now.input_bytes)
                if index == 0:
                    self._run_with_gradient(batch)
                advance()

    @property
    def can_interleave(self) -> bool:
        """Whether all batches can be held part of the way through the model, two times over."""
        # Beside a layer's input, a batch holds residuals and the like, of about the same size.
        fits = 4 * max(self._held.values(), default=0) <= self._budget
        return fits and not self._has_state and not self._changes_modes

    def norm_after(self, layer: Module, channel_dim: int) -> Any:
        """Returns the batch norm that takes the layer's output and no other, if there is one."""
        norm: Any = self._norms.get((layer, channel_dim))
        has_mean = norm is not None and norm.running_mean is not None
        is_free = has_mean and not norm.running_mean.is_meta and norm not in self.repeated
        return norm if is_free and layer not in self.repeated else None

    def _follow(self, matrices: list[PlannedMatrix], chooses_widths: bool) -> None:
        room = self._budget / 4
        for planned in matrices:
            is_searched = planned.recipe.gptq and (chooses_widths or planned.recipe.weights.search)
            rows, columns = planned.slot.size
            for slot in planned.slots.values():
                dim = slot.kind.channel_dim(slot.layer)
                size = columns if slot.kind.is_table else rows
                is_narrow = not planned.is_table and rows <= _MOST_OUTPUTS_FOR_AN_INPUT * columns
                wants_pairs = is_searched and dim is not None and 4 * size**2 <= room
                wants_pairs = wants_pairs and (slot.kind.is_table or is_narrow)
                room -= 4 * size**2 * wants_pairs
                sensitivity = Sensitivity(dim, wants_pairs=wants_pairs)
                self.sensitivities[slot] = self._followed.setdefault(slot.layer, sensitivity)

    def _run_with_gradient(self, batch: Batch) -> bool:
        """Returns whether that was done. If it fails, a plain run will show any real fault."""
        if self._has_state and self.no_gradient is None:
            self.no_gradient = "the model keeps a state between calls"
        if self._followed and self.no_gradient is None:
            try:
                with recording(self._model, self._budget):
                    anchor = torch.zeros((), device="cpu", requires_grad=True)
                    product = probe(self._run(batch, anchor), self._now.kept, self._random)
                    torch.autograd.grad(product, anchor)
                return True
            except Exception as error:
                self.no_gradient = str(error).partition("\n")[0]
        self.sensitivities.clear()
        self._followed.clear()
        return False

    def _run(self, batch: Batch, anchor: Tensor | None) -> Any:
        self._now = _Run(kept_positions(self._model, batch), anchor)
        before = _state_of(self._model)
        output = run(self._model, batch)
        after = _state_of(self._model)
        self._has_state |= any(tensor is not before.get(key) for key, tensor in after.items())
        return output

    def _note_call(self, module: Module) -> None:
        if module in self._now.called:
            self.repeated.add(module)
        self._now.called.add(module)

    def _watch_layer(self, layer: Module, call: Call) -> Any:
        self._note_call(layer)
        now = self._now
        # Where batches take different paths, a new layer goes after the one that came before it.
        if now.place == len(self.order) or self.order[now.place] is not layer:
            if layer not in self.order:
                self.order.insert(now.place, layer)
            now.place = self.order.index(layer)
        now.place += 1
        given = next(floating_results(without_padding(layer, call, now.kept).input), None)
        if given is not None and layer in self._labels:
            check_input(self._labels[layer], given)
        now.input_bytes[layer] = sum(each.nbytes for each in floating_results(call.input))
        self._unreleased += now.input_bytes[layer] * (now.anchor is not None)
        if self._unreleased > _MOST_UNRELEASED:
            self._unreleased = 0
            release_freed_memory()
        # Paused batches share one thread, so one that had changed its modes would change all.
        self._changes_modes |= now.anchor is None and _modes() != self._modes
        output = call.output
        if now.anchor is not None:
            output = self._followed[layer].followed(output, now.anchor)
        now.last = (layer, weakref.ref(output)) if isinstance(output, Tensor) else None
        return output

    def _watch_norm(self, norm: Module, call: Call) -> None:
        self._note_call(norm)
        channel_dim = 1 - call.input.ndim
        if (last := self._now.last) is not None and last[1]() is call.input:
            self._norms[last[0], channel_dim] = norm


def _state_of(model: Module) -> dict[tuple[Module, str], Tensor]:
    members = ((m, name, x) for m in model.modules() for name, x in _members(m).items())
    return {(m, name): x for m, name, x in members if isinstance(x, Tensor) and not x.is_meta}


def _members(module: Module) -> dict[str, Any]:
    return vars(module) | buffer_table(module)


def _modes() -> tuple[int, ...]:
    autocasts = map(torch.is_autocast_enabled, ("cpu", "cuda"))
    gradients = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), allows_forward_ad()
    return threading.get_ident(), *gradients, *autocasts

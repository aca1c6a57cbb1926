"""Runs the float model once, before anything changes, to learn how it uses its layers."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import Watcher
from torchq._calibration.observers import check_input
from torchq._calibration.outputs import floating_results
from torchq._calibration.padding import without_padding
from torchq._models.modules import BATCH_NORMS
from torchq._models.plan import Job
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import Call


class BatchUsage:
    """Watches one batch. If it is bad, an error is raised here.

    Attributes:
        calls: How often it called each layer and batch norm, in the order of their last calls.
        norms: For a layer and a dimension of its output, the batch norm that took that output.
    """

    def __init__(self, masks: list[Tensor]) -> None:
        self.calls: dict[Module, int] = {}
        self.norms: dict[tuple[Module, int], Module] = {}
        self._masks = masks
        self._last: tuple[Module, weakref.ref[Tensor]] | None = None

    def watchers(self, model: Module, jobs: list[Job]) -> dict[Module, Watcher]:
        matrices = (planned for job in jobs for planned in job.matrices)
        labels = {slot.layer: m.label for m in matrices for slot in m.watched_slots}
        layers = (layer for job in jobs for layer in job.layers)
        norms = (module for module in model.modules() if isinstance(module, BATCH_NORMS))
        watchers: dict[Module, Watcher] = {norm: partial(self._watch_norm, norm) for norm in norms}
        return watchers | {m: partial(self._watch_layer, m, labels.get(m)) for m in layers}

    def _watch_layer(self, layer: Module, label: str | None, call: Call) -> None:
        self.calls[layer] = self.calls.pop(layer, 0) + 1
        self._last = (layer, weakref.ref(call.output)) if isinstance(call.output, Tensor) else None
        if label is None or (kind := kind_of(layer)) is None:
            return
        for part in without_padding(layer, call, self._masks):
            # Such a layer's later matrices get what its earlier ones give.
            inner = part.output if kind.calibrates_with_weights else None
            for values in floating_results((part.args, part.kwargs, inner)):
                check_input(label, values)

    def _watch_norm(self, norm: Module, call: Call) -> None:
        self.calls[norm] = self.calls.pop(norm, 0) + 1
        channel_dim = 1 - call.input.ndim
        if self._last is not None and self._last[1]() is call.input:
            self.norms[self._last[0], channel_dim] = norm


@dataclass
class LayerUsage:
    """What all the batches showed.

    Attributes:
        shared: The vectors, such as biases, that more than one module holds.
        order: The modules that were called, in the order of their last calls.
        repeated: Those that one batch called more than once.
    """

    shared: set[Tensor]
    order: list[Module] = field(default_factory=list)
    repeated: set[Module] = field(default_factory=set)
    _norms: dict[tuple[Module, int], Module] = field(default_factory=dict)

    @staticmethod
    def of(model: Module) -> "LayerUsage":
        holders = Counter(p for m in model.modules() for _, p in m.named_parameters(recurse=False))
        return LayerUsage({p for p, count in holders.items() if count > 1 and p.ndim == 1})

    def add(self, batch: BatchUsage) -> None:
        self.repeated |= {module for module, count in batch.calls.items() if count > 1}
        self._norms |= batch.norms
        # Where batches take different paths, a new module goes after the one that came before it.
        known, previous = set(self.order), None
        for module in batch.calls:
            if module not in known:
                self.order.insert(0 if previous is None else self.order.index(previous) + 1, module)
            previous = module

    def norm_after(self, layer: Module, channel_dim: int) -> Any:
        """Returns the batch norm that takes the layer's output and no other, if there is one."""
        norm: Any = self._norms.get((layer, channel_dim))
        has_mean = norm is not None and norm.running_mean is not None
        is_free = has_mean and not norm.running_mean.is_meta and norm not in self.repeated
        return norm if is_free and layer not in self.repeated else None

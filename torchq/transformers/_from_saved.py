"""Rebuilds a quantized model while `from_pretrained` reads a torchq checkpoint."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._models.files import Checkpoint, opened
from torchq._models.layout import PARTS
from torchq._models.modules import joined
from torchq._models.offloading import Offloading
from torchq._models.rebuilding import read_matrix, rebuild
from torchq._models.rewriting import QuantizedWeight, adopt_quantized_weights, is_opened
from torchq._models.slots import quantized_layers, slots_of
from torchq.nn._layers import QuantizedLayer
from torchq.transformers import _internals
from torchq.transformers._device_map import DeviceMap, hide_matrix


class SavedLoading:
    """Leaves the float tensors to transformers, and reads the matrices once it has finished.

    Until then each matrix is on the meta device, where it counts when a `device_map` is planned.
    """

    def __init__(self, model: Any, files: list[str] | None) -> None:
        if not files:
            raise ValueError("torchq: a quantized model must be loaded from its files")
        self._model, self._files, self._device_map = model, files, DeviceMap(None)

        def place(name: str, weight: Tensor) -> tuple[torch.device, torch.dtype]:
            return torch.device("meta"), _internals.dtype_of_layer(model, name, weight.dtype)

        with opened(*files) as checkpoint:
            self._labels = rebuild(model, checkpoint, self._find, place)
            self._claim_matrices(checkpoint)
            self._restore_ties(checkpoint)
        layers = quantized_layers(model)
        self._slots = [(name, slot) for name, layer in layers.items() for slot in slots_of(layer)]
        _internals.keep_on_one_device(model, {type(layer).__name__ for layer in layers.values()})
        for module in model.modules():
            if is_opened(module):
                _internals.skip_initializing(module)
            if hasattr(module, "all_tied_weights_keys"):
                _internals.update_ties(module)

    def use_device_map(self, device_map: DeviceMap) -> None:
        """Is called once the map is final, and before any tensor is read."""
        self._device_map = device_map
        for _, slot in self._slots:
            hide_matrix(slot)

    def finish(self, model: Module) -> None:
        offloading = Offloading(model)
        # Tied layers that run on different devices each need a copy.
        matrices: dict[tuple[nn.Matrix, torch.device], nn.Matrix] = {}
        with opened(*self._files) as checkpoint:
            for name, slot in self._slots:
                key = slot.matrix, self._device_map.execution_device(name)
                if key not in matrices:
                    label, dtype = self._labels[slot.matrix], slot.matrix.dtype_marker.dtype
                    matrices[key] = read_matrix(checkpoint, label, torch.device("cpu"), dtype)
                    self._device_map.place(matrices[key], name, offloading)
                setattr(slot.layer, slot.attributes.matrix, matrices[key].eval())

    def _find(self, name: str) -> Module | None:
        """Finds a layer, though the checkpoint may have been saved with another head, or none."""
        prefix = f"{self._model.base_model_prefix}."
        for candidate in (name, name.removeprefix(prefix), prefix + name):
            with suppress(AttributeError):
                return self._model.get_submodule(candidate)  # type: ignore[no-any-return]
        return None

    def _claim_matrices(self, checkpoint: Checkpoint) -> None:
        """Has transformers report, of our tensors, only those that this model has no layer for."""
        entries, unused = checkpoint.layout.entries, []
        for label, entry in entries.items():
            owner = entries[entry.matrix].layer if entry.matrix in entries else entry.matrix
            if self._find(entry.layer) is None:
                unused.append(joined(entry.layer, entry.attributes.matrix))
            elif self._find(owner) is None:
                raise ValueError(
                    f"torchq: {label!r} is stored as {entry.matrix!r}, which "
                    f"{type(self._model).__name__} lacks; load it with the class that saved it"
                )
        others = "".join(rf"(?!{re.escape(name)}\.)" for name in unused)
        ours = rf"^{others}.*matrix\.({'|'.join(PARTS)})$"
        _internals.ignore_unexpected_keys(self._model, [ours, *map(re.escape, checkpoint.guards)])

    def _restore_ties(self, checkpoint: Checkpoint) -> None:
        """Ties weights that the file leaves out: a head that it never had, or one tied by hand."""
        model, ties = self._model, self._model.all_tied_weights_keys
        floating = dict(model.named_parameters(remove_duplicate=False))
        for target, source in ties.items():
            head, table = (model.get_submodule(n.rpartition(".")[0]) for n in (target, source))
            is_absent = target in floating and checkpoint.stored_name(target) is None
            if is_absent and source not in floating and isinstance(table, QuantizedLayer):
                shared = QuantizedWeight(slots_of(table)[0].matrix)
                adopt_quantized_weights(head, {slots_of(head)[0]: shared})
        for alias, name in checkpoint.layout.aliases.items():
            if alias in floating and name in floating and not {alias, name} & ties.keys():
                ties[alias] = name

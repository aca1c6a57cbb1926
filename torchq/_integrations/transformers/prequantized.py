"""What loading has to do for a model whose layers are quantized before its files are read."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torchq import nn
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.device_map import DeviceMap, hide_matrix
from torchq._models import offloading
from torchq._models.slots import quantized_layers, slots_of
from torchq._models.swapping import QuantizedWeight, adopt_quantized_weights, is_opened
from torchq.nn._layers import QuantizedLayer


class RebuiltLoading:
    """Leaves the float tensors to transformers, and places the matrices once it has finished.

    The layers' present matrices count when a `device_map` is planned, and are hidden afterwards.
    """

    def __init__(self, model: Any) -> None:
        self._device_map, layers = DeviceMap(None), quantized_layers(model)
        self._slots = [(name, slot) for name, layer in layers.items() for slot in slots_of(layer)]
        internals.keep_on_one_device(model, {type(layer).__name__ for layer in layers.values()})
        for module in model.modules():
            if is_opened(module):
                internals.skip_initializing(module)
            if hasattr(module, "all_tied_weights_keys"):
                internals.update_ties(module)

    def use_device_map(self, device_map: DeviceMap) -> None:
        """Is called once the map is final, and before any tensor is read."""
        self._device_map = device_map
        for _, slot in self._slots:
            hide_matrix(slot)

    def finish(self, model: Module) -> None:
        offloading.index(model)
        folder, device_of = offloading.folder_of(model), self._device_map.execution_device
        # Tied layers that run on different devices each need a copy.
        copies = Counter(matrix for matrix, _ in {(s.matrix, device_of(n)) for n, s in self._slots})
        matrices: dict[tuple[nn.Matrix, torch.device], nn.Matrix] = {}
        for name, slot in self._slots:
            if (key := (slot.matrix, device_of(name))) not in matrices:
                matrices[key] = self._matrix_for(slot.matrix, is_only=copies[slot.matrix] == 1)
                self._device_map.place(matrices[key], name, folder)
            setattr(slot.layer, slot.attributes.matrix, matrices[key].eval())

    def _matrix_for(self, stand_in: nn.Matrix, *, is_only: bool) -> nn.Matrix:
        """Returns the matrix on the CPU. Unless it `is_only` asked for once, it must be a copy."""
        raise NotImplementedError


def tie_absent_heads(model: Any, is_absent: Callable[[str], bool]) -> None:
    """Gives a quantized table to each layer that is tied to it, and that the files leave out."""
    floating = dict(model.named_parameters(remove_duplicate=False))
    for target, source in model.all_tied_weights_keys.items():
        head, table = (model.get_submodule(n.rpartition(".")[0]) for n in (target, source))
        is_wanted = target in floating and is_absent(target)
        if is_wanted and source not in floating and isinstance(table, QuantizedLayer):
            shared = QuantizedWeight(slots_of(table)[0].matrix)
            adopt_quantized_weights(head, {slots_of(head)[0]: shared})

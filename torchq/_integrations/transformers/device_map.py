"""Puts stored matrices where a `device_map` says, which transformers would not do for buffers."""

from typing import Any

import torch

from torchq import nn
from torchq._models import offloading
from torchq._models.accelerate_hooks import Place
from torchq._models.slots import Slot
from torchq._torch_internals import child_table


class DeviceMap:
    """Reads a `device_map` as accelerate does. Without one, everything is on the CPU."""

    def __init__(self, devices: dict[str, Any] | None) -> None:
        self._devices = devices or {}
        accelerators = (each for each in self._devices.values() if each not in ("cpu", "disk"))
        self._main = next(accelerators, "cpu")

    def is_on_disk(self, name: str) -> bool:
        return bool(self._entry(name) == "disk")

    def is_offloaded(self, name: str) -> bool:
        """Returns whether the layer's tensors wait on disk, or on the CPU while a GPU works."""
        return self.is_on_disk(name) or self._entry(name) == "cpu" != self._main

    def execution_device(self, name: str) -> torch.device:
        return torch.device(self._main if self.is_offloaded(name) else self._entry(name))

    def place(self, matrix: nn.Matrix, name: str, folder: Any) -> None:
        """Moves the matrix of the layer with this name to its device, or offloads it.

        Args:
            folder: Where it waits, if it belongs on disk.
        """
        device = self.execution_device(name)
        if self.is_offloaded(name):
            offloading.offload(matrix, Place(device, folder if self.is_on_disk(name) else None))
        else:
            matrix.to(device)

    def _entry(self, name: str) -> Any:
        while name and name not in self._devices:
            name = name.rpartition(".")[0]
        return self._devices.get(name, "cpu")


def hide_matrix(slot: Slot) -> None:
    """Makes a layer's matrix a plain attribute, until it is assigned again.

    transformers then doesn't try to load it, and accelerate doesn't move it to the main device.
    """
    name = slot.attributes.matrix
    vars(slot.layer)[name] = child_table(slot.layer).pop(name)

"""Quantizes a float checkpoint while `from_pretrained` reads it."""

import math
import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchq._calibration.jobs import quantize_matrix
from torchq._calibration.options import PRETRAINED, CalibrationOptions
from torchq._integrations.transformers.device_map import DeviceMap, hide_matrix
from torchq._integrations.transformers.internals import ConversionOps
from torchq._memory import is_mapped, on_disk, release_freed_memory, room_for_weights
from torchq._models import offloading
from torchq._models.modules import joined, rollback_on_error
from torchq._models.plan import PlannedMatrix, plan
from torchq._models.selection import Selection
from torchq._models.slots import Slot
from torchq._models.swapping import QuantizedWeight, adopt_quantized_weights
from torchq._quantize_model import check_weight, quantize_layers
from torchq._rounding.weights import stored_bytes
from torchq.nn._kinds import any_kind_of

_NOT_IN_CHECKPOINT = "the checkpoint has no weights for it, so it is still to be trained"


class FloatLoading(ConversionOps):
    """Quantizes most weights as each is read, so that the float model never has to fit.

    The rest wait until the model is whole: those that need calibration, may be tied, or stay on
    disk. A layer with several weights, as experts have, waits only for the last of its own.
    If a model is too large to wait in memory for calibration, its weights wait in mapped files.
    """

    def __init__(self, model: Any, request: dict[str, Any]) -> None:
        self._selection = Selection(request["recipe"], request["skip"], request["overrides"])
        self._options = CalibrationOptions.of(
            request["calibration"], *map(request.get, ("max_bytes", "example", "journal"))
        )
        self._options = replace(self._options, container=request.get("container", PRETRAINED))
        self._device_map = DeviceMap(None)
        self._offloaded: list[tuple[str, Slot]] = []
        self._shapes = {
            joined(name, weight): parameter.shape
            for name, layer in model.named_modules(remove_duplicate=False)
            if (kind := any_kind_of(layer))
            for weight, parameter in layer.named_parameters(recurse=False)
            if weight in kind.weight_names(layer)
        }
        # The weights that transformers has not read yet, and those that no file has filled.
        self._unread, self._new = set(self._shapes), set(self._shapes)
        # For each weight of a layer that need not wait, all of that layer's weights.
        self._early: dict[str, dict[str, PlannedMatrix]] = {}
        self._planned: dict[str, PlannedMatrix] = {}
        # Layers such as attention must stay closed, to take their weights by their names.
        with rollback_on_error(model, always=True):
            jobs = plan(model, self._selection, {}, usual=self._options.container.usual).jobs
            # Which weights are really tied is known only once they are loaded.
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            for job in jobs:
                own = {_parameter_name(planned): planned for planned in job.matrices}
                self._planned |= own
                is_alone = len(job.layers) == 1 and not own.keys() & tied
                if is_alone and not (self._options.has_batches or job.matrices[0].recipe._static):
                    self._early |= dict.fromkeys(own, own)
        float_bytes = sum(planned.float_bytes for planned in self._planned.values())
        self._waits_on_disk = self._options.has_batches and float_bytes > room_for_weights()

    def element_size(self, name: str, weight: Tensor) -> float:
        """Returns the bytes that each element of a parameter will take once the model is loaded."""
        # Calibration runs the float model, so all of that has to fit.
        if self._options.has_batches or name not in self._planned:
            return weight.element_size()
        planned = self._planned[name]
        size = planned.slot.size
        return stored_bytes(size, weight.dtype, planned.recipe.weights) / max(math.prod(size), 1)

    def use_device_map(self, device_map: DeviceMap) -> None:
        self._device_map = device_map

    def wants(self, name: str) -> bool:
        return name in self._unread

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Is called by transformers with weights that it has read, and returns those to keep."""
        for name in input_dict.keys() & self._unread:
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            # Once we no longer want it, transformers deals with a weight of the wrong shape.
            self._unread.remove(name)
            if weight.shape != self._shapes[name]:
                continue
            self._new.remove(name)
            own = self._early.pop(name, {})
            weights = {n: weight if n == name else p.slot.weight for n, p in own.items()}
            is_whole = not own.keys() & self._new and not any(w.is_meta for w in weights.values())
            if own and is_whole and not self._device_map.is_on_disk(name):
                self._quantize(own, weights)
                kwargs["missing_keys"].discard(name)
                del input_dict[name]
            elif self._waits_on_disk and weight.is_cpu and not is_mapped(weight):
                input_dict[name] = self._moved_to_disk(weight)
        return input_dict

    def _moved_to_disk(self, weight: Tensor) -> Tensor:
        release_freed_memory()
        try:
            return on_disk(weight)
        except OSError as error:
            self._waits_on_disk = False
            warnings.warn(
                f"torchq: this model may be too large for memory, and its float weights can't wait "
                f"in temporary files ({error}); set TMPDIR to a folder with room for them",
                stacklevel=1,
            )
            return weight

    def _quantize(self, own: dict[str, PlannedMatrix], weights: dict[str, Tensor]) -> None:
        # This frees the weight before, which transformers has let go of since.
        release_freed_memory()
        matrices: dict[Slot, QuantizedWeight] = {}
        for name, planned in own.items():
            check_weight(planned.label, weights[name])
            matrices |= quantize_matrix(planned, weights[name])
        adopt_quantized_weights(planned.slot.layer, matrices)
        for planned in own.values():
            if self._device_map.is_offloaded(planned.label):
                hide_matrix(planned.slot)
                self._offloaded.append((planned.label, planned.slot))

    def finish(self, model: Module) -> None:
        """Quantizes the rest, once transformers has loaded and dispatched the model."""
        offloading.index(model)
        folder = offloading.folder_of(model)
        for name, slot in self._offloaded:
            setattr(slot.layer, slot.attributes.matrix, slot.matrix)
            self._device_map.place(slot.matrix, name, folder)
        new = (name.rpartition(".")[0] for name in self._new_weights(model))
        kept = dict.fromkeys(map(model.get_submodule, new), _NOT_IN_CHECKPOINT)
        quantize_layers(
            model, self._selection, self._options, progress=True, kept=kept, is_loading=True
        )

    def _new_weights(self, model: Module) -> list[str]:
        """Lists the weights that no file gave, under their own name or that of a tied one."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        read = {parameter for name, parameter in parameters.items() if name not in self._new}
        return [name for name, parameter in parameters.items() if parameter not in read]


def _parameter_name(planned: PlannedMatrix) -> str:
    """Undoes `Slot.label`, in which a layer's name stands for its `weight`."""
    return joined(planned.label, "weight") if planned.slot.name == "weight" else planned.label

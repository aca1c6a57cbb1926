"""Quantizes a float checkpoint while `from_pretrained` reads it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.weights import quantize_weights
from torchq._models.memory import release_freed_memory
from torchq._models.modules import joined, rollback_on_error
from torchq._models.offloading import Offloading
from torchq._models.plan import PlannedMatrix, plan
from torchq._models.quantizing import check_weight, quantize_layers, quantize_matrix
from torchq._models.rewriting import adopt_quantized_weights
from torchq._models.selection import Selection
from torchq._models.slots import Slot
from torchq._recipes import Weights
from torchq.nn._kinds import any_kind_of
from torchq.transformers._device_map import DeviceMap, hide_matrix
from torchq.transformers._internals import ConversionOps

_NOT_IN_CHECKPOINT = "the checkpoint has no weights for it, so it is still to be trained"


class FloatLoading(ConversionOps):
    """Quantizes most weights as each is read, so that the float model never has to fit.

    The rest wait until the model is whole: those that need calibration, may be tied, belong to a
    layer with several, or stay on disk.
    """

    def __init__(self, model: Any, request: dict[str, Any]) -> None:
        self._selection = Selection(request["recipe"], request["skip"], request["overrides"])
        self._batches = request["calibration"] or []
        self._device_map = DeviceMap(None)
        self._offloaded: dict[str, Slot] = {}
        # The shape of each weight that transformers has not read yet.
        self._unread = {
            joined(name, weight): parameter.shape
            for name, layer in model.named_modules(remove_duplicate=False)
            if (kind := any_kind_of(layer))
            for weight, parameter in layer.named_parameters(recurse=False)
            if weight in kind.weight_names(layer)
        }
        # The weights that no file has given values of that shape.
        self._new = set(self._unread)
        self._early: dict[str, PlannedMatrix] = {}
        self._planned: dict[str, PlannedMatrix] = {}
        # Layers such as attention must stay closed, to take their weights by their names.
        with rollback_on_error(model, always=True):
            jobs = plan(model, self._selection, Offloading(model), kept={}).jobs
            # Which weights are really tied is known only once they are loaded.
            tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
            for job in [] if self._batches else jobs:
                for planned in job.matrices:
                    # A layer's name stands for its `weight`.
                    is_plain = planned.slot.name == "weight"
                    name = joined(planned.label, "weight") if is_plain else planned.label
                    self._planned[name] = planned
                    is_alone = len(job.layers) == len(job.matrices) == 1 and name not in tied
                    if is_alone and not planned.recipe._static:
                        self._early[name] = planned

    def element_size(self, name: str, weight: Tensor) -> float:
        """Returns the bytes that each element of a parameter will take once the model is loaded."""
        if name not in self._planned:
            return weight.element_size()
        planned = self._planned[name]
        return _quantized_size(planned.slot.size, weight.dtype, planned.recipe.weights)

    def use_device_map(self, device_map: DeviceMap) -> None:
        self._device_map = device_map

    def wants(self, name: str) -> bool:
        return name in self._unread

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Is called by transformers with weights that it has read, and returns those to keep."""
        for name in input_dict.keys() & self._unread.keys():
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            # Once we no longer want it, transformers deals with a weight of the wrong shape.
            if weight.shape != self._unread.pop(name):
                continue
            self._new.remove(name)
            if name in self._early and not self._device_map.is_on_disk(name):
                self._quantize(self._early.pop(name), weight)
                kwargs["missing_keys"].discard(name)
                del input_dict[name]
        return input_dict

    def _quantize(self, planned: PlannedMatrix, weight: Tensor) -> None:
        # This frees the weight before, which transformers has let go of since.
        release_freed_memory()
        check_weight(planned.label, weight)
        adopt_quantized_weights(planned.slot.layer, quantize_matrix(planned, weight))
        if self._device_map.is_offloaded(planned.label):
            hide_matrix(planned.slot)
            self._offloaded[planned.label] = planned.slot

    def finish(self, model: Module) -> None:
        """Quantizes the rest, once transformers has loaded and dispatched the model."""
        offloading = Offloading(model)
        for name, slot in self._offloaded.items():
            setattr(slot.layer, slot.attributes.matrix, slot.matrix)
            self._device_map.place(slot.matrix, name, offloading)
        kept = dict.fromkeys(self._new_layers(model), _NOT_IN_CHECKPOINT)
        quantize_layers(model, self._selection, self._batches, progress=True, kept=kept)

    def _new_layers(self, model: Module) -> list[Module]:
        """Lists the layers with a weight that no file gave, to it or to a layer tied to it."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        read = {id(parameter) for name, parameter in parameters.items() if name not in self._new}
        new = (
            name for name in self._new if name in parameters and id(parameters[name]) not in read
        )
        return [model.get_submodule(name.rpartition(".")[0]) for name in new]


@functools.lru_cache
def _quantized_size(size: tuple[int, int], dtype: torch.dtype, weights: Weights) -> float:
    """Returns the bytes for each element of a quantized matrix, counting its parameters."""
    matrix = quantize_weights(torch.empty(size, dtype=dtype, device="meta"), weights)
    return matrix.nbytes / max(matrix.numel(), 1)

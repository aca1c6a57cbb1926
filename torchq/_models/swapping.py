"""Turns a layer of any kind into its quantized, prepared or floating form, in place."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._linear_op import InputScheme
from torchq._models import offloading, weight_norms
from torchq._models.modules import rollback_on_error
from torchq._models.obstacles import obstacle
from torchq._models.slots import Slot, slots_of
from torchq._torch_internals import parameter_table
from torchq.nn._kinds import compound_kind_of, kind_of
from torchq.nn._layers import PreparedLayer, change_class

# A buffer by which a prepared layer's state can be told from a float layer's.
ROUNDS_WEIGHTS = "rounds_weights"


class InputSchemes(NamedTuple):
    """How a layer rounds its inputs on each device."""

    cpu: InputScheme | None = None
    cuda: InputScheme | None = None

    @staticmethod
    def of(layer: Module) -> "InputSchemes":
        return InputSchemes(vars(layer).get("_cpu_input"), vars(layer).get("_cuda_input"))

    def give_to(self, layer: Any) -> None:
        layer._cpu_input, layer._cuda_input = self


class QuantizedWeight(NamedTuple):
    """What takes the place of one float weight. A layer's matrices share their input schemes."""

    matrix: nn.Matrix
    inputs: InputSchemes = InputSchemes()
    input_scale: Tensor | float | None = None
    input_zero_point: Tensor | int | None = None
    input_order: Tensor | None = None


class Quantizers(NamedTuple):
    """What rounds one weight during training, and its input if that has a static range."""

    weight: nn.FakeQuantize
    inputs: InputSchemes
    static_input: nn.FakeQuantize | None


def adopt_quantized_weights(layer: Module, weights: Mapping[Slot, QuantizedWeight]) -> None:
    """Replaces the weights of a floating, prepared or quantized layer with stored matrices."""
    slots = slots_of(layer)
    kind = slots[0].kind
    if isinstance(layer, PreparedLayer):
        _remove_quantizers(slots)
    _remove(layer, [slot.name for slot in slots if slot.name in parameter_table(layer)])
    change_class(layer, kind.class_for(layer, kind.quantized_class))
    for slot in slots:
        matrix, inputs, scale, zero_point, order = weights[slot]
        setattr(layer, slot.attributes.matrix, matrix.train(layer.training))
        if kind.rounds_inputs:
            inputs.give_to(layer)
            scale = None if scale is None else matrix._as_input_scale(scale)
            layer.register_buffer(slot.attributes.input_scale, scale)
        if kind.has_input_zero_point:
            if zero_point is not None:
                zero_point = (
                    torch.as_tensor(zero_point)
                    .reshape(())
                    .to(matrix.codes.device, torch.int64, copy=True)
                )
            layer.register_buffer(slot.attributes.input_zero_point, zero_point)
        if kind.reorders_inputs:
            _remove(layer, [slot.attributes.input_order])
        if order is not None:
            order = order.to(matrix.codes.device, copy=True)
            layer.register_buffer(slot.attributes.input_order, order)
    kind.finish_quantizing(layer)


def quantized_weights_of(layer: Module) -> dict[Slot, QuantizedWeight]:
    """Returns what `adopt_quantized_weights` gave the layer."""
    inputs = InputSchemes.of(layer)
    return {
        s: QuantizedWeight(s.matrix, inputs, s.input_scale, s.input_zero_point, s.input_order)
        for s in slots_of(layer)
    }


def attach_quantizers(layer: Module, quantizers: Mapping[Slot, Quantizers]) -> None:
    """Makes a floating layer round its weights, and perhaps its inputs, in each call."""
    slots = slots_of(layer)
    kind = slots[0].kind
    change_class(layer, kind.class_for(layer, kind.prepared_class))
    for slot in slots:
        for_weight, inputs, for_input = quantizers[slot]
        setattr(layer, slot.attributes.weight_quantizer, for_weight)
        if kind.rounds_inputs:
            inputs.give_to(layer)
            setattr(layer, slot.attributes.input_quantizer, for_input)
    kind.finish_preparing(layer)


def restore_float_weights(layer: Module, weights: Mapping[Slot, Parameter]) -> None:
    """Makes a quantized or prepared layer a float one, with these parameters as its weights."""
    slots = slots_of(layer)
    kind = slots[0].kind
    if isinstance(layer, PreparedLayer):
        _remove_quantizers(slots)
    change_class(layer, kind.float_class_of(layer))
    _remove(layer, ["_cpu_input", "_cuda_input", *kind.quantized_attributes])
    for slot in slots:
        _remove(layer, slot.attributes.of_a_quantized_layer)
    place_parameters(layer, {slot.name: weights[slot] for slot in slots})
    kind.finish_restoring(layer)


def place_parameters(layer: Module, weights: Mapping[str, Parameter]) -> None:
    """Puts weights among a layer's parameters, where the float layer has them."""
    table = parameter_table(layer)
    members = table | dict(weights)
    first = [name for name in slots_of(layer)[0].kind.parameter_order(layer) if name in members]
    table.clear()
    table.update({name: members[name] for name in first} | members)


def fold_weight_norms(layers: Iterable[Module]) -> None:
    """Folds the weight norms of those of the layers that nothing else keeps floating."""
    for layer in layers:
        if kind_of(layer) and weight_norms.norms_of(layer):
            with offloading.reading([layer]), rollback_on_error(layer, always=True):
                weight_norms.fold(layer)
                is_free = obstacle(layer) is None
            if is_free:
                with offloading.editing([layer]):
                    weight_norms.fold(layer)


def can_open(layer: Module) -> bool:
    return compound_kind_of(layer) is not None and obstacle(layer) is None


def is_opened(layer: Module) -> bool:
    kind = compound_kind_of(layer)
    return kind is not None and isinstance(layer, kind.opened_class)


def open_layers(layers: Iterable[Module]) -> None:
    """Opens those of the layers that can be opened."""
    for layer in layers:
        if (kind := compound_kind_of(layer)) and can_open(layer):
            with offloading.editing([layer]):
                kind.open(layer)


def close_layers(layers: Iterable[Module]) -> None:
    """Closes those of the layers that were opened, and whose children are floating again."""
    for layer in layers:
        if (kind := compound_kind_of(layer)) and is_opened(layer) and not offloading.holds(layer):
            with offloading.editing([layer]):
                kind.close(layer)


def _remove_quantizers(slots: list[Slot]) -> None:
    _remove(slots[0].layer, [ROUNDS_WEIGHTS, *slots[0].kind.training_attributes])
    for slot in slots:
        _remove(slot.layer, [slot.attributes.weight_quantizer, slot.attributes.input_quantizer])


def _remove(layer: Module, names: Iterable[str]) -> None:
    for name in names:
        if hasattr(layer, name):
            delattr(layer, name)

"""Reaches the matrices of a layer of any kind, whether it is floating, prepared or quantized."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._models.modules import joined
from torchq._qtypes import find_qtype
from torchq._torch_internals import parameter_table
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.kind import LayerKind
from torchq.nn._layers import Attributes, QuantizedLayer


@dataclass(frozen=True)
class Slot:
    """The place of one matrix in one layer. It keeps no weight alive.

    Attributes:
        name: The name of the float parameter that has this place, or had it.
    """

    layer: Any
    kind: LayerKind
    name: str

    @property
    def attributes(self) -> Attributes:
        return Attributes.of(self.name)

    @property
    def weight(self) -> Tensor:
        """The parameter of a floating or prepared layer."""
        parameter = parameter_table(self.layer).get(self.name)
        return getattr(self.layer, self.name) if parameter is None else parameter  # type: ignore[no-any-return]

    @property
    def matrix(self) -> nn.Matrix:
        """The stored matrix of a quantized layer."""
        return getattr(self.layer, self.attributes.matrix)  # type: ignore[no-any-return]

    @property
    def input_scale(self) -> Tensor | None:
        return getattr(self.layer, self.attributes.input_scale, None)

    @property
    def input_zero_point(self) -> Tensor | None:
        return getattr(self.layer, self.attributes.input_zero_point, None)

    @property
    def input_order(self) -> Tensor | None:
        return getattr(self.layer, self.attributes.input_order, None)

    def decoded_weight(self) -> Tensor:
        """Returns what the float layer's parameter would be, given a quantized layer."""
        values, order = self.matrix.values(), self.input_order
        values = values if order is None else values[:, order.argsort()]
        return self.kind.as_weight(self.layer, self.name, values)

    @property
    def size(self) -> tuple[int, int]:
        """The rows and columns of the matrix."""
        if isinstance(self.layer, QuantizedLayer):
            return self.matrix.rows, self.matrix.columns
        rows, columns = self.as_matrix(self.weight.to("meta")).shape
        return rows, columns

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.kind.stored_shape(self.layer, self.name, *self.size)

    def as_matrix(self, weight: Tensor | None = None) -> Tensor:
        """Arranges the float weight, or one that stands in for it, with a row for each output."""
        weight = self.weight if weight is None else weight
        return self.kind.as_matrix(self.layer, self.name, weight.detach())

    def label(self, layer_name: str) -> str:
        """Names the matrix in messages and checkpoints. A layer's name stands for its `weight`."""
        return layer_name if self.name == "weight" else joined(layer_name, self.name)


def slots_of(layer: Module) -> list[Slot]:
    """Lists the layer's matrices. A module of no kind has none."""
    kind = kind_of(layer)
    return [] if kind is None else [Slot(layer, kind, name) for name in kind.weight_names(layer)]


def refuse_rotated(model: Module, format: str, recipe: str) -> None:
    """Raises an error if the model has weights that no other program could read."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Matrix) and find_qtype(module.qtype).is_rotated:
            layer = name.rpartition(".")[0] or "this layer"
            raise ValueError(
                f"torchq: {format} can't hold {layer!r}, which is {module.qtype}; quantize the "
                f"float model with a recipe such as {recipe!r}"
            )


def quantized_layers(model: Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLayer)}

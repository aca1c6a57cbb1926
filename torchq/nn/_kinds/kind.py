"""The record that describes a kind of layer. It is all that the code for models knows of one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchq._linear_op import InputScheme
from torchq._recipes import Activations, Recipe, Weights, input_scheme_of
from torchq.nn._combining import combined, own_class_of
from torchq.nn._wrappers import added_members, wraps_forward


@dataclass(frozen=True)
class Call:
    """One call of a float layer, as calibration saw it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    # What the kind has worked out about this call, for all of the layer's matrices.
    findings: dict[str, Tensor] = field(default_factory=dict)

    @property
    def input(self) -> Any:
        """The first argument, whether it was given by position or by name."""
        return (*self.args, *self.kwargs.values())[0]

    def argument(self, position: int, name: str) -> Any:
        """Returns an argument however it was given, or None if it wasn't."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


class ModuleKind:
    """What the two sorts of record below have in common."""

    float_class: type[Module]

    def covers(self, layer_class: type) -> bool:
        """Returns whether this very class, and not just a base of it, belongs to the kind."""
        raise NotImplementedError

    def base_of(self, layer: Module) -> type[Module]:
        """Returns the float class that the kind knows, of which the layer's may be a subclass."""
        return self.float_class

    def weight_names(self, layer: Any) -> list[str]:
        """Returns the names of the float layer's parameters that are to be quantized."""
        return ["weight"]

    def obstacle(self, layer: Any) -> str | None:
        """Returns a reason, particular to this kind, why the float layer can't be quantized."""
        return None


class LayerKind(ModuleKind):
    """A layer that computes with one or more matrices.

    The defaults describe a layer with one `weight`, whose rows are multiplied by its input's rows.
    A method that takes a `name` is asked about each of `weight_names`.
    """

    quantized_class: type[Module]
    prepared_class: type[Module]

    # Whether the layer rounds its inputs as the recipe's activations say.
    rounds_inputs = False
    # Whether it can do so by a calibrated scale. If not, it chooses scales in each call.
    takes_static_scales = True
    # Whether a static scale comes with a zero point, for codes from 0 to 255.
    has_input_zero_point = False
    # Whether its columns may be stored in another order, which it then puts its inputs in.
    reorders_inputs = False
    # Whether its matrices may be of the rotated types or the k-quants.
    takes_every_qtype = False
    # Whether it looks rows up, and so is stored as the recipe's embeddings are.
    is_table = False
    # Whether `convert` can fold into it a batch norm that follows it.
    folds_batch_norm = False
    # Whether `input_rows` reads the layer's weights, which may have been offloaded.
    calibrates_with_weights = False
    # Whether it treats each position of a sequence alone, and `input_rows` needs no output.
    is_positionwise = False
    # Whether ONNX export translates the layer's ops. If not, it writes the float layer instead.
    has_onnx_form = True
    # The attributes that a checkpoint records, since they may differ from the architecture's.
    stored_settings: tuple[str, ...] = ()
    # What `finish_quantizing` adds to a layer, for `dequantize_model` to remove.
    quantized_attributes: tuple[str, ...] = ()
    # What `finish_preparing` adds to a layer, for `convert` to remove.
    training_attributes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The name by which checkpoints know the kind."""
        return self.quantized_class.__name__

    def covers(self, layer_class: type) -> bool:
        return layer_class in (self.float_class, self.quantized_class, self.prepared_class)

    def float_class_of(self, layer: Module) -> type[Module]:
        """Returns the class that a quantized or prepared layer has when it is floating again."""
        return own_class_of(layer) or self.float_class

    def class_for(self, layer: Module, ours: type[Module]) -> type[Module]:
        """Returns the class that the layer takes to become quantized or prepared, given ours."""
        own = own_class_of(layer) or type(layer)
        if self.covers(own) or not added_members(own, self.float_class):
            return ours
        return combined(own, ours, ours_first=not wraps_forward(own, self.float_class))

    def parameter_order(self, layer: Any) -> list[str]:
        """Lists the float layer's first parameters, since optimizers go by their order."""
        return self.weight_names(layer)

    def as_matrix(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        """Arranges a float weight with a row for each output."""
        return weight

    def as_weight(self, layer: Any, name: str, matrix: Tensor) -> Tensor:
        """Undoes `as_matrix`."""
        return matrix

    def stored_shape(self, layer: Any, name: str, rows: int, columns: int) -> tuple[int, ...]:
        """Returns the shape, outputs first, by which a checkpoint tells this layer from another."""
        return rows, columns

    def choose_weights(self, weights: Weights, columns: int) -> Weights:
        """Returns how to store a matrix with this many columns, given the recipe's choice."""
        return weights

    def choose_activations(self, layer: Any, recipe: Recipe) -> Recipe:
        """Returns the recipe, less any activations that this layer would gain nothing from."""
        return recipe

    def input_scheme(self, activations: Activations, *, is_static: bool) -> InputScheme | None:
        """Returns how a layer of this kind carries out the activations that it has chosen."""
        return input_scheme_of(activations, is_static=is_static)

    def has_input_rows(self, layer: Any) -> bool:
        """Returns whether all rows of a band meet the same inputs, as calibration assumes."""
        return not self.is_table

    def channel_dim(self, layer: Any) -> int | None:
        """Returns the output's dimension that the matrix's rows make, or a table's columns.

        It counts from the end. It is None unless the output is just that, plus any `bias`.
        """
        return None

    def bands(self, layer: Any) -> int:
        """Returns how many equal bands of rows a matrix has, each with inputs of its own."""
        return 1

    def rows_by_band(self, layer: Any, name: str, call: Call) -> Iterator[tuple[int, Tensor]]:
        """Yields what `input_rows` does, each time with the number of the band that met them."""
        return ((0, rows) for rows in self.input_rows(layer, name, call))

    def input_rows(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        """Yields the rows that the matrix was multiplied by in this call, some at a time."""
        yield call.input.reshape(call.input.shape[:-1].numel(), call.input.shape[-1])

    def rounded_values(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        """Yields the values that a static scale would have rounded in this call."""
        return self.input_rows(layer, name, call)

    def summarize_call(self, layer: Any, call: Call, summary: Tensor | None) -> Tensor | None:
        """Adds a call to whatever else a layer with a static input needs to know of them all."""
        return None

    def keep_summary(self, layer: Any, summary: Tensor) -> None:
        """Gives the last such summary to the layer, once it is quantized."""

    def finish_quantizing(self, layer: Any) -> None:
        """Sets anything else that the quantized class needs, once the layer has its matrices."""

    def finish_preparing(self, layer: Any) -> None:
        """Sets anything else that the prepared class needs, once the layer has its quantizers."""

    def finish_restoring(self, layer: Any) -> None:
        """Sets anything else that the float class needs, once the layer has its weights back."""

    def suit_to_onnx(self, layer: Any) -> None:
        """Readies the float layer that stands in where there is no ONNX form, or refuses it."""


class CompoundKind(ModuleKind):
    """A layer that is quantized by moving its weights into child layers of other kinds."""

    opened_class: type[Module]
    # What a report says of the parameters that stay in the opened layer itself.
    remainder_note: str

    def covers(self, layer_class: type) -> bool:
        return layer_class in (self.float_class, self.opened_class)

    def open(self, layer: Any) -> None:
        """Gives each weight a float layer of its own, in place. The results stay the same."""
        raise NotImplementedError

    def close(self, layer: Any) -> None:
        """Undoes `open`, unless a child is no longer a plain float layer."""
        raise NotImplementedError

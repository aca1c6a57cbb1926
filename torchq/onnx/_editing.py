"""Adds nodes to an exported graph, and takes layers' places with them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from torch import Tensor

from torchq.onnx._records import RECORD, Convolution, Product, constant_of


class Editor:
    """It appends nodes in any order, so `drop_unused` must come last."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self._numbers = model.graph, count()
        self._replacements: dict[ir.Value, ir.Value] = {}
        self._exported = {value.name: value for node in self.graph for value in node.outputs}
        # A node that reads a value only for its type would hide that it has one real reader.
        for node in [node for node in self.graph if node.op_type == "CastLike"]:
            if (like := node.inputs[1]) is not None and like.dtype is not None:
                self.replace(node.outputs[0], self.node("Cast", node.inputs[0], to=int(like.dtype)))
        self.drop_unused()

    def layers(self) -> Iterator[tuple[ir.Value, Any]]:
        """Yields each layer's result and record, in order, if all but its input is constant."""
        for value in [value for node in self.graph for value in node.outputs]:
            record = value.meta.get(RECORD)
            if isinstance(record, Product) and record.is_constant:
                yield value, replace(record, x=self.current(record.x))

    def current(self, value: ir.Value) -> ir.Value:
        """Returns whatever has taken a value's place."""
        # The exporter remakes the results of the functions that it inlines, under the same names.
        if value not in self._replacements:
            value = self._exported.get(value.name, value)
        while value in self._replacements:
            value = self._replacements[value]
        return value

    def constant(self, values: Any, dtype: torch.dtype | None = None) -> ir.Value:
        array = torch.as_tensor(values, dtype=dtype, device="cpu").contiguous().numpy()
        tensor = ir.tensor(array, name=self._name("constant"))
        value = ir.Value(
            name=tensor.name,
            shape=ir.Shape(array.shape),
            type=ir.TensorType(tensor.dtype),
            const_value=tensor,
        )
        self.graph.register_initializer(value)
        return value

    def nodes(self, op_type: str, *inputs: Any, outputs: int, **attributes: Any) -> list[ir.Value]:
        """Adds a node. Tensors become initializers, and "domain::Op" is in another domain."""
        domain, _, op_type = op_type.rpartition("::")
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        values = [self.constant(x) if isinstance(x, Tensor) else x for x in inputs]
        node = ir.node(
            op_type,
            values,
            attributes,
            domain=domain,
            num_outputs=outputs,
            name=self._name(op_type),
        )
        for value in node.outputs:
            value.name = self._name("value")
        self.graph.append(node)
        return list(node.outputs)

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.nodes(op_type, *inputs, outputs=1, **attributes)[0]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Gives the new value the old one's readers, name and type."""
        new.type, new.shape, self._replacements[old] = old.type, old.shape, new
        new.name, old.name = old.name, self._name("replaced")
        for node, index in list(old.uses()):
            node.replace_input_with(index, new)
        for index, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[index] = new

    def drop_unused(self) -> None:
        """Also sorts the nodes, and keeps the initializers that records may still need."""
        self.graph.sort()
        for node in reversed(self.graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                self.graph.remove(node, safe=True)

    def _name(self, kind: str) -> str:
        return f"torchq_{kind}_{next(self._numbers)}"


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = value.consumers()
    is_alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].op_type in op_types else None


class Filters(NamedTuple):
    """A convolution with any batch norm after it folded in.

    Attributes:
        result: The value that it gives, which is the norm's if there is one.
        factor, shift: What the norm did to each channel.
    """

    codes: Tensor
    scale: Tensor
    bias: Tensor
    result: ir.Value
    factor: Tensor
    shift: Tensor


def folded_filters(layer: Convolution, result: ir.Value) -> Filters:
    codes, scale = layer.int8_rows()
    factor, shift = torch.ones_like(scale), torch.zeros_like(scale)
    norm: Any = only_reader(result, "BatchNormalization")
    parts: list[Any] = [] if norm is None else list(map(constant_of, norm.inputs[1:]))
    if (
        parts
        and all(part is not None for part in parts)
        and not norm.attributes.get_int("training_mode", 0)
    ):
        weight, offset, mean, variance = (part.float() for part in parts)
        factor = weight * (variance + norm.attributes.get_float("epsilon", 1e-5)).rsqrt()
        shift, result = offset - mean * factor, norm.outputs[0]
    bias = constant_of(layer.bias)
    bias = shift if bias is None else bias.float() * factor + shift
    # Runtimes want positive scales, so a negative factor mirrors the codes.
    codes = (codes.int() * factor.sign().int()[:, None]).clamp(max=127).to(torch.int8)
    scale = (scale * factor.abs()).clamp(min=torch.finfo(torch.float32).tiny)
    return Filters(codes, scale, bias, result, factor, shift)

"""Rewrites a captured graph as calls to programs, with the remaining ops between them."""

import operator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from torchq._fusion.capture import Capture
from torchq._fusion.cleaning import allow_other_strides
from torchq._fusion.layers import Matcher
from torchq._fusion.nodes import Constants, was_contiguous
from torchq._fusion.programs import ProgramPlan
from torchq._fusion.steps import Layer, Step
from torchq._fusion.weights import PackedWeights
from torchq._torch_internals import OpOverload

aten = torch.ops.aten

_READS_STRIDES = aten.as_strided, aten.view, aten.view_as_complex, aten.sym_stride


class Lowered:
    """Computes the leaves of a call's result from the call's tensors.

    Attributes:
        programs: The steps of each program.
        remaining: The ops that are left to torch.
        state: The model's tensors that those read.
    """

    def __init__(self, capture: Capture, packed: PackedWeights) -> None:
        graph = capture.module.graph
        allow_other_strides(graph)
        graph.eliminate_dead_code()
        layers = Matcher(Constants(capture.state, packed.check_readable), packed).layers(graph)
        writer = _Writer(capture, layers)
        self.programs: list[list[Step]] = writer.programs
        self.state = [packed.check_readable(tensor) for tensor in writer.state]
        self.remaining = [n.target for n in writer.graph.nodes if isinstance(n.target, OpOverload)]
        # The generated function reads only attributes, and a module's own lookup of them is slow.
        self._attributes = SimpleNamespace(**writer.attributes)
        code = writer.graph.python_code("self")
        exec(compile(code.src, "<torchq.fuse>", "exec"), code.globals)
        self._forward = code.globals["forward"]

    def __call__(self, tensors: list[Tensor]) -> Any:
        return self._forward(self._attributes, *tensors)


class _Writer:
    """Writes the new graph. A program takes layers until some other op needs one of its results.

    An op that doesn't is written at once, and so runs before the program that it stood within.
    """

    def __init__(self, capture: Capture, layers: list[Layer]) -> None:
        self.graph, self._capture = fx.Graph(), capture
        self.attributes: dict[str, Any] = {}
        self.programs: list[list[Step]] = []
        self.state: list[Any] = []
        self._copies: dict[fx.Node, fx.Node] = {}
        self._pending: dict[fx.Node, Layer] = {}
        self._layers = {layer.result: layer for layer in layers}
        self._readers = self._find_readers()
        self._keeps_strides = any(map(_may_read_strides, self._readers))

        for node in capture.module.graph.nodes:
            if node.op == "placeholder" and node not in capture.state:
                self._copies[node] = self.graph.placeholder(node.name)
        for node in capture.module.graph.nodes:
            if node in self._readers and node not in self._copies:
                self._write(node)

    def _find_readers(self) -> dict[fx.Node, list[fx.Node]]:
        """Lists who will read each node that is still needed, once the layers replace theirs."""
        readers: dict[fx.Node, list[fx.Node]] = {}
        replaced = {node for layer in self._layers.values() for node in layer.nodes}
        for node in reversed(self._capture.module.graph.nodes):
            has_effect = node.op != "placeholder" and node not in replaced and node.is_impure()
            if node in readers or has_effect:
                readers.setdefault(node, [])
                layer = self._layers.get(node)
                for operand in layer.operands if layer else node.all_input_nodes:
                    readers.setdefault(operand, []).append(node)
        return readers

    def _write(self, node: fx.Node) -> None:
        if layer := self._layers.get(node):
            earlier = [self._pending[each] for each in layer.operands if each in self._pending]
            if any(each.is_image != layer.is_image for each in earlier):
                self._end_program()
            self._pending[node] = layer
        elif node in self._capture.state:
            self.state.append(tensor := self._capture.state[node])
            self._copies[node] = self._attribute(tensor)
        elif node.op == "get_attr":
            self._copies[node] = self._attribute(
                operator.attrgetter(str(node.target))(self._capture.module)
            )
        else:
            if any(each in self._pending for each in node.all_input_nodes):
                self._end_program()
            if node.op == "output":
                self.graph.output(fx.node.map_arg(node.args[0], self._as_traced))
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._copies.__getitem__)
                self._copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)

    def _end_program(self) -> None:
        pending, self._pending = self._pending, {}
        outputs = [node for node in pending if not pending.keys() >= set(self._readers[node])]
        plan = ProgramPlan(list(pending.values()), outputs)
        self.programs.append(plan.steps)
        inputs = [self._copies[node] for node, _ in plan.inputs]
        results = self.graph.call_method("run", (self._attribute(plan.build()), inputs))
        for position, node in enumerate(outputs):
            self._copies[node] = self.graph.call_function(operator.getitem, (results, position))
            if self._keeps_strides:
                self._copies[node] = self._as_traced(node)

    def _as_traced(self, node: fx.Node) -> fx.Node:
        """Gives a value the layout that it had in the model, if that was a usual one."""
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or value.ndim < 3 or value.layout != torch.strided:
            return self._copies[node]
        if was_contiguous(value):
            return self.graph.call_method("contiguous", (self._copies[node],))
        return self._copies[node]

    def _attribute(self, value: Any) -> fx.Node:
        name = f"held_{len(self.attributes)}"
        self.attributes[name] = value
        return self.graph.create_node("get_attr", name)


def _may_read_strides(node: Any) -> bool:
    """Another library's op, or a graph within an op, may rely on the traced layout."""
    if isinstance(node.target, OpOverload):
        is_known = node.target.namespace in ("aten", "torchq")
        return not is_known or node.target.overloadpacket in _READS_STRIDES
    return bool(node.op == "get_attr")

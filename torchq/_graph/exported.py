"""Reads a program from `torch.export` as nodes, so that it takes the passes of a traced graph."""

import operator
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from torchq._graph import attention
from torchq._graph.einsum import matmul_operands
from torchq._graph.nodes import MismatchError, Node, TensorInfo, map_leaves

# The tracer's names, where they are not the op's own.
_NAMES = {"_softmax": "softmax", "_to_copy": "to", "convert_element_type": "to"}


class ExportedGraph:
    """An `attention.Walk` over a program that has been decomposed, and so writes to no tensor.

    A size that varies is the text of its expression. The `opaque` ops are never recognized.

    Attributes:
        names: Each node's name in the program.
    """

    def __init__(self, program: torch.export.ExportedProgram, opaque: Collection[Any]) -> None:
        self.names: dict[Node, str] = {}
        self.users: dict[Node, list[Node]] = {}
        self.product_dtypes = {torch.float32}
        self._values: dict[Node, Any] = {}
        self._constants: set[Node] = set()
        tensors = program.state_dict | program.constants
        specs = program.graph_signature.input_specs
        held = {spec.arg.name: tensors[spec.target] for spec in specs if spec.target in tensors}
        nodes: dict[fx.Node, Node] = {}
        for each in program.graph.nodes:
            args, kwargs = _arguments(each, nodes)
            op = "opaque" if each.target in opaque else _op_of(each)
            node = Node(op, each.target, args, kwargs, _example_of(each.meta.get("val")))
            if each.name in held:
                node.op, node.args = "constant", (held[each.name],)
            nodes[each], self.names[node], self.users[node] = node, each.name, []
            for source in node.inputs():
                self.users[source].append(node)
            is_random = torch.Tag.nondeterministic_seeded in getattr(each.target, "tags", ())
            is_pure = each.op == "call_function" and op != "opaque" and not is_random
            if each.name in held or (is_pure and self._constants.issuperset(node.inputs())):
                self._constants.add(node)

    def find_attention(self) -> dict[Node, attention.Attention]:
        """Leaves out any whose scores or weights have another use, and must be computed anyway."""
        for node in self.names:
            # torch has more ways to spell a call than any rule knows.
            with suppress(MismatchError, LookupError, TypeError, AttributeError):
                self._values[node] = self._follow(node)
        needed = {
            (scores.query, scores.key)
            for node, scores in self._values.items()
            if type(scores) is attention.Scores and not all(map(self.value, self.users[node]))
        }
        return {
            node: found
            for node, found in self._values.items()
            if type(found) is attention.Attention
            if (found.scores.query, found.scores.key) not in needed
        }

    def _follow(self, node: Node) -> Any:
        if node.op == "item_of":
            return self.value(node.args[0])[node.args[1]]
        if node.op == "einsum" and (operands := matmul_operands(node, Node)):
            node = Node("matmul", torch.matmul, operands, example=node.example)
        return attention.follow(self, node)

    def value(self, argument: Any) -> Any:
        return self._values.get(argument) if type(argument) is Node else None

    def shape(self, node: Node) -> list[Any]:
        return list(node.example.shape)

    def size(self, argument: Any) -> Any:
        return argument

    def number(self, argument: Any) -> Any:
        if type(argument) is not Node:
            return argument
        if argument not in self._constants or argument.example.shape not in ((), (1,)):
            raise MismatchError("it takes a variable where a number is usual")
        return self._evaluate(argument).item()

    def _evaluate(self, leaf: Any) -> Any:
        if type(leaf) is not Node:
            return leaf
        if leaf.op == "constant":
            return leaf.args[0]
        args, kwargs = map_leaves(self._evaluate, (leaf.args, leaf.kwargs))
        return leaf.function(*args, **kwargs)


def _arguments(node: fx.Node, nodes: dict[fx.Node, Node]) -> tuple[Any, dict[str, Any]]:
    """fx has lists and dicts of its own, which `map_leaves` would take for leaves."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(plain, value))
        return nodes[value] if type(value) is fx.Node else value

    return plain(node.args), {name: plain(value) for name, value in node.kwargs.items()}


def _op_of(node: fx.Node) -> str:
    if node.target is operator.getitem:
        return "item_of"
    if getattr(node.target, "namespace", None) not in ("aten", "prims"):
        return "opaque"
    name = str(node.target).split(".")[1]
    return _NAMES.get(name, name)


def _example_of(value: Any) -> TensorInfo | None:
    if not isinstance(value, Tensor):
        return None
    sizes = [str(size) for size in value.shape]
    shape: Any = tuple(int(size) if size.isdigit() else size for size in sizes)
    return TensorInfo(shape, value.dtype, is_plain=True, is_contiguous=False)

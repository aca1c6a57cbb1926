"""Products with a floating matrix that are not written as a linear layer, and `einsum`."""

from typing import Any

import torch

from torchq._graph.einsum import matmul_operands
from torchq._graph.nodes import Node
from torchq._runtime import steps
from torchq._runtime.lines import Line, UnsupportedError
from torchq._runtime.lowering import Constant, Lowering, rule
from torchq._runtime.rules.shaping import check_floating, on_a_view
from torchq._runtime.views import Operand, View, features


@rule("matmul")
@on_a_view
def _project(low: Lowering, node: Node, view: View) -> View | None:
    matrix = node.argument(1, "other")
    if type(low.value(matrix)) is not Constant or len(matrix.example.shape) != 2:
        return None
    check_floating(low, node)
    kind = steps.FloatLinear(low.floats(matrix).t().contiguous(), None)
    x = low.rows.dense(low.rows.as_kinds(view, "r" * (view.rank - 1) + "f"))
    dims = (*x.dims[:-1], features(len(kind.weight)))
    return low.step(kind, (x.buffer.rows,), [Operand(x.buffer)], dims)[0]


@rule("einsum")
def _einsum(low: Lowering, node: Node) -> Any:
    """Gives the rules for `matmul` what is one."""
    if all(type(low.value(each)) in (Line, Constant) for each in node.inputs()):
        return None
    if (operands := matmul_operands(node, low.call)) is None:
        raise UnsupportedError("its equation is no product over the last dimension")
    first, second = operands
    if not low.lines.are_equal(low.shape(first)[-1], low.shape(second)[-2]):
        raise UnsupportedError("it broadcasts the dimension that it sums")
    return low.value(low.call("matmul", torch.matmul, (first, second), node.example))

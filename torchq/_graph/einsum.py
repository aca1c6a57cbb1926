"""Recognizes an `einsum` that is a `matmul`, as attention's two products often are."""

import operator
import re
from collections.abc import Callable

from torchq._graph.nodes import Node, leaves_of

_EQUATION = re.compile(r"([\w.]*)(\w),([\w.]*)(\w)(\w)->\1(\w)")


def matmul_operands(node: Node, call: Callable[..., Node]) -> tuple[Node, Node] | None:
    """`call` makes a node, where one must be transposed. Only `einsum` broadcasts what it sums."""
    equation, *operands = leaves_of(node.args)
    match = _EQUATION.fullmatch(str(equation).replace(" ", ""))
    rows, summed, batch, *last, kept = match.groups() if match else [""] * 6
    letters = rows.replace("...", "") + summed + kept
    is_product = match and batch in ("", rows[:-1]) and set(last) == {summed, kept}
    if not is_product or len(set(letters)) != len(letters):
        return None
    first, second = operands
    if last[0] == kept:
        *leading, outputs, columns = second.example.shape
        example = second.example._replace(shape=(*leading, columns, outputs), is_contiguous=False)
        second = call("mT", operator.attrgetter("mT"), (second,), example=example)
    return first, second

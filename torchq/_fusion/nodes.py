"""Reads the nodes of a captured graph."""

import math
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from torchq._library import ops
from torchq._torch_internals import OpOverload, arguments_by_name

aten = torch.ops.aten

_COPIES = aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default


class NotConstantError(Exception):
    """Ends the attempt to match a pattern."""


class Constants:
    """Computes the nodes that depend on nothing but the model's own tensors."""

    def __init__(
        self, state: Mapping[fx.Node, Any], check_readable: Callable[[Tensor], Tensor]
    ) -> None:
        self.state, self._check_readable = state, check_readable
        self._nodes = set(state)
        for node in next(iter(state)).graph.nodes if state else ():
            is_op = isinstance(node.target, OpOverload) or node.target is operator.getitem
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            # A product's codes may have been packed, and then only a program can use them.
            is_product = node.target in (ops.linear.default, ops.convolution.default)
            if (
                is_op
                and not (is_random or is_product)
                and self._nodes.issuperset(node.all_input_nodes)
            ):
                self._nodes.add(node)

    def __contains__(self, argument: object) -> bool:
        return not isinstance(argument, fx.Node) or argument in self._nodes

    def of(self, argument: Any) -> Any:
        """Returns an argument with each node in it replaced by its value."""
        return fx.node.map_arg(argument, self._value)

    def _value(self, node: Any) -> Any:
        if node not in self._nodes:
            raise NotConstantError
        if node in self.state:
            return self._check_readable(self.state[node])
        return node.target(*self.of(node.args), **self.of(node.kwargs))


def arguments_of(node: Any) -> Any:
    """Returns a call's arguments as attributes, with their defaults filled in."""
    return SimpleNamespace(**arguments_by_name(node.target, node.args, node.kwargs))


def shape_of(node: fx.Node) -> list[Any]:
    return list(node.meta["val"].shape)


def is_plain_float(node: object) -> bool:
    """Returns whether the node gives what programs take: dense float32 on the CPU."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return (
        isinstance(value, Tensor)
        and not hasattr(value, "__tensor_flatten__")
        and (value.dtype, value.device.type, value.layout) == (torch.float32, "cpu", torch.strided)
        and value.ndim > 0
    )


def are_equal(first: list[Any], second: list[Any]) -> bool:
    """Returns whether two lists of sizes are equal in every call."""
    # This imports sympy, which `import torchq` should not wait for.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def was_contiguous(value: Tensor) -> bool:
    """Tells the layout in the example. `is_contiguous` would assume something new of the sizes."""
    strides = [math.prod(value.shape[d + 1 :]) for d in range(value.ndim)]
    triples = zip(value.shape, value.stride(), strides, strict=True)
    return all(
        example_size(size) == 1 or example_size(a) == example_size(b) for size, a, b in triples
    )


def example_size(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def known(size: Any) -> int | None:
    """Returns a size that is the same in every call."""
    example = example_size(size)
    return example if example is not None and are_equal([size], [example]) else None


def only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_copy(node: Any) -> bool:
    """Returns whether the node gives its first argument's values, in the same shape."""
    if node is not None and node.target is aten.reshape.default:
        return are_equal(shape_of(node), shape_of(node.args[0]))
    return node is not None and node.target in _COPIES

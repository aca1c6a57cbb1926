"""Turns writes to tensors into new values, which all their views then see."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import CaptureError, Node
from torchq._tensor.qtensor import QTensor
from torchq._torch_internals import shares_storage

AddNode = Callable[..., Node]
_OVERLAPPING_VIEWS = "expand", "expand_as", "broadcast_to", "unfold", "as_strided"


def share_memory(first: Tensor, second: Tensor) -> bool:
    """A QTensor or a sparse tensor has no memory of its own to ask about."""
    pair = first, second
    is_dense = all(each.layout == torch.strided and not isinstance(each, QTensor) for each in pair)
    return is_dense and shares_storage(*pair)


def are_equal(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


@dataclass(eq=False)
class Memory:
    """What a tensor and its views hold.

    Attributes:
        owner: None if it is the graph's to write.
        writes: Counts the changes to it that tracing has seen.
        reshaped: What ops such as `reshape` took and gave, whose layouts decide if this is shared.
    """

    contents: Node
    owner: str | None = None
    writes: int = 0
    reshaped: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Alias:
    """A tensor, as the `views` that lead to it from its memory's `contents`."""

    memory: Memory
    views: tuple[Node, ...]
    node: Node
    contents: Node  # as they were when `node` was made

    @staticmethod
    def fresh(node: Node, owner: str | None = None) -> "Alias":
        return Alias(Memory(node, owner), (), node, node)

    def viewed(self, views: tuple[Node, ...]) -> "Alias":
        return Alias(self.memory, self.views + views, views[-1], self.contents)

    def read(self, add: AddNode) -> Node:
        if self.contents is not self.memory.contents:
            self.node = self.contents = self.memory.contents
            for view in self.views:
                args = self.node, *view.args[1:]
                self.node = add(view.op, view.function, args, view.kwargs, view.example)
        return self.node

    def check_writable(self) -> None:
        if self.memory.owner is not None:
            raise CaptureError(f"it writes to {self.memory.owner}")
        if any(view.op in _OVERLAPPING_VIEWS for view in self.views):
            raise CaptureError("it writes to a view whose elements may overlap")

    def write(self, node: Node, add: AddNode) -> None:
        whole = self.memory.contents
        self.memory.writes += 1
        views = [view for view in self.views if view.op != "contiguous"]
        if not views:
            self.memory.contents = node
        elif len(views) == 1 and views[0].op == "getitem":
            args = whole, views[0].args[1], node
            self.memory.contents = add(
                "setitem", Copying(operator.setitem), args, {}, whole.example
            )
        else:
            calls = [(view.function, view.args[1:], view.kwargs) for view in views]
            self.memory.contents = add("write", _write, (whole, calls, node), {}, whole.example)
        self.node, self.contents = node, self.memory.contents


@dataclass(frozen=True)
class Copying:
    """Calls a function that writes to its first argument, on a copy, and returns the copy."""

    function: Callable[..., Any]

    def __call__(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = tensor.clone()
        self.function(copy, *args, **kwargs)
        return copy


def _write(whole: Tensor, views: list[Any], values: Tensor) -> Tensor:
    """Takes positions through the views, which works whether or not these would copy now."""
    positions = torch.arange(whole.numel()).view(whole.shape)
    for function, args, kwargs in views:
        positions = function(positions, *args, **kwargs)
    return whole.flatten().index_put((positions,), values).view(whole.shape)

"""Guards all that decides a tensor's strides, for a model whose result may depend on those.

The graph can't ask its own tensors, which it lays out as it likes. But the model's layouts follow
from those of its inputs, from which sizes are 1, and from whether each slice takes everything.
"""

import itertools
import re
from collections.abc import Iterator

from torch import Tensor

from torchq._graph.nodes import Node, TensorInfo

_ALWAYS_CONTIGUOUS = re.compile(r"(torchq\.)?(linear|embedding)|layer_norm|contiguous")
_SLICING = re.compile(r"getitem|item_of|select|narrow|sum_to_size")
_REARRANGING = re.compile(
    r"permute|transpose|swap\w+|move\w+|m?[tTH]|expand\w*|broadcast_to|unfold|diagonal|as_strided"
)


def layout_of(tensor: Tensor) -> int:
    """Hashes the order of the dimensions in memory, and which of them repeat or have gaps."""
    if tensor.is_contiguous():
        return 0
    parts, dense = [], 1
    for stride, size, dim in sorted(zip(tensor.stride(), tensor.shape, itertools.count())):
        parts.append((dim, min(size, 2), stride == 0, stride == dense))
        dense = stride * size if stride and size > 1 else dense
    return hash(tuple(parts))


def copy_with_strides(tensor: Tensor) -> Tensor:
    """`clone` would close the gaps in a slice, and fill in a broadcast."""
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    copy[once] = tensor.detach()[once]
    return copy


def ancestors(node: Node, seen: set[Node]) -> Iterator[Node]:
    """Yields the tensors that one takes its layout from, and itself, unless they have been seen."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        is_fixed = _ALWAYS_CONTIGUOUS.fullmatch(node.op) and "memory_format" not in node.kwargs
        if node not in seen and isinstance(node.example, tuple) and not is_fixed:
            seen.add(node)
            waiting += node.inputs()
            if type(node.example) is TensorInfo:
                yield node


def may_have_gaps(node: Node) -> bool:
    """Returns whether a tensor may be contiguous at some sizes, and not at others."""
    is_view = _SLICING.fullmatch(node.op) or _REARRANGING.fullmatch(node.op)
    return bool(is_view) or not node.example.is_contiguous


def sliced(node: Node) -> Node | None:
    """Returns the tensor that this one is a part of, if there is one."""
    if not _SLICING.fullmatch(node.op):
        return None
    whole = next(node.inputs())
    whole = next(whole.inputs(), whole) if node.op == "item_of" else whole
    return whole if type(whole.example) is TensorInfo else None

"""Removes from an exported graph whatever would only hide its patterns."""

from typing import Any

import torch
from torch import Tensor, fx

from torchq._torch_internals import (
    OpOverload,
    declares_a_view,
    shares_storage,
    tree_leaves,
    writes_to_an_argument,
)

aten = torch.ops.aten

_MADE_PURE = "torchq.made_pure"
_DROPOUTS = aten.dropout, aten.dropout_, aten.feature_dropout, aten.feature_dropout_
# A program's images have their channels last, so a view of one may need a copy.
_RESHAPES = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}


def simplify(graph: fx.Graph) -> None:
    """Drops idle dropouts and checks of dtypes, and makes in-place ops return a new tensor."""
    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if packet in _DROPOUTS and not (node.args[1] and node.args[2]):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif packet is aten._assert_tensor_metadata:
            graph.erase_node(node)
    for node in graph.nodes:
        if _writes(node) and (twin := _pure_twin(node)) and _is_only_reader_left(node):
            node.target, node.meta[_MADE_PURE] = twin, True


def allow_other_strides(graph: fx.Graph) -> None:
    """Lets views copy. That changes nothing in a graph that has no writes."""
    for node in graph.nodes:
        node.target = _RESHAPES.get(node.target, node.target)


def has_writes(module: fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return any(_writes(node) for graph in graphs for node in graph.nodes)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and writes_to_an_argument(node.target)


def _pure_twin(node: Any) -> OpOverload | None:
    """Finds `relu` for `relu_`, if it would give the same dtype."""
    namespace, name, overload = str(node.target).split(".")
    dtypes = {value.dtype for value in _tensors_of(node.all_input_nodes)}
    if namespace != "aten" or not name.endswith("_") or len(dtypes) != 1 or name == "copy_":
        return None
    if {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded} & set(node.target.tags):
        return None
    twin = getattr(getattr(aten, name[:-1], None), overload, None)
    return twin if dtypes.pop().is_floating_point else None


def _is_only_reader_left(node: Any) -> bool:
    """Returns whether nothing could notice that the node no longer writes to its first argument."""
    written = node.args[0]
    others = [user for user in written.users if user is not node]
    return all(map(_is_fresh, [written, *others])) and all(user < node for user in others)


def _is_fresh(node: fx.Node) -> bool:
    """Returns whether the result has memory of its own. Not every schema admits a view."""
    if not isinstance(node.target, OpOverload) or declares_a_view(node.target):
        return False
    results, arguments = _tensors_of([node]), _tensors_of(node.all_input_nodes)
    # An op that was in place until now was traced as returning its argument.
    is_shared = any(shares_storage(result, other) for result in results for other in arguments)
    return _MADE_PURE in node.meta or not is_shared


def _tensors_of(nodes: list[fx.Node]) -> list[Tensor]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return [value for value in values if isinstance(value, Tensor)]

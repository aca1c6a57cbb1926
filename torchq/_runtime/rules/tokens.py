"""The tokens of a model that generates, so that a loop needs no torch between its steps."""

from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import Node, TensorInfo, leaves_of, map_leaves
from torchq._library import ops
from torchq._runtime import steps
from torchq._runtime.chains import External
from torchq._runtime.lowering import FLOATS, Lowering, rule
from torchq._runtime.rules.layers import arguments_of, floating, stored_weights
from torchq._runtime.views import MOST_EXACT, Operand, View, features

# These keep the order of a tensor's elements.
REARRANGING = {"view", "reshape", "contiguous", "clone", "flatten", "squeeze", "unsqueeze"}
# With these a model replaces some tokens, such as those that stand for images.
_REPLACING = {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "invert", "where", "masked_fill"}


def _ancestors(node: Node) -> list[Node]:
    """Lists what the indices are made from, up to and with any node that does more than replace."""
    if node.op in REARRANGING:
        return [node, *_ancestors(node.args[0])]
    sources = node.inputs() if node.op in _REPLACING else ()
    return [node, *(each for source in sources for each in _ancestors(source))]


def _replacements(node: Any, vocabulary: Tensor) -> Any:
    """Returns the node's value for each token."""
    if type(node) is not Node:
        return node
    if node.op == "input":
        return vocabulary
    if node.op in REARRANGING:
        return _replacements(node.args[0], vocabulary)
    args, kwargs = map_leaves(lambda x: _replacements(x, vocabulary), (node.args, node.kwargs))
    return node.function(*args, **kwargs)


@rule("torchq.embedding", "embedding")
def _look_up(low: Lowering, node: Node) -> View | None:
    indices = node.argument(0, "indices")
    ancestors = _ancestors(indices)
    replacing = [each for each in ancestors if each.op in _REPLACING]
    tokens, *others = {each for each in ancestors if each.op not in REARRANGING | _REPLACING}
    if not low.generates or others or tokens.op != "input" or node.example.dtype not in FLOATS:
        return None
    # A later table of other indices has positions, and torch's error at its end is needed early.
    if low.memo.setdefault("tokens", tokens) is not tokens or any(
        each.example.shape != tokens.example.shape for each in replacing
    ):
        return None
    columns, codes = node.example.shape[-1], []
    if node.op == "embedding":
        if node.argument(3, "max_norm") is not None:
            return None
        table = weights = floating(low, node.argument(1, "weight"))
    else:
        call = arguments_of(low, node, ops.embedding)
        table, weights = stored_weights(low, call, columns)
        if not table.is_readable() or call.scale.example.dtype == torch.float64:
            return None
        codes = [id(low.constant(call.codes, copies=False))]
    named = (x + 1 for each in replacing for x in leaves_of(each.args) if type(x) is int)
    if (count := max([len(weights), *named])) > MOST_EXACT:
        return None
    replaced = _replacements(indices, torch.arange(count)).float() if replacing else None
    kind = steps.LookUp(table, len(weights), replaced, torch.ones(1, dtype=node.example.dtype))
    rows = tuple((size,) for size in low.shape(indices))
    given = low.rows.adopt(External(low.value(tokens), []), (*rows, features(1))).buffer
    dims = (*rows, features(columns))
    return low.step(kind, (given.rows,), [Operand(given)], dims, codes=codes)[0]


@rule("getitem")
def _some_tokens(low: Lowering, node: Node) -> View | None:
    """Has torch take them in float32, so that a prompt's last token is like a decoded one."""
    given, example = node.args[0], node.example
    if not low.generates or low.view(given) is None or type(example) is not TensorInfo:
        return None
    if example.dtype not in FLOATS[1:] or example.shape[2:] != given.example.shape[2:]:
        return None
    if len(example.shape) != 3 or node not in low.seeds:
        return None
    wide = low.call("float", Tensor.float, (given,), given.example._replace(dtype=torch.float32))
    arguments = wide, node.args[1]
    taken = low.call("getitem", node.function, arguments, example._replace(dtype=torch.float32))
    return low.tensor(taken, "rrf")

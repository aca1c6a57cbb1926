"""Recognizes attention, whether it is one call or is written out as products and a softmax.

A back end goes through its graph in order, and keeps what `follow` returns as each node's value.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from torchq._graph.nodes import CASTS, MismatchError, Node, TensorInfo

# A score that is replaced by this much or less has no weight, unless all of its row's are.
_HIDING = -1e4
# Adding a score to this changes nothing.
_ABSORBING = -1e30


class Walk(Protocol):
    """What a back end knows of the nodes so far. Its sizes may be variables."""

    users: dict[Node, list[Node]]
    product_dtypes: set[torch.dtype]

    def value(self, argument: Any) -> Any: ...

    def shape(self, node: Node) -> list[Any]: ...

    def size(self, argument: Any) -> Any: ...

    def number(self, argument: Any) -> Any:
        """Returns a number that holds for every call, or raises the back end's own error."""


@dataclass(frozen=True)
class Scores:
    """softcap * tanh(scale * query . key / softcap) + bias, which is computed only if need be.

    Attributes:
        bias: Is new nodes, which have no examples, over those of the graph.
        fill: The greatest number that has replaced any score.
        is_weights: Whether the softmax has been taken.
        has_extra: Whether the sinks are there as one more key.
    """

    query: Node
    key: Node
    shape: list[Any]
    scale: float = 1.0
    softcap: float = 0.0
    bias: Node | None = None
    fill: float = -math.inf
    sinks: Node | None = None
    is_weights: bool = False
    has_extra: bool = False

    @property
    def is_open(self) -> bool:
        """Whether an op on it can still become part of its scale, softcap or bias."""
        return not (self.is_weights or self.has_extra)

    @property
    def is_exact(self) -> bool:
        """Whether the bias gives the model's weights even to a query whose keys are all hidden."""
        return self.fill <= _ABSORBING or self.bias is None or 0.0 in self.bias.args[1:]

    def with_bias(self, function: Any, *args: Any, **changes: Any) -> "Scores":
        return replace(self, bias=Node(function.__name__, function, args), **changes)


@dataclass(frozen=True)
class Attention:
    """If it is written out its keys are transposed. If not, its bias is torch's `attn_mask`."""

    scores: Scores
    value: Node
    is_written_out: bool
    is_causal: bool = False


@dataclass(frozen=True)
class _GreatestScore:
    scores: Node
    shape: list[Any]


_Rule = Callable[[Walk, Node], Any]
RULES: dict[str, _Rule] = {}
PRODUCTS = "matmul", "bmm", "baddbmm"


def follow(walk: Walk, node: Node) -> Any:
    """Returns the part of attention that a node is, if any. A `MismatchError` says why not."""
    return RULES[node.op](walk, node) if node.op in RULES else None


def _rule(*ops: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def scores_of(walk: Walk, argument: Any) -> Scores | None:
    value = walk.value(argument)
    return value if type(value) is Scores else None


def _open_scores(walk: Walk, argument: Any, node: Node) -> Scores | None:
    """Returns an elementwise node's argument, if that is open scores that it doesn't broadcast."""
    scores = scores_of(walk, argument)
    is_usable = scores and scores.is_open and argument.example.shape == node.example.shape
    return scores if is_usable else None


@_rule("scaled_dot_product_attention")
def _one_call(walk: Walk, node: Node) -> Attention:
    query, key, value = (node.argument(*each) for each in enumerate(("query", "key", "value")))
    if walk.number(node.argument(4, "dropout_p", 0.0)):
        raise MismatchError("it applies dropout")
    if len({(len(x.example.shape), x.example.shape[:-3]) for x in (query, key, value)}) > 1:
        raise MismatchError("its keys or values are broadcast")
    scale = walk.number(node.kwargs.get("scale"))
    scores = Scores(
        query,
        key,
        [*walk.shape(query)[:-1], walk.shape(key)[-2]],
        query.example.shape[-1] ** -0.5 if scale is None else scale,
        bias=node.argument(3, "attn_mask"),
    )
    return Attention(scores, value, False, bool(node.argument(5, "is_causal", False)))


def factors_of(node: Node) -> tuple[Node, Node]:
    if node.op == "baddbmm":
        return node.argument(1, "batch1"), node.argument(2, "batch2")
    return node.argument(0, "input"), node.argument(1, "other" if node.op == "matmul" else "mat2")


@_rule(*PRODUCTS)
def _product(walk: Walk, node: Node) -> Scores | Attention:
    first, second = factors_of(node)
    leading, others = first.example.shape[:-2], second.example.shape[:-2]
    # Keys and values may be broadcast over only the last dimensions of the heads.
    differing = (d for d, (a, b) in enumerate(zip(leading, others, strict=False)) if a != b)
    same = next(differing, len(others))
    if not leading or len(leading) != len(others) or set(others[same:]) - {1}:
        raise MismatchError("it is no part of attention")
    if (scores := scores_of(walk, first)) is not None:
        if not scores.is_weights or scores.has_extra or node.op == "baddbmm":
            raise MismatchError("it is no part of attention")
        return Attention(scores, second, is_written_out=True)
    scores = Scores(first, second, [*walk.shape(first)[:-1], walk.shape(second)[-1]])
    if node.op != "baddbmm":
        return scores
    alpha, beta = (walk.number(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
    scores = replace(scores, scale=alpha)
    return scores.with_bias(operator.mul, _as_float(node.args[0]), beta) if beta else scores


def _as_float(node: Node) -> Node:
    return Node("float", Tensor.float, (node,))


def _operands(walk: Walk, node: Node) -> tuple[Scores, Any] | None:
    """Finds the scores among two arguments, and returns them with the other."""
    if len(node.args) == 2 and not node.kwargs:
        for mine, other in (node.args, node.args[::-1]):
            if scores := _open_scores(walk, mine, node):
                return scores, other
    return None


@_rule("mul", "rmul", "div", "truediv")
def _scale(walk: Walk, node: Node) -> Scores | None:
    if (found := _operands(walk, node)) is None or ("div" in node.op and found[1] is node.args[0]):
        return None
    scores, factor = found[0], walk.number(found[1])
    if not 0 < factor < math.inf:
        raise MismatchError("it turns attention's scores around")
    factor = 1 / factor if "div" in node.op else factor
    scores = replace(scores, scale=scores.scale * factor, softcap=scores.softcap * factor)
    return scores.with_bias(operator.mul, scores.bias, factor) if scores.bias else scores


@_rule("tanh")
def _softcap(walk: Walk, node: Node) -> Scores | None:
    scores = _open_scores(walk, node.args[0], node)
    if scores is None or scores.softcap or scores.bias:
        return None
    return replace(scores, softcap=1.0)


@_rule("add", "radd")
def _add_bias(walk: Walk, node: Node) -> Scores | None:
    if (found := _operands(walk, node)) is None:
        return None
    scores, other = found
    if type(other) is not Node or type(other.example) is not TensorInfo:
        return None
    if scores.bias is None:
        return replace(scores, bias=_as_float(other))
    return scores.with_bias(operator.add, scores.bias, _as_float(other))


@_rule("masked_fill", "where")
def _hide(walk: Walk, node: Node) -> Scores | None:
    if len(node.args) != 3:
        return None
    mine, condition, fill = node.args
    keeps = node.op == "where"
    if keeps and node.function is not Tensor.where:
        condition, mine, fill = node.args
        if scores_of(walk, fill):
            mine, fill, keeps = fill, mine, False
    if (scores := _open_scores(walk, mine, node)) is None:
        return None
    if not (fill := walk.number(fill)) <= _HIDING:
        raise MismatchError("it replaces attention's scores by a number that has weight")
    pair = (scores.bias or 0.0, min(fill, _ABSORBING))[:: 1 if keeps else -1]
    return scores.with_bias(torch.where, condition, *pair, fill=max(fill, scores.fill))


@_rule("max", "maximum")
def _maximum(walk: Walk, node: Node) -> Any:
    if (scores := scores_of(walk, node.args[0])) is None or scores.is_weights:
        return None
    other = node.argument(1, "dim")
    if other == -1 and node.argument(2, "keepdim", False):
        return [_GreatestScore(node.args[0], [*scores.shape[:-1], walk.size(1)]), None]
    if type(other) is not Node or scores.has_extra or not (floor := walk.number(other)) <= -6e4:
        return None
    if scores.bias is None:
        return scores
    return scores.with_bias(torch.clamp_min, scores.bias, floor, fill=max(floor, scores.fill))


@_rule("sub")
def _centre(walk: Walk, node: Node) -> Scores | None:
    """A softmax doesn't change if its greatest score is taken from all."""
    other = walk.value(node.args[1]) if len(node.args) == 2 else None
    is_own = type(other) is _GreatestScore and other.scores is node.args[0]
    only_softmax = all(user.op == "softmax" for user in walk.users[node])
    return scores_of(walk, node.args[0]) if is_own and only_softmax else None


@_rule("cat")
def _add_sinks(walk: Walk, node: Node) -> Scores | None:
    mine, *others = node.argument(0, "tensors")
    scores = scores_of(walk, mine)
    if not scores or not scores.is_open or len(others) != 1 or len(scores.shape) != 4:
        return None
    if walk.number(node.argument(1, "dim", 0)) % 4 != 3 or others[0].example.shape[3] != 1:
        return None
    sinks = others[0].args[0] if others[0].op == "expand" else others[0]
    if sinks.example.shape != (1, node.example.shape[1], 1, 1):
        return None
    return replace(scores, sinks=sinks, has_extra=True)


@_rule("softmax")
def _weigh(walk: Walk, node: Node) -> Scores | None:
    scores, dim = scores_of(walk, node.args[0]), node.argument(1, "dim")
    if scores is None or scores.is_weights or dim not in (-1, len(scores.shape) - 1):
        return None
    return replace(scores, is_weights=True)


@_rule("getitem")
def _drop_sinks(walk: Walk, node: Node) -> Scores | None:
    scores = scores_of(walk, node.args[0])
    if scores and scores.has_extra and scores.is_weights and node.args[1] == (..., slice(None, -1)):
        return replace(scores, has_extra=False)
    return None


@_rule(*CASTS, "contiguous", "clone")
def _keep(walk: Walk, node: Node) -> Scores | None:
    return scores_of(walk, node.args[0]) if node.example.dtype in walk.product_dtypes else None

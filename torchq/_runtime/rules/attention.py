"""Attention, whether it is one call or is written out as products and a softmax."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchq._graph.nodes import Node, TensorInfo
from torchq._runtime import steps
from torchq._runtime.chains import External
from torchq._runtime.lines import ONE, Line, Size, UnsupportedError, product
from torchq._runtime.lowering import Constant, Lowering, rule
from torchq._runtime.rules.shaping import CASTS, RESHAPES, new_shape
from torchq._runtime.views import (
    Index,
    Step,
    View,
    features,
    features_in,
    pieces_of,
    rows_in,
)

# A score that is replaced by this much or less has no weight, unless all of its row's are.
_HIDING = -1e4


@dataclass(frozen=True)
class Scores:
    """softcap * tanh(scale * query . key / softcap) + bias, which is computed only if need be.

    Attributes:
        key: Is transposed, as the product took it.
        is_weights: Whether the softmax has been taken.
        has_extra: Whether the sinks are there as one more key.
    """

    query: Node
    key: Node
    shape: list[Size]
    scale: float = 1.0
    softcap: float = 0.0
    bias: Line | None = None
    sinks: Tensor | None = None
    is_weights: bool = False
    has_extra: bool = False

    @property
    def is_open(self) -> bool:
        """Whether an op on it can still become part of its scale, softcap or bias."""
        return not (self.is_weights or self.has_extra)


@dataclass(frozen=True)
class _GreatestScore:
    scores: Node
    shape: list[Size]


def _heads(low: Lowering, node: Node, *, is_transposed: bool = False) -> View:
    """Returns [..., tokens, width], where the first dimensions are sequences and then heads."""
    rank = len(node.example.shape)
    given = low.operand(node)
    if rank < 3 or node.example.dtype not in low.product_dtypes or isinstance(given, int | float):
        raise UnsupportedError("it has no heads, or computes in another dtype")
    if isinstance(given, View):
        view = given.permute([*range(rank - 2), -1, -2], low.lines) if is_transposed else given
        view = view.without_rows(-1, low.lines)
        pieces = (p for p in pieces_of(view.dims[:-2]) if low.lines.known(product([p])) != ONE)
        are_rows = [isinstance(piece, Size) for piece in pieces]
        if are_rows != sorted(are_rows, reverse=True):
            raise UnsupportedError("its heads come before its sequences")
        return view
    if is_transposed:
        *leading, width, tokens = given.shape
        given = External(low.lines.add("{}.mT", given.source), [*leading, tokens, width])
    return low.rows.as_kinds(given, "r" + "f" * (rank - 3) + "rf")


def _sharing(index: Index, heads: int) -> int:
    """Counts the adjacent heads that are copies of one."""
    rows = index.flat.view(heads, -1)

    def compute() -> int:
        sizes = (size for size in range(heads, 0, -1) if heads % size == 0)
        return next(n for n in sizes if torch.equal(rows[::n].repeat_interleave(n, 0), rows))

    return index.memo(("sharing", heads), compute)


def _one_of_each(view: View, heads: int, sharing: int) -> View:
    """Returns keys or values as [rows, heads, width], without the heads that are copies."""
    index = view.index.shaped([heads, view.shape[-1].hint])
    index = index.apply("__getitem__", slice(None, None, sharing))
    dims = (view.buffer.rows,), features(heads // sharing), view.dims[-1]
    return View.of(view.buffer, index, dims)


def _as_mask(mask: Tensor, shape: list[int], sequences: int, heads: int) -> Tensor:
    return mask.expand(shape).reshape(sequences, heads, -1, shape[-1])


def _sequences(view: View) -> Size:
    return rows_in(pieces_of(view.dims[:-2]))


def _head_count(view: View) -> int:
    return features_in(pieces_of(view.dims[:-2]))


def _are_compatible(low: Lowering, query: View, key: View, value: View, is_causal: bool) -> bool:
    are_equal = low.lines.are_equal
    # One token's queries may have been laid out as tokens, to share their keys.
    is_packed = features_in(query.dims[-2]) != 1
    return (
        (not is_packed or (not is_causal and are_equal(rows_in(query.dims[-2]), 1)))
        and features_in(key.dims[-2]) == 1 == features_in(value.dims[-2])
        and _head_count(key) == _head_count(value)
        and _head_count(query) % _head_count(key) == 0
        and all(are_equal(_sequences(query), _sequences(x)) for x in (key, value))
        and are_equal(rows_in(key.dims[-2]), rows_in(value.dims[-2]))
    )


def _cache_read(low: Lowering, key: View, value: View) -> steps.ReadCache | None:
    """Returns the step that gave these, if they are just what it read from the pages."""
    step = key.buffer.producer
    if not (isinstance(step, Step) and isinstance(step.kind, steps.ReadCache)):
        return None
    is_whole = (
        [key.buffer, value.buffer] == step.outputs
        and all(x.index.covers(x.buffer.width) for x in (key, value))
        and low.memo[step.kind.cache][1:3] == (key.shape[-1].hint, value.shape[-1].hint)
    )
    return step.kind if is_whole else None


def _attend(
    low: Lowering, query: View, key: View, value: View, scores: Scores, is_causal: bool
) -> View:
    lines, rows = low.lines, low.rows
    heads, key_heads = features_in(pieces_of(query.dims[:-1])), _head_count(key)
    if not _are_compatible(low, query, key, value, is_causal):
        raise UnsupportedError("its queries, keys and values are laid out in unlike ways")
    if scores.sinks is not None and len(scores.sinks) != heads:
        raise UnsupportedError("its sinks are not one for each head")
    sequences, tokens, keys = _sequences(query), rows_in(query.dims[-2]), rows_in(key.dims[-2])
    sharing = math.gcd(_sharing(key.index, key_heads), _sharing(value.index, key_heads))
    key, value = (_one_of_each(x, key_heads, sharing) for x in (key, value))
    mask = None
    if scores.bias is not None:
        sizes = list(map(lines.known, scores.shape)), lines.known(sequences), heads
        mask = lines.add("{}({}, {}, {}, {})", _as_mask, scores.bias, *sizes)
    kind = steps.Attention(
        heads=heads,
        key_heads=key_heads // sharing,
        key_width=key.shape[-1].hint,
        value_width=value.shape[-1].hint,
        scale=scores.scale,
        softcap=scores.softcap,
        is_causal=is_causal,
        sinks=scores.sinks,
        mask=mask,
        cache=None,
        first_key=Size(0),
        end_key=keys,
    )
    inputs = [rows.operand(query, kind.key_width, may_repeat=False)]
    if read := _cache_read(low, key, value):
        kind.cache, kind.first_key, kind.end_key = read.cache, read.first_key, low.memo[key.buffer]
    else:
        inputs += [rows.operand(x, x.shape[-1].hint, may_repeat=False) for x in (key, value)]
    return low.step(kind, (sequences, tokens), inputs, (*query.dims[:-1], value.dims[-1]))[0]


@rule("scaled_dot_product_attention")
def _attention(low: Lowering, node: Node) -> View:
    given = [node.argument(i, name) for i, name in enumerate(("query", "key", "value"))]
    if low.number(node.argument(4, "dropout_p", 0.0)):
        raise UnsupportedError("it applies dropout")
    if len({(len(each.example.shape), each.example.shape[:-3]) for each in given}) > 1:
        raise UnsupportedError("its keys or values are broadcast")
    query, key, value = (_heads(low, each) for each in given)
    scale, mask = low.number(node.kwargs.get("scale")), node.argument(3, "attn_mask")
    scores = Scores(
        given[0],
        given[1],
        [*query.shape[:-1], key.shape[-2]],
        given[0].example.shape[-1] ** -0.5 if scale is None else scale,
        bias=None if mask is None else low.lines.add("{}", mask),
    )
    return _attend(low, query, key, value, scores, bool(node.argument(5, "is_causal", False)))


def _scores(low: Lowering, argument: Any) -> Scores | None:
    value = low.value(argument)
    return value if type(value) is Scores else None


def _open_scores(low: Lowering, argument: Any, node: Node) -> Scores | None:
    """Returns an elementwise node's argument, if that is open scores that it doesn't broadcast."""
    scores = _scores(low, argument)
    is_usable = scores and scores.is_open and argument.example.shape == node.example.shape
    return scores if is_usable else None


def _factors(node: Node) -> tuple[Node, Node]:
    if node.op == "baddbmm":
        return node.argument(1, "batch1"), node.argument(2, "batch2")
    return node.argument(0, "input"), node.argument(1, "other" if node.op == "matmul" else "mat2")


@rule("matmul", "bmm", "baddbmm")
def _product(low: Lowering, node: Node) -> Any:
    first, second = _factors(node)
    leading, others = first.example.shape[:-2], second.example.shape[:-2]
    # Keys and values may be broadcast over only the last dimensions of the heads.
    differing = (d for d, (a, b) in enumerate(zip(leading, others, strict=False)) if a != b)
    same = next(differing, len(others))
    if not leading or len(leading) != len(others) or math.prod(others[same:]) != 1:
        raise UnsupportedError("it is no part of attention")
    if (scores := _scores(low, first)) is not None:
        if not scores.is_weights or scores.has_extra or node.op == "baddbmm":
            raise UnsupportedError("it is no part of attention")
        query, key = _heads(low, scores.query), _heads(low, scores.key, is_transposed=True)
        result = _attend(low, query, key, _heads(low, second), scores, False)
        return result.reshape([*scores.shape[:-1], result.shape[-1]], low.lines)
    if not (low.view(first) or low.view(second)):
        return None
    scores = Scores(first, second, [*low.shape(first)[:-1], low.shape(second)[-1]])
    if node.op != "baddbmm":
        return scores
    alpha, beta = (low.number(node.kwargs.get(name, 1)) for name in ("alpha", "beta"))
    bias = low.lines.add("{}.float() * {}", node.args[0], beta) if beta else None
    return replace(scores, scale=alpha, bias=bias)


def _operands(low: Lowering, node: Node) -> tuple[Scores, Any] | None:
    """Finds the scores among two arguments, and returns them with the other."""
    if len(node.args) == 2 and not node.kwargs:
        for mine, other in (node.args, node.args[::-1]):
            if scores := _open_scores(low, mine, node):
                return scores, other
    return None


@rule("mul", "rmul", "div", "truediv")
def _scale(low: Lowering, node: Node) -> Scores | None:
    if (found := _operands(low, node)) is None or ("div" in node.op and found[1] is node.args[0]):
        return None
    scores, factor = found[0], low.number(found[1])
    if not 0 < factor < math.inf:
        raise UnsupportedError("it turns attention's scores around")
    factor = 1 / factor if "div" in node.op else factor
    bias = scores.bias and low.lines.add("{} * {}", scores.bias, factor)
    return replace(scores, scale=scores.scale * factor, softcap=scores.softcap * factor, bias=bias)


@rule("tanh")
def _softcap(low: Lowering, node: Node) -> Scores | None:
    scores = _open_scores(low, node.args[0], node)
    if scores is None or scores.softcap or scores.bias:
        return None
    return replace(scores, softcap=1.0)


@rule("add", "radd")
def _add_bias(low: Lowering, node: Node) -> Scores | None:
    if (found := _operands(low, node)) is None:
        return None
    scores, other = found
    if type(other) is not Node or type(other.example) is not TensorInfo:
        return None
    if scores.bias is None:
        return replace(scores, bias=low.lines.add("{}.float()", other))
    return replace(scores, bias=low.lines.add("{} + {}", scores.bias, other))


@rule("masked_fill", "where")
def _hide(low: Lowering, node: Node) -> Scores | None:
    if len(node.args) != 3:
        return None
    mine, condition, fill = node.args
    keeps = node.op == "where"
    if node.function is torch.where:
        condition, mine, fill = node.args
        if _scores(low, fill):
            mine, fill, keeps = fill, mine, False
    if (scores := _open_scores(low, mine, node)) is None:
        return None
    if not (fill := low.number(fill)) <= _HIDING:
        raise UnsupportedError("it replaces attention's scores by a number that has weight")
    pair = (scores.bias or 0.0, min(fill, -1e30))[:: 1 if keeps else -1]
    return replace(scores, bias=low.lines.add("torch.where({}, {}, {})", condition, *pair))


@rule("max", "maximum")
def _maximum(low: Lowering, node: Node) -> Any:
    if (scores := _scores(low, node.args[0])) is None or scores.is_weights:
        return None
    other = node.argument(1, "dim")
    if other == -1 and node.argument(2, "keepdim", False):
        return [_GreatestScore(node.args[0], [*scores.shape[:-1], ONE]), None]
    if type(other) is not Node or scores.has_extra or not (floor := low.number(other)) <= -6e4:
        return None
    bias = scores.bias and low.lines.add("{}.clamp(min={})", scores.bias, floor)
    return replace(scores, bias=bias)


@rule("sub")
def _centre(low: Lowering, node: Node) -> Scores | None:
    """A softmax doesn't change if its greatest score is taken from all."""
    other = low.value(node.args[1]) if len(node.args) == 2 else None
    is_own = type(other) is _GreatestScore and other.scores is node.args[0]
    only_softmax = all(user.op == "softmax" for user in low.users[node])
    return _scores(low, node.args[0]) if is_own and only_softmax else None


@rule("cat")
def _add_sinks(low: Lowering, node: Node) -> Scores | None:
    mine, *others = node.argument(0, "tensors")
    scores = _scores(low, mine)
    if not scores or not scores.is_open or len(others) != 1 or len(scores.shape) != 4:
        return None
    if low.number(node.argument(1, "dim", 0)) % 4 != 3 or others[0].example.shape[3] != 1:
        return None
    sinks = others[0].args[0] if others[0].op == "expand" else others[0]
    heads = node.example.shape[1]
    if type(low.value(sinks)) is not Constant or sinks.example.shape != (1, heads, 1, 1):
        return None
    return replace(scores, sinks=low.floats(sinks).flatten(), has_extra=True)


@rule("softmax")
def _weigh(low: Lowering, node: Node) -> Scores | None:
    scores, dim = _scores(low, node.args[0]), node.argument(1, "dim")
    if scores is None or scores.is_weights or dim not in (-1, len(scores.shape) - 1):
        return None
    return replace(scores, is_weights=True)


@rule("getitem")
def _drop_sinks(low: Lowering, node: Node) -> Scores | None:
    scores = _scores(low, node.args[0])
    if scores and scores.has_extra and scores.is_weights and node.args[1] == (..., slice(None, -1)):
        return replace(scores, has_extra=False)
    return None


@rule(*CASTS, "contiguous", "clone")
def _keep(low: Lowering, node: Node) -> Scores | None:
    return _scores(low, node.args[0]) if node.example.dtype in low.product_dtypes else None


@rule(*RESHAPES)
def _regroup(low: Lowering, node: Node) -> Scores | None:
    scores = _scores(low, node.args[0])
    if scores is None or scores.sinks is not None or len(node.example.shape) < 3:
        return None
    shape = new_shape(low, node)
    if not all(map(low.lines.are_equal, shape[-2:], scores.shape[-2:])):
        raise UnsupportedError("it mixes attention's queries or keys with its heads")
    bias = scores.bias and low.lines.add(
        "{}.expand({}).reshape({})", scores.bias, scores.shape, shape
    )
    return replace(scores, shape=shape, bias=bias)

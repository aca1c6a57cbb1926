"""Makes a step of the attention that `_graph/attention.py` recognizes."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchq._graph import attention
from torchq._graph.attention import Scores, scores_of
from torchq._graph.nodes import MismatchError, Node
from torchq._runtime import steps
from torchq._runtime.chains import External
from torchq._runtime.lines import ONE, Size, UnsupportedError, product
from torchq._runtime.lowering import Lowering, rule
from torchq._runtime.rules.shaping import RESHAPES, new_shape
from torchq._runtime.views import (
    Index,
    Step,
    View,
    features,
    features_in,
    pieces_of,
    rows_in,
)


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


def _written(low: Lowering, bias: Any) -> Any:
    """Leaves the nodes that make up a bias to torch."""
    if type(bias) is not Node or bias in low.values:
        return bias
    return low.lines.add("{}(*{})", bias.function, [_written(low, each) for each in bias.args])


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
    sinks = None if scores.sinks is None else low.floats(scores.sinks).flatten()
    if sinks is not None and len(sinks) != heads:
        raise UnsupportedError("its sinks are not one for each head")
    sequences, tokens, keys = _sequences(query), rows_in(query.dims[-2]), rows_in(key.dims[-2])
    sharing = math.gcd(_sharing(key.index, key_heads), _sharing(value.index, key_heads))
    key, value = (_one_of_each(x, key_heads, sharing) for x in (key, value))
    mask = None
    if scores.bias is not None:
        sizes = list(map(lines.known, scores.shape)), lines.known(sequences), heads
        mask = lines.add("{}({}, {}, {}, {})", _as_mask, _written(low, scores.bias), *sizes)
    kind = steps.Attention(
        heads=heads,
        key_heads=key_heads // sharing,
        key_width=key.shape[-1].hint,
        value_width=value.shape[-1].hint,
        scale=scores.scale,
        softcap=scores.softcap,
        is_causal=is_causal,
        generates=low.generates,
        sinks=sinks,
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


@rule(*attention.RULES)
def _follow(low: Lowering, node: Node) -> Any:
    """Gives scores to no step and no line, until their attention is whole."""
    if node.op in attention.PRODUCTS:
        factors = attention.factors_of(node)
        if not (scores_of(low, factors[0]) or any(map(low.view, factors))):
            return None
    try:
        found = attention.follow(low, node)
    except MismatchError as error:
        raise UnsupportedError(str(error)) from None
    if type(found) is not attention.Attention:
        return found
    scores, is_written_out = found.scores, found.is_written_out
    # The least float16 takes in any score that is added to it, as the engine's fill does.
    if not (scores.is_exact or (node.example.dtype == torch.float16 and scores.fill < -6e4)):
        raise UnsupportedError("a score that it has replaced can still have weight")
    query, key = _heads(low, scores.query), _heads(low, scores.key, is_transposed=is_written_out)
    result = _attend(low, query, key, _heads(low, found.value), scores, found.is_causal)
    shape = [*scores.shape[:-1], result.shape[-1]]
    return result.reshape(shape, low.lines) if is_written_out else result


@rule(*RESHAPES)
def _regroup(low: Lowering, node: Node) -> Scores | None:
    """Which dimensions a reshape keeps is known only from guards on their sizes."""
    scores = scores_of(low, node.args[0])
    if scores is None or scores.sinks is not None or len(node.example.shape) < 3:
        return None
    shape = new_shape(low, node)
    if not all(map(low.lines.are_equal, shape[-2:], scores.shape[-2:])):
        raise UnsupportedError("it mixes attention's queries or keys with its heads")
    if scores.bias is None:
        return replace(scores, shape=shape)
    return scores.with_bias(_regrouped, scores.bias, scores.shape, shape, shape=shape)


def _regrouped(bias: Tensor, before: list[int], after: list[int]) -> Tensor:
    return bias.expand(before).reshape(after)

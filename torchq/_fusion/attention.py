"""Recognises attention whose heads lie side by side in the rows that linear layers give."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from torchq._fusion.nodes import (
    are_equal,
    arguments_of,
    is_copy,
    is_plain_float,
    known,
    only_user,
    shape_of,
)
from torchq._fusion.steps import Kind, Layer, Step

aten = torch.ops.aten

_RESHAPES = aten.reshape.default, aten.unflatten.int, aten.flatten.using_ints


def match_attention(node: fx.Node) -> Layer | None:
    """Matches the splitting into heads, scaled_dot_product_attention, and the joining of them."""
    call = arguments_of(node)
    sources = [_before_heads(each) for each in (call.query, call.key, call.value)]
    nodes = _until_joined(node)
    if not all(sources) or not nodes or call.dropout_p or isinstance(call.scale, fx.Node):
        return None
    query, key, value = map(shape_of, (call.query, call.key, call.value))
    heads, width = known(query[1]), known(query[3])
    if not (
        heads and width and are_equal(key, value) and are_equal(key, [*query[:2], key[2], width])
    ):
        return None
    if not isinstance(call.is_causal, bool):
        return None
    if call.attn_mask is not None:
        mask = shape_of(call.attn_mask)
        if not mask or not are_equal(mask[-1:], key[2:3]):
            return None
        sources.append(_additive(call.attn_mask))
    scale = 1 / math.sqrt(width) if call.scale is None else call.scale
    step = Step(Kind.ATTENTION, heads=heads, scale=scale, is_causal=call.is_causal)
    return Layer(step, sources, nodes, is_image=False)


def additive_mask(mask: Tensor) -> Tensor:
    """Returns the mask as four dimensions of floats, with those that only repeat cut to one."""
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    return torch.where(mask, 0.0, -math.inf).float() if mask.dtype == torch.bool else mask.float()


def _additive(mask: fx.Node) -> fx.Node:
    """Layers that share a mask share its conversion."""
    for user in mask.users:
        if user.target is additive_mask:
            return user
    with mask.graph.inserting_after(mask):
        return mask.graph.call_function(additive_mask, (mask,))


def _swaps_heads_and_tokens(node: Any) -> bool:
    if node.target is aten.transpose.int:
        return {dim % 4 for dim in node.args[1:]} == {1, 2}
    return node.target is aten.permute.default and list(node.args[1]) == [0, 2, 1, 3]


def _has_heads_of(split: Any, joined: Any) -> bool:
    """Returns whether `joined` is [batch, tokens, heads * width] of the sizes of `split`."""
    if not (is_plain_float(split) and is_plain_float(joined)):
        return False
    sizes = shape_of(split)
    return len(sizes) == 4 and are_equal(shape_of(joined), [*sizes[:2], sizes[2] * sizes[3]])


def _before_heads(node: Any) -> Any:
    while is_copy(node):
        node = node.args[0]
    if not _swaps_heads_and_tokens(node):
        return None
    split = node.args[0]
    return (
        split.args[0] if split.target in _RESHAPES and _has_heads_of(split, split.args[0]) else None
    )


def _until_joined(node: fx.Node) -> list[fx.Node] | None:
    nodes, has_swapped = [node], False
    while (user := only_user(nodes[-1])) is not None:
        nodes.append(user)
        if not has_swapped and _swaps_heads_and_tokens(user):
            has_swapped = True
        elif not is_copy(user):
            is_joined = has_swapped and user.target in _RESHAPES and _has_heads_of(nodes[-2], user)
            return nodes if is_joined else None
    return None

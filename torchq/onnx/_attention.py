"""Translates scaled_dot_product_attention, and writes attention as ONNX Runtime's own operator."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from torchq._graph.attention import Attention
from torchq._graph.exported import ExportedGraph
from torchq._graph.nodes import Node
from torchq.onnx._blocks import FLOAT, Value, op
from torchq.onnx._rewriting import MICROSOFT, Builder, literal, rewrite

_SWAP = [0, 2, 1, 3]
# The operators, with their attributes, for the nodes that recognizing attention adds.
_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "add": ("Add", {}),
    "mul": ("Mul", {}),
    "where": ("Where", {}),
    "clamp_min": ("Max", {}),
    "float": ("Cast", {"to": int(FLOAT)}),
    "mT": ("Transpose", {"perm": [0, 1, 3, 2]}),
}
# Where the exporter keeps a value's name in the program, if it has given it another.
_FORMER_NAME = "pkg.torch.onnx.original_node_name"


def _translate(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """Gives zeros for a query whose keys are all masked, as torch does and its exporter doesn't."""
    bias, has_keys = (None, None) if attn_mask is None else _as_bias(op, attn_mask, query.dtype)
    result = aten_scaled_dot_product_attention(
        query, key, value, bias, dropout_p, is_causal, scale, enable_gqa
    )
    return result if has_keys is None else op.Mul(result, has_keys)


def _as_bias(op: Builder, mask: Value, dtype: ir.DataType) -> tuple[Value, Value]:
    """Returns a bias that hides no whole row, and 0 or 1 for whether the mask left it any key."""
    hidden, zero = (op.Cast(literal(op, each), to=int(dtype)) for each in (-math.inf, 0.0))
    is_boolean = mask.dtype == ir.DataType.BOOL
    bias = op.Where(mask, zero, hidden) if is_boolean else op.Cast(mask, to=int(dtype))
    is_shown = op.Cast(op.Not(op.Equal(bias, hidden)), to=int(dtype))
    has_keys = op.ReduceMax(is_shown, literal(op, [-1]))
    bias = op.Where(op.Greater(has_keys, zero), bias, zero)
    bias.shape = mask.shape
    return bias, has_keys


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.scaled_dot_product_attention.default: _translate}


def write_attention(model: ir.Model, graph: ExportedGraph) -> None:
    """Must be the first pass, while each value is still the one that its node was written as."""
    given = *model.graph.inputs, *model.graph.initializers.values()
    made = (value for node in model.graph for value in node.outputs)
    named = {v.metadata_props.get(_FORMER_NAME, v.name): v for v in (*given, *made)}
    values = {node: named[name] for node, name in graph.names.items() if name in named}

    def sources(node: Node | None) -> Iterator[Node]:
        if node in graph.names:
            yield node
        elif node is not None:
            yield from (source for each in node.inputs() for source in sources(each))

    def written(op: Builder, leaf: Any) -> Any:
        if type(leaf) is not Node:
            return literal(op, None if leaf is None else float(leaf))
        if leaf in values:
            return values[leaf]
        name, attributes = _OPERATORS[leaf.op]
        return getattr(op, name)(*(written(op, each) for each in leaf.args), **attributes)

    def write(op: Builder, node: Node) -> Any:
        call = found[node]
        # The operator wants a bias with a row for each query, and a column for each key.
        tokens = tuple(call.scores.shape[2:])
        is_whole = any(each.example.shape[2:] == tokens for each in sources(call.scores.bias))
        operands = [written(op, each) for each in _operands(call)]
        values[node] = _multi_head(op, call, *operands, is_whole=is_whole)
        return values[node]

    found = {
        node: call
        for node, call in graph.find_attention().items()
        if _fits_operator(call)
        if all(each in values for x in (node, *_operands(call)) for each in sources(x))
    }
    rewrite(model, {values[node]: node for node in found}, write)


def _operands(call: Attention) -> tuple[Any, ...]:
    return call.scores.query, call.scores.key, call.value, call.scores.bias


def _fits_operator(call: Attention) -> bool:
    scores, examples = call.scores, [each.example for each in _operands(call)[:3]]
    if any(len(each.shape) != 4 or each.dtype != torch.float32 for each in examples):
        return False
    widths = 3, 2 if call.is_written_out else 3, 3
    sizes = {(*each.shape[:2], each.shape[d]) for each, d in zip(examples, widths, strict=True)}
    keys = {scores.shape[3], call.value.example.shape[2]}
    is_plain = scores.is_exact and not (call.is_causal or scores.softcap or scores.sinks)
    # To the operator, a scale of 0 stands for the usual one.
    is_known = type(scores.shape[1]) is int and abs(scores.scale) >= torch.finfo().tiny
    return bool(is_plain and is_known and len(sizes) == len(keys) == 1)


def _multi_head(op: Builder, call: Attention, *operands: Any, is_whole: bool) -> Any:
    """The transposes here cancel those with which the model splits and joins its heads."""
    *inputs, bias = operands
    orders = _SWAP, [0, 3, 1, 2] if call.is_written_out else _SWAP, _SWAP
    swapped = (op.Transpose(each, perm=order) for each, order in zip(inputs, orders, strict=True))
    query, key, value = (op.Reshape(each, literal(op, [0, 0, -1])) for each in swapped)
    has_keys = None
    if bias is not None and not call.is_written_out:
        bias, has_keys = _as_bias(op, bias, FLOAT)
    if bias is not None and not is_whole:
        sizes = (op.Shape(each, start=1, end=2) for each in (query, key))
        bias = op.Expand(bias, op.Concat(literal(op, [1, 1]), *sizes, axis=0))
    attributes = {"num_heads": call.scores.shape[1], "scale": float(call.scores.scale)}
    joined = op.MultiHeadAttention(
        query, key, value, None, None, bias, **attributes, _domain=MICROSOFT
    )
    split = op.Reshape(joined, literal(op, [0, 0, call.scores.shape[1], -1]))
    if has_keys is not None:
        has_keys = op.Expand(has_keys, literal(op, [1, 1, 1, 1]))
        split = op.Mul(split, op.Transpose(has_keys, perm=_SWAP))
    return op.Transpose(split, perm=_SWAP)

"""Translates scaled_dot_product_attention, and writes it as ONNX Runtime's MultiHeadAttention."""

import math
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from torchq.onnx._blocks import FLOAT, Value, cast, constant, integers, op, tapped
from torchq.onnx._records import RECORD
from torchq.onnx._rewriting import MICROSOFT, Builder, literal, rewrite

_SWAP = [0, 2, 1, 3]


class _Attention(NamedTuple):
    """`taps` are the Identity nodes on the query, key and value: [batch, heads, tokens, width]."""

    taps: list[Any]
    heads: int
    scale: float | None
    bias: Value
    has_keys: Value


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
    inputs = [tapped(each) for each in (query, key, value)]
    bias, has_keys = (None, None) if attn_mask is None else _as_bias(attn_mask, query.dtype)
    result = aten_scaled_dot_product_attention(
        *inputs, bias, dropout_p, is_causal, scale, enable_gqa
    )
    if has_keys is not None:
        result = op.Mul(result, has_keys)
    sizes, heads = {(x.shape[0], x.shape[1], x.shape[3]) for x in inputs}, query.shape[1]
    is_known = isinstance(heads, int) and isinstance(scale, float | None) and scale != 0
    if is_known and len(sizes) == 1 and query.dtype == FLOAT and not (dropout_p or is_causal):
        result = op.Identity(result)
        result.meta[RECORD] = _Attention(
            [x.producer() for x in inputs], heads, scale, bias, has_keys
        )
    return result


def _as_bias(mask: Value, dtype: ir.DataType) -> tuple[Value, Value]:
    """Returns a bias that hides no whole row, and 0 or 1 for whether the mask left it any key."""
    hidden, zero = (op.Cast(constant(each), to=dtype) for each in (-math.inf, 0))
    bias = op.Where(mask, zero, hidden) if mask.dtype == ir.DataType.BOOL else cast(mask, dtype)
    has_keys = op.ReduceMax(cast(op.Not(op.Equal(bias, hidden)), dtype), integers(-1))
    bias = op.Where(op.Greater(has_keys, zero), bias, zero)
    bias.shape = mask.shape
    return bias, has_keys


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.scaled_dot_product_attention.default: _translate}


def write_attention(model: ir.Model) -> None:
    records = ((value, value.meta.get(RECORD)) for node in model.graph for value in node.outputs)
    rewrite(model, {v: each for v, each in records if isinstance(each, _Attention)}, _multi_head)


def _multi_head(op: Builder, call: _Attention) -> Any:
    """The transposes here cancel those with which the model splits and joins its heads."""
    swapped = (op.Transpose(tap.inputs[0], perm=_SWAP) for tap in call.taps)
    query, key, value = (op.Reshape(each, literal(op, [0, 0, -1])) for each in swapped)
    bias, tokens = call.bias, [tap.outputs[0].shape[2] for tap in call.taps[:2]]
    # The operator wants a row for each query, and a column for each key.
    if bias is not None and list(bias.shape[2:]) != tokens:
        sizes = (op.Shape(each, start=1, end=2) for each in (query, key))
        bias = op.Expand(bias, op.Concat(literal(op, [1, 1]), *sizes, axis=0))
    attributes = {"num_heads": call.heads} | ({} if call.scale is None else {"scale": call.scale})
    joined = op.MultiHeadAttention(
        query, key, value, None, None, bias, **attributes, _domain=MICROSOFT
    )
    split = op.Reshape(joined, literal(op, [0, 0, call.heads, -1]))
    if bias is not None:
        has_keys = op.Expand(call.has_keys, literal(op, [1, 1, 1, 1]))
        split = op.Mul(split, op.Transpose(has_keys, perm=_SWAP))
    return op.Transpose(split, perm=_SWAP)

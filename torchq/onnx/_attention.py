"""Writes scaled_dot_product_attention as ONNX Runtime's MultiHeadAttention."""

from typing import Any, NamedTuple

import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from torchq.onnx._editing import Editor, only_reader
from torchq.onnx._records import RECORD

_SWAP = [0, 2, 1, 3]


class Attention(NamedTuple):
    """The op's arguments. Tensors are [batch, heads, tokens, width]."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def has_operator(self) -> bool:
        shapes = [each.shape for each in self[:3]]
        if self.dropout_p or self.is_causal or any(s is None or len(s) != 4 for s in shapes):
            return False
        sizes = {(shape[0], shape[1], shape[3]) for shape in shapes}
        is_known = isinstance(shapes[0][1], int) and isinstance(self.scale, float | None)
        return (
            len(sizes) == 1
            and is_known
            and self.query.dtype == ir.DataType.FLOAT
            and self.scale != 0
        )


def _translate(*args: Any, **kwargs: Any) -> Any:
    result = aten_scaled_dot_product_attention(*args, **kwargs)
    result.meta[RECORD] = Attention(*args, **kwargs)
    return result


ATTENTION_TRANSLATION = {torch.ops.aten.scaled_dot_product_attention.default: _translate}


def write_attention(editor: Editor) -> None:
    biases: dict[object, ir.Value] = {}
    for result in [value for node in editor.graph for value in node.outputs]:
        call = result.meta.get(RECORD)
        if not isinstance(call, Attention) or not call.has_operator:
            continue
        query, key, value = (_joined_heads(editor, editor.current(each)) for each in call[:3])
        # Layers that share a mask share its conversion.
        shared = call.attn_mask, call.query.shape[2], call.key.shape[2]
        if call.attn_mask is not None and shared not in biases:
            biases[shared] = _bias(editor, editor.current(call.attn_mask), query, key)
        heads = call.query.shape[1]
        attributes = {"num_heads": heads} | ({} if call.scale is None else {"scale": call.scale})
        inputs = query, key, value, None, None, biases.get(shared)
        joined = editor.node("com.microsoft::MultiHeadAttention", *inputs, **attributes)
        if (end := _after_joining(result)) is not None:
            editor.replace(end, joined)
        else:
            split = editor.node("Reshape", joined, torch.tensor([0, 0, heads, -1]))
            editor.replace(result, editor.node("Transpose", split, perm=_SWAP))


def _swaps_heads_and_tokens(node: Any) -> bool:
    return (
        node is not None
        and node.op_type == "Transpose"
        and list(node.attributes.get_ints("perm", ())) == _SWAP
    )


def _is_joined(joined: Any, split: Any) -> bool:
    """Returns whether a reshape between these two would do nothing but join or split heads."""
    shapes = list(joined.shape or ()), list(split.shape or ())
    return (len(shapes[0]), len(shapes[1])) == (3, 4) and shapes[0][:2] == shapes[1][:2]


def _joined_heads(editor: Editor, split: Any) -> ir.Value:
    """Returns the rows that the heads were split from, or else joins them."""
    if _swaps_heads_and_tokens(swap := split.producer()):
        reshape = swap.inputs[0].producer()
        if (
            reshape
            and reshape.op_type == "Reshape"
            and _is_joined(reshape.inputs[0], swap.inputs[0])
        ):
            return reshape.inputs[0]  # type: ignore[no-any-return]
    swapped = editor.node("Transpose", split, perm=_SWAP)
    return editor.node("Reshape", swapped, torch.tensor([0, 0, -1]))


def _after_joining(value: ir.Value) -> ir.Value | None:
    """Finds where the model has joined the heads of an attention's result."""
    has_swapped = False
    while node := only_reader(value, "Reshape", "Identity", "Transpose"):
        result = node.outputs[0]
        if node.op_type == "Transpose":
            if has_swapped or not (has_swapped := _swaps_heads_and_tokens(node)):
                break
        elif has_swapped and _is_joined(result, value):
            return result
        elif result.shape is None or result.shape != value.shape:
            break
        value = result
    return None


def _bias(editor: Editor, mask: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Returns the mask as finite floats, with a row for each query and a column for each key."""
    lowest = torch.tensor(torch.finfo(torch.float32).min)
    if mask.dtype == ir.DataType.BOOL:
        mask = editor.node("Where", mask, torch.tensor(0.0), lowest)
    else:
        mask = editor.node("Max", mask, lowest)
    tokens = (editor.node("Shape", each, start=1, end=2) for each in (query, key))
    return editor.node("Expand", mask, editor.node("Concat", torch.tensor([1, 1]), *tokens, axis=0))

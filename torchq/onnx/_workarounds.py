"""Changes that keep a graph's meaning, and keep ONNX Runtime's optimizer from changing it."""

from collections import Counter
from typing import Any

import numpy as np
from onnxscript import ir

# The key, in a DequantizeLinear node's `meta`, of weights that are known not to saturate.
SETTLED = "torchq.settled"
# Runtimes move a DequantizeLinear across these, to fuse it with a product.
_MOVING = "Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "MaxPool"
# Where an operator takes its codes, and their zero point.
_PLACES = {"DequantizeLinear": (0, 2), "MatMulIntegerToFloat": (1, 5)}


def choose_signedness(model: ir.Model, *, vnni: bool) -> None:
    """Shifts int8 codes to uint8 where they could saturate, or the runtime would fail on them.

    Its option `session.x64quantprecision` fails on int8 weights that are shared, and on those whose
    zero point is shared or left out.
    """
    nodes: list[Any] = list(model.graph.all_nodes())
    readers: Counter[ir.Value] = Counter()
    unsigned = set()
    for node in nodes:
        if node.op_type in _MOVING:
            continue
        sources = [_decoder_of(value) for value in node.inputs]
        readers.update(source.inputs[0] for source in sources if source)
        if node.op_type == "MatMulIntegerToFloat":
            readers[node.inputs[1]] += 1
        if node.op_type in ("MatMul", "Gemm", "Conv") and all(map(_is_fusable, sources[:2])):
            if not vnni and not sources[1].meta.get(SETTLED):
                unsigned.add(sources[1].inputs[0])
            # The runtime shifts inputs itself, but fails to where it has made a Gemm of a MatMul.
            if not vnni or node.op_type == "MatMul":
                _shift_pair(model, sources[0])
    shifted: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        if node.op_type not in _PLACES or (zero_point := _int8_zero_point(node)) is None:
            continue
        at_codes, at_zero_point = _PLACES[node.op_type]
        if (codes := node.inputs[at_codes]) in unsigned or readers[codes] > 1:
            if codes not in shifted:
                shifted[codes] = _initializer(model, _shift(codes.const_value.numpy()))
            node.replace_input_with(at_codes, shifted[codes])
            zero_point = _shift(zero_point)
        node.resize_inputs(max(len(node.inputs), at_zero_point + 1))
        node.replace_input_with(at_zero_point, _initializer(model, zero_point))


def keep_float_products(model: ir.Model) -> None:
    """Hides decoded weights behind a Flatten, which does nothing, where the input is floating.

    The runtime would otherwise fuse them into an operator that rounds that input.
    """
    nodes: list[Any] = [node for node in model.graph if node.op_type in ("MatMul", "Gemm")]
    for node in nodes:
        inputs, weights = map(_decoder_of, node.inputs[:2])
        codes = weights and weights.inputs[0].const_value
        if codes is not None and len(codes.shape) == 2 and not _is_fusable(inputs):
            uses, flatten = list(weights.outputs[0].uses()), ir.node("Flatten", weights.outputs)
            model.graph.insert_after(weights, flatten)
            for reader, index in uses:
                reader.replace_input_with(index, flatten.outputs[0])


def _decoder_of(value: ir.Value | None) -> Any:
    node = value.producer() if value else None
    if node and node.op_type in _MOVING:
        return _decoder_of(node.inputs[0])
    return node if node and node.op_type == "DequantizeLinear" else None


def _is_fusable(decoder: ir.Node | None) -> bool:
    return decoder is not None and not decoder.attributes.get_int("block_size", 0)


def _shift_pair(model: ir.Model, decoder: Any) -> None:
    codes = decoder.inputs[0]
    if not (encoder := codes.producer()) or encoder.op_type != "QuantizeLinear":
        return
    pair = encoder, decoder
    zero_points = [node.inputs[2].const_value for node in pair if any(node.inputs[2:])]
    is_signed = [bool(each and each.dtype == ir.DataType.INT8) for each in zero_points]
    if is_signed == [True, True] and len(codes.uses()) == 1 and not codes.is_graph_output():
        codes.dtype = ir.DataType.UINT8
        for node, zero_point in zip(pair, zero_points, strict=True):
            node.replace_input_with(2, _initializer(model, _shift(zero_point.numpy())))


def _int8_zero_point(node: Any) -> Any:
    """Returns the zero point of a node's weights, if they are int8 and it is constant too."""
    at_codes, at_zero_point = _PLACES[node.op_type]
    codes, given = node.inputs[at_codes].const_value, node.inputs[at_zero_point:]
    known = (given[0] if any(given) else node.inputs[1]).const_value
    if codes is None or known is None or codes.dtype != ir.DataType.INT8:
        return None
    return known.numpy() if any(given) else np.zeros(known.shape.numpy(), np.int8)


def _shift(codes: Any) -> Any:
    return codes.view(np.uint8) ^ np.uint8(128)


def _initializer(model: ir.Model, array: Any) -> ir.Value:
    name = f"torchq_codes_{len(model.graph.initializers)}"
    value = ir.val(name, const_value=ir.tensor(np.asarray(array)))
    model.graph.register_initializer(value)
    return value

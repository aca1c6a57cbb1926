"""Constant folding that turns weights into codes, and never codes back into weights."""

import sys
from typing import Any

import numpy as np
from onnxscript import ir, optimizer

from torchq.onnx._blocks import SPREAD


def fold_codes(model: ir.Model, *, decodes_filters: bool) -> None:
    """Computes whatever is constant in the inputs of DequantizeLinear nodes.

    With `decodes_filters`, a convolution whose input is floating gets floating filters. A runtime
    would otherwise decode them in each call, and could neither repack them nor fold a norm in.
    """
    # Folding replaces some nodes with simpler ones, which the next round finds.
    while nodes := _constant_sources(model, decodes_filters):
        result = optimizer.fold_constants(
            model, output_size_limit=sys.maxsize, should_fold=nodes.__contains__
        )
        optimizer.remove_unused_nodes(model)
        if not result.modified:
            break


def optimize_around_codes(model: ir.Model) -> None:
    def should_fold(node: ir.Node) -> bool | None:
        return False if _decodes(node) or SPREAD in node.metadata_props else None

    optimizer.optimize_ir(model, should_fold=should_fold)


def separate_zero_points(model: ir.Model) -> None:
    """Gives each int8 weight that has a scale for each row a zero point of its own.

    On a CPU without VNNI, ONNX Runtime needs its option `session.x64quantprecision` to keep its
    products from saturating. That option fails on a zero point that is shared or left out.
    """
    for index, node in enumerate(filter(_decodes, list(model.graph))):
        constants: list[Any] = [value and value.const_value for value in node.inputs]
        codes, scale, *rest = constants
        if codes is None or scale is None or codes.dtype != ir.DataType.INT8:
            continue
        if (
            len(scale.shape) == 1
            and None not in rest
            and not node.attributes.get_int("block_size", 0)
        ):
            values = rest[0].numpy() if rest else np.zeros(scale.shape.numpy(), np.int8)
            own = ir.val(f"torchq_zero_point_{index}", const_value=ir.tensor(values))
            model.graph.register_initializer(own)
            node.resize_inputs(3)
            node.replace_input_with(2, own)
    optimizer.remove_unused_nodes(model)


def _decodes(node: ir.Node) -> bool:
    return bool(node.op_type == "DequantizeLinear")


def _convolves_floats(node: ir.Node) -> bool:
    if node.op_type != "Conv" or (x := node.inputs[0]) is None:
        return False
    return (source := x.producer()) is None or not _decodes(source)


def _constant_sources(model: ir.Model, decodes_filters: bool) -> set[ir.Node]:
    constant: set[ir.Value | None] = {None, *model.graph.initializers.values()}
    for node in model.graph:
        if constant.issuperset(node.inputs):
            constant.update(node.outputs)
    wanted: set[ir.Value | None] = set()
    sources = set()
    for node in reversed(model.graph):
        if not wanted.isdisjoint(node.outputs):
            sources.add(node)
        if node in sources or _decodes(node) or (decodes_filters and _convolves_floats(node)):
            wanted.update(constant.intersection(node.inputs))
    return sources

"""Constant folding that turns weights into codes, and never codes back into weights."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, optimizer

from torchq.onnx._blocks import FLOAT, SPREAD
from torchq.onnx._rewriting import Builder, literal, rewrite

_CODING = "QuantizeLinear", "DequantizeLinear"


def fold_codes(model: ir.Model) -> None:
    """Computes whatever is constant in the inputs of QuantizeLinear and DequantizeLinear nodes."""
    # Folding replaces some nodes with simpler ones, which the next round finds.
    while nodes := _constant_sources(model, lambda node: node.op_type in _CODING):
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


def decode_filters_on_load(model: ir.Model) -> None:
    """Spells out the DequantizeLinear of each floating convolution's filters as arithmetic.

    ONNX Runtime folds that as it loads the file. It would run the node itself in each call, and
    could neither repack the filters nor fold a norm in.
    """
    nodes = filter(_decodes, _constant_sources(model, _convolves_floats))
    rewrite(model, {node.outputs[0]: node for node in nodes}, _as_arithmetic)


def _as_arithmetic(op: Builder, node: Any) -> Any:
    shape = node.inputs[0].const_value.shape
    axis = node.attributes.get_int("axis", 1) % len(shape)
    codes, *parameters = (op.Cast(each, to=int(FLOAT)) for each in node.inputs if each)
    if block := node.attributes.get_int("block_size", 0):
        blocks = literal(op, torch.arange(shape[axis], device="cpu") // block)
        scale, *zero_point = (op.Gather(each, blocks, axis=axis) for each in parameters)
    else:
        along_axis = literal(op, [-1] + [1] * (len(shape) - axis - 1))
        scale, *zero_point = (op.Reshape(each, along_axis) for each in parameters)
    return op.Mul(op.Sub(codes, *zero_point) if zero_point else codes, scale)


def _decodes(node: ir.Node) -> bool:
    return bool(node.op_type == "DequantizeLinear")


def _convolves_floats(node: ir.Node) -> bool:
    if node.op_type != "Conv" or (x := node.inputs[0]) is None:
        return False
    return (source := x.producer()) is None or not _decodes(source)


def _constant_sources(model: ir.Model, is_reader: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Returns the nodes that compute the constant inputs of some readers."""
    constant: set[ir.Value | None] = {None, *model.graph.initializers.values()}
    for node in model.graph:
        if constant.issuperset(node.inputs):
            constant.update(node.outputs)
    wanted: set[ir.Value | None] = set()
    sources = set()
    for node in reversed(model.graph):
        if not wanted.isdisjoint(node.outputs):
            sources.add(node)
        if node in sources or is_reader(node):
            wanted.update(constant.intersection(node.inputs))
    return sources

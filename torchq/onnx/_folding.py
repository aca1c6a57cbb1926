"""Constant folding that turns weights into codes, and never codes back into weights."""

import sys

from onnxscript import ir, optimizer

from torchq.onnx._blocks import SPREAD


def fold_codes(model: ir.Model) -> None:
    """Computes whatever is constant in the inputs of DequantizeLinear nodes."""
    # Folding replaces some nodes with simpler ones, which the next round finds.
    while nodes := _constant_sources(model):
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


def _decodes(node: ir.Node) -> bool:
    return bool(node.op_type == "DequantizeLinear")


def _constant_sources(model: ir.Model) -> set[ir.Node]:
    constant: set[ir.Value | None] = {None, *model.graph.initializers.values()}
    for node in model.graph:
        if constant.issuperset(node.inputs):
            constant.update(node.outputs)
    wanted: set[ir.Value | None] = set()
    sources = set()
    for node in reversed(model.graph):
        if not wanted.isdisjoint(node.outputs):
            sources.add(node)
        if node in sources or _decodes(node):
            wanted.update(constant.intersection(node.inputs))
    return sources

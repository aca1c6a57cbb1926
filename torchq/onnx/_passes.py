"""The steps from torchq's ops to the finished graph, in their order."""

from collections.abc import Collection
from typing import Any, NoReturn

from onnxscript import ir, optimizer
from torch import Tensor

from torchq._graph.exported import ExportedGraph
from torchq._library import ops
from torchq.onnx import _attention, _float_bits, _layers, _quantizing
from torchq.onnx._blocks import UnsupportedError
from torchq.onnx._folding import decode_filters_on_load, fold_codes, optimize_around_codes
from torchq.onnx._onnxruntime import write_runtime_layers
from torchq.onnx._rewriting import rewrite
from torchq.onnx._static import write_static_layers
from torchq.onnx._workarounds import choose_signedness, keep_float_products


def _refuse_rotated(codes: Any, qtype: str, columns: int) -> NoReturn:
    raise UnsupportedError(f"{qtype}; quantize the float model with a recipe such as 'int4'")


def _refuse_uneven(like: Any) -> NoReturn:
    raise UnsupportedError("iq4_nl or iq4_xs outside a layer; export the model that holds it")


TRANSLATIONS = (
    _quantizing.TRANSLATIONS
    | _layers.TRANSLATIONS
    | _float_bits.TRANSLATIONS
    | _attention.TRANSLATIONS
    | {ops._trellis_levels.default: _refuse_rotated, ops._uneven_levels.default: _refuse_uneven}
)


def run_passes(
    program: Any,
    ranges: dict[str, Tensor],
    custom: Collection[Any],
    *,
    for_onnxruntime: bool,
    optimize: bool,
    vnni: bool,
) -> None:
    """`ranges` has the `output_range` buffers of the convolutions, by name.

    `custom` has the ops that the caller translates, which may mean anything.
    """
    model = program.model
    if for_onnxruntime:
        _attention.write_attention(model, ExportedGraph(program.exported_program, custom))
    if optimize or for_onnxruntime:
        _resolve_casts(model)
        write_static_layers(model, ranges, for_onnxruntime=for_onnxruntime, vnni=vnni)
    if for_onnxruntime:
        write_runtime_layers(model, vnni=vnni)
    fold_codes(model)
    if optimize:
        optimize_around_codes(model)
    if for_onnxruntime:
        decode_filters_on_load(model)
    ir.passes.common.LiftConstantsToInitializersPass(size_limit=0)(model)
    choose_signedness(model, vnni=vnni)
    keep_float_products(model)
    optimizer.remove_unused_nodes(model)
    # Torch notes a stack trace on each node, which holds local paths and takes a kilobyte.
    ir.passes.common.ClearMetadataAndDocStringPass()(model)
    ir.passes.common.NameFixPass()(model)


def _resolve_casts(model: ir.Model) -> None:
    """A node that reads a value only for its type would hide that it has one real reader."""
    nodes: list[Any] = [node for node in model.graph if node.op_type == "CastLike"]
    casts = {node.outputs[0]: node for node in nodes if node.inputs[1].dtype is not None}
    rewrite(model, casts, lambda op, node: op.Cast(node.inputs[0], to=int(node.inputs[1].dtype)))

"""Writes models that use torchq as standard ONNX. It needs the packages onnx and onnxscript."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

from torchq._models import offloading
from torchq._models.dequantize_model import dequantize_together, sharing_layers
from torchq._models.modules import rollback_on_error
from torchq._models.slots import refuse_rotated, slots_of
from torchq._qtypes import find_qtype
from torchq._storage.atomic import replacing
from torchq._storage.formats.codes import Codes
from torchq._tensor.qtensor import QTensor
from torchq.nn import Matrix

__all__ = ["export"]

# The first with 4-bit types and blocks.
_OLDEST_OPSET = 21


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor,
    path: str | os.PathLike[str] | None,
    target: str | None = None,
    *,
    opset_version: int = _OLDEST_OPSET,
    external_data: bool = False,
    optimize: bool = True,
    vnni: bool = False,
    **kwargs: Any,
) -> "torch.onnx.ONNXProgram":
    """Writes a model as ONNX, with the ops as QuantizeLinear and DequantizeLinear nodes.

    Constant weights are stored as their codes.

    Args:
        model: An eager model that is quantized, or that calls the ops.
        args: An example of its inputs.
        path: The file to write, or None to only return the program.
        target: "onnxruntime" writes int8 and int4 layers as that runtime's own operators.
        opset_version: At least 21, which is the first with 4-bit types and blocks.
        external_data: Whether the weights go in a file of their own, as those over 2 GB must.
        optimize: Also writes static layers in the patterns that runtimes run on integers.
        vnni: Keeps every int8 weight as it is. That file is a little faster and more exact, but is
            wrong on an x86 CPU without VNNI, whose integer kernels saturate.
        **kwargs: Passed on to ``torch.onnx.export``, such as `dynamic_shapes`.

    Examples:
        >>> import onnx
        >>> layer = torchq.quantize_model(torch.nn.Linear(64, 8).eval())
        >>> _ = torchq.onnx.export(layer, torch.randn(1, 64), "layer.onnx", target="onnxruntime")
        >>> "DequantizeLinear" in [node.op_type for node in onnx.load("layer.onnx").graph.node]
        False
    """
    if target not in (None, "onnxruntime"):
        raise ValueError(f"torchq: target must be None or 'onnxruntime', but is {target!r}")
    if find_spec("onnxscript") is None:
        raise ImportError("torchq.onnx.export needs `python -m pip install onnx onnxscript`")
    from torchq.onnx._blocks import UnsupportedError
    from torchq.onnx._passes import TRANSLATIONS, run_passes

    if opset_version < _OLDEST_OPSET:
        raise ValueError(
            f"torchq: opset_version must be at least {_OLDEST_OPSET}, but is {opset_version}"
        )
    if isinstance(model, torch.jit.ScriptModule) or not kwargs.get("dynamo", True):
        raise ValueError("torchq: export takes the eager model, not TorchScript or dynamo=False")
    custom = kwargs.get("custom_translation_table") or {}
    kwargs["custom_translation_table"] = TRANSLATIONS | custom
    kwargs.setdefault("verbose", False)

    is_module = isinstance(model, torch.nn.Module)
    if is_module:
        refuse_rotated(model, "ONNX", "int4")
    loaded = _as_exported(model) if is_module else nullcontext()
    # torch can't take a QTensor apart while it requires a gradient.
    parameters = model.parameters() if is_module else ()
    trainable = [p for p in parameters if isinstance(p, QTensor) and p.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        with torch.no_grad(), loaded:
            buffers = model.named_buffers(remove_duplicate=False) if is_module else ()
            ranges = {name: tensor for name, tensor in buffers if name.endswith("output_range")}
            inputs = (args,) if isinstance(args, torch.Tensor) else args
            program = torch.onnx.export(
                model, inputs, opset_version=opset_version, optimize=False, **kwargs
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, UnsupportedError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise cause from None
    finally:
        for parameter in trainable:
            parameter.requires_grad_()

    assert program is not None
    run_passes(program, ranges, custom, for_onnxruntime=bool(target), optimize=optimize, vnni=vnni)
    if path is not None:
        with replacing(path) as draft:
            program.save(
                draft,
                include_initializers=kwargs.get("export_params", True),
                keep_initializers_as_inputs=kwargs.get("keep_initializers_as_inputs", False),
                external_data=external_data,
            )
    return program


@contextmanager
def _as_exported(model: torch.nn.Module) -> Iterator[None]:
    """Loads the whole model for the block, and decodes the layers that ONNX has no form for."""
    decoded = [
        layers
        for layers in sharing_layers(model)
        if not all(slots_of(layer)[0].kind.has_onnx_form for layer in layers)
    ]
    if decoded:
        kinds = dict.fromkeys(type(layers[0]).__name__ for layers in decoded)
        warnings.warn(
            f"torchq: ONNX has no quantized form of {' or '.join(kinds)}, so the file holds the "
            "decoded weights of those layers",
            stacklevel=4,
        )
    undoing = rollback_on_error(model, always=True) if decoded else nullcontext()
    with offloading.suspended(model), undoing, _expanding_k_quants(model):
        for layers in decoded:
            dequantize_together(layers, adapted=set(), requires_grad=False)
            for layer in layers:
                # An offloaded layer holds a method of its former class.
                vars(layer).pop("forward", None)
                slots_of(layer)[0].kind.suit_to_onnx(layer)
        yield


@contextmanager
def _expanding_k_quants(model: torch.nn.Module) -> Iterator[None]:
    """Gives each k-quant a plain scale for each block meanwhile, which is all that ONNX has."""
    places = [
        (layer, name, matrix)
        for layer in model.modules()
        for name, matrix in layer.named_children()
        if isinstance(matrix, Matrix) and find_qtype(matrix.qtype).k_quant
    ]
    plain = {
        matrix: Matrix(Codes.of(matrix).plain().as_qtensor(matrix.dtype_marker.dtype))
        for matrix in {matrix for _, _, matrix in places}
    }
    try:
        for layer, name, matrix in places:
            setattr(layer, name, plain[matrix].to(matrix.codes.device).eval())
        yield
    finally:
        for layer, name, matrix in places:
            setattr(layer, name, matrix)

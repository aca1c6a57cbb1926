"""The same models in other runtimes, each quantized by that runtime's own tools."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor
from torch.ao.quantization import get_default_qconfig_mapping, quantize_dynamic
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

from benchmarks.fusion.inference_cases import Inputs
from benchmarks.ops.peers import open_session

Runner = Callable[..., Tensor]
NAMES = "x", "mask"


def in_onnx_runtime(path: Path) -> Runner:
    session = open_session(path)
    names = [each.name for each in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def export_floats(model: torch.nn.Module, example: Inputs, path: Path) -> None:
    """Uses the older exporter, whose graphs ONNX Runtime's optimizer knows best."""
    model = copy.deepcopy(model)
    for module in model.modules():
        # EfficientNet pools by a window larger than the image, which ONNX Runtime's int8
        # pooling gets wrong.
        if isinstance(getattr(module, "pooler", None), torch.nn.AvgPool2d):
            module.pooler = torch.nn.AdaptiveAvgPool2d(1)
    names = list(NAMES[: len(example)])
    axes = {name: {0: "batch"} | ({1: "tokens"} if len(example) > 1 else {}) for name in names}
    torch.onnx.export(
        model,
        example,
        str(path),
        input_names=names,
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def _has_vnni() -> bool:
    flags = Path("/proc/cpuinfo").read_text()
    return "vnni" in flags or "asimddp" in flags


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: list[Inputs]) -> None:
        self._feeds = iter([{"x": batch[0].numpy()} for batch in batches])

    def get_next(self) -> Any:
        return next(self._feeds, None)


def onnx_runtime_static(floats: Path, batches: list[Inputs], path: Path) -> None:
    """With layer norms in the model, it is faster and more accurate to quantize only products."""
    quantization.quant_pre_process(floats, path, skip_symbolic_shape=True)
    has_norms = any(node.op_type == "LayerNormalization" for node in onnx.load(path).graph.node)
    quantization.quantize_static(
        path,
        path,
        _Reader(batches),
        op_types_to_quantize=["Conv", "MatMul", "Gemm"] if has_norms else None,
        per_channel=True,
        reduce_range=not _has_vnni(),
        activation_type=quantization.QuantType.QUInt8,
    )


def onnx_runtime_dynamic(floats: Path, config: Any, path: Path) -> None:
    """Convolutions stay floating, which is several times as fast as its dynamic ones."""
    kind = config.model_type if config.model_type in ("vit", "swin") else "bert"
    # Where the sizes vary from stage to stage, the optimizer reads them from the graph.
    sizes = {}
    if not hasattr(config, "depths") and hasattr(config, "num_attention_heads"):
        sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
    optimize_model(str(floats), kind, **sizes).save_model_to_file(str(path))
    quantization.quantize_dynamic(
        path,
        path,
        op_types_to_quantize=["MatMul", "Attention", "Gather", "EmbedLayerNormalization"],
        per_channel=True,
        reduce_range=not _has_vnni(),
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def torch_static(model: torch.nn.Module, batches: list[Inputs]) -> Runner:
    prepared = prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping("x86"), batches[0])
    for batch in batches:
        prepared(*batch)
    return convert_fx(prepared)


def torch_dynamic(model: torch.nn.Module) -> Runner:
    return quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.qint8)


def openvino_static(floats: Path, batches: list[Inputs], is_transformer: bool, path: Path) -> None:
    """It needs the packages openvino and nncf."""
    import nncf
    import openvino

    feeds = nncf.Dataset([[tensor.numpy() for tensor in batch] for batch in batches])
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    model = openvino.Core().read_model(floats)
    model = nncf.quantize(model, feeds, model_type=kind, subset_size=len(batches))
    openvino.save_model(model, path, compress_to_fp16=False)


def in_openvino(path: Path) -> Runner:
    """What stays floating is kept in float32."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    # It is fastest with fixed shapes, so each gets a model of its own.
    compiled: dict[object, Any] = {}

    def run(*inputs: Tensor) -> Tensor:
        if (shape := inputs[0].shape) not in compiled:
            model.reshape({name: list(shape) for name in NAMES[: len(inputs)]})
            compiled[shape] = core.compile_model(
                model, "CPU", options | {"ENABLE_CPU_PINNING": False}
            )
        return torch.from_numpy(compiled[shape]([tensor.numpy() for tensor in inputs])[0])

    return run

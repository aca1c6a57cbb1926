"""What users would run in place of torchq."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor


def onnx_session(graph: onnx.GraphProto) -> onnxruntime.InferenceSession:
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return open_session(model.SerializeToString())


def open_session(model: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


def onnx_runtime_quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Callable[[], object]:
    """QuantizeLinear along axis 0, with its input and output bound beforehand."""
    helper, types = onnx.helper, onnx.TensorProto
    graph = helper.make_graph(
        [helper.make_node("QuantizeLinear", ["x", "scale", "zero_point"], ["q"], axis=0)],
        "quantize",
        [helper.make_tensor_value_info("x", types.FLOAT, x.shape)],
        [helper.make_tensor_value_info("q", types.INT8, x.shape)],
        [
            onnx.numpy_helper.from_array(scale.numpy(), "scale"),
            onnx.numpy_helper.from_array(zero_point.to(torch.int8).numpy(), "zero_point"),
        ],
    )
    session = onnx_session(graph)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x.numpy())
    output = onnxruntime.OrtValue.ortvalue_from_numpy(torch.empty_like(x, dtype=torch.int8).numpy())
    binding.bind_ortvalue_output("q", output)
    return lambda: (session.run_with_iobinding(binding), output)


def dynamic_int8_per_row(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def dynamic_packed_int4(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    groups = x.float().unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    codes = (groups / scale).round().clamp(-8, 7).to(torch.int8).flatten(-2).view(torch.uint8)
    return (codes[..., ::2] & 15) | (codes[..., 1::2] << 4), scale


def float8(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def quantizers(x: Tensor, qtype: str) -> dict[str, Callable[[], object]]:
    """The library that people use for this format, if it is installed."""
    if qtype == "nf4" and find_spec("bitsandbytes"):
        from bitsandbytes.functional import quantize_4bit

        return {"bitsandbytes": lambda: quantize_4bit(x, blocksize=64, quant_type="nf4")}
    if qtype == "nf4" or not find_spec("torchao"):
        return {}
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if qtype == "nvfp4":
        tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale
        return {"torchao": lambda: nvfp4_tensor.nvfp4_quantize(x, 16, tensor_scale(x.abs().max()))}
    element = torch.float8_e4m3fn if qtype == "mxfp8" else torch.float4_e2m1fn_x2
    return {"torchao": lambda: mx_tensor.to_mx(x, element, 32)}


def compiled(formula: Callable[..., object], *arguments: object) -> Callable[[], object]:
    """torch.compile of the formula, specialized to these arguments."""
    function = torch.compile(formula, dynamic=False, fullgraph=True)
    return lambda: function(*arguments)

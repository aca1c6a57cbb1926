"""Other libraries' linear layers, made from weights. A layer takes an input, and gives the call."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import torch
from torch import Tensor

from benchmarks.ops.peers import onnx_session

Layer = Callable[[Tensor], Callable[[], object]]
GROUP = 32


def floating(weight: Tensor) -> Layer:
    weight = weight.clone()
    return lambda x: partial(torch.nn.functional.linear, x.to(weight.dtype), weight)


def torch_int8(weight: Tensor) -> Layer:
    model = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
    model[0].weight = torch.nn.Parameter(weight)
    layer = torch.ao.quantization.quantize_dynamic(model, dtype=torch.qint8, inplace=True)[0]
    return lambda x: partial(layer, x.float())


def torch_int4(weight: Tensor) -> Layer:
    """Its speed doesn't depend on the values, so they are random."""
    outputs, columns = weight.shape
    codes = torch.randint(16, weight.shape, dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    parameters = torch.rand(columns // GROUP, outputs, 2).bfloat16()
    product = torch.ops.aten._weight_int4pack_mm_for_cpu.default
    return lambda x: partial(product, x.bfloat16(), packed, GROUP, parameters)


def onnx_runtime_int8(weight: Tensor) -> Layer:
    scale = weight.abs().amax(1) / 127
    codes = (weight.T / scale).round().to(torch.int8)
    return _onnx_layer("DynamicQuantizeMatMul", weight, codes.numpy(), scale.numpy())


def onnx_runtime_int4(weight: Tensor) -> Layer:
    outputs, columns = weight.shape
    codes = torch.randint(256, (outputs, columns // GROUP, GROUP // 2), dtype=torch.uint8)
    scale = torch.rand(outputs, columns // GROUP)
    attributes = {"K": columns, "N": outputs, "bits": 4, "block_size": GROUP, "accuracy_level": 4}
    return _onnx_layer("MatMulNBits", weight, codes.numpy(), scale.numpy(), **attributes)


def _onnx_layer(
    op: str, weight: Tensor, codes: np.ndarray, scale: np.ndarray, **more: int
) -> Layer:
    helper, floats = onnx.helper, onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node(op, ["x", "codes", "scale"], ["y"], domain="com.microsoft", **more)],
        op,
        [helper.make_tensor_value_info("x", floats, ["rows", weight.shape[1]])],
        [helper.make_tensor_value_info("y", floats, ["rows", weight.shape[0]])],
        [
            onnx.numpy_helper.from_array(codes, "codes"),
            onnx.numpy_helper.from_array(scale, "scale"),
        ],
    )
    session = onnx_session(graph)
    return lambda x: partial(session.run, None, {"x": x.float().numpy()})

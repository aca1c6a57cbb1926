"""One quantizer that trains, runs at the speed of memory in eager mode, and exports.

Importing the package registers the native ops in ``torch.ops.torchq``.
"""

from torchq import _integrations as _integrations
from torchq import _migrations as _migrations
from torchq import mxnet, nn, onnx, onnxifi
from torchq._integrations.torch_ao import from_torch
from torchq._library import cpu_isa, library_path
from torchq._models.dequantize_model import dequantize_model
from torchq._qtypes import (
    per_channel_affine,
    per_channel_affine_float_qparams,
    per_tensor_affine,
    qint8,
    qint32,
    quint2x4,
    quint4x2,
    quint8,
)
from torchq._quantize_model import quantize_model
from torchq._recipes import Activations, Recipe, Weights
from torchq._report.report import Report, report
from torchq._runtime.fuse import fuse
from torchq._storage.checkpoint import load, save
from torchq._tensor.functional import (
    dequantize,
    fake_quantize,
    from_codes,
    quantize,
    quantize_linear,
)
from torchq._tensor.qtensor import QTensor, Quantizer
from torchq._tensor.qtensor import _rebuild_qtensor as _rebuild_qtensor
from torchq._tensor.torch_api import (
    int_repr,
    q_per_channel_axis,
    q_per_channel_scales,
    q_per_channel_zero_points,
    q_scale,
    q_zero_point,
    quantize_per_channel,
    quantize_per_tensor,
    quantize_per_tensor_dynamic,
    to_torch,
)
from torchq._training.qat import convert, freeze_ranges, prepare_qat

__version__ = "0.3.0"

# fmt: off
__all__ = [  # noqa: RUF022
    "quantize", "dequantize", "fake_quantize", "quantize_linear", "from_codes",
    "QTensor", "Quantizer",
    "quantize_model", "dequantize_model", "fuse", "report", "save", "load",
    "Report", "Recipe", "Weights", "Activations", "nn",
    "prepare_qat", "freeze_ranges", "convert",
    "cpu_isa", "library_path",
    # Other systems
    "mxnet", "onnx", "onnxifi", "from_torch", "to_torch",
    # PyTorch's names
    "quantize_per_tensor", "quantize_per_channel", "quantize_per_tensor_dynamic", "int_repr",
    "q_scale", "q_zero_point", "q_per_channel_axis", "q_per_channel_scales",
    "q_per_channel_zero_points", "qint8", "quint8", "qint32", "quint4x2", "quint2x4",
    "per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams",
]

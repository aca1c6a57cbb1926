"""One quantizer that trains, runs at the speed of memory in eager mode, and exports.

Importing the package registers the native ops in ``torch.ops.torchq``.
"""

from torchq._functional import dequantize, fake_quantize, from_codes, quantize, quantize_linear
from torchq._library import cpu_isa, library_path
from torchq._tensor.qtensor import QTensor
from torchq._tensor.qtensor import _rebuild_qtensor as _rebuild_qtensor
from torchq._tensor.quantizer import Quantizer

__all__ = [
    "QTensor",
    "Quantizer",
    "cpu_isa",
    "dequantize",
    "fake_quantize",
    "from_codes",
    "library_path",
    "quantize",
    "quantize_linear",
]

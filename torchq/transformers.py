"""torchq as a quantization method of transformers. Importing this module registers it.

>>> from torchq.transformers import TorchQConfig
>>> TorchQConfig("int4").to_dict()
{'quant_method': 'torchq'}
"""

try:
    import transformers.core_model_loading  # noqa: F401
except ImportError as error:
    raise ImportError(
        "torchq.transformers needs `python -m pip install 'transformers>=5.23'`"
    ) from error

from torchq._integrations.config import _Request as _Request
from torchq._integrations.transformers.config import TorchQConfig
from torchq._integrations.transformers.export import export
from torchq._integrations.transformers.fusing.decoder import fuse_decoder
from torchq._integrations.transformers.load import load
from torchq._integrations.transformers.quantizer import _Quantizer as _Quantizer
from torchq._runtime.fused import FusedForward as _FusedForward  # noqa: F401

__all__ = ["TorchQConfig", "export", "fuse_decoder", "load"]

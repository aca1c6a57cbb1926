"""torchq as a quantization method of diffusers. Importing this module registers it.

>>> from torchq.diffusers import TorchQConfig
>>> TorchQConfig("int4").to_dict()
{'quant_method': 'torchq'}
"""

from importlib import import_module
from importlib.util import find_spec

try:
    import accelerate  # noqa: F401
    import diffusers.quantizers  # noqa: F401
except ImportError as error:
    raise ImportError(
        "torchq.diffusers needs `python -m pip install 'diffusers>=0.44' accelerate`"
    ) from error

from torchq._integrations.diffusers import wrapping  # noqa: F401
from torchq._integrations.diffusers.quantizer import TorchQConfig
from torchq._integrations.diffusers.quantizer import _Method as _Method
from torchq._integrations.diffusers.quantizer import _Quantizer as _Quantizer

# A pipeline's text encoders are models of transformers.
if find_spec("transformers"):
    import_module("torchq.transformers")

__all__ = ["TorchQConfig"]

"""torchq across processes. Importing this module lets the ops take DTensors."""

from torchq.distributed import _sharding as _sharding
from torchq.distributed._frozen import make_shardable
from torchq.distributed._gradients import QuantizedGradients, quantized_gradients_hook

__all__ = ["QuantizedGradients", "make_shardable", "quantized_gradients_hook"]

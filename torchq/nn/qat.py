"""What :func:`torchq.prepare_qat` makes of each layer.

`weight` is still the float parameter. `weight_quantizer` rounds it, with a row for each output.
"""

from torchq.nn._kinds.convolution import PreparedConv1d as Conv1d
from torchq.nn._kinds.convolution import PreparedConv2d as Conv2d
from torchq.nn._kinds.embedding import PreparedEmbedding as Embedding
from torchq.nn._kinds.linear import PreparedLinear as Linear
from torchq.nn._kinds.linear import PreparedTransposedLinear as TransposedLinear

__all__ = ["Conv1d", "Conv2d", "Embedding", "Linear", "TransposedLinear"]

"""Layers that compute on quantized weights."""

from torchq.nn._attention import MultiheadAttention
from torchq.nn._convolution import Conv1d, Conv2d
from torchq.nn._embedding import Embedding
from torchq.nn._linear import Linear, TransposedLinear
from torchq.nn._matrix import Matrix

__all__ = [
    "Conv1d",
    "Conv2d",
    "Embedding",
    "Linear",
    "Matrix",
    "MultiheadAttention",
    "TransposedLinear",
]

# Pickles and TorchScript files name the classes, so the names don't follow the inner layout.
for _name in __all__:
    globals()[_name].__module__ = __name__

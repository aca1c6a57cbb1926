"""Layers that compute on quantized weights, and that train for it."""

from torchq.nn import qat as qat
from torchq.nn._attention import MultiheadAttention
from torchq.nn._convolution import Conv1d, Conv2d, Folded
from torchq.nn._embedding import Embedding
from torchq.nn._fake_quantize import FakeQuantize
from torchq.nn._linear import Linear, TransposedLinear
from torchq.nn._matrix import Matrix
from torchq.nn._ranges import Range

__all__ = [
    "Conv1d",
    "Conv2d",
    "Embedding",
    "FakeQuantize",
    "Folded",
    "Linear",
    "Matrix",
    "MultiheadAttention",
    "Range",
    "TransposedLinear",
]

# Pickles and TorchScript files name the classes, so the names don't follow the inner layout.
for _name in __all__:
    globals()[_name].__module__ = __name__

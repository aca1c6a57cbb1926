"""Layers that compute on quantized weights."""

from torchq.nn._embedding import Embedding
from torchq.nn._linear import Linear
from torchq.nn._matrix import Matrix

__all__ = ["Embedding", "Linear", "Matrix"]

# Pickles and TorchScript files name the classes, so the names don't follow the inner layout.
Embedding.__module__ = Linear.__module__ = Matrix.__module__ = __name__

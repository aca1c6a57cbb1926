"""Layers that compute on quantized weights, and that train for it."""

from torchq.nn import qat as qat
from torchq.nn._fake_quantize import FakeQuantize
from torchq.nn._kinds.attention import MultiheadAttention
from torchq.nn._kinds.cells import GRUCell, LSTMCell, RNNCell
from torchq.nn._kinds.convolution import Conv1d, Conv2d, Folded
from torchq.nn._kinds.convolution_nd import (
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from torchq.nn._kinds.embedding import Embedding
from torchq.nn._kinds.embedding_bag import EmbeddingBag
from torchq.nn._kinds.experts import Experts
from torchq.nn._kinds.linear import Linear, TransposedLinear
from torchq.nn._kinds.recurrent import GRU, LSTM, RNN
from torchq.nn._matrix import Matrix
from torchq.nn._ranges import Range

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "EmbeddingBag",
    "Experts",
    "FakeQuantize",
    "Folded",
    "GRUCell",
    "LSTMCell",
    "Linear",
    "Matrix",
    "MultiheadAttention",
    "RNNCell",
    "Range",
    "TransposedLinear",
]

# Pickles and TorchScript files name the classes, so the names don't follow the inner layout.
FakeQuantize.__module__ = Matrix.__module__ = Range.__module__ = __name__

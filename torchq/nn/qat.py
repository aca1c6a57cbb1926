"""The classes that `torchq.prepare_qat` gives to layers. Only that function makes them.

`weight` is the float parameter, but reads as rounded to a module that computes with it.
`weight_quantizer` rounds it, with a row for each output.

Examples:
    >>> layer = torchq.prepare_qat(torch.nn.Linear(64, 8), "int4")
    >>> isinstance(layer, torchq.nn.qat.Linear), layer.weight_quantizer.qtype
    (True, 'uint4')
"""

from torchq.nn._kinds.cells import PreparedGRUCell as GRUCell
from torchq.nn._kinds.cells import PreparedLSTMCell as LSTMCell
from torchq.nn._kinds.cells import PreparedRNNCell as RNNCell
from torchq.nn._kinds.convolution import PreparedConv1d as Conv1d
from torchq.nn._kinds.convolution import PreparedConv2d as Conv2d
from torchq.nn._kinds.convolution_nd import PreparedConv3d as Conv3d
from torchq.nn._kinds.convolution_nd import PreparedConvTranspose1d as ConvTranspose1d
from torchq.nn._kinds.convolution_nd import PreparedConvTranspose2d as ConvTranspose2d
from torchq.nn._kinds.convolution_nd import PreparedConvTranspose3d as ConvTranspose3d
from torchq.nn._kinds.embedding import PreparedEmbedding as Embedding
from torchq.nn._kinds.embedding_bag import PreparedEmbeddingBag as EmbeddingBag
from torchq.nn._kinds.experts import PreparedExperts as Experts
from torchq.nn._kinds.linear import PreparedLinear as Linear
from torchq.nn._kinds.linear import PreparedTransposedLinear as TransposedLinear
from torchq.nn._kinds.recurrent import PreparedGRU as GRU
from torchq.nn._kinds.recurrent import PreparedLSTM as LSTM
from torchq.nn._kinds.recurrent import PreparedRNN as RNN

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
    "GRUCell",
    "LSTMCell",
    "Linear",
    "RNNCell",
    "TransposedLinear",
]

"""The part of QTensor that the handlers of torch's operators need.

QTensor calls those handlers, so they can't import it. They import this base class instead.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchq._library import native
from torchq._tensor.cell import Cell
from torchq._tensor.stored import Stored
from torchq._torch_internals import make_wrapper_subclass, storage_address

FOR_A_MODEL = (
    "To change a model's weights, as merging adapters and resizing embeddings do, first call "
    "torchq.dequantize_model(model), or model.dequantize() on a model from transformers."
)
_NO_MEMORY = (
    "torchq: a QTensor has no floating values in memory, but something asked for them, such as "
    "torch.jit.save or `tensor.data = qtensor`. Use .dequantize(), or the codes and parameters "
    "with torch.ops.torchq.dequantize. " + FOR_A_MODEL
)

Q = TypeVar("Q", bound="QTensorBase")


class QTensorBase(Tensor):
    """A tensor with no memory of its own, whose values are decoded from a cell's contents."""

    _cell: Cell

    @staticmethod
    def __new__(cls: type[Q], cell: Cell, strides: Sequence[int] | None = None) -> Q:
        stored = cell.stored
        self = make_wrapper_subclass(
            cls,
            stored.size,
            stored.strides if strides is None else strides,
            dtype=stored.dtype,
            device=stored.codes.device,
        )
        # Code that reads the memory directly would otherwise follow a null pointer.
        native.refuse_data_access(storage_address(self), _NO_MEMORY)
        self._cell = cell
        return self

    def dequantize(self) -> Tensor:
        """Returns the values as a plain tensor."""
        # This operator's gradient is the identity, and its rule in operators.py decodes.
        return torch.alias_copy(self)

    @property
    def _stored(self) -> Stored:
        return self._cell.stored

    def _decode(self) -> Tensor:
        """Returns the values with this tensor's strides, without recording a gradient."""
        values = self._stored.decode()
        # The strides differ only after a copy_ from a QTensor with another layout.
        if values.stride() == self.stride():
            return values
        return values.new_empty_strided(self.shape, self.stride()).copy_(values)

"""Embedding tables, which decode only the rows that they look up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchq._qtypes import find_qtype
from torchq._recipes import Recipe
from torchq._rounding.weights import quantize_weights
from torchq._tensor.qtensor import QTensor
from torchq.nn._kinds.kind import LayerKind
from torchq.nn._layers import QuantizedLayer, published_as
from torchq.nn._matrix import Matrix, as_matrix
from torchq.nn._prepared import FakeQuantizedLayer
from torchq.nn._read_only import read_only


class QuantizedTable(QuantizedLayer):
    """The base of the layers that look up rows of a stored matrix."""

    @torch.inference_mode(False)
    def __init__(self, weight: QTensor | Matrix, padding_idx: int | None = None) -> None:
        # It has torch's class so that libraries such as PEFT know it, but has no float weight.
        torch.nn.Module.__init__(self)
        self.matrix = as_matrix(weight)
        self.num_embeddings, self.embedding_dim = self.matrix.rows, self.matrix.columns
        self.padding_idx = padding_idx
        self.max_norm: float | None = None
        self.norm_type = 2.0
        self.scale_grad_by_freq = self.sparse = False

    @property
    def weight(self) -> Tensor:
        return read_only(self.matrix.forward())


def table_of(layer: torch.nn.Embedding | torch.nn.EmbeddingBag, recipe: Recipe | str) -> QTensor:
    """Quantizes a float layer's table as the recipe's `embeddings` say."""
    if layer.max_norm is not None:
        raise ValueError("torchq: max_norm rewrites the table, so it can't be quantized")
    return quantize_weights(layer.weight, Recipe.of(recipe).embeddings)


@published_as("torchq.nn.Embedding")
class Embedding(QuantizedTable, torch.nn.Embedding):  # type: ignore[override]
    """Looks up rows of a quantized table, and decodes those alone.

    Args:
        weight: The table, or the `matrix` of a layer to tie this one to.
        padding_idx: Kept for code that reads it. The table is frozen, so it has no effect.

    Examples:
        >>> table = torchq.quantize(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), scale=0.5)
        >>> torchq.nn.Embedding(table)(torch.tensor([1]))
        tensor([[3., 4.]])
    """

    @staticmethod
    def from_float(layer: torch.nn.Embedding, recipe: Recipe | str = "int8") -> "Embedding":
        """Makes a new quantized layer, stored as the recipe's `embeddings` say."""
        return Embedding(table_of(layer, recipe), layer.padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        return self.matrix.look_up(input)


class PreparedTable(FakeQuantizedLayer):
    """The base of the layers that look up rows of a float table, and round them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Whether a row's values don't depend on the others, so that only those in use are rounded.
        self._by_rows: bool
        self.embedding_dim: int
        self.padding_idx: int | None
        self.scale_grad_by_freq: bool
        self.sparse: bool
        super().__init__()

    def _rounded_rows(self, input: Tensor) -> Tensor:
        table = self._float_weight()
        rows = F.embedding(
            input,
            table if self._by_rows else self.weight_quantizer(table),
            self.padding_idx,
            scale_grad_by_freq=self.scale_grad_by_freq,
            sparse=self.sparse and self._by_rows,
        )
        if self._by_rows:
            rows = self.weight_quantizer(rows.reshape(-1, self.embedding_dim)).view_as(rows)
        return rows


@published_as("torchq.nn.qat.Embedding")
class PreparedEmbedding(PreparedTable, torch.nn.Embedding):
    """A ``torch.nn.Embedding`` that trains with rounded weights."""

    def forward(self, input: Tensor) -> Tensor:
        return self._rounded_rows(input)


class TableKind(LayerKind):
    is_table = True
    training_attributes = ("_by_rows",)

    def obstacle(self, layer: Any) -> str | None:
        return None if layer.max_norm is None else "max_norm rewrites its weight"

    def channel_dim(self, layer: Any) -> int:
        return -1

    def finish_preparing(self, layer: Any) -> None:
        layer._by_rows = not find_qtype(layer.weight_quantizer.qtype).has_tensor_scale


class EmbeddingKind(TableKind):
    float_class = torch.nn.Embedding
    quantized_class = Embedding
    prepared_class = PreparedEmbedding
    takes_every_qtype = True

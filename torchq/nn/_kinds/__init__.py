"""The kinds of layer that torchq quantizes. Each has one file here, and one line in `KINDS`."""

from torch.nn import Module

from torchq.nn._kinds import (
    attention,
    cells,
    convolution,
    convolution_nd,
    embedding,
    embedding_bag,
    experts,
    linear,
    recurrent,
)
from torchq.nn._kinds.kind import CompoundKind, LayerKind, ModuleKind

KINDS: list[ModuleKind] = [
    linear.LinearKind(),
    embedding.EmbeddingKind(),
    embedding_bag.EmbeddingBagKind(),
    convolution.Conv1dKind(),
    convolution.Conv2dKind(),
    convolution_nd.Conv3dKind(),
    convolution_nd.ConvTranspose1dKind(),
    convolution_nd.ConvTranspose2dKind(),
    convolution_nd.ConvTranspose3dKind(),
    attention.AttentionKind(),
    recurrent.RNNKind(),
    recurrent.GRUKind(),
    recurrent.LSTMKind(),
    cells.RNNCellKind(),
    cells.GRUCellKind(),
    cells.LSTMCellKind(),
    experts.ExpertsKind(),
]


def any_kind_of(layer: Module) -> ModuleKind | None:
    """Finds the record of the layer's class, or of its nearest base that has one."""
    # The last two are Module and object.
    for layer_class in type(layer).__mro__[:-2]:
        for kind in KINDS:
            if kind.covers(layer_class):
                return kind
    return None


def kind_of(layer: Module) -> LayerKind | None:
    """Finds the record of a layer with matrices, whether it is floating, prepared or quantized."""
    kind = any_kind_of(layer)
    return kind if isinstance(kind, LayerKind) else None


def compound_kind_of(layer: Module) -> CompoundKind | None:
    """Finds the record of a layer that opens into others, whether or not it has been opened."""
    kind = any_kind_of(layer)
    return kind if isinstance(kind, CompoundKind) else None

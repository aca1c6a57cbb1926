"""Notices when a transformers model is involved, and only then turns to torchq.transformers."""

import functools
import importlib
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._calibration.batches import Batch
from torchq._models.slots import quantized_layers
from torchq._tensor.qtensor import QTensor
from torchq.nn._kinds.kind import LayerKind
from torchq.nn._read_only import ReadOnlyTensor

# transformers sets this private attribute on each module and tensor that it has initialized, and
# leaves alone whatever has it. Without it, a read-only weight would be filled with random values.
_IS_INITIALIZED = "_is_hf_initialized"
setattr(QTensor, _IS_INITIALIZED, True)
setattr(ReadOnlyTensor, _IS_INITIALIZED, True)
_STATE = "torchq._integrations.transformers.quantization_state"


class TransposedLinearKind(LayerKind):
    """transformers' `Conv1D`, which is a linear layer whose weight has a column for each output."""

    quantized_class = nn.TransposedLinear
    prepared_class = nn.qat.TransposedLinear
    rounds_inputs = reorders_inputs = is_positionwise = takes_every_qtype = True

    @functools.cached_property
    def float_class(self) -> type[Module]:  # type: ignore[override]
        from transformers.pytorch_utils import Conv1D

        return Conv1D

    def covers(self, layer_class: type) -> bool:
        if layer_class.__module__ == "transformers.pytorch_utils":
            return layer_class is self.float_class
        return layer_class in (self.quantized_class, self.prepared_class)

    def as_matrix(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return weight.T

    def as_weight(self, layer: Any, name: str, matrix: Tensor) -> Tensor:
        return matrix.T

    def channel_dim(self, layer: Any) -> int:
        return -1

    def finish_quantizing(self, layer: Any) -> None:
        layer.out_features, layer.in_features = layer.matrix.rows, layer.matrix.columns

    def finish_restoring(self, layer: Any) -> None:
        layer.nx, layer.nf = layer.weight.shape


def forward_to(name: str, model: Module, *arguments: Any) -> None:
    """Passes an event on to this function of `quantization_state`, if it concerns transformers."""
    if _involves_transformers(model):
        getattr(importlib.import_module(_STATE), name)(model, *arguments)


def on_submodule_added(parent: Module, name: str, child: Module | None) -> None:
    """Makes sure that a model saves a quantized layer that was put into it by hand."""
    is_pending = "transformers.modeling_utils" in sys.modules and _STATE not in sys.modules
    if (
        is_pending
        and child is not None
        and quantized_layers(child)
        and _involves_transformers(parent)
    ):
        importlib.import_module(_STATE)


def make_batches(model: Module, example: Batch | None, random: torch.Generator) -> list[Batch]:
    if not _involves_transformers(model):
        return []
    from torchq._integrations.transformers import synthetic_batches

    return synthetic_batches.make_batches(model, example, random)


def _involves_transformers(model: Module) -> bool:
    """Returns whether this is one of transformers' models, holds one, or is a part of one."""
    if "transformers.modeling_utils" not in sys.modules:
        return False
    classes = {base for module in model.modules() for base in type(module).__mro__}
    return any(each.__module__.startswith("transformers.") for each in classes) or any(
        _IS_INITIALIZED in vars(module) for module in model.modules()
    )


def prepare_for_fusing(module: Module) -> None:
    """Any module may be given one of transformers' caches, once those have been imported."""
    if "transformers.cache_utils" in sys.modules:
        importlib.import_module("torchq._integrations.transformers.fusing")

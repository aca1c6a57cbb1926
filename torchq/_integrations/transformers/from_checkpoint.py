"""Rebuilds a quantized model while `from_pretrained` reads a torchq checkpoint."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._integrations.transformers import internals
from torchq._integrations.transformers.prequantized import RebuiltLoading, tie_absent_heads
from torchq._models.modules import joined
from torchq._storage.files import Checkpoint, opened
from torchq._storage.manifest import PARTS
from torchq._storage.rebuilding import read_matrix, rebuild


class SavedLoading(RebuiltLoading):
    """Each matrix is on the meta device until transformers has finished, and is read only then."""

    _checkpoint: Checkpoint

    def __init__(self, model: Any, files: list[str] | None) -> None:
        if not files:
            raise ValueError("torchq: a quantized model must be loaded from its files")
        self._model, self._files = model, files

        def place(name: str, weight: Tensor) -> tuple[torch.device, torch.dtype]:
            return torch.device("meta"), internals.dtype_of_layer(model, name, weight.dtype)

        with opened(*files) as checkpoint:
            self._labels = rebuild(model, checkpoint, self._find, place)
            self._claim_matrices(checkpoint)
            self._restore_ties(checkpoint)
            prefix = f"{model.base_model_prefix}."
            for name, parameter in model.named_parameters():
                for stored in {name, name.removeprefix(prefix), prefix + name}:
                    checkpoint.check_dtype(stored, parameter)
        super().__init__(model)

    def finish(self, model: Module) -> None:
        with opened(*self._files) as self._checkpoint:
            self._checkpoint.verify()
            super().finish(model)

    def _matrix_for(self, stand_in: nn.Matrix, *, is_only: bool) -> nn.Matrix:
        label, dtype = self._labels[stand_in], stand_in.dtype_marker.dtype
        return read_matrix(self._checkpoint, label, torch.device("cpu"), dtype)

    def _find(self, name: str) -> Module | None:
        """Finds a layer, though the checkpoint may have been saved with another head, or none."""
        prefix = f"{self._model.base_model_prefix}."
        for candidate in (name, name.removeprefix(prefix), prefix + name):
            with suppress(AttributeError):
                return self._model.get_submodule(candidate)  # type: ignore[no-any-return]
        return None

    def _claim_matrices(self, checkpoint: Checkpoint) -> None:
        """Has transformers report, of our tensors, only those that this model has no layer for."""
        entries, unused = checkpoint.manifest.entries, []
        for label, entry in entries.items():
            owner = entries[entry.matrix].layer if entry.matrix in entries else entry.matrix
            if self._find(entry.layer) is None:
                unused.append(joined(entry.layer, entry.attributes.matrix))
            elif self._find(owner) is None:
                raise ValueError(
                    f"torchq: {label!r} is stored as {entry.matrix!r}, which "
                    f"{type(self._model).__name__} lacks; load it with the class that saved it"
                )
        others = "".join(rf"(?!{re.escape(name)}\.)" for name in unused)
        ours = rf"^{others}.*matrix\.({'|'.join(PARTS)})$"
        internals.ignore_unexpected_keys(self._model, [ours, *map(re.escape, checkpoint.guards)])

    def _restore_ties(self, checkpoint: Checkpoint) -> None:
        """Ties weights that the file leaves out: a head that it never had, or one tied by hand."""
        model, ties = self._model, self._model.all_tied_weights_keys
        floating = dict(model.named_parameters(remove_duplicate=False))
        tie_absent_heads(model, lambda name: checkpoint.stored_name(name) is None)
        for alias, name in checkpoint.manifest.aliases.items():
            if alias in floating and name in floating and not {alias, name} & ties.keys():
                ties[alias] = name

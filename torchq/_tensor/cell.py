"""Holds a QTensor's contents. This is the only place where they can be replaced."""

import weakref
from dataclasses import replace

import torch

from torchq._tensor.stored import Stored


class Cell:
    """Holds what a QTensor stores. Its detached aliases share it, so `copy_` reaches them all.

    A view has a cell of its own, whose `owner` is the cell that its memory belongs to.
    `is_weight` marks a layer's weight and its views.
    """

    __slots__ = ("__weakref__", "is_weight", "owner", "stored")

    def __init__(self, stored: Stored, view_of: "Cell | None" = None) -> None:
        self.stored = stored
        self.is_weight: bool = view_of is not None and view_of.is_weight
        self.owner: weakref.ref[Cell] | None = None if view_of is None else view_of._root

    @property
    def _root(self) -> "weakref.ref[Cell]":
        return self.owner or weakref.ref(self)

    def shares_memory_with(self, other: "Cell") -> bool:
        return self._root is other._root

    def assign(self, source: Stored) -> None:
        """Copies `source` into this cell.

        It writes into the existing memory where it can, as shared memory and CUDA graphs need.
        While a view is alive it takes new memory instead, and the view keeps the old values. A view
        may share the codes but not the parameters, so a write in place would corrupt it.
        """
        target = self.stored
        if _structure(source) == _structure(target) and not weakref.getweakrefcount(self):
            for name, part in target.parts.items():
                part.copy_(source.parts[name])
        else:
            copy = source.map(lambda part: part.to(target.codes.device, copy=True))
            self.stored = replace(copy, dtype=target.dtype)


def _structure(stored: Stored) -> tuple[object, ...]:
    """Returns everything that must be equal for one set of tensors to be copied into another."""
    parts: dict[str, tuple[torch.Size, torch.dtype]] = {
        name: (part.shape, part.dtype) for name, part in stored.parts.items()
    }
    return stored.scheme.qtype, stored.scheme.extents(len(stored.size)), stored.packed_dim, parts

"""Keeps a fused model's packed weights, in the place of their stored codes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._fusion.capture import CaptureError
from torchq._torch_internals import buffer_table


class PackedWeights:
    """Packs each matrix of a model once, for all the graphs that are captured from it.

    Tracing needs only the shape of a tensor. So once codes are packed, the model is given a
    *hollow* tensor for them, which has their shape and no memory, and can still be captured again.
    """

    def __init__(self, model: Module) -> None:
        self._model = model
        # By the identity of the codes, which are held too so that it can't be reused.
        self._packed: dict[int, tuple[Tensor, dict[object, Any]]] = {}
        self._hollow: set[int] = set()

    @property
    def nbytes(self) -> int:
        return sum(w.packed_bytes for _, forms in self._packed.values() for w in forms.values())

    def find(self, codes: Tensor, form: tuple[bool, int, int]) -> Any:
        """Returns the codes as they were packed with these arguments, or None."""
        found = self._packed.get(id(codes), (codes, {}))[1].get(form)
        if found is None:
            self.check_readable(codes)
        return found

    def pack(self, codes: Tensor, form: tuple[bool, int, int], weights: Any) -> None:
        weights.pack(*form)
        self._packed.setdefault(id(codes), (codes, {}))[1][form] = weights

    def check_readable(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._hollow:
            raise CaptureError(
                "this call uses a weight in another way than the example did, and that weight is "
                "now packed; fuse the model again, with this call as the example"
            )
        return tensor

    def drop_stored_codes(self, still_used: list[Tensor]) -> None:
        """Makes the packed codes hollow, unless some graph also reads them as they were stored."""
        hollows = {}
        for key in self._packed.keys() - self._hollow - set(map(id, still_used)):
            codes, forms = self._packed.pop(key)
            hollow = hollows[key] = torch.zeros((), dtype=codes.dtype).expand(codes.shape)
            self._packed[id(hollow)] = hollow, forms
            self._hollow.add(id(hollow))
        for table in map(buffer_table, self._model.modules()):
            table.update({n: hollows[id(t)] for n, t in table.items() if id(t) in hollows})

"""Keeps a matrix's packed weights in the place of its stored codes, while nothing else needs those."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchq._library import native
from torchq._torch_internals import DisableTorchFunction, storage_use_count, write_count


class PackedBuffers(dict[str, Any]):
    """A `Matrix`'s table of buffers, which unpacks the codes whenever something asks for them.

    What the dict itself holds for them is a tensor with no memory. A new one takes its place when
    the codes change, which is how a graph's snapshot notices.

    Args:
        unsettled: Where it lists itself, weakly, for as long as it holds both forms.
    """

    def __init__(self, buffers: dict[str, Any], unsettled: dict[int, Any]) -> None:
        super().__init__(buffers)
        self._unsettled = unsettled
        self._forms: dict[object, Any] = {}

    def pack(self, weights: Any, form: tuple[bool, int, int]) -> Any:
        """Takes the stored matrix, and the other arguments of `native.PackedWeights`."""
        if form not in self._forms:
            packed = native.PackedWeights(weights, *form)
            if not self._forms:
                self._hold(codes := self["codes"])
                dict.__setitem__(self, "codes", torch.empty_like(codes, device="meta"))
            self._forms[form] = packed
        return self._forms[form]

    def _hold(self, codes: Tensor) -> None:
        # An alias keeps the memory and counts its writes, but leaves the codes themselves to die.
        self._alias: Tensor | None = codes.detach()
        self._handed_out, self._last = weakref.ref(codes), codes
        self._marks = self._fingerprint(codes)
        self._unsettled[id(self)] = weakref.ref(self)

    @staticmethod
    def _fingerprint(codes: Tensor) -> object:
        """A write through `.data` isn't counted, so this looks at some codes too."""
        return write_count(codes), ctypes.string_at(codes.data_ptr(), min(codes.nbytes, 256))

    def settle(self) -> bool:
        """Follows a write to the codes, or frees them if unused since the last time.

        Returns whether they are still in memory.
        """
        alias = self._alias if self._forms else None
        if alias is None:
            return False
        handed_out = self._handed_out()
        if self._fingerprint(alias if handed_out is None else handed_out) != self._marks:
            codes, self._forms = self["codes"], {}
            dict.__setitem__(self, "codes", codes)
            return False
        was_used, self._last = self._last is not None, None
        if not was_used and storage_use_count(alias) == 1:
            self._alias = None
        return self._alias is not None

    def forget_use(self) -> None:
        self._last = None  # type: ignore[assignment]

    def __getitem__(self, name: str) -> Any:
        if name != "codes" or not self._forms:
            return dict.__getitem__(self, name)
        codes, alias = self._handed_out(), self._alias
        with DisableTorchFunction(), torch.inference_mode(False):
            if alias is None:
                self._hold(codes := next(iter(self._forms.values())).unpack())
            elif codes is None:
                self._handed_out = weakref.ref(codes := alias.detach())
        self._last = codes
        return codes

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "codes" and self._forms:
            if value is self._handed_out():
                return
            self._forms, self._alias, self._last = {}, None, None
        dict.__setitem__(self, name, value)

    def __iter__(self) -> Iterator[str]:
        """Makes `dict` and `update` copy this through `__getitem__`."""
        return dict.__iter__(self)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)

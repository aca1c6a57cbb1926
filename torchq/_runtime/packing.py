"""Keeps a matrix's packed weights in the place of its codes, while nothing else needs those."""

import ctypes
import sys
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from torchq._library import native
from torchq._torch_internals import (
    DisableTorchFunction,
    buffer_table,
    is_only_owner,
    set_buffer_table,
    write_count,
)
from torchq.nn._matrix import Matrix

# The arguments of `native.PackedWeights` that follow the stored matrix.
Form = tuple[bool, int, int]
_SAMPLED_BYTES = 128


class _HeldCodes:
    """Codes that are in memory beside their packed form, with the marks that tell a write."""

    def __init__(self, codes: Tensor) -> None:
        self.codes, self.was_read = codes, False
        self._writes, self._address = write_count(codes), codes.data_ptr()
        # A write through `.data` isn't counted, so some codes are compared too.
        size = min(codes.nbytes, _SAMPLED_BYTES)
        self._sample = (ctypes.c_char * size).from_address(self._address)
        self._sampled = self._sample.raw
        # Hashing all of them takes as long as a call, so that waits until something has asked.
        self._bytes = (ctypes.c_char * codes.nbytes).from_address(self._address)
        self._digest = self._hash()

    def _hash(self) -> int:
        # Imported here, so that the ops and the layers work where it is not installed.
        import xxhash

        return xxhash.xxh3_64_intdigest(self._bytes)

    def is_unchanged(self) -> bool:
        return (
            write_count(self.codes) == self._writes
            and self.codes.data_ptr() == self._address
            and self._sample.raw == self._sampled
            and not (self.was_read and self._hash() != self._digest)
        )

    def is_needed(self) -> bool:
        """Returns whether anything else holds the codes, or has read them since the last time."""
        was_read, self.was_read = self.was_read, False
        # The two references are this attribute and the argument.
        return was_read or sys.getrefcount(self.codes) > 2 or not is_only_owner(self.codes)


class _FreedCodes:
    """Stands for codes that are not in memory.

    Code that torch 2.11 has compiled reads `codes` without checking that they are still held.
    """

    def __init__(self, table: "PackedBuffers") -> None:
        self._table = weakref.proxy(table)

    @property
    def codes(self) -> Any:
        return self._table["codes"]


class Packer:
    """Packs the matrices of one model, and looks after those that are in memory in both forms."""

    def __init__(self) -> None:
        self.unsettled: dict[int, weakref.ref[PackedBuffers]] = {}

    def pack(self, matrix: Matrix, weights: Any, form: Form) -> Any:
        table = buffer_table(matrix)
        if not isinstance(table, PackedBuffers):
            table = PackedBuffers(table, self)
            set_buffer_table(matrix, table)
        return table.pack(weights, form)

    def settle(self) -> None:
        """Follows each write to codes, and frees those that nothing needs."""
        for key, reference in list(self.unsettled.items()):
            table = reference()
            if table is None or not table.settle():
                self.unsettled.pop(key, None)


class PackedBuffers(dict[str, Any]):
    """A `Matrix`'s table of buffers, which unpacks the codes whenever something asks for them.

    What the dict itself holds for them is a tensor with no memory. A new one takes its place when
    the codes change, which is how a graph's snapshot notices.
    """

    def __init__(self, buffers: dict[str, Any], packer: Packer) -> None:
        super().__init__(buffers)
        self._packer = packer
        self._forms: dict[Form, Any] = {}
        self._held: _HeldCodes | _FreedCodes = _FreedCodes(self)

    def pack(self, weights: Any, form: Form) -> Any:
        if form not in self._forms:
            packed = native.PackedWeights(weights, *form)
            if not self._forms:
                codes = self._hold(self["codes"]).codes
                super().__setitem__("codes", torch.empty_like(codes, device="meta"))
            self._forms[form] = packed
        if isinstance(held := self._held, _HeldCodes):
            held.was_read = False  # The capture's own reads are over.
        return self._forms[form]

    def _hold(self, codes: Tensor) -> _HeldCodes:
        self._held = held = _HeldCodes(codes)
        self._packer.unsettled[id(self)] = weakref.ref(self)
        return held

    def settle(self) -> bool:
        """Returns whether both forms are still in memory."""
        if not isinstance(held := self._held, _HeldCodes):
            return False
        if not held.is_unchanged():
            self._replace_codes(held.codes)
        elif not held.is_needed():
            self._held = _FreedCodes(self)
        return isinstance(self._held, _HeldCodes)

    def _replace_codes(self, codes: Tensor | None) -> None:
        super().__setitem__("codes", codes)
        self._forms, self._held = {}, _FreedCodes(self)

    def __getitem__(self, name: str) -> Any:
        held, forms = self._held, self._forms
        if name != "codes" or not forms:
            return super().__getitem__(name)
        if not isinstance(held, _HeldCodes):
            with DisableTorchFunction(), torch.inference_mode(False):
                held = self._hold(next(iter(forms.values())).unpack())
        if not torch.compiler.is_dynamo_compiling():  # It would warn of a side effect.
            held.was_read = True
        return held.codes

    def __setitem__(self, name: str, value: Any) -> None:
        if name != "codes":
            super().__setitem__(name, value)
        elif not isinstance(self._held, _HeldCodes) or value is not self._held.codes:
            self._replace_codes(value)

    def __delitem__(self, name: str) -> None:
        self[name] = None
        super().__delitem__(name)

    def __iter__(self) -> Iterator[str]:
        """Makes `dict` and `update` copy this through `__getitem__`."""
        return super().__iter__()

    # A dict's own methods would pass by the ones above.
    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def get(self, name: str, default: Any = None) -> Any:
        return MutableMapping.get(self, name, default)

    def pop(self, name: str, *default: Any) -> Any:
        if name == "codes" and name in self:
            self._replace_codes(self[name])
        return super().pop(name, *default)

    def update(self, *args: Any, **kwargs: Any) -> None:
        MutableMapping.update(self, *args, **kwargs)

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.copy(),)

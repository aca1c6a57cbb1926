"""Copies activations, and holds them in memory or in temporary files, keeping views as views."""

import warnings
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, UntypedStorage

from torchq._memory import on_disk

Key = TypeVar("Key")
# For each storage that has been copied, its copy.
StorageCopies = MutableMapping[UntypedStorage, UntypedStorage]


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """Returns the tensor's memory, if that with its dtype and strides is all there is to it."""
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.untyped_storage() if is_dense and not is_special else None


@torch.inference_mode(False)
def copy_of(
    tensor: Tensor, copies: StorageCopies, copy_bytes: Callable[[Tensor], Tensor] = Tensor.clone
) -> Tensor:
    """Copies a tensor, so that it shares memory with the copies of those that it shared it with."""
    if (storage := storage_of(tensor)) is None:
        return tensor.detach().clone()
    if storage not in copies:
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        copies[storage] = copy_bytes(whole).untyped_storage()
    empty: Any = torch.empty(0, dtype=tensor.dtype, device=copies[storage].device)
    return empty.set_(copies[storage], tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[no-any-return]


class MemoryLimit:
    """The bytes that are left for the activations of all waiting batches."""

    def __init__(self, free_bytes: float) -> None:
        self.free_bytes = free_bytes


class Activations(Generic[Key]):
    """The tensors of one waiting batch. They go to temporary files if the limit is reached."""

    def __init__(self, tensors: dict[Key, Tensor], limit: MemoryLimit) -> None:
        self.limit, self._bytes = limit, 0
        self._tensors, self._devices = tensors, {key: x.device for key, x in tensors.items()}
        if (size := bytes_of(tensors.values())) <= limit.free_bytes:
            self._bytes, limit.free_bytes = size, limit.free_bytes - size
            return
        copies: StorageCopies = {}
        try:
            self._tensors = {
                key: copy_of(x, copies, lambda whole: on_disk(whole.cpu()))
                for key, x in tensors.items()
            }
        except OSError as error:
            limit.free_bytes = torch.inf
            warnings.warn(
                f"torchq: the batches may be too large for memory, and can't wait in temporary "
                f"files ({error}); set TMPDIR to a folder with room for them",
                stacklevel=1,
            )

    def __del__(self) -> None:
        self.limit.free_bytes += self._bytes

    def load(self, *, copy: bool = False) -> dict[Key, Tensor]:
        """Returns the tensors on their own devices."""
        copies: StorageCopies = {}
        loaded = dict(self._tensors)
        for key, device in self._devices.items():
            if copy or loaded[key].device != device:
                move = partial(Tensor.to, device=device, copy=True)
                loaded[key] = copy_of(loaded[key], copies, move)
        return loaded


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes() for each in set(map(storage_of, tensors)) if each is not None)

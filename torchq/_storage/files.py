"""Opens and writes the safetensors files of a checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Parameter

from torchq._models.modules import joined
from torchq._storage import checksums
from torchq._storage.atomic import PathLike, check_is_file, replacing, reserve
from torchq._storage.manifest import Manifest


class Checkpoint:
    """The open files of one checkpoint."""

    def __init__(self, files: dict[Path, Any]) -> None:
        path, first = next(iter(files.items()))
        self.manifest = Manifest.parse(first.metadata(), path)
        self._files = {name: file for file in files.values() for name in file.keys()}  # noqa: SIM118
        for alias, name in self.manifest.aliases.items():
            if alias in self._files or name in self.manifest.aliases:
                raise ValueError(
                    f"torchq: {path} is damaged: {alias!r} is given as another name for {name!r}, "
                    "but one of them is also stored in another way"
                )
        weights = (joined(entry.layer, entry.weight) for entry in self.manifest.entries.values())
        # Empty tensors, which stop a reader that would take the file for a float model's.
        self.guards = [name for name in weights if self._files.pop(name, None)]

    @property
    def stored_names(self) -> list[str]:
        return list(self._files)

    def __contains__(self, name: object) -> bool:
        return self.stored_name(str(name)) is not None

    def stored_name(self, name: str) -> str | None:
        name = self.manifest.aliases.get(name, name)
        return name if name in self._files else None

    def get(self, name: str) -> Tensor | None:
        """Returns a view of the file, which must be copied to outlast it, or None."""
        stored = self.stored_name(name)
        return None if stored is None else self._files[stored].get_tensor(stored)

    def verify(self) -> None:
        """Raises unless the files have just the tensors that were saved, to the bit."""
        if (expected := self.manifest.checksums) is None:
            return
        for name, file in self._files.items():
            if checksums.of_tensor(name, file.get_tensor(name)) not in expected:
                raise ValueError(
                    f"torchq: the checkpoint's {name!r} is damaged: its checksum is wrong"
                )
        if lost := len(expected) - len(self._files):
            raise ValueError(f"torchq: the checkpoint is damaged: it has lost {lost} tensors")

    def check_dtype(self, name: str, present: Tensor) -> None:
        """Raises if a floating parameter is stored as integers, which a cast would hide."""
        saved = self.get(name) if isinstance(present, Parameter) else None
        if saved is not None and _is_integral(saved) != _is_integral(present):
            raise ValueError(
                f"torchq: the checkpoint's {name!r} is damaged: it is {saved.dtype}, but the "
                f"model's is {present.dtype}"
            )


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


@contextmanager
def opened(*paths: PathLike) -> Iterator[Checkpoint]:
    with ExitStack() as stack:
        yield Checkpoint({p: stack.enter_context(open_safetensors(p)) for p in map(Path, paths)})


def open_safetensors(path: Path) -> Any:
    check_is_file(path)
    # safetensors would report any failure to open a file as its absence.
    path.open("rb").close()
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(
            f"torchq: {path} is cut short, or is not a safetensors file ({error})"
        ) from error


def write(path: PathLike, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as draft:
        reserve(draft, sum(tensor.nbytes for tensor in tensors.values()))
        save_file({name: _compact(tensor) for name, tensor in tensors.items()}, draft, metadata)


def _compact(tensor: Tensor) -> Tensor:
    """Copies a view that overlaps another or has gaps, since safetensors refuses those."""
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)

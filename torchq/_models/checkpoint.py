"""Saves and loads a quantized model as one safetensors file."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models.layers import check_model, named_layers, undoing
from torchq._models.layout import Layout, MismatchError, contents, joined, rebuild
from torchq._models.pretrained import tell_transformers

Model = TypeVar("Model", bound=Module)
PathLike = str | os.PathLike[str]


def save(model: Module, path: PathLike) -> None:
    """Writes the model's tensors, and how its layers are quantized. A failure leaves `path` as is.

    >>> torchq.save(torchq.quantize_model(torch.nn.Linear(64, 8)), "layer.safetensors")
    """
    check_model(model)
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"torchq: can't save in {path.parent}, which is not a folder")
    _check_is_no_folder(path)
    # A meta-device model can't recompute the buffers that a state_dict leaves out.
    unsaved = {name: buffer.detach() for name, buffer in _transient_buffers(model).items()}
    tensors, metadata = contents(model, model.state_dict() | unsaved)
    with TemporaryDirectory(prefix=".torchq-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        save_file({name: _alone(tensor) for name, tensor in tensors.items()}, draft, metadata)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)


def _check_is_no_folder(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"torchq: {path} is a folder; name a file in it")


def _alone(tensor: Tensor) -> Tensor:
    """safetensors refuses views that overlap or have gaps."""
    whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if whole else tensor.clone(memory_format=torch.contiguous_format)


def _transient_buffers(model: Module) -> dict[str, Tensor]:
    return {
        joined(prefix, name): buffer
        for prefix, module in named_layers(model).items()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set
        and buffer is not None
        and not isinstance(module, nn.Matrix)
    }


class Checkpoint:
    """The open files of one checkpoint."""

    def __init__(self, files: dict[Path, Any]) -> None:
        path, first = next(iter(files.items()))
        self.layout = Layout.parse(first.metadata(), path)
        self._files = {name: file for file in files.values() for name in file.keys()}  # noqa: SIM118
        weights = (joined(name, "weight") for name in self.layout.layers)
        # Empty tensors, which stop a reader that would take the file for a float model's.
        self.guards = [name for name in weights if self._files.pop(name, None)]

    @property
    def stored_names(self) -> list[str]:
        return list(self._files)

    def stored_name(self, name: str) -> str | None:
        name = self.layout.aliases.get(name, name)
        return name if name in self._files else None

    def get(self, name: str) -> Tensor | None:
        """A view of the file, which must be copied to outlast it."""
        stored = self.stored_name(name)
        return None if stored is None else self._files[stored].get_tensor(stored)


@contextmanager
def opened(*paths: PathLike) -> Iterator[Checkpoint]:
    with ExitStack() as stack:
        files = {}
        for path in map(Path, paths):
            _check_is_no_folder(path)
            try:
                files[path] = stack.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise ValueError(
                    f"torchq: {path} is cut short, or is not a safetensors file ({error})"
                ) from error
        yield Checkpoint(files)


def load(model: Model, path: PathLike, *, device: torch.device | str | None = None) -> Model:
    """Quantizes the model in place as the file says, and gives it the file's tensors.

    The model may be on the meta device. It keeps its dtypes, and a failure leaves it as it was.

    Args:
        device: Where the tensors go. By default each stays where it is, or goes from meta to CPU.

    >>> with torch.device("meta"):
    ...     empty = torch.nn.Linear(64, 8)
    >>> torchq.load(empty, "layer.safetensors").weight.qtype
    'int8'
    """
    check_model(model)

    def place(name: str, tensor: Tensor) -> tuple[torch.device, torch.dtype]:
        return torch.device(device or ("cpu" if tensor.is_meta else tensor.device)), tensor.dtype

    def find(name: str) -> Module:
        try:
            return model.get_submodule(name)
        except AttributeError:
            raise MismatchError(f"there is no layer {name!r} here") from None

    with opened(path) as checkpoint, undoing(model):
        rebuild(model, checkpoint.layout, checkpoint.get, find, place)
        slots, transient = model.state_dict(keep_vars=True), _transient_buffers(model)
        # A buffer of another size is a cache, which the model can keep.
        needed = slots | {
            name: buffer
            for name, buffer in transient.items()
            if buffer.is_meta or getattr(checkpoint.get(name), "shape", None) == buffer.shape
        }
        _check_names(checkpoint, needed, transient)
        built = {joined(name, "matrix") for name in checkpoint.layout.layers}
        loaded: dict[object, Tensor] = {}
        for name, slot in needed.items():
            key = checkpoint.stored_name(name), type(slot), slot.shape
            if name.rpartition(".")[0] in built:
                continue
            if key not in loaded:
                loaded[key] = _copy_for(name, slot, checkpoint.get(name), *place(name, slot))
            needed[name] = loaded[key]
        state = OrderedDict((name, needed[name]) for name in slots)
        state._metadata = slots._metadata  # type: ignore[attr-defined]
        model.load_state_dict(state, assign=True)
        for name, buffer in transient.items():
            owner, _, role = name.rpartition(".")
            setattr(model.get_submodule(owner), role, needed.get(name, buffer).to(device))
    tell_transformers(model)
    return model


def _check_names(checkpoint: Checkpoint, needed: Iterable[str], optional: Iterable[str]) -> None:
    missing = [name for name in needed if checkpoint.stored_name(name) is None]
    if missing:
        raise MismatchError(f"it lacks {len(missing)} of the tensors here, such as {missing[0]!r}")
    known = {checkpoint.stored_name(name) for name in (*needed, *optional)}
    if extra := [name for name in checkpoint.stored_names if name not in known]:
        raise MismatchError(f"{len(extra)} of its tensors have no place here, such as {extra[0]!r}")


def _copy_for(
    name: str, slot: Tensor, saved: Any, device: torch.device, dtype: torch.dtype
) -> Tensor:
    if saved.shape != slot.shape:
        raise MismatchError(f"{name!r} is {list(saved.shape)} there, and {list(slot.shape)} here")
    copy: Tensor = saved.to(device, dtype, copy=True)
    return Parameter(copy, slot.requires_grad) if isinstance(slot, Parameter) else copy

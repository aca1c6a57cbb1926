"""Saves and loads a quantized model as one safetensors file."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._memory import release_freed_memory
from torchq._migrations.state_dicts import float_if_stored_so
from torchq._models import offloading
from torchq._models.listeners import notify_model_changed, notify_model_will_change
from torchq._models.modules import Model, check_model, joined, named_layers, rollback_on_error
from torchq._storage import files
from torchq._storage.atomic import PathLike
from torchq._storage.files import Checkpoint
from torchq._storage.manifest import contents
from torchq._storage.rebuilding import MismatchError, Placer, rebuild
from torchq._torch_internals import buffer_table, copy_state_metadata, unsaved_buffer_names
from torchq.nn._state import DESCRIPTION


def save(model: Module, path: PathLike) -> None:
    """Writes the model's tensors, and how its layers are quantized, as one safetensors file.

    If it fails, a file that was at `path` stays as it was.

    Args:
        model: The model to save.
        path: A new file, or a regular one to replace.

    Examples:
        >>> torchq.save(torchq.quantize_model(torch.nn.Linear(64, 8)), "layer.safetensors")
    """
    check_model(model)
    with offloading.reading_whole(model, "cpu"):
        # A meta-device model can't recompute the buffers that a state_dict leaves out.
        unsaved = {name: buffer.detach() for name, buffer in _unsaved_buffers(model).items()}
        files.write(path, *contents(model, model.state_dict() | unsaved))


def _unsaved_buffers(model: Module) -> dict[str, Tensor]:
    """Returns the buffers that a state_dict leaves out, apart from our own markers."""
    return {
        joined(prefix, name): buffer
        for prefix, module in named_layers(model).items()
        for name, buffer in buffer_table(module).items()
        if name in unsaved_buffer_names(module)
        and buffer is not None
        and not isinstance(module, nn.Matrix)
    }


def load(model: Model, path: PathLike, *, device: torch.device | str | None = None) -> Model:
    """Quantizes the model in place as the file says, and gives it the file's tensors.

    The model may be on the meta device. It keeps its dtypes, and a failure leaves it as it was.

    Args:
        model: The float architecture that was quantized and saved.
        path: A file that `torchq.save` wrote.
        device: Where the tensors go. By default each stays where it is, or goes from meta to CPU.

    Examples:
        >>> with torch.device("meta"):
        ...     empty = torch.nn.Linear(64, 8)
        >>> torchq.load(empty, "layer.safetensors").weight.qtype
        'int8'
    """
    check_model(model)
    return load_files(model, [path], device)


@torch.inference_mode(False)
@torch.no_grad()
def load_files(model: Model, paths: Iterable[PathLike], device: torch.device | str | None) -> Model:
    """Does the work of `load`, for a checkpoint that may have several shards."""
    notify_model_will_change(model)

    def place(name: str, tensor: Tensor) -> tuple[torch.device, torch.dtype]:
        return torch.device(device or ("cpu" if tensor.is_meta else tensor.device)), tensor.dtype

    def find(name: str) -> Module:
        try:
            return model.get_submodule(name)
        except AttributeError:
            raise MismatchError(f"there is no layer {name!r} here") from None

    offloading.index(model)
    editing = offloading.editing([model], reads=False)
    with files.opened(*paths) as checkpoint, editing, rollback_on_error(model):
        for name, layer in named_layers(model).items():
            float_if_stored_so(layer, checkpoint, name and f"{name}.")
        rebuild(model, checkpoint, find, place)
        checkpoint.verify()
        _load_other_tensors(model, checkpoint, place, device)
    release_freed_memory()
    notify_model_changed(model)
    return model


def _load_other_tensors(
    model: Module, checkpoint: Checkpoint, place: Placer, device: torch.device | str | None
) -> None:
    """Loads all that `rebuild` has not, into new tensors, so that a failure can be rolled back."""
    present, unsaved = model.state_dict(keep_vars=True), _unsaved_buffers(model)
    # A layer's entry takes the place of its description.
    for name in [n for n in present if n.endswith(f"matrix.{DESCRIPTION}") and n not in checkpoint]:
        del present[name]
    # A buffer of another size is a cache, which the model can keep.
    needed = present | {
        name: buffer
        for name, buffer in unsaved.items()
        if buffer.is_meta or getattr(checkpoint.get(name), "shape", None) == buffer.shape
    }
    _check_names(checkpoint, needed, unsaved)
    entries = checkpoint.manifest.entries.values()
    rebuilt = {joined(entry.layer, entry.attributes.matrix) for entry in entries}
    # Tensors that are stored under one name are tied, and share one copy.
    copies: dict[object, Tensor] = {}
    for name, tensor in needed.items():
        key = checkpoint.stored_name(name), type(tensor), tensor.shape
        if name.rpartition(".")[0] in rebuilt:
            continue
        if key not in copies:
            checkpoint.check_dtype(name, tensor)
            copies[key] = _copy_for(name, tensor, checkpoint.get(name), *place(name, tensor))
        needed[name] = copies[key]
    state = OrderedDict((name, needed[name]) for name in present)
    copy_state_metadata(present, state)
    model.load_state_dict(state, assign=True)
    for name, buffer in unsaved.items():
        owner, _, role = name.rpartition(".")
        setattr(model.get_submodule(owner), role, needed.get(name, buffer).to(device))


def _check_names(checkpoint: Checkpoint, needed: Iterable[str], optional: Iterable[str]) -> None:
    missing = [name for name in needed if checkpoint.stored_name(name) is None]
    if missing:
        raise MismatchError(f"it lacks {len(missing)} of the tensors here, such as {missing[0]!r}")
    known = {checkpoint.stored_name(name) for name in (*needed, *optional)}
    if extra := [name for name in checkpoint.stored_names if name not in known]:
        raise MismatchError(f"{len(extra)} of its tensors have no place here, such as {extra[0]!r}")


def _copy_for(
    name: str, present: Tensor, saved: Any, device: torch.device, dtype: torch.dtype
) -> Tensor:
    if saved.shape != present.shape:
        raise MismatchError(
            f"{name!r} is {list(saved.shape)} there, and {list(present.shape)} here"
        )
    copy: Tensor = saved.to(device, dtype, copy=True)
    return Parameter(copy, present.requires_grad) if isinstance(present, Parameter) else copy

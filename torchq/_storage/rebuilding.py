"""Changes the layers of a float model into those that a checkpoint describes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._linear_op import IMAGE_SCHEME
from torchq._models import batch_norms
from torchq._models.modules import BATCH_NORMS, joined
from torchq._models.obstacles import obstacle
from torchq._models.parent_modules import adjust_parents
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import (
    QuantizedWeight,
    adopt_quantized_weights,
    can_open,
    fold_weight_norms,
    is_opened,
    open_layers,
)
from torchq._storage.files import Checkpoint
from torchq._storage.manifest import INPUT_PARTS, PARTS, Entry
from torchq._tensor import saving
from torchq._tensor.cell import Cell
from torchq._tensor.qtensor import QTensor
from torchq.nn._layers import QuantizedLayer

# Returns the model's layer for a name in the checkpoint, or None to leave that layer out.
Finder = Callable[[str], Any]
# Given a layer's name and a tensor like its present weight, returns the device for its matrix and
# the dtype to decode to.
Placer = Callable[[str, Tensor], tuple[torch.device, torch.dtype]]


class MismatchError(ValueError):
    def __init__(self, detail: str) -> None:
        super().__init__(f"torchq: the checkpoint is from another model: {detail}")


def rebuild(
    model: Module, checkpoint: Checkpoint, find: Finder, place: Placer
) -> dict[nn.Matrix, str]:
    """Gives the model the checkpoint's layers and matrices, and returns each matrix's label.

    It reads none of the model's present values. The caller goes on to load the other tensors.
    """
    _open_layers(checkpoint, find)
    _fold_norms(model, checkpoint, find)
    by_layer: dict[str, dict[str, Entry]] = {}
    for label, entry in checkpoint.manifest.entries.items():
        by_layer.setdefault(entry.layer, {})[label] = entry
    matrices: dict[str, nn.Matrix] = {}
    labels = {}
    for name, entries in by_layer.items():
        if (layer := find(name)) is None:
            continue
        fold_weight_norms([layer])
        slots, weights = _matching_slots(name, layer, entries), {}
        for label, entry in entries.items():
            with _reporting_damage(label):
                parts = _parts(checkpoint, entry)
                if entry.matrix not in matrices:
                    device, dtype = place(name, _like_weight(slots[label]))
                    matrices[entry.matrix] = _matrix_of(entry, parts, device, dtype)
                    labels[matrices[entry.matrix]] = label
                weights[slots[label]] = _checked_weight(
                    entry, slots[label], matrices[entry.matrix], parts
                )
            _take_settings(label, slots[label], entry.settings)
        adopt_quantized_weights(layer, weights)
        for field, here in layer._structure().items():
            if (there := entry.structure.get(field, here)) != here:
                raise MismatchError(f"{name!r} has {field}={there!r} there, and {here!r} here")
    adjust_parents(model)
    return labels


def _take_settings(label: str, slot: Slot, settings: dict[str, Any]) -> None:
    for name in (name for name in slot.kind.stored_settings if name in settings):
        if settings[name] != (here := getattr(slot.layer, name)):
            warnings.warn(
                f"torchq: {label!r} was saved with {name}={settings[name]!r}, which takes the "
                f"place of {here!r}",
                stacklevel=4,
            )
            setattr(slot.layer, name, settings[name])


def read_matrix(
    checkpoint: Checkpoint, label: str, device: torch.device, dtype: torch.dtype
) -> nn.Matrix:
    """Copies a matrix out of the file. For the meta device it reads nothing but the shapes."""
    entry = checkpoint.manifest.entries[label]
    return _matrix_of(entry, _parts(checkpoint, entry), device, dtype)


def _matrix_of(
    entry: Entry, parts: dict[str, Tensor], device: torch.device, dtype: torch.dtype
) -> nn.Matrix:
    parts = {name: part for name, part in parts.items() if name in PARTS}
    if device.type == "meta":
        parts = {name: part.to("meta") for name, part in parts.items()}
    stored = saving.restore_matrix(parts | entry.scheme._asdict(), entry.size, dtype)
    matrix = nn.Matrix(QTensor(Cell(stored)))
    return matrix if stored.codes.device == device else matrix.to(device)


def _open_layers(checkpoint: Checkpoint, find: Finder) -> None:
    for name in checkpoint.manifest.opened:
        if (layer := find(name)) is not None and not is_opened(layer):
            if not can_open(layer):
                raise MismatchError(f"{name!r} is not an nn.MultiheadAttention here")
            open_layers([layer])


def _fold_norms(model: Module, checkpoint: Checkpoint, find: Finder) -> None:
    """Removes the norms that were folded, and makes room for the biases that this gave."""
    for name in checkpoint.manifest.folded:
        if (norm := find(name)) is not None and not isinstance(norm, nn.Folded):
            if not isinstance(norm, BATCH_NORMS) or norm is model:
                raise MismatchError(f"{name!r} is not a batch norm here")
            batch_norms.remove_norm(model, norm)
    for key in checkpoint.stored_names if checkpoint.manifest.folded else ():
        name, _, role = key.rpartition(".")
        if role == "bias" and batch_norms.takes_a_norm(layer := find(name)) and layer.bias is None:
            slot = slots_of(layer)[0]
            layer.bias = Parameter(_like_weight(slot).new_empty(slot.size[0]))


def _matching_slots(name: str, layer: Module, entries: dict[str, Entry]) -> dict[str, Slot]:
    """Returns the layer's slots by label, having checked that they are those of the entries."""
    slots = {slot.label(name): slot for slot in slots_of(layer)}
    for label, entry in entries.items():
        if {slot.kind.name for slot in slots.values()} != {entry.kind}:
            here = type(layer).__name__
            raise MismatchError(f"{label!r} is a {entry.kind} there, and a {here} here")
        if odd := sorted(slots.keys() ^ entries.keys()):
            side = "here" if odd[0] in slots else "there"
            raise MismatchError(f"the weight {odd[0]!r} is only {side}")
        if not isinstance(layer, QuantizedLayer) and (reason := obstacle(layer)):
            raise MismatchError(f"{label!r} is quantized there, but here {reason}")
        if (shape := slots[label].stored_shape) != entry.shape:
            raise MismatchError(f"{label!r} is {list(entry.shape)} there, and {list(shape)} here")
    return slots


def _like_weight(slot: Slot) -> Tensor:
    """Returns a tensor with the device and dtype of the slot's weight, floating or quantized."""
    if isinstance(slot.layer, QuantizedLayer):
        return slot.matrix.dtype_marker
    return slot.weight


@contextmanager
def _reporting_damage(label: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = str(error).removeprefix("torchq: ").removeprefix("a saved QTensor is damaged: ")
        raise ValueError(f"torchq: the checkpoint's {label!r} is damaged: {cause}") from error


def _parts(checkpoint: Checkpoint, entry: Entry) -> dict[str, Tensor]:
    """Returns views of the entry's tensors, which must be just those that it lists."""
    keys = checkpoint.manifest.matrix_keys(entry)
    keys |= {part: joined(entry.layer, getattr(entry.attributes, part)) for part in INPUT_PARTS}
    parts = {part: view for part, key in keys.items() if (view := checkpoint.get(key)) is not None}
    if parts.keys() != set(entry.parts):
        hint = "" if parts else "; is this one of several shards?"
        raise ValueError(f"it should have {list(entry.parts)}, but has {list(parts)}{hint}")
    return parts


def _checked_weight(
    entry: Entry, slot: Slot, matrix: nn.Matrix, parts: dict[str, Tensor]
) -> QuantizedWeight:
    scale, zero_point, order = map(parts.get, INPUT_PARTS)
    if (matrix.rows, matrix.columns) != entry.size:
        raise ValueError(f"it is tied to {entry.matrix!r}, which has another size")
    if scale is not None and (scale.shape, scale.dtype) != ((), torch.float32):
        raise ValueError(f"input_scale is {scale.dtype} of shape {list(scale.shape)}")
    if scale is not None and not any(entry.inputs):
        raise ValueError("it has an input_scale, but its input stays floating")
    has_images = slot.kind.has_input_zero_point
    if any(scheme and (scheme == IMAGE_SCHEME) != has_images for scheme in entry.inputs):
        raise ValueError(f"a {entry.kind} can't round its input as {entry.inputs}")
    if (zero_point is not None) != (has_images and scale is not None):
        raise ValueError(f"a {entry.kind} can't have the parts {list(entry.parts)}")
    if zero_point is not None and (
        (zero_point.shape, zero_point.dtype) != ((), torch.int64) or not 0 <= zero_point <= 255
    ):
        raise ValueError("input_zero_point is not one int64 from 0 to 255")
    if order is not None and not (
        slot.kind.reorders_inputs
        and (order.shape, order.dtype) == ((matrix.columns,), torch.int64)
        and torch.equal(order.sort().values, torch.arange(len(order), device=order.device))
    ):
        raise ValueError("input_order does not name each input of a linear layer once")
    return QuantizedWeight(matrix, entry.inputs, scale, zero_point, order)

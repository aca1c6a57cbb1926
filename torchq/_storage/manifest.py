"""A checkpoint's description of its quantized layers: how it is written, and how it is parsed."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._linear_op import IMAGE_SCHEME, InputScheme
from torchq._models import torch_ao_layers
from torchq._models.modules import joined, named_layers
from torchq._models.slots import Slot, slots_of
from torchq._models.swapping import InputSchemes, is_opened
from torchq._recipes import Activations, input_scheme_of
from torchq._storage import checksums
from torchq._tensor.scheme import Scheme
from torchq.nn._layers import Attributes, QuantizedLayer
from torchq.nn._state import DESCRIPTION

# Each format only adds to the one before, so one reader serves them all. Format 2 added more kinds
# of layer, an entry's `weight` and `input_order`. Format 3 added checksums and `structure`.
FORMAT = 3
KEY = "torchq"
PARTS = "codes", "scale", "zero_point", "offset", "tensor_scale"
INPUT_PARTS = "input_scale", "input_zero_point", "input_order"


@dataclass(frozen=True)
class Entry:
    """Describes one matrix of one layer.

    Attributes:
        layer, weight: The layer's name, and that of the float parameter in it.
        matrix: The label of the first entry that holds the same matrix.
        parts: Its tensors, even the optional ones, so that one that is lost can't pass unnoticed.
        settings: The values of the kind's `stored_settings`.
        structure: What the layer must have in common with the saved one, besides its shape.
    """

    layer: str
    weight: str
    kind: str
    matrix: str
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    scheme: Scheme
    inputs: InputSchemes
    settings: dict[str, Any]
    structure: dict[str, Any]

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])

    @property
    def attributes(self) -> Attributes:
        return Attributes.of(self.weight)


@dataclass(frozen=True)
class Manifest:
    """Everything that is needed to turn the float model into the one that was saved.

    Attributes:
        entries: The matrices, by the labels that `Slot.label` gives.
        opened: The layers, such as attention, whose weights have moved into children.
        folded: The batch norms that a convolution has taken over.
        aliases: For each tied tensor that is left out, the name that it is stored under.
        checksums: That of each tensor, or None for a file from before format 3.
    """

    entries: dict[str, Entry]
    opened: list[str]
    folded: list[str]
    aliases: dict[str, str]
    checksums: set[str] | None

    def matrix_keys(self, entry: Entry) -> dict[str, str]:
        """Returns the name under which each part of the entry's matrix is stored, if it has one."""
        owner = self.entries.get(entry.matrix)
        prefix = joined(owner.layer, owner.attributes.matrix) if owner else f"{entry.matrix}.matrix"
        return {part: joined(prefix, part) for part in PARTS}

    @staticmethod
    def parse(metadata: Mapping[str, str] | None, source: object) -> "Manifest":
        if not metadata or KEY not in metadata:
            raise ValueError(f"torchq: {source} is a safetensors file, but not a torchq checkpoint")
        try:
            fields = json.loads(metadata[KEY])
            if fields["format"] in range(1, FORMAT + 1):
                return Manifest(
                    {label: _entry(label, **entry) for label, entry in fields["layers"].items()},
                    [str(name) for name in fields["attention"]],
                    [str(name) for name in fields["folded"]],
                    {alias: str(name) for alias, name in fields["aliases"].items()},
                    _checksums(fields),
                )
            if not fields["format"] > FORMAT:
                raise ValueError(f"its format is {fields['format']}")
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"torchq: {source} has damaged metadata: {error!r}") from error
        raise ValueError(
            f"torchq: {source} is in the newer format {fields['format']}, but this torchq reads "
            f"formats up to {FORMAT}; upgrade torchq"
        )


def _checksums(fields: dict[str, Any]) -> set[str] | None:
    if fields["format"] < 3 and not fields.keys() & {"checksum", "checksums"}:
        return None
    if fields.pop("checksum") != checksums.of_fields(fields):
        raise ValueError("its checksum is wrong")
    return set(fields["checksums"].split())


def _entry(
    label: str,
    /,
    kind: str,
    matrix: str,
    shape: list[int],
    parts: list[str],
    qtype: str,
    axis: int | None,
    block_size: list[int] | None,
    cpu_activations: list[Any] | None = None,
    cuda_activations: list[Any] | None = None,
    weight: str = "weight",
    settings: dict[str, Any] | None = None,
    structure: dict[str, Any] | None = None,
) -> Entry:
    if len(torch.Size(shape)) < 2 or not set(parts) <= {*PARTS, *INPUT_PARTS}:
        raise ValueError(f"a layer has shape {shape} and parts {parts}")
    layer, _, last = label.rpartition(".")
    if weight not in ("weight", last):
        raise ValueError(f"{label!r} is given as the weight {weight!r}")
    cpu, cuda = (_input_scheme(fields, parts) for fields in (cpu_activations, cuda_activations))
    return Entry(
        layer=label if weight == "weight" else layer,
        weight=weight,
        kind=str(kind),
        matrix=str(matrix),
        shape=tuple(shape),
        parts=tuple(parts),
        scheme=Scheme.of(qtype, axis, block_size),
        inputs=InputSchemes(cpu, cuda),
        settings=dict(settings or {}),
        structure=dict(structure or {}),
    )


def _input_scheme(fields: list[Any] | None, parts: list[str]) -> InputScheme | None:
    if fields == list(IMAGE_SCHEME):
        return IMAGE_SCHEME
    # Activations checks the values.
    activations = Activations(*fields) if fields else None
    return input_scheme_of(activations, is_static="input_scale" in parts)


def contents(model: Module, tensors: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns what a file of these tensors holds: each of them once, and the metadata."""
    if any(map(torch_ao_layers.is_quantized_by_torch, model.modules())):
        raise ValueError(f"torchq: {torch_ao_layers.CONVERT_FIRST}")
    layers, entries, tensors = named_layers(model), {}, dict(tensors)
    owners: dict[Module, str] = {}
    for name, layer in layers.items():
        for slot in slots_of(layer) if isinstance(layer, QuantizedLayer) else ():
            label = slot.label(name)
            entries[label] = _describe(slot, owners.setdefault(slot.matrix, label))
            # The entry says all that this does.
            tensors.pop(joined(name, slot.attributes.matrix, DESCRIPTION), None)
    stored, aliases = _without_aliases(tensors)
    fields = {
        "format": FORMAT,
        "layers": entries,
        "aliases": aliases,
        "attention": [name for name, layer in layers.items() if is_opened(layer)],
        "folded": [name for name, layer in layers.items() if isinstance(layer, nn.Folded)],
        "checksums": " ".join(checksums.of_tensor(*item) for item in sorted(stored.items())),
    }
    fields["checksum"] = checksums.of_fields(fields)
    return stored, {KEY: json.dumps(fields, separators=(",", ":"))}


def _without_aliases(tensors: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    first_names: dict[object, str] = {}
    stored, aliases = {}, {}
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            raise TypeError(
                f"torchq: a checkpoint holds plain tensors, but {name!r} is a "
                f"{type(tensor).__name__}; torch.save can store it"
            )
        if tensor.is_meta:
            raise ValueError(f"torchq: {name!r} is on the meta device, so it has no values to save")
        # safetensors would write the values from before a lazy conjugation or negation.
        tensor = tensor.resolve_conj().resolve_neg()
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        first = first_names.setdefault(place if tensor.numel() else name, name)
        if first == name:
            stored[name] = tensor
        else:
            aliases[name] = first
    return stored, aliases


def _describe(slot: Slot, owner: str) -> dict[str, Any]:
    matrix, inputs = slot.matrix, InputSchemes.of(slot.layer)
    if next(matrix.parameters(), None) is not None:
        raise ValueError(f"torchq: {owner!r} was made shardable; save the model before that")
    own = (part for part in PARTS if getattr(matrix, part) is not None)
    entry = {
        "kind": slot.kind.name,
        "matrix": owner,
        "shape": slot.stored_shape,
        "parts": [*own, *(part for part in INPUT_PARTS if getattr(slot, part) is not None)],
        "qtype": matrix.qtype,
        "axis": matrix.axis,
        "block_size": matrix.block_size,
    }
    optional = {
        "cpu_activations": inputs.cpu,
        "cuda_activations": inputs.cuda,
        "weight": None if slot.name == "weight" else slot.name,
        "structure": slot.layer._structure() or None,
        "settings": {name: getattr(slot.layer, name) for name in slot.kind.stored_settings} or None,
    }
    return entry | {field: value for field, value in optional.items() if value is not None}

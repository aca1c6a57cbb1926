"""A checkpoint's account of its quantized layers, from which a float model is rebuilt."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models import folding, layers
from torchq._qtypes import find_qtype
from torchq._recipes import Activations
from torchq._tensor import saving
from torchq._tensor.cell import Cell
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import Scheme

FORMAT = 1
KEY = "torchq"
PARTS = "codes", "scale", "zero_point", "offset", "tensor_scale"


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


@dataclass(frozen=True)
class Entry:
    """One layer. `matrix` names the first layer that holds the same matrix.

    `parts` names the optional tensors too, so that one that is lost can't pass unnoticed.
    """

    kind: str
    matrix: str
    shape: tuple[int, ...]
    parts: tuple[str, ...]
    scheme: Scheme
    cpu_activations: Activations | None
    cuda_activations: Activations | None

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0], math.prod(self.shape[1:])


@dataclass(frozen=True)
class Layout:
    """`aliases` has, for each tied tensor that is left out, the name that it is stored under."""

    layers: dict[str, Entry]
    attention: list[str]
    folded: list[str]
    aliases: dict[str, str]

    @staticmethod
    def parse(metadata: Mapping[str, str] | None, source: object) -> "Layout":
        if not metadata or KEY not in metadata:
            raise ValueError(f"torchq: {source} is a safetensors file, but not a torchq checkpoint")
        try:
            fields = json.loads(metadata[KEY])
            if fields["format"] == FORMAT:
                return Layout(
                    {name: _entry(**entry) for name, entry in fields["layers"].items()},
                    [str(name) for name in fields["attention"]],
                    [str(name) for name in fields["folded"]],
                    {alias: str(name) for alias, name in fields["aliases"].items()},
                )
            if not fields["format"] > FORMAT:
                raise ValueError(f"its format is {fields['format']}")
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"torchq: {source} has damaged metadata: {error!r}") from error
        raise ValueError(
            f"torchq: {source} is in the newer format {fields['format']}, but this torchq reads "
            f"formats up to {FORMAT}; upgrade torchq"
        )


def _entry(
    kind: str,
    matrix: str,
    shape: list[int],
    parts: list[str],
    qtype: str,
    axis: int | None,
    block_size: list[int] | None,
    cpu_activations: list[Any] | None = None,
    cuda_activations: list[Any] | None = None,
) -> Entry:
    if not 2 <= len(torch.Size(shape)) <= 4 or not set(parts) <= {*PARTS, "input_scale"}:
        raise ValueError(f"a layer has shape {shape} and parts {parts}")
    inputs = [Activations(*each) if each else None for each in (cpu_activations, cuda_activations)]
    scheme = Scheme.of(qtype, axis, block_size)
    return Entry(str(kind), str(matrix), tuple(shape), tuple(parts), scheme, *inputs)


def contents(model: Module, tensors: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """What a file holds: each tensor once, and the metadata."""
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
        place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        first = first_names.setdefault(place if tensor.numel() else name, name)
        if first == name:
            stored[name] = tensor
        else:
            aliases[name] = first

    named, entries = layers.named_layers(model), {}
    owners: dict[Module, str] = {}
    for name, layer in named.items():
        if isinstance(layer, layers.QUANTIZED):
            entries[name] = _describe(layer, owners.setdefault(layer.matrix, name))
    fields = {"format": FORMAT, "layers": entries, "aliases": aliases}
    for field, kind in (("attention", nn.MultiheadAttention), ("folded", nn.Folded)):
        fields[field] = [name for name, layer in named.items() if isinstance(layer, kind)]
    return stored, {KEY: json.dumps(fields, separators=(",", ":"))}


def _kind_name(kind: type) -> str:
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == nn.__name__)


def _shape(layer: Any) -> tuple[int, ...]:
    """Outputs first."""
    rows, columns = layers.matrix_of(layer).shape
    kernel = getattr(layer, "kernel_size", ())
    return rows, columns // math.prod(kernel), *kernel


def _describe(layer: Any, owner: str) -> dict[str, Any]:
    matrix, static = layer.matrix, getattr(layer, "input_scale", None) is not None
    if next(matrix.parameters(), None) is not None:
        raise ValueError(f"torchq: {owner!r} was made shardable; save the model before that")
    entry = {
        "kind": _kind_name(type(layer)),
        "matrix": owner,
        "shape": _shape(layer),
        "parts": [*matrix.state_dict(), *["input_scale"] * static],
    }
    entry |= {"qtype": matrix.qtype, "axis": matrix.axis, "block_size": matrix.block_size}
    if isinstance(layer, nn.Linear):
        inputs = {"cpu_activations": layer._on_cpu, "cuda_activations": layer._on_cuda}
        entry |= {name: each for name, each in inputs.items() if each[0]}
    return entry


class MismatchError(ValueError):
    def __init__(self, detail: str) -> None:
        super().__init__(f"torchq: the checkpoint is from another model: {detail}")


def rebuild(
    model: Module,
    layout: Layout,
    fetch: Callable[[str], Tensor | None],
    find: Callable[[str], Any],
    place: Callable[[str, Tensor], tuple[torch.device, torch.dtype]],
) -> None:
    """Makes the model's layers those of the layout.

    Args:
        fetch: Gives the tensor stored under a name, if there is one.
        find: Gives the model's layer for a name, or None to leave that one out.
        place: Gives a layer's device and the dtype to decode to, from its name and present weight.
    """
    attention = {name: layer for name in layout.attention if (layer := find(name)) is not None}
    for name, layer in attention.items():
        if not isinstance(layer, nn.MultiheadAttention) and not layers.is_closed_attention(layer):
            raise MismatchError(f"{name!r} is not an nn.MultiheadAttention here")
    layers.open_attention(list(filter(layers.is_closed_attention, attention.values())))

    for name in layout.folded:
        if (norm := find(name)) is not None and not isinstance(norm, nn.Folded):
            if not isinstance(norm, folding.NORMS) or norm is model:
                raise MismatchError(f"{name!r} is not a batch norm here")
            folding.take_out(model, norm)

    matrices: dict[str, nn.Matrix] = {}
    for name, entry in layout.layers.items():
        if (layer := find(name)) is None:
            continue
        weight = _checked_weight(name, layer, entry)
        gained_bias = layout.folded and "Conv" in entry.kind and layer.bias is None
        if gained_bias and fetch(joined(name, "bias")) is not None:
            layer.bias = Parameter(
                torch.empty(len(weight), device=weight.device, dtype=weight.dtype)
            )
        try:
            parts = _parts(name, entry, fetch)
            scale = parts.pop("input_scale", None)
            if entry.matrix not in matrices:
                device, dtype = place(name, weight)
                matrices[entry.matrix] = _matrix(entry, parts, dtype).to(device)
            matrix = matrices[entry.matrix]
            if (matrix.rows, matrix.columns) != entry.size:
                raise ValueError(f"it is tied to {entry.matrix!r}, which has another size")
            if scale is not None and (scale.shape, scale.dtype) != ((), torch.float32):
                raise ValueError(f"input_scale is {scale.dtype} of shape {list(scale.shape)}")
            layers.become(layer, matrix, entry.cpu_activations, entry.cuda_activations, scale)
        except ValueError as error:
            cause = str(error).removeprefix("torchq: ").removeprefix("a saved QTensor is damaged: ")
            raise ValueError(f"torchq: the checkpoint's {name!r} is damaged: {cause}") from error
    layers.avoid_fused_paths(model)


def _checked_weight(name: str, layer: Any, entry: Entry) -> Tensor:
    kind = layers.kind_of(layer)
    if kind is None or _kind_name(kind) != entry.kind or kind is nn.MultiheadAttention:
        raise MismatchError(f"{name!r} is a {entry.kind} there, and a {type(layer).__name__} here")
    if not isinstance(layer, layers.QUANTIZED) and (reason := layers.obstacle(layer)):
        raise MismatchError(f"{name!r} is quantized there, but here {reason}")
    if (shape := _shape(layer)) != entry.shape:
        raise MismatchError(f"{name!r} is {list(entry.shape)} there, and {list(shape)} here")
    return layers.matrix_of(layer)


def _parts(name: str, entry: Entry, fetch: Callable[[str], Tensor | None]) -> dict[str, Tensor]:
    keys = {part: joined(entry.matrix, "matrix", part) for part in PARTS}
    keys["input_scale"] = joined(name, "input_scale")
    parts = {part: tensor for part, key in keys.items() if (tensor := fetch(key)) is not None}
    if parts.keys() != set(entry.parts):
        hint = "" if parts else "; is this one of several shards?"
        raise ValueError(f"it should have {list(entry.parts)}, but has {list(parts)}{hint}")
    return parts


def _matrix(entry: Entry, state: dict[str, Tensor], dtype: torch.dtype) -> nn.Matrix:
    shape = {"size": entry.size, "packed_dim": 1 if find_qtype(entry.scheme.qtype).packed else None}
    stored = saving.restore({"format": 1, "dtype": dtype} | state | shape | entry.scheme._asdict())
    return nn.Matrix(QTensor(Cell(stored)))

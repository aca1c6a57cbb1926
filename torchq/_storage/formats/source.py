"""What a reader finds in another tool's files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchq._recipes import Recipe
from torchq._storage.formats.codes import Codes
from torchq._text import printable

FLOATS = torch.float16, torch.bfloat16, torch.float32
Settings = Mapping[str, Any]


class Encoded(NamedTuple):
    """A matrix that is still in its file, and whose sizes have been checked.

    Attributes:
        parts: Views of the bytes that it takes there.
        recipe: Only its activations count. They say how the layer will round its input.
    """

    parts: Sequence[Tensor]
    read: Callable[[], Codes]
    recipe: Recipe = Recipe()


@dataclass
class Source:
    """A reader takes each matrix's parts from `tensors`. transformers loads those that are left.

    Attributes:
        location: The model's name or folder, or the path of its GGUF file.
        matrices: Each has the name that its float weight would have in such a file.
        sampling: Arguments for a generation config, where the format has them.
    """

    method: str
    location: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    matrices: dict[str, Encoded] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)

    def layers_with(self, role: str) -> list[str]:
        return [name.removesuffix(f".{role}") for name in self.tensors if name.endswith(f".{role}")]

    def take(
        self, layer: str, role: str, dtypes: Sequence[torch.dtype], *shape: int | None
    ) -> Tensor:
        """Removes a tensor, having checked its dtype and any shape. None stands for any size."""
        tensor = self.tensors.pop(f"{layer}.{role}", None)
        if tensor is None:
            raise ValueError(f"it has no {role}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"its {role} is {tensor.dtype}, and should be {dtypes[0]}")
        fits = all(wanted in (None, n) for wanted, n in zip(shape, tensor.shape, strict=False))
        if not tensor.numel() or (shape and not (fits and len(shape) == tensor.ndim)):
            wanted = ", ".join("any" if n is None else str(n) for n in shape) or "not empty"
            raise ValueError(f"its {role} has the shape {list(tensor.shape)}, not [{wanted}]")
        return tensor


def check_settings(settings: Settings, known: str, **choices: Sequence[object]) -> None:
    """Refuses, by its name, any setting that the caller has not accounted for.

    A setting that is null or empty counts as left out.

    Args:
        known: The names, between spaces, of those that may have any value: the reader uses them,
            or they only say how the codes were chosen or which kernel is to run them.
        **choices: The values that each of the others may have.
    """
    if not isinstance(settings, Mapping):
        raise TypeError(f"{settings!r:.200} is not an object")
    for name, value in settings.items():
        if value in (None, {}, []) or name in ("quant_method", *known.split()):
            continue
        if (value.lower() if isinstance(value, str) else value) not in choices.get(name, ()):
            found = f"{printable(name[:200])} is {value!r:.200}"
            allowed = " or ".join(map(repr, choices.get(name, ())))
            cause = f"it must be {allowed}" if allowed else "torchq doesn't apply that setting"
            raise ValueError(f"torchq: can't read a model whose {found}; {cause}")


def is_wide_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def block_size_of(columns: int, blocks: int, stated: Sequence[object]) -> int:
    """Returns the size that cuts a row into this many blocks, of which the last may be short."""
    sizes = [size for size in stated if isinstance(size, int) and size > 0]
    fitting = [size for size in sizes if -(-columns // size) == blocks]
    if blocks == 1 or (columns % blocks == 0 and columns // blocks in sizes):
        return columns // blocks
    if not fitting:
        raise ValueError(f"it has {blocks} scales for {columns} weights, in groups of {sizes}")
    return fitting[0]


@contextmanager
def reading_layer(name: str) -> Iterator[None]:
    """Adds the layer's name to an error."""
    try:
        yield
    except ValueError as error:
        cause = str(error).removeprefix("torchq: ")
        raise ValueError(f"torchq: can't load {name!r}: {cause}") from error

"""Opens a GGUF file, and checks each size in it against the file's own.

gguf's reader makes two arrays for every token, which takes seconds and more memory than a small
model does. It also trusts the counts, so a damaged one keeps it busy for ever.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch
from torch import Tensor

# struct's letter for each of GGUF's types of value. The two gaps are strings and arrays.
_LETTERS, _STRING, _ARRAY = "BbHhIif?  Qqd", 8, 9
_MOST_DIMENSIONS = 4


class FileTensor(NamedTuple):
    """`shape` is in torch's order, and `blocks` is a view of the file with a row for each block."""

    kind: str
    shape: tuple[int, ...]
    blocks: Tensor


class _Cursor:
    def __init__(self, data: Tensor) -> None:
        self._data, self.place = memoryview(data.numpy().data), 0

    def take(self, count: int) -> memoryview:
        if count > len(self._data) - self.place:
            raise ValueError("its header runs past its end")
        self.place += count
        return self._data[self.place - count : self.place]

    def numbers(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{letter}"))
        return struct.unpack(f"<{count}{letter}", data)

    def string(self) -> str:
        return str(self.take(*self.numbers("Q")), "utf-8", "replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            return self._values(*self.numbers("I"), *self.numbers("Q"))
        (value,) = self._values(kind, 1)
        # The shortest decimal is the one that the model's config had.
        return float(str(numpy.float32(value))) if _LETTERS[kind] == "f" else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY or kind >= len(_LETTERS):
            raise ValueError(f"a value has the type {kind}")
        return list(self.numbers(_LETTERS[kind], count))


def opened(path: Path) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    """Returns the file's settings and its tensors, by name."""
    with path.open("rb") as file:
        start = file.read(8)
    if start[:4] != b"GGUF":
        raise ValueError(f"torchq: {path} is not a GGUF file")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise ValueError(f"torchq: {path} has GGUF version {version}, not little-endian 2 or 3")
    data = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8, device="cpu")
    try:
        return _parsed(data)
    except ValueError as error:
        raise ValueError(f"torchq: {path} is cut short or damaged: {error}") from None


def _parsed(data: Tensor) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    cursor = _Cursor(data)
    _, tensor_count, setting_count = cursor.numbers("Q", 3)
    settings = {cursor.string(): cursor.value() for _ in range(setting_count)}
    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name, (rank,) = cursor.string(), cursor.numbers("I")
        if not 1 <= rank <= _MOST_DIMENSIONS:
            raise ValueError(f"{name!r:.80} has {rank} dimensions")
        shape = cursor.numbers("Q", rank)[::-1]
        entries.append((name, shape, *cursor.numbers("I"), *cursor.numbers("Q")))
    alignment = settings.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 4 or alignment & alignment - 1:
        raise ValueError(f"its alignment is {alignment!r:.80}")
    body, tensors, end = data[cursor.place + -cursor.place % alignment :], {}, 0
    for name, shape, number, offset in sorted(entries, key=lambda entry: entry[3]):
        if number not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name!r} has the type {number}, which this version of gguf lacks")
        kind = gguf.GGMLQuantizationType(number)
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % weights or name in tensors:
            raise ValueError(f"{name!r} is given twice, or {list(shape)} is not whole blocks")
        if offset != end + -end % alignment:
            raise ValueError(f"{name!r} does not start where the tensor before it ends")
        if (end := offset + math.prod(shape) // weights * size) > len(body):
            raise ValueError(f"it ends {end - len(body):,} bytes before {name!r} does")
        tensors[name] = FileTensor(kind.name, shape, body[offset:end].view(-1, size))
    return settings, tensors

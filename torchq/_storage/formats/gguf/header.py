"""Opens a GGUF file, and checks each size in it against the file's own and against a limit.

gguf's reader makes two arrays for every token, which takes seconds and more memory than a small
model does. It also trusts the counts, so a damaged one keeps it busy for ever.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy
import torch
from torch import Tensor

from torchq._text import printable

# struct's letter for each of GGUF's types of value. The two gaps are strings and arrays.
_LETTERS, _STRING, _ARRAY = "BbHhIif?  Qqd", 8, 9
# docs/gguf.md states these, beside what real models have.
_LIMITS = {
    "parts": 1024,
    "keys": 1 << 14,
    "tensors": 1 << 16,
    "dimensions in a tensor": 4,
    "elements in its arrays": 1 << 22,
    "bytes in a name": 1024,
    "bytes in a string": 1 << 25,
    "bytes of header": 1 << 26,
}


class FileTensor(NamedTuple):
    """`shape` is in torch's order, and `blocks` is a view of the file with a row for each block."""

    kind: str
    shape: tuple[int, ...]
    blocks: Tensor


class _LimitError(ValueError):
    pass


def _within(count: int, what: str) -> int:
    if count > (most := _LIMITS[what]):
        raise _LimitError(f"it has {count:,} {what}, and torchq reads at most {most:,}")
    return count


class _Cursor:
    def __init__(self, data: Tensor) -> None:
        self._data, self.place, self._elements = memoryview(data.numpy().data), 0, 0

    def take(self, count: int) -> memoryview:
        if count > len(self._data) - self.place:
            raise ValueError("its header runs past its end")
        self.place = _within(self.place + count, "bytes of header")
        return self._data[self.place - count : self.place]

    def numbers(self, letter: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(f"<{letter}"))
        return struct.unpack(f"<{count}{letter}", data)

    def string(self, what: str = "bytes in a string") -> str:
        size = _within(int.from_bytes(self.take(8), "little"), what)
        return str(self.take(size), "utf-8", "replace")

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind == _ARRAY:
            (kind,), (count,) = self.numbers("I"), self.numbers("Q")
            self._elements = _within(self._elements + count, "elements in its arrays")
            return self._values(kind, count)
        (value,) = self._values(kind, 1)
        # The shortest decimal is the one that the model's config had.
        return float(str(numpy.float32(value))) if _LETTERS[kind] == "f" else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind == _ARRAY:
            raise _LimitError("it has an array of arrays")
        if kind >= len(_LETTERS):
            raise ValueError(f"a value has the type {kind}")
        return list(self.numbers(_LETTERS[kind], count))


def joined(paths: Sequence[Path]) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    """Returns the settings and the tensors of a file, or of all the parts of one that was split."""
    with _blaming(paths[0]):
        _within(len(paths), "parts")
    settings, tensors = dict[str, Any](), dict[str, FileTensor]()
    for index, path in enumerate(paths):
        own, more = opened(path)
        with _blaming(path):
            # llama.cpp's tool leaves a count of 0 in a file that it has merged.
            number, count = own.get("split.no", 0), own.get("split.count") or 1
            if (number, count) != (index, len(paths)):
                raise ValueError(
                    f"its split.no is {number!r:.80} of {count!r:.80} parts, but its name makes "
                    f"it {index} of {len(paths)}"
                )
            stray = [key for key in own if index and not key.startswith(("split.", "general."))]
            if stray := stray or [name for name in more if name in tensors]:
                raise ValueError(f"it has {stray[0]!r}, which belongs to an earlier part")
            settings, tensors = own | settings, tensors | more
            _within(len(tensors), "tensors")
            _within(len(settings), "keys")
    return settings, tensors


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        state = "past a limit" if isinstance(error, _LimitError) else "cut short or damaged"
        raise ValueError(printable(f"torchq: {path} is {state}: {error}")) from None


def opened(path: Path) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    """Returns the file's settings and its tensors, by name."""
    with path.open("rb") as file:
        start = file.read(8)
    shown = printable(str(path))
    if start[:4] != b"GGUF":
        raise ValueError(f"torchq: {shown} is not a GGUF file")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise ValueError(f"torchq: {shown} has GGUF version {version}, not little-endian 2 or 3")
    data = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8, device="cpu")
    with _blaming(path):
        return _parsed(data)


def _parsed(data: Tensor) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    cursor = _Cursor(data)
    _, tensor_count, setting_count = cursor.numbers("Q", 3)
    _within(tensor_count, "tensors")
    settings = {}
    for _ in range(_within(setting_count, "keys")):
        if (key := cursor.string("bytes in a name")) in settings:
            raise ValueError(f"{key!r} is given twice")
        settings[key] = cursor.value()
    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name, (rank,) = cursor.string("bytes in a name"), cursor.numbers("I")
        shape = cursor.numbers("Q", _within(rank, "dimensions in a tensor"))[::-1] or (1,)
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

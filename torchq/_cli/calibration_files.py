"""Takes a sample of a calibration file, which holds plain text or JSON Lines."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from torchq._cli.calibration_records import MediaChat, RecordReader
from torchq._cli.terminal import notice

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_FIELDS = "text", "messages"
# The sample has up to this many passages for each window, and each is long enough for several.
_PASSAGES_A_WINDOW, _CHARACTERS_A_TOKEN = 4, 16
# Reading this much takes a few seconds.
_MOST_CHARACTERS = 10**9
_LONGEST_FIRST_RECORD = 2**24

# Given a piece of the file and its number, this returns its text.
_Parser = Callable[[int, str], str]


class Sample(NamedTuple):
    """`chats` are in no order, and are some of the file's `chat_count` with images or sounds."""

    text: str
    chats: list[MediaChat]
    chat_count: int


def sample_of(
    path: Path, templater: Any, modalities: Collection[str] = (), *, count: int, length: int
) -> Sample:
    """Returns enough for `count` windows of `length` tokens, from all over the file.

    A small file is returned whole. It is read once and as text, so it may be a pipe, and its line
    endings and byte order mark don't change the sample.
    """
    size, passages = _CHARACTERS_A_TOKEN * length, _PASSAGES_A_WINDOW * count
    reader, chats = RecordReader(path, templater, modalities), _Reservoir(passages)

    def without_media(lines: Iterable[str]) -> Iterator[str]:
        """Looks at every line, since a few images among many texts must not be missed."""
        for number, line in enumerate(lines, 1):
            found = reader.read(number, line) if reader.may_have_media(line) else ""
            if isinstance(found, MediaChat):
                chats.add(found)
            yield line if isinstance(found, str) else "\n"

    def text_of(number: int, line: str) -> str:
        if isinstance(found := reader.read(number, line), str):
            return found
        chats.add(found)
        return ""

    try:
        with path.open(encoding="utf-8-sig") as file:
            start = _up_to_first_text(iter(partial(file.readline, _LONGEST_FIRST_RECORD), ""))
            if path.suffix.lower() in _JSON_SUFFIXES or _is_record(start[-1]):
                start[-1] += "" if start[-1].endswith("\n") else file.readline()
                pieces = without_media(_checked(chain(start, file), path))
                parse: _Parser = text_of
                separator = "\n\n"
            else:
                blocks = chain(["".join(start)], iter(partial(file.read, size), ""))
                cut = (b[at : at + size] for b in blocks for at in range(0, len(b), size))
                pieces, parse, separator = _checked(cut, path), lambda number, piece: piece, ""
            kept = _spread(pieces, parse, passages, passages * size)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if not (text := separator.join(kept).strip()) and not chats.kept:
        raise ValueError(f"{path} has no text")
    for what, line in reader.unused.items():
        notice(f"torchq doesn't use {what} ({path}, line {line}).")
    return Sample(text, chats.kept, chats.count)


class _Reservoir:
    """Keeps an even sample of the chats that it is given, shuffled by a fixed seed."""

    def __init__(self, size: int) -> None:
        self.kept: list[MediaChat] = []
        self.count, self._size, self._random = 0, size, Random(0)

    def add(self, chat: MediaChat) -> None:
        self.count += 1
        if (place := self._random.randrange(self.count)) < self._size:
            self.kept.insert(place, chat)
            del self.kept[self._size :]


def _up_to_first_text(lines: Iterable[str]) -> list[str]:
    found = []
    for line in lines:
        found.append(line)
        if line.strip():
            break
    return found or [""]


def _checked(pieces: Iterable[str], path: Path) -> Iterator[str]:
    """Passes the pieces on, until there have been enough."""
    total = 0
    for piece in pieces:
        if total > _MOST_CHARACTERS:
            notice(f"Only the first {total:,} characters of {path} are sampled.")
            return
        if "\0" in piece:
            raise ValueError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
        total += len(piece)
        yield piece


def _spread(pieces: Iterable[str], parse: _Parser, least: int, budget: int) -> list[str]:
    """Parses every nth piece, and doubles n whenever the results have over `budget` characters.

    While there are no more than `least` of them it shortens them instead, so that a few long
    records can't crowd out the others. Empty lines are not counted.
    """
    kept: list[str] = []
    stride, longest, held, to_skip = 1, budget, 0, 0
    for number, piece in enumerate(pieces, 1):
        to_skip -= piece != "\n"
        if to_skip > 0 or not (passage := parse(number, piece)[:longest]):
            continue
        kept.append(passage)
        held += len(passage)
        while held > budget:
            if len(kept) > least:
                kept, stride = kept[::2], 2 * stride
            else:
                longest //= 2
                kept = [each[:longest] for each in kept]
            held = sum(map(len, kept))
        to_skip = stride
    return kept


def _is_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and any(field in record for field in _FIELDS)

"""Takes a sample of a calibration file, which holds plain text or JSON Lines."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_FIELDS = "text", "messages"
# The sample has up to this many passages for each window, and each is long enough for several.
_PASSAGES_A_WINDOW, _CHARACTERS_A_TOKEN = 4, 16
# Reading this much takes a few seconds.
_MOST_CHARACTERS = 10**9
_LONGEST_FIRST_RECORD = 2**24

# Given a piece of the file and its number, this returns its text.
_Parser = Callable[[int, str], str]


def sample_of(path: Path, tokenizer: Any, *, count: int, length: int) -> str:
    """Returns enough text for `count` windows of `length` tokens, from all over the file.

    A small file is returned whole. It is read once and as text, so it may be a pipe, and its line
    endings and byte order mark don't change the sample.
    """
    size, passages = _CHARACTERS_A_TOKEN * length, _PASSAGES_A_WINDOW * count
    try:
        with path.open(encoding="utf-8-sig") as file:
            start = _up_to_first_text(iter(partial(file.readline, _LONGEST_FIRST_RECORD), ""))
            if path.suffix.lower() in _JSON_SUFFIXES or _is_record(start[-1]):
                start[-1] += "" if start[-1].endswith("\n") else file.readline()
                pieces: Iterable[str] = chain(start, file)
                parse: _Parser = partial(_text_of_line, path, tokenizer)
                separator = "\n\n"
            else:
                blocks = chain(["".join(start)], iter(partial(file.read, size), ""))
                pieces = (b[at : at + size] for b in blocks for at in range(0, len(b), size))
                parse, separator = lambda number, piece: piece, ""
            kept = _spread(_checked(pieces, path), parse, passages, passages * size)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if not (text := separator.join(kept).strip()):
        raise ValueError(f"{path} has no text")
    return text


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
            print(f"Only the first {total:,} characters of {path} are sampled.", file=sys.stderr)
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


def _text_of_line(path: Path, tokenizer: Any, number: int, line: str) -> str:
    try:
        text = _text_of(json.loads(line), tokenizer) if line.strip() else ""
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        text.encode()
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg}); give each record a line of its own"
    except (ValueError, TypeError, RecursionError, TemplateError) as error:
        cause = str(error).partition("\n")[0]
    else:
        return text
    raise ValueError(f"{path}, line {number}: {cause}")


def _text_of(record: Any, tokenizer: Any) -> str:
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object; give each record a line of its own")
    text, messages = map(record.get, _FIELDS)
    if messages is None and isinstance(text, str):
        return text
    if messages is None and "text" in record:
        raise ValueError(f"it needs a string as 'text', but has {json.dumps(text)[:40]}")
    if messages is None:
        raise ValueError(
            f"it needs a string as 'text' or a list as 'messages', but its fields are "
            f"{list(record)}; to calibrate on the JSON itself, name the file .txt"
        )
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and "role" in message for message in messages
    ):
        raise ValueError("'messages' must be a list of objects, each with a 'role' and 'content'")
    if not tokenizer.chat_template:
        raise ValueError("it is a chat, but the model's tokenizer has no chat template")
    if not messages:
        return ""
    return str(tokenizer.apply_chat_template(messages, tools=record.get("tools"), tokenize=False))

"""Keeps text from a file from steering the terminal, whichever library prints it."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from torchq._text import printable, printable_lines

# A progress bar begins a write with a carriage return, or moves up in a write of its own.
_PROGRESS = re.compile(r"(\x1b\[A)+\Z|\r?")


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr)


def cause_of(error: BaseException) -> str:
    """Returns an error's text, with its class where the text alone would say little."""
    text = str(error).strip().removeprefix("torchq: ")
    is_bare = not text or isinstance(error, LookupError | ArithmeticError)
    return f"{type(error).__name__}: {text}".removesuffix(": ") if is_bare else text


@contextmanager
def escaping_output() -> Iterator[None]:
    with redirect_stdout(_PlainStream(sys.stdout)), redirect_stderr(_Stream(sys.stderr)):
        yield


class _Stream:
    """Writes control characters as Python spells them, apart from those of a progress bar."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        start = found.end() if (found := _PROGRESS.match(text)) else 0
        self._stream.write(text[:start] + printable_lines(text[start:]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _PlainStream(_Stream):
    """Denies being a terminal, so that libraries add no colours and `input` writes through it."""

    def isatty(self) -> bool:
        return False

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")

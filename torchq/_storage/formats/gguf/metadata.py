"""Hands out a file's settings, each checked for its type and range, and notes which were read."""

from collections.abc import Iterable, Mapping
from typing import Any

# The greatest counts, by key. Those of blocks and experts are llama.cpp's own.
_MOST = {"block_count": 512, "expert_count": 512}
_MOST_TOKENS, _MOST_WIDTH = 1 << 30, 1 << 20
_OF_TOKENS = "context_length", "sliding_window"
LEAST_FLOAT, MOST_FLOAT = 1e-15, 1e15
# These groups of keys are the same for every architecture.
_SHARED = "general.", "tokenizer.", "split.", "quantize."


class Metadata:
    """Keys are given without the architecture's name. Each error's message is a cause.

    A method that has no `default` requires its key. Where the default is 0, which stands for
    none, the file may give 0 too.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._unread = values, dict.fromkeys(values)
        self._prefix = f"{values.get('general.architecture')}."

    def _full(self, key: str) -> str:
        return key if key.startswith(_SHARED) else self._prefix + key

    def take(self, key: str, default: Any = ...) -> Any:
        """Marks a key as read, and returns its value unchecked."""
        self._unread.pop(self._full(key), None)
        if (value := self._values.get(self._full(key), default)) is ...:
            raise ValueError(f"it has no {key!r}")
        return value

    def integer(self, key: str, default: Any = ..., least: int = 1) -> int:
        most = _MOST.get(key, _MOST_TOKENS if key.endswith(_OF_TOKENS) else _MOST_WIDTH)
        value, least = self.take(key, default), 0 if default == 0 else least
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"its {key} is {value!r:.80}, not an integer from {least} to {most:,}")
        return value

    def real(
        self, key: str, default: Any = ..., least: float = LEAST_FLOAT, most: float = MOST_FLOAT
    ) -> float:
        value = self.take(key, default)
        if type(value) not in (int, float) or not (least <= value <= most or value == default == 0):
            raise ValueError(f"its {key} is {value!r:.80}, not a number from {least:g} to {most:g}")
        return float(value)

    def choice(self, key: str, *allowed: Any) -> Any:
        """Returns one of the allowed values. The first is the default."""
        if (value := self.take(key, allowed[0])) not in allowed:
            choices = " or ".join(map(repr, dict.fromkeys(allowed)))
            raise ValueError(f"its {key} is {value!r:.80}, and must be {choices}")
        return value

    def skip(self, beginnings: Iterable[str]) -> None:
        """Marks as read every key that has one of these beginnings."""
        skipped = tuple(map(self._full, beginnings))
        self._unread = {key: None for key in self._unread if not key.startswith(skipped)}

    def unread(self, prefix: str) -> list[str]:
        return [key for key in self._unread if key.startswith(prefix)]

    def refuse_unread(self) -> None:
        """Refuses any key that might change the result, and that nothing has read.

        The shared groups that are left describe the file or belong to the tokenizer. Publishers
        also add text under names of their own.
        """
        for key in self._unread:
            is_remark = isinstance(self._values[key], str) and not key.startswith(self._prefix)
            if not is_remark and not key.startswith(_SHARED):
                raise ValueError(
                    f"it has the setting {key!r} = {self._values[key]!r:.80}, which torchq can't "
                    "apply"
                )

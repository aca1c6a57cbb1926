"""Hands out a file's settings, each checked for its type and range, and notes which were read."""

from collections.abc import Iterable, Mapping
from typing import Any

# The greatest counts, by key. Those of blocks and experts are llama.cpp's own.
_MOST = {"block_count": 512, "expert_count": 512}
_MOST_TOKENS, _MOST_WIDTH = 1 << 30, 1 << 20
_OF_TOKENS = "context_length", "sliding_window"
LEAST_FLOAT, MOST_FLOAT = 1e-15, 1e15
# These groups of keys are the same for every architecture.
SHARED = "general.", "tokenizer.", "split.", "quantize."
_DRAFTING = "nextn_predict_layers"


def _checked_count(key: str, value: Any, least: int) -> int:
    most = _MOST.get(key, _MOST_TOKENS if key.endswith(_OF_TOKENS) else _MOST_WIDTH)
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"its {key} is {value!r:.80}, not an integer from {least} to {most:,}")
    return value


class Metadata:
    """Keys are given without the architecture's name. Each error's message is a cause.

    A method that has no `default` requires its key. Where the default is 0, which stands for
    none, the file may give 0 too.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._unread = values, dict.fromkeys(values)
        self._prefix = f"{values.get('general.architecture')}."

    def _full(self, key: str) -> str:
        return key if key.startswith(SHARED) else self._prefix + key

    def take(self, key: str, default: Any = ...) -> Any:
        """Marks a key as read, and returns its value unchecked."""
        self._unread.pop(self._full(key), None)
        if (value := self._values.get(self._full(key), default)) is ...:
            raise ValueError(f"it has no {key!r}")
        return value

    def _same_for_all_blocks(self, key: str, default: Any) -> Any:
        """A count may be given for each block, even if they are all alike."""
        value = self.take(key, default)
        is_uniform = type(value) is list and len(set(value)) == 1 and key != "block_count"
        return self.by_block(key, least=0)[0] if is_uniform else value

    def integer(self, key: str, default: Any = ..., least: int = 1) -> int:
        value = self._same_for_all_blocks(key, default)
        return _checked_count(key, value, 0 if default == 0 else least)

    @property
    def block_count(self) -> int:
        """Leaves out the last blocks, if they only draft tokens."""
        drafting = _checked_count(_DRAFTING, self.take(_DRAFTING, 0), 0)
        return self.integer("block_count", least=drafting + 1) - drafting

    def by_block(self, key: str, default: Any = ..., least: int = 1) -> list[int]:
        """Returns each block's count or flag, of which a file may give one for all."""
        value, count = self.take(key, default), self.block_count
        values = value if type(value) is list else [value] * count
        if len(values) not in (count, self.integer("block_count")):
            raise ValueError(f"its {key} has {len(values)} entries, for {count} blocks")
        return [_checked_count(key, x + 0 if type(x) is bool else x, least) for x in values[:count]]

    def real(
        self, key: str, default: Any = ..., least: float = LEAST_FLOAT, most: float = MOST_FLOAT
    ) -> float:
        value = self.take(key, default)
        if type(value) not in (int, float) or not (least <= value <= most or value == default == 0):
            raise ValueError(f"its {key} is {value!r:.80}, not a number from {least:g} to {most:g}")
        return float(value)

    def choice(self, key: str, *allowed: Any) -> Any:
        """Returns one of the allowed values. The first is the default."""
        if (value := self._same_for_all_blocks(key, allowed[0])) not in allowed:
            choices = " or ".join(map(repr, dict.fromkeys(allowed)))
            raise ValueError(f"its {key} is {value!r:.80}, and must be {choices}")
        return allowed[allowed.index(value)]

    def is_unread(self, key: str) -> bool:
        return self._full(key) in self._unread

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
            if not is_remark and not key.startswith(SHARED):
                raise ValueError(
                    f"it has the setting {key!r} = {self._values[key]!r:.80}, which torchq can't "
                    "apply"
                )

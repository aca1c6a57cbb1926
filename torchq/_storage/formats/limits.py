"""The limits on a model's files, which keep a small file from taking much memory or time.

Each is well above what real models have. docs/formats.md states them.
"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchq._storage.atomic import check_is_file
from torchq._storage.formats.source import is_wide_float

CONFIG_BYTES, INDEX_BYTES = 16_000_000, 100_000_000
SHARDS, TENSORS, GROUPS = 4_096, 1_000_000, 4_096
# Some models make a mask or a table of positions, which their files lack.
_BUFFER_ELEMENTS = 2**32
# The counts in a config, by the endings of their names. transformers makes a list or a module for
# each thing that most of these count.
_COUNTS = {
    re.compile(r"(^|_)((num|n)_\w*(layer|block|stage)s?|(en|de)coder_layers|depths?)$"): 1_024,
    re.compile(r"experts$"): 65_536,
    re.compile(r"num_labels$"): 1_048_576,
    re.compile(r"vocab_size$"): 16_777_216,
}
# transformers prints a config's strings as they are, but not the names of classes.
_CONTROL = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LABELS = "id2label", "label2id"


def check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise ValueError(f"torchq: {things} is {count:,}, which is past the limit of {limit:,}")


def check_fits(
    build: Callable[[], torch.nn.Module], tensors: Sequence[Tensor], codes: Sequence[Tensor]
) -> None:
    """Refuses a config whose model is far larger than its files, before any of it takes memory.

    Args:
        build: Makes the model.
        tensors: Those of the files, of which any that is not a wide float may hold codes.
        codes: More of them, which do.
    """
    # A model may stack or split its files' tensors, and make others that it doesn't keep.
    with torch.device("meta"), _TensorBudget(8 * (len(tensors) + len(codes)) + 1000):
        empty = build()
    # Twice the most that the files can hold leaves room for a new head.
    most = sum(2 * x.numel() if is_wide_float(x) else 8 * x.nbytes for x in tensors)
    if sum(x.numel() for x in empty.parameters()) > most + sum(8 * x.nbytes for x in codes):
        raise ValueError("torchq: the config describes far more weights than the files hold")
    count = sum(x.numel() for x in empty.buffers())
    check_count(count, _BUFFER_ELEMENTS, "the number of elements in the model's buffers")


class _TensorBudget(TorchFunctionMode):
    """Stops the building of a model, whichever count of its config is at fault."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._left = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= func is torch.empty
        if self._left < 0:
            raise ValueError("torchq: the config describes far more layers than the files hold")
        return func(*args, **kwargs or {})


def read_json(path: Path, limit: int = CONFIG_BYTES) -> dict[str, Any]:
    check_is_file(path)
    check_count(path.stat().st_size, limit, f"the number of bytes in {path}")
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"torchq: {path} is damaged: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"torchq: {path} is damaged: it holds no JSON object")
    return found


def read_config(path: Path) -> dict[str, Any]:
    """Also checks the counts and the strings, at any depth."""
    config = read_json(path)
    pending: list[tuple[str, Any]] = [("", config)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict) and name not in _LABELS:
            pending += [*value.items(), *(("", key) for key in value)]
        elif isinstance(value, list):
            pending += [(name, each) for each in value]
        elif isinstance(value, str) and _CONTROL.search(value):
            raise ValueError(
                f"torchq: {path} is damaged: its {name or 'key'!r:.200} has control characters: "
                f"{value!r:.200}"
            )
        elif isinstance(value, int) and value > min(_COUNTS.values()):
            for limit in (
                limit for pattern, limit in _COUNTS.items() if pattern.search(name[-64:])
            ):
                check_count(value, limit, f"{name!r:.200} in {path}")
    return config

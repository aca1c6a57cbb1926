"""How a module's state describes its own codes, and where migrations get to see an older one."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

# The name under which torch, and the tools around it, expect state that is not a module's tensor.
DESCRIPTION = "_extra_state"


class Loading(NamedTuple):
    """The arguments of torch's `_load_from_state_dict`."""

    state: dict[str, Any]
    prefix: str
    metadata: dict[str, Any]
    strict: bool
    missing_keys: list[str]
    unexpected_keys: list[str]
    errors: list[str]


# `torchq._migrations` fills these. One for a state dict may change the module's class.
STATE_MIGRATIONS: list[Callable[[Any, Loading], None]] = []
PICKLE_MIGRATIONS: list[Callable[[Any], None]] = []


class Migrating(Module):
    """The base of the modules whose pickles and state dicts may be an earlier release's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for migrate in PICKLE_MIGRATIONS:
            migrate(self)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        loading = Loading(*arguments)
        for migrate in STATE_MIGRATIONS:
            migrate(self, loading)
        if not isinstance(self, Migrating):
            self._load_from_state_dict(*arguments)
        elif self._accept_state(loading):
            super()._load_from_state_dict(*arguments)

    def _accept_state(self, loading: Loading) -> bool:
        """Readies the module for a state in today's form, or records an error and refuses it."""
        return True


def describe(state: dict[str, Any], key: str, fields: Mapping[str, Any], size: int = 0) -> None:
    """Adds fields to a description. It is JSON in a tensor, so that any file or dict keeps it."""
    text = json.dumps(_fields_of(state.get(key)) | dict(fields), separators=(",", ":"))
    state[key] = torch.frombuffer(
        bytearray((text + " " * (size - len(text))).encode()), dtype=torch.uint8
    )


def matches_description(loading: Loading, key: str, fields: Mapping[str, Any]) -> bool:
    """Returns whether the state agrees on the fields that it describes. If not, it's an error."""
    try:
        theirs = _fields_of(loading.state.get(key))
    except (TypeError, ValueError):
        loading.errors.append(f"torchq: {key} is damaged, or has been cast from uint8")
        return False
    differences = [
        f"{name} is {theirs[name]!r} there, and {value!r} here"
        for name, value in fields.items()
        if theirs.get(name, value) != value
    ]
    if differences:
        codes = key.removesuffix(DESCRIPTION) + "codes"
        loading.errors.append(f"torchq: {codes} are for another layer: {'; '.join(differences)}")
    return not differences


def _fields_of(description: Tensor | None) -> dict[str, Any]:
    if description is None or description.is_meta:
        return {}
    return dict(json.loads(bytes(description.tolist())))

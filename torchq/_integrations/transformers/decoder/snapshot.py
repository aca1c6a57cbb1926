"""Notices when the modules that the kernels stand in for have changed."""

from typing import Any

from torch.utils.hooks import RemovableHandle

from torchq._integrations.transformers.decoder.blocks import replaced_modules
from torchq._library import native
from torchq._torch_internals import buffer_table, child_table, forward_hook_tables, parameter_table


def _values(tables: list[dict[Any, Any]]) -> list[Any]:
    return [value for table in tables for value in table.values()]


def code_of(decoder: Any) -> list[object]:
    """Returns each module's class and its `forward`, which a library may have patched."""
    return [(type(m), type(m).forward) for m in (decoder, *replaced_modules(decoder))]


def _windows(config: Any) -> object:
    settings = vars(config)
    return settings.get("sliding_window"), tuple(settings.get("layer_types") or ())


class Snapshot:
    """Remembers what the modules hold, by identity.

    A quick look sees a hook, a wrapped `forward`, or another child or tensor. Only a thorough one
    sees another class or a new value of a plain attribute, which takes too long for each token.
    """

    def __init__(self, decoder: Any) -> None:
        modules = replaced_modules(decoder)
        self._next_hook = RemovableHandle.next_id
        self._hooks = [table for module in modules for table in forward_hook_tables(module)]
        self._hook_values = _values(self._hooks)
        members = [f(m) for m in modules for f in (child_table, parameter_table, buffer_table)]
        self._members = [child_table(decoder), *filter(None, members)]
        self._member_values = _values(self._members)
        self._attributes = list(map(vars, modules))
        self._attribute_count = native.count_values(self._attributes)
        self._everything = [*self._attributes, *members]
        self._all_values = _values(self._everything)
        self._training = decoder.training
        self._windows = _windows(decoder.config)
        self._code = code_of(decoder)

    def is_current(self, decoder: Any, *, thorough: bool) -> bool:
        # Each hook in the process takes a number, so without a new number there is no new hook.
        next_hook = RemovableHandle.next_id
        if thorough or self._hook_values or next_hook != self._next_hook:
            if not native.hold_the_same(self._hooks, self._hook_values):
                return False
            self._next_hook = next_hook
        if thorough and not (
            code_of(decoder) == self._code
            and native.hold_the_same(self._everything, self._all_values)
        ):
            return False
        return bool(
            decoder.training == self._training
            and _windows(decoder.config) == self._windows
            and native.hold_the_same(self._members, self._member_values)
            and native.count_values(self._attributes) == self._attribute_count
        )

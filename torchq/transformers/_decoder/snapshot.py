"""Notices when the modules that the kernels stand in for have changed."""

from typing import Any

from torchq._library import native
from torchq._torch_internals import buffer_table, child_table, forward_hook_tables, parameter_table
from torchq.transformers._decoder.blocks import replaced_modules


class _Contents:
    """What some dicts hold, by identity."""

    def __init__(self, tables: list[dict[Any, Any]]) -> None:
        self._tables = tables
        self._values = [value for table in tables for value in table.values()]

    def is_current(self) -> bool:
        return native.hold_the_same(self._tables, self._values)


class Snapshot:
    """Sees a new or replaced child, tensor or hook at once. A plain attribute that is given another
    value is seen only by a thorough look, which takes too long to do for each token.
    """

    def __init__(self, decoder: Any) -> None:
        modules = replaced_modules(decoder)
        members = [f(m) for m in modules for f in (child_table, parameter_table, buffer_table)]
        hooks = [table for module in modules for table in forward_hook_tables(module)]
        self._members = _Contents([child_table(decoder), *filter(None, members), *hooks])
        self._attribute_tables = list(map(vars, modules))
        self._attribute_count = sum(map(len, self._attribute_tables))
        self._attributes = _Contents([*self._attribute_tables, *members])
        self._training = decoder.training
        self._block_count = decoder.config.num_hidden_layers

    def is_current(self, decoder: Any, *, thorough: bool) -> bool:
        if not self._members.is_current() or decoder.training != self._training:
            return False
        if thorough:
            has_same_blocks = decoder.config.num_hidden_layers == self._block_count
            return has_same_blocks and self._attributes.is_current()
        # A wrapper around `forward` is one more attribute.
        return sum(map(len, self._attribute_tables)) == self._attribute_count

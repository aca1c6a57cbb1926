"""Makes a weight read-only, for layers that assemble it anew each time it is asked for.

A write to such a copy would never reach the layer, so it raises an error instead of being lost.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchq._tensor.base import FOR_A_MODEL
from torchq._tensor.cell import Cell
from torchq._tensor.qtensor import QTensor
from torchq._torch_internals import (
    DisableTorchFunctionSubclass,
    shares_storage,
    tree_map_only,
    write_count,
)

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class ReadOnlyTensor(Tensor):
    """A floating tensor that refuses writes. So do its views, but other results are plain."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        seen: list[tuple[Tensor, int]] = []

        def plain(tensor: Tensor) -> Tensor:
            with DisableTorchFunctionSubclass(), torch.inference_mode(False):
                alias = tensor.as_subclass(Tensor)
            seen.append((alias, write_count(alias)))
            return alias

        def guarded(result: Tensor) -> Tensor:
            aliases = any(shares_storage(result, alias) for alias, _ in seen)
            return result.as_subclass(cls) if aliases else result

        replaces_data = func == _SET_DATA and isinstance(args[0], cls)
        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if replaces_data or any(write_count(alias) != writes for alias, writes in seen):
            raise RuntimeError(
                f"torchq: this weight is a read-only copy of what the layer stores, but "
                f"{func.__name__} writes to it; use .clone() first. {FOR_A_MODEL}"
            )
        return tree_map_only(Tensor, guarded, result)


def read_only(weight: Tensor) -> Tensor:
    """Returns a read-only alias of the weight, or the weight itself while a graph is recorded."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
        if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
            return _guard(weight)
    return weight


def _guard(weight: Tensor) -> Tensor:
    if isinstance(weight, QTensor):
        if weight._cell.owner is None:
            with torch.inference_mode(weight.is_inference()):
                weight = QTensor(Cell(weight._stored, view_of=weight._cell))
        weight._cell.is_weight = True
        return weight
    # An inference tensor doesn't count its writes.
    with torch.inference_mode(False):
        return (weight.clone() if weight.is_inference() else weight).as_subclass(ReadOnlyTensor)

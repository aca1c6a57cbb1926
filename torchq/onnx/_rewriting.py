"""What the passes share: replacing chosen values, and torch's tensors as a graph's constants."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from onnxscript import ir, optimizer, rewriter
from torch import Tensor

# The rewriter's builder of nodes, which has a method for each operator.
Builder = Any
Record = TypeVar("Record")
MICROSOFT = "com.microsoft"


def rewrite(
    model: ir.Model,
    records: Mapping[ir.Value, Record],
    write: Callable[[Builder, Record], ir.Value | None],
) -> None:
    """Replaces each value, in the graph's order, with what `write` builds from its record."""

    def rule(op_type: str) -> rewriter.pattern.RewriteRule:
        return rewriter.pattern.RewriteRule(
            lambda op: getattr(op, op_type)(_allow_other_inputs=True, _outputs=["value"]),
            lambda op, value: write(op, records[value]) if value in records else None,
        )

    if op_types := {node.op_type for value in records if (node := value.producer())}:
        rewriter.pattern.RewriteRuleSet(list(map(rule, op_types))).apply_to_model(model)
    optimizer.remove_unused_nodes(model)


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = value.consumers()
    is_alone = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].op_type in op_types else None


def literal(op: Builder, values: Any, dtype: torch.dtype | None = None) -> ir.Value | None:
    """Writes a tensor, or numbers, as a constant. None stays None, for an optional input."""
    if values is None:
        return None
    dtype = torch.float32 if isinstance(values, float) else dtype
    array = torch.as_tensor(values, dtype=dtype, device="cpu").contiguous().numpy()
    return op.Constant(value=ir.tensor(array))  # type: ignore[no-any-return]


def constant_of(value: ir.Value | None) -> Tensor | None:
    """Returns an initializer's tensor. Those of the model are still torch's own."""
    tensor: Any = None if value is None else value.const_value
    if tensor is None:
        return None
    is_torchs = isinstance(tensor.raw, Tensor)
    return tensor.raw.detach().cpu() if is_torchs else torch.tensor(tensor.numpy())

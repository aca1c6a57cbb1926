"""Runs the ATen operators that reach a QTensor, so that op(qt) equals op(qt.dequantize()).

An operator works on the codes if it has a rule for that. Otherwise it gets the decoded values.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchq._tensor import products, shaping
from torchq._tensor.base import FOR_A_MODEL, QTensorBase
from torchq._tensor.cell import Cell
from torchq._tensor.grid import NotQuantizedError
from torchq._tensor.operators import RULES
from torchq._tensor.stored import Stored
from torchq._torch_internals import (
    OpOverload,
    is_composite,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

aten = torch.ops.aten


class ReadOnlyError(RuntimeError):
    """Something tried to write to a QTensor. `target` is that tensor's cell."""

    target: Cell


def refuse_write(target: QTensorBase, operation: str) -> NoReturn:
    error = ReadOnlyError(
        f"torchq: a QTensor is read-only, but {operation} writes to it; use .dequantize() first. "
        + FOR_A_MODEL
    )
    error.target = target._cell
    raise error


def dispatch(
    cls: type[QTensorBase], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Implements `__torch_dispatch__`. Results that stay quantized are instances of `cls`."""
    first = args[0] if args else None
    if isinstance(first, QTensorBase):
        if op in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
            return _alias(cls, first, first._cell)
        if op is aten.copy_.default:
            return _copy_into(first, args[1])
        if op is aten.record_stream.default:
            for part in first._stored.parts.values():
                op(part, *args[1:])
            return None
        if op is aten.detach_.default:
            return first
    if op in products.OPERATORS and not kwargs:
        product = products.OPERATORS[op](*args)
        if product is not None:
            return product
    if op in RULES and isinstance(first, QTensorBase | list | tuple):
        try:
            return _apply_rule(cls, op, args, kwargs)
        except NotQuantizedError:
            pass
    for written in written_arguments(op, args, kwargs):
        for leaf in tree_leaves(written):
            if isinstance(leaf, QTensorBase):
                refuse_write(leaf, str(op))
    # Autograd usually breaks a composite operator into its parts, but inference_mode skips that.
    if is_composite(op):
        return op.decompose(*args, **kwargs)
    args, kwargs = tree_map_only(QTensorBase, QTensorBase._decode, (args, kwargs))
    if op.is_view:
        with torch.inference_mode(isinstance(first, Tensor) and first.is_inference()):
            args = (args[0].clone() if args[0].is_inference() else args[0], *args[1:])
            return op(*args, **kwargs)
    return op(*args, **kwargs)


def _apply_rule(
    cls: type[QTensorBase], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Gives the operator's rule what each QTensor stores, and wraps its results as QTensors."""

    def wrap(stored: Stored) -> Tensor:
        # A model that was written for floats may add in place to what it looks up in a weight.
        if op in (aten.index.Tensor, aten.index_select.default) and args[0]._cell.is_weight:
            return stored.decode().contiguous()
        if op.is_view:
            return _alias(cls, args[0], Cell(stored, view_of=args[0]._cell))
        return cls(Cell(replace(stored, parameters=stored.parameters.map(torch.clone))))

    operands = tree_map_only(QTensorBase, lambda tensor: tensor._stored, args)
    return tree_map_only(Stored, wrap, RULES[op](op, *operands, **kwargs))


def _alias(cls: type[QTensorBase], source: QTensorBase, cell: Cell) -> QTensorBase:
    """Makes a view of `source`, which is an inference tensor only if `source` is one.

    torch gives a view its source's version counter, and an inference tensor can't have one.
    """
    if source.is_inference() == torch.is_inference_mode_enabled():
        return cls(cell)
    with torch.inference_mode(source.is_inference()):
        return cls(cell)


def _copy_into(target: QTensorBase, source: Tensor) -> QTensorBase:
    if target._cell.owner is not None:
        refuse_write(target, "copy_ into a view")
    # QTensor.copy_ quantizes a plain source before it gets here. So a plain source comes from
    # inside another operator, whose result must not be rounded silently.
    if not isinstance(source, QTensorBase):
        refuse_write(target, "a copy of plain values")
    torch.empty(source.shape, device="meta").expand(target.shape)  # torch's check of the shapes
    with torch.inference_mode(target.is_inference()):
        target._cell.assign(shaping.expand(source._stored, target.shape))
    return target

"""The law that op(qt) means op(qt.dequantize()), for the operators that reach a QTensor."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from torchq._tensor import products, shaping
from torchq._tensor.cell import Cell
from torchq._tensor.grid import NotQuantizedError
from torchq._tensor.operators import RULES
from torchq._tensor.stored import Stored

if TYPE_CHECKING:
    from torchq._tensor.qtensor import QTensor

aten = torch.ops.aten


class ReadOnlyError(RuntimeError):
    target: Cell


def refuse_write(target: "QTensor", operation: str) -> NoReturn:
    error = ReadOnlyError(
        f"torchq: a QTensor is read-only, but {operation} writes to it; use .dequantize() first"
    )
    error.target = target._cell
    raise error


def dispatch(
    cls: type["QTensor"], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    first = args[0] if args else None
    if isinstance(first, cls):
        if op in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
            return _alias(cls, first, first._cell)
        if op is aten.copy_.default:
            return _copy_into(cls, first, args[1])
        if op is aten.record_stream.default:
            for part in first._stored.parts.values():
                op(part, *args[1:])
            return None
        if op is aten.detach_.default:
            return first
    if op in products.OPERATORS and not kwargs:
        product = products.OPERATORS[op](cls, *args)
        if product is not None:
            return product
    if op in RULES and isinstance(first, cls | list | tuple):
        try:
            return _by_rule(cls, op, args, kwargs)
        except NotQuantizedError:
            pass
    for index, argument in enumerate(op._schema.arguments):
        given = args[index] if index < len(args) else kwargs.get(argument.name)
        for leaf in tree_leaves(given) if argument.is_write else ():
            if isinstance(leaf, cls):
                refuse_write(leaf, str(op))
    # Under inference_mode, nothing has taken a composite operator apart on its way here.
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd) and (
        not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    ):
        return op.decompose(*args, **kwargs)
    args, kwargs = tree_map_only(cls, cls._decode, (args, kwargs))
    if op.is_view:
        with torch.inference_mode(isinstance(first, Tensor) and first.is_inference()):
            args = (args[0].clone() if args[0].is_inference() else args[0], *args[1:])
            return op(*args, **kwargs)
    return op(*args, **kwargs)


def _by_rule(
    cls: type["QTensor"], op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    def wrap(stored: Stored) -> "QTensor":
        if op.is_view:
            return _alias(cls, args[0], Cell(stored, args[0]._cell))
        return cls(Cell(replace(stored, parameters=stored.parameters.map(torch.clone))))

    operands = tree_map_only(cls, lambda tensor: tensor._stored, args)
    return tree_map_only(Stored, wrap, RULES[op](op, *operands, **kwargs))


def _alias(cls: type["QTensor"], source: "QTensor", cell: Cell) -> "QTensor":
    """torch gives a view its source's version counter, which inference tensors can't take."""
    if source.is_inference() == torch.is_inference_mode_enabled():
        return cls(cell)
    with torch.inference_mode(source.is_inference()):
        return cls(cell)


def _copy_into(cls: type["QTensor"], target: "QTensor", source: Tensor) -> "QTensor":
    if target._cell.owner is not None:
        refuse_write(target, "copy_ into a view")
    # Tensor.copy_ has quantized a plain source. An operator's own copy must not round its result.
    if not isinstance(source, cls):
        refuse_write(target, "a copy of plain values")
    torch.empty(source.shape, device="meta").expand(target.shape)  # torch's check of the shapes
    with torch.inference_mode(target.is_inference()):
        target._cell.assign(shaping.expand(source._stored, target.shape))
    return target

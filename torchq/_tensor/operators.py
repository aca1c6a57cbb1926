"""The ATen operators that need not decode a QTensor.

A rule takes the operator and its arguments, with each QTensor as its Stored. It returns the result
in the same way, or raises NotQuantizedError to have the operator run on the values.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchq._tensor import shaping
from torchq._tensor.grid import NotQuantizedError, replaced, signless
from torchq._tensor.stored import Stored
from torchq._torch_internals import OpOverload

aten = torch.ops.aten
Rule = Callable[..., Any]
RULES: dict[OpOverload, Rule] = {}
DECODED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _rule(*operators: OpOverload) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _require(condition: object) -> None:
    if not condition:
        raise NotQuantizedError


def _meta_like(stored: Stored) -> Tensor:
    """Returns a meta tensor of the same shape, on which an op gives its shape or its error."""
    return torch.empty_strided(stored.size, stored.strides, device="meta")


def _dim(dim: int, rank: int) -> int:
    _require(-rank <= dim < rank)
    return dim % rank


@_rule(
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(op: OpOverload, stored: Stored, *args: Any) -> Stored:
    return shaping.reshape(stored, op(_meta_like(stored), *args).shape)


@_rule(aten._reshape_alias.default)
def _reshape_alias(op: OpOverload, stored: Stored, size: list[int], strides: list[int]) -> Stored:
    return shaping.reshape(stored, size)


@_rule(aten.expand.default)
def _expand(op: OpOverload, stored: Stored, size: list[int], implicit: bool = False) -> Stored:
    return shaping.expand(stored, op(_meta_like(stored), size).shape)


@_rule(aten.t.default, aten.transpose.int, aten.permute.default)
def _permute(op: OpOverload, stored: Stored, *args: Any) -> Stored:
    # Applied to a tensor of shape (0, 1, 2, ...), the op gives the permutation as its shape.
    return stored.permute(
        [*op(torch.empty([*range(len(stored.size))], device="meta"), *args).shape]
    )


@_rule(aten.slice.Tensor)
def _slice(op: OpOverload, stored: Stored, dim: int = 0, *bounds: Any) -> Stored:
    dim = _dim(dim, len(stored.size))
    line = op(torch.empty(stored.size[dim], device="meta"), 0, *bounds)
    step = bounds[2] if len(bounds) > 2 else 1
    return shaping.narrow(stored, dim, line.storage_offset(), line.shape[0], step)


@_rule(aten.select.int)
def _select(op: OpOverload, stored: Stored, dim: int, index: int) -> Stored:
    dim = _dim(dim, len(stored.size))
    return shaping.select(stored, dim, _dim(index, stored.size[dim]))


@_rule(aten.unbind.int)
def _unbind(op: OpOverload, stored: Stored, dim: int = 0) -> list[Stored]:
    dim = _dim(dim, len(stored.size))
    return [shaping.select(stored, dim, index) for index in range(stored.size[dim])]


@_rule(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: OpOverload, stored: Stored, sizes: Any, dim: int = 0) -> list[Stored]:
    dim = _dim(dim, len(stored.size))
    lengths = [piece.shape[dim] for piece in op(_meta_like(stored), sizes, dim)]
    starts = itertools.accumulate(lengths, initial=0)
    return [
        shaping.narrow(stored, dim, start, n) for start, n in zip(starts, lengths, strict=False)
    ]


@_rule(aten.index_select.default)
def _index_select(op: OpOverload, stored: Stored, dim: int, index: Tensor) -> Stored:
    _require(isinstance(index, Tensor) and index.ndim <= 1)
    return shaping.index_select(stored, _dim(dim, len(stored.size)), index.reshape(-1))


def _take(stored: Stored, dim: int, index: Tensor) -> Stored:
    rows = shaping.index_select(stored, dim, index.reshape(-1).to(stored.codes.device))
    return (
        rows if index.ndim == 1 else shaping.reshape(rows, replaced(rows.size, dim, *index.shape))
    )


@_rule(aten.index.Tensor)
def _index(op: OpOverload, stored: Stored, indices: list[Tensor | None]) -> Stored:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    _require(len(given) == 1 and given[0][1].dtype in (torch.int64, torch.int32))
    dim, index = given[0]
    return _take(
        stored, dim, index.where(index >= 0, index + stored.size[_dim(dim, len(stored.size))])
    )


@_rule(aten.embedding.default)
def _embedding(op: OpOverload, table: Stored, indices: Tensor, *for_backward: Any) -> Tensor:
    """Decodes the chosen rows. They can't stay quantized, since models add to them in place."""
    _require(isinstance(indices, Tensor) and len(table.size) == 2)
    rows = shaping.index_select(table, 0, indices.reshape(-1)).decode().contiguous()
    return rows.view(*indices.shape, table.size[1])


@_rule(aten.cat.default)
def _cat(op: OpOverload, pieces: Sequence[Stored | Tensor], dim: int = 0) -> Stored:
    stored = [piece for piece in pieces if isinstance(piece, Stored)]
    _require(len(stored) == len(pieces))
    first, dim = stored[0], _dim(dim, len(stored[0].size))
    for piece in stored:
        _require(len(piece.size) == len(first.size) and piece.codes.device == first.codes.device)
        _require(replaced(piece.size, dim) == replaced(first.size, dim))
    filled = [piece for piece in stored if piece.size[dim] or piece.dtype != first.dtype] or [first]
    _require(len(filled) == 1 or all(piece.size[dim] for piece in filled))
    return shaping.concatenate(filled, dim) if len(filled) > 1 else filled[0].map(torch.clone)


@_rule(aten.stack.default)
def _stack(op: OpOverload, pieces: Sequence[Stored | Tensor], dim: int = 0) -> Stored:
    _require(all(isinstance(piece, Stored) for piece in pieces))
    layers = [_reshape(aten.unsqueeze.default, piece, dim) for piece in pieces]
    result: Stored = _cat(aten.cat.default, layers, dim)
    return result


@_rule(aten.clone.default, aten._to_copy.default)
def _copy(
    op: OpOverload,
    stored: Stored,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: Any,
) -> Stored:
    _require(dtype in (None, *DECODED_DTYPES) and placement.get("layout") in (None, torch.strided))
    copy = replace(stored.map(lambda part: op(part, **placement)), dtype=dtype or stored.dtype)
    if memory_format in (None, torch.preserve_format):
        return copy
    innermost = -1 if memory_format == torch.contiguous_format else 1
    if innermost == -1 and copy.packed_dim == len(copy.size) - 1:
        return copy
    return copy.with_codes(
        copy.unpack().contiguous(memory_format=memory_format), pack_along=innermost
    )


@_rule(aten.relu.default)
def _relu(op: OpOverload, stored: Stored) -> Stored:
    _require(stored.parameters.offset is None)
    grid, codes = stored.grid, stored.unpack()
    pack_along = -1 if stored.packed_dim is None else stored.packed_dim
    if negative := stored.qtype.negative_codes:
        below = (codes >= negative[0]) & (codes <= negative[-1])
        return stored.with_codes(
            codes.masked_fill(below, stored.qtype.zero_code), pack_along=pack_along
        )
    zero_point = grid.parameters.zero_point
    floor = codes.new_zeros(()) if zero_point is None else grid.spread(zero_point)
    if codes.dtype == torch.uint16:
        return stored.with_codes(codes.int().maximum(floor.int()).to(codes.dtype))
    return stored.with_codes(codes.maximum(floor), pack_along=pack_along)


@_rule(aten.max_pool2d_with_indices.default)
def _max_pool(op: OpOverload, stored: Stored, *window: Any) -> tuple[Stored, Tensor]:
    grid, codes, rank = stored.grid, stored.unpack(), len(stored.size)
    _require(rank >= 3 and grid.is_whole(rank - 2) and grid.is_whole(rank - 1))
    # A dilated window can hold nothing but padding, which no code stands for.
    _require(not (len(window) > 3 and any(window[2]) and max(window[3]) > 1))
    # If two codes can decode to one value, only the values tell which gets the gradient.
    distinct = stored.dtype.itemsize >= 4 and stored.parameters.offset is None
    ordered = stored.qtype.is_integer and codes.dtype in (torch.int8, torch.uint8, torch.int16)
    if codes.is_cpu and distinct and ordered:
        pooled, indices = op(codes, *window)
    else:
        indices = op(stored.decode(), *window)[1]
        pooled = signless(codes).flatten(-2).gather(-1, indices.flatten(-2))
        pooled = pooled.view(indices.shape).view(codes.dtype)
    grid = grid.resize(rank - 2, pooled.shape[-2]).resize(rank - 1, pooled.shape[-1])
    return stored.with_codes(pooled, grid), indices


@_rule(aten.alias_copy.default)
def _decode(op: OpOverload, stored: Stored) -> Tensor:
    return stored.decode()


@_rule(
    aten.empty_like.default,
    aten.zeros_like.default,
    aten.ones_like.default,
    aten.full_like.default,
    aten.new_empty.default,
    aten.new_zeros.default,
    aten.new_ones.default,
    aten.new_full.default,
)
def _create(op: OpOverload, stored: Stored, *args: Any, **options: Any) -> Any:
    options["dtype"] = options.get("dtype") or stored.dtype
    options["device"] = options.get("device") or stored.codes.device
    return op(_meta_like(stored), *args, **options)


@_rule(aten._pin_memory.default)
def _pin(op: OpOverload, stored: Stored, *args: Any) -> Stored:
    return stored.map(lambda part: op(part, *args))


@_rule(aten.is_pinned.default)
def _is_pinned(op: OpOverload, stored: Stored, *args: Any) -> Any:
    return op(stored.codes, *args)

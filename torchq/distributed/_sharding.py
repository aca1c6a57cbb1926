"""Sharding rules for the leaves, so that each rank quantizes its own shard of a DTensor.

A shard will do wherever it holds whole blocks, or where its parameters are given and are the same
along the sharded dimension. Otherwise DTensor gathers the input first.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from torchq._library import ops
from torchq._qtypes import find_qtype
from torchq._tensor.scheme import WHOLE, Scheme
from torchq._torch_internals import cache_sharding_by_all_arguments

# Each option gives the placements of the outputs, and then those of the tensor arguments.
Options = Iterator[tuple[list[Placement | None], list[Placement | None]]]


def _rule(*overloads: Any) -> Callable[[Callable[..., Options]], None]:
    def register(options: Callable[..., Options]) -> None:
        register_sharding(list(overloads))(lambda *arguments: list(options(*arguments)))
        for overload in overloads:
            cache_sharding_by_all_arguments(overload)

    return register


def _splits(x: Any, scheme: Scheme) -> Iterator[tuple[Placement, Placement]]:
    """Yields each placement that x may have, with the one that its blocks' parameters then need."""
    yield Replicate(), Replicate()
    for dim, extent in enumerate(scheme.extents(x.ndim)):
        if extent == WHOLE or extent >= x.shape[dim]:
            yield Shard(dim), Replicate()
        elif extent == 1 or x.shape[dim] % (extent * x.mesh.size()) == 0:
            yield Shard(dim), Shard(dim if scheme.axis is None else 0)


def _whole_blocks(x: Any, scheme: Scheme) -> Iterator[tuple[Placement, Placement]]:
    """Yields the splits in which no block spans two ranks, as choosing parameters requires."""
    return ((a, b) for a, b in _splits(x, scheme) if a.is_shard() == b.is_shard())


def _parameters(blocks: Placement, *parameters: Any) -> list[Placement | None]:
    """Returns each parameter's placement. One that all blocks share is replicated."""
    return [
        None if p is None else Replicate() if p.shape.numel() == 1 else blocks for p in parameters
    ]


def _given(x: Any, scheme: Scheme, seed: Any) -> Iterator[tuple[Placement, Placement]]:
    """Yields the splits that work when the parameters are given.

    Stochastic rounding can't be split, since its noise depends on positions in the whole tensor.
    """
    return ((a, b) for a, b in _splits(x, scheme) if seed is None or a.is_replicate())


@_rule(ops._quantize.default, ops._dequantize.default, ops._fake_quantize.default)
def _elementwise(x: Any, *arguments: Any) -> Options:
    *parameters, qtype, axis, block_size, _offsets, seed, _dtype, _check = arguments
    for data, blocks in _given(x, Scheme.of(qtype, axis, block_size), seed):
        yield [data], [data, *_parameters(blocks, *parameters, seed)]


@_rule(ops._fused_backward.default)
def _backward(x: Any, *arguments: Any) -> Options:
    *parameters, qtype, axis, block_size, _offsets, seed, _op, _grad, wanted = arguments
    for data, blocks in _given(x, Scheme.of(qtype, axis, block_size), seed):
        inputs = [data, *_parameters(blocks, *parameters, seed), data]
        sums = [Partial() if data.is_shard() and p == Replicate() else p for p in inputs[1:3]]
        yield [p if want else None for p, want in zip([data, *sums], wanted, strict=True)], inputs


@_rule(ops.choose_qparams.default)
def _choose(x: Any, qtype: str = "int8", axis: Any = None, size: Any = None, *rest: Any) -> Options:
    for data, blocks in _whole_blocks(x, Scheme.of("int8", axis, size)):
        yield [blocks, blocks], [data]


@_rule(ops._quantize_dynamic.default)
def _dynamic(x: Any, qtype: str, axis: Any, size: Any, symmetric: bool, packed: bool) -> Options:
    for data, blocks in _whole_blocks(x, Scheme.of(qtype, axis, size)):
        if not (packed and data.is_shard(x.ndim - 1)):
            yield [data, blocks, blocks], [data]


@_rule(ops._quantize_blocks.default)
def _block_format(x: Any, tensor_scale: Any, qtype: str, encodes: bool, *rest: Any) -> Options:
    scheme = Scheme.of(qtype, None, find_qtype(qtype).block if x.ndim else None)
    for data, blocks in _whole_blocks(x, scheme):
        yield [data if encodes else Replicate(), blocks], [data, *_parameters(blocks, tensor_scale)]


@_rule(ops._requantize.default)
def _requantize(codes: Any, *arguments: Any) -> Options:
    *parameters, qtype, axis, block_size = arguments
    for data, blocks in _splits(codes, Scheme.of(qtype, axis, block_size)):
        yield [data], [data, *_parameters(blocks, *parameters)]


def _over_range(x: Any, ends: tuple[Any, ...], more_outputs: int) -> Options:
    for data, blocks in _splits(x, Scheme.of(torch.int8, None, None)):
        yield [data, *[blocks] * more_outputs], [data, *_parameters(blocks, *ends)]


@_rule(ops._quantize_range.default)
def _quantize_range(x: Any, *rest: Any) -> Options:
    return _over_range(x, rest[:4], more_outputs=2)


@_rule(ops._dequantize_range.default)
def _dequantize_range(codes: Any, *rest: Any) -> Options:
    return _over_range(codes, rest[:4], more_outputs=0)

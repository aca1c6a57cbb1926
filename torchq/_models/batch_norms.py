"""Finds the batch norms that follow convolutions, and folds them in."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models.modules import BATCH_NORMS, joined, named_layers, rollback_on_error
from torchq._qtypes import find_qtype
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._torch_internals import (
    buffer_table,
    child_table,
    forward_hook_tables,
    has_forward_hooks,
)
from torchq.nn._kinds import kind_of
from torchq.nn._kinds.convolution import watch_norm


def factor_and_shift(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns what a batch norm multiplies each channel by, and then adds."""
    variance = variance.to(torch.promote_types(variance.dtype, torch.float32))
    factor = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return factor, (0 if bias is None else bias) - mean * factor


def takes_a_norm(layer: Any) -> bool:
    """Returns whether the layer is of a kind that a batch norm can be folded into."""
    kind = kind_of(layer) if isinstance(layer, Module) else None
    if kind is None or not kind.folds_batch_norm:
        return False
    # A wrapper may change the result before the norm gets it.
    return bool(kind.class_for(layer, kind.prepared_class) is kind.prepared_class)


def can_fold(convolution: Any, norm: Any) -> bool:
    return (
        takes_a_norm(convolution)
        and type(norm) in BATCH_NORMS
        and norm.running_var is not None
        and norm.num_features == convolution.out_channels
        and all(hook is watch_norm for t in forward_hook_tables(norm) for hook in t.values())
        and not has_forward_hooks(convolution, before=False)
    )


def find_norms(model: Module, wanted: bool | Mapping[str, str]) -> dict[Module, tuple[Module, str]]:
    """Returns, for each convolution, the parent of the batch norm to fold and its name there."""
    layers = named_layers(model)
    uses = Counter(layers.values())

    def place(name: str) -> tuple[Module, str]:
        owner, _, role = name.rpartition(".")
        return layers[owner], role

    def fits(first: str, second: str) -> bool:
        both = layers.get(first), layers.get(second)
        return can_fold(*both) and uses[both[0]] == uses[both[1]] == 1

    if not isinstance(wanted, bool | Mapping):
        raise TypeError(f"torchq: fold_batch_norm must be a bool or a dict, but got {wanted!r}")
    if isinstance(wanted, bool):
        return {layers[a]: place(b) for a, b in (_chained(model) if wanted else ()) if fits(a, b)}
    for first, second in wanted.items():
        if not fits(first, second) or list(wanted.values()).count(second) > 1:
            raise ValueError(
                f"torchq: can't fold {second!r} into {first!r}: they must be a batch norm with "
                "running statistics and a convolution of its size, each used once"
            )
    return {layers[first]: place(second) for first, second in wanted.items()}


class _OneLevel(fx.Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return True


def _nodes(parent: Module, training: bool) -> list[Any]:
    """Lists what the parent's forward does, or nothing if tracing fails."""
    try:
        with rollback_on_error(parent, always=True), torch.random.fork_rng([]):
            parent.training = training
            # The rollback undoes assignments, but not what forward appends to or adds in place.
            for table in (vars(parent), buffer_table(parent)):
                for name in table.keys() - vars(Module()).keys():
                    if isinstance(value := table[name], Tensor):
                        table[name] = value.clone()
                    elif type(value) in (list, dict, set):
                        table[name] = value.copy()
            return list(_OneLevel().trace(parent).nodes)
    except Exception:  # Tracing runs the model's own code, which may raise anything.
        return []


def _links(nodes: list[Any]) -> set[tuple[str, str]]:
    calls = [node for node in nodes if node.op == "call_module"]
    return {
        (node.target, after.target)
        for node in calls
        for after in node.users
        if len(node.users) == 1 and after in calls
    }


def _used_modules(nodes: list[Any]) -> Iterator[str]:
    """Yields a module's name for each call of it, and each use of its parameters' values."""
    for node in nodes:
        if node.op == "call_module":
            yield node.target
        elif node.op == "get_attr" and not all(
            user.target is getattr and user.args[1] in ("dtype", "device", "shape")
            for user in node.users
        ):
            yield node.target.rpartition(".")[0]


def _chained(model: Module) -> Iterator[tuple[str, str]]:
    """Yields the pairs of siblings of which the second alone takes the first's result.

    Neither may have another use, in their parent or in any module above it.
    """
    layers = named_layers(model)
    traced = cache(lambda name, training: _nodes(layers[name], training))
    for prefix, parent in layers.items():
        children = list(parent.children())
        if not any(can_fold(first, second) for first in children for second in children):
            continue
        owners = dict.fromkeys(["", *accumulate(prefix.split("."), joined)])
        uses = [
            Counter(joined(o, name) for o in owners for name in _used_modules(traced(o, training)))
            for training in (True, False)
        ]
        for link in _links(traced(prefix, True)) & _links(traced(prefix, False)):
            first, second = (joined(prefix, name) for name in link)
            if all(counts[first] == counts[second] == 1 for counts in uses):
                yield first, second


def remove_norm(model: Module, norm: Module) -> None:
    """Puts a `torchq.nn.Folded` in each of the norm's places."""
    for parent in list(model.modules()):
        for role in [role for role, child in child_table(parent).items() if child is norm]:
            setattr(parent, role, nn.Folded().train(norm.training))


def is_paired(layer: Module) -> bool:
    return bool(vars(layer).get("_folds"))


def with_norm(layer: Any) -> list[Module]:
    """Lists a prepared layer, and then its batch norm if it has one."""
    return [layer, layer._norm()] if is_paired(layer) else [layer]


def folded_weight(layer: Any, matrix: Tensor, quantizer: nn.FakeQuantize) -> QTensor:
    """Quantizes the filters as they were trained, and multiplies the norm into their scales."""
    early = layer._early_factor()
    matrix, late = matrix * early, layer._factor() / early
    parameters, scheme = quantizer._stored_for(matrix), quantizer._scheme(matrix)
    if not find_qtype(scheme.qtype).block:
        parameters = _scaled(parameters, scheme.qtype, late)
    stored = encoding.encode(quantizer(matrix) * late, parameters, scheme, check=False)
    return QTensor(Cell(replace(stored, dtype=layer.weight.dtype)))


def fold_bias_and_remove_norm(layer: Any) -> None:
    """Moves the shift of a paired layer's batch norm into its bias, and takes the norm out."""
    if not is_paired(layer):
        return
    norm = layer._norm()
    parts = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
    factor, shift = factor_and_shift(*parts)
    bias = shift if layer.bias is None else layer.bias * factor + shift
    layer.bias = Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)
    if layer.output_range is not None and layer.output_range.any():
        layer.output_range = (layer.output_range * factor + shift).sort(0).values.float()
    layer._unpair()
    remove_norm(layer._norm_place[0], norm)


def _scaled(parameters: Parameters, qtype: str, factor: Tensor) -> Parameters:
    """Multiplies each row's parameters by its factor. A negative one mirrors the row's codes."""
    scale, _, offset, _ = parameters
    found = find_qtype(qtype)
    factor = factor.view(-1, *[1] * (scale.ndim - 1)).double()
    wide = scale * factor.abs()
    if offset is not None:
        mirrored = offset + (found.qmin + found.qmax) * scale.double()
        offset = torch.where(factor < 0, mirrored, offset) * factor
    limits, dtype = torch.finfo(scale.dtype), scale.dtype
    if dtype.itemsize == 2 and not limits.tiny <= wide.max() <= limits.max / 2**found.bits:
        limits, dtype = torch.finfo(torch.float32), torch.float32
    wide = wide.clamp(min=limits.tiny * limits.eps)
    return parameters._replace(
        scale=wide.to(dtype), offset=None if offset is None else offset.to(dtype)
    )

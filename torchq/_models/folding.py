"""Finds the batch norms that follow convolutions, and folds them in."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models.layers import named_layers, undoing
from torchq._qtypes import find_qtype
from torchq._tensor.grid import Parameters

_CONVOLUTIONS = torch.nn.Conv1d, torch.nn.Conv2d
NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm


def can_fold(convolution: Any, norm: Any) -> bool:
    return (
        isinstance(convolution, _CONVOLUTIONS)
        and type(norm) in NORMS
        and norm.running_var is not None
        and norm.num_features == convolution.out_channels
        and not (norm._forward_hooks or norm._forward_pre_hooks or convolution._forward_hooks)
    )


def pairs(model: Module, wanted: bool | Mapping[str, str]) -> dict[Module, tuple[Module, str]]:
    """For each convolution, the parent of its batch norm and its name there."""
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


def _calls(parent: Module, training: bool) -> list[Any]:
    """The calls that its forward makes to modules, or none if it can't be traced."""
    try:
        with undoing(parent, always=True), torch.random.fork_rng([]):
            parent.training = training
            return [node for node in _OneLevel().trace(parent).nodes if node.op == "call_module"]
    except Exception:  # Tracing runs the model's own code, which may raise anything.
        return []


def _links(calls: list[Any]) -> set[tuple[str, str]]:
    counts = Counter(node.target for node in calls)
    return {
        (node.target, after.target)
        for node in calls
        for after in node.users
        if len(node.users) == 1
        and after in calls
        and counts[node.target] == counts[after.target] == 1
    }


def _chained(model: Module) -> Iterator[tuple[str, str]]:
    """Siblings of which the second takes the first's result, and nothing else does."""
    layers = named_layers(model)
    for prefix, parent in layers.items():
        children = list(parent.children())
        if not any(can_fold(first, second) for first in children for second in children):
            continue
        owner, _, role = prefix.rpartition(".")
        # The module above may call a Sequential's members by itself.
        indexes = prefix and isinstance(parent, torch.nn.Sequential)
        apart = {node.target for node in _calls(layers[owner], False)} if indexes else set()
        for link in _links(_calls(parent, True)) & _links(_calls(parent, False)):
            if not any(f"{role}.{name}" in apart for name in link):
                yield f"{prefix}.{link[0]}".lstrip("."), f"{prefix}.{link[1]}".lstrip(".")


def take_out(model: Module, norm: Module) -> None:
    for parent in list(model.modules()):
        for role in [role for role, child in parent._modules.items() if child is norm]:
            setattr(parent, role, nn.Folded().train(norm.training))


def folded_bias(layer: Any) -> Parameter:
    norm = layer._norm()
    centred = (0 if layer.bias is None else layer.bias) - norm.running_mean
    bias = centred * layer._factor()[:, 0] + (0 if norm.bias is None else norm.bias)
    return Parameter(bias.to(layer.weight.dtype), layer.weight.requires_grad)


def scaled(parameters: Parameters, qtype: str, factor: Tensor) -> Parameters:
    """Parameters for each row times its factor. One that is negative mirrors the row's codes."""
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

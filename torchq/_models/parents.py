"""Keeps the modules that hold our layers working as they did with float layers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._models.rewriting import is_opened
from torchq._torch_internals import child_table, parameter_table
from torchq.nn._layers import PreparedLayer, QuantizedLayer

# For each class, the attribute that enables its fused path, and the value that disables it.
_FUSED_PATHS = {
    torch.nn.TransformerEncoder: ("use_nested_tensor", False),
    torch.nn.TransformerEncoderLayer: ("activation_relu_or_gelu", 0),
}
_FLOAT_SETTING = "_torchq_float_setting"


def adjust_parents(model: Module) -> None:
    """Suits each module to the layers that it now holds, or undoes that if they are all gone."""
    for module in model.modules():
        _switch_fused_path(module)
        if not isinstance(module, nn.Matrix):
            list_markers_as_parameters(module, next(module.named_parameters(), None) is None)


def _switch_fused_path(module: Module) -> None:
    """In eval mode, torch's encoders would bypass our layers, or give them nested tensors."""
    for parent_class, (switch, off) in _FUSED_PATHS.items():
        if not isinstance(module, parent_class):
            continue
        inner = module.modules()
        if any(isinstance(m, QuantizedLayer | PreparedLayer) or is_opened(m) for m in inner):
            vars(module).setdefault(_FLOAT_SETTING, getattr(module, switch))
            setattr(module, switch, off)
        elif _FLOAT_SETTING in vars(module):
            setattr(module, switch, vars(module).pop(_FLOAT_SETTING))


def list_markers_as_parameters(module: Module, wanted: bool) -> None:
    """Lets `module.parameters()` go on to its matrices' dtype markers when it has nothing to train.

    Much code reads a module's dtype and device from ``next(self.parameters())``, and quantizing
    may leave it none. Real parameters would do, but they would show in every parent's list too,
    and the state of an optimizer that was made from that list would no longer load.
    """
    if wanted and any(isinstance(inner, nn.Matrix) for inner in module.modules()):
        # It is given the module's tables, since the module itself would make a cycle.
        tables = parameter_table(module), child_table(module)
        vars(module)["parameters"] = partial(parameters_or_markers, *tables)
    elif getattr(vars(module).get("parameters"), "func", None) is parameters_or_markers:
        del vars(module)["parameters"]


def parameters_or_markers(
    own: dict[str, Any], children: dict[str, Any], recurse: bool = True
) -> Iterator[Tensor]:
    """Stands in for `Module.parameters`. Pickled models name this function."""
    seen: set[Tensor] = set()
    for parameter in _parameters_under(own, children if recurse else {}):
        if parameter not in seen:
            seen.add(parameter)
            yield parameter
    if recurse and not any(parameter.requires_grad for parameter in seen):
        for child in children.values():
            for inner in () if child is None else child.modules():
                if isinstance(inner, nn.Matrix) and inner.dtype_marker not in seen:
                    seen.add(inner.dtype_marker)
                    yield inner.dtype_marker


def _parameters_under(own: dict[str, Any], children: dict[str, Any]) -> Iterator[Tensor]:
    yield from (parameter for parameter in own.values() if parameter is not None)
    for child in children.values():
        if child is not None:
            yield from (parameter for _, parameter in child.named_parameters())

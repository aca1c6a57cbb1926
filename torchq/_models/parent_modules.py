"""Keeps the modules that hold our layers working as they did with float layers."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq import nn
from torchq._models.adapters import is_wrapper
from torchq._models.swapping import is_opened
from torchq.nn._call_stack import is_running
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
        _lend_parameters(module)


def _switch_fused_path(module: Module) -> None:
    """In eval mode, torch's encoders would bypass our layers, or give them nested tensors."""
    for parent_class, (switch, off) in _FUSED_PATHS.items():
        if not isinstance(module, parent_class):
            continue
        if any(map(_must_be_called, module.modules())):
            vars(module).setdefault(_FLOAT_SETTING, getattr(module, switch))
            setattr(module, switch, off)
        elif _FLOAT_SETTING in vars(module):
            setattr(module, switch, vars(module).pop(_FLOAT_SETTING))


def _must_be_called(layer: Module) -> bool:
    """Returns whether a parent that only read the layer's weights would get another result."""
    is_ours = isinstance(layer, QuantizedLayer | PreparedLayer) or is_opened(layer)
    return is_ours or is_wrapper(layer)


def _lend_parameters(module: Module) -> None:
    """Gives a module that is left with no parameter something to read its dtype from."""
    is_bare = next(module.named_parameters(), None) is None
    if is_bare and _first_matrix(module) not in (None, module):
        vars(module)["parameters"] = ParametersOrMarker(module)
    elif isinstance(vars(module).get("parameters"), ParametersOrMarker):
        del vars(module)["parameters"]


class ParametersOrMarker:
    """Stands in for a module's `parameters`, so that ``next(self.parameters()).dtype`` works.

    A real parameter would do that too. But it would show in every list of parameters, and the
    saved state of an optimizer that was made from such a list would no longer load.

    Pickled models name this class.
    """

    def __init__(self, module: Module) -> None:
        # A strong reference would make a cycle, and delay freeing the model.
        self._module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[Tensor]:
        module = self._module()
        if module is None:
            return iter(())
        recurses = args[0] if args else kwargs.get("recurse", True)
        matrix = _first_matrix(module) if recurses else None
        if matrix is None or next(module.named_parameters(), None) is not None:
            return type(module).parameters(module, *args, **kwargs)
        marker = matrix.dtype_marker.detach()
        # The module's own code may loop over its parameters to find its dtype.
        is_own_call = torch.compiler.is_dynamo_compiling() or is_running(module)
        return iter([marker]) if is_own_call else _OnlyForNext(marker)


class _OnlyForNext:
    """Answers `next` with an empty tensor, but gives a loop or a list nothing."""

    def __init__(self, marker: Tensor) -> None:
        self._items = iter([marker])

    def __iter__(self) -> Iterator[Tensor]:
        return iter(())

    def __next__(self) -> Tensor:
        return next(self._items)


def _first_matrix(module: Module) -> nn.Matrix | None:
    for inner in module.modules():
        if isinstance(inner, nn.Matrix):
            return inner
    return None

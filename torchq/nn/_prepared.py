"""Rounds a prepared layer's weight for a parent that computes with it, as `convert` will.

To all other code the weight is still the float parameter, since optimizers, ties and
initializers need that very object.
"""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq._torch_internals import tree_map_only, write_count
from torchq.nn._call_stack import is_computing
from torchq.nn._layers import PreparedLayer
from torchq.nn._read_only import read_only

_VIEWS = "T", "mT", "H", "mH", "real"
_ABOUT_PARAMETER = {
    "size",
    "dim",
    "numel",
    "stride",
    "element_size",
    "is_floating_point",
    "__len__",
}
_ABOUT_PARAMETER |= {"grad", "backward", "register_hook"}
# For each layer whose weight a parent has computed with, whether that was last done as upkeep.
_USED_BY_PARENTS: WeakKeyDictionary[Module, bool] = WeakKeyDictionary()


class FakeQuantizedLayer(PreparedLayer):
    """The base of the prepared layers. Their own code reads the parameter by `_float_weight`."""

    def __getattr__(self, name: str) -> Any:
        member: Any = super().__getattr__(name)
        if f"{name}_quantizer" not in self._modules:
            return member
        if torch.compiler.is_dynamo_compiling():
            return self._rounded_weight(name)
        if not is_computing(sys._getframe(1), self._is_upkeep()):
            return member
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._rounded_weight(name)
        # A weight of another class is sharded or symbolic, and so isn't computed with as it is.
        if type(member) not in (Parameter, Tensor):
            return member
        return RoundedOnUse.of(member, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.parameter if isinstance(value, RoundedOnUse) else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Gives a copy the ranges that its weights lack if they were prepared on the meta device.

        The copy may become an average, which would otherwise start from ranges of zero.
        """
        super().__setstate__(state)
        for name, weight in self._parameters.items():
            quantizer: Any = self._modules.get(f"{name}_quantizer")
            kept = None if quantizer is None else quantizer.range
            if kept is not None and not kept._has_started and not weight.is_meta:  # type: ignore[union-attr]
                was_training, quantizer.training = quantizer.training, True
                with torch.no_grad():
                    self._rounded_weight(name)
                quantizer.training = was_training

    def __prepare_scriptable__(self) -> Module:
        if self in _USED_BY_PARENTS:
            raise RuntimeError(
                "torchq: a module computes with a prepared layer's weight, which TorchScript would "
                "leave unrounded; script the model after torchq.convert"
            )
        return self

    def _float_weight(self) -> Tensor:
        if not torch.jit.is_scripting():
            return self._unrounded("weight")
        return self.weight  # type: ignore[no-any-return]

    def _unrounded(self, name: str) -> Tensor:
        # Pruning and parametrizations put a computed tensor in the parameter's place.
        parameter = self._parameters.get(name)
        return getattr(self, name) if parameter is None else parameter

    def _rounded_weight(self, name: str) -> Tensor:
        """Returns a weight as the converted layer will have it. The default is for a matrix."""
        return getattr(self, f"{name}_quantizer")(self._unrounded(name))  # type: ignore[no-any-return]

    def _used_by_parent(self, name: str) -> Tensor:
        _USED_BY_PARENTS[self] = self._is_upkeep()
        return self._rounded_weight(name)

    def _is_upkeep(self) -> bool:
        """Code that trains with no gradient is as a rule clipping, averaging or initializing."""
        return self.training and not torch.is_grad_enabled()


class RoundedOnUse(Tensor):
    """Stands for a parameter. Ops read its rounded values, and write to the parameter itself.

    It rounds only when it must, because many models just ask a large table for its dtype.
    """

    parameter: Tensor
    _layer: Module
    _round: Callable[[object], Tensor]
    # By this, torch takes a tensor of any class for a Parameter.
    _is_param = True

    @staticmethod
    def of(parameter: Tensor, layer: FakeQuantizedLayer, name: str) -> "RoundedOnUse":
        weight = parameter.as_subclass(RoundedOnUse)
        weight.parameter, weight._layer = parameter, layer
        weight._round = lru_cache(1)(lambda _: read_only(layer._used_by_parent(name)))
        return weight

    def rounded(self) -> Tensor:
        writes = None if self.parameter.is_inference() else write_count(self.parameter)
        return self._round((writes, torch.is_grad_enabled()))

    def _float_data(self) -> "RoundedOnUse":
        """Stands for the parameter's `data`, which reads unrounded but has its writes checked."""
        values = self.parameter.data
        data = values.as_subclass(RoundedOnUse)
        data.parameter, data._layer, data._is_param = values, self._layer, False
        data._round = lambda _: values
        return data

    def _check_new_values(self, values: object) -> None:
        """Refuses what may come from the rounded values, which would undo all small steps."""
        if self._layer in _USED_BY_PARENTS and isinstance(values, Tensor):  # noqa: SIM102
            if _USED_BY_PARENTS[self._layer] or values.grad_fn is not None:
                raise RuntimeError(
                    "torchq: a prepared layer's weight reads as rounded here, so writing it back "
                    "would lose its float values; compute from .weight.data, or use parameters()"
                )

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        unwrap = partial(tree_map_only, cls, lambda weight: weight.parameter)
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        if (name, attribute) == ("__get__", "data"):
            return args[0]._float_data()
        if (name in ("copy_", "__setitem__") or attribute == "data") and isinstance(args[0], cls):
            args[0]._check_new_values(args[-1])
        if name in _ABOUT_PARAMETER or attribute not in (None, *_VIEWS):
            args, kwargs = unwrap((args, kwargs))
        elif name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            # The first argument is written to. torch.nn.init passes it by name.
            args, kwargs = ((unwrap(args[0]), *args[1:]), kwargs) if args else ((), unwrap(kwargs))
        args, kwargs = tree_map_only(cls, cls.rounded, (args, kwargs))
        return func(*args, **kwargs)

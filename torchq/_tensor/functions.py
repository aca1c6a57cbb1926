"""The parts of the law that must hold above autograd, where Python calls torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torchq._tensor import products
from torchq._tensor.dispatch import ReadOnlyError, refuse_write

if TYPE_CHECKING:
    from torchq._tensor.qtensor import QTensor

_ACCESSORS = (
    "dequantize",
    "int_repr",
    "q_scale",
    "q_zero_point",
    "q_per_channel_axis",
    "q_per_channel_scales",
    "q_per_channel_zero_points",
)
_AUTOGRAD = ("backward", "grad")
# These read a tensor's memory without calling an operator.
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
# These cast their operands, which would decode the codes more precisely than dequantize() does.
_CASTING = (
    "softmax",
    "log_softmax",
    "softmin",
    "special_softmax",
    "special_log_softmax",
    "float_power",
)
_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def call(
    cls: type["QTensor"], func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if func in products.FUNCTIONS and not kwargs and _is_frozen(cls, args):
        product = products.FUNCTIONS[func](cls, *args)
        if product is not None:
            return product
    if func.__name__ in _ACCESSORS and len(args) == 1 and isinstance(args[0], cls):
        return getattr(args[0], func.__name__)()
    if func in _READERS or (func is Tensor.__format__ and args[1]):
        return func(args[0].dequantize(), *args[1:], **kwargs)
    if func == _SET_DATA:
        return _set_data(cls, *args)

    def unaliased(result: Any) -> Any:
        if not isinstance(result, Tensor) or not isinstance(result._base, cls):
            return result
        # Autograd takes a view op's result for a view, even if it was decoded.
        if not isinstance(result, cls):
            return result.clone()
        # torch.compile can't replay an input's view of a subclass over dynamic shapes.
        return result if result.requires_grad or result._base.requires_grad else result.detach()

    if func.__name__ in _CASTING:
        args = tree_map_only(cls, cls.dequantize, args)
    try:
        result = func(*args, **kwargs)
    except ReadOnlyError as error:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if func.__name__ in _AUTOGRAD or any(
            error.target.shares_memory_with(t._cell) for t in given
        ):
            raise
        # The function wrote to a copy of its own, as it may with a plain tensor.
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        result = func(*args, **kwargs)
    if args and result is args[0]:
        return result
    if type(result) in (tuple, list):
        return type(result)(unaliased(item) for item in result)
    return unaliased(result)


def _is_frozen(cls: type["QTensor"], args: Sequence[Any]) -> bool:
    """Whether nothing but these kernels needs to see the QTensors. Tracers take the long way."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    recording = torch.is_grad_enabled()
    return all(
        not (recording and t.requires_grad) if isinstance(t, cls) else type(t) in _PLAIN
        for t in args
    )


def _set_data(cls: type["QTensor"], target: "QTensor", source: Tensor) -> None:
    if not isinstance(source, cls):
        refuse_write(target, "assigning a plain tensor to .data")
    _SET_DATA(target, source)
    target._cell = source._cell

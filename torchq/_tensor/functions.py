"""Handles the calls from Python to torch that take a QTensor, before autograd sees them.

Most pass through to dispatch.py. The ones caught here would otherwise not give what the same call
gives on the decoded values, or would be slow.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchq._tensor import products
from torchq._tensor.base import QTensorBase
from torchq._tensor.dispatch import ReadOnlyError, refuse_write
from torchq._torch_internals import is_in_func_transform, tree_leaves, tree_map_only, view_base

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


def call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Implements `__torch_function__`."""
    if func in products.FUNCTIONS and not kwargs and _can_skip_autograd(args):
        product = products.FUNCTIONS[func](*args)
        if product is not None:
            return product
    if func.__name__ in _ACCESSORS and len(args) == 1 and isinstance(args[0], QTensorBase):
        return getattr(args[0], func.__name__)()
    if func in _READERS or (func is Tensor.__format__ and args[1]):
        return func(args[0].dequantize(), *args[1:], **kwargs)
    if func == _SET_DATA:
        return _set_data(*args)

    if func.__name__ in _CASTING:
        args = tree_map_only(QTensorBase, QTensorBase.dequantize, args)
    try:
        result = func(*args, **kwargs)
    except ReadOnlyError as error:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, QTensorBase)]
        if func.__name__ in _AUTOGRAD or any(
            error.target.shares_memory_with(t._cell) for t in given
        ):
            raise
        # The function wrote to its own copy of an argument, which is allowed. Give it plain values.
        args, kwargs = tree_map_only(QTensorBase, QTensorBase.dequantize, (args, kwargs))
        result = func(*args, **kwargs)
    if args and result is args[0]:
        return result
    if type(result) in (tuple, list):
        return type(result)(_unaliased(item) for item in result)
    return _unaliased(result)


def _unaliased(result: Any) -> Any:
    """Ends autograd's record that the result is a view of a QTensor, where that would do harm."""
    base = view_base(result) if isinstance(result, Tensor) else None
    if not isinstance(base, QTensorBase):
        return result
    # Autograd takes a view op's result for a view, even if it was decoded.
    if not isinstance(result, QTensorBase):
        return result.clone()
    # torch.compile can't replay an input's view of a subclass over dynamic shapes.
    return result if result.requires_grad or base.requires_grad else result.detach()


def _can_skip_autograd(args: Sequence[Any]) -> bool:
    """Returns whether no QTensor needs a gradient, and no tracer or other subclass is involved."""
    if torch.compiler.is_compiling() or is_in_func_transform():
        return False
    recording = torch.is_grad_enabled()
    return all(
        not (recording and t.requires_grad) if isinstance(t, QTensorBase) else type(t) in _PLAIN
        for t in args
    )


def _set_data(target: QTensorBase, source: Tensor) -> None:
    if not isinstance(source, QTensorBase):
        refuse_write(target, "assigning a plain tensor to .data")
    _SET_DATA(target, source)
    target._cell = source._cell

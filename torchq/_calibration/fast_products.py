"""Takes a model's products in the dtype that is fastest on this CPU, as far as their use allows.

Where the CPU has no instructions for 16-bit products, torch's own fallback makes a backward pass
tens of times slower than in float32.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._rounding.products import is_large, product, rough_product
from torchq._torch_internals import TorchDispatchMode, has_slow_cpu_products, tree_map_only

aten = torch.ops.aten
# For each op, how many of its first results have the dtype of its first argument.
_PRODUCTS = {
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution), 1),
    aten.convolution_backward: 3,
    aten._scaled_dot_product_flash_attention_for_cpu: 1,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 3,
}
_MATRIX_PRODUCTS = aten.mm.default, aten.addmm.default
_DEFAULTS = {op.default: count for op, count in _PRODUCTS.items()}


class _FastProducts(TorchDispatchMode):
    """With `is_rough`, it takes large products in 8 bits, for a pass that gathers statistics."""

    def __init__(self, *, is_rough: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_rough = is_rough

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _MATRIX_PRODUCTS and not (kwargs or types) and all(map(is_large, args[-2:])):
            *bias, left, right = args
            dtype = left.dtype
            is_slow = dtype == torch.float32 or has_slow_cpu_products(dtype)
            if dtype == right.dtype and is_slow:
                result = (rough_product if self._is_rough else product)(left, right)
                return (result.add_(*bias) if bias else result).to(dtype)
        count, kwargs = _DEFAULTS.get(op), kwargs or {}
        if count is None or not args[0].is_cpu or not has_slow_cpu_products(dtype := args[0].dtype):
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.float() if x.dtype == dtype else x, (args, kwargs)
        )
        results = op(*args, **kwargs)
        if isinstance(results, Tensor):
            return results.to(dtype)
        return *tree_map_only(Tensor, lambda x: x.to(dtype), results[:count]), *results[count:]


def fast_products_for(
    model: Module, *, is_rough: bool = False
) -> Callable[[], AbstractContextManager[Any]]:
    """Returns a maker of contexts to run the model in.

    Small and convolutional ones need none.
    """
    weights = [weight for _, weight in model.named_parameters() if not weight.is_cuda]
    is_slow = any(map(has_slow_cpu_products, {weight.dtype for weight in weights}))
    wide = sum(
        w.numel() for w in weights if w.ndim == 2 and w.dtype == torch.float32 and is_large(w)
    )
    is_wide = 4 * wide > sum(weight.numel() for weight in weights)
    return partial(_FastProducts, is_rough=is_rough) if is_slow or is_wide else nullcontext

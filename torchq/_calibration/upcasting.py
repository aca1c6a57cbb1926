"""Computes 16-bit products in float32, on a CPU that has no instructions for them.

torch's own fallback makes a backward pass tens of times slower than in float32.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._torch_internals import TorchDispatchMode, has_slow_cpu_products, tree_map_only

aten = torch.ops.aten
# For each op, how many of its first results have the dtype of its first argument.
_PRODUCTS = {
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution), 1),
    aten.convolution_backward: 3,
    aten._scaled_dot_product_flash_attention_for_cpu: 1,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 3,
}
_DEFAULTS = {op.default: count for op, count in _PRODUCTS.items()}


class _Upcasting(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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


def upcasting_for(model: Module) -> Callable[[], AbstractContextManager[Any]]:
    """Returns a maker of contexts to run the model in. Most models need none."""
    dtypes = {weight.dtype for _, weight in model.named_parameters() if not weight.is_cuda}
    return _Upcasting if any(map(has_slow_cpu_products, dtypes)) else nullcontext

"""Lets FSDP2 shard a quantized model's weights."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models import offloading
from torchq._models.modules import check_model
from torchq._storage.manifest import PARTS

Model = TypeVar("Model", bound=Module)


class ShardableMatrix(nn.Matrix):
    """A Matrix that holds each part as a frozen parameter of bytes, which FSDP never casts."""

    def __getattr__(self, name: str) -> Any:
        dtype = vars(self).get("_dtypes", {}).get(name)
        if dtype is None:
            return super().__getattr__(name)
        bits: Any = self._parameters[f"{name}_bits"]
        return bits.view(dtype)

    def _parts(self) -> dict[str, Tensor | None]:
        return {name: getattr(self, name) for name in PARTS}


def make_shardable(model: Model) -> Model:
    """Turns codes and scales from buffers into frozen parameters, which ``fully_shard`` shards.

    Args:
        model: A quantized model, which changes in place.

    Examples:
        >>> from torchq.distributed import make_shardable
        >>> layer = make_shardable(torchq.quantize_model(torch.nn.Linear(64, 8, bias=False)))
        >>> [name for name, _ in layer.named_parameters()]
        ['matrix.codes_bits', 'matrix.scale_bits']
    """
    check_model(model)
    if torch.__version__ < "2.12":
        raise RuntimeError("torchq: FSDP2 shards integer parameters only from torch 2.12")
    matrices: list[Any] = [module for module in model.modules() if isinstance(module, nn.Matrix)]
    if not matrices:
        raise ValueError(
            "torchq: make_shardable takes a quantized model, but this has no such layer"
        )
    if offloading.is_in_use(model):
        raise ValueError("torchq: can't shard a model that accelerate has offloaded")
    for matrix in matrices:
        matrix.__class__ = ShardableMatrix
        for name in PARTS:
            part = matrix._buffers[name]
            if part is not None and part.ndim:
                vars(matrix).setdefault("_dtypes", {})[name] = part.dtype
                bits = Parameter(part.view(torch.uint8), requires_grad=False)
                matrix._buffers[name], matrix._parameters[f"{name}_bits"] = None, bits
    return model

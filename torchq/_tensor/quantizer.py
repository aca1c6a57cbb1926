"""A scheme with its parameters."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchq._qtypes import QTypeLike
from torchq._tensor.scheme import BlockSize, Scheme

if TYPE_CHECKING:
    from torchq._tensor.qtensor import QTensor


class Quantizer:
    """Quantizes any number of tensors the same way. The arguments are :func:`torchq.quantize`'s.

    >>> first = torchq.quantize(torch.tensor([-127.0, 3.0]))
    >>> first.quantizer.quantize(torch.tensor([2.4, 500.0])).int_repr()
    tensor([  2, 127], dtype=torch.int8)
    """

    def __init__(
        self,
        scale: Tensor | float,
        zero_point: Tensor | int | None = None,
        qtype: QTypeLike = "int8",
        *,
        axis: int | None = None,
        block_size: BlockSize = None,
        offset: Tensor | float | None = None,
        scale_dtype: torch.dtype | None = None,
        tensor_scale: Tensor | float | None = None,
    ) -> None:
        self.scale = scale
        self.zero_point = zero_point
        self.qtype, self.axis, self.block_size = Scheme.of(qtype, axis, block_size)
        self.offset = offset
        self.scale_dtype = scale_dtype
        self.tensor_scale = tensor_scale

    def quantize(self, x: Tensor, *, stochastic: bool = False) -> "QTensor":
        from torchq._functional import quantize

        return quantize(
            x,
            self.scale,
            self.zero_point,
            self.qtype,
            axis=self.axis,
            block_size=self.block_size,
            offset=self.offset,
            scale_dtype=self.scale_dtype,
            tensor_scale=self.tensor_scale,
            stochastic=stochastic,
        )

    def __repr__(self) -> str:
        names = ("scale", "zero_point", "offset", "tensor_scale")
        given = (f"{name}={value}" for name in names if (value := getattr(self, name)) is not None)
        scheme = Scheme(self.qtype, self.axis, self.block_size)
        return f"Quantizer({', '.join(given)}, {scheme})"

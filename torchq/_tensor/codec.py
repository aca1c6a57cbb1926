"""Between values and the parts that a QTensor stores, by the native ops and without gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import find_qtype
from torchq._tensor.scheme import Scheme


class Parts(NamedTuple):
    """Codes are packed below 8 bits. A zero point has the codes' unpacked dtype; None is 0."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def precision_of(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def encode(x: Tensor, scale: Tensor, zero_point: Tensor | None, scheme: Scheme) -> Parts:
    """The parameters are copied, so that an optimizer's next step doesn't change the values."""
    qtype = find_qtype(scheme.qtype)
    if qtype.packed:
        codes = ops._quantize_packed.default(x, scale, zero_point, *scheme, False, True)
    else:
        codes = ops._quantize.default(x, scale, zero_point, *scheme, False, qtype.storage, True)
    if zero_point is not None:
        if zero_point.is_floating_point():
            zero_point = zero_point.double().round().clamp(qtype.qmin, qtype.qmax)
        zero_point = zero_point.to(x.device, qtype.storage, copy=True)
    return Parts(codes, scale.to(x.device, precision_of(x.dtype), copy=True), zero_point)


def encode_dynamic(x: Tensor, scheme: Scheme, symmetric: bool) -> Parts:
    qtype = find_qtype(scheme.qtype)
    codes, scale, zero_point = ops._quantize_dynamic.default(x, *scheme, symmetric, qtype.packed)
    if symmetric:
        zero_point = None if qtype.qmin else zero_point.new_full((), 2 ** (qtype.bits - 1))
    return Parts(codes, scale, zero_point)


def decode(parts: Parts, scheme: Scheme, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    values: Tensor
    if find_qtype(scheme.qtype).packed:
        values = ops._dequantize_packed.default(*parts, *scheme, False, size, dtype)
    else:
        values = ops._dequantize.default(*parts, *scheme, False, dtype, True)
    return values


def unpacked_codes(parts: Parts, scheme: Scheme, size: Sequence[int]) -> Tensor:
    """A tensor of its own, with one code an element."""
    if not find_qtype(scheme.qtype).packed:
        return parts.codes.clone()
    codes: Tensor = ops._unpack.default(parts.codes, scheme.qtype, size)
    return codes

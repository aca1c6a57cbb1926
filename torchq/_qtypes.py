"""The element types, by name and by torch dtype."""

from typing import NamedTuple

import torch

from torchq._library import native

QTypeLike = str | torch.dtype


class QType(NamedTuple):
    name: str
    bits: int
    qmin: int
    qmax: int

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def storage(self) -> torch.dtype:
        """The smallest dtype that holds one code."""
        dtype: torch.dtype = getattr(torch, f"{'int' if self.qmin else 'uint'}{max(self.bits, 8)}")
        return dtype


# torch is removing the constants of these names, so nothing here needs them to exist.
qint8, quint8, qint32, quint4x2, quint2x4 = "int8", "uint8", "int32", "uint4", "uint2"
per_tensor_affine, per_channel_affine, per_channel_affine_float_qparams = (
    getattr(torch, name, name)
    for name in ("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams")
)
_QUANTIZED_DTYPES = {
    "qint8": qint8,
    "quint8": quint8,
    "qint32": qint32,
    "quint4x2": quint4x2,
    "quint2x4": quint2x4,
}
_BY_NAME = {row[0]: QType(*row) for row in native.qtypes()}
_KNOWN: dict[QTypeLike, QType] = {
    **_BY_NAME,
    **{
        getattr(torch, dtype): _BY_NAME[_QUANTIZED_DTYPES.get(dtype, dtype)]
        for dtype in (*_BY_NAME, *_QUANTIZED_DTYPES)
        if hasattr(torch, dtype)
    },
}


def find_qtype(qtype: QTypeLike) -> QType:
    if qtype not in _KNOWN:
        names = ", ".join(sorted(_BY_NAME, key=lambda name: (_BY_NAME[name].bits, name)))
        raise ValueError(
            f"torchq: unknown qtype {qtype!r}; expected one of {names}, or its torch dtype"
        )
    return _KNOWN[qtype]

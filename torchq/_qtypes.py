"""The element types, by name and by torch dtype."""

import math
from typing import NamedTuple

import torch

from torchq._library import native

QTypeLike = str | torch.dtype


SUPER_BLOCK = 256


class KQuant(NamedTuple):
    """One of the types of csrc/core/k_quants.h, which has their formula.

    Attributes:
        factors: How many a super-block has: one for steps, and perhaps one for drops. With none,
            each block has a plain scale.
        steps: The counts that GGUF has room for.
        levels: What each code stands for, unless that is the code itself.
    """

    block: int
    factors: int
    steps: range
    levels: tuple[float, ...]

    @property
    def width(self) -> int:
        """A row is a multiple of this many weights."""
        return SUPER_BLOCK if self.factors else self.block

    @property
    def drop_shift(self) -> int:
        return self.block // 4


class QType(NamedTuple):
    name: str
    bits: int
    # The end codes, and the smallest dtype that holds one. Here float8 counts as its bits.
    qmin: int
    qmax: int
    storage: torch.dtype
    top: float  # the step or level that a symmetric block's greatest magnitude becomes
    # The rest is for types that aren't integers.
    negative_codes: range | None = None
    zero_code: int = 0
    float8: torch.dtype | None = None
    # And this for block formats.
    block: int | None = None
    has_tensor_scale: bool = False
    # A rotated type's `top` is the standard deviation, in levels, of the weights that suit it.
    is_rotated: bool = False
    k_quant: KQuant | None = None

    @property
    def is_for_matrices(self) -> bool:
        """Whether only the ops on a stored matrix take it."""
        return self.is_rotated or self.k_quant is not None

    @property
    def packed(self) -> bool:
        return self.bits < 8

    @property
    def packed_as(self) -> str:
        """The type whose name the ops for packing know."""
        return f"{'' if self.qmin else 'u'}int{self.bits}" if self.k_quant else self.name

    @property
    def is_integer(self) -> bool:
        return self.negative_codes is None

    @property
    def scale_dtype(self) -> torch.dtype:
        """A block format's."""
        return torch.float8_e4m3fn if self.has_tensor_scale else torch.float8_e8m0fnu


def _describe(
    name: str,
    bits: int,
    qmin: int,
    qmax: int,
    dtype_name: str,
    levels: list[float],
    block: int,
    has_tensor_scale: bool,
) -> QType:
    """Turns a row of the compiled library's table of types into a QType."""
    dtype = getattr(torch, dtype_name)
    if not levels:
        return QType(name, bits, qmin, qmax, storage=dtype, top=2 ** (bits - 1) - 1)
    negative = [code for code, level in enumerate(levels) if level < 0]
    return QType(
        name,
        bits,
        qmin,
        qmax,
        storage=torch.uint8,
        top=max(filter(math.isfinite, levels)),
        negative_codes=range(negative[0], negative[-1] + 1),
        zero_code=levels.index(0),
        float8=dtype if dtype.is_floating_point else None,
        block=block or None,
        has_tensor_scale=has_tensor_scale,
    )


def _describe_k_quant(
    name: str, bits: int, qmin: int, qmax: int, levels: list[float], block: int, factors: int
) -> QType:
    step_bits = {"q2_k": 4, "q6_k": 8}.get(name, 6)
    least = 0 if factors == 2 else -(1 << step_bits - 1)
    own = KQuant(block or 32, factors, range(least, least + (1 << step_bits)), tuple(levels))
    storage = torch.int8 if qmin else torch.uint8
    return QType(name, bits, qmin, qmax, storage, max(levels or [qmax]), range(0), k_quant=own)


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
_BY_NAME = {row[0]: _describe(*row) for row in native.qtypes()}
_KNOWN: dict[QTypeLike, QType] = {
    **_BY_NAME,
    **{
        getattr(torch, dtype): _BY_NAME[_QUANTIZED_DTYPES.get(dtype, dtype)]
        for dtype in (*_BY_NAME, *_QUANTIZED_DTYPES)
        if hasattr(torch, dtype)
    },
    torch.float4_e2m1fn_x2: _BY_NAME["float4_e2m1"],
    **{
        name: QType(name, bits, 0, 2**bits - 1, torch.uint8, deviation, range(0), is_rotated=True)
        for name, bits, deviation in native.rotated_qtypes()
    },
    **{row[0]: _describe_k_quant(*row) for row in native.k_quants()},
}


def find_qtype(qtype: QTypeLike) -> QType:
    if qtype not in _KNOWN:
        names = ", ".join(sorted(_BY_NAME, key=lambda name: (_BY_NAME[name].bits, name)))
        raise ValueError(
            f"torchq: unknown qtype {qtype!r}; expected one of {names}, or its torch dtype"
        )
    return _KNOWN[qtype]

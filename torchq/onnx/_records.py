"""What the translation notes of each layer, so that later passes can write it in a faster form."""

from dataclasses import dataclass
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from torchq._library import ops
from torchq._qtypes import find_qtype

# The key of a record in the `meta` of the value that its layer gives.
RECORD = "torchq.layer"


def constant_of(value: ir.Value | None) -> Tensor | None:
    """Returns an initializer's tensor. Those of the model are still torch's own."""
    tensor: Any = None if value is None else value.const_value
    if tensor is None:
        return None
    return (
        tensor.raw.detach().cpu()
        if isinstance(tensor.raw, Tensor)
        else torch.tensor(tensor.numpy())
    )


@dataclass(frozen=True, kw_only=True)
class Product:
    """The operands of a linear layer or a convolution."""

    x: ir.Value
    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None
    offset: ir.Value | None
    qtype: str
    axis: int | None
    block_size: list[int] | None
    columns: int
    bias: ir.Value | None
    input_scale: ir.Value | None
    input_zero_point: ir.Value | None = None

    def __post_init__(self) -> None:
        # The exporter may leave x's size as a symbol. Packed codes have been refused by then.
        if not find_qtype(self.qtype).packed:
            object.__setattr__(self, "columns", (self.codes.shape or [0, 0])[1])

    @property
    def is_constant(self) -> bool:
        """Whether x is float32, and all the rest is known."""
        given = self.codes, self.scale, self.zero_point, self.offset, self.bias
        given_values = filter(None, (*given, self.input_scale, self.input_zero_point))
        is_known = all(value.const_value is not None for value in given_values)
        return is_known and self.x.dtype == ir.DataType.FLOAT

    def decoded(self) -> Tensor:
        parts: Any = {
            name: constant_of(getattr(self, name))
            for name in ("codes", "scale", "zero_point", "offset")
        }
        scheme = {"qtype": self.qtype, "axis": self.axis, "block_size": self.block_size}
        rows = torch.arange(len(parts["codes"]), device="cpu")
        values: Tensor = ops.embedding(
            rows, **parts, **scheme, columns=self.columns, dtype=torch.float32
        )
        return values

    @property
    def has_int8_rows(self) -> bool:
        """Whether the codes are int8 with nothing but a scale for each row, or one for all."""
        zero_point = constant_of(self.zero_point)
        is_shifted = self.offset is not None or (zero_point is not None and bool(zero_point.any()))
        return (
            self.qtype == "int8"
            and self.block_size is None
            and self.axis in (None, 0)
            and not is_shifted
        )

    def int8_rows(self) -> tuple[Tensor, Tensor]:
        """Returns such codes and scales. Any other weights are rounded to that form."""
        if not self.has_int8_rows:
            return ops.quantize_dynamic(self.decoded(), "int8", 0)[:2]  # type: ignore[no-any-return]
        codes: Any = constant_of(self.codes)
        scale: Any = constant_of(self.scale)
        return codes, scale.float().flatten().expand(len(codes))


@dataclass(frozen=True, kw_only=True)
class Linear(Product):
    rounds_input: bool


@dataclass(frozen=True, kw_only=True)
class Convolution(Product):
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of ONNX's Conv."""
        return {
            "kernel_shape": self.kernel_size,
            "strides": self.stride,
            "pads": self.padding * 2,
            "dilations": self.dilation,
            "group": self.groups,
        }

"""What the translation notes of each layer, so that later passes can write it in a faster form."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from onnxscript import ir
from torch import Tensor

from torchq._models.batch_norms import factor_and_shift
from torchq.onnx._rewriting import constant_of, only_reader

# The key of a record in the `meta` of the value that its layer gives.
RECORD = "torchq.layer"


class Int8Rows(NamedTuple):
    """Codes in the shape of torch's weight, with a scale and a bias for each output."""

    codes: Tensor
    scale: Tensor
    bias: Tensor


@dataclass(frozen=True, kw_only=True)
class Product:
    """The operands of a linear layer or a convolution. `tap` is the Identity on its input."""

    tap: ir.Node
    codes: ir.Value
    scale: ir.Value
    zero_point: ir.Value | None
    offset: ir.Value | None
    qtype: str
    axis: int | None
    block_size: list[int] | None
    bias: ir.Value | None
    input_scale: ir.Value | None
    input_zero_point: ir.Value | None = None

    @property
    def x(self) -> Any:
        return self.tap.inputs[0]

    @property
    def shape(self) -> Any:
        """That of x."""
        return self.tap.outputs[0].shape

    @property
    def is_constant(self) -> bool:
        """Whether x is float32, and all the rest is known."""
        given = self.codes, self.scale, self.zero_point, self.offset, self.bias
        given_values = filter(None, (*given, self.input_scale, self.input_zero_point))
        is_known = all(value.const_value is not None for value in given_values)
        return is_known and self.tap.outputs[0].dtype == ir.DataType.FLOAT

    @property
    def has_int8_rows(self) -> bool:
        """Whether the codes are int8 with nothing but a scale for each row, or one for all."""
        zero_point = constant_of(self.zero_point)
        is_shifted = self.offset is not None or (zero_point is not None and bool(zero_point.any()))
        is_in_rows = self.block_size is None and self.axis in (None, 0)
        return self.qtype == "int8" and is_in_rows and not is_shifted

    def int8_rows(self) -> Int8Rows:
        codes: Any = constant_of(self.codes)
        scale: Any = constant_of(self.scale)
        scale, bias = scale.float().flatten().expand(len(codes)), constant_of(self.bias)
        return Int8Rows(codes, scale, torch.zeros_like(scale) if bias is None else bias.float())


@dataclass(frozen=True, kw_only=True)
class Linear(Product):
    rounds_input: bool


@dataclass(frozen=True, kw_only=True)
class Convolution(Product):
    """`filters` are decoded. `factor` and `shift` are what a folded norm does to each channel."""

    filters: ir.Value
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    factor: Tensor | float = 1.0
    shift: Tensor | float = 0.0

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

    def int8_rows(self) -> Int8Rows:
        codes, scale, bias = super().int8_rows()
        # Runtimes want positive scales, so a negative factor mirrors the codes.
        signs = (self.factor * torch.ones_like(scale)).sign().int()
        codes = (codes * signs[:, None]).clamp(max=127).to(torch.int8)
        return Int8Rows(
            codes.view(len(codes), -1, *self.kernel_size),
            (scale * self.factor).abs().clamp(min=torch.finfo(torch.float32).tiny),
            bias * self.factor + self.shift,
        )


def layers_of(model: ir.Model) -> dict[ir.Value, Product]:
    """Maps results to their layers, in order, for those in which all but the input is constant."""
    records = ((value, value.meta.get(RECORD)) for node in model.graph for value in node.outputs)
    return {v: each for v, each in records if isinstance(each, Product) and each.is_constant}


def with_norm(result: ir.Value, layer: Product) -> tuple[ir.Value, Product]:
    """Extends a convolution over the batch norm that follows it, if there is one."""
    norm = only_reader(result, "BatchNormalization")
    if not (norm and isinstance(layer, Convolution)) or norm.attributes.get_int("training_mode"):
        return result, layer
    parts = [part.float() for part in map(constant_of, norm.inputs[1:]) if part is not None]
    if len(parts) < 4:
        return result, layer
    weight, bias, mean, variance = parts
    eps = norm.attributes.get_float("epsilon", 1e-5)
    factor, shift = factor_and_shift(mean, variance, weight, bias, eps)
    return norm.outputs[0], replace(layer, factor=factor, shift=shift)

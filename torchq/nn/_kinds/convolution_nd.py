"""3-D and transposed convolutions. One op computes them all, whether or not it rounds the input."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._qtypes import find_qtype
from torchq._recipes import Activations, Weights
from torchq.nn._kinds.convolution import (
    FEWEST_INTEGER_FILTERS,
    ConvolutionKind,
    PreparedFilters,
    QuantizedFilters,
    has_integer_kernel,
    window_rows,
)
from torchq.nn._kinds.kind import Call
from torchq.nn._layers import published_as
from torchq.nn._read_only import read_only

# The kernels scale runs of this many codes, so a block can't be cut any shorter.
_SHORTEST_BLOCK = 16


class _QuantizedNd(QuantizedFilters):
    def _convolve(
        self, input: Tensor, padding: list[int], output_padding: list[int] | None
    ) -> Tensor:
        """Runs the op. The convolution is transposed if it has an `output_padding`."""
        stored = self.matrix._operands()
        is_single = input.dim() == len(self.kernel_size) + 1
        rounds = self._cpu_input is not None and not input.is_cuda
        output: Tensor = torch.ops.torchq._convolution_nd(
            input.unsqueeze(0) if is_single else input,
            stored.codes,
            stored.scale,
            stored.zero_point,
            stored.qtype,
            stored.axis,
            stored.block_size,
            self.bias,
            stored.offset,
            stored.tensor_scale,
            kernel_size=self.kernel_size,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
            output_padding=output_padding,
            rounds_input=rounds,
            input_scale=self.input_scale if rounds else None,
            input_zero_point=self.input_zero_point if rounds else None,
        )
        return output.squeeze(0) if is_single else output


@published_as("torchq.nn.Conv3d")
class Conv3d(_QuantizedNd, torch.nn.Conv3d):  # type: ignore[override]
    """A quantized ``torch.nn.Conv3d``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.Conv3d(16, 8, 3))
        >>> layer(torch.randn(2, 16, 5, 5, 5)).shape
        torch.Size([2, 8, 3, 3, 3])
    """

    def forward(self, input: Tensor) -> Tensor:
        padded, padding = self._padded(input)
        return self._convolve(padded, padding, None)


@published_as("torchq.nn.qat.Conv3d")
class PreparedConv3d(PreparedFilters, torch.nn.Conv3d):
    """A ``torch.nn.Conv3d`` that trains with rounded weights."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self._conv_forward(self._rounded(input), self._filters(), self.bias)
        return output


def _as_matrix(weight: Tensor, groups: int) -> Tensor:
    """Turns a transposed weight, [inputs][outputs][taps], into rows of [taps][inputs]."""
    by_group = weight.reshape(groups, weight.size(0) // groups, -1).transpose(1, 2)
    return by_group.reshape(groups * weight.size(1), -1)


def _as_weight(matrix: Tensor, inputs: int, groups: int, kernel_size: list[int]) -> Tensor:
    by_group = matrix.reshape(groups, -1, inputs // groups).transpose(1, 2)
    return by_group.reshape([inputs, -1] + kernel_size)  # noqa: RUF005  for TorchScript


class _Transposed(torch.nn.Module):
    def _extra_padding(self: Any, input: Tensor, output_size: list[int] | None) -> list[int]:
        """Returns the output padding that gives this size, or else the layer's own."""
        sizes: list[int] = self._output_padding(
            input,
            output_size,
            self.stride,
            self.padding,
            self.kernel_size,
            len(self.kernel_size),
            self.dilation,
        )
        return sizes


class _QuantizedTransposed(_Transposed, _QuantizedNd):
    @property
    def weight(self) -> Tensor:
        sizes = list(self.kernel_size)
        return read_only(_as_weight(self.matrix.values(), self.in_channels, self.groups, sizes))

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        extra = self._extra_padding(input, output_size)
        if output_size is None or not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
            return self._convolve(input, self.padding, extra)
        # A graph would fix the op's padding, so it makes the largest output and then cuts that.
        output = self._convolve(input, self.padding, [step - 1 for step in self.stride])
        margins: list[int] = []
        for d in range(1, len(self.kernel_size) + 1):
            margins += [0, output_size[-d] - output.size(-d)]
        return pad(output, margins)


class _PreparedTransposed(_Transposed, PreparedFilters):
    def _filters(self) -> Tensor:
        matrix = self.weight_quantizer(_as_matrix(self._float_weight(), self.groups))
        return _as_weight(matrix, self.in_channels, self.groups, list(self.kernel_size))

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        is_single, transposed = input.dim() == len(self.kernel_size) + 1, True
        output = torch.convolution(
            self._rounded(input.unsqueeze(0) if is_single else input),
            self._filters().contiguous(),
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            transposed,
            self._extra_padding(input, output_size),
            self.groups,
        )
        return output.squeeze(0) if is_single else output


@published_as("torchq.nn.ConvTranspose1d")
class ConvTranspose1d(_QuantizedTransposed, torch.nn.ConvTranspose1d):  # type: ignore[override]
    """A quantized ``torch.nn.ConvTranspose1d``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.ConvTranspose1d(16, 8, 3))
        >>> layer(torch.randn(2, 16, 5)).shape
        torch.Size([2, 8, 7])
    """


@published_as("torchq.nn.ConvTranspose2d")
class ConvTranspose2d(_QuantizedTransposed, torch.nn.ConvTranspose2d):  # type: ignore[override]
    """A quantized ``torch.nn.ConvTranspose2d``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.ConvTranspose2d(16, 8, 3))
        >>> layer(torch.randn(2, 16, 5, 5)).shape
        torch.Size([2, 8, 7, 7])
    """


@published_as("torchq.nn.ConvTranspose3d")
class ConvTranspose3d(_QuantizedTransposed, torch.nn.ConvTranspose3d):  # type: ignore[override]
    """A quantized ``torch.nn.ConvTranspose3d``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.ConvTranspose3d(16, 8, 3))
        >>> layer(torch.randn(2, 16, 5, 5, 5)).shape
        torch.Size([2, 8, 7, 7, 7])
    """


@published_as("torchq.nn.qat.ConvTranspose1d")
class PreparedConvTranspose1d(_PreparedTransposed, torch.nn.ConvTranspose1d):
    """A ``torch.nn.ConvTranspose1d`` that trains with rounded weights."""


@published_as("torchq.nn.qat.ConvTranspose2d")
class PreparedConvTranspose2d(_PreparedTransposed, torch.nn.ConvTranspose2d):
    """A ``torch.nn.ConvTranspose2d`` that trains with rounded weights."""


@published_as("torchq.nn.qat.ConvTranspose3d")
class PreparedConvTranspose3d(_PreparedTransposed, torch.nn.ConvTranspose3d):
    """A ``torch.nn.ConvTranspose3d`` that trains with rounded weights."""


class Conv3dKind(ConvolutionKind):
    float_class = torch.nn.Conv3d
    quantized_class = Conv3d
    prepared_class = PreparedConv3d


class _TransposedKind(ConvolutionKind):
    """A row has all of one output channel's weights. Each tap's are adjacent, to be a product."""

    def as_matrix(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return _as_matrix(weight, layer.groups)

    def as_weight(self, layer: Any, name: str, matrix: Tensor) -> Tensor:
        return _as_weight(matrix, layer.in_channels, layer.groups, list(layer.kernel_size))

    def gains_from_integers(self, layer: Any, weights: Weights, activations: Activations) -> bool:
        inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
        # A line with so few outputs is a recording, in which the input's rounding would be heard.
        if len(layer.kernel_size) == 1 and layer.out_channels <= 2:
            return False
        part = inputs if weights.block_size == -1 else math.gcd(weights.block_size, inputs)
        return (
            has_integer_kernel(weights, activations)
            and inputs * find_qtype(weights.qtype).bits % 8 == 0
            and (part % _SHORTEST_BLOCK == 0 or part == inputs)
            and min(inputs, outputs * math.prod(layer.kernel_size)) >= FEWEST_INTEGER_FILTERS
        )

    def input_rows(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        """Yields the windows of the plain convolution that gives the same outputs.

        That one has its taps reversed, and its input spread out by the stride, with zeros between.
        """
        dimensions = len(layer.kernel_size)
        images = call.input.reshape(-1, *call.input.shape[-1 - dimensions :])
        outputs = call.output.shape[-dimensions:]
        sizes = [(n - 1) * step + 1 for n, step in zip(images.shape[2:], layer.stride, strict=True)]
        margins: list[int] = []
        for d in range(dimensions):
            before = (layer.kernel_size[d] - 1) * layer.dilation[d] - layer.padding[d]
            margins[:0] = before, outputs[d] - sizes[d] + layer.padding[d]
        for image in images:
            spread = image.new_zeros(len(image), *sizes)
            spread[(..., *(slice(None, None, step) for step in layer.stride))] = image
            for rows in window_rows(pad(spread, margins), layer, stride=(1,) * dimensions):
                yield rows.unflatten(1, (len(image), -1)).flip(2).transpose(1, 2).flatten(1)


class ConvTranspose1dKind(_TransposedKind):
    float_class = torch.nn.ConvTranspose1d
    quantized_class = ConvTranspose1d
    prepared_class = PreparedConvTranspose1d


class ConvTranspose2dKind(_TransposedKind):
    float_class = torch.nn.ConvTranspose2d
    quantized_class = ConvTranspose2d
    prepared_class = PreparedConvTranspose2d


class ConvTranspose3dKind(_TransposedKind):
    float_class = torch.nn.ConvTranspose3d
    quantized_class = ConvTranspose3d
    prepared_class = PreparedConvTranspose3d

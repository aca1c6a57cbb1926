"""Convolutions whose weights are stored quantized, and decoded in each call."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, unfold

from torchq._qtypes import find_qtype
from torchq._recipes import Weights
from torchq.nn._fake_quantize import gathered
from torchq.nn._kinds.kind import Call, LayerKind
from torchq.nn._layers import PreparedLayer, QuantizedLayer, made_in_place, published_as
from torchq.nn._matrix import Matrix
from torchq.nn._snapshot import read_only

# Shorter rows, as a depthwise convolution has, save little below 8 bits and lose much.
_SHORTEST_NARROW_FILTER = 64


@published_as("torchq.nn.Conv1d")
class Conv1d(QuantizedLayer, torch.nn.Conv1d):
    """What :func:`torchq.quantize_model` makes of an ``nn.Conv1d``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.matrix: Matrix
        raise made_in_place(self)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return read_only(self.matrix.forward().reshape(self.out_channels, -1, self.kernel_size[0]))

    def forward(self, input: Tensor) -> Tensor:
        weight = self.matrix.values().view(self.out_channels, -1, self.kernel_size[0])
        output: Tensor = self._conv_forward(input, weight, self.bias)
        return output


@published_as("torchq.nn.Conv2d")
class Conv2d(QuantizedLayer, torch.nn.Conv2d):
    """What :func:`torchq.quantize_model` makes of an ``nn.Conv2d``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.matrix: Matrix
        raise made_in_place(self)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        height, width = self.kernel_size
        return read_only(self.matrix.forward().reshape(self.out_channels, -1, height, width))

    def forward(self, input: Tensor) -> Tensor:
        height, width = self.kernel_size
        weight = self.matrix.values().view(self.out_channels, -1, height, width)
        output: Tensor = self._conv_forward(input, weight, self.bias)
        return output


@published_as("torchq.nn.Folded")
class Folded(torch.nn.Identity):
    """Stands in the place of a batch norm that a convolution has taken over."""


class _PreparedConvolution(PreparedLayer):
    """Rounds its filters as they will be once `convert` has folded in the batch norm, if any.

    Until then the batch norm stays where it is, and trains as it did.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._folds: bool
        # The batch norm's parent, and its name there.
        self._norm_place: tuple[torch.nn.Module, str]
        self._conv_forward: Any
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        matrix = self.weight.flatten(1)
        if self._folds and not self.weight_quantizer.offsets:
            early = self._early_factor()
            matrix = (self.weight_quantizer(matrix * early) / early).to(matrix.dtype)
        else:
            matrix = self.weight_quantizer(matrix)
        output: Tensor = self._conv_forward(input, matrix.view_as(self.weight), self.bias)
        return output

    def __prepare_scriptable__(self) -> "_PreparedConvolution":
        """Keeps the norm's tensors, since TorchScript can't refer to another module's child."""
        self._scripted_norm = self._read_norm() if self._folds else (self.weight, self.weight, 0.0)
        return self

    def _norm(self) -> Any:
        parent, role = self._norm_place
        return parent._modules[role]

    def _read_norm(self) -> tuple[Tensor, Tensor, float]:
        norm = self._norm()
        gain = torch.ones_like(norm.running_var) if norm.weight is None else gathered(norm.weight)
        return gain, norm.running_var, float(norm.eps)

    def _factor(self) -> Tensor:
        """Returns what folding will multiply each filter by."""
        if torch.jit.is_scripting():
            gain, variance, eps = self._scripted_norm
        else:
            gain, variance, eps = self._read_norm()
        factor = gain.detach() * (variance.to(torch.float32) + eps).rsqrt()
        return factor[:, None].to(self.weight.device)

    def _early_factor(self) -> Tensor:
        """Returns the part of the factor that changes the codes, and so comes before rounding.

        The rest goes into the scales afterwards, so ranges need not chase the running variance.
        """
        factor = self._factor()
        if self.weight_quantizer._is_block_format:
            return factor.masked_fill(factor == 0, 1.0)
        ones = torch.ones_like(factor)
        return ones.copysign(factor) if self.weight_quantizer.symmetric else ones


@published_as("torchq.nn.qat.Conv1d")
class PreparedConv1d(_PreparedConvolution, torch.nn.Conv1d):
    pass


@published_as("torchq.nn.qat.Conv2d")
class PreparedConv2d(_PreparedConvolution, torch.nn.Conv2d):
    pass


class _ConvolutionKind(LayerKind):
    """Each filter is one row of the matrix, and meets the patches of the input."""

    folds_batch_norm = True
    training_attributes = "_folds", "_norm_place", "_scripted_norm"

    def as_matrix(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def as_weight(self, layer: Any, name: str, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.stored_shape(layer, name, *matrix.shape))

    def stored_shape(self, layer: Any, name: str, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns // math.prod(layer.kernel_size), *layer.kernel_size

    def choose_weights(self, weights: Weights, columns: int) -> Weights:
        is_narrow = find_qtype(weights.qtype).bits < 8
        return Weights("int8") if is_narrow and columns < _SHORTEST_NARROW_FILTER else weights

    def has_input_rows(self, layer: Any) -> bool:
        return bool(layer.groups == 1)

    def input_rows(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        # unfold takes images, so a line is given a height of 1.
        missing = (1,) * (2 - len(layer.kernel_size))
        is_batch = call.input.ndim == len(layer.kernel_size) + 2
        for image in call.input if is_batch else [call.input]:
            padded = pad(image, layer._reversed_padding_repeated_twice, mode)
            patches = unfold(
                padded[:, None] if missing else padded,
                missing + layer.kernel_size,
                missing + layer.dilation,
                stride=missing + layer.stride,
            )
            yield patches.T

    def finish_preparing(self, layer: Any) -> None:
        layer._folds = False


class Conv1dKind(_ConvolutionKind):
    float_class = torch.nn.Conv1d
    quantized_class = Conv1d
    prepared_class = PreparedConv1d


class Conv2dKind(_ConvolutionKind):
    float_class = torch.nn.Conv2d
    quantized_class = Conv2d
    prepared_class = PreparedConv2d

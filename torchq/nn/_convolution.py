"""Convolutions whose weights are stored quantized, and decoded in each call."""

from typing import Any

import torch
from torch import Tensor

from torchq.nn._matrix import Matrix, made_in_place
from torchq.nn._snapshot import read_only


class Conv1d(torch.nn.Conv1d):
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


class Conv2d(torch.nn.Conv2d):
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


class Folded(torch.nn.Identity):
    """Stands in the place of a batch norm that a convolution has taken over."""

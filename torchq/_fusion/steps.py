"""What the engine is told of each step. The numbers are those of its C++ enumerations."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor, fx


class Kind(IntEnum):
    ROUND = 0
    ROUND_BLOCKS = 1
    PRODUCT = 2
    DEPTHWISE = 3
    MAX_POOL = 4
    LAYER_NORM = 5
    ATTENTION = 6


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    GELU_TANH = 2
    SILU = 3
    HARDSWISH = 4


class Layout(IntEnum):
    """How a program reads an input. Only rounding can read an image whose channels come first."""

    ROWS = 0
    IMAGE = 1
    IMAGE_OR_PLANES = 2


class Affine(NamedTuple):
    """The calibrated parameters of uint8 codes."""

    scale: float
    zero_point: int


class Sweep(NamedTuple):
    """How a window moves along an image's height or width."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1


ONE_PIXEL = Sweep()


@dataclass(frozen=True)
class Step:
    """One step of a program. It ends with activation(clamp(total * gain + bias + residual)).

    Attributes:
        inputs, residual: Values, numbered from the program's inputs on through the steps' results.
        calibrated: Makes the result codes.
        channels, outputs: The channels of the input and of the result.
        weights: A product's, as the library's `Weights`.
        filters: A depthwise convolution's, as [taps][channels], followed by 16 spare floats.
    """

    kind: Kind
    inputs: tuple[int, ...] = ()
    residual: int | None = None
    calibrated: Affine | None = None
    channels: int = 0
    outputs: int = 0
    down: Sweep = ONE_PIXEL
    across: Sweep = ONE_PIXEL
    groups: int = 1
    weights: Any = None
    filters: Tensor | None = None
    gain: Tensor | None = None
    bias: Tensor | None = None
    low: float = -math.inf
    high: float = math.inf
    activation: Activation = Activation.NONE
    block: int = 0
    epsilon: float = 0.0
    heads: int = 0
    scale: float = 1.0
    is_causal: bool = False


@dataclass
class Layer:
    """A step that has been found in a graph, but has no place in a program yet.

    Attributes:
        nodes: Those that it computes. The last is its result.
        rounding: The step that must quantize its first source, if any.
    """

    step: Step
    sources: list[fx.Node]
    nodes: list[fx.Node]
    is_image: bool
    rounding: Step | None = None
    residual: fx.Node | None = None

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def operands(self) -> list[fx.Node]:
        return self.sources if self.residual is None else [*self.sources, self.residual]

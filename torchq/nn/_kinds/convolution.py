"""Convolutions with quantized filters. On the CPU, most round their inputs and run on integers.

This file has the 1-D and 2-D ones, and what they share with those of `convolution_nd.py`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchq._linear_op import IMAGE_SCHEME, InputScheme
from torchq._qtypes import find_qtype
from torchq._recipes import Activations, Recipe, Weights
from torchq._torch_internals import forward_hook_tables, is_in_backward
from torchq.nn._call_stack import is_running
from torchq.nn._fake_quantize import gathered
from torchq.nn._kinds.kind import Call, LayerKind
from torchq.nn._layers import QuantizedLayer, made_in_place, published_as
from torchq.nn._matrix import Matrix
from torchq.nn._prepared import FakeQuantizedLayer
from torchq.nn._ranges import checksum_of, follow, new_step
from torchq.nn._read_only import read_only

# Shorter rows, as a depthwise convolution has, save little below 8 bits and lose much.
_SHORTEST_NARROW_FILTER = 64
# A group with fewer filters would leave most of each vector idle, and be slower than in float.
FEWEST_INTEGER_FILTERS = 8
# Calibration copies windows in pieces of about this size, since a volume's may not fit in memory.
_MOST_WINDOW_ELEMENTS = 1 << 24
# The buffer by which a state dict shows that a convolution rounds its input.
_MARKER = "rounds_input"
# With a static input, the least and the greatest result of each channel, as two rows. torchq's own
# kernels don't need it, but other runtimes' integer convolutions must round their results.
_OUTPUT_RANGE = "output_range"


def _channel_extremes(images: Tensor, dimensions: int) -> Tensor:
    channels = images.detach().flatten(-dimensions)
    low, high = channels.amin(-1), channels.amax(-1)
    if low.dim() > 1:
        low, high = low.amin(0), high.amax(0)
    return torch.stack([low, high]).float()


class QuantizedFilters(QuantizedLayer):
    """The base of every quantized convolution."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Declared here, because TorchScript would take a class's annotations for its attributes.
        self.matrix: Matrix
        self.bias: Any
        self.input_scale: Any
        self.input_zero_point: Any
        self.kernel_size: Any
        self.stride: Any
        self.padding: Any
        self.padding_mode: Any
        self.dilation: Any
        self.groups: Any
        self.in_channels: Any
        self.out_channels: Any
        self._reversed_padding_repeated_twice: Any
        self._conv_forward: Any
        raise made_in_place(self)

    @property
    def weight(self) -> Tensor:
        return read_only(self.matrix.forward().reshape(self._filter_shape()))

    def _structure(self) -> dict[str, Any]:
        kernel_size, is_transposed = list(self.kernel_size), self.transposed
        return {"kernel_size": kernel_size, "groups": self.groups, "transposed": is_transposed}

    def _filter_shape(self) -> list[int]:
        return [self.out_channels, -1] + list(self.kernel_size)  # noqa: RUF005  for TorchScript

    def _padded(self, input: Tensor) -> tuple[Tensor, list[int]]:
        """Adds any padding that the ops can't, and returns the input with what is left to them."""
        if not isinstance(self.padding, str):  # noqa: SIM102  TorchScript needs this test alone
            if self.padding_mode == "zeros":
                return input, list(self.padding)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return pad(input, self._reversed_padding_repeated_twice, mode), [0] * len(self.kernel_size)


class PreparedFilters(FakeQuantizedLayer):
    """The base of every convolution that trains for quantization."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.kernel_size: Any
        self.stride: Any
        self.padding: Any
        self.dilation: Any
        self.groups: Any
        self.in_channels: Any
        super().__init__()

    def _filters(self) -> Tensor:
        weight = self._float_weight()
        return self.weight_quantizer(weight.flatten(1)).view_as(weight)  # type: ignore[no-any-return]

    def _rounded_weight(self, name: str) -> Tensor:
        return self._filters()

    def _rounded(self, x: Tensor) -> Tensor:
        """Rounds the input as the converted layer will, with a gradient."""
        # Even on a GPU, where the input stays floating, the CPU will need the range.
        static: Tensor | None = None
        if self.input_quantizer is not None:
            static = self.input_quantizer(x, self._float_weight())
        if self._cpu_input is None or x.is_cuda:
            return x
        if static is not None:
            return static
        axis = 0 if x.dim() == len(self.kernel_size) + 2 else None
        scale, zero_point = torch.ops.torchq.choose_qparams(x.detach(), "uint8", axis, None, False)
        blocks, has_offsets, seed, checks_scale = None, False, None, False
        rounded: Tensor = torch.ops.torchq._fake_quantize(
            x, scale, zero_point, "uint8", axis, blocks, has_offsets, seed, x.dtype, checks_scale
        )
        return rounded


class _Convolution(torch.nn.Module):
    """The buffers of a 1-D or 2-D convolution that say how its input and its result are rounded."""

    _cpu_input: InputScheme | None
    _cuda_input: InputScheme | None

    def _add_buffers(self, like: Tensor, *, is_static: bool) -> None:
        marker = None if self._cpu_input is None else like.new_ones((), dtype=torch.int64)
        self.register_buffer(_MARKER, marker)
        extremes = getattr(self, _OUTPUT_RANGE, None)
        if extremes is None:
            extremes = like.new_zeros((2, self.out_channels), dtype=torch.float32)  # type: ignore[arg-type]
        self.register_buffer(_OUTPUT_RANGE, extremes if is_static else None)


class _QuantizedConvolution(_Convolution, QuantizedFilters):
    def forward(self, input: Tensor) -> Tensor:
        if self._cpu_input is None or input.is_cuda:
            weight = self.matrix.values().view(self._filter_shape())
            output: Tensor = self._conv_forward(input, weight, self.bias)
            return output
        padded, padding = self._padded(input)
        return self._on_integers(padded, padding)

    def _on_integers(self, input: Tensor, padding: list[int]) -> Tensor:
        stored = self.matrix._operands()
        output: Tensor = torch.ops.torchq.convolution(
            input,
            stored.codes,
            stored.scale,
            stored.zero_point,
            stored.qtype,
            stored.axis,
            stored.block_size,
            self.bias,
            stored.offset,
            kernel_size=self.kernel_size,
            stride=self.stride,
            padding=padding,
            dilation=self.dilation,
            groups=self.groups,
            input_scale=self.input_scale,
            input_zero_point=self.input_zero_point,
        )
        return output


@published_as("torchq.nn.Conv1d")
class Conv1d(_QuantizedConvolution, torch.nn.Conv1d):  # type: ignore[override]
    """A quantized ``torch.nn.Conv1d``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.Conv1d(16, 8, 3))
        >>> layer(torch.randn(2, 16, 5)).shape
        torch.Size([2, 8, 3])
    """


@published_as("torchq.nn.Conv2d")
class Conv2d(_QuantizedConvolution, torch.nn.Conv2d):  # type: ignore[override]
    """A quantized ``torch.nn.Conv2d``, which `torchq.quantize_model` makes.

    Examples:
        >>> layer = torchq.quantize_model(torch.nn.Conv2d(16, 8, 3))
        >>> layer(torch.randn(2, 16, 5, 5)).shape
        torch.Size([2, 8, 3, 3])
    """


@published_as("torchq.nn.Folded")
class Folded(torch.nn.Identity):
    """Stands in the place of a batch norm that a convolution has taken over.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Conv1d(16, 8, 5), torch.nn.BatchNorm1d(8))
        >>> torchq.convert(torchq.prepare_qat(model))[1]
        Folded()
    """


def watch_norm(norm: torch.nn.Module, inputs: tuple[Tensor]) -> None:
    """A hook that keeps a batch norm unfolded if it is called alone. Pickles name it."""
    if not torch.jit.is_scripting():
        vars(norm)["_folds_into"][0]._unpair_if_called_alone()


class _PreparedConvolution(_Convolution, PreparedFilters):
    """Rounds its filters as they will be once `convert` has folded in the batch norm, if any.

    Until then the batch norm stays where it is, and trains as it did.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._folds: bool
        self._pair_was_traced: bool
        # The batch norm's parent, and its name there.
        self._norm_place: tuple[torch.nn.Module, str]
        self._conv_forward: Any
        self.output_range: Any
        self.output_step: Any
        super().__init__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_pair_was_traced": False} | state)
        self._forget_step()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if isinstance(self, _PreparedConvolution):
            self._forget_step()

    def _forget_step(self) -> None:
        step = None if self.output_range is None else new_step(self.output_range)
        self.register_buffer("output_step", step, persistent=False)

    def _used_by_parent(self, name: str) -> Tensor:
        # Folding would change the weight that the parent gets.
        self._unpair()
        return super()._used_by_parent(name)

    def _pair(self, norm_place: tuple[torch.nn.Module, str], was_traced: bool) -> None:
        """Takes note of the batch norm that `convert` will fold in."""
        self._folds, self._norm_place, self._pair_was_traced = True, norm_place, was_traced
        if was_traced:
            self._norm()._folds_into = (self,)
            self._norm().register_forward_pre_hook(watch_norm)

    def _unpair(self) -> None:
        if self._folds and vars(self._norm()).pop("_folds_into", None):
            hooks = forward_hook_tables(self._norm())[0]
            del hooks[next(key for key, hook in hooks.items() if hook is watch_norm)]
        self._folds = False

    def _unpair_if_called_alone(self) -> None:
        """Acts on a call from other code than that in which the pair was found."""
        if torch.compiler.is_compiling() or not (self._folds and self._pair_was_traced):
            return
        if not (is_in_backward() or is_running(self._norm_place[0], "forward")):
            self._unpair()

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            self._unpair_if_called_alone()
        if self._folds and not self.weight_quantizer.offsets:
            weight, early = self._float_weight(), self._early_factor()
            matrix = self.weight_quantizer(weight.flatten(1) * early) / early
            filters = matrix.to(weight.dtype).view_as(weight)
        else:
            filters = self._filters()
        output: Tensor = self._conv_forward(self._rounded(input), filters, self.bias)
        extremes = self.output_range
        if extremes is not None and self.training and output.numel() > 0:
            seen = _channel_extremes(output, len(self.kernel_size)).to(extremes.dtype)
            # An average over about the last ten calls, which starts from the first.
            share = torch.where(extremes.any(), 0.1, 1.0).to(seen.dtype)
            checksum = checksum_of(self._float_weight())
            follow(extremes[0], extremes[1], seen, share, self.output_step, checksum)
        return output

    def __prepare_scriptable__(self) -> torch.nn.Module:
        """Keeps the norm's tensors, since TorchScript can't refer to another module's child."""
        weight = self._float_weight()
        self._scripted_norm = self._read_norm() if self._folds else (weight, weight, 0.0)
        return super().__prepare_scriptable__()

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
        return factor[:, None].to(self._float_weight().device)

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
    """A ``torch.nn.Conv1d`` that trains with rounded weights."""


@published_as("torchq.nn.qat.Conv2d")
class PreparedConv2d(_PreparedConvolution, torch.nn.Conv2d):
    """A ``torch.nn.Conv2d`` that trains with rounded weights."""


class ConvolutionKind(LayerKind):
    """Each filter is one row of the matrix, and meets the patches of the input."""

    rounds_inputs = has_input_zero_point = True

    def as_matrix(self, layer: Any, name: str, weight: Tensor) -> Tensor:
        return weight.flatten(1)

    def as_weight(self, layer: Any, name: str, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.stored_shape(layer, name, *matrix.shape))

    def stored_shape(self, layer: Any, name: str, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns // math.prod(layer.kernel_size), *layer.kernel_size

    def choose_weights(self, weights: Weights, columns: int) -> Weights:
        is_narrow = find_qtype(weights.qtype).bits < 8
        return Weights("int8") if is_narrow and columns < _SHORTEST_NARROW_FILTER else weights

    def choose_activations(self, layer: Any, recipe: Recipe) -> Recipe:
        given = recipe.cpu_activations
        keeps = given is not None and self.gains_from_integers(layer, recipe.weights, given)
        return replace(recipe, cpu_activations=given if keeps else None, cuda_activations=None)

    def gains_from_integers(self, layer: Any, weights: Weights, activations: Activations) -> bool:
        """Returns whether the layer has an integer kernel, and gains from using it."""
        if not has_integer_kernel(weights, activations):
            return False
        # A line with so few channels is a recording, which has far more than 8 bits to lose.
        if len(layer.kernel_size) == 1 and layer.in_channels <= 2:
            return False
        if layer.groups == layer.in_channels == layer.out_channels > 1:
            # A depthwise layer gains only where `fuse` can hand it codes, which is not in 3-D.
            return activations.static is not None and len(layer.kernel_size) < 3
        return bool(layer.out_channels // layer.groups >= FEWEST_INTEGER_FILTERS)

    def input_scheme(self, activations: Activations, *, is_static: bool) -> InputScheme:
        return IMAGE_SCHEME

    def rounded_values(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        # With the whole input, layers that share it get the same scale whatever their strides.
        yield call.input

    def channel_dim(self, layer: Any) -> int:
        return -1 - len(layer.kernel_size)

    def has_input_rows(self, layer: Any) -> bool:
        return bool(layer.groups == 1)

    def input_rows(self, layer: Any, name: str, call: Call) -> Iterator[Tensor]:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        is_batch = call.input.ndim == len(layer.kernel_size) + 2
        for image in call.input if is_batch else [call.input]:
            padded = pad(image, layer._reversed_padding_repeated_twice, mode)
            yield from window_rows(padded, layer, layer.stride)


def has_integer_kernel(weights: Weights, activations: Activations) -> bool:
    qtype = find_qtype(weights.qtype)
    has_whole_runs = weights.block_size == -1 or weights.block_size % 32 == 0
    has_kernel = qtype.is_integer and 8 % qtype.bits == 0 and has_whole_runs
    return has_kernel and activations.qtype == "int8" and activations.min_rows <= 1


def window_rows(image: Tensor, layer: Any, stride: tuple[int, ...]) -> Iterator[Tensor]:
    """Yields a row of [channels][taps] for each window of a padded image, some at a time."""
    for d, (size, dilation) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
        image = image.unfold(1 + d, (size - 1) * dilation + 1, stride[d])[..., ::dilation]
    windows = image.movedim(0, len(stride))
    for some in windows.split(max(_MOST_WINDOW_ELEMENTS // windows[0].numel(), 1)):
        yield some.flatten(len(stride)).flatten(0, -2)


class _FoldingKind(ConvolutionKind):
    """A 1-D or 2-D convolution, which can take over a batch norm and keep its output's range."""

    folds_batch_norm = True
    quantized_attributes = _MARKER, _OUTPUT_RANGE
    training_attributes = (
        "_folds",
        "_norm_place",
        "_pair_was_traced",
        "_scripted_norm",
        "output_step",
    )

    def summarize_call(self, layer: Any, call: Call, summary: Tensor | None) -> Tensor:
        extremes = _channel_extremes(call.output, len(layer.kernel_size))
        if summary is None:
            return extremes
        return torch.stack([summary[0].minimum(extremes[0]), summary[1].maximum(extremes[1])])

    def keep_summary(self, layer: Any, summary: Tensor) -> None:
        layer.output_range = summary.to(layer.matrix.codes.device)

    def finish_preparing(self, layer: Any) -> None:
        layer._folds = layer._pair_was_traced = False
        layer._add_buffers(layer.weight, is_static=layer.input_quantizer is not None)
        layer._forget_step()

    def finish_quantizing(self, layer: Any) -> None:
        layer._add_buffers(layer.matrix.codes, is_static=layer.input_scale is not None)


class Conv1dKind(_FoldingKind):
    float_class = torch.nn.Conv1d
    quantized_class = Conv1d
    prepared_class = PreparedConv1d


class Conv2dKind(_FoldingKind):
    float_class = torch.nn.Conv2d
    quantized_class = Conv2d
    prepared_class = PreparedConv2d

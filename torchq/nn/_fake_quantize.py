"""Fake quantization as a module, with ranges that follow the data or are learned."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq._qtypes import QTypeLike, find_qtype
from torchq._recipes import Weights
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import BlockSize, Scheme
from torchq.nn._ranges import Group, Range, block_range

SCALES = "data", "average", "learned"
# Adam moves every parameter about as far. Weights are well below 1, so their ranges need this
# factor to keep up.
_PACE = 8.0


class FakeQuantize(Module):
    """Rounds its input as :func:`torchq.fake_quantize` does, with straight-through gradients.

    Args:
        qtype, axis, block_size, symmetric, scale_dtype: As for :func:`torchq.quantize`.
        offsets: Whether each block has a real-valued offset, which makes it asymmetric.
        scales: "data" takes each call's own range. "average" follows the ranges of training
            batches. "learned" starts from the first of them, and is trained as in LSQ+.
        momentum: A batch's share of the average.
        example: A first batch. Kept ranges need it for their shape, unless they are per tensor.
        synchronize: The process group whose batches count as one; True is the default group.

    >>> rounding = torchq.nn.FakeQuantize("int4", scales="average", momentum=0.5)
    >>> rounding(torch.tensor([0.6, 7.0]))
    tensor([1., 7.])
    >>> rounding(torch.tensor([2.9, 21.0]))
    tensor([ 2., 14.])
    """

    def __init__(
        self,
        qtype: QTypeLike = "int8",
        *,
        axis: int | None = None,
        block_size: BlockSize = None,
        symmetric: bool = True,
        offsets: bool = False,
        scale_dtype: torch.dtype | None = None,
        scales: str = "data",
        momentum: float = 0.01,
        example: Tensor | None = None,
        synchronize: Group = True,
    ) -> None:
        super().__init__()
        scheme, found = Scheme.of(qtype, axis, block_size), find_qtype(qtype)
        Weights(found.name, offsets=offsets, scale_dtype=scale_dtype)
        check_tracking("scales", scales, momentum)
        if found.block and (scales != "data" or not scheme.per_tensor):
            raise ValueError(f"torchq: {found.name} takes its own blocks' scales from the data")
        if not (symmetric or found.is_integer):
            raise ValueError(f"torchq: only integer types can be asymmetric, not {found.name}")
        if scales != "data" and example is None and not scheme.per_tensor:
            raise ValueError(f"torchq: {scales} scales need an example, unless they are per tensor")

        self.qtype, self.axis, self.scales = found.name, scheme.axis, scales
        self.block_size = None if scheme.block_size is None else list(scheme.block_size)
        self.symmetric, self.offsets = symmetric and not offsets, offsets
        self.scale_dtype = scale_dtype
        # A symmetric unsigned type has the signed one's values, and then needs no zero point.
        self._grid = found.name.removeprefix("u") if self.symmetric else found.name
        self._is_block_format, self._qmin = bool(found.block), float(found.qmin)
        self._steps = float(found.top if self.symmetric else found.qmax - found.qmin)
        limits = torch.finfo(scale_dtype or torch.float32)
        self._least = limits.tiny * (limits.eps if scale_dtype == torch.float16 else 1)
        self._greatest = limits.max if scale_dtype else math.inf

        self._pace = _PACE
        self.range: Range | None = None
        self.log_gain: Parameter | None
        self.shift: Parameter | None
        self.register_parameter("log_gain", None)
        self.register_parameter("shift", None)
        if scales == "data":
            return
        first = None if example is None else block_range(example, self.axis, self.block_size)
        self.range = Range(first, momentum if scales == "average" else 0.0, synchronize)
        if first is not None:
            self._start_from(self.range.low, self.range.high)
        if scales == "learned":
            # FSDP takes no parameter without a dimension, and wants one dtype for all.
            dtype = None if example is None else example.dtype
            zeros = torch.zeros_like(self.range.low, dtype=dtype)
            self.log_gain = Parameter(zeros)
            self.shift = None if self.symmetric else Parameter(zeros.clone())

    def forward(self, input: Tensor) -> Tensor:
        if self._is_block_format:
            output: Tensor = torch.ops.torchq.fake_quantize_blocks(input, self.qtype)
        else:
            scale, shift = self._operands(input, self.training)
            output = torch.ops.torchq._fake_quantize(
                input,
                scale,
                shift,
                self._grid,
                self.axis,
                self.block_size,
                self.offsets,
                None,
                input.dtype,
                False,
            )
        return output

    @torch.no_grad()
    def quantize(self, x: Tensor) -> QTensor:
        """What the module gives in eval mode, stored as codes."""
        return QTensor(Cell(encoding.encode(x, self._stored_for(x), self._scheme(x), check=False)))

    @torch.no_grad()
    def freeze(self, frozen: bool = True) -> None:
        """Stops the range from moving, or lets it again."""
        if self.range is None or frozen == self.range.is_frozen:
            return
        if frozen and self.log_gain is not None:
            gain, shift = (gathered(each) for each in (self.log_gain, self.shift))
            kept = self.range.low, self.range.high
            for buffer, end in zip(kept, self._learned(*kept, gain, shift), strict=True):
                buffer.copy_(end)
        self.reset_parameters()
        self.range.freeze(frozen)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        form = "offsets" if self.offsets else "symmetric" if self.symmetric else "zero points"
        return f"{Scheme.of(self.qtype, self.axis, self.block_size)}, {form}, scales={self.scales}"

    def _start_from(self, low: Tensor, high: Tensor) -> None:
        """A flat block gets the others' mean span, or all that it later held would be clipped."""
        if self.range is None or low.is_meta or not low.numel():
            return
        span = high - low
        if not span.isfinite().all():
            raise ValueError("torchq: the example holds a NaN or an infinity")
        flat = span <= 1e-6 * span.max()
        usual = span.new_full((), 0.125) if flat.all() else span[~flat].mean()
        # A whole number of steps, so that the block's value stays on the grid.
        below = 0.5 if self.symmetric else (self._steps + 1) / 2 / self._steps
        self.range.low = low.where(~flat, low - usual * below)
        self.range.high = high.where(~flat, low + usual * (1 - below))

    def _operands(self, x: Tensor, observes: bool) -> tuple[Tensor, Tensor | None]:
        """The scale, and the offset or zero point."""
        shift: Tensor | None = None
        if self.range is None:
            if self.offsets:
                low, high = block_range(x, self.axis, self.block_size)
                scale, shift = self._spanning(low, high)
            else:
                scale, zero_point = torch.ops.torchq.choose_qparams(
                    x.detach(), self._grid, self.axis, self.block_size, self.symmetric
                )
                scale = self._covering(scale)
                shift = None if self.symmetric else zero_point
        else:
            low, high = self.range.forward(x, self.axis, self.block_size, observes)
            if self.log_gain is not None:
                low, high = self._learned(low, high, self.log_gain, self.shift)
            scale, shift = self._spanning(low, high)
        return scale, shift

    def _learned(
        self, low: Tensor, high: Tensor, log_gain: Tensor, shift: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The parameters are relative to the first range: any value gives a positive scale, weight
        decay pulls towards that range, and 16 bits hold them well."""
        # Frozen parameters still get a gradient, of zero, because DDP waits for one.
        pace = 0.0 if self.range is not None and self.range.is_frozen else self._pace
        gain = (pace * log_gain.to(low.dtype)).exp()
        if shift is None:
            return low * gain, high * gain
        half = (high - low) / 2
        moved, grown = pace * half * shift.to(low.dtype), half * (gain - 1)
        return low + moved - grown, high + moved + grown

    def _spanning(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.symmetric:
            return self._positive(torch.maximum(-low, high) / self._steps), None
        scale = self._positive((high - low) / self._steps)
        if self.offsets:
            return scale, self._narrowed(low - self._qmin * scale)
        return scale, self._qmin - low / scale

    def _covering(self, scale: Tensor) -> Tensor:
        """Rounded up, so that the range still covers the block."""
        if self.scale_dtype is not None:
            near = scale.to(self.scale_dtype)
            above = near.nextafter(torch.full_like(near, math.inf))
            scale = above.where(near < scale, near).to(scale.dtype).clamp(max=self._greatest)
        return scale

    def _positive(self, scale: Tensor) -> Tensor:
        return self._narrowed(scale.clamp(self._least, self._greatest))

    def _narrowed(self, parameter: Tensor) -> Tensor:
        """A cast's own gradient would be in 16 bits, and overflow."""
        if self.scale_dtype is not None:
            exact = parameter.detach()
            parameter = parameter + (exact.to(self.scale_dtype) - exact)
        return parameter

    def _scheme(self, x: Tensor) -> Scheme:
        block = find_qtype(self.qtype).block if x.ndim else None
        return Scheme.of(self.qtype, self.axis, block or self.block_size)

    def _stored_for(self, x: Tensor) -> Parameters:
        if self._is_block_format:
            return encoding.choose(x, self._scheme(x), True)
        scale, shift = self._operands(x, False)
        scale, qtype = scale.to(self.scale_dtype or scale.dtype), find_qtype(self.qtype)
        if self._grid != self.qtype:
            shift = scale.new_full((), qtype.top + 1, dtype=qtype.storage)
        if self.offsets and shift is not None:
            return Parameters(scale, offset=shift.to(scale.dtype))
        return Parameters(scale, shift)


def gathered(tensor: Any) -> Any:
    """All of a parameter that FSDP may have sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_tracking(argument: str, scales: object, momentum: float) -> None:
    if scales not in SCALES:
        raise ValueError(
            f"torchq: {argument} must be one of {', '.join(SCALES)}, but is {scales!r}"
        )
    if not 0 < momentum <= 1:
        raise ValueError(f"torchq: momentum must be above 0 and at most 1, but is {momentum}")

"""Fake quantization as a module, with ranges that follow the data or are learned."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.hooks import RemovableHandle

from torchq._qtypes import QTypeLike, find_qtype
from torchq._recipes import Weights
from torchq._tensor import encoding
from torchq._tensor.cell import Cell
from torchq._tensor.grid import Parameters, shared_slot
from torchq._tensor.qtensor import QTensor
from torchq._tensor.scheme import BlockSize, Scheme
from torchq.nn._ranges import Group, Range, block_range, checksum_of

SCALES = "data", "average", "learned"
# Adam moves every parameter about as far. Weights are well below 1, so their ranges need this
# factor to keep up.
_PACE = 8.0
# The hooks on each frozen module's parameters. They stay out of its copies and pickles.
_HOLDS: WeakKeyDictionary[Module, list[RemovableHandle]] = WeakKeyDictionary()


class FakeQuantize(Module):
    """Rounds its input as `torchq.fake_quantize` does, with straight-through gradients.

    Args:
        qtype: As for `torchq.quantize`.
        axis: As for `torchq.quantize`.
        block_size: As for `torchq.quantize`.
        symmetric: As for `torchq.quantize`.
        offsets: Whether each block has a real-valued offset, which makes it asymmetric.
        scale_dtype: As for `torchq.quantize`.
        scales: "data" takes each call's own range. "average" follows the ranges of training
            batches. "learned" starts from the first of them, and is trained as in LSQ+.
        momentum: A batch's share of the average.
        example: A first batch. Kept ranges need it for their shape, unless they are per tensor.
        synchronize: The process group whose batches count as one; True is the default group.

    Examples:
        >>> rounding = torchq.nn.FakeQuantize("int4", scales="average", momentum=0.5)
        >>> rounding(torch.tensor([0.6, 7.0]))
        tensor([1., 7.])
        >>> rounding(torch.tensor([2.9, 21.0]))
        tensor([ 2., 14.])
    """

    @torch.inference_mode(False)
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

    def forward(self, input: Tensor, _weight: Tensor | None = None) -> Tensor:
        """Rounds the input. A layer adds its `_weight`, by whose changes a range tells steps."""
        if self._is_block_format:
            output: Tensor = torch.ops.torchq.fake_quantize_blocks(input, self.qtype)
        else:
            scale, zero_point, offset = self._operands(input, self.training, _weight)
            slot, holds_offset = shared_slot(zero_point, offset)
            output = torch.ops.torchq._fake_quantize(
                input,
                scale,
                slot,
                self._grid,
                self.axis,
                self.block_size,
                holds_offset,
                None,  # seed
                input.dtype,
                False,  # check
            )
        return output

    @torch.no_grad()
    def quantize(self, x: Tensor) -> QTensor:
        """Returns what the module gives for x in eval mode, stored as codes."""
        return QTensor(Cell(encoding.encode(x, self._stored_for(x), self._scheme(x), check=False)))

    @torch.no_grad()
    def freeze(self, frozen: bool = True) -> None:
        """Stops the range from moving, or lets it again. The module's results stay the same.

        Freezing folds the learned parameters into the kept range, and from then on they are
        ignored. They keep their values, so that an average of them over training stays right.
        """
        kept = self.range
        if kept is None:
            return
        is_unchanged = kept.is_frozen == frozen if kept.frozen.is_meta else kept.frozen == frozen
        if not is_unchanged and self.log_gain is not None:
            kept._rescale_average()
            log_gain, shift = gathered(self.log_gain), gathered(self.shift)
            low, high = self._partly_learned(
                kept.low, kept.high, log_gain, shift, kept._frozen_share()
            )
            if not frozen:
                # The parameters are about to apply again, so take their effect out of the range.
                gain = (-self._pace * log_gain.to(low.dtype)).exp()
                move = None if shift is None else -self._pace * shift.to(low.dtype) * gain
                low, high = _stretched(low, high, gain, move)
            kept.low.copy_(low)
            kept.high.copy_(high)
        kept.freeze(frozen)
        self._hold_parameters(frozen)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        form = "offsets" if self.offsets else "symmetric" if self.symmetric else "zero points"
        return f"{Scheme.of(self.qtype, self.axis, self.block_size)}, {form}, scales={self.scales}"

    def _start_from(self, low: Tensor, high: Tensor) -> None:
        """Sets the first range.

        A block whose values are all equal gets the mean width of the others. With no width, it
        would clip every value that it learns later.
        """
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

    def _hold_parameters(self, frozen: bool) -> None:
        """Undoes each optimizer step on frozen parameters, or stops doing so.

        Their gradient is zero, but weight decay and momentum would still move them. This module
        would not notice, but a copy that averages only the parameters would get a wrong range.
        """
        for handle in _HOLDS.pop(self, ()):
            handle.remove()
        if frozen and self.range is not None:
            _HOLDS[self] = [
                parameter.register_post_accumulate_grad_hook(_restoring_hook(self.range))
                for parameter in self.parameters()
                if parameter.requires_grad and parameter.is_leaf
            ]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, *rest)
        frozen = state.get(f"{prefix}range.frozen")  # the range itself is loaded after this
        if frozen is not None and not frozen.is_meta:
            self._hold_parameters(bool(frozen > 0.5))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Holds the parameters of a frozen copy too, since hooks on tensors are not copied."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold_parameters(self.range is not None and self.range.is_frozen)

    def _operands(
        self, x: Tensor, observes: bool, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the scale, the zero point and the offset for x. If it `observes`, x counts."""
        kept = self.range
        if kept is not None:
            log_gain = self.log_gain
            checksum: Tensor | None = None
            if observes and weight is not None:
                checksum = checksum_of(weight)
                if log_gain is not None:
                    # A learned range takes steps even if the layer's weight is frozen.
                    checksum = checksum + checksum_of(log_gain)
            low, high = kept.forward(x, self.axis, self.block_size, observes, checksum)
            if log_gain is not None:
                if kept._flags_suffice():
                    low, high = self._learned(low, high, log_gain, self.shift, kept.is_frozen)
                else:
                    low, high = self._partly_learned(
                        low, high, log_gain, self.shift, kept._frozen_share()
                    )
            return self._spanning(low, high)
        if self.offsets:
            low, high = block_range(x, self.axis, self.block_size)
            return self._spanning(low, high)
        scale, zero_point = torch.ops.torchq.choose_qparams(
            x.detach(), self._grid, self.axis, self.block_size, self.symmetric
        )
        if self.scale_dtype is not None:
            scale = encoding.round_up(scale, self.scale_dtype).clamp(max=self._greatest)
        return scale, None if self.symmetric else zero_point, None

    def _learned(
        self, low: Tensor, high: Tensor, log_gain: Tensor, shift: Tensor | None, is_frozen: bool
    ) -> tuple[Tensor, Tensor]:
        """Stretches and moves the kept range by the learned parameters, unless it is frozen.

        They are relative to that range. So any value gives a positive scale, weight decay pulls
        towards the first range, and 16 bits hold them well.
        """
        # Frozen parameters still get a gradient, of zero, because DDP waits for one.
        if is_frozen:
            zero = 0.0 * (log_gain if shift is None else log_gain + shift).to(low.dtype)
            return low + zero, high + zero
        gain = (self._pace * log_gain.to(low.dtype)).exp()
        return _stretched(
            low, high, gain, None if shift is None else self._pace * shift.to(low.dtype)
        )

    def _partly_learned(
        self, low: Tensor, high: Tensor, log_gain: Tensor, shift: Tensor | None, folded: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Applies as much of the learned parameters as the kept range doesn't have already.

        `folded` is the share that it has. That is 1 if it is frozen, 0 if not, and a fraction in an
        average over frozen and unfrozen models. At 0 and 1 the result has the bits of `_learned`.
        """
        gain = (self._pace * (folded < 1).to(low.dtype) * log_gain.to(low.dtype)).exp()
        folded_gain = 1 + folded * (gain - 1)
        move: Tensor | None = None
        if shift is not None:
            move = self._pace * (1 - folded) * shift.to(low.dtype) / folded_gain
        return _stretched(low, high, gain / folded_gain, move)

    def _spanning(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the scale, the zero point and the offset whose codes span this range."""
        # Given a plain number, CUDA would multiply by its reciprocal, and get other bits.
        steps = low.new_full((), self._steps)
        if self.symmetric:
            return self._positive(torch.maximum(-low, high) / steps), None, None
        scale = self._positive((high - low) / steps)
        if self.offsets:
            return scale, None, self._narrowed(low - self._qmin * scale)
        return scale, self._qmin - low / scale, None

    def _positive(self, scale: Tensor) -> Tensor:
        return self._narrowed(scale.clamp(self._least, self._greatest))

    def _narrowed(self, parameter: Tensor) -> Tensor:
        """Rounds to `scale_dtype`, but keeps the wider dtype, since a 16-bit gradient overflows."""
        if self.scale_dtype is not None:
            exact = parameter.detach()
            parameter = parameter + (exact.to(self.scale_dtype) - exact)
        return parameter

    def _scheme(self, x: Tensor) -> Scheme:
        block = find_qtype(self.qtype).block if x.ndim else None
        return Scheme.of(self.qtype, self.axis, block or self.block_size)

    def _stored_for(self, x: Tensor) -> Parameters:
        """Returns the parameters that `quantize` stores for x."""
        if self._is_block_format:
            return encoding.choose(x, self._scheme(x), symmetric=True)
        scale, zero_point, offset = self._operands(x, observes=False)
        scale, qtype = scale.to(self.scale_dtype or scale.dtype), find_qtype(self.qtype)
        if self._grid != self.qtype:
            zero_point = scale.new_full((), qtype.top + 1, dtype=qtype.storage)
        return Parameters(scale, zero_point, None if offset is None else offset.to(scale.dtype))


def _stretched(
    low: Tensor, high: Tensor, gain: Tensor, move: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Stretches a range about its centre and moves it by `move` halves of its first width.

    A symmetric range has no `move`, and is stretched about zero.
    """
    if move is None:
        return low * gain, high * gain
    half = (high - low) / 2
    moved, grown = half * move, half * (gain - 1)
    return low + moved - grown, high + moved + grown


def _restoring_hook(kept: Range) -> Callable[[Tensor], None]:
    """Returns a hook that gives a parameter back the value that it had at the hook's first call."""
    held: list[Tensor] = []

    def restore(parameter: Tensor) -> None:
        if not held:
            held.append(parameter.detach().clone())
        elif kept.is_frozen:
            parameter.data.copy_(held[0])

    return restore


def gathered(tensor: Any) -> Any:
    """Returns the whole of a parameter that FSDP may have sharded."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_tracking(argument: str, scales: object, momentum: float) -> None:
    """Checks a way of choosing scales. `argument` is its name in the error."""
    if scales not in SCALES:
        raise ValueError(
            f"torchq: {argument} must be one of {', '.join(SCALES)}, but is {scales!r}"
        )
    if not 0 < momentum <= 1:
        raise ValueError(f"torchq: momentum must be above 0 and at most 1, but is {momentum}")

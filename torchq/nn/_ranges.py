"""The range of each block, kept across training batches and agreed among ranks."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import torch
import torch.distributed as dist
from torch import Tensor

from torchq._torch_internals import is_in_backward, is_in_func_transform
from torchq.nn._matrix import keeping_dtype
from torchq.nn._state import Migrating

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group = Union[bool, "ProcessGroup"]


def block_range(x: Tensor, axis: int | None, block_size: list[int] | None) -> tuple[Tensor, Tensor]:
    """Returns each block's extremes, widened to include zero, or NaN if the block is not finite.

    It reads them off the ends of an int32 grid, which one fused pass finds for any shape of block.
    """
    scale, zero_point = torch.ops.torchq.choose_qparams(
        x.detach(), "int32", axis, block_size, symmetric=False
    )
    span = scale.masked_fill(scale == 1, 0.0) * 2.0**32  # a block of zeros has scale 1
    low = span * (-0.5 - zero_point.to(span.dtype) * 2.0**-32)
    return low, low + span


def checksum_of(weight: Tensor) -> Tensor:
    """Returns a number that changes when an optimizer steps, which is how a layer tells its steps.

    Unlike a hook or a counter, this also works in scripted and compiled code.
    """
    sample = weight.detach().flatten()[:: weight.numel() // 1024 + 1]
    return sample.to(torch.float64).abs().sum().nan_to_num(0.0, 0.0)


def new_step(ends: Tensor) -> Tensor:
    """Makes the record of a training step, for ranges whose two ends are stacked like these.

    It has the weights' checksum, the step's share of the average, and the step's extremes.
    """
    return ends.new_zeros(2 + ends.numel(), dtype=torch.float64)


def follow(
    low: Tensor, high: Tensor, seen: Tensor, share: Tensor, step: Tensor, checksum: Tensor | None
) -> None:
    """Moves a range by `share` towards the stacked ends of a call, unless those are not finite.

    Calls with one checksum are one step. The range moves as if each of them had the extremes of
    them all, since a mean of a small call and a large one would clip the large one.
    """
    counts = seen.isfinite().all()
    seen, share = seen.nan_to_num(0.0, 0.0, 0.0), share * counts
    if checksum is not None:
        continues = _is_same_step(step, checksum)
        before = step[2:].view_as(seen).to(seen.dtype).where(continues, seen)
        widest = torch.stack([before[0].minimum(seen[0]), before[1].maximum(seen[1])])
        seen, earlier = widest.where(counts, before), step[1].to(seen.dtype).where(continues, 0.0)
        low.add_(earlier * (seen[0] - before[0]))
        high.add_(earlier * (seen[1] - before[1]))
        record = [checksum, earlier + share * (1 - earlier), seen]
        step.copy_(torch.cat([part.flatten().to(step.dtype) for part in record]))
    low.lerp_(seen[0], share)
    high.lerp_(seen[1], share)


def _is_same_step(step: Tensor, checksum: Tensor) -> Tensor:
    # Two kernels may add the same weights in different orders.
    return ((step[0] - checksum).abs() <= 1e-13 * checksum) & (step[1] > 0)


class _Peers:
    """Holds the ranks that agree on a range. Copies share it, as a group can't be copied."""

    # Tells one layer's range from another's.
    tag = 0

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> "_Peers":
        return self

    def greatest(self, values: Tensor) -> Tensor:
        """Returns the greatest of all ranks' values, and fails if some are for another layer."""
        if self.group is False or not (dist.is_available() and dist.is_initialized()):
            return values
        tag = values.new_full((1,), self.tag)
        sent = torch.cat([tag, -tag, values.flatten()])
        dist.all_reduce(sent, dist.ReduceOp.MAX, None if self.group is True else self.group)
        torch.ops.aten._assert_async.msg(
            sent[0] == -sent[1],
            "torchq: the ranks called different layers, so they can't agree on ranges; give "
            "prepare_qat synchronize=False",
        )
        return sent[2:].view_as(values)


class Range(Migrating):
    """Keeps a FakeQuantize's range. With no momentum, it keeps that of the first step.

    SWA and EMA average a model's buffers, or copy into them, without telling the module. So the
    buffers are all floating, and any average of them still has a meaning:

    - `low` and `high` are the ends of each block's range. They are zeros until there is one.
    - `started` is 1 once there is a range. In an average it is the share of the models that had
      one, so dividing by it takes out the zeros of the others. It is None for a range of several
      blocks, since that is given its ends when it is made.
    - `frozen` is 1 while the range is frozen. In an average it is the share of frozen models.

    Args:
        first: The two ends of a first range, or None to wait for a batch.
        momentum: A batch's share of the average.
        group: The process group whose batches count as one.

    Examples:
        >>> rounding = torchq.nn.FakeQuantize(scales="average")
        >>> _ = rounding(torch.tensor([-1.0, 3.0]))
        >>> [part.high for part in rounding.modules() if isinstance(part, torchq.nn.Range)]
        [tensor([3.])]
    """

    low: Tensor
    high: Tensor
    frozen: Tensor
    started: Tensor | None
    step: Tensor

    def __init__(self, first: tuple[Tensor, Tensor] | None, momentum: float, group: Group) -> None:
        super().__init__()
        self.momentum, self._peers = float(momentum), _Peers(group)
        low, high = first or (torch.zeros((), dtype=torch.float32),) * 2
        self.register_buffer("low", torch.atleast_1d(low).clone())
        self.register_buffer("high", torch.atleast_1d(high).clone())
        self.register_buffer("frozen", low.new_zeros(()))
        started = low.new_full((), first is not None) if low.numel() == 1 else None
        self.register_buffer("started", started)
        self._forget_step()
        # These flags repeat what the buffers say, because reading a tensor waits for its device.
        self._has_started, self.is_frozen, self._may_be_average = first is not None, False, False

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()
        self._has_started = self.is_frozen = self._may_be_average = False

    def _forget_step(self) -> None:
        """Only an input's range is told of steps, and that has one block."""
        with torch.inference_mode(self.low.is_inference()):
            self.register_buffer("step", new_step(self.low.new_empty(2)), persistent=False)

    def is_set(self) -> Tensor:
        """Returns whether a range has been kept."""
        return (self.high > self.low).any()

    def freeze(self, frozen: bool) -> None:
        """Stops batches from moving the range, or lets them again."""
        self._rescale_average()
        self.frozen.fill_(frozen)
        self.is_frozen, self._may_be_average = frozen, False

    def forward(
        self,
        x: Tensor,
        axis: int | None,
        block_size: list[int] | None,
        observes: bool,
        checksum: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the kept range, or x's own until there is one. If it `observes`, x moves it."""
        if self._is_scripted_in_16_bits():
            raise RuntimeError("torchq: a cast has rounded the ranges; cast before scripting")
        if not torch.jit.is_scripting():
            is_free = self._is_free_to_read()
            if is_free:
                self._read_flags()
                # In the usual case the range is only looked up, and the rest would be slower.
                moves = observes and self.momentum > 0 and not self.is_frozen
                if self._has_started and not (moves or self._may_be_average):
                    return self._buffers["low"], self._buffers["high"]  # type: ignore[return-value]
            if is_free or not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
                if not self._has_started:
                    self._has_started = not x.is_meta and self._is_past_first_step(checksum)
                # A forward pass inside a backward pass is checkpointing's repeat of an earlier one.
                observes = observes and not is_in_backward()
        observes = observes and not self.is_frozen and (self.momentum > 0 or not self._has_started)
        if self._has_started and not observes:
            return self._ends()
        own_low, own_high = block_range(x, axis, block_size)
        if observes:
            self._observe(own_low, own_high, checksum)
        low, high = self._ends()
        if self._has_started:
            return low, high
        is_set = self.is_set()
        return low.where(is_set, own_low), high.where(is_set, own_high)

    def _is_scripted_in_16_bits(self) -> bool:
        """A scripted module doesn't have `_apply`, which keeps the buffers' dtype."""
        return torch.jit.is_scripting() and self.low.element_size() < 4

    def _is_past_first_step(self, checksum: Tensor | None) -> bool:
        return bool(self.is_set()) and (
            checksum is None or self.momentum > 0 or not _is_same_step(self.step, checksum)
        )

    def _flags_suffice(self) -> bool:
        """Returns whether the flags can stand in for `started` and `frozen`, which saves kernels.

        Unless the buffers may hold fractions, they can if `forward` has just read them. They also
        can in a training step, since the model in training is not the one that takes the average.
        A scripted module has only a copy of them, which freezing the eager module would not reach.
        """
        if torch.jit.is_scripting():
            return False
        else:
            is_step = self.training and torch.is_grad_enabled()
            return not self._may_be_average and (is_step or self._is_free_to_read())

    def _is_free_to_read(self) -> bool:
        """Returns whether reading the buffers would neither wait for a GPU nor break a trace."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_func_transform():
            return False
        frozen = self._buffers["frozen"]
        return type(frozen) is Tensor and frozen.is_cpu

    def _read_flags(self) -> None:
        # This runs in every call, where Module's own access to attributes would be too slow.
        buffers: Any = self._buffers
        frozen = buffers["frozen"].tolist()
        started = 1 if buffers["started"] is None else buffers["started"].tolist()
        vars(self).update(
            _has_started=self._has_started and started > 0,
            is_frozen=frozen > 0.5,
            _may_be_average=started not in (0, 1) or frozen not in (0, 1),
        )

    def _among_started(self, buffer: Tensor) -> Tensor:
        """Turns a buffer's average over all models into its average over those with a range."""
        started = self.started
        return buffer if started is None else buffer / started.masked_fill(started == 0, 1.0)

    def _ends(self) -> tuple[Tensor, Tensor]:
        if self._flags_suffice():
            return self.low, self.high
        return self._among_started(self.low), self._among_started(self.high)

    def _frozen_share(self) -> Tensor:
        return self._among_started(self.frozen).clamp(max=1.0)

    def _rescale_average(self) -> None:
        """Makes `started` 0 or 1 again, and changes the other buffers to keep their meaning."""
        started = self.started
        if started is not None:
            self.low.copy_(self._among_started(self.low))
            self.high.copy_(self._among_started(self.high))
            self.frozen.copy_(self._frozen_share())
            started.copy_(self.is_set())

    def _observe(self, low: Tensor, high: Tensor, checksum: Tensor | None) -> None:
        """Moves the range towards a batch's, unless that is all zeros or is not finite."""
        if low.dim() > 0 and low.shape != self.low.shape:
            raise ValueError(
                f"torchq: the input has {list(low.shape)} blocks, but the example had "
                f"{list(self.low.shape)}"
            )
        # NaN becomes infinity, because the greatest of several ranks' values isn't defined for NaN.
        reach = torch.stack([-low, high]).nan_to_num(math.inf, math.inf).to(self.low.dtype)
        if not torch.jit.is_scripting():
            reach = self._peers.greatest(reach)
        greatest = reach.max()
        counts = (greatest > 0) & (greatest < math.inf)
        if not self._flags_suffice():
            self._rescale_average()
            counts = counts & (self.frozen <= 0.5)
        share = torch.where(self.is_set(), self.momentum, 1.0).to(reach.dtype)
        seen = torch.stack([-reach[0], reach[1]]).where(counts, math.nan)
        follow(self.low, self.high, seen, share, self.step, checksum)
        if not self._has_started:
            started = self.started
            if started is not None:
                started.copy_(self.is_set())

    def train(self, mode: bool = True) -> "Range":
        """Reads the flags again before training starts, in case the buffers were written to."""
        in_doubt = self._may_be_average or not self.training
        if mode and in_doubt and type(self.frozen) is Tensor and not self.frozen.is_meta:
            self._read_flags()
        return super().train(mode)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._forget_step()
        self._has_started = not self.low.is_meta and bool(self.is_set())
        if not self.frozen.is_meta:
            self._read_flags()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Notes that a copy may become an average."""
        super().__setstate__(state)
        self._may_be_average = True
        self._forget_step()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keeps the buffers' dtype through a cast, since 16 bits would lose an average's steps."""
        return super()._apply(lambda tensor: keeping_dtype(fn, tensor), recurse)  # type: ignore[no-untyped-call]

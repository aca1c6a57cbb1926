"""The range of each block, kept across training batches and agreed among ranks."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import torch
import torch.distributed as dist
from torch import Tensor

from torchq._torch_internals import is_in_backward
from torchq.nn._matrix import keeping_dtype

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group = Union[bool, "ProcessGroup"]


def block_range(x: Tensor, axis: int | None, block_size: list[int] | None) -> tuple[Tensor, Tensor]:
    """Each block's extremes, widened to include zero. They are NaN if the block is not finite.

    They are the ends of an int32 grid, which one fused pass gives for any shape of block.
    """
    scale, zero_point = torch.ops.torchq.choose_qparams(
        x.detach(), "int32", axis, block_size, False
    )
    span = scale.masked_fill(scale == 1, 0.0) * 2.0**32  # a block of zeros has scale 1
    low = span * (-0.5 - zero_point.to(span.dtype) * 2.0**-32)
    return low, low + span


class _Peers:
    """A process group can't be copied, so copies of a model share it."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: object) -> "_Peers":
        return self

    def take_greatest(self, values: Tensor) -> None:
        if self.group is not False and dist.is_available() and dist.is_initialized():
            dist.all_reduce(values, dist.ReduceOp.MAX, None if self.group is True else self.group)


class Range(torch.nn.Module):
    """A FakeQuantize's range, all zeros until it has one. With no momentum it keeps the first."""

    low: Tensor
    high: Tensor
    frozen: Tensor

    def __init__(self, first: tuple[Tensor, Tensor] | None, momentum: float, group: Group) -> None:
        super().__init__()
        self.momentum, self._peers = float(momentum), _Peers(group)
        low, high = first or (torch.zeros((), dtype=torch.float32),) * 2
        self.register_buffer("low", torch.atleast_1d(low).clone())
        self.register_buffer("high", torch.atleast_1d(high).clone())
        self.register_buffer("frozen", low.new_zeros((), dtype=torch.bool))
        # What the buffers say, because reading a tensor waits for its device.
        self._has_started, self.is_frozen = first is not None, False

    def reset_parameters(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()
        self._has_started = self.is_frozen = False

    def is_set(self) -> Tensor:
        return (self.high > self.low).any()

    def freeze(self, frozen: bool) -> None:
        self.is_frozen = frozen
        self.frozen.fill_(frozen)

    def forward(
        self, x: Tensor, axis: int | None, block_size: list[int] | None, observes: bool
    ) -> tuple[Tensor, Tensor]:
        """The range for x: its own, until one has been kept."""
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form
            if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
                self._has_started = self._has_started or (not x.is_meta and bool(self.is_set()))
                # A forward pass inside a backward pass is checkpointing's repeat of an earlier one.
                observes = observes and not is_in_backward()
        observes = observes and not self.is_frozen and (self.momentum > 0 or not self._has_started)
        if self._has_started and not observes:
            return self.low, self.high
        low, high = block_range(x, axis, block_size)
        if observes:
            self._observe(low, high)
        if self._has_started:
            return self.low, self.high
        is_set = self.is_set()
        return self.low.where(is_set, low), self.high.where(is_set, high)

    def _observe(self, low: Tensor, high: Tensor) -> None:
        if low.dim() > 0 and low.shape != self.low.shape:
            raise ValueError(
                f"torchq: the input has {list(low.shape)} blocks, but the example had "
                f"{list(self.low.shape)}"
            )
        # The greatest of several ranks' NaNs and numbers is not defined.
        reach = torch.stack([-low, high]).nan_to_num(math.inf, math.inf).to(self.low.dtype)
        if not torch.jit.is_scripting():
            self._peers.take_greatest(reach)
        greatest = reach.max()
        counts = (greatest > 0) & (greatest < math.inf)
        share = torch.where(self.is_set(), self.momentum, 1.0).to(reach.dtype) * counts
        reach = reach.nan_to_num(0.0, 0.0)
        self.low.lerp_(-reach[0], share)
        self.high.lerp_(reach[1], share)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._has_started = not self.low.is_meta and bool(self.is_set())
        self.is_frozen = not self.frozen.is_meta and bool(self.frozen)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A cast would lose the small steps of an average."""
        return super()._apply(lambda tensor: keeping_dtype(fn, tensor), recurse)  # type: ignore[no-untyped-call]

"""Shows which phase quantizing is in, and how long that will take."""

import time
from enum import Enum

from tqdm.auto import tqdm

from torchq._models.plan import Job

_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
_QUIET_SECONDS = 2


class Phase(Enum):
    WRITING = "Making batches"
    GRADIENTS = "Measuring gradients"
    RECORDING = "Running the float model"
    WIDTHS = "Choosing widths"
    ROUNDING = "Quantizing"


class Progress:
    """Has a bar for each phase in turn, since only a phase's own pace can tell when it will end.

    Attributes:
        phases: Those that there will be, in order.
    """

    def __init__(self, *, is_shown: bool) -> None:
        self.phases = [Phase.ROUNDING]
        self._is_shown, self._start = is_shown, time.monotonic()
        self._bar = tqdm(disable=True)

    def begin(self, phase: Phase, total: float | None) -> None:
        self.close()
        count, waited = len(self.phases), time.monotonic() - self._start
        self._bar = tqdm(
            desc=phase.value + f" ({self.phases.index(phase) + 1} of {count})" * (count > 1),
            total=total,
            bar_format=_FORMAT if total else "{desc}",
            delay=max(_QUIET_SECONDS - waited, 0) if total else 0,
            smoothing=0,
            leave=False,
            disable=not self._is_shown,
        )

    def advance(self, amount: float = 1) -> None:
        self._bar.update(amount)

    def close(self) -> None:
        self._bar.close()


def cost_of(job: Job) -> float:
    """Counts the job's weights and its Hessians' entries, which each take about as long."""
    cost = 1.0
    for planned in job.matrices:
        (rows, columns), slot = planned.slot.size, planned.slot
        hessians = slot.kind.bands(slot.layer) if planned.wants_hessian else 0
        cost += rows * columns + hessians * columns**2
    return cost

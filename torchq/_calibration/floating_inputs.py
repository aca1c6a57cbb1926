"""Finds the few convolutions whose inputs lose too much by rounding, and leaves those floating.

A whole image shares one scale, so a loud channel leaves the others few steps. Whether that harms
the model's result depends on the later layers, so only its gradient can tell.
"""

from dataclasses import replace

from torchq._calibration.sensitivity import Sensitivity
from torchq._models.plan import Job, PlannedMatrix
from torchq._models.slots import Slot

# An input stays floating if it would cause this share of all loss, if that is this many times its
# layer's share of all work, and if it would add this share to the variance of the result.
_LEAST_LOSS_SHARE, _LOSS_FOR_WORK, _LEAST_ERROR = 0.02, 5, 5e-3


def with_floating_inputs(
    jobs: list[Job], known: dict[Slot, Sensitivity], weights_loss: float = 0
) -> list[Job]:
    """`weights_loss` is what rounding all the weights will lose, where that isn't small."""
    loss = weights_loss + sum(each.input_loss for each in known.values())
    work = max(sum(each.work for each in known.values()), 1)

    def settled(planned: PlannedMatrix) -> PlannedMatrix:
        own = known.get(planned.slot)
        if own is None or own.input_error < _LEAST_ERROR:
            return planned
        if own.input_loss < loss * max(_LEAST_LOSS_SHARE, _LOSS_FOR_WORK * own.work / work):
            return planned
        return replace(planned, recipe=replace(planned.recipe, cpu_activations=None))

    return [replace(job, matrices=list(map(settled, job.matrices))) for job in jobs]

"""Tells from the call stack which modules are running.

Hooks would tell it too. But TorchScript would compile them, they would miss every method but
`forward`, and a parent that is made later wouldn't have them.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

from torch import Tensor
from torch.nn import Module

from torchq._torch_internals import is_in_backward

# These move, swap and shard parameters, in the middle of a forward pass too.
_PARAMETER_MANAGERS = "torch", "accelerate"


def is_running(module: Module, method: str | None = None) -> bool:
    """Returns whether this method of the module, or else any of them, has led to this call."""
    frames = (f for f in _frames(inspect.currentframe()) if method in (None, f.f_code.co_name))
    return any(_receiver(frame) is module for frame in frames)


def is_computing(reader: FrameType, is_upkeep: bool) -> bool:
    """Returns whether the code in this frame is computing a module's result.

    It is if it runs under a `forward`, under another method of a module that was given a tensor,
    or in a backward pass, where checkpointing repeats those.

    Args:
        is_upkeep: Whether other methods than `forward` are taken to be maintaining parameters.
    """
    package = reader.f_globals.get("__name__", "").partition(".")[0]
    if package in _PARAMETER_MANAGERS and reader.f_code.co_name != "forward":
        return False
    return is_in_backward() or any(
        frame.f_code.co_name == "forward" or (not is_upkeep and _is_given_a_tensor(frame))
        for frame in _frames(reader)
    )


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _receiver(frame: FrameType) -> object:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def _is_given_a_tensor(frame: FrameType) -> bool:
    if frame.f_code.co_name.startswith("__") or not isinstance(_receiver(frame), Module):
        return False
    given = inspect.getargvalues(frame)
    return any(isinstance(given.locals.get(argument), Tensor) for argument in given.args)

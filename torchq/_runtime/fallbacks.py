"""Tells when a fused module must run its own code, and says why."""

import dataclasses
import logging
import site
import sys
import sysconfig
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torchq._torch_internals import (
    forward_hook_tables,
    has_dispatch_mode,
    has_global_forward_hooks,
    is_any_autocast_enabled,
    is_in_forward_ad,
    is_in_func_transform,
)

logger = logging.getLogger("torchq")


class Fallback(NamedTuple):
    """Why a call runs a module's own code.

    Attributes:
        is_total: Whether the modules within it can't be fused in this call either.
        is_minor: Whether this is no reason for a warning, so long as its blocks are fused.
    """

    cause: str
    is_total: bool = False
    is_minor: bool = False


def fallback_of_modes() -> Fallback | None:
    """Finds a reason in what torch has been told to do around each op or module."""
    if is_any_autocast_enabled():
        return Fallback("it is under autocast", is_total=True)
    if is_in_forward_ad() or is_in_func_transform() or has_dispatch_mode():
        cause = "it is under forward-mode autograd, torch.func or a dispatch mode"
        return Fallback(cause, is_total=True)
    if has_global_forward_hooks():
        return Fallback("a hook is registered for all modules", is_total=True)
    return None


def fallback_of_wrappers(module: Module) -> Fallback | None:
    """Finds code that must run around each call of the module's `forward`."""
    if any(forward_hook_tables(module)) or type(module).__call__ is not Module.__call__:
        return Fallback("it has a hook")
    return None


def _needs_gradient(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    if isinstance(value, list | tuple):
        return any(map(_needs_gradient, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = getattr(value, "__dict__", None)
    return isinstance(value, Mapping) and any(map(_needs_gradient, value.values()))


def fallback_of_gradients(trained: Module | None, arguments: Any) -> Fallback | None:
    parameters = () if trained is None else trained.parameters()
    if _needs_gradient(arguments) or any(each.requires_grad for each in parameters):
        cause = "it needs gradients; call it under torch.no_grad() if it doesn't"
        return Fallback(cause, is_total=True)
    return None


def fallback_of_device(module: Module) -> Fallback | None:
    is_on_cpu = all(each.is_cpu for each in module.parameters())
    if is_on_cpu and torch.get_default_device().type == "cpu":
        return None
    return Fallback("it is not on the CPU", is_total=True)


def warn_at_users_line(message: str) -> None:
    """Passes over installed packages, since a call may come through `generate` or a pipeline."""
    packages = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    libraries = (*packages, str(Path(__file__).parents[1] / "_"), str(Path(torch.__file__).parent))
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)

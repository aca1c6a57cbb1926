"""Reads and changes the hooks that accelerate puts on modules.

accelerate wraps a module's `forward`. If the module is offloaded, its tensors are on the meta
device, and the wrapper loads them from the hook's `weights_map` for the length of each call. Every
private name of accelerate that torchq uses is in this file:

    _hf_hook       the hook, which a `SequentialHook` may hold in its `hooks`
    _old_forward   the method that the wrapper calls, bound when the hook was added
"""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module


class Place(NamedTuple):
    """Where an offloaded layer runs, and where its tensors wait: in a folder, or else in memory."""

    device: Any
    folder: str | os.PathLike[str] | None


class WeightsMap(Mapping[str, Tensor]):
    """A hook's mapping after a change: the tensors that are new, in front of those that it had."""

    def __init__(self, place: Place, new: dict[str, Tensor], old: Any = None) -> None:
        self.place = place
        self.new: dict[str, Tensor] = old.new | new if isinstance(old, WeightsMap) else new
        self.old: Any = old.old if isinstance(old, WeightsMap) else old or {}

    def __getitem__(self, name: str) -> Tensor:
        return self.new[name] if name in self.new else self.old[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.new, *self.old]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def forward_without_hook(module: Module) -> Any:
    """Returns the module's `forward` as it would be without accelerate's wrapper."""
    return vars(module).get("_old_forward", module.forward)


def follow_class(module: Module) -> None:
    """Makes the wrapper, if there is one, call the `forward` of the module's new class."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = type(module).forward.__get__(module)


def offloading_hook(module: Module) -> Any:
    """Returns the hook that loads the module's tensors, or None."""
    return next((hook for hook in _hooks_of(module) if getattr(hook, "offload", False)), None)


def start_offloading(module: Module, weights: WeightsMap, *, takes_buffers: bool) -> None:
    """Gives the module a hook that loads these weights, in the place of any that it has."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    aligning = (hook for hook in _hooks_of(module) if isinstance(hook, AlignDevicesHook))
    old = offloading_hook(module) or next(aligning, None)
    if old is None:
        add_hook_to_module(module, old := AlignDevicesHook(), append=True)
    hook = copy.copy(old)
    if not hook.offload:
        hook.offload, hook.offload_buffers, hook.place_submodules = True, takes_buffers, False
        hook.execution_device = weights.place.device
    inner = hook.place_submodules
    tensors = *module.named_parameters(recurse=inner), *module.named_buffers(recurse=inner)
    names = {name for name, tensor in tensors if tensor.is_meta}
    weights.new = {name: tensor for name, tensor in weights.new.items() if name in names}
    # Removing the hook puts each of these tensors back on its device.
    before = getattr(hook, "original_devices", {})
    hook.original_devices = {name: before[name] for name in names if name in before}
    hook.original_devices |= dict.fromkeys(weights.new, torch.device("cpu"))
    hook.weights_map = weights
    _replace_hook(module, old, hook)


def stop_offloading(module: Module) -> None:
    """Leaves the module's hook to move its inputs alone. The caller has loaded its tensors."""
    hook = copy.copy(old := offloading_hook(module))
    hook.offload = False
    _replace_hook(module, old, hook)


def forget_tied_copies(module: Module) -> None:
    """Drops accelerate's own references to tied weights, which would keep them in memory."""
    for hook in _hooks_of(module):
        copies = getattr(hook, "tied_params_map", None)
        for parameter in module.parameters(recurse=False) if copies else ():
            hook.tied_params_map.pop(parameter.data_ptr(), None)


def offload_folder(hook: Any) -> Any:
    """Returns the folder that the caller gave accelerate, or None."""
    return getattr(getattr(hook.weights_map, "dataset", None), "save_folder", None)


def is_on_disk(hook: Any) -> bool:
    return any(_disk_entry(hook.weights_map, key) for key in hook.original_devices)


def source_of(hook: Any, key: str) -> object:
    """Identifies where a tensor's values are, without reading them from the disk."""
    weights = hook.weights_map
    if isinstance(weights, WeightsMap):
        weights = weights.new if key in weights.new else weights.old
    if entry := _disk_entry(weights, key):
        return entry.get("safetensors_file"), entry.get("weight_name", weights.prefix + key)
    tensor = weights.get(key)
    return object() if tensor is None else (tensor.data_ptr(), tensor.stride())


def _disk_entry(weights: Any, key: str) -> dict[str, Any] | None:
    """Returns what accelerate's index says of a tensor that it keeps on disk."""
    index = getattr(getattr(weights, "dataset", None), "index", {})
    return index.get(getattr(weights, "prefix", "") + key)


def _hooks_of(module: Module) -> list[Any]:
    hooks = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else []
    while any(hasattr(hook, "hooks") for hook in hooks):
        hooks = [inner for hook in hooks for inner in getattr(hook, "hooks", [hook])]
    return hooks


def _replace_hook(module: Module, old: Any, new: Any) -> None:
    """Swaps one of the module's hooks. The old one stays whole, so that a rollback can use it."""
    from accelerate.hooks import SequentialHook

    hooks = [new if hook is old else hook for hook in _hooks_of(module)]
    vars(module)["_hf_hook"] = hooks[0] if len(hooks) == 1 else SequentialHook(*hooks)

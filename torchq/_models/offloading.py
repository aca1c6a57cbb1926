"""Works on layers that accelerate has hooked, to place them on a device or to offload them.

accelerate wraps a module's `forward`. If the module is offloaded, its tensors are on the meta
device, and the wrapper loads them from a mapping for the length of each call. Every private name
of accelerate that torchq uses is in this file:

    _hf_hook       the hook, which a `SequentialHook` may hold in its `hooks`
    _old_forward   the method that the wrapper calls, bound when the hook was added
"""

import copy
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._models.modules import joined
from torchq._torch_internals import buffer_table, parameter_table, unsaved_buffer_names


class Place(NamedTuple):
    """Where an offloaded layer runs, and where its tensors wait: in a folder, or else in memory."""

    device: Any
    folder: str | os.PathLike[str] | None

    def store(self, tensor: Tensor) -> Tensor:
        """Returns the tensor's values on the CPU, backed by a file if they belong on disk."""
        if self.folder is None or not tensor.numel():
            return tensor.detach().cpu()
        # The file has no name once it is mapped, so it lasts just as long as the tensor.
        with tempfile.NamedTemporaryFile(prefix="torchq-", dir=self.folder) as file:
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(
                file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype, device="cpu"
            )
        return mapped.view(tensor.shape)


class _Weights(Mapping[str, Tensor]):
    """A hook's mapping after a change: the tensors that are new, in front of those that it had."""

    def __init__(self, place: Place, new: dict[str, Tensor], old: Any = None) -> None:
        self.place = place
        self.new: dict[str, Tensor] = old.new | new if isinstance(old, _Weights) else new
        self.old: Any = old.old if isinstance(old, _Weights) else old or {}

    def __getitem__(self, name: str) -> Tensor:
        return self.new[name] if name in self.new else self.old[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.new, *self.old]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Offloaded(NamedTuple):
    """One tensor that is on the meta device, and the hook that knows its values as `key`."""

    table: dict[str, Any]
    name: str
    hook: Any
    key: str

    def load(self, device: str | None) -> Tensor:
        empty, values = self.table[self.name], self.hook.weights_map[self.key]
        return _like(empty, values.to(device or self.hook.execution_device, empty.dtype))


class Offloading:
    """Loads a model's offloaded tensors while they are needed. Without hooks it does nothing."""

    def __init__(self, model: Module) -> None:
        # A hook may load the tensors of its module's descendants too. This has that module, and
        # the descendant's name under it.
        self._preloaders: dict[Module, tuple[Module, str]] = {}
        hooks = {m: hook for m in model.modules() if (hook := _offloading_hook(m))}
        for parent in (module for module, hook in hooks.items() if hook.place_submodules):
            self._preloaders |= {m: (parent, name) for name, m in parent.named_modules()}
        self.is_in_use = bool(hooks)
        datasets = (getattr(hook.weights_map, "dataset", None) for hook in hooks.values())
        folders = (getattr(dataset, "save_folder", None) for dataset in datasets)
        self._folder = next(filter(None, folders), None)
        self._restore_ties(model)

    def place(self, device: Any, *, on_disk: bool) -> Place:
        """Describes a place to offload to. On disk, that is the model's offload folder if any."""
        return Place(device, (self._folder or tempfile.gettempdir()) if on_disk else None)

    def holds(self, layer: Module) -> bool:
        """Returns whether a tensor of the layer, or of one of its children, is offloaded."""
        return any(self._offloaded([layer]))

    @contextmanager
    def reading(self, layers: Iterable[Module], device: str | None = None) -> Iterator[None]:
        """Loads the layers' tensors for the block, by default onto the device that they run on.

        Afterwards it unloads each tensor that is still where it was put.
        """
        values: dict[int, Tensor] = {}
        swapped = []
        try:
            for each in self._offloaded(layers):
                table, name, empty = each.table, each.name, each.table[each.name]
                if id(empty) not in values:
                    values[id(empty)] = each.load(device)
                table[name] = values[id(empty)]
                swapped.append((table, name, empty))
            yield
        finally:
            for table, name, empty in swapped:
                if table.get(name) is values[id(empty)]:
                    table[name] = empty

    @contextmanager
    def editing(self, layers: list[Module]) -> Iterator[None]:
        """Lets the block change the layers, and then offloads whatever they have come to hold."""
        places = {m: self._place_of(m) for layer in layers for m in layer.modules()}
        for module in places:
            _forget_tied_copies(module)
        try:
            with self.reading(layers):
                yield
        finally:
            self.follow_classes(layers)
            if any(places.values()):
                self._offload_new_tensors(layers, places)

    def follow_classes(self, layers: list[Module]) -> None:
        """Points the hooks at the present `forward` of layers whose class has changed."""
        for module in (module for layer in layers for module in layer.modules()):
            method = vars(module).get("_old_forward")
            if getattr(method, "__self__", None) is module and _is_a_class_forward(method):
                vars(module)["_old_forward"] = type(module).forward.__get__(module)

    def offload(self, module: Module, place: Place) -> None:
        """Offloads the tensors that the module holds itself, and that aren't offloaded yet."""
        self._offload(module, place, stored={})

    def bring_back(self, module: Module) -> None:
        """Loads a module's own tensors for good, so that another layer can read them."""
        if (hook := _offloading_hook(module)) and module not in self._preloaders:
            for each in list(self._offloaded([module])):
                each.table[each.name] = each.load(device=None)
            resident = copy.copy(hook)
            resident.offload = False
            _replace_hook(module, hook, resident)

    def _offloaded(self, layers: Iterable[Module]) -> Iterator[_Offloaded]:
        for module in (m for layer in layers if self.is_in_use for m in layer.modules()):
            owner, prefix = self._preloaders.get(module, (module, ""))
            if hook := _offloading_hook(owner):
                for table in (parameter_table(module), buffer_table(module)):
                    for name, tensor in table.items():
                        if tensor is not None and tensor.is_meta:
                            yield _Offloaded(table, name, hook, joined(prefix, name))

    def _restore_ties(self, model: Module) -> None:
        """Makes tied parameters one object again, since offloading gives each layer its own."""
        first: dict[object, Tensor] = {}
        for table, name, hook, key in self._offloaded([model]):
            if isinstance(table[name], Parameter) and table[name].numel():
                source = _source_of(hook.weights_map, key), table[name].shape
                table[name] = first.setdefault(source, table[name])

    def _place_of(self, module: Module) -> Place | None:
        # A quantized layer with no bias has nothing of its own for accelerate to offload.
        matrices = (child for child in module.children() if isinstance(child, nn.Matrix))
        owners = self._preloaders.get(module, (module,))[0], *matrices
        hook = next(filter(None, map(_offloading_hook, owners)), None)
        if hook is None:
            return None
        if isinstance(hook.weights_map, _Weights):
            return hook.weights_map.place
        is_on_disk = any(_disk_entry(hook.weights_map, key) for key in hook.original_devices)
        return self.place(hook.execution_device, on_disk=is_on_disk)

    def _offload_new_tensors(self, layers: list[Module], known: dict[Module, Place | None]) -> None:
        """A new module goes where its parent is. A shared one stays if any parent has stayed."""
        places: dict[Module, Place | None] = {}

        def visit(module: Module, inherited: Place | None) -> None:
            place = known.get(module, inherited)
            places[module] = place if places.get(module, place) else None
            for name, child in module.named_children():
                if module in self._preloaders:
                    owner, prefix = self._preloaders[module]
                    self._preloaders.setdefault(child, (owner, joined(prefix, name)))
                # Quantizers are small, and they change in training, which offloading would lose.
                if child in self._preloaders or not isinstance(child, nn.FakeQuantize):
                    visit(child, place)

        for layer in layers:
            visit(layer, None)
        stored: dict[Tensor, tuple[Tensor, Tensor]] = {}
        for module, place in places.items():
            if place is not None:
                self._offload(module, place, stored)

    def _offload(
        self,
        module: Module,
        place: Place,
        stored: dict[Tensor, tuple[Tensor, Tensor]],
    ) -> None:
        """`stored` has the values and the meta twin of each tensor done so far, to keep ties."""
        owner, prefix = self._preloaders.get(module, (module, ""))
        hook = _offloading_hook(owner)
        takes_buffers = hook.offload_buffers if hook else isinstance(module, nn.Matrix)
        # A hook asks for all of a descendant's buffers, even those that no state dict has.
        staying = unsaved_buffer_names(module) if owner is module else ()
        new = {}
        for table in [parameter_table(module), *[buffer_table(module)] * takes_buffers]:
            for name, tensor in table.items():
                if not (tensor is None or tensor.is_meta or name in staying):
                    if tensor not in stored:
                        stored[tensor] = place.store(tensor), _like(tensor, tensor.to("meta"))
                    new[joined(prefix, name)], table[name] = stored[tensor]
        if new or hook:
            weights = _Weights(place, new, hook and hook.weights_map)
            _set_offloading_hook(owner, weights, takes_buffers)
            self.is_in_use = True


def forward_without_hook(module: Module) -> Any:
    """Returns the module's `forward` as it would be without accelerate's wrapper."""
    return vars(module).get("_old_forward", module.forward)


def _is_a_class_forward(method: Any) -> bool:
    """Tells a class's own method from one that somebody bound to this module alone."""
    return bool(method.__func__.__qualname__.endswith(".forward"))


def _hooks_of(module: Module) -> list[Any]:
    hooks = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else []
    while any(hasattr(hook, "hooks") for hook in hooks):
        hooks = [inner for hook in hooks for inner in getattr(hook, "hooks", [hook])]
    return hooks


def _offloading_hook(module: Module) -> Any:
    return next((hook for hook in _hooks_of(module) if getattr(hook, "offload", False)), None)


def _set_offloading_hook(module: Module, weights: _Weights, takes_buffers: bool) -> None:
    """Gives the module a hook that loads these weights."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    aligning = (hook for hook in _hooks_of(module) if isinstance(hook, AlignDevicesHook))
    old = _offloading_hook(module) or next(aligning, None)
    if old is None:
        add_hook_to_module(module, old := AlignDevicesHook(), append=True)
    hook = copy.copy(old)
    if not hook.offload:
        hook.offload, hook.offload_buffers, hook.place_submodules = True, takes_buffers, False
        hook.execution_device = weights.place.device
    hook.weights_map = weights
    # Removing the hook puts each of these tensors back on its device.
    inner = hook.place_submodules
    tensors = *module.named_parameters(recurse=inner), *module.named_buffers(recurse=inner)
    before = getattr(hook, "original_devices", {})
    hook.original_devices = {
        name: torch.device("cpu") if name in weights.new else before[name]
        for name, tensor in tensors
        if tensor.is_meta and (name in weights.new or name in before)
    }
    _replace_hook(module, old, hook)


def _replace_hook(module: Module, old: Any, new: Any) -> None:
    """Swaps one of the module's hooks. The old one stays whole, so that a rollback can use it."""
    from accelerate.hooks import SequentialHook

    hooks = [new if hook is old else hook for hook in _hooks_of(module)]
    vars(module)["_hf_hook"] = hooks[0] if len(hooks) == 1 else SequentialHook(*hooks)


def _forget_tied_copies(module: Module) -> None:
    """Drops accelerate's own references to tied weights, which would keep them in memory."""
    for hook in _hooks_of(module):
        copies = getattr(hook, "tied_params_map", None) or {}
        for parameter in module.parameters(recurse=False):
            copies.pop(parameter.data_ptr(), None)


def _disk_entry(weights: Any, key: str) -> dict[str, Any] | None:
    """Returns what accelerate's index says of a tensor that it keeps on disk."""
    index = getattr(getattr(weights, "dataset", None), "index", {})
    return index.get(getattr(weights, "prefix", "") + key)


def _source_of(weights: Any, key: str) -> object:
    """Identifies where a tensor's values are, without reading them from the disk."""
    if isinstance(weights, _Weights):
        weights = weights.new if key in weights.new else weights.old
    if entry := _disk_entry(weights, key):
        return entry.get("safetensors_file"), entry.get("weight_name", weights.prefix + key)
    tensor = weights.get(key)
    return object() if tensor is None else (tensor.data_ptr(), tensor.stride())


def _like(example: Tensor, values: Tensor) -> Tensor:
    """Makes the values a parameter if the example is one."""
    if isinstance(example, Parameter):
        return Parameter(values.detach(), example.requires_grad)
    return values

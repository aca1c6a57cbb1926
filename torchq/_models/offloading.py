"""The one way to reach a layer's weights: inside `reading` or `editing`.

Those load whatever accelerate has offloaded, and do nothing to any other layer.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from torchq import nn
from torchq._memory import on_disk
from torchq._models import accelerate_hooks as hooks
from torchq._models.accelerate_hooks import Place, WeightsMap, offloading_hook
from torchq._models.modules import joined
from torchq._torch_internals import buffer_table, parameter_table, unsaved_buffer_names
from torchq.nn._layers import QuantizedLayer


class _Offloaded(NamedTuple):
    """One tensor that is on the meta device, and the hook that knows its values as `key`."""

    table: dict[str, Any]
    name: str
    hook: Any
    key: str

    def load(self, device: str | None) -> Tensor:
        empty, values = self.table[self.name], self.hook.weights_map[self.key]
        return _like(empty, values.to(device or self.hook.execution_device, empty.dtype))


# A hook may load the tensors of its module's descendants too, and a module can't reach its parent.
# For each such descendant, this has the module with the hook, and the descendant's name under it.
_preloaders: weakref.WeakKeyDictionary[Module, tuple[weakref.ref[Module], str]]
_preloaders = weakref.WeakKeyDictionary()


def index(model: Module) -> None:
    """Finds the hook of each layer, and restores ties. All work on a model begins with this."""
    for parent in model.modules():
        if _preloads(parent):
            owner = weakref.ref(parent)
            _preloaders.update({m: (owner, name) for name, m in parent.named_modules()})
    _restore_ties(model)


def is_in_use(model: Module) -> bool:
    return any(map(offloading_hook, model.modules()))


def folder_of(model: Module) -> Any:
    """Returns the folder in which the model's tensors wait, if they belong on disk."""
    return _folder_of(filter(None, map(offloading_hook, model.modules())))


def holds(layer: Module) -> bool:
    """Returns whether a tensor of the layer, or of one of its children, is offloaded."""
    return any(_offloaded([layer]))


def reading(layers: Iterable[Module], device: str | None = None) -> AbstractContextManager[None]:
    """Loads the layers' tensors for the block, by default onto the device that they run on.

    Afterwards it unloads each tensor that is still where it was put.
    """
    return _loading(_offloaded(layers), device)


def reading_whole(model: Module, device: str | None = None) -> AbstractContextManager[None]:
    """Indexes a model, and loads all of it for the block."""
    index(model)
    return reading([model], device)


def value_of(module: Module, name: str) -> Any:
    """Returns one of a module's tensors, or what a quantized layer has in its place."""
    for each in _own_offloaded([module]):
        if each.name == name:
            return each.load(device=None)
    with reading([module] if isinstance(module, QuantizedLayer) else []):
        return getattr(module, name)


@contextmanager
def around_loads(
    model: Module, context: Callable[[Module], AbstractContextManager[None]]
) -> Iterator[None]:
    """Has each hook load and unload its module's tensors inside a context."""

    def within(method: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any) -> Any:
        with context(module):
            return method(module, *args, **kwargs)

    with ExitStack() as stack:
        for hook in filter(None, map(offloading_hook, model.modules())):
            for name in ("pre_forward", "post_forward"):
                setattr(hook, name, partial(within, getattr(hook, name)))
                stack.callback(delattr, hook, name)
        yield


def reloaders(model: Module) -> Callable[[Tensor], Callable[[], Tensor] | None]:
    """Returns a function that is given a tensor, and says how to load it if a hook just did."""
    places = list(_offloaded([model]))

    def find(tensor: Tensor) -> Callable[[], Tensor] | None:
        found = (each for each in places if each.table[each.name] is tensor)
        return next((partial(each.load, device=None) for each in found), None)

    return find


@contextmanager
def _loading(tensors: Iterable[_Offloaded], device: str | None) -> Iterator[None]:
    values: dict[int, Tensor] = {}
    swapped = []
    try:
        for each in tensors:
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
def editing(layers: list[Module], *, reads: bool = True) -> Iterator[None]:
    """Lets the block change the layers, and then offloads whatever they have come to hold.

    Args:
        reads: Whether the block needs the values of the present tensors.
    """
    places = {m: _place_of(m) for layer in layers for m in layer.modules()}
    classes = {module: type(module) for module in places}
    for module in places:
        hooks.forget_tied_copies(module)
    try:
        with reading(layers if reads else []):
            yield
    finally:
        for module in (module for module, old in classes.items() if type(module) is not old):
            hooks.follow_class(module)
        if any(places.values()):
            _offload_new_tensors(layers, places)


@contextmanager
def suspended(model: Module) -> Iterator[None]:
    """Loads the whole model and bypasses the hooks for the block, so that it can be traced."""
    with reading_whole(model), ExitStack() as stack:
        for module in model.modules() if is_in_use(model) else ():
            if "forward" in vars(module):
                stack.callback(setattr, module, "forward", module.forward)
                vars(module)["forward"] = hooks.forward_without_hook(module)
        yield


def offload(module: Module, place: Place) -> None:
    """Offloads the tensors that the module holds itself, and that aren't offloaded yet."""
    _offload(module, place, stored={})


def bring_back(module: Module) -> None:
    """Loads a module's own tensors for good, so that another layer can read them."""
    if offloading_hook(module) and not is_preloaded(module):
        for each in list(_offloaded([module])):
            each.table[each.name] = each.load(device=None)
        hooks.stop_offloading(module)


def _offloaded(layers: Iterable[Module]) -> Iterator[_Offloaded]:
    return _own_offloaded(m for layer in layers for m in layer.modules())


def _own_offloaded(modules: Iterable[Module]) -> Iterator[_Offloaded]:
    for module in modules:
        owner, prefix = _owner_of(module)
        if hook := offloading_hook(owner):
            for table in (parameter_table(module), buffer_table(module)):
                for name, tensor in table.items():
                    if tensor is not None and tensor.is_meta:
                        yield _Offloaded(table, name, hook, joined(prefix, name))


def _restore_ties(model: Module) -> None:
    """Makes tied parameters one object again, since offloading gives each layer its own."""
    first: dict[object, Tensor] = {}
    for table, name, hook, key in _offloaded([model]):
        if isinstance(table[name], Parameter) and table[name].numel():
            source = hooks.source_of(hook, key), table[name].shape
            table[name] = first.setdefault(source, table[name])


def _place_of(module: Module) -> Place | None:
    # A quantized layer with no bias has nothing of its own for accelerate to offload.
    matrices = (child for child in module.children() if isinstance(child, nn.Matrix))
    owners = _owner_of(module)[0], *matrices
    hook = next(filter(None, map(offloading_hook, owners)), None)
    if hook is None:
        return None
    if isinstance(hook.weights_map, WeightsMap):
        return hook.weights_map.place
    return Place(hook.execution_device, _folder_of([hook]) if hooks.is_on_disk(hook) else None)


def _offload_new_tensors(layers: list[Module], known: dict[Module, Place | None]) -> None:
    """A new module goes where its parent is. A shared one stays if any parent has stayed."""
    places: dict[Module, Place | None] = {}

    def visit(module: Module, inherited: Place | None) -> None:
        place = known.get(module, inherited)
        places[module] = place if places.get(module, place) else None
        for name, child in module.named_children():
            if is_preloaded(module) and not is_preloaded(child):
                owner, prefix = _owner_of(module)
                _preloaders[child] = weakref.ref(owner), joined(prefix, name)
            # Quantizers are small, and they change in training, which offloading would lose.
            if is_preloaded(child) or not isinstance(child, nn.FakeQuantize):
                visit(child, place)

    for layer in layers:
        visit(layer, None)
    stored: dict[Tensor, tuple[Tensor, Tensor]] = {}
    for module, place in places.items():
        if place is not None:
            _offload(module, place, stored)


def _offload(
    module: Module,
    place: Place,
    stored: dict[Tensor, tuple[Tensor, Tensor]],
) -> None:
    """Offloads a module's own new tensors, and moves those that stay to its device.

    Args:
        stored: The values and the meta twin of each tensor done so far, to keep ties.
    """
    owner, prefix = _owner_of(module)
    hook = offloading_hook(owner)
    takes_buffers = hook.offload_buffers if hook else isinstance(module, nn.Matrix)
    # A hook asks for all of a descendant's buffers, even those that no state dict has.
    staying = unsaved_buffer_names(module) if owner is module else ()
    new = {}
    for table in (parameter_table(module), buffer_table(module)):
        takes_table = takes_buffers or table is parameter_table(module)
        for name, tensor in table.items():
            if tensor is None or tensor.is_meta:
                continue
            if name in staying or not takes_table:
                table[name] = tensor.to(place.device)
                continue
            if tensor not in stored:
                stored[tensor] = _store(tensor, place), _like(tensor, tensor.to("meta"))
            new[joined(prefix, name)], table[name] = stored[tensor]
    if new or hook:
        weights = WeightsMap(place, new, hook and hook.weights_map)
        hooks.start_offloading(owner, weights, takes_buffers=takes_buffers)


def _folder_of(found: Iterable[Any]) -> Any:
    return next(filter(None, map(hooks.offload_folder, found)), None) or tempfile.gettempdir()


def _preloads(module: Module | None) -> bool:
    return module is not None and getattr(offloading_hook(module), "place_submodules", False)


def is_preloaded(module: Module) -> bool:
    """Returns whether a parent's hook loads the module. It may be gone since `index` ran."""
    return module in _preloaders and _preloads(_preloaders[module][0]())


def _owner_of(module: Module) -> tuple[Any, str]:
    """Returns the module whose hook would load this one's tensors, and this one's name under it."""
    if not is_preloaded(module):
        return module, ""
    owner, name = _preloaders[module]
    return owner(), name


def _store(tensor: Tensor, place: Place) -> Tensor:
    """Returns the tensor's values on the CPU, backed by a file if they belong on disk."""
    values = tensor.detach().cpu()
    return values if place.folder is None else on_disk(values, place.folder)


def _like(example: Tensor, values: Tensor) -> Tensor:
    """Makes the values a parameter if the example is one."""
    if isinstance(example, Parameter):
        return Parameter(values.detach(), example.requires_grad)
    return values

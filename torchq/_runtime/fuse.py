"""`fuse`, which makes a fused copy of a model."""

import warnings
from typing import TypeVar, cast

import torch
from torch.nn import Module

from torchq._calibration.batches import Batch, listed, run
from torchq._graph.random_states import RandomStates
from torchq._graph.warming import fill_caches
from torchq._models import offloading
from torchq._models.listeners import notify_capture, notify_model_changed, notify_model_will_change
from torchq._models.modules import check_model
from torchq._runtime.fused import INSTALLED, Fusion, forwards_in, within
from torchq._runtime.mirror import Mirror

Model = TypeVar("Model", bound=Module)


def fuse(model: Model, example: Batch | None = None) -> Model:
    """Returns a faster copy of a quantized model, in eval mode, for inference on this CPU.

    The copy has the model's own class, and shares its weights. It records what the model's code
    does in the first call of each kind, and from then on runs that in C++. It follows any later
    change to itself or to the model, and several threads can call it at once.

    Args:
        model: A quantized model on the CPU. It is left as it is.
        example: One batch: a tensor, a tuple of arguments or a dict of keyword arguments. It is
            run now, which spares the first such call the wait. Later calls may have other sizes.

    Examples:
        >>> layers = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
        >>> model = torchq.fuse(torchq.quantize_model(torch.nn.Sequential(*layers)))
        >>> model(torch.randn(4, 3, 20, 12)).shape
        torch.Size([4, 16, 18, 10])
    """
    check_model(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"torchq: fuse takes an eager model, but got a {type(model).__name__}")
    batches = [] if example is None else listed([example], "example")
    with offloading.suspended(model):
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            raise ValueError("torchq: fuse needs the weights, but some are on the meta device")
        mirror = Mirror(model, INSTALLED | {"training"})
        twin = mirror.twin_of(model)
        mirror.follow()
    notify_capture(twin)
    fusion = Fusion(is_for_inference=True)
    # Offloading's own wrappers would load the model's tensors, and not the copy's.
    fusion.mirror = None if offloading.is_in_use(model) else mirror
    if not fusion.install(twin):
        advice = "It takes a model from quantize_model or convert"
        warnings.warn(f"torchq: fuse found no layer to speed up. {advice}", stacklevel=2)
    for batch in batches:
        _capture_example(twin, batch, fusion)
    return cast(Model, twin)


@torch.no_grad()
def _capture_example(model: Module, batch: Batch, fusion: Fusion) -> None:
    random_states = RandomStates()
    try:
        with within(fusion, is_unfused=True):
            has_no_state = fill_caches(model, lambda: run(model, batch))
        if has_no_state:
            run(model, batch)
    finally:
        random_states.restore()


def _separate(model: Module) -> None:
    """A copy that gets weights of its own needs its own lists too, such as of merged adapters."""
    if forward := next((each for each in forwards_in(model) if each.fusion.mirror), None):
        forward.fusion.follow_changes(model)
        for table in map(vars, model.modules()):
            table.update({name: list(each) for name, each in table.items() if type(each) is list})


for _event in (notify_model_will_change, notify_model_changed):
    _event.listeners.append(_separate)

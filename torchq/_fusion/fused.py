"""`fuse`, and the module that it returns."""

import copy
import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from torchq._calibration.batches import Batch, listed
from torchq._fusion.capture import PLAIN_VALUES, CaptureError, capture
from torchq._fusion.lowering import Lowered
from torchq._fusion.steps import Kind
from torchq._fusion.weights import PackedWeights
from torchq._models import offloading
from torchq._models.modules import check_model
from torchq._torch_internals import TreeSpec, is_any_autocast_enabled, tree_flatten, tree_unflatten

_MOST_REMEMBERED_CALLS = 4096


def fuse(model: Module, example: Batch) -> Module:
    """Returns a new module that computes what a quantized model does in eval mode, but faster.

    It folds batch norms, does each bias, activation and residual as its product ends, and runs
    whole stretches of layers in C++. Whatever it doesn't recognise runs as before. The module is
    for inference on this CPU, and several threads can call it at once.

    It shares the tensors that it doesn't repack, so fuse again after changing the model's weights.

    Args:
        model: A quantized float32 model on the CPU. It is left as it is.
        example: One batch: a tensor, a tuple of arguments or a dict of keyword arguments. Later
            calls may have other sizes. One that takes another path through the model is captured
            when it first comes, which takes as long as this call.

    Examples:
        >>> layers = torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
        >>> model = torchq.quantize_model(torch.nn.Sequential(*layers))
        >>> fast = torchq.fuse(model, torch.randn(1, 3, 8, 8))
        >>> fast(torch.randn(4, 3, 20, 12)).shape
        torch.Size([4, 16, 18, 10])
    """
    check_model(model)
    if isinstance(model, Fused | torch.jit.ScriptModule):
        raise TypeError(f"torchq: fuse takes an eager model, but got a {type(model).__name__}")
    (batch,) = listed([example], "example")
    args = () if isinstance(batch, Mapping) else (batch,) if isinstance(batch, Tensor) else batch
    fused = Fused(_copy_of_structure(model), tuple(args), dict(batch) if not args else {})
    if not fused._step_counts()[Kind.PRODUCT] + fused._step_counts()[Kind.DEPTHWISE]:
        warnings.warn(
            "torchq: fuse found no layer to speed up. It takes a model from quantize_model or "
            "convert that computes in float32 on the CPU",
            stacklevel=2,
        )
    return fused


def _copy_of_structure(model: Module) -> Module:
    """Copies the modules but not their tensors, so that the user's model is never changed."""
    with offloading.suspended(model):
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        if any(tensor.is_meta for tensor in shared.values()):
            raise ValueError("torchq: fuse needs the weights, but some are on the meta device")
        try:
            return copy.deepcopy(model, shared).eval()
        except Exception as error:  # A module can hold anything.
            raise CaptureError(f"it can't be copied: {error}") from error


@dataclass(frozen=True)
class _Graph:
    """One capture, with the calls that it serves: those of one `form` whose sizes it accepts."""

    form: object
    accepts: Callable[[list[int]], bool]
    run: Lowered
    result_structure: TreeSpec


class Fused(Module):
    """What `fuse` returns. It is called as the model was, and has its plain attributes."""

    def __init__(self, model: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.eval()
        # Not a child, because its packed codes are hollow, and only tracing may see them.
        vars(self)["_model"] = model
        self._model: Module
        self._signature = inspect.signature(model.forward)
        self._packed = PackedWeights(model)
        self._graphs: list[_Graph] = []
        self._known_calls: dict[object, _Graph] = {}
        self._lock = threading.Lock()

        leaves, structure, form = self._flatten(args, kwargs)
        self._graph_for(leaves, structure, form)
        # Models often treat a batch of one apart. Capturing both now spares a later call the wait.
        with suppress(CaptureError):
            self._graph_for(_with_other_batch_size(leaves), structure, form)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_any_autocast_enabled():
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return self._run(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure, form = self._flatten(args, kwargs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                "torchq: a fused model has no gradient, but an input requires one; call it under "
                "torch.no_grad(), or use the unfused model"
            )
        call = form, *(tensor.shape for tensor in tensors)
        if (graph := self._known_calls.get(call)) is None:
            if len(self._known_calls) >= _MOST_REMEMBERED_CALLS:
                self._known_calls.clear()
            graph = self._known_calls[call] = self._graph_for(leaves, structure, form)
        with torch.no_grad():
            return tree_unflatten(graph.run(tensors), graph.result_structure)

    def _flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], TreeSpec, object]:
        """Also returns the call's form, which is everything about it but its tensors' sizes."""
        if kwargs:
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, dict(sorted(bound.kwargs.items()))
        leaves, structure = tree_flatten((args, kwargs))
        return leaves, structure, (structure, *map(_form_of, leaves))

    def _graph_for(self, leaves: list[Any], structure: TreeSpec, form: object) -> _Graph:
        sizes = [size for leaf in leaves if isinstance(leaf, Tensor) for size in leaf.shape]

        def find() -> _Graph | None:
            return next((g for g in self._graphs if g.form == form and g.accepts(sizes)), None)

        if graph := find():
            return graph
        with self._lock, torch.no_grad():
            if graph := find():
                return graph
            captured = capture(self._model, leaves, structure)
            graph = _Graph(
                form, captured.accepts, Lowered(captured, self._packed), captured.result_structure
            )
            self._graphs.append(graph)
            self._packed.drop_stored_codes([t for each in self._graphs for t in each.run.state])
            return graph

    def _step_counts(self) -> Counter[Kind]:
        return Counter(step.kind for steps in self._graphs[0].run.programs for step in steps)

    def extra_repr(self) -> str:
        first = self._graphs[0].run
        steps = ", ".join(f"{n} {kind.name.lower()}" for kind, n in self._step_counts().items())
        return (
            f"{type(self._model).__name__}: {len(first.programs)} programs ({steps}), and "
            f"{len(first.remaining)} ops left to torch"
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Gives what other libraries ask of a model, such as its `config`, but no layers."""
            value = None if name.startswith("_") else getattr(self._model, name, None)
            if value is None or callable(value) or isinstance(value, Tensor):
                return super().__getattr__(name)
            return value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        probe = fn(torch.zeros(1, dtype=torch.float32, device="cpu"))
        if probe.dtype != torch.float32 or not probe.is_cpu:
            raise RuntimeError("torchq: a fused model can't be moved or cast")
        return self

    def __deepcopy__(self, memo: object) -> "Fused":
        return self

    def _refuse_saving(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "torchq: a fused model belongs to this process, and can't be saved or loaded. Save the "
            "unfused model, and fuse it after loading"
        )

    __reduce_ex__ = _save_to_state_dict = _load_from_state_dict = _refuse_saving


def _form_of(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        # A model may do other things for images with their channels last, as torch's layers do.
        is_image = leaf.ndim == 4 and leaf.layout == torch.strided
        has_channels_last = is_image and leaf.stride(1) == 1 and not leaf.is_contiguous()
        return leaf.dtype, leaf.ndim, leaf.device, leaf.layout, has_channels_last
    if not isinstance(leaf, PLAIN_VALUES):
        raise TypeError(
            f"torchq: a fused model takes tensors, numbers and strings, in tuples, lists and "
            f"dicts, but got a {type(leaf).__name__}"
        )
    return type(leaf), leaf


def _with_other_batch_size(leaves: list[Any]) -> list[Any]:
    """Doubles a batch of one, and cuts any other to one. The first tensor tells its size."""
    sizes = [len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim > 1]

    def resized(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.ndim and sizes and len(leaf) == sizes[0]):
            return leaf
        return torch.cat([leaf, leaf]) if sizes[0] == 1 else leaf[:1]

    return list(map(resized, leaves))

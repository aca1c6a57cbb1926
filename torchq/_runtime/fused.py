"""The `forward` that stands in for a module's own, and what all those of one model share."""

import inspect
import logging
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchq._graph.arguments import Arguments
from torchq._graph.capture import SideEffectError, TracingError, capture, obstacle_in
from torchq._graph.nodes import CaptureError
from torchq._graph.snapshot import Snapshot
from torchq._graph.tracer import Tracer
from torchq._models.listeners import notify_capture
from torchq._runtime.compiling import Compiled, compile_checks
from torchq._runtime.lines import MISS
from torchq._runtime.mirror import Mirror
from torchq._runtime.packing import PackedBuffers
from torchq._torch_internals import (
    buffer_table,
    has_dispatch_mode,
    has_global_forward_hooks,
    is_any_autocast_enabled,
    is_in_forward_ad,
    is_in_func_transform,
    set_buffer_table,
    tree_leaves,
)
from torchq.nn._layers import QuantizedLayer
from torchq.nn._matrix import Matrix

# A shallow copy must not call the original's `forward`, and these two are how torch makes one.
INSTALLED = frozenset(["forward", "__getstate__", "_replicate_for_data_parallel"])
_REVIVAL = "_torchq_fusion"
# If tracing raises, it is tried again with less: no cache of ours, and then no symbolic sizes.
_ATTEMPTS = (True, True), (False, True), (False, False)
# A model whose calls are all unlike one another must not be traced for each.
_MOST_GRAPHS, _CALLS_FOR_A_CAPTURE = 24, 16
_logger = logging.getLogger("torchq")


class _Thread(threading.local):
    # Whether this thread is within a fused module, and whether all must run as written there.
    is_inside = is_ordinary = False


_thread = _Thread()


@contextmanager
def _within(*, is_ordinary: bool) -> Iterator[None]:
    before = _thread.is_inside, _thread.is_ordinary
    _thread.is_inside, _thread.is_ordinary = True, is_ordinary
    try:
        yield
    finally:
        _thread.is_inside, _thread.is_ordinary = before


class Fusion:
    """What the fused modules of one model share.

    Args:
        cache: The type of the codes of keys and values, or None for 16 bits.
        is_for_inference: Whether weights are packed, and calls in eval mode have no gradient.
    """

    def __init__(self, cache: str | None = None, is_for_inference: bool = False) -> None:
        self.cache, self.is_for_inference = cache, is_for_inference
        self.mirror: Mirror | None = None
        self._unsettled: dict[int, weakref.ref[PackedBuffers]] = {}
        self._told: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fusion, (self.cache, self.is_for_inference)

    def install(self, root: Module, *, replaces: bool = True) -> bool:
        """Fuses the root, and each module within it that has a quantized layer within itself.

        Returns whether there is any such layer.
        """
        holds = {}
        for module in reversed(list(root.modules())):
            inside = any(holds.get(child, True) for child in module.children())
            holds[module] = inside or isinstance(module, QuantizedLayer)
        for module, has_layer in holds.items():
            is_wanted = has_layer and (module is root or not isinstance(module, QuantizedLayer))
            own = MethodType(type(module).forward, module)
            present = vars(module).get("forward", own)
            is_free = present == own or (replaces and type(present) is FusedForward)
            if is_wanted and is_free and type(module).forward is not Module.forward:
                if not isinstance(module, torch.jit.ScriptModule):
                    _attach(module, self)
        return holds[root]

    def packer_for(self, module: Module) -> Callable[..., Any] | None:
        if not self.is_for_inference:
            return None
        owners = {id(each.codes): each for each in module.modules() if isinstance(each, Matrix)}

        def pack(codes: Tensor, weights: Any, form: tuple[bool, int, int]) -> Any:
            if (matrix := owners.get(id(codes))) is None or codes.is_inference():
                return None
            if type(table := buffer_table(matrix)) is not PackedBuffers:
                set_buffer_table(matrix, table := PackedBuffers(table, self._unsettled))
            return table.pack(weights, form)  # type: ignore[attr-defined]

        return pack

    def settle(self, *, after_capture: bool = False) -> None:
        for key, reference in list(self._unsettled.items()):
            table = reference()
            if table is not None and after_capture:
                table.forget_use()
            if table is None or not table.settle():
                self._unsettled.pop(key, None)

    def tell(self, module: Module, cause: str, *, is_minor: bool = False) -> None:
        """Says once why a module runs its own code."""
        if (
            message := f"torchq: a {type(module).__name__} runs unfused, because {cause}"
        ) not in self._told:
            self._told.add(message)
            _logger.info("%s", message)
            if not is_minor:
                warnings.warn(message, stacklevel=2)


def _attach(module: Module, fusion: Fusion) -> None:
    forward = FusedForward(module, fusion.cache, fusion)
    vars(module).update(
        forward=forward, __getstate__=forward.state, _replicate_for_data_parallel=forward.replica
    )


class _Revival:
    """Fuses a module again as it is unpickled or deep-copied. In a shallow copy it does nothing."""

    def __init__(self, module: Module, fusion: Fusion) -> None:
        self._arguments = module, fusion

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, self._arguments


def _forget_graphs(forward: "weakref.ref[FusedForward]", _: object) -> None:
    if (found := forward()) is not None:
        found.graphs, found._obstacle = [], None


class FusedForward:
    """Serves each call by a graph that holds for it, and captures one if there is none.

    If the module can't be captured, its own code runs, and its children are fused each alone. This
    refers to the module weakly, so that deleting a model frees its weights at once.

    Attributes:
        graphs: The one that was used last is first.
        cause: Why the module's own code ran in the last call, if it did.
    """

    def __init__(self, module: Module, cache: str | None, fusion: Fusion | None = None) -> None:
        self._module: Any = weakref.ref(
            module, lambda _, me=weakref.ref(self): _forget_graphs(me, _)
        )  # type: ignore[misc]
        self.fusion = fusion or Fusion(cache)
        self.graphs: list[Compiled] = []
        self.cause: str | None = None
        self._code: object = None
        self._refused: list[tuple[Callable[[Any, Any], object], bool, str]] = []
        self._obstacle: tuple[Snapshot, str] | None = None
        self._attempt, self._side_effects, self._credit = 0, 0, _MOST_GRAPHS * _CALLS_FOR_A_CAPTURE
        # A lock that another thread held would stay locked in a forked process.
        self._locks: dict[int, threading.RLock] = {}

    @property
    def __wrapped__(self) -> Any:
        """Gives `inspect` the signature and the source of the module's own method."""
        return MethodType(type(self._module()).forward, self._module())

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in (
            "__name__",
            "__qualname__",
            "__code__",
            "__func__",
            "__self__",
            "__globals__",
            "__annotations__",
        ):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._module(), self.fusion.cache, self.fusion)

    def state(self) -> dict[str, Any]:
        module = self._module()
        state = type(module).__getstate__(module)
        is_ours = state.get("forward") is self
        kept = {
            k: v for k, v in state.items() if k not in INSTALLED or (k == "forward" and not is_ours)
        }
        return kept | {_REVIVAL: _Revival(module, self.fusion) if is_ours else None}

    def replica(self) -> Module:
        replica: Module = type(self._module())._replicate_for_data_parallel(self._module())
        for name in INSTALLED:
            vars(replica).pop(name, None)
        return replica

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("torchq: the module that this forward belongs to was deleted")
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or _thread.is_ordinary:
            return type(module).forward(module, *args, **kwargs)
        if not _thread.is_inside:
            fusion = self.fusion
            if fusion.mirror is not None and fusion.mirror.follow():
                fusion.install(module, replaces=False)
            fusion.settle()
        if cause := self._obstacle_of_call(module, args, kwargs):
            return self._run_own_code(module, args, kwargs, cause, is_ordinary=True)
        if not torch.is_grad_enabled():
            return self._serve(module, args, kwargs)
        with torch.no_grad():
            return self._serve(module, args, kwargs)

    def _obstacle_of_call(self, module: Module, args: Any, kwargs: Any) -> str | None:
        if torch.is_grad_enabled():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            trains = module.training or not self.fusion.is_for_inference
            if any(each.requires_grad for each in tensors) or (
                trains and any(each.requires_grad for each in module.parameters())
            ):
                return "it needs gradients; call it under torch.no_grad() if it doesn't"
        if (
            is_any_autocast_enabled()
            or is_in_forward_ad()
            or is_in_func_transform()
            or has_dispatch_mode()
        ):
            return "it is under autocast, forward-mode autograd, torch.func or a dispatch mode"
        return "a hook is registered for all modules" if has_global_forward_hooks() else None

    def _serve(self, module: Module, args: Any, kwargs: Any) -> Any:
        if self._code is not type(module).forward:
            self.graphs, self._code = [], type(module).forward
        graphs = self.graphs
        for graph in graphs:
            if (result := graph(args, kwargs)) is not MISS:
                self._credit, self.cause = self._credit + 1, None
                if graph is not graphs[0]:
                    self.graphs = [graph, *(other for other in graphs if other is not graph)]
                return result
        if (obstacle := self._obstacle) and obstacle[0].is_current():
            return self._run_own_code(module, args, kwargs, obstacle[1])
        for matches, training, cause in self._refused:
            if training == module.training and matches(args, kwargs) is not MISS:
                return self._run_own_code(module, args, kwargs, cause, is_minor=True)
        return self._capture_and_serve(module, args, kwargs, graphs)

    def _capture_and_serve(
        self, module: Module, args: Any, kwargs: Any, tried: list[Compiled]
    ) -> Any:
        self.fusion.install(module, replaces=False)
        if (
            any(not each.is_cpu for each in module.parameters())
            or torch.get_default_device().type != "cpu"
        ):
            return self._run_own_code(
                module, args, kwargs, "it is not on the CPU", is_ordinary=True
            )
        if cause := obstacle_in(module):
            self._obstacle = Snapshot(module, set()), cause
            return self._run_own_code(module, args, kwargs, cause)
        self._obstacle = None
        self._credit = min(self._credit + 1, _MOST_GRAPHS * _CALLS_FOR_A_CAPTURE)
        if self._credit < _CALLS_FOR_A_CAPTURE:
            return self._run_own_code(
                module, args, kwargs, "each call needs another graph", is_minor=True
            )

        with self._locks.setdefault(os.getpid(), threading.RLock()):
            is_news = any(graph not in tried for graph in self.graphs)
            found = None if is_news else self._capture(module, args, kwargs)
        if found is None:
            return self._serve(module, args, kwargs)
        graph, checks = found
        self.fusion.settle(after_capture=True)
        if isinstance(graph, Compiled):
            if (result := graph(args, kwargs)) is not MISS:
                self.cause = None
                return result
            self.graphs = [other for other in self.graphs if other is not graph]
            graph = CaptureError(f"its graph doesn't hold for its own call: {graph.error}")
        if type(graph) is SideEffectError and self._side_effects < 2:
            with _within(is_ordinary=True):
                return type(module).forward(module, *args, **kwargs)
        # If the call is at fault, this raises its error, and later calls may still be captured.
        attempt, self._attempt = self._attempt, 0
        with _within(is_ordinary=False):
            result = type(module).forward(module, *args, **kwargs)
        self._attempt, self._side_effects = attempt, 0
        if checks is not None:
            self._refused.append((compile_checks(checks), module.training, str(graph)))
        self._note(module, str(graph), is_minor=True)
        return result

    def _capture(
        self, module: Module, args: Any, kwargs: Any
    ) -> tuple[Compiled | CaptureError, Any]:
        """Also returns the checks that tell this kind of call, if the arguments allow any."""
        self._drop_obsolete_graphs()
        self._credit -= _CALLS_FOR_A_CAPTURE
        notify_capture(module)
        while True:
            has_pages, is_symbolic = _ATTEMPTS[self._attempt]
            options = {"cache": self.fusion.cache, "has_pages": has_pages}
            arguments = Arguments(Tracer(is_symbolic=is_symbolic), options)
            try:
                pack = self.fusion.packer_for(module)
                with _within(is_ordinary=True):
                    graph = Compiled(capture(module, args, kwargs, arguments), pack)
            except CaptureError as error:
                if type(error) is TracingError and self._attempt + 1 < len(_ATTEMPTS):
                    self._attempt += 1
                    continue
                self._side_effects += type(error) is SideEffectError
                _logger.debug("torchq: no graph for a %s", type(module).__name__, exc_info=True)
                return type(error)(str(error)), arguments.checks if arguments.is_whole else None
            self._side_effects, self.graphs = 0, [graph, *self.graphs[: _MOST_GRAPHS - 1]]
            return graph, arguments.checks

    def _drop_obsolete_graphs(self) -> None:
        """They would keep the earlier weights alive."""
        self.graphs = [graph for graph in self.graphs if not graph.is_obsolete()]

    def _note(self, module: Module, cause: str, *, is_minor: bool) -> None:
        """Code around a stack of blocks costs little, so it is no reason for a warning."""
        if self.cause != cause:
            self.cause = cause
            self.fusion.tell(module, cause, is_minor=is_minor and _holds_blocks(module))

    def _run_own_code(
        self,
        module: Module,
        args: Any,
        kwargs: Any,
        cause: str,
        *,
        is_ordinary: bool = False,
        is_minor: bool = False,
    ) -> Any:
        self._note(module, cause, is_minor=is_minor)
        if not is_minor:
            self._drop_obsolete_graphs()
        with _within(is_ordinary=is_ordinary):
            return type(module).forward(module, *args, **kwargs)


def _holds_blocks(module: Module) -> bool:
    stacks = (
        each
        for each in module.modules()
        if isinstance(each, torch.nn.ModuleList | torch.nn.Sequential)
    )
    return any(
        type(vars(block).get("forward")) is FusedForward
        for stack in stacks
        for block in stack.children()
    )

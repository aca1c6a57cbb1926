"""Runs many calls of a model side by side, and pauses each just before certain layers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch.nn import Module

from torchq._calibration.batches import Batch, run
from torchq._calibration.upcasting import widening_for
from torchq._library import native


class Pause(NamedTuple):
    """A call of a layer that is yet to be made."""

    layer: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Runner:
    """One batch on its way through the model. It is a coroutine, so it needs no thread."""

    def __init__(self, model: Module, batch: Batch) -> None:
        from greenlet import greenlet  # nothing but calibration needs it

        self.pause: Pause | None = None
        self._widening = widening_for(model)
        work = partial(_run_for_nothing, model, batch)
        self._coroutine = greenlet(partial(native.call_as_first_frame, work))

    def waits_at(self, layer: Module) -> bool:
        return self.pause is not None and self.pause.layer is layer

    def resume(self) -> None:
        """Runs to the next pause, or to the end."""
        self.pause = None
        with self._widening():
            self.pause = self._coroutine.switch()

    def stop(self) -> None:
        self.pause = None
        self._coroutine.throw()


def _run_for_nothing(model: Module, batch: Batch) -> None:
    run(model, batch)


class Gates:
    """Pauses each runner that is about to call one of the layers, until its gate is opened."""

    def __init__(self, layers: Iterable[Module]) -> None:
        from greenlet import getcurrent

        self._caller = getcurrent()
        # accelerate, for one, gives a layer a `forward` of its own.
        self.closed = {layer: vars(layer).get("forward") for layer in layers}
        for layer in self.closed:
            vars(layer)["forward"] = partial(self._wait, layer)

    def _wait(self, layer: Module, /, *args: Any, **kwargs: Any) -> Any:
        self._caller.switch(Pause(layer, args, kwargs))
        # By now the layer may have another class.
        return layer.forward(*args, **kwargs)

    def open(self, layer: Module) -> None:
        del vars(layer)["forward"]
        if (own := self.closed.pop(layer)) is not None:
            vars(layer)["forward"] = own


@contextmanager
def side_by_side(runners: list[Runner], layers: Iterable[Module]) -> Iterator[Gates]:
    """Starts the runners. When the block ends, it stops them wherever they are."""
    gates = Gates(layers)
    try:
        for runner in runners:
            runner.resume()
        yield gates
    finally:
        for layer in list(gates.closed):
            gates.open(layer)
        for runner in runners:
            runner.stop()

"""The one thread that runs a server's models, so that its event loop stays free."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import torch

from torchq._integrations.transformers.fusing.batching.session import Request, Session, Update

T = TypeVar("T")
Listener = Callable[[Update], None]
# Tokens are sent this often at most, since sending them takes a core from the model.
_STEP_SECONDS = 0.04


class Worker:
    """Acts between two steps of the session. All but `submit` are called on the event loop."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._actions: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._listeners: dict[Request, Listener] = {}
        self._loop: asyncio.AbstractEventLoop
        self._thread = threading.Thread(target=self._run, name="torchq", daemon=True)
        self._thread.start()

    @property
    def is_dead(self) -> bool:
        return not self._thread.is_alive()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()

        def act() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._actions.put(act)
        return future

    def add(self, request: Request, listener: Listener) -> None:
        """The listener gets each update, on the event loop."""
        self._loop, self._listeners[request] = asyncio.get_running_loop(), listener
        self._actions.put(partial(self.session.add, request))

    def cancel(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._actions.put(partial(self.session.cancel, request))

    def fail_all(self, error: Exception) -> None:
        for request, listener in list(self._listeners.items()):
            self.cancel(request)
            listener(Update(request, [], True, error))

    @torch.no_grad()
    def _run(self) -> None:
        try:
            while True:
                while not (self.session.is_busy and self._actions.empty()):
                    self._actions.get()()
                if updates := self.session.step(_STEP_SECONDS):
                    self._loop.call_soon_threadsafe(self._deliver, updates)
        except Exception as error:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self.fail_all, error)
                raise

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            find = self._listeners.pop if update.has_ended else self._listeners.get
            if listener := find(update.request, None):
                listener(update)

"""Builds the server: transformers' routes for the models that it was given, and its limits."""

import ipaddress
import socket
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState, freeze_garbage_collector

from torchq._serving.embedding import Embedder, EmbeddingSettings
from torchq._serving.generating import Generator
from torchq._serving.handlers import Chats, Completions
from torchq._serving.transcribing import Transcriber, Transcriptions
from torchq._serving.worker import Worker
from torchq._text import printable

Kind = TypeVar("Kind")
_MOST_BODY_BYTES = 25 << 20
_ROUTES = {
    Generator: "/v1/chat/completions",
    Transcriber: "/v1/audio/transcriptions",
    Embedder: "/v1/embeddings",
}
# The others would load or unload a model, or read a request by rules of their own.
_KEPT_ROUTES = {*_ROUTES.values(), "/v1/completions", "/v1/models", "/health"}


class Models:
    """Stands in for their `ModelManager`, which loads whatever a request names."""

    def __init__(self, served: dict[str, Any], worker: Worker) -> None:
        self._served, self._worker = served, worker

    @property
    def is_dead(self) -> bool:
        return self._worker.is_dead

    def find(self, name: str | None, kind: type[Kind]) -> Kind:
        found = self._served.get(next(iter(self._served)) if name is None else name)
        if found is None:
            raise HTTPException(404, f"there is no model {name!a:.200}, but {list(self._served)!a}")
        if not isinstance(found, kind):
            raise ValueError(f"this model is served at {_ROUTES[type(found)]}")
        if self.is_dead:
            raise HTTPException(503, "the model has stopped")
        return found

    def get_engine(self, name: str | None) -> Generator:
        return self.find(name, Generator)

    def list_models(self) -> list[dict[str, Any]]:
        about = {"object": "model", "created": 0, "owned_by": "torchq"}
        return [{"id": name, **about} for name in self._served]

    def shutdown(self) -> None:
        """Does nothing, since the models last as long as the process."""


def _refusal(status: int, message: str) -> JSONResponse:
    """OpenAI's client shows a message only in this form, which transformers doesn't use."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": printable(message), "type": kind}}, status)


async def _explain(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return _refusal(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        return _refusal(400, "the body must be a JSON object, sent as application/json")
    return _refusal(400, str(error))


class _Limits:
    """Refuses a request before its body is read, if that is too large or the queue is full."""

    def __init__(self, app: ASGIApp, most: int) -> None:
        self._app, self._most, self._count = app, most, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        if int(Headers(scope=scope).get("content-length", 0)) > _MOST_BODY_BYTES:
            refusal = _refusal(413, f"a body may have {_MOST_BODY_BYTES:,} bytes")
            return await refusal(scope, receive, send)
        if self._count >= self._most:
            refusal = _refusal(429, f"the queue is full, with {self._most} requests")
            return await refusal(scope, receive, send)
        self._count += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._count -= 1


def build_app(models: Any, most_requests: int, address: str) -> FastAPI:
    state = GenerationState()
    unused: Any = None
    transcriptions: Any = Transcriptions(models)
    app = build_server(
        models, Chats(models, state), Completions(models, state), unused, transcriptions, unused
    )
    app.router.routes = [r for r in app.routes if getattr(r, "path", None) in _KEPT_ROUTES]

    for kind in (ValueError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)

    @app.post(_ROUTES[Embedder])
    async def embeddings(body: dict[str, Any]) -> Any:
        settings = EmbeddingSettings.of(body)
        return await models.find(settings.model, Embedder).embed(settings)

    # This is for a body of no stated size. It comes last, since transformers reads a body in a task
    # whose errors it ignores.
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, _MOST_BODY_BYTES))
    app.add_middleware(_Limits, most_requests)
    if ipaddress.ip_address(address).is_loopback:
        # A web page could otherwise reach it, by pointing a name of its own at this machine.
        names = ["localhost", f"[{address}]" if ":" in address else address]
        app.add_middleware(TrustedHostMiddleware, names)
    return app


def run(app: FastAPI, listener: socket.socket, worker: Worker) -> None:
    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            worker.fail_all(RuntimeError("the server is stopping"))
            await super().shutdown(sockets)

    freeze_garbage_collector()
    Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])

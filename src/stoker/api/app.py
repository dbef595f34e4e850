"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api.http import error_body, json_response
from stoker.api.metrics import Metrics
from stoker.api.openai import info
from stoker.api.openai.chat import Chat
from stoker.api.openai.completions import Completions
from stoker.api.service import Service
from stoker.contract.errors import EngineError, RequestError
from stoker.contract.settings import version

Handler = Callable[[Service, Request], Awaitable[Response]]


def build_app(service: Service, metrics: Metrics) -> ASGIApp:
    async def scrape(service: Service, http: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes: dict[str, tuple[str, Handler]] = {
        "/health": ("GET", _health),
        "/version": ("GET", _version),
        "/metrics": ("GET", scrape),
        "/v1/models": ("GET", info.models),
        "/tokenize": ("POST", info.tokenize),
        "/detokenize": ("POST", info.detokenize),
        "/v1/completions": ("POST", Completions.serve),
        "/v1/chat/completions": ("POST", Chat.serve),
    }
    app = Starlette(
        routes=[
            Route(path, partial(handler, service), methods=[method])
            for path, (method, handler) in routes.items()
        ],
        exception_handlers=dict.fromkeys(
            (RequestError, EngineError, HTTPException, ClientDisconnect, Exception), _error
        ),
    )

    async def measured(scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, noting_status)
        finally:
            # Only paths and methods of our own become labels, so clients cannot mint new series.
            handler = scope["path"] if scope["path"] in routes else "none"
            method = scope["method"] if scope["method"] in ("GET", "HEAD", "POST") else "other"
            metrics.served(handler, method, status, time.monotonic() - began)

    return measured


async def _health(service: Service, http: Request) -> Response:
    return Response(status_code=503 if service.engine.failure else 200)


async def _version(service: Service, http: Request) -> Response:
    return json_response({"version": version()})


async def _error(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # for the metrics; nobody is left to read it
    if isinstance(error, HTTPException):
        response = json_response({"detail": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    return json_response(*error_body(error))

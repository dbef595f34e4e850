"""The layers that every request passes on its way to a route, and the reply to an exception."""

import hmac
import time
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api.dialects.anthropic.reply import error_body as anthropic_error_body
from stoker.api.routes import OPEN_PATHS
from stoker.api.server.origins import OriginCheck
from stoker.api.web.errors import error_body, error_status
from stoker.api.web.http import json_response
from stoker.api.web.options import ServerOptions
from stoker.contract.errors import RequestError
from stoker.engine.observe.metrics import Metrics

MATCHED_ROUTE = "handler"  # the key in the ASGI scope of the matched route's path pattern
RETRY_AFTER_SECONDS = 1  # A 429 can be retried soon, since any request that ends makes room.
_KNOWN_METHODS = ("GET", "HEAD", "POST", "DELETE", "OPTIONS")


class RootPathMiddleware:
    """Makes every path begin with `--root-path`, which a proxy may or may not have taken off."""

    def __init__(self, app: ASGIApp, root_path: str, known_paths: Collection[str]) -> None:
        self._app = app
        self._root_path = root_path
        self._known_paths = known_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        has_prefix = f"{path}/".startswith(self._root_path + "/") and path not in self._known_paths
        if not has_prefix:
            path = self._root_path + path
        await self._app({**scope, "root_path": self._root_path, "path": path}, receive, send)


class MetricsMiddleware:
    """Counts and times requests. Its labels are from fixed sets, so no client can add a series."""

    def __init__(self, app: ASGIApp, metrics: Metrics, known_paths: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._known_paths = known_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        status = 500

        async def send_and_note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            self._metrics.record_http_request(
                handler=self._handler_label(scope),
                method=scope["method"] if scope["method"] in _KNOWN_METHODS else "other",
                status=status,
                seconds=time.monotonic() - began,
            )

    def _handler_label(self, scope: Scope) -> str:
        if MATCHED_ROUTE in scope:
            return str(scope[MATCHED_ROUTE])
        path = _route_path(scope)
        return path if path in self._known_paths else "none"


class AccessMiddleware:
    """Refuses a request from an origin that is not allowed, or without a required API key."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._origins = OriginCheck(options)
        self._keys = [key.encode(errors="surrogateescape") for key in options.api_key]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        needs_key = self._keys and (_route_path(scope) or "/") not in OPEN_PATHS
        try:
            self._origins.check(headers)
            if needs_key and not self._has_key(headers):
                raise RequestError("Unauthorized: this server needs an API key.", status=401)
        except RequestError as refusal:
            response = await error_response(Request(scope), refusal)
            await response(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        """Accepts a bearer token, as OpenAI's clients send, or Anthropic's `x-api-key`."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_token = token if scheme.lower() == "bearer" else ""
        return any(
            hmac.compare_digest(offered.strip().encode("latin-1"), key)
            for offered in (bearer_token, headers.get("x-api-key", ""))
            for key in self._keys
        )


async def error_response(request: Request, error: Exception) -> Response:
    """Returns the error in the format of the dialect that the request's path belongs to."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # Only the metrics see this.
    if isinstance(error, HTTPException):
        response = json_response({"detail": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    is_anthropic = _route_path(request.scope).startswith("/v1/messages")
    content = anthropic_error_body(error) if is_anthropic else error_body(error)
    response = json_response(content, error_status(error))
    if response.status_code == 401:
        response.headers["www-authenticate"] = "Bearer"
    if response.status_code == 429:
        response.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    return response


def _route_path(scope: Scope) -> str:
    """Returns the request's path without `--root-path`."""
    return str(scope["path"].removeprefix(scope["root_path"]))

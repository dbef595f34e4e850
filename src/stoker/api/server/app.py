"""The routes, inside what every request passes: metrics, CORS, and the checks of origin and key."""

import hmac
import logging
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette import routing
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api.dialects.anthropic.routes import error_body as anthropic_error_body
from stoker.api.observe.metrics import Metrics
from stoker.api.playground import is_not_a_poll
from stoker.api.reference.pages import page_routes
from stoker.api.routes import OPEN_PATHS, Handler, route_table
from stoker.api.server.access_log import redact_request_logs
from stoker.api.server.origins import Origins
from stoker.api.web.http import error_body, json_response
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError

RETRY_SECONDS = 1  # a place comes free whenever any request ends


def build_app(service: Service, metrics: Metrics) -> ASGIApp:
    async def scrape(service: Service, http: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    logging.getLogger("uvicorn.access").addFilter(is_not_a_poll)
    redact_request_logs()
    routes, options = route_table(scrape), service.options
    handlers: dict[str, dict[str, Handler]] = {}
    for route in routes + page_routes(routes):
        handlers.setdefault(route.path, {})[route.method] = route.handler
    router = Starlette(
        routes=[_route(service, path, by_method) for path, by_method in handlers.items()],
        exception_handlers=dict.fromkeys(
            (RequestError, EngineError, HTTPException, ClientDisconnect, Exception), _error
        ),
    )

    origins = Origins(options)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        needs_key = options.api_key and (_path(scope) or "/") not in OPEN_PATHS
        try:
            origins.check(headers)
            if needs_key and not _has_key(headers, options.api_key):
                raise RequestError("Unauthorized: this server needs an API key.", status=401)
        except RequestError as refusal:
            response = await _error(Request(scope), refusal)
            await response(scope, receive, send)
        else:
            await router(scope, receive, send)

    shared = CORSMiddleware(
        guarded,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )

    async def measured(scope: Scope, receive: Receive, send: Send) -> None:
        began, status, root = time.monotonic(), 500, options.root_path

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        # A proxy may or may not have taken the prefix off.
        prefixed = f"{scope['path']}/".startswith(root + "/") and scope["path"] not in handlers
        scope = {**scope, "root_path": root, "path": ("" if prefixed else root) + scope["path"]}
        try:
            await shared(scope, receive, noting_status)
        finally:
            # Only paths and methods of our own become labels, so clients cannot mint new series.
            known = scope["method"] in ("GET", "HEAD", "POST", "DELETE", "OPTIONS")
            handler = scope.get("handler") or (_path(scope) if _path(scope) in handlers else "none")
            metrics.served(
                handler, scope["method"] if known else "other", status, time.monotonic() - began
            )

    return measured


def _route(service: Service, path: str, by_method: dict[str, Handler]) -> routing.Route:
    async def endpoint(http: Request) -> Response:
        http.scope["handler"] = path
        return await by_method["GET" if http.method == "HEAD" else http.method](service, http)

    return routing.Route(path, endpoint, methods=list(by_method))


def _path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope["root_path"]))


def _has_key(headers: Headers, keys: list[str]) -> bool:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return any(
        hmac.compare_digest(each.strip().encode("latin-1"), key.encode(errors="surrogateescape"))
        for each in offered
        for key in keys
    )


async def _error(http: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)  # for the metrics; nobody is left to read it
    if isinstance(error, HTTPException):
        response = json_response({"detail": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    anthropic = _path(http.scope).startswith("/v1/messages")
    response = json_response(*(anthropic_error_body if anthropic else error_body)(error))
    if response.status_code == 401:
        response.headers["www-authenticate"] = "Bearer"
    if response.status_code == 429:
        response.headers["retry-after"] = str(RETRY_SECONDS)
    return response

"""Builds the ASGI application from the route table and the middleware."""

from functools import partial

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker.api.reference.pages import reference_routes
from stoker.api.routes import Handler, route_table
from stoker.api.server.middleware import (
    MATCHED_ROUTE,
    AccessMiddleware,
    MetricsMiddleware,
    RootPathMiddleware,
    error_response,
)
from stoker.api.server.origins import OriginCheck
from stoker.api.web.request_context import serve_in_context
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError
from stoker.engine.observe.metrics import Metrics


def build_app(service: Service, metrics: Metrics) -> ASGIApp:
    routes = route_table(metrics, service.options)
    origins = OriginCheck(service.options)
    handlers: dict[str, dict[str, Handler]] = {}  # by path, and then by method
    for route in routes + reference_routes(routes):
        handler = partial(_control, origins, route.handler) if route.is_control else route.handler
        handlers.setdefault(route.path, {})[route.method] = handler
    errors = (RequestError, EngineError, HTTPException, ClientDisconnect, Exception)
    app: ASGIApp = Starlette(
        routes=[_starlette_route(service, path, by_method) for path, by_method in handlers.items()],
        exception_handlers=dict.fromkeys(errors, error_response),
    )

    # Each layer wraps the one before it, so a request meets them from the last to the first.
    options = service.options
    app = AccessMiddleware(app, options)
    app = CORSMiddleware(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
    )
    app = MetricsMiddleware(app, metrics, known_paths=handlers)
    return RootPathMiddleware(app, options.root_path, known_paths=handlers)


async def _control(
    origins: OriginCheck, handler: Handler, service: Service, request: Request
) -> Response:
    """Guards a control route. `AccessMiddleware` has checked the API key already."""
    origins.check_control(request.headers)
    return await handler(service, request)


def _starlette_route(service: Service, path: str, by_method: dict[str, Handler]) -> routing.Route:
    async def endpoint(request: Request) -> Response:
        request.scope[MATCHED_ROUTE] = path
        handler = by_method["GET" if request.method == "HEAD" else request.method]
        if request.method == "POST":  # Only these may have a body, which needs the budgets.
            return await serve_in_context(service.admission, partial(handler, service, request))
        return await handler(service, request)

    return routing.Route(path, endpoint, methods=list(by_method))

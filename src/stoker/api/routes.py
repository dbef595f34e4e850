"""Lists every route with its handler. `reference/operations.py` describes each one for /docs."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from stoker.api import playground
from stoker.api.dialects.openai import chat, completions, info, sagemaker
from stoker.api.observe import routes as observe
from stoker.api.web.options import ServerOptions
from stoker.api.web.service import Service
from stoker.contract.pooling import POOLING_PATHS
from stoker.engine.observe.metrics import Metrics

Handler = Callable[[Service, Request], Awaitable[Response]]

# These need no API key. They run no model, and say nothing of any request's content.
OPEN_PATHS = (
    "/",
    "/health",
    "/ping",
    "/metrics",
    "/openapi.json",
    "/docs",
    "/docs/oauth2-redirect",
    "/redoc",
)


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    is_control: bool = False  # If so, no web page of another origin may call it.


def route_table(metrics: Metrics, options: ServerOptions) -> list[Route]:
    return _public_routes(metrics) + [
        route._replace(is_control=True) for route in _control_routes(options)
    ]


def _control_routes(options: ServerOptions) -> list[Route]:
    """Returns the control routes that were asked for. The others are not even imported."""
    routes: list[Route] = []
    if options.enable_control_routes:
        from stoker.api.control import routes as control
        from stoker.api.control import server_info, weight_routes

        routes += [
            Route("POST", "/sleep", control.sleep),
            Route("POST", "/wake_up", control.wake_up),
            Route("GET", "/is_sleeping", control.is_sleeping),
            Route("POST", "/pause", control.pause),
            Route("POST", "/resume", control.resume),
            Route("GET", "/is_paused", control.is_paused),
            Route("POST", "/abort_requests", control.abort_requests),
            Route("POST", "/reset_prefix_cache", control.reset_prefix_cache),
            Route("POST", "/reset_encoder_cache", control.reset_encoder_cache),
            Route("POST", "/reset_mm_cache", control.reset_mm_cache),
            Route("GET", "/server_info", server_info.server_info),
            Route("GET", "/get_world_size", weight_routes.get_world_size),
            Route("POST", "/init_weight_transfer_engine", weight_routes.init_transfer),
            Route("POST", "/shutdown_weight_transfer_engine", weight_routes.shut_down_transfer),
            Route("POST", "/start_weight_update", weight_routes.start_weight_update),
            Route("POST", "/update_weights", weight_routes.update_weights),
            Route("POST", "/finish_weight_update", weight_routes.finish_weight_update),
            Route("POST", "/update_weight_version", weight_routes.update_weight_version),
            Route("GET", "/weight_info", weight_routes.weight_info),
            Route("POST", "/collective_rpc", weight_routes.collective_rpc),
        ]
    if options.enable_control_routes or options.enable_lora_routes:
        from stoker.api.control import lora_routes as lora

        routes += [
            Route("POST", "/v1/load_lora_adapter", lora.load_adapter),
            Route("POST", "/v1/unload_lora_adapter", lora.unload_adapter),
            Route("POST", "/adapters", lora.load_for_sagemaker),
            Route("DELETE", "/adapters/{adapter_name}", lora.unload_for_sagemaker),
        ]
    return routes


async def _pool(path: str, service: Service, request: Request) -> Response:
    """The handlers are imported on first use, which spares a model that generates their cost."""
    from stoker.api.dialects.pooling.routes import handle

    return await handle(path, service, request)


class _OnFirstUse:
    """The module or object that has some handlers. It is not made until one of them is called."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._owner = cache(make)

    def handler(self, name: str) -> Handler:
        return lambda service, request: getattr(self._owner(), name)(service, request)


def _dialect(module: str) -> Any:
    return import_module(f"stoker.api.dialects.{module}")


def _public_routes(metrics: Metrics) -> list[Route]:
    responses = _OnFirstUse(lambda: _dialect("responses.routes").ResponsesRoutes())
    anthropic = _OnFirstUse(partial(_dialect, "anthropic.routes"))
    derender = _OnFirstUse(partial(_dialect, "tokens.derender"))
    generate = _OnFirstUse(partial(_dialect, "tokens.generate"))
    render = _OnFirstUse(partial(_dialect, "tokens.render"))
    scoring = _OnFirstUse(partial(_dialect, "tokens.scoring"))
    return [
        Route("POST", "/v1/chat/completions", chat.create_chat_completion),
        Route("POST", "/v1/chat/completions/batch", chat.create_chat_batch),
        Route("POST", "/v1/completions", completions.create_completion),
        Route("POST", "/v1/responses", responses.handler("create")),
        Route("POST", "/v1/responses/input_tokens", responses.handler("count_tokens")),
        Route("GET", "/v1/responses/{response_id}", responses.handler("retrieve")),
        Route(
            "GET", "/v1/responses/{response_id}/input_items", responses.handler("list_input_items")
        ),
        Route("DELETE", "/v1/responses/{response_id}", responses.handler("delete")),
        Route("POST", "/v1/responses/{response_id}/cancel", responses.handler("cancel")),
        Route("POST", "/v1/messages", anthropic.handler("create_message")),
        Route("POST", "/v1/messages/count_tokens", anthropic.handler("count_tokens")),
        *(Route("POST", path, partial(_pool, path)) for path in POOLING_PATHS),
        Route("GET", "/v1/models", info.list_models),
        Route("POST", "/tokenize", info.tokenize),
        Route("POST", "/detokenize", info.detokenize),
        Route("POST", "/v1/chat/completions/render", render.handler("render_chat")),
        Route("POST", "/v1/completions/render", render.handler("render_completions")),
        Route("POST", "/inference/v1/generate", generate.handler("generate")),
        Route("POST", "/v1/chat/completions/derender", derender.handler("derender_chat")),
        Route("POST", "/v1/completions/derender", derender.handler("derender_completions")),
        Route("POST", "/generative_scoring", scoring.handler("generative_scoring")),
        Route("POST", "/invocations", sagemaker.invocations),
        Route("GET", "/", playground.page),
        Route("GET", "/health", observe.health),
        Route("GET", "/ping", observe.health),
        Route("POST", "/ping", observe.health),
        Route("GET", "/load", observe.server_load),
        Route("GET", "/version", observe.version),
        Route("GET", "/metrics", partial(observe.scrape_metrics, metrics)),
        Route("POST", "/is_scaling_elastic_ep", observe.is_scaling),
        Route("POST", "/scale_elastic_ep", observe.scale),
    ]

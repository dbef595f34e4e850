"""The routes that orchestrators and routers call."""

import asyncio

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.web.http import convert, json_response, read_fields
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError
from stoker.contract.params import number
from stoker.contract.settings import version as installed_version
from stoker.engine.observe.metrics import Metrics

_SCALE_POLL_SECONDS = 0.05


class ScaleRequest(msgspec.Struct):
    new_data_parallel_size: int
    drain_timeout: int = 120


async def health(service: Service, request: Request) -> Response:
    return Response(status_code=503 if service.engine.failure else 200)


async def version(service: Service, request: Request) -> Response:
    return json_response({"version": installed_version()})


async def server_load(service: Service, request: Request) -> Response:
    # The choices of one request share one `notify` callback.
    requests = {choice.notify for choice in service.engine.live.values()}
    return json_response({"server_load": len(requests)})


async def scrape_metrics(metrics: Metrics, service: Service, request: Request) -> Response:
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def is_scaling(service: Service, request: Request) -> Response:
    return json_response({"is_scaling_elastic_ep": service.engine.fleet.resizing})


async def scale(service: Service, request: Request) -> Response:
    """Answers once the replicas have joined or left. Requests are served all the while."""
    body = convert(await read_fields(request), ScaleRequest)
    fleet = service.engine.fleet
    number("drain_timeout", body.drain_timeout, int, 1, 2**31)
    number("new_data_parallel_size", body.new_data_parallel_size, int, 1, fleet.most_replicas)
    service.engine.raise_if_failed()
    if fleet.resizing:
        raise RequestError("The server is being scaled already.", status=409)
    fleet.resize(body.new_data_parallel_size, body.drain_timeout)
    while fleet.resizing:
        await asyncio.sleep(_SCALE_POLL_SECONDS)
        service.engine.raise_if_failed()
    if fleet.resize_error:
        raise EngineError(f"{len(fleet.replicas)} replica(s) serve, since {fleet.resize_error}.")
    return json_response({"message": f"Scaled to {len(fleet.replicas)} data parallel engines"})

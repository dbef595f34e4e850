"""The routes that orchestrators and routers call."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.chat import Chat
from stoker.api.dialects.openai.completions import Completions
from stoker.api.web.http import convert, json_response, read_object
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError
from stoker.contract.params import number
from stoker.contract.settings import version as installed_version


class ScaleRequest(msgspec.Struct):
    new_data_parallel_size: int
    drain_timeout: int = 120


async def health(service: Service, http: Request) -> Response:
    return Response(status_code=503 if service.engine.failure else 200)


async def version(service: Service, http: Request) -> Response:
    return json_response({"version": installed_version()})


async def load(service: Service, http: Request) -> Response:
    # The choices of one request all notify the same job.
    requests = {choice.notify for choice in service.engine.live.values()}
    return json_response({"server_load": len(requests)})


async def invocations(service: Service, http: Request) -> Response:
    """SageMaker has one path for everything, so the body's shape picks the route."""
    fields = await read_object(http)
    return await (Chat if "messages" in fields else Completions)(service).answer(http, fields)


async def is_scaling(service: Service, http: Request) -> Response:
    return json_response({"is_scaling_elastic_ep": service.engine.fleet.resizing})


async def scale(service: Service, http: Request) -> Response:
    """Answers once the replicas have joined or left. Requests are served all the while."""
    body, fleet = convert(await read_object(http), ScaleRequest), service.engine.fleet
    number("drain_timeout", body.drain_timeout, int, 1, 2**31)
    number("new_data_parallel_size", body.new_data_parallel_size, int, 1, fleet.most_replicas)
    service.engine.raise_if_failed()
    if fleet.resizing:
        raise RequestError("The server is being scaled already.", status=409)
    fleet.resize(body.new_data_parallel_size, body.drain_timeout)
    while fleet.resizing:
        await asyncio.sleep(0.05)
        service.engine.raise_if_failed()
    if fleet.resize_error:
        raise EngineError(f"{len(fleet.replicas)} replica(s) serve, since {fleet.resize_error}.")
    return json_response({"message": f"Scaled to {len(fleet.replicas)} data parallel engines"})

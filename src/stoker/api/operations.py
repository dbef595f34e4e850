"""The routes that orchestrators and routers call."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.http import convert, json_response, read_object
from stoker.api.openai.chat import Chat
from stoker.api.openai.completions import Completions
from stoker.api.service import Service
from stoker.contract.errors import RequestError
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
    return json_response({"is_scaling_elastic_ep": False})


async def scale(service: Service, http: Request) -> Response:
    body = convert(await read_object(http), ScaleRequest)
    number("drain_timeout", body.drain_timeout, int, 1, 2**31)
    if body.new_data_parallel_size != 1:
        raise RequestError(
            "new_data_parallel_size must be 1: this server runs one engine.",
            "new_data_parallel_size",
        )
    return json_response({"message": "Already running 1 data parallel engine."})

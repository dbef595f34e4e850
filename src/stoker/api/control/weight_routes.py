"""The routes that update the model's weights, from a folder or by a trainer's broadcasts."""

from pathlib import Path
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.control.folders import allowed_folder
from stoker.api.control.inputs import read_optional_body, read_query
from stoker.api.web.http import convert, json_response, read_fields
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import RequestError
from stoker.engine.updates.rpc import WorkerMethods


class WorldSizeQuery(msgspec.Struct):
    include_dp: bool = True


class InitTransferRequest(msgspec.Struct):
    init_info: dict[str, Any]


class StartUpdateRequest(msgspec.Struct):
    is_checkpoint_format: bool = True


class FinishUpdateRequest(msgspec.Struct):
    weight_version: str | int | None = None


class UpdateWeightsRequest(FinishUpdateRequest):
    weight_dir: str | None = None
    update_info: dict[str, Any] | None = None


class NewVersionRequest(msgspec.Struct):
    new_version: str | int


class RpcRequest(msgspec.Struct):
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    timeout: float | None = None


async def get_world_size(service: Service, request: Request) -> Response:
    query = read_query(request, WorldSizeQuery)
    world_size = service.engine.updates.world_size(include_dp=query.include_dp)
    return json_response({"world_size": world_size})


async def init_transfer(service: Service, request: Request) -> Response:
    body = convert(await read_fields(request), InitTransferRequest)
    await service.engine.updates.init_group(body.init_info)
    return json_response({"message": "Weight transfer initialized"})


async def shut_down_transfer(service: Service, request: Request) -> Response:
    await service.engine.updates.close_group()
    return json_response({"message": "Weight transfer shut down"})


async def start_weight_update(service: Service, request: Request) -> Response:
    body = await read_optional_body(request, StartUpdateRequest)
    await _worker_methods(service).start_weight_update(body.is_checkpoint_format)
    return json_response({"message": "Weight update started"})


async def update_weights(service: Service, request: Request) -> Response:
    body = convert(await read_fields(request), UpdateWeightsRequest)
    if (body.weight_dir is None) == (body.update_info is None):
        raise RequestError("Give either weight_dir or update_info.", "update_info")
    if body.update_info is None:
        methods = _worker_methods(service)
        await methods.load_folder(body.weight_dir, "weight_dir", body.weight_version)
    else:
        await service.engine.updates.receive(body.update_info, body.weight_version)
    return json_response({"message": "Weights updated"})


async def finish_weight_update(service: Service, request: Request) -> Response:
    body = await read_optional_body(request, FinishUpdateRequest)
    await service.engine.updates.finish(body.weight_version)
    return json_response({"message": "Weight update finished"})


async def update_weight_version(service: Service, request: Request) -> Response:
    updates = service.engine.updates
    updates.set_version(convert(await read_fields(request), NewVersionRequest).new_version)
    return json_response({"success": True, "new_version": updates.version})


async def weight_info(service: Service, request: Request) -> Response:
    return json_response({"weight_version": service.engine.updates.version})


async def collective_rpc(service: Service, request: Request) -> Response:
    body = convert(await read_fields(request), RpcRequest)
    results = await _worker_methods(service).call(body.method, body.args, body.kwargs)
    return json_response({"results": results})


def _worker_methods(service: Service) -> WorkerMethods:
    async def open_folder(given: str, param: str) -> Path:
        return await run_on_thread(allowed_folder, service.options, given, param)

    return WorkerMethods(service.engine.updates, open_folder)

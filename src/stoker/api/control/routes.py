"""The routes that pause the engine, put it to sleep, abort requests and reset the cache."""

from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from stoker.api.control.inputs import read_optional_body, read_query
from stoker.api.web.http import json_response
from stoker.api.web.service import Service
from stoker.engine.control import PauseMode, WakeTag


class SleepQuery(msgspec.Struct):
    level: Annotated[int, msgspec.Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


class WakeQuery(msgspec.Struct):
    tags: list[WakeTag] = []


class PauseQuery(msgspec.Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True
    wait_for_inflight_requests: bool = False


class ResetQuery(msgspec.Struct):
    reset_running_requests: bool = False
    reset_external: bool = False


class AbortRequest(msgspec.Struct):
    request_ids: list[str] = []


async def sleep(service: Service, request: Request) -> Response:
    query = read_query(request, SleepQuery)
    await service.engine.control.sleep(query.level, query.mode)
    return json_response({"status": "sleeping", "level": query.level})


async def wake_up(service: Service, request: Request) -> Response:
    tags = request.query_params.getlist("tags") or None
    is_awake = await service.engine.control.wake_up(tags)
    return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})


async def is_sleeping(service: Service, request: Request) -> Response:
    return json_response({"is_sleeping": service.engine.control.is_sleeping})


async def pause(service: Service, request: Request) -> Response:
    query = read_query(request, PauseQuery)
    mode = "wait" if query.wait_for_inflight_requests else query.mode
    await service.engine.control.pause(mode, clear_cache=query.clear_cache)
    return json_response({"status": "paused"})


async def resume(service: Service, request: Request) -> Response:
    await service.engine.control.resume()
    return json_response({"status": "resumed"})


async def is_paused(service: Service, request: Request) -> Response:
    return json_response({"is_paused": service.engine.control.is_paused})


async def reset_prefix_cache(service: Service, request: Request) -> Response:
    query = read_query(request, ResetQuery)
    control = service.engine.control
    success = await control.reset_prefix_cache(reset_running_requests=query.reset_running_requests)
    return json_response({"success": success})


async def reset_encoder_cache(service: Service, request: Request) -> Response:
    await service.engine.control.reset_encoder_cache()
    return Response()


async def reset_mm_cache(service: Service, request: Request) -> Response:
    """The front keeps no processed image from one request to the next, so this has no work."""
    return Response()


async def abort_requests(service: Service, request: Request) -> Response:
    wanted = set((await read_optional_body(request, AbortRequest)).request_ids)
    engine = service.engine
    states = [
        state for state in engine.live.values() if not wanted or not wanted.isdisjoint(state.names)
    ]
    engine.control.abort(states)
    # The choices of one request share one `notify` callback.
    return json_response({"status": "aborted", "aborted": len({state.notify for state in states})})

"""Receives a request's body, within limits on its size, its speed and the server's memory."""

import asyncio
import contextlib
import time

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from stoker.api.web.json_parser import estimate_parsed_bytes
from stoker.api.web.request_context import RequestContext, current_context
from stoker.contract.errors import RequestError

MAX_BODY_BYTES = 64 << 20
FREE_BODY_BYTES = 64 << 10  # These need no budget, since the connection's buffer is as large.
LARGE_BODY_BYTES = 2 << 20  # A larger body, or one of unknown size, uses the large bodies' budget.

STALL_SECONDS = 30  # An upload that is silent for this long gets a 408.
CONTENDED_STALL_SECONDS = 5  # This replaces that while other bodies wait for memory.
MIN_BYTES_PER_SECOND = 8 << 10  # An upload must average this once `STALL_SECONDS` have passed.
_POLL_SECONDS = 0.5  # between checks of a silent upload's deadline


async def read_body(request: Request) -> bytearray:
    """Returns the whole body. From then on the request is preparing, and counts as load.

    While the budget is full nothing is read, so TCP holds the client back.
    """
    context = current_context()
    declared_bytes = int(request.headers.get("content-length", 0))
    if 0 < declared_bytes <= LARGE_BODY_BYTES:
        context.use_small_body_budget()

    data = bytearray()
    parsed_bytes = 0  # an estimate of what preparing the body will take
    seconds_waited = 0.0  # for the client, and not for the budget
    has_more = True
    while has_more:
        seconds_left = STALL_SECONDS + len(data) / MIN_BYTES_PER_SECOND - seconds_waited
        began = time.monotonic()
        message = await _receive(request, context, timeout=min(seconds_left, STALL_SECONDS))
        seconds_waited += time.monotonic() - began
        part = message.get("body", b"")
        has_more = message.get("more_body", False)
        if max(declared_bytes, len(data) + len(part)) > MAX_BODY_BYTES:
            raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", status=413)
        if len(data) + len(part) > FREE_BODY_BYTES:
            await context.reserve_body_bytes(len(part))
            parsed_bytes += estimate_parsed_bytes(part)
        data += part

    context.begin_preparing(request)
    if parsed_bytes:
        await context.reserve_body_bytes(parsed_bytes)
    return data


async def count_as_body(parsed_bytes: int) -> None:
    """Reserves memory for stored input that the request uses as if it had uploaded it."""
    if parsed_bytes > FREE_BODY_BYTES:
        await current_context().reserve_body_bytes(parsed_bytes)


async def _receive(request: Request, context: RequestContext, timeout: float) -> Message:
    """Returns the next part of the body, or raises a 408 after `timeout` seconds.

    The timeout is negative if the upload is too slow on average. Then only a last part is accepted.
    """
    began = time.monotonic()
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):
                message = await request.receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            if timeout > 0 or not message.get("more_body"):
                return message
        if context.blocks_other_bodies:
            timeout = min(timeout, CONTENDED_STALL_SECONDS)
        if time.monotonic() - began > timeout:
            raise RequestError("The body stopped arriving, or came too slowly.", status=408)

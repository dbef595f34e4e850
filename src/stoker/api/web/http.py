"""Reading request bodies, and writing JSON, event streams and errors."""

import re
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from stoker.api.web.bodies import parse_object
from stoker.api.web.intake import current_visit, prepare
from stoker.api.web.lazy_json import Part, encode_parts, written
from stoker.contract.errors import EngineError, RequestError

KEEP_ALIVE_SECONDS = 4  # of silence, after which a stream says that it is alive
_SMALL_BODY_BYTES = 1 << 14  # parsed sooner than a thread could be asked to
_ERROR_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
}

Json = dict[str, Any]
T = TypeVar("T")


async def read_object(request: Request) -> dict[str, Any]:
    """The body's JSON object, without its nulls. From here on the request counts as load."""
    body = await current_visit().read_body(request)
    if len(body) < _SMALL_BODY_BYTES:
        return parse_object(body)
    return await prepare(parse_object, body)


def convert(fields: dict[str, Any], schema: type[T]) -> T:
    """As lenient as vLLM: 5.0 and "5" are whole numbers, and 0 is false."""
    try:
        return msgspec.convert(fields, schema, strict=False)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        field = re.search(r"at `(\w+)[^`]*`$", message) or re.search(r"field `(\w+)`$", message)
        raise RequestError(f"Invalid request: {message[-300:]}", field and field[1]) from None


def json_response(content: Any, status: int = 200) -> Response:
    """Content that holds a `LazyList` is written in pieces, as the client takes them."""
    parts = encode_parts(content)
    if len(parts) == 1:
        return Response(parts[0], status, media_type="application/json")
    return StreamingResponse(written(parts), status, media_type="application/json")


def describe(error: Exception) -> tuple[str, int]:
    """What the client may be told, and the HTTP status."""
    if isinstance(error, RequestError):
        return str(error), error.status
    return str(error) if isinstance(error, EngineError) else "Internal error.", 500


def error_body(error: Exception) -> tuple[Json, int]:
    """OpenAI's error object, and the HTTP status."""
    (message, status), param = describe(error), getattr(error, "param", None)
    kind = _ERROR_TYPES.get(status, "BadRequestError")
    if param in ("response_id", "previous_response_id"):
        kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}, status


def event_stream(
    batches: AsyncIterator[list[Json]], *, last: bytes = b"", keep_alive: Json | None = None
) -> Response:
    """Server-sent events, each named by its `type` if it has one. A batch shares a write.

    An empty batch is a chance to break a silence, with `keep_alive` or else a comment.
    """

    def encode(event: Json) -> list[Part]:
        name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
        return [name + b"data: ", *encode_parts(event), b"\n\n"]

    async def lines() -> AsyncIterator[bytes]:
        filler: list[Part] = [b": keep-alive\n\n"] if keep_alive is None else encode(keep_alive)
        spoke, lead = time.monotonic(), list[Part]()
        try:
            async for events in batches:
                if events or time.monotonic() - spoke >= KEEP_ALIVE_SECONDS:
                    spoke = time.monotonic()
                    parts = [part for event in events for part in encode(event)]
                    async for data in written(lead + parts if events else filler):
                        yield data
                    # `vllm bench` strips each read, so it takes what follows a lone comment for
                    # more of the comment. One that shares a write with the events ends it.
                    lead = [] if events or keep_alive else filler
        except ClientDisconnect:
            return
        if last:
            yield b"data: %s\n\n" % last

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)

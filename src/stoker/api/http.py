"""Reading request bodies, and writing JSON, event streams and errors."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from stoker.contract.errors import EngineError, RequestError

MAX_BODY_BYTES = 64 << 20
MAX_DEPTH = 100  # of a body's lists and objects
KEEP_ALIVE_SECONDS = 4  # of silence, after which a stream says that it is alive
_SMALL_BODY_BYTES = 1 << 14  # parsed sooner than a thread could be asked to

Json = dict[str, Any]
T = TypeVar("T")


async def read_object(request: Request) -> dict[str, Any]:
    """The body's JSON object, without its nulls, since null means unset."""
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    async for part in request.stream():
        body += part
        if max(declared, len(body)) > MAX_BODY_BYTES:
            raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", status=413)
    return (
        _object(body) if len(body) < _SMALL_BODY_BYTES else await asyncio.to_thread(_object, body)
    )


def _object(body: bytearray) -> Json:
    try:
        level = [content := _parse(body)]
        for _ in range(MAX_DEPTH + 1):
            containers = [each for each in level if type(each) in (dict, list)]
            level = [v for c in containers for v in (c.values() if type(c) is dict else c)]
            if not containers:
                break
        else:
            raise RecursionError
    except RecursionError:
        raise RequestError(f"The body's JSON is nested over {MAX_DEPTH} deep.", "body") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200]}", "body") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.", "body")
    return {name: value for name, value in content.items() if value is not None}


def _parse(body: bytearray) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        # The standard parser also takes a BOM, NaN and half a surrogate pair, which is what a
        # client leaves when it cuts a string inside an emoji. That half becomes U+FFFD. NaN goes
        # on to the check of its own field, whose error can name it.
        text = json.dumps(json.loads(body), ensure_ascii=False)
        return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", text))


def convert(fields: dict[str, Any], schema: type[T]) -> T:
    """As lenient as vLLM: 5.0 and "5" are whole numbers, and 0 is false."""
    try:
        return msgspec.convert(fields, schema, strict=False)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        field = re.search(r"at `(\w+)[^`]*`$", message) or re.search(r"field `(\w+)`$", message)
        raise RequestError(f"Invalid request: {message[-300:]}", field and field[1]) from None


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def describe(error: Exception) -> tuple[str, int]:
    """What the client may be told, and the HTTP status."""
    if isinstance(error, RequestError):
        return str(error), error.status
    return str(error) if isinstance(error, EngineError) else "Internal error.", 500


def error_body(error: Exception) -> tuple[Json, int]:
    """OpenAI's error object, and the HTTP status."""
    (message, status), param = describe(error), getattr(error, "param", None)
    kinds = {401: "AuthenticationError", 404: "NotFoundError", 500: "InternalServerError"}
    kind = (kinds | {429: "RateLimitError"}).get(status, "BadRequestError")
    if param in ("response_id", "previous_response_id"):
        kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}, status


def event_stream(
    batches: AsyncIterator[list[Json]], *, last: bytes = b"", keep_alive: Json | None = None
) -> Response:
    """Server-sent events, each named by its `type` if it has one. A batch shares a write.

    An empty batch is a chance to break a silence, with `keep_alive` or else a comment.
    """

    def encode(event: Json) -> bytes:
        name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
        return b"%sdata: %s\n\n" % (name, msgspec.json.encode(event))

    async def lines() -> AsyncIterator[bytes]:
        filler = b": keep-alive\n\n" if keep_alive is None else encode(keep_alive)
        spoke, lead = time.monotonic(), b""
        try:
            async for events in batches:
                if events or time.monotonic() - spoke >= KEEP_ALIVE_SECONDS:
                    spoke = time.monotonic()
                    yield lead + b"".join(map(encode, events)) if events else filler
                    # `vllm bench` strips each read, so it takes what follows a lone comment for
                    # more of the comment. One that shares a write with the events ends it.
                    lead = b"" if events or keep_alive else filler
        except ClientDisconnect:
            return
        if last:
            yield b"data: %s\n\n" % last

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)

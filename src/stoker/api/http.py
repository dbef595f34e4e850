"""Reading request bodies, and writing JSON, event streams and errors."""

import json
import re
from collections.abc import AsyncIterator
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from stoker.contract.errors import EngineError, RequestError

MAX_BODY_BYTES = 32 << 20

T = TypeVar("T")


async def read_object(request: Request) -> dict[str, Any]:
    """The body's JSON object, without its nulls, since null means unset."""
    body = bytearray()
    declared = int(request.headers.get("content-length", 0))
    async for part in request.stream():
        body += part
        if max(declared, len(body)) > MAX_BODY_BYTES:
            raise RequestError(f"The body is over the limit of {MAX_BODY_BYTES} bytes.", status=413)
    try:
        content = _parse(body)
    except RecursionError:
        raise RequestError("The body's JSON is nested too deeply.", "body") from None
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


def error_body(error: Exception) -> tuple[dict[str, Any], int]:
    """OpenAI's error object, and the HTTP status."""
    status, param, kind = 500, None, "InternalServerError"
    message = str(error) if isinstance(error, RequestError | EngineError) else "Internal error."
    if isinstance(error, RequestError):
        status, param = error.status, error.param
        kind = "NotFoundError" if status == 404 else "BadRequestError"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}, status


def event_stream(batches: AsyncIterator[list[Any]]) -> Response:
    """Server-sent events. The events of one batch share a write."""

    def encode(event: Any) -> bytes:
        return b"data: " + msgspec.json.encode(event) + b"\n\n"

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for events in batches:
                if events:
                    yield b"".join(map(encode, events))
        except ClientDisconnect:
            return
        except EngineError as error:
            yield encode(error_body(error)[0])
        yield b"data: [DONE]\n\n"

    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)

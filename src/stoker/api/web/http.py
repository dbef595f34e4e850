"""Reads a request's JSON fields, checks them against a struct, and writes a JSON response."""

import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from stoker.api.web.json_parser import parse_object
from stoker.api.web.lazy_json import encode_parts, stream_parts
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.upload import read_body
from stoker.contract.errors import RequestError

_INLINE_PARSE_BYTES = 1 << 14  # Parsing a smaller body takes less than handing it to a thread.

Json = dict[str, Any]
T = TypeVar("T")


async def read_fields(request: Request) -> Json:
    """Returns the body's JSON object, without the fields that are null."""
    data = await read_body(request)
    if len(data) < _INLINE_PARSE_BYTES:
        return parse_object(data)
    return await run_on_thread(parse_object, data)


def convert(fields: Json, schema: type[T]) -> T:
    """Returns the fields as a struct, or raises a 400 that names the field at fault.

    It is as lenient as vLLM: 5.0 and "5" are whole numbers, and 0 is false.
    """
    try:
        return msgspec.convert(fields, schema, strict=False)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        # msgspec ends its message with the path of a wrong value, or the name of a missing field.
        found = re.search(r"at `(\w+)[^`]*`$", message) or re.search(r"field `(\w+)`$", message)
        param = found[1] if found else None
        raise RequestError(f"Invalid request: {message[-300:]}", param) from None


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def json_response(content: Any, status: int = 200) -> Response:
    """Returns the content as JSON, which is streamed if it holds a `LazyList`."""
    parts = encode_parts(content)
    if len(parts) == 1:
        return Response(parts[0], status, media_type="application/json")
    return StreamingResponse(stream_parts(parts), status, media_type="application/json")

"""Reads a control route's query, and a body that vLLM's clients may leave out."""

from typing import TypeVar

from starlette.requests import Request

from stoker.api.web.http import convert
from stoker.api.web.json_parser import parse_object
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.upload import read_body

T = TypeVar("T")

# FastAPI reads these words as booleans too, in any letter case.
_SWITCH_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def read_query(request: Request, schema: type[T]) -> T:
    values = {name: value.lower() for name, value in request.query_params.items()}
    return convert({name: _SWITCH_WORDS.get(each, each) for name, each in values.items()}, schema)


async def read_optional_body(request: Request, schema: type[T]) -> T:
    data = await read_body(request)
    return convert(await run_on_thread(parse_object, data) if data else {}, schema)

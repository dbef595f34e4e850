"""Gathers a request's whole conversation: that of the previous response, and then its own input."""

import asyncio
from typing import NamedTuple

import msgspec

from stoker.api.dialects.responses.items import ReferenceResolver
from stoker.api.dialects.responses.registry import ResponseRegistry
from stoker.api.dialects.responses.request import ResponsesRequest
from stoker.api.web.http import Json
from stoker.api.web.upload import count_as_body
from stoker.contract.errors import RequestError

_ITEMS_PER_TURN = 1024  # resolved in one turn of the event loop, which alone may use the store
_PARSED_BYTES_PER_BYTE = 4  # about what a stored item takes once it is parsed and rendered


class History(NamedTuple):
    """A conversation's items. The earlier ones stay encoded until a thread needs them."""

    earlier: list[bytes]  # the JSON of the previous response's input
    later: list[Json]  # that response's output, and then this request's input

    def items(self) -> list[Json]:
        return [*map(msgspec.json.decode, self.earlier), *self.later]

    def encoded_items(self) -> list[bytes]:
        return [*self.earlier, *map(msgspec.json.encode, self.later)]


async def gather_history(registry: ResponseRegistry, body: ResponsesRequest) -> History:
    """Follows `previous_response_id`, and resolves the references in `input`."""
    earlier: list[bytes] = []
    later: list[Json] = []
    if previous_id := body.previous_response_id:
        if registry.is_running(previous_id):
            raise RequestError("The previous response has not ended.", "previous_response_id")
        later += registry.get(previous_id, "previous_response_id").response["output"]
        earlier = registry.input_items(previous_id)
        await count_as_body(_PARSED_BYTES_PER_BYTE * sum(map(len, earlier)))
    references = ReferenceResolver(
        inputs=lambda response_id: registry.input_items(response_id, "input"),
        outputs=lambda response_id: registry.get(response_id, "input").response["output"],
    )
    for count, item in enumerate(body.items, start=1):
        later.append(references.resolve(item))
        if count % _ITEMS_PER_TURN == 0:
            await asyncio.sleep(0)
    return History(earlier, later)

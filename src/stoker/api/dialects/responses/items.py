"""The items of stored responses, as `input_items` lists them and `item_reference` finds them.

An id that is made here names the item's response and its place: `msg_KEY_2` is the third item of
the output of `resp_KEY`, and `msg_KEY_in2` is the third of its input.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache

import msgspec

from stoker.api.web.http import Json
from stoker.api.web.intake import MAX_BODY_BYTES
from stoker.contract.errors import RequestError, short_repr

MAX_PAGE_LENGTH = 100  # items
_ITEM_ID = re.compile(r"[a-z]+_(?P<key>.+)_(?P<is_input>in)?(?P<place>0|[1-9][0-9]{0,8})")


class References:
    """Resolves the references of one request.

    A short reference can stand for a long item, so together they may stand for no more than a body.
    """

    def __init__(
        self, inputs: Callable[[str], list[bytes]], outputs: Callable[[str], list[Json]]
    ) -> None:
        """Each function takes a response's id."""
        self._inputs = cache(inputs)
        self._outputs = cache(lambda name: list(map(msgspec.json.encode, outputs(name))))
        self._room = MAX_BODY_BYTES

    def resolve(self, item: Json) -> Json:
        """An item that is no reference is returned as it is."""
        if item.get("type") != "item_reference" and {*item} - {"type"} != {"id"}:
            return item
        data = self._find(str(item.get("id")))
        self._room -= len(data)
        if self._room < 0:
            raise RequestError(
                f"The items that input refers to are over the limit of {MAX_BODY_BYTES} bytes.",
                "input",
                status=413,
            )
        return msgspec.json.decode(data, type=Json)

    def _find(self, item_id: str) -> bytes:
        if parts := _ITEM_ID.fullmatch(item_id):
            items = (self._inputs if parts["is_input"] else self._outputs)(f"resp_{parts['key']}")
            if int(parts["place"]) < len(items):
                return items[int(parts["place"])]
        raise RequestError(f"There is no item {short_repr(item_id, 100)}.", "input", status=404)


def listed_items(response_id: str, encoded: list[bytes]) -> list[Json]:
    """The items with the fields that a request may leave out and a reply may not, such as ids."""
    key, seen, items = response_id.removeprefix("resp_"), set(), []
    for place, data in enumerate(encoded):
        given = msgspec.json.decode(data)
        item = _completed({name: value for name, value in given.items() if value is not None})
        if not isinstance(item.get("id"), str) or item["id"] in seen:
            item["id"] = f"{'msg' if item['type'] == 'message' else 'item'}_{key}_in{place}"
        seen.add(item["id"])
        items.append(item)
    return items


def page(items: list[Json], query: Mapping[str, str]) -> Json:
    """The part of the list that `order`, `after` and `limit` ask for."""
    order, limit = query.get("order", "desc"), query.get("limit", "20")
    if order not in ("asc", "desc"):
        raise RequestError("order must be asc or desc.", "order")
    if not (re.fullmatch("[0-9]{1,3}", limit) and 1 <= int(limit) <= MAX_PAGE_LENGTH):
        raise RequestError(f"limit must be a whole number from 1 to {MAX_PAGE_LENGTH}.", "limit")
    if order == "desc":
        items = items[::-1]
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise RequestError(f"There is no item {short_repr(after, 100)}.", "after", status=404)
        items = items[ids.index(after) + 1 :]
    data = items[: int(limit)]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(items) > len(data),
    }


def _completed(item: Json) -> Json:
    item = {"status": "completed"} | item | {"type": item.get("type") or "message"}
    if item["type"] == "reasoning":
        return {"summary": []} | item
    if item["type"] != "message":
        return item
    content = item.get("content") or []
    parts = content if isinstance(content, list) else [content]
    return item | {"content": [_completed_part(part, item.get("role")) for part in parts]}


def _completed_part(part: object, role: object) -> object:
    match part:
        case str(text):
            return _completed_part({"type": "text", "text": text}, role)
        case {"type": "text" | "input_text" | "output_text", **rest} if role == "assistant":
            return {"type": "output_text", "annotations": [], "logprobs": []} | rest
        case {"type": "text" | "input_text" | "output_text", **rest}:
            return {"type": "input_text"} | rest
        case {"type": "input_image", **rest}:
            return {"type": "input_image", "detail": "auto"} | rest
    return part

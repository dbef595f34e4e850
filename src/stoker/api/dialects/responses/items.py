"""The items of stored responses, as `input_items` lists them and `item_reference` finds them.

An id that is made here names the item's response and its index: `msg_KEY_2` is the third item of
the output of `resp_KEY`, and `msg_KEY_in2` is the third of its input.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache

import msgspec

from stoker.api.web.http import Json, without_nulls
from stoker.api.web.upload import MAX_BODY_BYTES
from stoker.contract.errors import RequestError, short_repr

MAX_PAGE_LENGTH = 100  # items
_ITEM_ID = re.compile(r"[a-z]+_(?P<key>.+)_(?P<is_input>in)?(?P<position>0|[1-9][0-9]{0,8})")


class ReferenceResolver:
    """Replaces the `item_reference` items of one request by the stored items that they name.

    A short reference can stand for a long item, so the items together may be no larger than a body.
    """

    def __init__(
        self, inputs: Callable[[str], list[bytes]], outputs: Callable[[str], list[Json]]
    ) -> None:
        """Given a response's id, `inputs` returns its encoded input, and `outputs` its output."""
        self._inputs = cache(inputs)

        def encoded_outputs(response_id: str) -> list[bytes]:
            return [msgspec.json.encode(item) for item in outputs(response_id)]

        self._outputs = cache(encoded_outputs)
        self._bytes_left = MAX_BODY_BYTES

    def resolve(self, item: Json) -> Json:
        """Returns the item that a reference names, and any other item as it is."""
        has_only_id = item.keys() - {"type"} == {"id"}
        if item.get("type") != "item_reference" and not has_only_id:
            return item
        data = self._find(str(item.get("id")))
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise RequestError(
                f"The items that input refers to are over the limit of {MAX_BODY_BYTES} bytes.",
                "input",
                status=413,
            )
        return msgspec.json.decode(data, type=Json)

    def _find(self, item_id: str) -> bytes:
        if parts := _ITEM_ID.fullmatch(item_id):
            response_id = f"resp_{parts['key']}"
            items = self._inputs(response_id) if parts["is_input"] else self._outputs(response_id)
            position = int(parts["position"])
            if position < len(items):
                return items[position]
        raise RequestError(f"There is no item {short_repr(item_id, 100)}.", "input", status=404)


def items_for_listing(response_id: str, encoded: list[bytes]) -> list[Json]:
    """Returns the items with the fields that only a request may omit, such as ids."""
    key = response_id.removeprefix("resp_")
    seen_ids = set()
    items = []
    for position, data in enumerate(encoded):
        item = _with_defaults(without_nulls(msgspec.json.decode(data)))
        if not isinstance(item.get("id"), str) or item["id"] in seen_ids:
            prefix = "msg" if item["type"] == "message" else "item"
            item["id"] = f"{prefix}_{key}_in{position}"
        seen_ids.add(item["id"])
        items.append(item)
    return items


def paginate(items: list[Json], query: Mapping[str, str]) -> Json:
    """Returns the part of the list that `order`, `after` and `limit` ask for."""
    order = query.get("order", "desc")
    limit = query.get("limit", "20")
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


def _with_defaults(item: Json) -> Json:
    item = {"status": "completed"} | item | {"type": item.get("type") or "message"}
    if item["type"] == "reasoning":
        return {"summary": []} | item
    if item["type"] != "message":
        return item
    content = item.get("content") or []
    parts = content if isinstance(content, list) else [content]
    return item | {"content": [_part_with_defaults(part, item.get("role")) for part in parts]}


def _part_with_defaults(part: object, role: object) -> object:
    match part:
        case str(text):
            return _part_with_defaults({"type": "text", "text": text}, role)
        case {"type": "text" | "input_text" | "output_text", **rest} if role == "assistant":
            return {"type": "output_text", "annotations": [], "logprobs": []} | rest
        case {"type": "text" | "input_text" | "output_text", **rest}:
            return {"type": "input_text"} | rest
        case {"type": "input_image", **rest}:
            return {"type": "input_image", "detail": "auto"} | rest
    return part

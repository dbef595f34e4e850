"""Finished responses, kept in memory until newer ones need the room.

A response keeps its whole conversation, so that it outlives the responses before it. Conversations
that begin alike share those items, whether a client chains them by `previous_response_id` or sends
them again. So a conversation takes room in proportion to its length.
"""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr

MAX_STORED_BYTES = 256 << 20
_ENTRY_BYTES = 256  # what Python needs to hold an item or a record, beside its JSON


class Record(msgspec.Struct):
    response: Json
    events: list[Json] = []  # kept only for a background response, whose stream can be rejoined


class _Link:
    """One item of a conversation, in a tree whose paths are the conversations."""

    __slots__ = ("holders", "item", "previous")

    def __init__(self, previous: "_Link | None", item: bytes) -> None:
        self.previous = previous
        self.item = item
        self.holders = 0  # the links that follow it, and the records whose input ends in it


class _Stored(NamedTuple):
    record: bytes
    last_item: _Link | None


class Store:
    """All is held as JSON, so the bound is on real memory. The least recently used record goes."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self.used = 0  # bytes
        self._capacity = capacity
        self._records: OrderedDict[str, _Stored] = OrderedDict()
        self._links: dict[tuple[_Link | None, bytes], _Link] = {}

    def put(self, record: Record, items: list[bytes]) -> None:
        """`items` has the JSON of each item of its input, earlier responses included."""
        name, data = record.response["id"], msgspec.json.encode(record)
        self.discard(name)
        if _size(data) + sum(map(_size, items)) > self._capacity:
            return
        last = None
        for item in items:
            last = self._links.get((last, item)) or self._add_link(last, item)
        if last:
            last.holders += 1
        self._records[name] = _Stored(data, last)
        self.used += _size(data)
        while self.used > self._capacity:
            self.discard(next(iter(self._records)))

    def get(self, name: str, param: str = "response_id") -> Record:
        return msgspec.json.decode(self._use(name, param).record, type=Record)

    def items(self, name: str, param: str = "response_id") -> list[bytes]:
        """The JSON of each item of a response's input, the oldest first."""
        items, link = [], self._use(name, param).last_item
        while link:
            items.append(link.item)
            link = link.previous
        return items[::-1]

    def discard(self, name: str) -> None:
        if (stored := self._records.pop(name, None)) is None:
            return
        self.used -= _size(stored.record)
        link = stored.last_item
        while link:
            link.holders -= 1
            if link.holders:
                break
            del self._links[link.previous, link.item]
            self.used -= _size(link.item)
            link = link.previous

    def _add_link(self, previous: _Link | None, item: bytes) -> _Link:
        link = self._links[previous, item] = _Link(previous, item)
        self.used += _size(item)
        if previous:
            previous.holders += 1
        return link

    def _use(self, name: str, param: str) -> _Stored:
        if name not in self._records:
            raise RequestError(
                f"Response with id {short_repr(name, 100)} not found. It was not stored, or newer ones "
                "have taken its place.",
                param,
                status=404,
            )
        self._records.move_to_end(name)
        return self._records[name]


def _size(data: bytes) -> int:
    return len(data) + _ENTRY_BYTES

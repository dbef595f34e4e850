"""Keeps finished responses in memory, until newer ones need the room.

A response keeps its whole conversation, so that it outlives the responses before it. Conversations
that begin alike share those items, whether a client chains them by `previous_response_id` or sends
them again. So a conversation takes memory in proportion to its length.
"""

from collections import OrderedDict
from typing import NamedTuple

import msgspec

from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr

MAX_STORED_BYTES = 256 << 20
_ENTRY_BYTES = 256  # what Python needs to hold an item or a response, beside its JSON


class StoredResponse(msgspec.Struct):
    response: Json
    events: list[Json] = []  # kept only for a background response, whose stream can be rejoined


class _Node:
    """One item of a conversation, in a tree whose paths are the conversations."""

    __slots__ = ("item", "num_references", "previous")

    def __init__(self, previous: "_Node | None", item: bytes) -> None:
        self.previous = previous
        self.item = item
        self.num_references = 0  # the nodes that follow it, and the entries that end in it


class _Entry(NamedTuple):
    encoded: bytes  # a `StoredResponse` as JSON
    last_item: _Node | None


class ResponseStore:
    """An LRU cache of responses. It holds them as JSON, so that its bound is on real memory."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self.used_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        # A node is found by its predecessor and its item, which is how conversations share it.
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}

    def put(self, stored: StoredResponse, items: list[bytes]) -> None:
        """Stores a response, unless it is too large. `items` has its whole input, each as JSON."""
        response_id = stored.response["id"]
        data = msgspec.json.encode(stored)
        self.discard(response_id)
        if _bytes_held(data) + sum(map(_bytes_held, items)) > self._max_bytes:
            return
        last = None
        for item in items:
            last = self._nodes.get((last, item)) or self._add_node(last, item)
        if last:
            last.num_references += 1
        self._entries[response_id] = _Entry(data, last)
        self.used_bytes += _bytes_held(data)
        while self.used_bytes > self._max_bytes:
            self.discard(next(iter(self._entries)))

    def get(self, response_id: str, param: str = "response_id") -> StoredResponse:
        """Returns the response, or raises a 404 that names `param`."""
        return msgspec.json.decode(self._touch(response_id, param).encoded, type=StoredResponse)

    def items(self, response_id: str, param: str = "response_id") -> list[bytes]:
        """Returns the JSON of each item of a response's input, the oldest first."""
        items = []
        node = self._touch(response_id, param).last_item
        while node:
            items.append(node.item)
            node = node.previous
        return items[::-1]

    def discard(self, response_id: str) -> None:
        if (entry := self._entries.pop(response_id, None)) is None:
            return
        self.used_bytes -= _bytes_held(entry.encoded)
        node = entry.last_item
        while node:
            node.num_references -= 1
            if node.num_references:
                break
            del self._nodes[node.previous, node.item]
            self.used_bytes -= _bytes_held(node.item)
            node = node.previous

    def _add_node(self, previous: _Node | None, item: bytes) -> _Node:
        node = self._nodes[previous, item] = _Node(previous, item)
        self.used_bytes += _bytes_held(item)
        if previous:
            previous.num_references += 1
        return node

    def _touch(self, response_id: str, param: str) -> _Entry:
        """Returns the entry, and marks it as the most recently used."""
        if response_id not in self._entries:
            raise RequestError(
                f"Response with id {short_repr(response_id, 100)} not found. It was not stored, or "
                "newer ones have taken its place.",
                param,
                status=404,
            )
        self._entries.move_to_end(response_id)
        return self._entries[response_id]


def _bytes_held(data: bytes) -> int:
    return len(data) + _ENTRY_BYTES

"""Finished responses, kept in memory until newer ones need the room."""

from collections import OrderedDict

import msgspec

from stoker.api.http import Json
from stoker.contract.errors import RequestError, brief

MAX_STORED_BYTES = 256 << 20


class Record(msgspec.Struct):
    response: Json
    items: list[Json]  # all of its input, earlier responses included, so it outlives them
    events: list[Json] = []  # kept only for a background response, whose stream can be rejoined


class Store:
    """Records are held encoded, so the bound is on real memory. The least recently used goes."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self._room = capacity
        self._capacity = capacity
        self._records: OrderedDict[str, bytes] = OrderedDict()

    def put(self, record: Record) -> None:
        name, data = record.response["id"], msgspec.json.encode(record)
        self.discard(name)
        if len(data) > self._capacity:
            return
        self._records[name] = data
        self._room -= len(data)
        while self._room < 0:
            self.discard(next(iter(self._records)))

    def get(self, name: str, param: str = "response_id") -> Record:
        if name not in self._records:
            raise RequestError(
                f"Response with id {brief(name, 100)} not found. It was not stored, or newer ones "
                "have taken its place.",
                param,
                status=404,
            )
        self._records.move_to_end(name)
        return msgspec.json.decode(self._records[name], type=Record)

    def discard(self, name: str) -> None:
        self._room += len(self._records.pop(name, b""))

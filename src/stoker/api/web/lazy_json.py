"""JSON whose long lists are made and encoded a slice at a time, off the event loop.

The tables of a long prompt's log-probabilities come to hundreds of megabytes as Python objects.
This way a reply holds one slice of them, and makes the next when its client has taken that.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec

SLICE_VALUES = 1 << 12  # about how many numbers and strings are made at once
SHORT_VALUES = 1 << 9  # a list of no more is made at once

_PLACE = b"\0"  # stands for a list in encoded JSON, which otherwise never holds this byte


class LazyList:
    """`make` returns the items of a slice. It is called on a thread."""

    def __init__(
        self, length: int, make: Callable[[slice], Sequence[Any]], step: int, *, repeated: bool
    ) -> None:
        self._length, self._make, self._step = length, make, step
        self._repeated = repeated
        self._compressed: dict[int, bytes] = {}  # the slices of a repeated list, by their start

    def starts(self) -> range:
        return range(0, self._length, self._step)

    def encoded(self, start: int) -> bytes:
        """The JSON of one slice, with the bracket or comma before it and any bracket after it."""
        if start in self._compressed:
            return zlib.decompress(self._compressed[start])
        stop = min(start + self._step, self._length)
        items = msgspec.json.encode(self._make(slice(start, stop)))[1:-1]
        data = (b"," if start else b"[") + items + (b"]" if stop == self._length else b"")
        if self._repeated:
            self._compressed[start] = zlib.compress(data, 1)
        return data


Part = bytes | LazyList


def long_list(
    length: int, make: Callable[[slice], Sequence[Any]], width: int = 1, *, repeated: bool = False
) -> Any:
    """A list for `json_response` or `event_stream`, which is lazy unless it is short.

    `width` is about how many values an item holds. A list that is `repeated` in a reply is made
    only once.
    """
    if length * width <= SHORT_VALUES:
        return make(slice(0, length))
    return LazyList(length, make, max(1, SLICE_VALUES // width), repeated=repeated)


def id_list(tokens: list[int]) -> Any:
    """Token ids, which encode far faster than other values."""
    step = 16 * SLICE_VALUES
    if len(tokens) <= SLICE_VALUES:
        return tokens
    return LazyList(len(tokens), tokens.__getitem__, step, repeated=False)


def encode_parts(content: Any) -> list[Part]:
    """The content's JSON, with each lazy list left in its place."""
    lists: list[LazyList] = []

    def set_aside(value: Any) -> msgspec.Raw:
        if not isinstance(value, LazyList):
            raise TypeError(f"{type(value).__name__} cannot be written as JSON")
        lists.append(value)
        return msgspec.Raw(_PLACE)

    data = msgspec.json.encode(content, enc_hook=set_aside)
    if not lists:
        return [data]
    first, *others = data.split(_PLACE)
    return [first, *(part for pair in zip(lists, others, strict=True) for part in pair)]


async def written(parts: list[Part]) -> AsyncIterator[bytes]:
    """The bytes of the parts. Neighbours that are encoded already share a write."""
    ready: list[bytes] = []
    for part in parts:
        if isinstance(part, bytes):
            ready.append(part)
            continue
        for start in part.starts():
            ready.append(await asyncio.to_thread(part.encoded, start))
            yield b"".join(ready)
            ready = []
    yield b"".join(ready)

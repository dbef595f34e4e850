"""Writes JSON whose long lists are built and encoded a slice at a time, off the event loop.

A long prompt's logprobs come to hundreds of megabytes as Python objects. With a lazy list, a reply
holds one slice of them, and builds the next when the client has read that one.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import msgspec

SLICE_VALUES = 1 << 12  # about how many numbers and strings are made at once
SHORT_VALUES = 1 << 9  # A list with no more values than this is not lazy.

_PLACEHOLDER = b"\0"  # This marks a lazy list in encoded JSON, which has no other zero byte.


class LazyList:
    """A list whose items exist only while they are encoded. `make_slice` runs on a thread."""

    def __init__(
        self,
        length: int,
        make_slice: Callable[[slice], Sequence[Any]],
        slice_length: int,
        *,
        is_repeated: bool,
    ) -> None:
        self._length = length
        self._make_slice = make_slice
        self._slice_length = slice_length
        self._is_repeated = is_repeated
        self._compressed: dict[int, bytes] = {}  # a repeated list's slices, by their start

    def slice_starts(self) -> range:
        return range(0, self._length, self._slice_length)

    def encode_slice(self, start: int) -> bytes:
        """Returns one slice's JSON, with the punctuation that joins it to the others."""
        if start in self._compressed:
            return zlib.decompress(self._compressed[start])
        stop = min(start + self._slice_length, self._length)
        items = msgspec.json.encode(self._make_slice(slice(start, stop)))[1:-1]
        opening = b"," if start else b"["
        closing = b"]" if stop == self._length else b""
        data = opening + items + closing
        if self._is_repeated:
            self._compressed[start] = zlib.compress(data, 1)
        return data


JsonPart = bytes | LazyList


def long_list(
    length: int,
    make_slice: Callable[[slice], Sequence[Any]],
    *,
    values_per_item: int = 1,
    is_repeated: bool = False,
) -> Any:
    """Returns a list for `json_response` or `event_stream`, which is lazy unless it is short.

    `values_per_item` is about how many numbers and strings an item holds. If the reply has the list
    several times, `is_repeated` keeps its compressed JSON, so that it is built only once.
    """
    if length * values_per_item <= SHORT_VALUES:
        return make_slice(slice(0, length))
    slice_length = max(1, SLICE_VALUES // values_per_item)
    return LazyList(length, make_slice, slice_length, is_repeated=is_repeated)


def id_list(tokens: list[int]) -> Any:
    """Returns a `long_list` of token ids. They encode quickly, so their slices are longer."""
    slice_length = 16 * SLICE_VALUES
    if len(tokens) <= SLICE_VALUES:
        return tokens
    return LazyList(len(tokens), tokens.__getitem__, slice_length, is_repeated=False)


def encode_parts(content: Any) -> list[JsonPart]:
    """Returns the content's JSON, with each lazy list left unencoded in its place."""
    lazy_lists: list[LazyList] = []

    def placeholder_for(value: Any) -> msgspec.Raw:
        if not isinstance(value, LazyList):
            raise TypeError(f"{type(value).__name__} cannot be written as JSON")
        lazy_lists.append(value)
        return msgspec.Raw(_PLACEHOLDER)

    data = msgspec.json.encode(content, enc_hook=placeholder_for)
    if not lazy_lists:
        return [data]
    before_first, *after_each = data.split(_PLACEHOLDER)
    parts: list[JsonPart] = [before_first]
    for lazy_list, after in zip(lazy_lists, after_each, strict=True):
        parts += [lazy_list, after]
    return parts


async def stream_parts(parts: list[JsonPart]) -> AsyncIterator[bytes]:
    """Yields the bytes of the parts. Neighbours that are already encoded share a write."""
    ready: list[bytes] = []
    for part in parts:
        if isinstance(part, bytes):
            ready.append(part)
            continue
        for start in part.slice_starts():
            ready.append(await asyncio.to_thread(part.encode_slice, start))
            yield b"".join(ready)
            ready = []
    yield b"".join(ready)

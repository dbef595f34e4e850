"""From a body's bytes to its JSON object, in bounded memory and without long holds of the GIL."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from stoker.contract.budget import stop_if_client_left
from stoker.contract.errors import RequestError

MAX_DEPTH = 100  # of a body's lists and objects
# Parsed, a few bytes of JSON become tens or hundreds, and no other thread runs meanwhile.
MAX_PARTS = 2**21  # lists, objects and strings in a body
MAX_VALUES = 2**22  # of any kind, apart from the token ids in its fields

_FREE_KEYS = 4  # for each object, which are not parts, since the parser shares common keys
_SLICE_BYTES = 1 << 18  # that are parsed or searched in one call
_MOST_ROWS = 1 << 12  # lists in a list that are parsed one by one
_MOST_KEYS = 1 << 12  # in an object that is taken apart, with those of the objects in it
_SHARED_NUMBERS = 1 << 19  # more than any vocabulary has
_OBJECT_START = re.compile(rb"\s*\{")
_SURROGATE = re.compile("[\ud800-\udfff]")
_COMMA = re.compile(rb",")
_CLOSE = re.compile(rb"\]")
_FIRST_ROW = re.compile(rb"\[[ \t\r\n]*(?=\[)")
_NEXT_ROW = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*(?=\[)")
_LAST_ROW = re.compile(rb"[ \t\r\n]*\]")


class _Counts(NamedTuple):
    parts: int
    keys: int
    values: int  # without the first in each list or object


def parsed_size(data: bytes) -> int:
    """An estimate of the bytes that this part of a body takes while its request is prepared.

    Text is copied by the parser and the chat template. Marks inside strings are counted too.
    """
    containers = data.count(b"[") + data.count(b"{")
    return 4 * len(data) + 16 * data.count(b",") + 32 * data.count(b'"') + 128 * containers


def parse_object(body: bytearray) -> dict[str, Any]:
    """The body's JSON object, without its nulls, since null means unset."""
    try:
        content = _parse(body)
    except RecursionError:
        raise RequestError(f"The body's JSON is nested over {MAX_DEPTH} deep.", "body") from None
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200]}", "body") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.", "body")
    return {name: value for name, value in content.items() if value is not None}


def _parse(body: bytearray) -> Any:
    counts = _count(memoryview(body)) if len(body) > _SLICE_BYTES else _Counts(0, 0, 0)
    if counts.parts > MAX_PARTS:
        raise _too_many(f"{MAX_PARTS} lists, objects and strings")
    try:
        return _Parser(counts).value(memoryview(body), MAX_DEPTH)
    except ValueError as error:
        if isinstance(error, RequestError) or counts.values > MAX_VALUES:
            raise
    # The standard parser also takes a BOM, NaN and half a surrogate pair, which is what a client
    # leaves when it cuts a string inside an emoji. That half becomes U+FFFD. NaN goes on to the
    # check of its own field, whose error can name it.
    return _mended(_within_depth(json.loads(body), MAX_DEPTH))


class _Parser:
    """Takes a large object apart, to find its long lists of token ids."""

    def __init__(self, counts: _Counts) -> None:
        self._counts = counts
        self._numbers: dict[int, int] = {}
        self._room = MAX_VALUES

    def value(self, data: memoryview, depth: int) -> Any:
        """`depth` is how deep the value's lists and objects may nest."""
        if len(data) > _SLICE_BYTES and depth > 1:
            if _OBJECT_START.match(data) and self._counts.keys <= _MOST_KEYS:
                fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
                return {key: self.value(memoryview(raw), depth - 1) for key, raw in fields.items()}
            if _is_number_list(data):
                return _number_list(data, self._numbers)
            if rows := _number_rows(data):
                return [_number_list(row, self._numbers) for row in rows]
        if self._counts.values > MAX_VALUES:
            self._room -= _count(data).values
            if self._room < 0:
                raise _too_many(f"{MAX_VALUES} values other than a prompt's token ids")
        return _within_depth(msgspec.json.decode(data), depth)


def _too_many(limit: str) -> RequestError:
    return RequestError(f"The body holds over {limit}, which is the limit.", "body", status=413)


def _mended(value: Any) -> Any:
    """The value, with U+FFFD for each half of a surrogate pair."""
    match value:
        case str():
            return _SURROGATE.sub("\ufffd", value)
        case list():
            return list(map(_mended, value))
        case dict():
            return {_mended(key): _mended(item) for key, item in value.items()}
    return value


def _is_number_list(data: memoryview) -> bool:
    """Whether the text is a pair of brackets around whole numbers, commas and white space."""
    return (data[0], data[-1]) == tuple(b"[]") and not any(
        part.translate(None, b"0123456789-, \t\r\n") for part in _slices(data[1:-1])
    )


def _number_rows(data: memoryview) -> list[memoryview]:
    """The texts of the items, if the text is a list of a few lists of whole numbers."""
    rows, before = list[memoryview](), _FIRST_ROW.match(data)
    while before and len(rows) < _MOST_ROWS and (close := _CLOSE.search(data, before.end())):
        rows.append(data[before.end() : close.end()])
        if not _is_number_list(rows[-1]):
            break
        if _LAST_ROW.fullmatch(data, close.end()):
            return rows
        before = _NEXT_ROW.match(data, close.end())
    return []


def _number_list(data: memoryview, numbers: dict[int, int]) -> list[int]:
    """Equal numbers share the one object in `numbers`, so a token id takes 8 bytes and not 40."""
    found, start, stop = list[int](), 1, len(data) - 1
    while start <= stop:
        stop_if_client_left()
        comma = _COMMA.search(data, start + _SLICE_BYTES, stop)
        end = comma.start() if comma else stop
        part = msgspec.json.decode(b"[%s]" % data[start:end])
        if not part and (found or comma):
            raise ValueError("a list has a comma too many")
        share = numbers.setdefault if len(numbers) < _SHARED_NUMBERS else numbers.get
        found += map(share, part, part)
        start = end + 1
    return found


def _count(data: memoryview) -> _Counts:
    totals = [0] * 5
    for part in _outside_strings(data):
        totals = [total + part.count(mark) for total, mark in zip(totals, b'[{":,', strict=True)]
    lists, objects, strings, keys, commas = totals
    return _Counts(lists + objects + strings - min(keys, _FREE_KEYS * objects), keys, commas)


def _outside_strings(data: memoryview) -> Iterator[bytes]:
    """The JSON text in slices, with each string reduced to one quotation mark."""
    in_string = escaped = False
    for part in _slices(data):
        plain = (part[1:] if escaped else part).replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = plain.endswith(b"\\")
        pieces = plain.split(b'"')
        outside = pieces[1::2] if in_string else pieces[::2]
        closed = (len(pieces) - 1 + in_string) // 2
        yield b"".join(outside) + b'"' * closed
        in_string ^= len(pieces) % 2 == 0


def _slices(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), _SLICE_BYTES):
        stop_if_client_left()
        yield bytes(data[start : start + _SLICE_BYTES])


def _within_depth(content: Any, depth: int) -> Any:
    level = [content] if type(content) in (dict, list) else []
    for _ in range(depth):
        if not level:
            break
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) in (dict, list)
        ]
    if level:
        raise RecursionError
    return content

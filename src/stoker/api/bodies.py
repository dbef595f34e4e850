"""From a body's bytes to its JSON object, in bounded memory and without long holds of the GIL."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.contract.budget import stop_if_client_left
from stoker.contract.errors import RequestError

MAX_DEPTH = 100  # of a body's lists and objects
MAX_PARTS = 2**21  # lists, objects and strings in a body, without the objects' keys

_SLICE_BYTES = 1 << 18  # that are parsed or searched in one call
_MOST_ROWS = 1 << 12  # lists in a list that are parsed one by one
_SHARED_NUMBERS = 1 << 19  # more than any vocabulary has
_OBJECT_START = re.compile(rb"\s*\{")
_COMMA = re.compile(rb",")
_CLOSE = re.compile(rb"\]")
_FIRST_ROW = re.compile(rb"\[[ \t\r\n]*(?=\[)")
_NEXT_ROW = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*(?=\[)")
_LAST_ROW = re.compile(rb"[ \t\r\n]*\]")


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
    if len(body) > 2 * MAX_PARTS and _count_parts(memoryview(body)) > MAX_PARTS:
        message = f"The body holds over {MAX_PARTS} lists, objects and strings, which is the limit."
        raise RequestError(message, "body", status=413)
    try:
        return _value(memoryview(body), MAX_DEPTH, {})
    except ValueError:
        # The standard parser also takes a BOM, NaN and half a surrogate pair, which is what a
        # client leaves when it cuts a string inside an emoji. That half becomes U+FFFD. NaN goes
        # on to the check of its own field, whose error can name it.
        text = json.dumps(json.loads(body), ensure_ascii=False)
        return _within_depth(json.loads(re.sub("[\ud800-\udfff]", "\ufffd", text)), MAX_DEPTH)


def _value(data: memoryview, depth: int, numbers: dict[int, int]) -> Any:
    """A large object is taken apart, to find its long lists of token ids.

    `depth` is how deep the value's lists and objects may nest.
    """
    if len(data) > _SLICE_BYTES and depth > 1:
        if _OBJECT_START.match(data):
            fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
            return {key: _value(memoryview(raw), depth - 1, numbers) for key, raw in fields.items()}
        if _is_number_list(data):
            return _number_list(data, numbers)
        if rows := _number_rows(data):
            return [_number_list(row, numbers) for row in rows]
    return _within_depth(msgspec.json.decode(data), depth)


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


def _count_parts(data: memoryview) -> int:
    return sum(
        part.count(b"[") + part.count(b"{") + part.count(b'"') - part.count(b":")
        for part in _outside_strings(data)
    )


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

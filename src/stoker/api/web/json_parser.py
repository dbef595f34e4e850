"""Parses a request's JSON in bounded memory, and without holding the GIL for long.

A small body takes one call of msgspec. A large one is first measured a slice at a time, and its
long lists of token ids are parsed in slices, so that other threads can run in between.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from stoker.contract.budget import stop_if_client_left
from stoker.contract.errors import RequestError
from stoker.text.surrogates import replace_lone_surrogates

MAX_DEPTH = 100  # of a body's nested lists and objects
# Parsing turns a few bytes of JSON into tens or hundreds, and no other thread runs meanwhile.
MAX_NODES = 2**21  # lists, objects and strings in a body
MAX_VALUES = 2**22  # values of any kind in a body, apart from long lists of token ids

_SLICE_BYTES = 1 << 18  # the most that one call parses or searches, where that can be chosen
_FREE_KEYS_PER_OBJECT = 4  # These do not count as nodes, since msgspec shares common keys.
_MAX_ID_ROWS = 1 << 12  # A list of more lists than this is parsed in one call.
_MAX_SPLIT_KEYS = 1 << 12  # A body with more keys than this is parsed in one call.
_MAX_INTERNED_IDS = 1 << 19  # more than any vocabulary has

_OBJECT_START = re.compile(rb"\s*\{")
_COMMA = re.compile(rb",")
_CLOSING_BRACKET = re.compile(rb"\]")
_BEFORE_FIRST_ROW = re.compile(rb"\[[ \t\r\n]*(?=\[)")
_BETWEEN_ROWS = re.compile(rb"[ \t\r\n]*,[ \t\r\n]*(?=\[)")
_AFTER_LAST_ROW = re.compile(rb"[ \t\r\n]*\]")


class _Counts(NamedTuple):
    num_nodes: int = 0
    num_keys: int = 0
    num_values: int = 0  # by their commas, so without the first of each list or object


def estimate_parsed_bytes(data: bytes) -> int:
    """Estimates the memory that this part of a body takes while its request is prepared.

    The parser and the chat template copy text several times, and each value is a Python object.
    Punctuation inside strings is counted too, which errs on the safe side.
    """
    num_containers = data.count(b"[") + data.count(b"{")
    return 4 * len(data) + 16 * data.count(b",") + 32 * data.count(b'"') + 128 * num_containers


def parse_object(data: bytearray) -> dict[str, Any]:
    """Returns the body's JSON object without its null fields, since null means unset."""
    try:
        content = _parse(data)
    except RecursionError:
        raise RequestError(f"The body's JSON is nested over {MAX_DEPTH} deep.", "body") from None
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {str(error)[:200]}", "body") from None
    if not isinstance(content, dict):
        raise RequestError("The body must be a JSON object.", "body")
    return {name: value for name, value in content.items() if value is not None}


def _parse(data: bytearray) -> Any:
    counts = _count(memoryview(data)) if len(data) > _SLICE_BYTES else _Counts()
    if counts.num_nodes > MAX_NODES:
        raise _too_many_error(f"{MAX_NODES} lists, objects and strings")
    try:
        return _SlicingParser(counts).parse(memoryview(data), MAX_DEPTH)
    except ValueError as error:
        if isinstance(error, RequestError) or counts.num_values > MAX_VALUES:
            raise
    return _parse_leniently(data)


def _parse_leniently(data: bytearray) -> Any:
    """Parses what msgspec refuses and vLLM accepts: a byte order mark, NaN and lone surrogates.

    A JavaScript client sends a lone surrogate when it cuts a string inside an emoji. It becomes
    U+FFFD. NaN goes on to the check of its own field, whose error can name that field.
    """
    content = json.loads(data)
    _check_depth(content, MAX_DEPTH)
    return replace_lone_surrogates(content)


class _SlicingParser:
    """Takes a large object apart, in order to parse its long lists of token ids in slices."""

    def __init__(self, counts: _Counts) -> None:
        self._counts = counts
        self._num_values_left = MAX_VALUES
        # Equal ids share the one `int` object here, so that a token id takes 8 bytes and not 40.
        self._interned_ids: dict[int, int] = {}

    def parse(self, data: memoryview, max_depth: int) -> Any:
        if len(data) > _SLICE_BYTES and max_depth > 1:
            if _OBJECT_START.match(data) and self._counts.num_keys <= _MAX_SPLIT_KEYS:
                fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
                return {
                    key: self.parse(memoryview(raw), max_depth - 1) for key, raw in fields.items()
                }
            if _is_id_list(data):
                return self._parse_id_list(data)
            if rows := _split_id_rows(data):
                return [self._parse_id_list(row) for row in rows]
        if self._counts.num_values > MAX_VALUES:
            self._num_values_left -= _count(data).num_values
            if self._num_values_left < 0:
                raise _too_many_error(f"{MAX_VALUES} values other than a prompt's token ids")
        content = msgspec.json.decode(data)
        _check_depth(content, max_depth)
        return content

    def _parse_id_list(self, data: memoryview) -> list[int]:
        interned = self._interned_ids
        ids: list[int] = []
        start = 1
        closing_bracket = len(data) - 1
        while start <= closing_bracket:
            stop_if_client_left()
            comma = _COMMA.search(data, start + _SLICE_BYTES, closing_bracket)
            end = comma.start() if comma else closing_bracket
            part = msgspec.json.decode(b"[%s]" % data[start:end])
            if not part and (ids or comma):
                raise ValueError("a list has a comma too many")
            # Each id is both the key and the default. A full table is only read.
            intern = interned.setdefault if len(interned) < _MAX_INTERNED_IDS else interned.get
            ids += map(intern, part, part)
            start = end + 1
        return ids


def _too_many_error(limit: str) -> RequestError:
    return RequestError(f"The body holds over {limit}, which is the limit.", "body", status=413)


def _is_id_list(data: memoryview) -> bool:
    """Returns whether the text is a pair of brackets round integers, commas and white space."""
    if data[0] != ord("[") or data[-1] != ord("]"):
        return False
    return not any(part.translate(None, b"0123456789-, \t\r\n") for part in _slices(data[1:-1]))


def _split_id_rows(data: memoryview) -> list[memoryview]:
    """Returns the text of each inner list if `data` is a list of lists of integers, or else []."""
    rows: list[memoryview] = []
    separator = _BEFORE_FIRST_ROW.match(data)
    while separator and len(rows) < _MAX_ID_ROWS:
        bracket = _CLOSING_BRACKET.search(data, separator.end())
        if not bracket:
            break
        row = data[separator.end() : bracket.end()]
        if not _is_id_list(row):
            break
        rows.append(row)
        if _AFTER_LAST_ROW.fullmatch(data, bracket.end()):
            return rows
        separator = _BETWEEN_ROWS.match(data, bracket.end())
    return []


def _count(data: memoryview) -> _Counts:
    """Measures JSON by its punctuation, without parsing it."""
    num_lists = num_objects = num_strings = num_keys = num_commas = 0
    for part in _without_string_contents(data):
        num_lists += part.count(b"[")
        num_objects += part.count(b"{")
        num_strings += part.count(b'"')
        num_keys += part.count(b":")
        num_commas += part.count(b",")
    num_free_keys = min(num_keys, _FREE_KEYS_PER_OBJECT * num_objects)
    num_nodes = num_lists + num_objects + num_strings - num_free_keys
    return _Counts(num_nodes, num_keys, num_values=num_commas)


def _without_string_contents(data: memoryview) -> Iterator[bytes]:
    """Yields the JSON in slices, with each string reduced to one quotation mark."""
    in_string = False  # at the start of a slice
    starts_escaped = False  # The slice before ended in the backslash of an escape.
    for part in _slices(data):
        if starts_escaped:
            part = part[1:]
        unescaped = part.replace(b"\\\\", b"").replace(b'\\"', b"")
        starts_escaped = unescaped.endswith(b"\\")
        # Between the remaining quotation marks, the text is inside and outside a string in turn.
        runs = unescaped.split(b'"')
        num_quotes = len(runs) - 1
        outside = runs[1::2] if in_string else runs[::2]
        num_strings_closed = (num_quotes + 1) // 2 if in_string else num_quotes // 2
        yield b"".join(outside) + b'"' * num_strings_closed
        if num_quotes % 2:
            in_string = not in_string


def _slices(data: memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), _SLICE_BYTES):
        stop_if_client_left()
        yield bytes(data[start : start + _SLICE_BYTES])


def _check_depth(content: Any, max_depth: int) -> None:
    """Raises `RecursionError`, as the parsers themselves do, if the content nests too deeply."""
    level = [content] if type(content) in (dict, list) else []
    for _ in range(max_depth):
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

"""Reads JSONL files. A line that cannot be read is reported, and does not affect the others."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from stoker.contract.files import decode_file, json_fault

# `str.splitlines` would also split at a U+2028, which JSON allows inside a string.
_LINE_END = re.compile(r"\r\n?|\n")

# Undecodable bytes are replaced by a lone surrogate, which valid text never decodes to. The usual
# U+FFFD would not do, since a file may really hold it, and "surrogateescape" fails on UTF-16.
_UNDECODABLE = "\udcff"
_MARK_UNDECODABLE = "stoker-mark-undecodable"
codecs.register_error(
    _MARK_UNDECODABLE, lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end)
)


class Line(NamedTuple):
    number: int  # from 1, counting blank lines as an editor does
    fields: dict[str, Any]
    error: str = ""  # why the line cannot be used, if it cannot


def json_lines(path: Path) -> Iterator[Line]:
    """Yields every line that is not blank."""
    lines = _LINE_END.split(decode_file(path, _MARK_UNDECODABLE))
    for number, line in enumerate(lines, start=1):
        # Files that were concatenated may each have begun with a byte-order mark.
        if text := line.removeprefix("\ufeff").strip():
            yield _parse_line(number, text)


def _parse_line(number: int, text: str) -> Line:
    if _UNDECODABLE in text:
        return Line(number, {}, error="not UTF-8 text")
    try:
        fields = json.loads(text, strict=False)  # which accepts a raw tab inside a string
    except (ValueError, RecursionError) as error:
        return Line(number, {}, error=json_fault(error))
    if not isinstance(fields, dict):
        return Line(number, {}, error="not a JSON object")
    return Line(number, fields)

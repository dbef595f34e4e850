"""JSONL files as people save them. A bad line spoils no other."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from stoker.contract.files import decode_file, json_fault

_LINE_END = re.compile(r"\r\n?|\n")  # `str.splitlines` would also cut at a U+2028 inside a string
# Bytes that are not text become half a surrogate pair, which decoding can give in no other way.
_NOT_TEXT, _MARKING = "\udcff", "stoker-mark"
codecs.register_error(_MARKING, lambda error: (_NOT_TEXT, cast(UnicodeDecodeError, error).end))


class Line(NamedTuple):
    number: int  # as an editor counts, blank lines included
    fields: dict[str, Any]
    fault: str = ""


def json_lines(path: Path) -> Iterator[Line]:
    for number, line in enumerate(_LINE_END.split(decode_file(path, _MARKING)), 1):
        # Files that were joined end to end may each have begun with a byte-order mark.
        if not (text := line.removeprefix("\ufeff").strip()):
            continue
        if _NOT_TEXT in text:
            yield Line(number, {}, "not UTF-8 text")
            continue
        try:
            fields = json.loads(text, strict=False)  # a raw tab in a string is plain enough
        except (ValueError, RecursionError) as error:
            yield Line(number, {}, json_fault(error))
        else:
            is_object = isinstance(fields, dict)
            yield Line(number, fields) if is_object else Line(number, {}, "not a JSON object")

"""JSONL files as people save them. A bad line spoils no other."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.contract.errors import StartupError
from stoker.contract.files import json_fault


class Line(NamedTuple):
    number: int  # as an editor counts, blank lines included
    fields: dict[str, Any]
    fault: str = ""


def json_lines(path: Path) -> Iterator[Line]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    # As bytes, only CR and LF end a line. As text, so would U+2028 inside a string.
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            fields = json.loads(text, strict=False)  # a raw tab in a string is plain enough
        except UnicodeError:
            yield Line(number, {}, "not UTF-8 text")
        except (ValueError, RecursionError) as error:
            yield Line(number, {}, json_fault(error))
        else:
            is_object = isinstance(fields, dict)
            yield Line(number, fields) if is_object else Line(number, {}, "not a JSON object")

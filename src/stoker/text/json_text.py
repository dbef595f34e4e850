"""Parses JSON that a model or a client wrote inside a string, such as a call's arguments."""

import json
from typing import Any

from stoker.text.surrogates import SURROGATE

# The endings that complete an object which is whole, which stops after a value, and which stops
# inside a string.
_OBJECT_ENDINGS = ("", "}", '"}')


def parse_json(text: str) -> Any:
    """Returns a value that can be sent on as strict JSON in UTF-8, or raises `ValueError`.

    NaN and infinite numbers are refused. An unpaired surrogate becomes U+FFFD.
    """
    try:
        value = json.loads(text)
        # Writing the value out finds such numbers and surrogates at any depth.
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        if SURROGATE.search(written):
            return json.loads(SURROGATE.sub("\ufffd", written))
        return value
    except RecursionError:
        raise ValueError("nested too deeply") from None


def parse_arguments(text: str) -> dict[str, Any]:
    """Returns a call's arguments as a mapping, which is empty if the text is not a JSON object.

    A truncated call keeps its arguments if it stops after a top-level value or inside a top-level
    string. One that stops anywhere else, such as inside a nested list, has none.
    """
    for ending in _OBJECT_ENDINGS:
        try:
            value = parse_json(text + ending)
        except ValueError:
            continue
        return value if isinstance(value, dict) else {}
    return {}


def json_string(text: str) -> str:
    """Returns the text as a JSON string, with its quotes."""
    return json.dumps(text, ensure_ascii=False)

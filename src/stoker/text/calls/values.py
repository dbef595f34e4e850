"""Gives a value that stood between tags the JSON type that its schema asks for."""

import ast
import json
import re
from typing import Any

from stoker.text.schemas import parse_json, type_name

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's template prints these
# Python's parser takes some hundred bytes for each character, so a longer literal stays text.
MAX_LITERAL_LENGTH = 2**17

_JSON_WORDS = {"true": True, "false": False, "null": None}
_ESCAPE = re.compile(r"""\\([\\'"\nabfnrtv0]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})?""")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def converted(text: str, types: set[str]) -> str:
    """The value as JSON. One that does not convert to a type that it may have stays text."""
    written = text.strip()
    if types:
        written = PYTHON_WORDS.get(written, written)
    try:
        value = parse_json(written)
    except ValueError:
        if not types or "string" in types:  # the text may be just what was meant
            return quoted(text)
        try:
            written = _respelt(written)
            value = parse_json(written)
        except ValueError:
            return quoted(text)
    return written if _fits(value, types) else quoted(text)


def _fits(value: Any, types: set[str]) -> bool:
    match type_name(value):
        case "string":  # a string between tags has no quotes, so these are part of it
            return False
        case "integer" if "number" in types:
            return True
        case "number" if "integer" in types and value.is_integer():
            return True
        case "null" if "string" not in types:
            return True
        case kind:
            return kind in types or not types


def _respelt(written: str) -> str:
    """JSON for a Python literal, or for JSON with raw line breaks. Or `ValueError`."""
    if written.lower() in _JSON_WORDS:
        return written.lower()
    try:
        try:
            value = json.loads(written, strict=False)
        except ValueError:
            value = _python_literal(written)
        return json.dumps(parse_json(json.dumps(value)), ensure_ascii=False)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal that JSON can hold") from error


def _python_literal(written: str) -> Any:
    if len(written) > MAX_LITERAL_LENGTH or not written.startswith(("{", "[", "(")):
        raise ValueError("not a literal of a container")
    # Python keeps the backslash of an unknown escape too, but warns about it on stderr.
    source = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else r"\\", written)
    return ast.literal_eval(_JsonWords().visit(ast.parse(source, mode="eval")))


class _JsonWords(ast.NodeTransformer):
    """Models mix the two languages, as in `{'bold': true}`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

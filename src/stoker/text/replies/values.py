"""Converts a value that stood between tags to the JSON type that its schema asks for.

`types` is always the set of JSON types that the schema allows, and is empty if it does not say.
"""

import ast
import json
import re
from typing import Any

from stoker.text.json_text import json_string, parse_json
from stoker.text.schemas import json_type_of

# Models learn these spellings from chat templates that print earlier arguments as Python would.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# Python's parser takes some hundred bytes for each character, so a longer literal stays text.
MAX_LITERAL_LENGTH = 2**17

_JSON_WORDS = {"true": True, "false": False, "null": None}
_INTEGER = re.compile(r"[-+]?[0-9]+")
# This matches the start of a container or a string, or all of a number such as `.5` or `1_000`.
_PYTHON_LITERAL = re.compile(r"[{\[(']|[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$")
# This matches a backslash. The group is set if it begins an escape that Python knows.
_ESCAPE = re.compile(r"""\\([\\'"\nabfnrtv0]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})?""")


def to_json(text: str, types: set[str]) -> str:
    """Returns the value as JSON. One that converts to none of the types becomes a string."""
    return to_non_string_json(text, types) or json_string(text)


def to_non_string_json(text: str, types: set[str]) -> str:
    """Returns the value as JSON of one of the types other than "string", or "" if it is not one."""
    written = text.strip()
    if types:
        written = PYTHON_WORDS.get(written, written)
    # Where a string is allowed, anything but strict JSON may be just what the model meant.
    may_be_string = not types or "string" in types
    try:
        value = parse_json(written)
    except ValueError:
        if may_be_string:
            return ""
        try:
            written = _to_strict_json(written)
            value = parse_json(written)
        except ValueError:
            return ""
    if isinstance(value, str) and not may_be_string:  # the model has put quotes around the value
        return to_non_string_json(value, types)
    return written if _is_allowed_non_string(value, types) else ""


def _is_allowed_non_string(value: Any, types: set[str]) -> bool:
    match json_type_of(value):
        case "string":  # a string between tags has no quotes, so these are part of its text
            return False
        case "integer" if "number" in types:
            return True
        case "number" if "integer" in types and value.is_integer():
            return True
        case "null" if "string" not in types:
            return True
        case json_type:
            return json_type in types or not types


def _to_strict_json(written: str) -> str:
    """Converts a Python literal, or JSON with raw line breaks. Raises `ValueError` otherwise."""
    if written.lower() in _JSON_WORDS:
        return written.lower()
    if _INTEGER.fullmatch(written):  # it may have a leading zero, which neither language allows
        return str(int(written))
    try:
        try:
            value = json.loads(written, strict=False)
        except ValueError:
            value = _evaluate_python_literal(written)
        return json.dumps(parse_json(json.dumps(value)), ensure_ascii=False)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal that JSON can hold") from error


def _evaluate_python_literal(written: str) -> Any:
    if len(written) > MAX_LITERAL_LENGTH or not _PYTHON_LITERAL.match(written):
        raise ValueError("not a literal")
    # Python would keep the backslash of an unknown escape too, but with a warning on stderr.
    source = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else r"\\", written)
    return ast.literal_eval(_ToJsonValues().visit(ast.parse(source, mode="eval")))


class _ToJsonValues(ast.NodeTransformer):
    def visit_Set(self, node: ast.Set) -> ast.AST:
        """Turns a set into a list, in the order in which it was written."""
        return ast.List([self.visit(element) for element in node.elts], ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Accepts JSON's words, since models mix the two languages, as in `{'bold': true}`."""
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

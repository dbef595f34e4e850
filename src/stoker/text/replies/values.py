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
_DIGITS = re.compile(r"[-+]?[0-9]+")
# The start of a container or a string, or all of a number such as `.5` or `1_000`.
_LITERAL = re.compile(r"[{\[(']|[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$")
_ESCAPE = re.compile(r"""\\([\\'"\nabfnrtv0]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})?""")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def converted(text: str, types: set[str]) -> str:
    """The value as JSON. One that does not convert to a type that it may have stays text."""
    return as_other_type(text, types) or quoted(text)


def as_other_type(text: str, types: set[str]) -> str:
    """The value as JSON of one of these types other than a string, or nothing if it is none."""
    written = text.strip()
    if types:
        written = PYTHON_WORDS.get(written, written)
    may_be_text = not types or "string" in types  # and then the text may be just what was meant
    try:
        try:
            value = parse_json(written)
        except ValueError:
            if may_be_text:
                return ""
            written = _respelt(written)
            value = parse_json(written)
    except ValueError:
        return ""
    if isinstance(value, str) and not may_be_text:  # the model has put quotes around it
        return as_other_type(value, types)
    return written if _fits(value, types) else ""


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
    if _DIGITS.fullmatch(written):  # neither language allows a leading zero
        return str(int(written))
    try:
        try:
            value = json.loads(written, strict=False)
        except ValueError:
            value = _python_literal(written)
        return json.dumps(parse_json(json.dumps(value)), ensure_ascii=False)
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError("not a literal that JSON can hold") from error


def _python_literal(written: str) -> Any:
    if len(written) > MAX_LITERAL_LENGTH or not _LITERAL.match(written):
        raise ValueError("not a literal")
    # Python keeps the backslash of an unknown escape too, but warns about it on stderr.
    source = _ESCAPE.sub(lambda escape: escape[0] if escape[1] else r"\\", written)
    return ast.literal_eval(_AsJson().visit(ast.parse(source, mode="eval")))


class _AsJson(ast.NodeTransformer):
    def visit_Set(self, node: ast.Set) -> ast.AST:
        """A set becomes a list, in the order in which it was written."""
        return ast.List([self.visit(each) for each in node.elts], ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """Models mix the two languages, as in `{'bold': true}`."""
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node

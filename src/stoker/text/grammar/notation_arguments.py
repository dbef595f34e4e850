"""Writes the grammar of one tool's arguments in a notation, such as `(a=1)` or `{a:1}`.

Objects, lists, strings, words and choices among them get the notation's own spelling. A value with
any other keyword, such as `pattern` or `minimum`, is left to llguidance and is written as JSON,
which the parser reads inside every notation.
"""

import json
from typing import Any

from stoker.text.grammar import lark
from stoker.text.grammar.arguments import embedded_json, list_arguments, normalise_parameters
from stoker.text.grammar.lark import TIGHT_JSON, literal
from stoker.text.notations import BARE_KEY, Notation
from stoker.text.schemas import ANNOTATIONS, Schema, as_list, dereference, json_type_of
from stoker.text.tools import Tool

_INERT_KEYWORDS = {"type", "$defs", "definitions", "$id", *ANNOTATIONS}
_MAX_COUNTED_ITEMS = 64  # a bound on a list's length above this is left to llguidance


def notation_arguments(notation: Notation, tool: Tool) -> str:
    """Returns the grammar of the arguments, with their brackets."""
    if tool.enforced:
        tool = tool._replace(parameters=normalise_parameters(tool))
    writer = _Writer(notation, tool)
    if tool.enforced:
        listed = list_arguments(tool)
        members = writer.members(
            {key: tool.schema_of(key) for key in listed.keys},
            listed.required,
            is_nested=False,
            needs_any=listed.needs_any,
        )
    else:
        members = writer.any_members(True, is_nested=False)
    start = f"start: {literal(notation.opening)} {members} {literal(notation.closing)}"
    return lark.nested("\n".join([start, *writer.rules]))


class _Writer:
    """Collects rules. Each method returns an expression that may refer to them."""

    def __init__(self, notation: Notation, tool: Tool) -> None:
        self.rules: list[str] = []
        self._notation = notation
        self._tool = tool
        self._separator = literal(notation.separator)
        self._length = 0
        self._num_names = 0
        # This maps a schema's `id` to its rule, so that a recursive schema refers to itself. The
        # schema is kept too, or another could take its `id`.
        self._written: dict[int, tuple[str, Any]] = {}

    def members(
        self, schemas: Schema, required: list[str], *, is_nested: bool, needs_any: bool = False
    ) -> str:
        """Returns these members in the notation's order, with a separator between those present."""
        # The rules are built from the last member. `rest` may follow a member, and `first` begins
        # with a member.
        rest = '""'
        first = ""
        for key in reversed(self._notation.in_order(schemas)):
            if schemas[key] is False and key not in required:
                continue
            key_text = literal(self._notation.write_key(key, is_nested=is_nested))
            member = f"{key_text} {self._value(schemas[key])}"
            if key in required:
                first = self._rule(f"{member} {rest}")
                rest = self._rule(f"{self._separator} {first}")
            else:
                first = self._rule(f"{member} {rest}" + (f" | {first}" if first else ""))
                rest = self._rule(f"({self._separator} {member})? {rest}")
        if not first:
            return '""'
        return first if required or needs_any else f"{first}?"

    def any_members(self, schema: Any, *, is_nested: bool) -> str:
        """Returns any number of members with any keys, whose values match one schema."""
        key = lark.json_value({"type": "string"}, TIGHT_JSON) + ' ": "'
        if self._notation.raw_quote or not is_nested:
            bare_key = BARE_KEY.replace("/", r"\/")
            key = self._terminal(f"/{bare_key}/ {literal(self._notation.key_end)}")
        member = self._rule(f"{key} {self._value(schema)}")
        return f"({member} ({self._separator} {member})*)?"

    def _value(self, schema: Any) -> str:
        schema = dereference(schema, self._tool.parameters)
        if isinstance(schema, dict) and "type" not in schema and not _keywords(schema):
            schema = True
        if id(schema) not in self._written:
            name = self._new_name()
            self._written[id(schema)] = (name, schema)
            expression = self._own_spelling(schema)
            self._add(name, expression or embedded_json(self._tool, schema, self._tool.name))
        return self._written[id(schema)][0]

    def _own_spelling(self, schema: Any) -> str | None:
        """Returns None if only llguidance can enforce the schema."""
        if schema is True:
            schema = {"type": ["string", "number", "boolean", "null", "array", "object"]}
        if not isinstance(schema, dict):
            return None
        keywords = _keywords(schema)
        types = as_list(schema.get("type"))
        if keywords == {"anyOf"} and not types:
            branches = [branch for branch in schema["anyOf"] if branch is not False]
            return " | ".join(map(self._value, branches))
        if keywords & {"enum", "const"}:
            return self._choices(schema, types) if len(keywords) == 1 else None
        if len(types) > 1:
            return " | ".join(self._value(schema | {"type": each}) for each in types)
        match types:
            case ["boolean"] if not keywords:
                return self._words(True, False)
            case ["null"] if not keywords:
                return self._words(None)
            case ["string"] if self._notation.raw_quote and keywords <= {"minLength", "maxLength"}:
                return self._raw_string(schema)
            case ["array"] if keywords <= {"items", "minItems", "maxItems"}:
                return self._list(schema)
            case ["object"] if keywords <= {"properties", "required", "additionalProperties"}:
                return self._object(schema)
        return None

    def _choices(self, schema: Schema, types: list[Any]) -> str | None:
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if not isinstance(values, list):
            return None
        allowed = [*types, "integer"] if "number" in types else types
        if types and not all(json_type_of(value) in allowed for value in values):
            return None
        return " | ".join(literal(self._notation.write_value(value)) for value in values)

    def _words(self, *values: bool | None) -> str:
        """Returns both the notation's words and JSON's, since models mix them."""
        words = [*map(self._notation.write_value, values), *map(json.dumps, values)]
        return " | ".join(map(literal, dict.fromkeys(words)))

    def _raw_string(self, schema: Schema) -> str | None:
        if not (bounds := _bounds(schema, "minLength", "maxLength")):
            return None
        shortest, longest = bounds
        quote = self._notation.raw_quote
        text = f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        return self._terminal(
            f"{literal(quote)} ({text} & {lark.text_without(quote)}) {literal(quote)}"
        )

    def _list(self, schema: Schema) -> str | None:
        items = schema.get("items", True)
        bounds = _bounds(schema, "minItems", "maxItems")
        if not bounds or not (items is True or isinstance(items, dict)):
            return None
        fewest, most = bounds
        if most == 0 or max(fewest, most or 0) > _MAX_COUNTED_ITEMS:
            return None
        item = self._value(items)
        later_item = f"({self._separator} {item})"
        num_needed = max(fewest - 1, 0)
        parts = [item, *[later_item] * num_needed]
        if most is None:
            parts.append(f"{later_item}*")
        elif num_optional := most - 1 - num_needed:
            parts.append(f"{later_item}{{0,{num_optional}}}")
        return f'"[" ({" ".join(parts)}){"" if fewest else "?"} "]"'

    def _object(self, schema: Schema) -> str | None:
        properties = schema.get("properties") or {}
        required = as_list(schema.get("required"))
        others = schema.get("additionalProperties", not properties)
        if not all(isinstance(key, str) and key in properties for key in required):
            return None
        if others is False:
            return f'"{{" {self.members(properties, required, is_nested=True)} "}}"'
        return None if properties else f'"{{" {self.any_members(others, is_nested=True)} "}}"'

    def _new_name(self) -> str:
        self._num_names += 1
        return f"part{self._num_names}"

    def _rule(self, expression: str) -> str:
        return self._add(self._new_name(), expression)

    def _terminal(self, expression: str) -> str:
        return self._add(self._new_name().upper(), expression)

    def _add(self, name: str, expression: str) -> str:
        self._length += len(expression)
        lark.check_length(self._length)
        self.rules.append(f"{name}: {expression}")
        return name


def _keywords(schema: Schema) -> set[str]:
    """Returns the keywords that restrict a value further than its type does."""
    return schema.keys() - _INERT_KEYWORDS


def _bounds(schema: Schema, lower: str, upper: str) -> tuple[int, int | None] | None:
    """Returns the values of two keywords that bound a length, or None if they are not valid."""
    least = schema.get(lower, 0)
    most = schema.get(upper)
    if type(least) is not int or least < 0:
        return None
    return (least, most) if most is None or (type(most) is int and most >= least) else None

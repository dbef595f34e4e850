"""Says what a schema's keywords say in other keywords, which llguidance can enforce.

A rewritten schema admits no value that the original does not, unless it is `lax`. A keyword with
no equivalent stays in place, for llguidance to refuse or, if it is told to be lenient, to ignore.
"""

import json
import math
from collections.abc import Iterable
from itertools import combinations, permutations
from typing import Any

from stoker.text.grammar.patterns import plain_patterns
from stoker.text.schemas import (
    ANNOTATIONS,
    HOLDS_LIST,
    HOLDS_NAMED,
    HOLDS_ONE,
    Schema,
    listed,
    resolved,
)

_MOST_CHOICES = 64  # of which properties are present; llguidance copies the object for each
_MOST_UNIQUE_ITEMS = 5  # these make 326 lists
_MOST_DEPENDENCIES = 4  # each doubles the object
_SPELLING_BUDGET = 2**17  # characters of alternatives that are spelt out for one schema
# llguidance reads a bound as a double and converts it to int64. This is the largest that is both.
_WIDEST = 2**63 - 1024
_JSON_TYPES = ("string", "number", "boolean", "array", "object", "null")
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def rewritten(schema: Schema, *, lax: bool) -> Schema:
    """A copy of a `checked` schema. Every subschema keeps its place, since references name it."""
    copy: Schema = _Rewriter(schema, lax).rewrite(schema)
    return copy


class _Rewriter:
    def __init__(self, root: Schema, lax: bool) -> None:
        self._root = root
        self._lax = lax
        self._budget = _SPELLING_BUDGET

    def rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.rewrite(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        copy = dict(schema)
        for key in schema.keys() & {*HOLDS_ONE, *HOLDS_LIST} - {"propertyNames"}:
            copy[key] = self.rewrite(schema[key])
        for key in schema.keys() & HOLDS_NAMED:
            copy[key] = {name: self.rewrite(each) for name, each in schema[key].items()}
        self._fit_bounds(copy)
        # Each rule gives the schemas that together replace its keyword, or None to keep that.
        rules = {
            "pattern": self._pattern,
            "not": self._not,
            "uniqueItems": self._unique_items,
            "propertyNames": self._property_names,
            "minProperties": self._min_properties,
            "maxProperties": self._max_properties,
            "dependentRequired": self._dependencies,
            "dependencies": self._dependencies,
            "unevaluatedProperties": self._unevaluated_properties,
        }
        for keyword, rule in rules.items():
            if keyword in copy and (parts := rule(copy, copy[keyword])) is not None:
                del copy[keyword]
                if parts:
                    copy["allOf"] = [*copy.get("allOf", ()), *parts]
        return copy

    def _fit_bounds(self, schema: Schema) -> None:
        """Moves each bound inwards to the nearest one that llguidance can hold."""
        is_integer = {*map(str, listed(schema.get("type")))} - {"null"} == {"integer"}
        for keyword, other, sign in (
            ("minimum", "maximum", -1),
            ("exclusiveMinimum", "maximum", -1),
            ("maximum", "minimum", 1),
            ("exclusiveMaximum", "minimum", 1),
        ):
            bound = schema.get(keyword)
            if not isinstance(bound, int | float) or not abs(bound) > 2**53:
                continue
            if is_integer and sign == 1 and bound >= 2**63 - 1:
                schema[keyword] = 2**63 - 1  # the conversion saturates at just this
            elif self._lax and not is_integer and sign * bound > 2**64:
                del schema[keyword]  # the range of a float, as some libraries state it
            elif sign * bound > _WIDEST:
                schema[keyword] = sign * _WIDEST
            elif abs(bound) <= _WIDEST:
                if sign * float(bound) > sign * bound:
                    schema[keyword] = math.nextafter(bound, -sign * math.inf)
                if sign * bound < 0:  # llguidance cannot leave the far side of this one open
                    schema.setdefault(other, -sign * _WIDEST)

    def _pattern(self, schema: Schema, pattern: Any) -> list[Schema] | None:
        if not isinstance(pattern, str):
            return None
        patterns = plain_patterns(pattern, lax=self._lax)
        return None if patterns == [pattern] else [{"pattern": each} for each in patterns]

    def _not(self, schema: Schema, negated: Any) -> list[Schema] | None:
        negated = self._constraints(negated)
        match negated:
            case False:
                return []
            case {"type": stated} if len(negated) == 1:
                if all(name in _JSON_TYPES for name in listed(stated)):
                    return [{"type": [name for name in _JSON_TYPES if name not in listed(stated)]}]
            case {"required": [*names]} if len(negated) == 1 and _are_names(names):
                return [{"type": "object", "anyOf": [_absent([name]) for name in names]}]
            case {"const": ""} | {"enum": [""]} if len(negated) == 1:
                return [{"minLength": 1}]
        return None

    def _unique_items(self, schema: Schema, unique: Any) -> list[Schema] | None:
        most = schema.get("maxItems")
        if most in (0, 1):
            return []
        values = _values(self._constraints(schema.get("items")))
        if values is None or schema.get("type") != "array" or "prefixItems" in schema:
            return None
        if len(values) <= _MOST_UNIQUE_ITEMS:
            lengths = range(len(values) + 1)
            count = sum(math.perm(len(values), length) for length in lengths)
            if self._can_spell(count, values):
                return [{"enum": [list(each) for n in lengths for each in permutations(values, n)]}]
        return [{"maxItems": len(values)}] if self._lax else None

    def _property_names(self, schema: Schema, names: Any) -> list[Schema] | None:
        names = self._constraints(names)
        if not isinstance(names, dict):
            return [] if names else [{"additionalProperties": False}]
        names = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
        if not names:
            return []
        if len(names) == 1 and (values := _values(names)) is not None and _are_names(values):
            if not self._can_spell(1, values):
                return None
            return [{"properties": dict.fromkeys(values, True), "additionalProperties": False}]
        patterns = []
        if names.get("format") == "uuid":
            del names["format"]
            patterns.append(_UUID)
        if isinstance(pattern := names.pop("pattern", None), str):
            patterns += plain_patterns(pattern, lax=self._lax)
        if names.keys() & {"minLength", "maxLength"}:
            patterns.append(
                rf"^[\s\S]{{{names.pop('minLength', 0)},{names.pop('maxLength', '')}}}$"
            )
        # llguidance cannot intersect two patterns for names, so only the first is enforced.
        is_exact = not names and len(patterns) <= 1
        if not (is_exact or self._lax) or "patternProperties" in schema:
            return None
        if not self._can_spell(1, patterns := patterns[:1]):
            return None
        return [
            {"patternProperties": {each: True}, "additionalProperties": False} for each in patterns
        ]

    def _min_properties(self, schema: Schema, least: Any) -> list[Schema] | None:
        required, optional = _required_and_optional(schema)
        if not optional or not isinstance(least, int):
            return None  # llguidance counts the properties of a map by itself
        missing = least - len(required)
        if missing > len(optional) or (missing > 0 and not self._can_choose(optional, missing)):
            return None
        if "patternProperties" not in schema:  # as `close_objects` does where no count is stated
            schema.setdefault("additionalProperties", False)
            schema["properties"] = dict.fromkeys(required, True) | schema["properties"]
        if missing <= 0:
            return []
        return [{"anyOf": [{"required": list(each)} for each in combinations(optional, missing)]}]

    def _max_properties(self, schema: Schema, most: Any) -> list[Schema] | None:
        required, optional = _required_and_optional(schema)
        is_closed = (
            schema.get("additionalProperties") is False and "patternProperties" not in schema
        )
        if not optional or not is_closed or not isinstance(most, int):
            return None
        excess = len(required) + len(optional) - most
        if excess <= 0:
            return []
        if excess > len(optional) or not self._can_choose(optional, excess):
            return None
        return [{"anyOf": [_absent(each) for each in combinations(optional, excess)]}]

    def _dependencies(self, schema: Schema, needs: Any) -> list[Schema] | None:
        if not isinstance(needs, dict) or len(needs) > _MOST_DEPENDENCIES:
            return None
        if not all(isinstance(names, list) and _are_names(names) for names in needs.values()):
            return None
        return [{"anyOf": [_absent([key]), {"required": names}]} for key, names in needs.items()]

    def _unevaluated_properties(self, schema: Schema, others: Any) -> list[Schema] | None:
        if schema.keys() & {"$ref", "if", "dependentSchemas", "allOf", "anyOf", "oneOf"}:
            return None
        schema.setdefault("additionalProperties", others)
        return []

    def _constraints(self, schema: Any) -> Any:
        """A schema, or the one that it refers to, without its annotations."""
        schema = resolved(schema, self._root)
        if not isinstance(schema, dict):
            return schema
        return {key: value for key, value in schema.items() if key not in ANNOTATIONS}

    def _can_choose(self, names: list[str], count: int) -> bool:
        if len(names) > _MOST_CHOICES:
            return False
        choices = math.comb(len(names), count)
        return choices <= _MOST_CHOICES and self._can_spell(choices, names)

    def _can_spell(self, count: int, values: list[Any]) -> bool:
        """Charges the budget for `count` alternatives that are each made of these values."""
        if self._budget >= 0:
            self._budget -= count * len(json.dumps(values))
        return self._budget >= 0


def _values(schema: Any) -> list[Any] | None:
    """The distinct scalars that a schema lists, if it lists its values."""
    if not isinstance(schema, dict):
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None and schema.get("type") == "boolean":
        return [True, False]
    if not isinstance(values, list) or any(isinstance(each, list | dict) for each in values):
        return None
    # Python takes True for 1, and JSON does not.
    return list({(isinstance(each, bool), each): each for each in values}.values())


def _required_and_optional(schema: Schema) -> tuple[list[str], list[str]]:
    required = dict.fromkeys(
        name for name in listed(schema.get("required")) if isinstance(name, str)
    )
    return list(required), [name for name in schema.get("properties", ()) if name not in required]


def _are_names(values: list[Any]) -> bool:
    return all(isinstance(each, str) for each in values)


def _absent(names: Iterable[str]) -> Schema:
    return {"properties": dict.fromkeys(names, False)}

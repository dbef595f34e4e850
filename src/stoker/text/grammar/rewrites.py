"""Replaces the schema keywords that llguidance cannot enforce by others that it can.

A rewritten schema admits no value that the original does not, unless the rewrite is `lenient`. A
keyword with no equivalent stays in place, for llguidance to refuse or, if lenient, to ignore.
"""

import json
import math
from collections.abc import Iterable
from itertools import combinations, permutations
from typing import Any

from stoker.text.grammar.patterns import plain_patterns
from stoker.text.schemas import (
    COMBINATORS,
    Schema,
    as_list,
    dereference,
    map_subschemas,
    required_names,
    without_annotations,
)

_MAX_PROPERTY_SUBSETS = 64  # llguidance copies the object for each subset of its properties
_MAX_UNIQUE_ITEMS = 5  # five values make 326 lists
_MAX_DEPENDENCIES = 4  # each doubles the object
_EXPANSION_BUDGET = 2**17  # characters of alternatives that one schema may be expanded into

_MAX_EXACT_FLOAT = 2**53  # a double holds every integer up to this
_MAX_INT64 = 2**63 - 1
# llguidance reads a bound as a double and converts it to int64. This is the largest that is both.
_MAX_BOUND = 2**63 - 1024
# Each bound's keyword, the keyword of the opposite bound, and the sign of the side that it limits.
_BOUNDS = (
    ("minimum", "maximum", -1),
    ("exclusiveMinimum", "maximum", -1),
    ("maximum", "minimum", 1),
    ("exclusiveMaximum", "minimum", 1),
)

_JSON_TYPES = ("string", "number", "boolean", "array", "object", "null")
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"

# The schemas that together replace a keyword, or None if the keyword has to stay.
_Replacement = list[Schema] | None


def rewrite_keywords(schema: Schema, *, lenient: bool) -> Schema:
    """Returns a rewritten copy of a normalised schema.

    Every subschema keeps its place, since references may point to it.
    """
    copy: Schema = _Rewriter(schema, lenient=lenient).rewrite(schema)
    return copy


class _Rewriter:
    def __init__(self, root: Schema, *, lenient: bool) -> None:
        self._root = root
        self._lenient = lenient
        self._budget = _EXPANSION_BUDGET

    def rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        # The rule for `propertyNames` needs that subschema as it was written.
        others = {key: value for key, value in schema.items() if key != "propertyNames"}
        copy = schema | map_subschemas(others, lambda subschema, _: self.rewrite(subschema))
        self._clamp_bounds(copy)
        # Each rule takes the schema and the value of its keyword.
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
            if keyword in copy and (replacement := rule(copy, copy[keyword])) is not None:
                del copy[keyword]
                if replacement:
                    copy["allOf"] = copy.get("allOf", []) + replacement
        return copy

    def _clamp_bounds(self, schema: Schema) -> None:
        """Moves each numeric bound inwards to the nearest one that llguidance can represent."""
        types = {str(name) for name in as_list(schema.get("type"))}
        is_integer = types - {"null"} == {"integer"}
        for keyword, opposite, sign in _BOUNDS:
            bound = schema.get(keyword)
            if not (isinstance(bound, int | float) and abs(bound) > _MAX_EXACT_FLOAT):
                continue
            if is_integer and sign == 1 and bound >= _MAX_INT64:
                schema[keyword] = _MAX_INT64  # llguidance's conversion saturates at exactly this
            elif self._lenient and not is_integer and sign * bound > 2**64:
                del schema[keyword]  # some libraries state the whole range of a float
            elif sign * bound > _MAX_BOUND:
                schema[keyword] = sign * _MAX_BOUND
            elif abs(bound) <= _MAX_BOUND:
                if sign * float(bound) > sign * bound:  # the nearest double lies outside the range
                    schema[keyword] = math.nextafter(bound, -sign * math.inf)
                if sign * bound < 0:  # llguidance cannot leave the far side of such a bound open
                    schema.setdefault(opposite, -sign * _MAX_BOUND)

    def _pattern(self, schema: Schema, pattern: Any) -> _Replacement:
        if not isinstance(pattern, str):
            return None
        patterns = plain_patterns(pattern, lenient=self._lenient)
        return None if patterns == [pattern] else [{"pattern": plain} for plain in patterns]

    def _not(self, schema: Schema, negated: Any) -> _Replacement:
        negated = self._restrictions(negated)
        match negated:
            case False:
                return []
            case {"type": types} if len(negated) == 1:
                excluded = as_list(types)
                if all(name in _JSON_TYPES for name in excluded):
                    return [{"type": [name for name in _JSON_TYPES if name not in excluded]}]
            case {"required": [*names]} if len(negated) == 1 and _are_strings(names):
                return [{"type": "object", "anyOf": [_absent([name]) for name in names]}]
            case {"const": ""} | {"enum": [""]} if len(negated) == 1:
                return [{"minLength": 1}]
        return None

    def _unique_items(self, schema: Schema, unique: Any) -> _Replacement:
        """Enumerates every list of distinct items, if the items have few possible values."""
        if schema.get("maxItems") in (0, 1):
            return []
        values = _enumerated_values(self._restrictions(schema.get("items")))
        if values is None or schema.get("type") != "array" or "prefixItems" in schema:
            return None
        if len(values) <= _MAX_UNIQUE_ITEMS:
            lengths = range(len(values) + 1)
            num_lists = sum(math.perm(len(values), length) for length in lengths)
            if self._charge_budget(num_lists, values):
                lists = [list(items) for size in lengths for items in permutations(values, size)]
                return [{"enum": lists}]
        return [{"maxItems": len(values)}] if self._lenient else None

    def _property_names(self, schema: Schema, names: Any) -> _Replacement:
        """Turns the schema of the names into `properties` or `patternProperties`."""
        names = self._restrictions(names)
        if not isinstance(names, dict):
            return [] if names else [{"additionalProperties": False}]
        if names.get("type") == "string":
            del names["type"]
        if not names:
            return []
        values = _enumerated_values(names)
        if len(names) == 1 and values is not None and _are_strings(values):
            if not self._charge_budget(1, values):
                return None
            return [{"properties": dict.fromkeys(values, True), "additionalProperties": False}]
        patterns = self._pop_name_patterns(names)
        # llguidance cannot intersect two patterns for names, so only the first is enforced.
        is_exact = not names and len(patterns) <= 1
        if not (is_exact or self._lenient) or "patternProperties" in schema:
            return None
        if not self._charge_budget(1, patterns[:1]):
            return None
        if not patterns:
            return []
        return [{"patternProperties": {patterns[0]: True}, "additionalProperties": False}]

    def _pop_name_patterns(self, names: Schema) -> list[str]:
        """Removes the keywords that a regex can express, and returns those regexes."""
        patterns = []
        if names.get("format") == "uuid":
            del names["format"]
            patterns.append(_UUID)
        if isinstance(pattern := names.pop("pattern", None), str):
            patterns += plain_patterns(pattern, lenient=self._lenient)
        if names.keys() & {"minLength", "maxLength"}:
            bounds = f"{names.pop('minLength', 0)},{names.pop('maxLength', '')}"
            patterns.append(rf"^[\s\S]{{{bounds}}}$")
        return patterns

    def _min_properties(self, schema: Schema, minimum: Any) -> _Replacement:
        """Enumerates the subsets of optional properties that would reach the minimum."""
        required, optional = _required_and_optional(schema)
        if not optional or not isinstance(minimum, int):
            return None  # llguidance counts the properties of a map by itself
        num_missing = minimum - len(required)
        if num_missing > len(optional):
            return None
        if num_missing > 0 and not self._can_enumerate_subsets(optional, num_missing):
            return None
        if "patternProperties" not in schema:
            # `forbid_undeclared_properties` skipped this object because of its `minProperties`.
            schema.setdefault("additionalProperties", False)
            schema["properties"] = dict.fromkeys(required, True) | schema["properties"]
        if num_missing <= 0:
            return []
        subsets = combinations(optional, num_missing)
        return [{"anyOf": [{"required": list(subset)} for subset in subsets]}]

    def _max_properties(self, schema: Schema, maximum: Any) -> _Replacement:
        """Enumerates the subsets of optional properties whose absence would meet the maximum."""
        required, optional = _required_and_optional(schema)
        if schema.get("additionalProperties") is not False or "patternProperties" in schema:
            return None
        if not optional or not isinstance(maximum, int):
            return None
        num_excess = len(required) + len(optional) - maximum
        if num_excess <= 0:
            return []
        if num_excess > len(optional) or not self._can_enumerate_subsets(optional, num_excess):
            return None
        return [{"anyOf": [_absent(subset) for subset in combinations(optional, num_excess)]}]

    def _dependencies(self, schema: Schema, needs: Any) -> _Replacement:
        """Says of each property that it is absent, or that those which it needs are present."""
        if not isinstance(needs, dict) or len(needs) > _MAX_DEPENDENCIES:
            return None
        if not all(isinstance(names, list) and _are_strings(names) for names in needs.values()):
            return None
        return [{"anyOf": [_absent([key]), {"required": names}]} for key, names in needs.items()]

    def _unevaluated_properties(self, schema: Schema, others: Any) -> _Replacement:
        """Uses `additionalProperties`, which is the same if the schema combines no others."""
        if schema.keys() & {"$ref", "if", "dependentSchemas", *COMBINATORS}:
            return None
        schema.setdefault("additionalProperties", others)
        return []

    def _restrictions(self, schema: Any) -> Any:
        """Returns a copy of the schema, or of the one that it refers to, without annotations."""
        schema = dereference(schema, self._root)
        return without_annotations(schema) if isinstance(schema, dict) else schema

    def _can_enumerate_subsets(self, names: list[str], size: int) -> bool:
        if len(names) > _MAX_PROPERTY_SUBSETS:
            return False
        num_subsets = math.comb(len(names), size)
        return num_subsets <= _MAX_PROPERTY_SUBSETS and self._charge_budget(num_subsets, names)

    def _charge_budget(self, num_alternatives: int, values: list[Any]) -> bool:
        """Charges for alternatives that are each made of these values. Returns whether they fit."""
        if self._budget >= 0:
            self._budget -= num_alternatives * len(json.dumps(values))
        return self._budget >= 0


def _enumerated_values(schema: Any) -> list[Any] | None:
    """Returns the distinct values that a schema allows, if it enumerates them as scalars."""
    if not isinstance(schema, dict):
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if values is None and schema.get("type") == "boolean":
        return [True, False]
    if not isinstance(values, list) or any(isinstance(value, list | dict) for value in values):
        return None
    # Python takes True for 1 and JSON does not, so the key tells them apart.
    distinct = {(isinstance(value, bool), value): value for value in values}
    return list(distinct.values())


def _required_and_optional(schema: Schema) -> tuple[list[str], list[str]]:
    required = dict.fromkeys(required_names(schema))
    optional = [name for name in schema.get("properties", ()) if name not in required]
    return list(required), optional


def _are_strings(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _absent(names: Iterable[str]) -> Schema:
    """Returns the schema of an object that has none of these properties."""
    return {"properties": dict.fromkeys(names, False)}

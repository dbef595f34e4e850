"""Reads JSON schemas: their types, their subschemas and their local references.

Schemas come from requests, so a value that should be a schema may be anything, and is typed `Any`.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from stoker.contract.errors import short_repr

Schema = dict[str, Any]

# These keywords describe a value and do not restrict it.
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
COMBINATORS = ("anyOf", "oneOf", "allOf")
# The values of these keywords are a mapping of names to schemas, a list of schemas, and a schema.
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_LIST_KEYWORDS = (*COMBINATORS, "prefixItems")
_SCHEMA_KEYWORDS = (
    "items",
    "additionalProperties",
    "additionalItems",
    "contains",
    "not",
    "propertyNames",
)

# A schema that has no other keywords than these means the same as the one that it refers to.
_PURE_REFERENCE = {"$ref", "$defs", "definitions", "$schema", "title", "description", "default"}
_MAX_REFERENCE_HOPS = 32  # references may form a loop
_LOCAL_REFERENCE = re.compile("#(/|$)")

_JSON_TYPE_OF_CLASS: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ALIASES_OF_JSON_TYPE = {
    "string": ("str", "text", "char", "varchar", "enum"),
    "integer": ("int", "uint", "long", "short", "unsigned", "bigint"),
    "number": ("float", "double", "decimal"),
    "boolean": ("bool",),
    "array": ("list", "arr", "arraylist", "tuple", "set", "sequence"),
    "object": ("dict", "dictionary", "map", "hashmap", "mapping"),
    "null": ("none", "nonetype"),
}
_JSON_TYPE_OF_ALIAS = {
    alias: name for name, aliases in _ALIASES_OF_JSON_TYPE.items() for alias in (name, *aliases)
}
_OPTIONAL_TYPE = re.compile(r"optional\[([^|]*)\]|([^|]*)\| ?none")
_NOT_A_LETTER = re.compile(r"[^a-z]")


def as_list(value: Any) -> list[Any]:
    """Returns the values of a keyword that may be absent, a single value or a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def required_names(schema: Schema) -> list[str]:
    """Returns the names in the schema's own `required`, ignoring entries that are not strings."""
    return [name for name in as_list(schema.get("required")) if isinstance(name, str)]


def json_type_of(value: Any) -> str:
    return _JSON_TYPE_OF_CLASS[type(value)]


def json_types_named(type_name: Any) -> list[str]:
    """Returns the JSON types that a `type` stands for, also as Python, Java or SQL would write it.

    `any` and unknown names say nothing about the value, and give an empty list.
    """
    name = str(type_name).strip().lower().removeprefix("typing.")
    optional = _OPTIONAL_TYPE.fullmatch(name)
    if optional:
        name = (optional[1] or optional[2] or "").strip()
    # Only the first word counts, as in `int64`, `list[str]` or `str, optional`.
    json_type = _JSON_TYPE_OF_ALIAS.get(_NOT_A_LETTER.split(name)[0])
    if json_type is None:
        return []
    return [json_type, "null"] if optional else [json_type]


def map_subschemas(schema: Schema, convert: Callable[[Any, str], Any], path: str = "") -> Schema:
    """Returns a copy in which each direct subschema is `convert(subschema, its path)`.

    `path` names the schema in errors. Raises `ValueError` if a keyword that should hold a list or a
    mapping of schemas does not.
    """
    copy = {}
    for keyword, value in schema.items():
        here = f"{path}.{keyword}"
        # Older drafts of JSON Schema give `items` a list, where newer ones have `prefixItems`.
        if keyword in _SCHEMA_LIST_KEYWORDS or (keyword == "items" and isinstance(value, list)):
            if not isinstance(value, list):
                raise ValueError(f"{short_repr(here, 200)} must be a list of schemas")
            value = [convert(item, f"{here}[{index}]") for index, item in enumerate(value)]
        elif keyword in _SCHEMA_KEYWORDS:
            value = convert(value, here)
        elif keyword in SCHEMA_MAP_KEYWORDS:
            if not isinstance(value, dict):
                raise ValueError(f"{short_repr(here, 200)} must map names to schemas")
            value = {name: convert(item, f"{here}.{name}") for name, item in value.items()}
        copy[keyword] = value
    return copy


def nested_schemas(schema: Schema) -> list[Schema]:
    """Returns the schema and its subschemas at every depth, apart from `true` and `false`."""
    found = [schema]

    def collect(subschema: Any, path: str) -> None:
        if isinstance(subschema, dict):
            found.append(subschema)

    for parent in found:  # the list grows during the loop
        map_subschemas(parent, collect)
    return found


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yields the schema and all that it refers to or combines. They all describe the same value."""
    pending = [schema]
    seen = set()
    while pending:
        branch = pending.pop()
        if isinstance(branch, dict) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            pending.append(reference_target(branch, root))
            for keyword in COMBINATORS:
                pending += as_list(branch.get(keyword))


def is_local_reference(reference: Any) -> bool:
    """Returns whether the value of a `$ref` points into the same document."""
    return isinstance(reference, str) and bool(_LOCAL_REFERENCE.match(reference))


def reference_path(schema: Schema) -> list[str] | None:
    """Returns the keys from the root to the target of the schema's local `$ref`, if it has one."""
    if not is_local_reference(schema.get("$ref")):
        return None
    keys = unquote(schema["$ref"]).split("/")[1:]
    return [key.replace("~1", "/").replace("~0", "~") for key in keys]  # JSON Pointer's escapes


def reference_target(schema: Schema, root: Schema) -> Any:
    """Returns what the schema's local `$ref` points to, or None."""
    path = reference_path(schema)
    if path is None:
        return None
    target: Any = root
    for key in path:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target


def dereference(schema: Any, root: Schema) -> Any:
    """Follows local references for as long as the schema is nothing but a reference."""
    for _ in range(_MAX_REFERENCE_HOPS):
        if not isinstance(schema, dict) or not schema.keys() <= _PURE_REFERENCE:
            break
        target = reference_target(schema, root)
        if target is None:
            break
        schema = target
    return schema


def without_annotations(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in ANNOTATIONS}

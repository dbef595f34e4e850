"""What the parser and the grammars need to know about JSON and its schemas."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from stoker.contract.errors import brief

Schema = dict[str, Any]

_TYPE_NAMES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
_HOLDS_ONE = ("items", "additionalProperties", "additionalItems", "contains", "not")
_HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_PLAIN_OBJECT = {"properties", "required"}
# The formats that llguidance enforces. It refuses the others, which only annotate.
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False  # a grammar holds its arguments to `parameters`

    def schema_of(self, key: str) -> Any:
        for each in _branches(self.parameters, self.parameters):
            if isinstance(properties := each.get("properties"), dict) and key in properties:
                return properties[key]
        return self.parameters.get("additionalProperties", True)

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have; none if the schema does not say."""
        types: set[str] = set()
        for each in _branches(self.schema_of(key), self.parameters):
            stated = each.get("type")
            types |= {str(name) for name in _listed(stated)}
            if stated is None:
                values = [each["const"]] if "const" in each else _listed(each.get("enum"))
                types |= {type_name(value) for value in values}
            elif each.get("nullable") is True:
                types.add("null")
        return types


def type_name(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def parse_json(text: str) -> Any:
    """Strict JSON that can be sent on: no NaN, and no half of a surrogate pair. Or `ValueError`."""
    try:
        written = json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
        return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", written))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def parse_arguments(text: str) -> dict[str, Any]:
    """As much of a call's arguments as is an object, even if the call was cut short."""
    for ending in ("", "}", '"}'):
        try:
            value = parse_json(text + ending)
        except ValueError:
            continue
        return value if isinstance(value, dict) else {}
    return {}


def resolved(schema: Any, root: Schema) -> Any:
    """What a schema that is only a local reference points to."""
    for _ in range(32):  # references may form a loop
        if not isinstance(schema, dict) or (target := _target(schema, root)) is None:
            break
        if {*schema} - {
            "$ref",
            "$defs",
            "definitions",
            "$schema",
            "title",
            "description",
            "default",
        }:
            break
        schema = target
    return schema


def checked(schema: Any, where: str, root: str = "#") -> Any:
    """A copy fit for llguidance, whose local references begin at `root`. Or `ValueError`."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"{brief(where, 200)} must be a schema, not {brief(schema)}")
    copy = {}
    for key, value in schema.items():
        here = f"{where}.{key}"
        if key in _HOLDS_LIST or (key == "items" and isinstance(value, list)):
            if not isinstance(value, list):
                raise ValueError(f"{brief(here, 200)} must be a list of schemas")
            value = [checked(each, f"{here}[{index}]", root) for index, each in enumerate(value)]
        elif key in _HOLDS_ONE:
            value = checked(value, here, root)
        elif key in _HOLDS_NAMED:
            if not isinstance(value, dict):
                raise ValueError(f"{brief(here, 200)} must map names to schemas")
            value = {name: checked(each, f"{here}.{name}", root) for name, each in value.items()}
        elif key == "$ref" and isinstance(value, str) and re.match("#(/|$)", value):
            value = root + value[1:]
        elif _says_nothing(key, value) or (key == "$id" and root != "#"):
            continue
        # A discriminator says that the branches exclude one another, which llguidance can't prove.
        copy["anyOf" if key == "oneOf" and "discriminator" in schema else key] = value
    return copy


def close_objects(schema: Schema) -> None:
    """Keeps each object of a `checked` schema to the properties that it lists, unless it says
    otherwise. Models invent more without end, and vLLM's default engine forbids them too.
    """
    found, merges = [schema], False
    for each in found:
        held = [each.get(key) for key in (*_HOLDS_ONE, *_HOLDS_LIST)]
        held += [list(each.get(key, {}).values()) for key in _HOLDS_NAMED]
        found += [inner for value in held for inner in _listed(value) if isinstance(inner, dict)]
        parts = each.keys() & {"properties", "required", "$ref", "anyOf", "oneOf", "allOf"}
        merges |= len(each.get("allOf", ())) > 1 or (len(parts) > 1 and parts != _PLAIN_OBJECT)
    for each in () if merges else found:  # one part of a merge would forbid another's properties
        listed, required = each.get("properties"), _listed(each.get("required"))
        plain = listed and not each.keys() & {"patternProperties", "minProperties"}
        if plain and all(name in list(listed or ()) for name in required):
            each.setdefault("additionalProperties", False)


def _says_nothing(key: str, value: Any) -> bool:
    """Whether this is a keyword that restricts no value, but that llguidance might refuse."""
    return (
        key in ("$schema", "discriminator")
        or (key == "format" and value not in _FORMATS)
        or (key, value) in (("propertyNames", {"type": "string"}), ("uniqueItems", False))
    )


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(each := waiting.pop(), dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(_target(each, root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += _listed(each.get(keyword))


def _target(schema: Schema, root: Schema) -> Any:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

"""What the parser and the grammars need to know about JSON and its schemas."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from stoker.contract.errors import short_repr

Schema = dict[str, Any]

# The time that llguidance takes over one token grows with the square of this.
MAX_OPTIONAL_PROPERTIES = 2000
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}

_TYPE_NAMES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", type(None): "null"}
_TYPE_ALIASES = {
    alias: name
    for name, aliases in {
        "string": "str text char varchar enum",
        "integer": "int uint long short unsigned bigint",
        "number": "float double decimal",
        "boolean": "bool",
        "array": "list arr arraylist tuple set sequence",
        "object": "dict dictionary map hashmap mapping",
        "null": "none nonetype",
    }.items()
    for alias in (name, *aliases.split())
}
_TYPE_WORD = re.compile(r"[^a-z]")  # ends the word in `int64`, `list[str]` or `str, optional`
HOLDS_ONE = ("items", "additionalProperties", "additionalItems", "contains", "not", "propertyNames")
HOLDS_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
HOLDS_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_NULL_FOR_EMPTY = ("properties", "required")  # as Go writes an empty map or list
_PLAIN_OBJECT = {"properties", "required"}
# The formats that llguidance enforces. It refuses the others, which only annotate.
_FORMATS = "date-time time date duration email hostname ipv4 ipv6 uuid uri".split()


class Tool(NamedTuple):
    name: str
    parameters: Schema
    strict: bool = False  # its arguments must fit `parameters` exactly, or the request is refused
    forced: bool = False  # the reply must be a call, whose arguments fit as far as is possible

    @property
    def enforced(self) -> bool:
        """Whether a grammar holds its arguments to `parameters`."""
        return self.strict or self.forced

    def listed_keys(self) -> set[str]:
        """The names of the arguments that the schema lists."""
        return {key for properties in self.property_maps() for key in properties}

    def required_keys(self) -> set[str]:
        schema = resolved(self.parameters, self.parameters)
        required = listed(schema.get("required")) if isinstance(schema, dict) else []
        return {key for key in required if isinstance(key, str)}

    def lists(self, key: str) -> bool:
        return any(key in properties for properties in self.property_maps())

    def takes(self, key: str) -> bool:
        """Whether the schema lists this argument, or lists none, or says that it takes others."""
        others = self.parameters.get("additionalProperties", not any(self.property_maps()))
        return self.lists(key) or others is not False

    def key_for(self, written: str) -> str:
        """A key as the model wrote it, without padding, or quotes around a listed name."""
        spellings = (written, written.strip(), written.strip().strip("\"'"))
        return next(filter(self.lists, spellings), written.strip())

    def schema_of(self, key: str) -> Any:
        for properties in self.property_maps():
            if key in properties:
                return properties[key]
        return self.parameters.get("additionalProperties", True)

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have; none if the schema does not say."""
        types: set[str] = set()
        for each in _branches(self.schema_of(key), self.parameters):
            stated = each.get("type")
            types |= {json_type for name in listed(stated) for json_type in json_types(name)}
            if stated is None:
                values = [each["const"]] if "const" in each else listed(each.get("enum"))
                types |= {type_name(value) for value in values}
            elif each.get("nullable") is True:
                types.add("null")
        return types

    def property_maps(self) -> Iterator[Schema]:
        """The `properties` of the parameters, and of each schema that they combine."""
        for each in _branches(self.parameters, self.parameters):
            if isinstance(properties := each.get("properties"), dict):
                yield properties


def json_types(stated: Any) -> list[str]:
    """The JSON types that a `type` stands for, also as Python, Java or SQL would write it.

    `any`, and a name that is not known, say nothing about the value and give no type.
    """
    name = str(stated).strip().lower().removeprefix("typing.")
    if optional := re.fullmatch(r"optional\[([^|]*)\]|([^|]*)\| ?none", name):
        inner = _TYPE_ALIASES.get(_TYPE_WORD.split((optional[1] or optional[2] or "").strip())[0])
        return [inner, "null"] if inner else []
    known = _TYPE_ALIASES.get(_TYPE_WORD.split(name)[0])
    return [known] if known else []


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
        if not isinstance(schema, dict) or (target := target_of(schema, root)) is None:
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


def checked(schema: Any, where: str, root: str = "#", *, aliases: bool = False) -> Any:
    """A copy fit for llguidance, whose local references begin at `root`. Or `ValueError`.

    With `aliases`, a type may have another language's name, as in tools' parameters.
    """
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"{short_repr(where, 200)} must be a schema, not {short_repr(schema)}")
    negated = schema.get("not")
    if negated is True or (isinstance(negated, dict) and negated.keys() <= ANNOTATIONS):
        return False  # this is Zod's way to say that no value fits
    check = partial(checked, root=root, aliases=aliases)
    copy = {}
    for key, value in schema.items():
        here = f"{where}.{key}"
        if value is None and key in _NULL_FOR_EMPTY:
            continue
        if key in HOLDS_LIST or (key == "items" and isinstance(value, list)):
            if not isinstance(value, list):
                raise ValueError(f"{short_repr(here, 200)} must be a list of schemas")
            value = [check(each, f"{here}[{index}]") for index, each in enumerate(value)]
        elif key in HOLDS_ONE:
            value = check(value, here)
        elif key in HOLDS_NAMED:
            if not isinstance(value, dict):
                raise ValueError(f"{short_repr(here, 200)} must map names to schemas")
            value = {name: check(each, f"{here}.{name}") for name, each in value.items()}
        elif key == "$ref" and isinstance(value, str) and re.match("#(/|$)", value):
            value = root + value[1:]
        elif key == "type" and aliases:
            if any(str(name).lower() == "any" for name in listed(value)):
                continue
            names = [each for name in listed(value) for each in json_types(name) or [name]]
            value = names[0] if len(names) == 1 else names
        elif _says_nothing(key, value) or (key == "$id" and root != "#"):
            continue
        # A discriminator says that the branches exclude one another, which llguidance can't prove.
        copy["anyOf" if key == "oneOf" and "discriminator" in schema else key] = value
    optional = len(copy.get("properties", ())) - len(listed(copy.get("required")))
    if optional > MAX_OPTIONAL_PROPERTIES:
        raise ValueError(
            f"{short_repr(where, 150)} has over {MAX_OPTIONAL_PROPERTIES} optional properties"
        )
    return copy


def referred_to(schema: Any, root: Schema) -> Schema:
    """The named subschemas of `root` that a schema needs, or all of `root` if it needs more."""
    needed: Schema = {}
    waiting = [schema]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
            match _steps(value):
                case None:
                    pass
                case [holder, name, *_] if holder in HOLDS_NAMED and name in root.get(holder, ()):
                    if name not in needed.setdefault(holder, {}):
                        needed[holder][name] = root[holder][name]
                        waiting.append(root[holder][name])
                case _:
                    return root
    return needed


def close_objects(schema: Schema) -> None:
    """Keeps each object of a `checked` schema to the properties that it lists, unless it says
    otherwise. Models invent more without end, and vLLM's default engine forbids them too.
    """
    found, merges = [schema], False
    for each in found:
        held = [each.get(key) for key in (*HOLDS_ONE, *HOLDS_LIST)]
        held += [list(each.get(key, {}).values()) for key in HOLDS_NAMED]
        found += [inner for value in held for inner in listed(value) if isinstance(inner, dict)]
        parts = each.keys() & {"properties", "required", "$ref", "anyOf", "oneOf", "allOf"}
        merges |= len(each.get("allOf", ())) > 1 or (len(parts) > 1 and parts != _PLAIN_OBJECT)
    for each in () if merges else found:  # one part of a merge would forbid another's properties
        properties, required = each.get("properties", {}), listed(each.get("required"))
        plain = properties and not each.keys() & {"patternProperties", "minProperties"}
        if plain and all(isinstance(name, str) and name in properties for name in required):
            each.setdefault("additionalProperties", False)


def _says_nothing(key: str, value: Any) -> bool:
    """Whether this is a keyword that restricts no value, but that llguidance might refuse."""
    return (
        key in ("$schema", "discriminator")
        or (key == "format" and value not in _FORMATS)
        or (key, value) == ("uniqueItems", False)
    )


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema, and all that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(each := waiting.pop(), dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            waiting.append(target_of(each, root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += listed(each.get(keyword))


def _steps(schema: Schema) -> list[str] | None:
    """The names that lead from the root to a local reference's target."""
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    return [
        step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]
    ]


def target_of(schema: Schema, root: Schema) -> Any:
    """What a schema's local reference points to, or None."""
    if (steps := _steps(schema)) is None:
        return None
    target: Any = root
    for name in steps:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(name) if isinstance(target, dict) else None
    return target


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]

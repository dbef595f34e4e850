"""Writes the grammar of one tool's arguments, as a JSON object or with each between tags.

Between tags, a string is usually written raw, without quotes or escapes. Any other value is JSON.
"""

import re
from typing import Any, NamedTuple

from stoker.contract.errors import short_repr
from stoker.text.format_types import ToolFormat, fill_key_end
from stoker.text.grammar import lark
from stoker.text.grammar.lark import ANY_TEXT, LOOSE_JSON, TIGHT_JSON, literal
from stoker.text.grammar.normalise import normalise_schema, referenced_parts
from stoker.text.schemas import (
    ANNOTATIONS,
    COMBINATORS,
    Schema,
    as_list,
    dereference,
    reference_target,
    required_names,
    without_annotations,
)
from stoker.text.tools import Tool

# A schema with only these keywords is a plain list of properties, each independent of the others.
_FLAT_OBJECT_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "strict",
    "$schema",
    "$id",
    "$defs",
    "definitions",
    *ANNOTATIONS,
}
# The schema of one argument embeds the tool's parameters here, so that its references still work.
_EMBEDDED_ROOT = "#/$defs/root"


class ListedArguments(NamedTuple):
    """The arguments of a tool, for a markup in which each is enforced by itself."""

    keys: list[str]  # in the order of their schema
    required: list[str]
    needs_any: bool  # none is required, but one of them must be present


def json_arguments(tool: Tool) -> str:
    """Returns the grammar of the arguments as one JSON object."""
    if not tool.enforced:
        return lark.json_value({"type": "object"}, LOOSE_JSON)
    schema: Schema = normalise_parameters(tool) | {"type": "object"}
    if schema.keys() <= _FLAT_OBJECT_KEYWORDS:
        # Arguments that the tool does not know are of no use, so they are forbidden by default.
        properties = dict.fromkeys(_check_required(tool, schema), True)
        properties |= schema.get("properties", {})
        schema = {"additionalProperties": False} | schema | {"properties": properties}
    return lark.json_value(schema, TIGHT_JSON, lenient=not tool.strict)


def tagged_arguments(tool_format: ToolFormat, tool: Tool) -> str:
    """Returns the grammar of the arguments between tags, in the order of their schema."""
    before_key, after_key, after_value = tool_format.argument_parts
    without_end_tag = lark.text_without(after_value.strip())

    def key_ends(*is_string: bool, lead: str = "") -> str:
        """Returns `lead` and then the text after a key, for values that are strings or not."""
        ends = [fill_key_end(after_key, is_string=each) for each in is_string]
        return "(" + " | ".join(literal(lead + end) for end in dict.fromkeys(ends)) + ")"

    if not tool.enforced:
        key_text = '/[^<>"]+/' if tool_format.tags.has_attributes else "/[^<>]+/"
        return lark.nested(
            f"start: ({literal(before_key)} KEY VALUE)*\n"
            f"KEY: {key_text} {key_ends(True, False)}\n"
            f"VALUE: ({ANY_TEXT} & {without_end_tag}) {literal(after_value)}"
        )
    normalise_parameters(tool)  # only to raise for a malformed schema
    listed = list_arguments(tool)
    required = set(listed.required)
    arguments = []  # the names of their rules, with a `?` on the optional ones
    rules = []
    length = 0
    for index, key in enumerate(listed.keys):
        raw = _raw_value(tool, key)
        if raw is not None:
            rules.append(f"VALUE{index}: (({raw}) & {without_end_tag}) {literal(after_value)}")
            value = f"VALUE{index}"
            is_string = (True, False) if "null" in tool.types_of(key) else (True,)
        elif (as_json := _json_value(tool, key, is_required=key in required)) is not None:
            value = f"{as_json} {literal(after_value)}"
            is_string = (False,)
        else:
            continue
        rules.append(f"argument{index}: {key_ends(*is_string, lead=before_key + key)} {value}")
        arguments.append(f"argument{index}" if key in required else f"argument{index}?")
        length += len(raw or value)
        lark.check_length(length)
    if listed.needs_any:
        start_rules = _at_least_one(arguments)
    else:
        start_rules = [f'start: "" {" ".join(arguments)}']
    return lark.nested("\n".join(start_rules + rules))


def list_arguments(tool: Tool) -> ListedArguments:
    """Raises `ValueError` if a strict tool's schema relates its arguments to one another."""
    schema = dereference(tool.parameters, tool.parameters)
    if not isinstance(schema, dict):
        raise ValueError(f"the parameters of {short_repr(tool.name)} are not an object")
    required = dict.fromkeys(_check_required(tool, schema))
    properties = schema.get("properties") or {}
    minimum = schema.get("minProperties")
    needs_any_argument = minimum == 1 and not required and bool(properties)
    meets_minimum = needs_any_argument or (isinstance(minimum, int) and minimum <= len(required))
    if tool.strict:
        _check_top_level(tool, schema, enforces_min_properties=meets_minimum)
    return ListedArguments(list(properties | required), list(required), needs_any_argument)


def flatten_parameters(tool: Tool) -> Tool:
    """Returns the tool with the arguments of all the schemas that it combines at the top level.

    Outside JSON each argument is enforced by itself, so it may then match any of its schemas.
    """
    parameters = tool.parameters
    top = dereference(parameters, parameters)
    if not isinstance(top, dict) or not top.keys() & {"$ref", *COMBINATORS}:
        return tool
    normalise_parameters(tool)  # only to raise for a malformed schema
    schemas_by_key: dict[str, list[Any]] = {}
    for property_map in tool.property_maps():
        for key, schema in property_map.items():
            schemas_by_key.setdefault(key, []).append(schema)
    properties = {
        key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
        for key, schemas in schemas_by_key.items()
    }
    if isinstance(top.get("properties"), dict):
        properties |= top["properties"]
    required = _always_required(top, parameters, seen=set())
    flat = {"properties": properties, "required": [key for key in properties if key in required]}
    return tool._replace(parameters=parameters | flat)


def is_raw(tool: Tool, key: str) -> bool:
    """Returns whether the grammar has this argument between its tags as raw text, not as JSON."""
    return _raw_value(tool, key) is not None


def _check_top_level(tool: Tool, schema: Schema, *, enforces_min_properties: bool) -> None:
    """Raises for a keyword that relates arguments to one another, which tags cannot enforce."""
    unenforced = {key for key in schema.keys() - _FLAT_OBJECT_KEYWORDS if not key.startswith("x-")}
    if enforces_min_properties:
        unenforced.discard("minProperties")
    if unenforced:
        raise ValueError(
            f"{short_repr(min(unenforced))} at the top of the parameters of "
            f"{short_repr(tool.name)} cannot be enforced in this model's markup"
        )


def _always_required(schema: Any, root: Schema, seen: set[int]) -> set[str]:
    """Returns the keys that a schema requires whichever of its alternatives applies."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return set()
    seen.add(id(schema))
    required = set(required_names(schema))
    for part in (reference_target(schema, root), *as_list(schema.get("allOf"))):
        required |= _always_required(part, root, seen)
    for keyword in ("anyOf", "oneOf"):
        by_branch = [_always_required(part, root, seen) for part in as_list(schema.get(keyword))]
        if by_branch:
            required |= set.intersection(*by_branch)
    return required


def _at_least_one(arguments: list[str]) -> list[str]:
    """Returns start rules for optional arguments in their order, of which one must be present.

    Any argument may be the first. The rule `afterN` holds all that may follow argument N.
    """
    firsts = [f"{name.removesuffix('?')} after{index}" for index, name in enumerate(arguments)]
    rests = [f"after{index}: {name} after{index + 1}" for index, name in enumerate(arguments[1:])]
    return [f"start: {' | '.join(firsts)}", *rests, f'after{len(rests)}: ""']


def _json_value(tool: Tool, key: str, *, is_required: bool) -> str | None:
    """Returns the grammar of an argument written as JSON, or None if it can only be left out."""
    original = tool.schema_of(key)
    path = f"{tool.name}.{key}"
    if not is_required and normalise_schema(original, path) is False:
        return None
    return embedded_json(tool, original, path)


def embedded_json(tool: Tool, original: Any, path: str) -> str:
    """Returns the grammar of JSON that matches a part of the tool's schema, which `path` names."""
    own = normalise_schema(original, path, root=_EMBEDDED_ROOT, type_aliases=True)
    schema: Schema = {"allOf": [own]}
    if referenced := referenced_parts(original, tool.parameters):
        root = normalise_schema(referenced, tool.name, root=_EMBEDDED_ROOT, type_aliases=True)
        schema["$defs"] = {"root": root}
    return lark.json_value(schema, TIGHT_JSON, lenient=not tool.strict)


def _raw_value(tool: Tool, key: str) -> str | None:
    """Returns a terminal for a string that only its length or an `enum` restricts.

    Null is written as the word `null`. Returns None for any other argument, which must be JSON.
    """
    schema = dereference(tool.schema_of(key), tool.parameters)
    if not isinstance(schema, dict):
        return None
    types = tool.types_of(key)
    if types - {"null"} != {"string"}:
        return None
    schema, has_null_branch = _unwrap_optional(schema, tool.parameters)
    if not isinstance(schema, dict):
        return None
    keywords = schema.keys() - {"type", "nullable", *ANNOTATIONS}
    if keywords in ({"enum"}, {"const"}):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if not isinstance(values, list) or not values:
            return None
        if "null" in types and ("null" in values or "None" in values):
            return None  # without quotes, the parser could not tell this string from null
        if has_null_branch and "null" in types:
            values = [*values, None]
        return " | ".join(literal("null" if value is None else str(value)) for value in values)
    bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
    if keywords <= {"minLength", "maxLength"} and re.fullmatch(r"\d+,\d*", bounds):
        text = f"/(?s:.{{{bounds}}})/"
        return f'{text} | "null"' if "null" in types else text
    return None


def _unwrap_optional(schema: Any, root: Schema) -> tuple[Any, bool]:
    """Returns the schema inside wrappers that only make it optional, and whether one allows null.

    Zod wraps a value in `anyOf` once to make it optional, and once more to allow null.
    """
    has_null_branch = False
    for _ in range(2):
        if not isinstance(schema, dict):
            break
        match without_annotations(schema):
            case {"anyOf": [inner, {"type": "null"}], **others} if not others:
                has_null_branch = True
            case {"anyOf": [{"not": negated}, inner], **others} if negated == {} and not others:
                pass
            case _:
                break
        schema = dereference(inner, root)
    return schema, has_null_branch


def normalise_parameters(tool: Tool) -> Schema:
    schema = normalise_schema(tool.parameters, tool.name, type_aliases=True)
    if not isinstance(schema, dict):
        raise ValueError(f"no arguments fit the parameters of {short_repr(tool.name)}")
    return schema


def _check_required(tool: Tool, schema: Schema) -> list[str]:
    """Returns the schema's `required`, or raises if that is not a list of names."""
    required = schema.get("required")
    if required is None:
        return []
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError(f"required must be a list of names, in {short_repr(tool.name)}")
    return required

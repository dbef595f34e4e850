"""The grammar of one tool's arguments, as a JSON object or with each between tags."""

import re
from typing import Any

from stoker.contract.errors import short_repr
from stoker.text.formats import ToolFormat
from stoker.text.grammar import lark
from stoker.text.grammar.lark import ANY_TEXT, LOOSE_JSON, TIGHT_JSON, literal
from stoker.text.schemas import (
    ANNOTATIONS,
    Schema,
    Tool,
    checked,
    listed,
    referred_to,
    resolved,
    target_of,
)

_FLAT_OBJECT = {"type", "properties", "required", "additionalProperties", "strict"}
_FLAT_OBJECT |= {"$schema", "$id", "$defs", "definitions", *ANNOTATIONS}
_ROOT = "#/$defs/root"  # where a tool's parameters are put, in the schema of one argument


def json_arguments(tool: Tool) -> str:
    if not tool.enforced:
        return lark.json_value({"type": "object"}, LOOSE_JSON)
    schema: Schema = _checked_parameters(tool) | {"type": "object"}
    if schema.keys() <= _FLAT_OBJECT:  # arguments that the tool does not know are of no use
        known = dict.fromkeys(_required(tool, schema), True) | schema.get("properties", {})
        schema = {"additionalProperties": False} | schema | {"properties": known}
    return lark.json_value(schema, TIGHT_JSON, lax=not tool.strict)


def tagged_arguments(form: ToolFormat, tool: Tool) -> str:
    key_start, before, after = form.argument_parts
    untagged = lark.without(after.strip())
    if not tool.enforced:
        return lark.nested(
            f"start: ({literal(key_start)} KEY VALUE)*\nKEY: /[^<>]+/ {literal(before)}\n"
            f"VALUE: ({ANY_TEXT} & {untagged}) {literal(after)}"
        )
    _checked_parameters(tool)
    schema = resolved(tool.parameters, tool.parameters)
    if not isinstance(schema, dict):
        raise ValueError(f"the parameters of {short_repr(tool.name)} are not an object")
    required = dict.fromkeys(_required(tool, schema))
    unknown = {word for word in schema.keys() - _FLAT_OBJECT if not word.startswith("x-")}
    least = schema.get("minProperties")
    needs_one = least == 1 and not required and bool(schema.get("properties"))
    if needs_one or (isinstance(least, int) and least <= len(required)):
        unknown.discard("minProperties")
    if unknown and tool.strict:
        raise ValueError(
            f"{short_repr(min(unknown))} at the top of the parameters of {short_repr(tool.name)} cannot be "
            "enforced in this model's markup"
        )
    steps, rules, length = [], [], 0
    for index, key in enumerate((schema.get("properties") or {}) | required):
        if (raw := _raw_value(tool, key)) is not None:
            rules.append(f"VALUE{index}: (({raw}) & {untagged}) {literal(after)}")
            value = f"VALUE{index}"
        elif (written := _json_value(tool, key, is_required=key in required)) is not None:
            value = f"{written} {literal(after)}"
        else:
            continue
        rules.append(f"argument{index}: {literal(key_start + key + before)} {value}")
        steps.append(f"argument{index}" if key in required else f"argument{index}?")
        length += len(raw or value)
        lark.check_length(length)
    start = _at_least_one(steps) if needs_one else [f'start: "" {" ".join(steps)}']
    return lark.nested("\n".join([*start, *rules]))


def flattened(tool: Tool) -> Tool:
    """Lists at the top of a tool's parameters the arguments of all the schemas that they combine.

    Between tags each argument is enforced by itself, so it may then fit any of its schemas.
    """
    parameters = tool.parameters
    top = resolved(parameters, parameters)
    if not isinstance(top, dict) or not top.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        return tool
    _checked_parameters(tool)
    options: dict[str, list[Any]] = {}
    for named in tool.property_maps():
        for key, schema in named.items():
            options.setdefault(key, []).append(schema)
    properties = {
        key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in options.items()
    }
    if isinstance(own := top.get("properties"), dict):
        properties |= own
    required = _always_required(top, parameters, set())
    flat = {"properties": properties, "required": [key for key in properties if key in required]}
    return tool._replace(parameters=parameters | flat)


def is_raw(tool: Tool, key: str) -> bool:
    """Whether an enforced argument stands between its tags as plain text, and not as JSON."""
    return _raw_value(tool, key) is not None


def _always_required(schema: Any, root: Schema, seen: set[int]) -> set[str]:
    """The arguments that a schema requires whichever of its alternatives applies."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return set()
    seen.add(id(schema))
    found = {key for key in listed(schema.get("required")) if isinstance(key, str)}
    for part in (target_of(schema, root), *listed(schema.get("allOf"))):
        found |= _always_required(part, root, seen)
    for keyword in ("anyOf", "oneOf"):
        if options := [_always_required(each, root, seen) for each in listed(schema.get(keyword))]:
            found |= set.intersection(*options)
    return found


def _at_least_one(steps: list[str]) -> list[str]:
    """Rules for optional arguments in their order, of which not all may be left out."""
    starts = [f"{step.removesuffix('?')} after{n}" for n, step in enumerate(steps)]
    rests = [f"after{n}: {step} after{n + 1}" for n, step in enumerate(steps[1:])]
    return [f"start: {' | '.join(starts)}", *rests, f'after{len(rests)}: ""']


def _json_value(tool: Tool, key: str, *, is_required: bool) -> str | None:
    """The grammar of an argument that is written as JSON. None if it can only be left out."""
    stated = tool.schema_of(key)
    own = checked(stated, f"{tool.name}.{key}", _ROOT, aliases=True)
    if own is False and not is_required:
        return None
    whole: Schema = {"allOf": [own]}
    if needed := referred_to(stated, tool.parameters):
        whole["$defs"] = {"root": checked(needed, tool.name, _ROOT, aliases=True)}
    return lark.json_value(whole, TIGHT_JSON, lax=not tool.strict)


def _raw_value(tool: Tool, key: str) -> str | None:
    """A terminal for a string that only its length or a list restricts. Null is spelt out."""
    schema = resolved(tool.schema_of(key), tool.parameters)
    if not isinstance(schema, dict) or tool.types_of(key) - {"null"} != {"string"}:
        return None
    is_nullable = False
    for _ in range(2):  # Zod wraps a value once to make it optional, and once to allow null
        match {name: value for name, value in schema.items() if name not in ANNOTATIONS}:
            case {"anyOf": [inner, {"type": "null"}], **others} if not others:
                is_nullable = True
            case {"anyOf": [{"not": nothing}, inner], **others} if nothing == {} and not others:
                pass
            case _:
                break
        if not isinstance(schema := resolved(inner, tool.parameters), dict):
            return None
    null = ' | "null"' if "null" in tool.types_of(key) else ""
    keywords = schema.keys() - {"type", "nullable", *ANNOTATIONS}
    if keywords in ({"enum"}, {"const"}):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if not isinstance(values, list) or (null and ("null" in values or "None" in values)):
            return None
        words = [literal("null" if value is None else str(value)) for value in values]
        return " | ".join(words) + (null if is_nullable else "") if words else None
    low, high = schema.get("minLength", 0), schema.get("maxLength", "")
    if keywords <= {"minLength", "maxLength"} and re.fullmatch(r"\d+,\d*", f"{low},{high}"):
        return f"/(?s:.{{{low},{high}}})/{null}"
    return None


def _checked_parameters(tool: Tool) -> Schema:
    schema = checked(tool.parameters, tool.name, aliases=True)
    if not isinstance(schema, dict):
        raise ValueError(f"no arguments fit the parameters of {short_repr(tool.name)}")
    return schema


def _required(tool: Tool, schema: Schema) -> list[str]:
    if (required := schema.get("required")) is None:
        return []
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError(f"required must be a list of names, in {short_repr(tool.name)}")
    return required

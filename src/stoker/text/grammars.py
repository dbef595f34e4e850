"""Grammars, in llguidance's dialect of Lark, for structured output and for tool calls.

They speak only of text, so a marker may be one token or several. A mistake is a `ValueError`.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import msgspec

from stoker.contract.errors import brief
from stoker.contract.params import StructuredOutputs
from stoker.text.formats import ToolFormat
from stoker.text.schemas import Schema, Tool, checked, close_objects, parse_json, resolved

# Enough for any indentation, but a model cannot pad without end.
_LOOSE_JSON = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
# As templates write it, so that a call comes back in the next prompt with the same tokens.
_TIGHT_JSON = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_FLAT_OBJECT = {"type", "properties", "required", "additionalProperties", "strict"}
_FLAT_OBJECT |= {"$schema", "$id", "$defs", "definitions", *_ANNOTATIONS}


class _Structure(msgspec.Struct):
    begin: str
    schema: Schema | bool
    end: str


class _StructuralTag(msgspec.Struct):
    structures: list[_Structure]
    triggers: list[str]


def answer_grammar(wanted: StructuredOutputs) -> str:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    layout: Schema = _TIGHT_JSON if wanted.disable_any_whitespace else _LOOSE_JSON
    if wanted.whitespace_pattern is not None:
        spaced = {"whitespace_pattern": wanted.whitespace_pattern}
        layout = spaced if wanted.whitespace_pattern else {"whitespace_flexible": False}
    if wanted.json_object:
        return f"start: {_json({'type': 'object'}, layout)}"
    if wanted.json is not None:
        return f"start: {_json(checked(_decoded(wanted.json), 'schema'), layout)}"
    if wanted.regex is not None:
        return (
            f"start: /{regex_to_lark(wanted.regex, use_ascii='d')}/"
            if wanted.regex
            else 'start: ""'
        )
    if wanted.choice is not None:
        if not wanted.choice:
            raise ValueError("choice is an empty list")
        return "start: CHOICE\nCHOICE: " + " | ".join(map(_literal, wanted.choice))
    if wanted.grammar is None:
        return _structural(_decoded(wanted.structural_tag), layout)
    if not wanted.grammar.strip():
        raise ValueError("grammar is empty")
    try:
        return any_to_lark(wanted.grammar.lstrip("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # the converter raises nothing narrower
        raise ValueError(
            f"grammar is neither Lark with a start rule nor GBNF: {brief(str(error), 150)}"
        ) from None


def calls_grammar(
    form: ToolFormat, tools: Collection[Tool], *, parallel: bool, after_text: bool = False
) -> str:
    """One call or more. With `after_text`, text may come first, or stand alone."""
    head, middle, tail = form.call_parts
    rules = []
    for index, tool in enumerate(tools):
        arguments = _tagged_arguments(form, tool) if form.argument else _json_arguments(tool)
        rules.append(f"tool{index}: {_literal(tool.name + middle)} {arguments} {_literal(tail)}")
    rules.append("call: " + " | ".join(f"tool{index}" for index in range(len(rules))))
    more = f"({_literal(form.between + head)} call)*" if parallel else ""
    rules.append(f"calls: call {more} {_literal(form.after)}")
    opening = form.before + head
    if not after_text:
        return "\n".join([f"start: {_literal(opening)} calls", *rules])
    text, starts = _ANY_TEXT, ["TEXT?"]
    usual_rest = opening.removeprefix(form.openers[0])
    for index, opener in enumerate(form.openers):
        rest = opening.partition(opener)[2] if opener in opening else usual_rest
        starts.append(f"lead{index} {_literal(rest)} calls")
        rules.append(f"lead{index}[lazy]: TEXT {_literal(opener)}")
    if form.bare:
        text = rf"/\s*([^\s{re.escape(form.bare)}](?s:.*))?/"
        starts.append(f"{_literal(usual_rest)} calls")
    return "\n".join([f"start: {' | '.join(starts)}", f"TEXT: {text}", *rules])


def either(*grammars: str) -> str:
    return "start: " + " | ".join(map(_nested, grammars))


def final_grammar(answer: str, *, after_reasoning: bool) -> str:
    """What the worker compiles. Forcing is off, since it would need the tokenizer there."""
    gap = r"/\n{1,2}/? " if after_reasoning else ""
    return f'%llguidance {{"no_forcing": true}}\nstart: {gap}{_nested(answer)}'


def is_raw(tool: Tool, key: str) -> bool:
    """Whether a strict tool's argument stands between its tags as plain text, and not as JSON."""
    return _raw_value(tool, key) is not None


def _raw_value(tool: Tool, key: str) -> str | None:
    """A terminal for a string that only its length or a list restricts. Null is spelt out."""
    schema = resolved(tool.schema_of(key), tool.parameters)
    if not isinstance(schema, dict) or tool.types_of(key) - {"null"} != {"string"}:
        return None
    schema = {name: value for name, value in schema.items() if name not in _ANNOTATIONS}
    match schema:
        case {"anyOf": [inner, {"type": "null"}], **others} if not others:
            schema = resolved(inner, tool.parameters)
    if not isinstance(schema, dict):
        return None
    null = ' | "null"' if "null" in tool.types_of(key) else ""
    keywords = schema.keys() - {"type", "nullable", *_ANNOTATIONS}
    if keywords in ({"enum"}, {"const"}):
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        if not isinstance(values, list) or (null and ("null" in values or "None" in values)):
            return None
        words = [_literal("null" if value is None else str(value)) for value in values]
        return " | ".join(words) + (null if "anyOf" in tool.schema_of(key) else "")
    low, high = schema.get("minLength", 0), schema.get("maxLength", "")
    if keywords <= {"minLength", "maxLength"} and re.fullmatch(r"\d+,\d*", f"{low},{high}"):
        return f"/(?s:.{{{low},{high}}})/{null}"
    return None


def _json_arguments(tool: Tool) -> str:
    if not tool.enforced:
        return _json({"type": "object"}, _LOOSE_JSON)
    schema = checked(tool.parameters, tool.name) | {"type": "object"}
    if schema.keys() <= _FLAT_OBJECT:  # arguments that the tool does not know are of no use
        listed = dict.fromkeys(_required(schema), True) | schema.get("properties", {})
        schema = {"additionalProperties": False} | schema | {"properties": listed}
    return _json(schema, _TIGHT_JSON)


def _tagged_arguments(form: ToolFormat, tool: Tool) -> str:
    """A grammar of its own, so that its rules' names are free."""
    key_start, before, after = form.argument_parts
    end = after.rstrip()
    untagged = f"~({_ANY_TEXT} {_literal(end.strip())} {_ANY_TEXT})"
    if not tool.enforced:
        return _nested(
            f"start: ({_literal(key_start)} KEY VALUE)*\nKEY: /[^<>]+/ {_literal(before)}\n"
            f"VALUE: ({_ANY_TEXT} & {untagged}) {_literal(after)}"
        )
    root = checked(tool.parameters, tool.name, "#/$defs/root")
    schema = resolved(tool.parameters, tool.parameters)
    if not isinstance(schema, dict):
        raise ValueError(f"the parameters of {brief(tool.name)} are not an object")
    if unknown := {word for word in schema.keys() - _FLAT_OBJECT if not word.startswith("x-")}:
        raise ValueError(
            f"{brief(min(unknown))} at the top of the parameters of {brief(tool.name)} cannot be "
            "enforced in this model's markup"
        )
    required, steps, rules = _required(schema), [], []
    for index, key in enumerate(schema.get("properties", {}) | dict.fromkeys(required)):
        if (raw := _raw_value(tool, key)) is not None:
            value = f"VALUE{index}"
            rules.append(f"{value}: (({raw}) & {untagged}) {_literal(after)}")
        else:
            own = checked(tool.schema_of(key), f"{tool.name}.{key}", "#/$defs/root")
            if own is False and key not in required:
                continue
            whole = {"allOf": [own]} | ({"$defs": {"root": root}} if "$ref" in str(own) else {})
            value = f"{_json(whole, _TIGHT_JSON)} {_literal(after)}"
        steps.append(f"({_literal(key_start + key + before)} {value}){'?' * (key not in required)}")
    return _nested("\n".join([f'start: "" {" ".join(steps)}', *rules]))


def _required(schema: Schema) -> list[str]:
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError("required must be a list of names")
    return required


def _structural(stated: Any, layout: Schema) -> str:
    """Free text, in which each trigger has to go on as one of the structures."""
    try:
        tag = msgspec.convert(stated, _StructuralTag)
    except msgspec.ValidationError as error:
        raise ValueError(f"structural_tag takes structures and triggers: {error}") from None
    options = []
    for index, each in enumerate(tag.structures):
        trigger = next((t for t in tag.triggers if t and each.begin.startswith(t)), None)
        if trigger is None:
            raise ValueError(f"no trigger begins {brief(each.begin)}")
        body = _json(checked(each.schema, f"structures[{index}].schema"), layout)
        rest = f"{_literal(each.begin[len(trigger) :])} {body} {_literal(each.end)}"
        options.append(f"lead{tag.triggers.index(trigger)} {rest}")
    if not options:
        raise ValueError("structural_tag has no structures")
    leads = [f"lead{n}[lazy]: TEXT {_literal(trigger)}" for n, trigger in enumerate(tag.triggers)]
    return "\n".join([f"start: ({' | '.join(options)})* TEXT", f"TEXT: {_ANY_TEXT}", *leads])


def _decoded(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"the schema is a string that is not JSON: {error}") from None


def _json(schema: Schema | bool, layout: Schema) -> str:
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    close_objects(schema)
    return "%json " + json.dumps(schema | {"x-guidance": layout})


def _nested(grammar: str) -> str:
    return f"%lark {{\n{grammar}\n}}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

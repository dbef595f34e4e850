"""The tools that a request offers, and references to them, in forms that a template takes."""

import json
from collections.abc import Mapping
from typing import Any

from stoker.text.chat.probes import Abilities
from stoker.text.chat.turns import ToolReference, Turn

Json = dict[str, Any]

_SIMPLE_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def as_function(tool: Json) -> Json:
    """A chat tool of type `custom` takes free text, so the model sees a function of one string."""
    match tool:
        case {"type": "custom", "custom": {"name": str(name)} as custom}:
            function: Json = {"name": name}
            if custom.get("description") is not None:
                function["description"] = custom["description"]
            function["parameters"] = free_text_parameters(custom.get("format"))
            rest = {key: value for key, value in tool.items() if key != "custom"}
            return rest | {"type": "function", "function": function}
    return tool


def free_text_parameters(text_format: Any) -> Json:
    """`text_format` is a custom tool's `format`, as Responses or chat states it."""
    description = "The tool's whole input, as free text."
    match text_format:
        case {"syntax": str(syntax), "definition": str(definition)} | {
            "grammar": {"syntax": str(syntax), "definition": str(definition)}
        }:
            description += f" It must follow this {syntax} grammar:\n{definition}"
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def with_deferral(tool: Json, template: Abilities) -> Json:
    """A `defer_loading` beside the function moves into it, if the template acts on it there."""
    match tool:
        case {"defer_loading": deferred, "function": Mapping() as function}:
            rest = {key: value for key, value in tool.items() if key != "defer_loading"}
            if deferred and template.defers_tools:
                rest["function"] = {**function, "defer_loading": True}
            return rest
    return tool


def with_references(turns: list[Turn], tools: list[Json] | None, template: Abilities) -> list[Turn]:
    """A reference that the template would not expand to its tool becomes the tool's name."""
    if not any(isinstance(part, ToolReference) for turn in turns for part in _parts(turn)):
        return turns
    expanded = set()
    if tools and template.defers_tools:
        expanded = {str(_function(tool).get("name")) for tool in tools}
    recast = []
    for turn in turns:
        known = expanded if turn["role"] == "tool" else set()
        parts = [
            part.name if isinstance(part, ToolReference) and part.name not in known else part
            for part in _parts(turn)
        ]
        references = [part for part in parts if isinstance(part, ToolReference)]
        others = [part for part in parts if not isinstance(part, ToolReference)]
        if references and others and not template.shows_text_beside_references:
            recast += [turn | {"content": references}, turn | {"content": others}]
        else:
            recast.append(turn | {"content": parts} if parts else turn)
    return recast


def accepted_tools(
    tools: list[Json] | None, template: Abilities, variables: Json
) -> list[Json] | None:
    """The tools as they are if the template takes them. Otherwise it recasts those that fail.

    Templates that write out signatures, as Hermes' do, fail on a missing description or on a type
    that they do not know. Only the prompt changes: a grammar still enforces the real schema.
    """
    if template.takes_tools(tools, variables):
        return tools
    if not tools:
        return []
    if not template.takes_tools([_simplified(tools[0])], variables):
        return tools  # the fault lies elsewhere

    def accepted(tool: Json) -> Json:
        for form in (tool, _completed(tool)):
            if template.takes_tools([form], variables):
                return form
        return _simplified(tool)

    return list(map(accepted, tools))


def _parts(turn: Turn) -> list[Any]:
    content = turn["content"]
    return content if isinstance(content, list) else []


def _function(tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return dict(function) if isinstance(function, Mapping) else {}


def _completed(tool: Json) -> Json:
    """The tool with every optional field that templates take for granted."""
    function = {key: value for key, value in _function(tool).items() if value is not None}
    function.setdefault("description", "")
    stated = function.get("parameters")
    parameters = dict(stated) if isinstance(stated, Mapping) else {}
    function["parameters"] = {"type": "object", "properties": {}, "required": []} | parameters
    return {"type": "function", "function": function}


def _simplified(tool: Json) -> Json:
    """Each parameter gets one simple type. The rest of the schema goes into descriptions."""
    function = _completed(tool)["function"]
    parameters = dict(function["parameters"])
    properties, required = parameters.pop("properties"), parameters.pop("required")
    del parameters["type"]
    named = properties.items() if isinstance(properties, Mapping) else ()
    function["description"] = _described(function["description"], parameters)
    function["parameters"] = {
        "type": "object",
        "properties": {name: _simple_property(schema) for name, schema in named},
        "required": required if isinstance(required, list) else [],
    }
    return {"type": "function", "function": function}


def _simple_property(schema: Any) -> Json:
    rest = dict(schema) if isinstance(schema, Mapping) else {}
    description, stated = rest.pop("description", ""), rest.get("type")
    if stated in _SIMPLE_TYPES:
        del rest["type"]
    types = stated if isinstance(stated, list) else [stated]
    kind = next((each for each in types if each in _SIMPLE_TYPES), "string")
    return {"type": kind, "description": _described(description, rest)}


def _described(description: Any, keywords: Json) -> str:
    if not keywords:
        return str(description)
    schema = json.dumps(keywords, ensure_ascii=False, default=str)
    return f"{description} Schema: {schema}".lstrip()

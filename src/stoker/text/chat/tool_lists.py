"""Adapts a request's tool definitions, and references to them, to what a chat template accepts."""

import json
from collections.abc import Mapping
from typing import Any

from stoker.text.chat.probes import TemplateProbes
from stoker.text.chat.turns import ToolReference, Turn
from stoker.text.format_types import ToolFormat

Json = dict[str, Any]

_SIMPLE_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def as_function(tool: Json) -> Json:
    """Turns a tool of type `custom`, which takes free text, into a function of one string."""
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
    """Returns the schema of a custom tool, given its `format` from the Responses or chat API."""
    description = "The tool's whole input, as free text."
    match text_format:
        case {"syntax": str(syntax), "definition": str(definition)} | {
            "grammar": {"syntax": str(syntax), "definition": str(definition)}
        }:
            description += f" It must follow this {syntax} grammar:\n{definition}"
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def adapt_defer_loading(tool: Json, probes: TemplateProbes) -> Json:
    """Moves `defer_loading` into the function if the template acts on it, and else drops it."""
    match tool:
        case {"defer_loading": deferred, "function": Mapping() as function}:
            rest = {key: value for key, value in tool.items() if key != "defer_loading"}
            if deferred and probes.defers_tools:
                rest["function"] = {**function, "defer_loading": True}
            return rest
    return tool


def write_tool_list(tools: list[Json], tool_format: ToolFormat) -> str:
    """Returns the text that tells the model of its tools, where the template does not."""
    functions = json.dumps(list(map(_function_of, tools)), ensure_ascii=False, default=str)
    example = tool_format.write([("tool_name", {"parameter_name": "value"})])
    return tool_format.tool_list_layout.replace("{example}", example).replace("{tools}", functions)


def adapt_references(
    turns: list[Turn], tools: list[Json] | None, probes: TemplateProbes
) -> list[Turn]:
    """Replaces each tool reference that the template would not expand by the tool's name."""
    if not any(isinstance(part, ToolReference) for turn in turns for part in _parts_of(turn)):
        return turns
    tool_names = set()
    if tools and probes.defers_tools:
        tool_names = {str(_function_of(tool).get("name")) for tool in tools}
    adapted = []
    for turn in turns:
        expandable = tool_names if turn["role"] == "tool" else set()
        parts = [
            part.name if isinstance(part, ToolReference) and part.name not in expandable else part
            for part in _parts_of(turn)
        ]
        references = [part for part in parts if isinstance(part, ToolReference)]
        others = [part for part in parts if not isinstance(part, ToolReference)]
        if references and others and not probes.shows_text_beside_references:
            adapted += [turn | {"content": references}, turn | {"content": others}]
        else:
            adapted.append(turn | {"content": parts} if parts else turn)
    return adapted


def adapt_tools(
    tools: list[Json] | None, probes: TemplateProbes, variables: Json
) -> list[Json] | None:
    """Returns a list in which the tools that the template refuses are simplified.

    Returns `tools` itself if nothing needs to change, or if no change would help. Templates that
    write out function signatures fail on a missing description or on a type that they do not know.
    Only the prompt changes: a grammar still enforces the real schema.
    """
    if probes.accepts_tools(tools, variables):
        return tools
    if not tools:
        return []
    if not probes.accepts_tools([_simplify(tools[0])], variables):
        return tools  # the template fails for some other reason

    def adapt(tool: Json) -> Json:
        for candidate in (tool, _fill_optional_fields(tool)):
            if probes.accepts_tools([candidate], variables):
                return candidate
        return _simplify(tool)

    return list(map(adapt, tools))


def _parts_of(turn: Turn) -> list[Any]:
    content = turn["content"]
    return content if isinstance(content, list) else []


def _function_of(tool: Any) -> Json:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return _copy_if_mapping(function)


def _copy_if_mapping(value: Any) -> Json:
    return dict(value) if isinstance(value, Mapping) else {}


def _fill_optional_fields(tool: Json) -> Json:
    """Returns the tool with every optional field that templates take for granted."""
    function = {key: value for key, value in _function_of(tool).items() if value is not None}
    function.setdefault("description", "")
    parameters = _copy_if_mapping(function.get("parameters"))
    function["parameters"] = {"type": "object", "properties": {}, "required": []} | parameters
    return {"type": "function", "function": function}


def _simplify(tool: Json) -> Json:
    """Gives each parameter one simple type, and moves the rest of the schema into descriptions."""
    function = _fill_optional_fields(tool)["function"]
    other_keywords = dict(function["parameters"])
    properties = _copy_if_mapping(other_keywords.pop("properties"))
    required = other_keywords.pop("required")
    del other_keywords["type"]
    function["description"] = _describe(function["description"], other_keywords)
    function["parameters"] = {
        "type": "object",
        "properties": {name: _simplify_property(schema) for name, schema in properties.items()},
        "required": required if isinstance(required, list) else [],
    }
    return {"type": "function", "function": function}


def _simplify_property(schema: Any) -> Json:
    keywords = _copy_if_mapping(schema)
    description = keywords.pop("description", "")
    declared = keywords.get("type")
    if declared in _SIMPLE_TYPES:
        del keywords["type"]
    types = declared if isinstance(declared, list) else [declared]
    simple_type = next((name for name in types if name in _SIMPLE_TYPES), "string")
    return {"type": simple_type, "description": _describe(description, keywords)}


def _describe(description: Any, keywords: Json) -> str:
    """Appends schema keywords to a description, where the model can still read them."""
    if not keywords:
        return str(description)
    schema = json.dumps(keywords, ensure_ascii=False, default=str)
    return f"{description} Schema: {schema}".lstrip()

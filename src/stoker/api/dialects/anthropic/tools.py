"""The tools of a Messages request, as the functions of a chat request."""

from collections.abc import Iterable

import msgspec

from stoker.api.web.http import Json, convert
from stoker.contract.errors import RequestError, short_repr

TOOL_CHANGES = ("tool_addition", "tool_removal")  # types of block


class Tool(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


def chat_tools(declared: list[Tool], blocks: Iterable[Json]) -> list[Json]:
    """The tools on offer after the changes among `blocks`, since a template takes only one list."""
    tools = _changed(declared, [block for block in blocks if block.get("type") in TOOL_CHANGES])
    # The search that Anthropic's servers would run is absent, so nothing may wait for it.
    can_defer = not any(str(tool.type).startswith("tool_search_tool") for tool in tools)
    # Tools of other types are those that Anthropic's servers run, or its models know.
    return [_function(tool, can_defer) for tool in tools if tool.type in (None, "custom")]


def _changed(declared: list[Tool], changes: list[Json]) -> list[Tool]:
    if not changes:
        return declared
    known = {tool.name: tool for tool in declared}
    removed: set[str | None] = set()
    for change in changes:
        match change.get("tool"):
            case {"type": "tool_definition", "definition": dict(definition)}:
                tool = convert(definition, Tool)
            case {"type": "tool_reference", "name": str(name)} if name in known:
                tool = msgspec.structs.replace(known[name], defer_loading=None)
            case other:
                raise RequestError(
                    f"A {change['type']} block must define a tool or name a declared one, and "
                    f"{short_repr(other)} does neither.",
                    "messages",
                )
        if change["type"] == "tool_removal":
            removed.add(tool.name)
        else:
            known[tool.name] = tool
            removed.discard(tool.name)
    return [tool for name, tool in known.items() if name not in removed]


def _function(tool: Tool, can_defer: bool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    stated = {name: value for name, value in function.items() if value is not None}
    deferral = {"defer_loading": True} if tool.defer_loading and can_defer else {}
    return {"type": "function", "function": stated} | deferral

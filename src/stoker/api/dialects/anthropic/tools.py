"""Translates the tools of a Messages request to the functions of a chat request."""

from collections.abc import Iterable

import msgspec

from stoker.api.web.http import Json, convert, without_nulls
from stoker.contract.errors import RequestError, short_repr

# Blocks of these types change the tools in mid-conversation.
TOOL_CHANGE_TYPES = ("tool_addition", "tool_removal")


class Tool(msgspec.Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


def chat_tools(declared: list[Tool], blocks: Iterable[Json]) -> list[Json]:
    """Returns the tools on offer after all changes among `blocks`, as a template takes one list."""
    changes = [block for block in blocks if block.get("type") in TOOL_CHANGE_TYPES]
    tools = _apply_changes(declared, changes)
    # A deferred tool waits for a search to find it. Anthropic's own search does not run here, so a
    # request that relies on it gets all of its tools at once.
    can_defer = not any(str(tool.type).startswith("tool_search_tool") for tool in tools)
    # Tools of other types are left out, since only Anthropic's servers or models know them.
    return [
        _chat_function(tool, can_defer=can_defer) for tool in tools if tool.type in (None, "custom")
    ]


def _apply_changes(declared: list[Tool], changes: list[Json]) -> list[Tool]:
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


def _chat_function(tool: Tool, *, can_defer: bool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    chat_tool: Json = {"type": "function", "function": without_nulls(function)}
    if tool.defer_loading and can_defer:
        chat_tool["defer_loading"] = True
    return chat_tool

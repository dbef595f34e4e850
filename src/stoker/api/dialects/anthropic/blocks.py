"""Translates the content blocks of one turn of a Messages request to chat messages."""

import re
from typing import Any

import msgspec

from stoker.api.dialects.anthropic.tools import TOOL_CHANGE_TYPES
from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr

# Claude Code begins its system prompt with this line. It changes in every request, so it would
# defeat the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")
# Blocks of these types mean something only to Anthropic's servers, and are left out.
_IGNORED_TYPES = re.compile(
    "redacted_thinking|server_tool_use|.*_tool_result|mcp_tool_use|mcp_tool_listing|fallback"
)


def system_messages(content: str | list[Json]) -> list[Json]:
    """Returns one system message, or none if there is no text."""
    parts = _parts_of_content(content)
    if not all(isinstance(part, str) for part in parts):
        raise RequestError("A system prompt may hold only text.", "system")
    texts = [_BILLING_LINE.sub("", part) for part in parts]
    joined = "\n".join(text for text in texts if text)
    return [{"role": "system", "content": joined}] if joined else []


def user_messages(content: str | list[Json]) -> list[Json]:
    """Returns a tool message for each tool result, and then a user message for the rest."""
    messages: list[Json] = []
    parts = []
    for block in as_blocks(content):
        if block.get("type") == "tool_result":
            result = _chat_content(_parts_of_content(block.get("content") or ""))
            call_id = block.get("tool_use_id")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        else:
            parts += _parts_of_block(block)
    if parts or not messages:
        messages.append({"role": "user", "content": _chat_content(parts)})
    return messages


def assistant_messages(content: str | list[Json]) -> list[Json]:
    """Returns one assistant message, with the turn's text, reasoning and tool calls."""
    reasoning = []
    parts = []
    calls = []
    for block in as_blocks(content):
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                reasoning.append(text)
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case _:
                parts += _parts_of_block(block)
    turn = {"content": _chat_content(parts), "reasoning": "".join(reasoning), "tool_calls": calls}
    return [{"role": "assistant"} | {name: value for name, value in turn.items() if value}]


def as_blocks(content: Any) -> list[Any]:
    """Returns content as a list of blocks. It may also be one block, or a plain text."""
    if isinstance(content, list):
        return content
    if isinstance(content, dict):
        return [content]
    return [{"type": "text", "text": content}]


def _chat_content(parts: list[Any]) -> Any:
    """Returns a lone text as a plain string, which every template takes."""
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _parts_of_content(content: Any) -> list[Any]:
    return [part for block in as_blocks(content) for part in _parts_of_block(block)]


def _parts_of_block(block: Any) -> list[Any]:
    """Returns the block as parts of a chat message's content. A text part is a plain string."""
    match block:
        case {"type": "text", "text": str(text)}:
            return [text]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [{"type": "tool_reference", "name": name}]
        case {"type": "compaction"}:  # Its summary stands for earlier turns, unless it failed.
            return [block["content"]] if isinstance(block.get("content"), str) else []
        case {"type": "browser_state"}:
            state = {name: block[name] for name in ("tabs", "state_changes") if block.get(name)}
            return [msgspec.json.encode(state).decode()]
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return [{"type": "image_url", "image_url": "data:;base64," + data}]
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return [{"type": "image_url", "image_url": url}]
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return [text]
        case {"type": "document", "source": {"content": content}}:
            return _parts_of_content(content)
        case {"type": "search_result", "content": content}:
            return _parts_of_content(content)
        case {"type": str(kind)} if kind in TOOL_CHANGE_TYPES or _IGNORED_TYPES.fullmatch(kind):
            return []
        case {"type": str(kind)}:
            raise RequestError(
                f"A {short_repr(kind)} block is malformed, out of place or not supported.",
                "messages",
            )
    raise RequestError("Every content block must be an object with a type.", "messages")

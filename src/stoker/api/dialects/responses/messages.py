"""Translates the items of a Responses conversation to chat messages.

The reasoning, the text and the calls of one reply are separate items, but one chat message.
"""

import re
from typing import Any

import msgspec

from stoker.api.dialects.responses.tools import BUILT_IN_TOOLS, ToolSet, flat_name
from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr

# These are the calls of tools that the client runs.
_CALL_TYPES = ("function_call", "custom_tool_call", *(f"{name}_call" for name in BUILT_IN_TOOLS))
# Any other item that matches this comes from a tool that OpenAI hosts, and is left out.
_HOSTED_TYPES = re.compile(r"\w+_call(_output)?|mcp_\w+|compaction\w*|program(_output)?")


def translate_items(items: list[Json], tool_set: ToolSet) -> list[Json]:
    """Returns the chat messages. It adds any tools that the items define to `tool_set`."""
    messages: list[Json] = []
    for item in items:
        _add_item(messages, item, tool_set)
    for message in messages:
        if "reasoning" in message:  # Until now, this was a list of texts.
            message["reasoning"] = "\n".join(message["reasoning"])
    return messages


def _add_item(messages: list[Json], item: Json, tool_set: ToolSet) -> None:
    kind = item.get("type") or "message"
    if not isinstance(kind, str):
        raise RequestError("An input item's type must be a string.", "input")
    if kind == "message" and item.get("role") == "assistant":
        turn = _assistant_turn(messages, closed_by=("content",))
        _add_content(turn, _chat_content(item.get("content")))
    elif kind == "message":
        messages.append({"role": item.get("role"), "content": _chat_content(item.get("content"))})
    elif kind == "reasoning":
        if text := _joined_texts(item.get("content")) or _joined_texts(item.get("summary")):
            turn = _assistant_turn(messages, closed_by=("reasoning", "content"))
            turn.setdefault("reasoning", []).append(text)
    elif kind in _CALL_TYPES:
        function = {"name": flat_name(item), "arguments": _call_arguments(kind, item)}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        turn = _assistant_turn(messages, closed_by=())
        turn.setdefault("tool_calls", []).append(call)
    elif kind.removesuffix("_output") in _CALL_TYPES or kind == "tool_search_output":
        messages.append(_tool_message(kind, item, tool_set))
    elif kind == "additional_tools":
        tool_set.add(item.get("tools"))
    elif not _HOSTED_TYPES.fullmatch(kind):
        raise RequestError(f"Input items of type {short_repr(kind)} are not supported.", "input")


def _assistant_turn(messages: list[Json], *, closed_by: tuple[str, ...]) -> Json:
    """Returns the assistant's message that an item belongs to, which it appends if need be.

    An item begins a new message if the last already has one of the fields in `closed_by`. A
    message with calls always stays open, so that nothing comes between them and their results.
    """
    last = messages[-1] if messages else {}
    is_closed = "tool_calls" not in last and any(name in last for name in closed_by)
    if last.get("role") != "assistant" or is_closed:
        messages.append({"role": "assistant"})
    return messages[-1]


def _add_content(turn: Json, content: Any) -> None:
    if turn.get("content"):
        turn["content"] = _as_parts(turn["content"])
        turn["content"] += _as_parts(content)
    else:  # A list is copied, since it may grow here and the item may yet be stored.
        turn["content"] = content.copy() if isinstance(content, list) else content


def _tool_message(kind: str, item: Json, tool_set: ToolSet) -> Json:
    output = item.get("output")
    if kind == "tool_search_output":
        found = tool_set.add_found(item.get("tools") or [])
        output = [{"type": "tool_reference", "name": name} for name in found] or "[]"
    elif output is None:
        output = item.get("status")
    if kind == "shell_call_output" or isinstance(output, dict):
        output = msgspec.json.encode(output).decode()
    call_id = item.get("call_id") or item.get("id")
    return {"role": "tool", "tool_call_id": call_id, "content": _chat_content(output)}


def _call_arguments(kind: str, call: Json) -> Any:
    """Returns a call's arguments as the model would have written them."""
    if kind == "custom_tool_call":
        return {"input": call.get("input")}
    built_in = BUILT_IN_TOOLS.get(kind.removesuffix("_call"))
    if not built_in:
        return call.get("arguments")
    arguments = call.get(built_in.arguments_field)
    if kind == "tool_search_call" or not isinstance(arguments, dict):
        return arguments  # A client may give its search any parameters.
    known = built_in.parameters["properties"]
    return {key: value for key, value in arguments.items() if key in known and value is not None}


def _chat_content(content: Any) -> Any:
    """Returns a lone text part as a plain string, which every template takes."""
    match content:
        case [{"type": "input_text" | "output_text", "text": str(text)}]:
            return text
    return content


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]


def _joined_texts(parts: Any) -> str:
    if not isinstance(parts, list):
        return ""
    texts = [part.get("text") for part in parts if isinstance(part, dict)]
    return "\n".join(text for text in texts if isinstance(text, str))

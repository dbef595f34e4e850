"""Validates a request's messages, and normalises each into a turn."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.contract.errors import RequestError, short_repr
from stoker.text.json_text import parse_arguments

# A turn is a normalised message. It has no null fields, and has `tool_calls` only if there are any.
# Its `content` is a string, or a list of strings, `ImagePart`s and `ToolReference`s.
Turn = dict[str, Any]

# Chat templates read an assistant's reasoning under any of these names.
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_LEGACY_CALL_ID = "call_0"  # OpenAI's older `function_call` has no id of its own


class ImagePart(NamedTuple):
    source: Any  # a URL or a PIL image


class ToolReference(NamedTuple):
    """A tool that a tool search has found. Some templates show its definition in this place."""

    name: str


def read_turn(message: Any, *, arguments_as_text: bool = False) -> Turn:
    """Returns a message as a turn, with reasoning and tool calls as templates expect them.

    A call's arguments become a mapping, or with `arguments_as_text` the JSON text of one.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Every message must be an object with a role.", "messages")
    turn = {name: value for name, value in message.items() if value is not None}
    if turn["role"].lower() in _ROLES:
        turn["role"] = turn["role"].lower()
    content = turn.get("content") or ""
    parts = content if isinstance(content, list | tuple) else [content]

    reasoning_in_parts = "".join(_reasoning_of_part(part) or "" for part in parts)
    reasoning = turn.get("reasoning") or reasoning_in_parts or turn.get("reasoning_content")
    if reasoning is None:
        reasoning = turn.get("thinking")
    if isinstance(reasoning, str):
        turn |= dict.fromkeys(REASONING_FIELDS, reasoning)

    calls = turn.pop("tool_calls", None)
    # Clients that assemble a message from a stream may leave `function_call` blank.
    legacy_call = turn.get("function_call")
    if not calls and isinstance(legacy_call, Mapping) and legacy_call.get("name"):
        calls = [{"id": _LEGACY_CALL_ID, "function": legacy_call}]
    if turn["role"] == "function":
        turn.setdefault("tool_call_id", _LEGACY_CALL_ID)
    if calls and turn["role"] == "assistant":
        if not isinstance(calls, list | tuple):
            raise RequestError("tool_calls must be a list.", "messages")
        turn["tool_calls"] = [_read_call(call, as_text=arguments_as_text) for call in calls]

    if not isinstance(content, str):
        content = [_read_part(part) for part in parts if _reasoning_of_part(part) is None] or ""
    return turn | {"content": content}


def turn_kind(turn: Turn) -> str:
    """Returns the role, or "calling" for a turn with tool calls, which templates treat apart."""
    return "calling" if "tool_calls" in turn else str(turn["role"])


def with_reasoning_fields(turn: Turn) -> Turn:
    """Returns the turn with empty reasoning, if it is the assistant's and has none."""
    return dict.fromkeys(REASONING_FIELDS, "") | turn if turn["role"] == "assistant" else turn


def turn_text(turn: Turn) -> str:
    """Returns the turn's text, with its parts joined by newlines as vLLM joins them."""
    content = turn["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part for part in content if isinstance(part, str))


def _reasoning_of_part(part: Any) -> str | None:
    """Returns the text of a `thinking` part, which gateways for Anthropic's API send back."""
    match part:
        case {"type": "thinking", "thinking": str(text)}:
            return text
    return None


def _read_call(call: Any, *, as_text: bool) -> dict[str, Any]:
    """Returns a function call whose arguments are an object, even if the call was truncated."""
    match call:
        case {"function": {"name": str(name)} as function}:
            original = function.get("arguments")
        case {"custom": {"name": str(name), "input": str(text)}}:
            original = {"input": text}
        case _:
            raise RequestError("Every tool call needs a function with a name.", "messages")
    parsed = parse_arguments(original) if isinstance(original, str) else original
    arguments: Any = {}
    if isinstance(parsed, Mapping):
        arguments = {str(key): value for key, value in parsed.items()}
    if as_text and arguments and isinstance(original, str):
        arguments = original
    elif as_text:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_part(part: Any) -> str | ImagePart | ToolReference:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "tool_reference", "name": str(name)}:
            return ToolReference(name)
        case {"image_url": str(url) | {"url": str(url)}}:
            return ImagePart(url)
        case {"image_pil": image} | {"type": "image", "image": image}:
            return ImagePart(image)
        case {"type": "image_url" | "input_image" as kind}:
            raise RequestError(f"An {kind} part needs a URL.", "messages")
        case {"type": str(kind)} if not kind.endswith("text"):
            raise RequestError(
                f"{short_repr(kind)} parts are not supported. Content may be text or images, "
                "but not video, audio or files.",
                "messages",
            )
    raise RequestError("A message's content must be a string or a list of parts.", "messages")

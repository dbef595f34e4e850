"""Messages as callers send them, checked and brought to one form."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.contract.errors import RequestError, short_repr
from stoker.text.schemas import parse_arguments

# A message whose content is a string, or a list of strings, images and references to tools.
Turn = dict[str, Any]

# Templates read an assistant's reasoning under any of these names.
THOUGHT_FIELDS = ("reasoning", "reasoning_content", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool")


class ImagePart(NamedTuple):
    source: Any  # a URL or a PIL image


class ToolReference(NamedTuple):
    """A tool that a search has found. Some templates show its definition in this place."""

    name: str


def read_turn(message: Any, *, argument_text: bool = False) -> Turn:
    """A copy without nulls, with reasoning and tool calls as templates expect them.

    A call's arguments become a mapping, or with `argument_text` the JSON text of one.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Every message must be an object with a role.", "messages")
    turn = {name: value for name, value in message.items() if value is not None}
    role = turn["role"] = turn["role"].lower() if turn["role"].lower() in _ROLES else turn["role"]
    content = turn.get("content") or ""
    parts = content if isinstance(content, list | tuple) else [content]
    thinking = "".join(_thought(part) or "" for part in parts)
    thought = turn.get("reasoning") or thinking or turn.get("reasoning_content")
    if thought is None:
        thought = turn.get("thinking")
    if isinstance(thought, str):
        turn |= dict.fromkeys(THOUGHT_FIELDS, thought)
    calls = turn.pop("tool_calls", None)
    # This is OpenAI's older form of one call. Clients that add up a stream may leave it blank.
    older = turn.get("function_call")
    if not calls and isinstance(older, Mapping) and older.get("name"):
        calls = [{"id": "call_0", "function": older}]
    if role == "function":
        turn.setdefault("tool_call_id", "call_0")
    if calls and role == "assistant":
        if not isinstance(calls, list | tuple):
            raise RequestError("tool_calls must be a list.", "messages")
        turn["tool_calls"] = [_read_call(call, argument_text) for call in calls]
    if isinstance(content, str):
        return turn | {"content": content}
    return turn | {"content": [_read_part(part) for part in parts if _thought(part) is None] or ""}


def turn_kind(turn: Turn) -> str:
    """Its role, or "calling" if it has calls, since templates treat such turns apart."""
    return "calling" if "tool_calls" in turn else str(turn["role"])


def with_thought(turn: Turn) -> Turn:
    """An assistant's turn that has no reasoning gets an empty one."""
    return dict.fromkeys(THOUGHT_FIELDS, "") | turn if turn["role"] == "assistant" else turn


def turn_text(turn: Turn) -> str:
    """Parts are joined by newlines, as vLLM joins them."""
    content = turn["content"]
    if isinstance(content, str):
        return content
    return "\n".join(part for part in content if isinstance(part, str))


def _thought(part: Any) -> str | None:
    """Gateways that also speak Anthropic's dialect send reasoning back as a part."""
    match part:
        case {"type": "thinking", "thinking": str(text)}:
            return text
    return None


def _read_call(call: Any, argument_text: bool) -> dict[str, Any]:
    """Arguments become a mapping, even those of a call that was cut short."""
    match call:
        case {"function": {"name": str(name)} as function}:
            given = function.get("arguments")
        case {"custom": {"name": str(name), "input": str(text)}}:
            given = {"input": text}
        case _:
            raise RequestError("Every tool call needs a function with a name.", "messages")
    arguments: Any = parse_arguments(given) if isinstance(given, str) else given
    arguments = {str(k): v for k, v in arguments.items()} if isinstance(arguments, Mapping) else {}
    if argument_text:
        as_given = isinstance(given, str) and arguments
        arguments = given if as_given else json.dumps(arguments, ensure_ascii=False, default=str)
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

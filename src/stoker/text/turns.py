"""Messages as callers send them, checked and brought to one form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.contract.errors import RequestError, brief
from stoker.text.schemas import parse_arguments

Turn = dict[str, Any]  # a message whose content is a string, or a list of strings and images

_ROLES = ("system", "developer", "user", "assistant", "tool")


class ImagePart(NamedTuple):
    source: Any  # a URL or a PIL image


def read_turn(message: Any) -> Turn:
    """A copy without nulls, with reasoning and tool calls as templates expect them."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("Every message must be an object with a role.", "messages")
    turn = {name: value for name, value in message.items() if value is not None}
    role = turn["role"] = turn["role"].lower() if turn["role"].lower() in _ROLES else turn["role"]
    content = turn.get("content") or ""
    parts = content if isinstance(content, list | tuple) else [content]
    thinking = "".join(_thought(part) or "" for part in parts)
    thought = turn.get("reasoning") or thinking or turn.get("reasoning_content")
    if isinstance(thought, str):
        turn |= {"reasoning": thought, "reasoning_content": thought}
    if (calls := turn.pop("tool_calls", None)) and role == "assistant":
        if not isinstance(calls, list | tuple):
            raise RequestError("tool_calls must be a list.", "messages")
        turn["tool_calls"] = list(map(_read_call, calls))
    if isinstance(content, str):
        return turn | {"content": content}
    return turn | {"content": [_read_part(part) for part in parts if _thought(part) is None] or ""}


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


def _read_call(call: Any) -> dict[str, Any]:
    """Arguments become a mapping, even those of a call that was cut short."""
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments")
        case {"custom": {"name": str(name), "input": str(text)}}:
            arguments = {"input": text}
        case _:
            raise RequestError("Every tool call needs a function with a name.", "messages")
    if isinstance(arguments, str):
        arguments = parse_arguments(arguments)
    arguments = {str(k): v for k, v in arguments.items()} if isinstance(arguments, Mapping) else {}
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_part(part: Any) -> str | ImagePart:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"image_url": str(url) | {"url": str(url)}}:
            return ImagePart(url)
        case {"image_pil": image} | {"type": "image", "image": image}:
            return ImagePart(image)
        case {"type": "image_url" | "input_image" as kind}:
            raise RequestError(f"An {kind} part needs a URL.", "messages")
        case {"type": str(kind)} if not kind.endswith("text"):
            raise RequestError(
                f"{brief(kind)} parts are not supported. Content may be text or images, "
                "but not video, audio or files.",
                "messages",
            )
    raise RequestError("A message's content must be a string or a list of parts.", "messages")

"""From a Messages request to the fields of a chat request."""

import re
from typing import Any, Literal

import msgspec

from stoker.api.dialects.anthropic.tools import TOOL_CHANGES, Tool, chat_tools
from stoker.api.generate.schema import EXTENSIONS, refuse_unsupported
from stoker.api.web.http import Json, convert
from stoker.contract.errors import RequestError, short_repr

# Claude Code begins its system prompt with this line, and changes it in every request.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")
_MEANINGLESS_HERE = re.compile(
    "redacted_thinking|server_tool_use|.*_tool_result|mcp_tool_use|mcp_tool_listing|fallback"
)


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(msgspec.Struct):
    type: str
    budget_tokens: int | None = None


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: Json | None = None


class CountTokensRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    messages: list[Message]
    system: str | list[Json] | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None
    chat_template_kwargs: Json = {}


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: str = ""


def chat_fields(fields: Json, *, model_reasons: bool, counting: bool = False) -> Json:
    body = convert(fields, CountTokensRequest if counting else MessagesRequest)
    refuse_unsupported(fields)
    if fields.get("mcp_servers"):
        raise RequestError("mcp_servers is not supported.", "mcp_servers")
    messages = _system(body.system or "")
    for message in body.messages:
        convert_one = {"system": _system, "user": _user, "assistant": _assistant}[message.role]
        messages += convert_one(message.content)
    if not body.messages:
        raise RequestError("messages must not be empty.", "messages")
    messages = messages or _user("")  # they were all system turns with nothing to show
    last, output = messages[-1], body.output_config or OutputConfig()
    blocks = [block for message in body.messages for block in _blocks(message.content)]
    chat: Json = {name: fields.get(name) for name in (*EXTENSIONS, "max_tokens")} | {
        "messages": messages,
        "stop": fields.get("stop_sequences"),
        "tools": chat_tools(body.tools, blocks),
        "reasoning_effort": output.effort,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
    }
    if choice := body.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        chat["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if wanted := output.format or body.output_format:
        chat["response_format"] = {"type": wanted.get("type"), "json_schema": wanted}
    if thinking := body.thinking:
        enabled = thinking.type not in ("disabled", "between_tools")
        chat["chat_template_kwargs"] = {"enable_thinking": enabled} | body.chat_template_kwargs
        off = chat["chat_template_kwargs"]["enable_thinking"] is False
        if off and not output.effort:
            chat["reasoning_effort"] = "none"
        if model_reasons and chat["thinking_token_budget"] is None:
            # Some templates cannot turn thinking off, but a budget of nothing can.
            chat["thinking_token_budget"] = 0 if off else thinking.budget_tokens
    return {name: value for name, value in chat.items() if value is not None}


def _system(content: str | list[Json]) -> list[Json]:
    parts = [part for block in _blocks(content) for part in _parts(block)]
    if not all(isinstance(part, str) for part in parts):
        raise RequestError("A system prompt may hold only text.", "system")
    text = "\n".join(filter(None, (_BILLING_LINE.sub("", part) for part in parts)))
    return [{"role": "system", "content": text}] if text else []


def _user(content: str | list[Json]) -> list[Json]:
    """Each tool result becomes a message of its own, before the rest."""
    results, parts = [], []
    for block in _blocks(content):
        if block.get("type") == "tool_result":
            held = [part for each in _blocks(block.get("content") or "") for part in _parts(each)]
            result = {"tool_call_id": block.get("tool_use_id"), "content": _content(held)}
            results.append({"role": "tool"} | result)
        else:
            parts += _parts(block)
    return results + (
        [{"role": "user", "content": _content(parts)}] if parts or not results else []
    )


def _assistant(content: str | list[Json]) -> list[Json]:
    thoughts, parts, calls = [], [], []
    for block in _blocks(content):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case _:
                parts += _parts(block)
    turn = {"content": _content(parts), "reasoning": "".join(thoughts), "tool_calls": calls}
    return [{"role": "assistant"} | {name: value for name, value in turn.items() if value}]


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [_text(content)]


def _text(text: Any) -> Json:
    return text if isinstance(text, dict) else {"type": "text", "text": text}


def _content(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def _parts(block: Any) -> list[Any]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [text]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [{"type": "tool_reference", "name": name}]
        case {"type": "compaction"}:  # its summary stands for the turns before it, unless it failed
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
        case {"type": "document", "source": {"content": held}} | {
            "type": "search_result",
            "content": held,
        }:
            return [part for each in _blocks(held) for part in _parts(each)]
        case {"type": str(kind)} if kind in TOOL_CHANGES or _MEANINGLESS_HERE.fullmatch(kind):
            return []
        case {"type": str(kind)}:
            raise RequestError(
                f"A {short_repr(kind)} block is malformed, out of place or not supported.",
                "messages",
            )
    raise RequestError("Every content block must be an object with a type.", "messages")

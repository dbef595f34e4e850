"""Translates a Messages request to the fields of a chat request."""

from typing import Literal

import msgspec

from stoker.api.dialects.anthropic.blocks import (
    as_blocks,
    assistant_messages,
    system_messages,
    user_messages,
)
from stoker.api.dialects.anthropic.tools import Tool, chat_tools
from stoker.api.generate.schema import SHARED_CHAT_FIELDS, refuse_unsupported
from stoker.api.web.http import Json, convert, without_nulls
from stoker.contract.errors import RequestError

_TRANSLATORS = {"system": system_messages, "user": user_messages, "assistant": assistant_messages}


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
    """Returns the fields of the chat request that a Messages request stands for.

    `model_reasons` says that the model has a reasoning format. `counting` is for count_tokens,
    whose body has no `max_tokens`.
    """
    body = convert(fields, CountTokensRequest if counting else MessagesRequest)
    refuse_unsupported(fields)
    if fields.get("mcp_servers"):
        raise RequestError("mcp_servers is not supported.", "mcp_servers")
    messages = system_messages(body.system or "")
    for message in body.messages:
        messages += _TRANSLATORS[message.role](message.content)
    if not body.messages:
        raise RequestError("messages must not be empty.", "messages")
    if not messages:  # They were all system turns without text.
        messages = user_messages("")

    last = messages[-1]
    output = body.output_config or OutputConfig()
    blocks = [block for message in body.messages for block in as_blocks(message.content)]
    chat: Json = {name: fields.get(name) for name in SHARED_CHAT_FIELDS} | {
        "max_tokens": fields.get("max_tokens"),
        "messages": messages,
        "stop": fields.get("stop_sequences"),
        "tools": chat_tools(body.tools, blocks),
        "reasoning_effort": output.effort,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
    }
    if body.tool_choice:
        chat["tool_choice"] = _chat_tool_choice(body.tool_choice)
        chat["parallel_tool_calls"] = not body.tool_choice.disable_parallel_tool_use
    if output_format := output.format or body.output_format:
        chat["response_format"] = {"type": output_format.get("type"), "json_schema": output_format}
    if thinking := body.thinking:
        is_enabled = thinking.type not in ("disabled", "between_tools")
        chat["chat_template_kwargs"] = {"enable_thinking": is_enabled} | body.chat_template_kwargs
        is_off = chat["chat_template_kwargs"]["enable_thinking"] is False
        if is_off and not output.effort:
            chat["reasoning_effort"] = "none"
        if model_reasons and chat["thinking_token_budget"] is None:
            # Some templates cannot turn thinking off, but a budget of no tokens can.
            chat["thinking_token_budget"] = 0 if is_off else thinking.budget_tokens
    return without_nulls(chat)


def _chat_tool_choice(choice: ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type

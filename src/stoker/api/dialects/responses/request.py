"""Translates a Responses request to the fields of a chat request."""

from typing import Any, Literal

import msgspec

from stoker.api.dialects.responses.messages import translate_items
from stoker.api.dialects.responses.tools import ToolSet, flat_name
from stoker.api.generate.schema import SHARED_CHAT_FIELDS, refuse_unsupported
from stoker.api.web.http import Json, without_nulls
from stoker.contract.errors import RequestError
from stoker.contract.params import StructuredOutputs


class Reasoning(msgspec.Struct):
    effort: str | None = None


class Text(msgspec.Struct):
    format: Json | None = None


class ResponsesRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    text: Text | None = None
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []
    top_logprobs: int = 0
    metadata: dict[str, str] = {}
    stream: bool = False
    store: bool = True
    background: bool = False
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: Json = {}
    prompt_cache_key: str | int | None = None
    safety_identifier: str | int | None = None
    cache_salt: str = ""
    request_id: str | None = None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input


def chat_fields(fields: Json, body: ResponsesRequest, items: list[Json]) -> tuple[Json, ToolSet]:
    """Returns the chat request's fields, and the tools that its functions stand for.

    `items` is the whole conversation, with the items of earlier responses.
    """
    refuse_unsupported(fields)
    for name in ("conversation", "prompt"):
        if fields.get(name):
            raise RequestError(
                f"{name} is not supported; send input or previous_response_id.", name
            )
    tool_set = ToolSet()
    tool_set.add(body.tools)
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    messages += translate_items(items, tool_set)
    if not (items or messages):
        raise RequestError("input is needed, unless there is a previous_response_id.", "input")
    chat = {name: fields.get(name) for name in SHARED_CHAT_FIELDS} | {
        "messages": messages or [{"role": "user", "content": ""}],  # if all items were ignored
        "tools": tool_set.chat_tools,
        "tool_choice": _chat_tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tokens": body.max_output_tokens,
        "stop": fields.get("stop"),
        "reasoning_effort": body.reasoning.effort if body.reasoning else None,
        "include_reasoning": fields.get("include_reasoning"),
        "logprobs": "message.output_text.logprobs" in body.include or bool(body.top_logprobs),
        "top_logprobs": body.top_logprobs,
    }
    if body.truncation == "auto" and chat["truncate_prompt_tokens"] is None:
        chat["truncate_prompt_tokens"] = -1  # This keeps as many tokens as fit.
    if text_format := body.text and body.text.format:
        chat["response_format"] = {"type": text_format.get("type"), "json_schema": text_format}
    return without_nulls(chat), tool_set


def _chat_tool_choice(tool_choice: str | Json) -> Any:
    match tool_choice:
        case {"type": "allowed_tools", "tools": list(tools), **rest}:
            allowed = ToolSet()
            allowed.add(tools)
            if (mode := rest.get("mode") or "auto") == "none":
                return mode
            return {"allowed_tools": {"mode": mode, "tools": list(allowed.functions.values())}}
        case dict():
            return {"type": "function", "function": {"name": flat_name(tool_choice)}}
    return tool_choice

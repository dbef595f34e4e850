"""From a Responses request, and the items that came before it, to the fields of a chat request."""

import re
from typing import Any, Literal

import msgspec

from stoker.api.dialects.responses.tools import BUILT_IN, Toolbox, flat_name
from stoker.api.generate.schema import EXTENSIONS, refuse_unsupported
from stoker.api.web.http import Json
from stoker.contract.errors import RequestError, short_repr
from stoker.contract.params import StructuredOutputs

_CLIENT_CALLS = ("function_call", "custom_tool_call", *(f"{name}_call" for name in BUILT_IN))
_HOSTED_ITEMS = re.compile(r"\w+_call(_output)?|mcp_\w+|compaction\w*|program(_output)?")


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
        text = self.input
        return [{"role": "user", "content": text}] if isinstance(text, str) else text


def chat_fields(fields: Json, body: ResponsesRequest, items: list[Json]) -> tuple[Json, Toolbox]:
    """`items` is the whole conversation, earlier responses included."""
    refuse_unsupported(fields)
    for name in ("conversation", "prompt"):
        if fields.get(name):
            raise RequestError(
                f"{name} is not supported; send input or previous_response_id.", name
            )
    toolbox = Toolbox()
    toolbox.add(body.tools)
    messages: list[Json] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    for item in items:
        _append(messages, item, toolbox)
    for message in messages:
        if "reasoning" in message:
            message["reasoning"] = "\n".join(message["reasoning"])
    if not (items or messages):
        raise RequestError("input is needed, unless there is a previous_response_id.", "input")
    chat = {name: fields.get(name) for name in EXTENSIONS} | {
        "messages": messages or [{"role": "user", "content": ""}],  # every item was ignored
        "tools": toolbox.chat_tools,
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tokens": body.max_output_tokens,
        "stop": fields.get("stop"),
        "reasoning_effort": body.reasoning and body.reasoning.effort,
        "include_reasoning": fields.get("include_reasoning"),
        "logprobs": "message.output_text.logprobs" in body.include or bool(body.top_logprobs),
        "top_logprobs": body.top_logprobs,
    }
    if body.truncation == "auto" and chat["truncate_prompt_tokens"] is None:
        chat["truncate_prompt_tokens"] = -1
    if wanted := body.text and body.text.format:
        chat["response_format"] = {"type": wanted.get("type"), "json_schema": wanted}
    return {name: value for name, value in chat.items() if value is not None}, toolbox


def _tool_choice(stated: str | Json) -> Any:
    match stated:
        case {"type": "allowed_tools", "tools": list(tools), **rest}:
            listed = Toolbox()
            listed.add(tools)
            if (mode := rest.get("mode") or "auto") == "none":
                return mode
            return {"allowed_tools": {"mode": mode, "tools": list(listed.functions.values())}}
        case dict():
            return {"type": "function", "function": {"name": flat_name(stated)}}
    return stated


def _append(messages: list[Json], item: Json, toolbox: Toolbox) -> None:
    """The reasoning, text and calls of one reply are separate items, but one turn.

    A turn's `reasoning` is left as a list of texts.
    """

    def turn(*later_fields: str) -> Json:
        """A turn with calls stays open, so that nothing comes between them and their results."""
        last = messages[-1] if messages else {}
        is_over = "tool_calls" not in last and any(name in last for name in later_fields)
        if last.get("role") != "assistant" or is_over:
            messages.append({"role": "assistant"})
        return messages[-1]

    kind = item.get("type") or "message"
    if not isinstance(kind, str):
        raise RequestError("An input item's type must be a string.", "input")
    if kind == "message":
        if item.get("role") == "assistant":
            reply, content = turn("content"), _content(item.get("content"))
            if not reply.get("content"):
                reply["content"] = content.copy() if isinstance(content, list) else content
            else:
                reply["content"] = _parts(reply["content"])
                reply["content"] += _parts(content)
        else:
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
    elif kind == "reasoning":
        if thought := _texts(item.get("content")) or _texts(item.get("summary")):
            turn("reasoning", "content").setdefault("reasoning", []).append(thought)
    elif kind in _CLIENT_CALLS:
        function = {"name": flat_name(item), "arguments": _arguments(kind, item)}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        turn().setdefault("tool_calls", []).append(call)
    elif kind.removesuffix("_output") in _CLIENT_CALLS or kind == "tool_search_output":
        output = item.get("output")
        if kind == "tool_search_output":
            found = toolbox.add_found(item.get("tools") or [])
            output = [{"type": "tool_reference", "name": name} for name in found] or "[]"
        elif output is None:
            output = item.get("status")
        if kind == "shell_call_output" or isinstance(output, dict):
            output = msgspec.json.encode(output).decode()
        call_id = item.get("call_id") or item.get("id")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
    elif kind == "additional_tools":
        toolbox.add(item.get("tools"))
    elif not _HOSTED_ITEMS.fullmatch(kind):
        raise RequestError(f"Input items of type {short_repr(kind)} are not supported.", "input")


def _arguments(kind: str, call: Json) -> Any:
    if kind == "custom_tool_call":
        return {"input": call.get("input")}
    built_in = BUILT_IN.get(kind.removesuffix("_call"))
    given = call.get(built_in.field if built_in else "arguments")
    if not built_in or kind == "tool_search_call" or not isinstance(given, dict):
        return given
    known = built_in.parameters["properties"]
    return {key: value for key, value in given.items() if key in known and value is not None}


def _content(content: Any) -> Any:
    """A lone text part is as good as its string, which every template takes."""
    match content:
        case [{"type": "input_text" | "output_text", "text": str(text)}]:
            return text
    return content


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content or ""]


def _texts(parts: Any) -> str:
    listed = parts if isinstance(parts, list) else []
    texts = [part.get("text") for part in listed if isinstance(part, dict)]
    return "\n".join(text for text in texts if isinstance(text, str))

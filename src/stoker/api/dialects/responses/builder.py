"""Builds a response's output from updates, and yields the stream's event for each change."""

import time
from collections.abc import Iterator

from stoker.api.dialects.responses.tools import BUILT_IN_TOOLS, DeclaredTool
from stoker.api.generate.custom_tools import CustomInputDecoder
from stoker.api.generate.logprobs import logprob_entries
from stoker.api.generate.reader import ChoiceUpdate
from stoker.api.web.errors import error_message, error_status
from stoker.api.web.http import Json
from stoker.text.json_text import parse_arguments
from stoker.text.replies.parser import ReplyDelta
from stoker.tokenizer.tokenizer import Tokenizer

_ITEM_TYPE_OF_DELTA = {"reasoning": "reasoning", "text": "message"}
_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}
_BUILT_IN_ID_PREFIX = "tc"
# An item's text streams as NAME.delta and NAME.done events. A built-in tool's call has none.
_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponseBuilder:
    """Fills in `response`. One output item is open at a time, and is appended when it closes."""

    def __init__(
        self,
        response: Json,
        declared_tools: dict[str, DeclaredTool],
        tokenizer: Tokenizer,
        *,
        include_reasoning: bool,
    ) -> None:
        self.response = response
        # The key goes into each item's id, so that a reference to the item finds its response.
        self._key = response["id"].removeprefix("resp_")
        self._declared_tools = declared_tools
        self._tokenizer = tokenizer
        self._include_reasoning = include_reasoning
        self._num_events = 0
        self._logprobs_start = 0  # the first token whose logprobs no delta has taken yet
        # The rest belong to the open item.
        self._item: Json | None = None  # without its text and status
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._custom_input = CustomInputDecoder()

    def begin(self) -> list[Json]:
        created = self._response_event("created")
        self.response["status"] = "in_progress"
        return [created, self._response_event("in_progress")]

    def add(self, update: ChoiceUpdate) -> Iterator[Json]:
        for delta in update.deltas:
            if delta.kind != "reasoning" or self._include_reasoning:
                yield from self._add_delta(update, delta)
            self._logprobs_start = update.span.stop
        if update.finish_reason:
            yield from self._finish(update)

    def fail(self, error: Exception) -> list[Json]:
        events = list(self._close_item("incomplete"))
        code = "invalid_prompt" if error_status(error) < 500 else "server_error"
        self.response["status"] = "failed"
        self.response["error"] = {"code": code, "message": error_message(error)}
        return [*events, self._response_event("failed")]

    def cancel(self) -> list[Json]:
        self.response["status"] = "cancelled"
        return list(self._close_item("incomplete"))

    def _finish(self, update: ChoiceUpdate) -> Iterator[Json]:
        hit_limit = update.finish_reason == "length"
        item_is_cut = hit_limit or update.reader.parser.call_is_open
        yield from self._close_item("incomplete" if item_is_cut else "completed")
        status = "incomplete" if hit_limit else "completed"
        self.response |= {
            "status": status,
            "completed_at": None if hit_limit else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if hit_limit else None,
            "usage": _usage(update),
        }
        yield self._response_event(status)

    def _add_delta(self, update: ChoiceUpdate, delta: ReplyDelta) -> Iterator[Json]:
        if delta.kind == "call":
            yield from self._close_item("completed")
            yield from self._open_item(self._call_item(update, delta.text))
            return
        needed_type = _ITEM_TYPE_OF_DELTA.get(delta.kind)  # Arguments go to the open call.
        if needed_type and (not self._item or self._item["type"] != needed_type):
            yield from self._close_item("completed")
            yield from self._open_item({"type": needed_type})
        if not self._item:
            return

        item_type = self._item["type"]
        fields: Json = {"delta": delta.text}
        if item_type == "custom_tool_call":
            fields["delta"] = self._custom_input.feed(delta.text)
        elif item_type == "message":
            span = slice(self._logprobs_start, update.span.stop)
            fields["logprobs"] = logprob_entries(self._tokenizer, update.choice, span)
            self._logprobs += fields["logprobs"]
        self._texts.append(fields["delta"])
        if fields["delta"] and item_type in _TEXT_EVENTS:
            yield self._content_event(f"{_TEXT_EVENTS[item_type]}.delta", fields)

    def _call_item(self, update: ChoiceUpdate, function_name: str) -> Json:
        """Returns a call's item, of the type that suits how the client declared the tool."""
        tool = self._declared_tools.get(function_name, DeclaredTool("function", function_name))
        call_id = update.reader.new_call_id("call_")
        if tool.type in BUILT_IN_TOOLS:
            item = {"type": f"{tool.type}_call", "call_id": call_id}
            if tool.type == "tool_search":
                item["execution"] = "client"
            return item
        item_type = "custom_tool_call" if tool.type == "custom" else "function_call"
        item = {"type": item_type, "call_id": call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        return item

    def _open_item(self, item: Json) -> Iterator[Json]:
        prefix = _ID_PREFIXES.get(item["type"], _BUILT_IN_ID_PREFIX)
        self._item = {"id": f"{prefix}_{self._key}_{len(self.response['output'])}"} | item
        self._texts = []
        self._logprobs = []
        self._custom_input = CustomInputDecoder()
        empty = self._item_so_far("in_progress")
        if "content" in empty:
            yield self._item_event("output_item.added", empty | {"content": []})
            yield self._content_event("content_part.added", {"part": empty["content"][0]})
        else:
            yield self._item_event("output_item.added", empty)

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._item:
            return
        item_type = self._item["type"]
        if item_type == "custom_tool_call" and (rest := self._custom_input.finish()):
            self._texts.append(rest)
            yield self._content_event(f"{_TEXT_EVENTS[item_type]}.delta", {"delta": rest})
        item = self._item_so_far(status)
        if "content" in item:
            (part,) = item["content"]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._content_event(f"{_TEXT_EVENTS[item_type]}.done", fields)
            yield self._content_event("content_part.done", {"part": part})
        elif item_type in _TEXT_EVENTS:
            fields = {name: item[name] for name in ("name", "arguments", "input") if name in item}
            yield self._content_event(f"{_TEXT_EVENTS[item_type]}.done", fields)
        yield self._item_event("output_item.done", item)
        # Earlier events refer to the old list, so it must not change.
        self.response["output"] = [*self.response["output"], item]
        self._item = None

    def _item_so_far(self, status: str) -> Json:
        assert self._item
        item = self._item | {"status": status}
        text = "".join(self._texts)
        match item["type"]:
            case "reasoning":
                return item | {"summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            case "message":
                part = {"type": "output_text", "text": text, "annotations": []}
                content = [part | {"logprobs": list(self._logprobs)}]
                return item | {"role": "assistant", "content": content}
            case "function_call":
                return item | {"arguments": text}
            case "custom_tool_call":
                return item | {"input": text}
        built_in = BUILT_IN_TOOLS[item["type"].removesuffix("_call")]
        return item | {built_in.arguments_field: built_in.defaults | parse_arguments(text)}

    def _response_event(self, name: str) -> Json:
        return self._event(name, {"response": dict(self.response)})

    def _item_event(self, name: str, item: Json) -> Json:
        return self._event(name, {"output_index": len(self.response["output"]), "item": item})

    def _content_event(self, name: str, fields: Json) -> Json:
        """Returns an event about the content of the open item."""
        assert self._item
        location = {"output_index": len(self.response["output"]), "item_id": self._item["id"]}
        if self._item["type"] in ("reasoning", "message"):
            location["content_index"] = 0
        return self._event(name, location | fields)

    def _event(self, name: str, fields: Json) -> Json:
        sequence_number = self._num_events
        self._num_events += 1
        return {"type": f"response.{name}", "sequence_number": sequence_number, **fields}


def _usage(update: ChoiceUpdate) -> Json:
    choice = update.choice
    return {
        "input_tokens": len(choice.prompt.tokens),
        "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(choice.tokens),
        "output_tokens_details": {"reasoning_tokens": update.reader.num_reasoning_tokens},
        "total_tokens": len(choice.prompt.tokens) + len(choice.tokens),
    }

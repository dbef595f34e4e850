"""Builds a response from updates. The events that say so are its stream."""

import time
from collections.abc import Iterator
from typing import Any

from stoker.api.dialects.responses.tools import BUILT_IN, Origin
from stoker.api.generate.custom_tools import CustomInput
from stoker.api.generate.job import Update
from stoker.api.generate.logprobs import logprob_entries
from stoker.api.web.http import Json, describe
from stoker.text.json_text import parse_arguments
from stoker.text.replies.parser import ReplyDelta
from stoker.tokenizer.tokenizer import Tokenizer

# For each type of item: the prefix of its id, and the name of its delta and done events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class ResponseBuilder:
    def __init__(
        self, response: Json, key: str, origins: dict[str, Origin], tokenizer: Tokenizer
    ) -> None:
        """`key` goes into the ids of the items, so that a reference to one finds its response."""
        self.response = response
        self._key, self._origins, self._tokenizer = key, origins, tokenizer
        self._count = 0  # events
        self._item: Json | None = None  # the open one, without its text
        self._text: list[str] = []  # of the open item
        self._logprobs: list[Json] = []
        self._input = CustomInput()  # of the open item, if it calls a custom tool
        self._scored = 0  # tokens whose log-probabilities are dealt with

    def begin(self) -> list[Json]:
        created = self._lifecycle("created")
        self.response["status"] = "in_progress"
        return [created, self._lifecycle("in_progress")]

    def add(self, update: Update, *, with_reasoning: bool) -> Iterator[Json]:
        for piece in update.pieces:
            if piece.kind != "reasoning" or with_reasoning:
                yield from self._add_piece(update, piece)
            self._scored = update.span.stop
        if not update.finish_reason:
            return
        cut = update.finish_reason == "length"
        unfinished = cut or update.reader.parser.call_is_open
        yield from self._close("incomplete" if unfinished else "completed")
        choice, status = update.choice, "incomplete" if cut else "completed"
        self.response |= {
            "status": status,
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": len(choice.prompt.tokens),
                "input_tokens_details": {
                    "cached_tokens": choice.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": len(choice.tokens),
                "output_tokens_details": {"reasoning_tokens": update.reader.reasoning_tokens},
                "total_tokens": len(choice.prompt.tokens) + len(choice.tokens),
            },
        }
        yield self._lifecycle(status)

    def fail(self, error: Exception) -> list[Json]:
        events = list(self._close("incomplete"))
        message, status = describe(error)
        code = "invalid_prompt" if status < 500 else "server_error"
        self.response |= {"status": "failed", "error": {"code": code, "message": message}}
        return [*events, self._lifecycle("failed")]

    def cancel(self) -> list[Json]:
        self.response["status"] = "cancelled"
        return list(self._close("incomplete"))

    def _add_piece(self, update: Update, piece: ReplyDelta) -> Iterator[Json]:
        kind = {"reasoning": "reasoning", "text": "message"}.get(piece.kind)
        if piece.kind == "call" or (kind and (not self._item or self._item["type"] != kind)):
            yield from self._close("completed")
            yield from self._open(kind or self._call(update, piece.text))
        if piece.kind == "call" or not self._item:
            return
        kind, delta = self._item["type"], piece.text
        more: Json = {}
        if kind == "custom_tool_call":
            delta = self._input.feed(delta)
        elif kind == "message":
            span = slice(self._scored, update.span.stop)
            more = {"logprobs": logprob_entries(self._tokenizer, update.choice, span)}
            self._logprobs += more["logprobs"]
        self._text.append(delta)
        if delta and kind in _ITEMS:
            yield self._item_event(f"{_ITEMS[kind][1]}.delta", delta=delta, **more)

    def _call(self, update: Update, name: str) -> Json:
        kind, name, namespace = self._origins.get(name, Origin("function", name))
        call: Json = {"call_id": update.reader.new_call_id("call_")}
        if kind in BUILT_IN:
            return (
                {"type": f"{kind}_call"}
                | call
                | ({"execution": "client"} if "search" in kind else {})
            )
        call |= {"name": name} | ({"namespace": namespace} if namespace else {})
        return {"type": "custom_tool_call" if kind == "custom" else "function_call"} | call

    def _open(self, item: str | Json) -> Iterator[Json]:
        item = {"type": item} if isinstance(item, str) else item
        prefix = _ITEMS.get(item["type"], ("tc",))[0]
        self._item = {"id": f"{prefix}_{self._key}_{len(self.response['output'])}"} | item
        self._text, self._logprobs, self._input = [], [], CustomInput()
        empty = self._filled("in_progress")
        if "content" not in empty:
            yield self._item_event("output_item.added", item=empty)
            return
        yield self._item_event("output_item.added", item=empty | {"content": []})
        yield self._item_event("content_part.added", part=empty["content"][0])

    def _close(self, status: str) -> Iterator[Json]:
        if not self._item:
            return
        kind = self._item["type"]
        if kind == "custom_tool_call" and (rest := self._input.finish()):
            self._text.append(rest)
            yield self._item_event(f"{_ITEMS[kind][1]}.delta", delta=rest)
        item = self._filled(status)
        if "content" in item:
            (part,) = item["content"]
            said = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{_ITEMS[kind][1]}.done", **said)
            yield self._item_event("content_part.done", part=part)
        elif kind in _ITEMS:
            said = {name: item[name] for name in ("name", "arguments", "input") if name in item}
            yield self._item_event(f"{_ITEMS[kind][1]}.done", **said)
        yield self._item_event("output_item.done", item=item)
        self.response["output"] = [*self.response["output"], item]  # earlier events keep theirs
        self._item = None

    def _filled(self, status: str) -> Json:
        """The open item, with its text so far."""
        assert self._item
        item, text = self._item | {"status": status}, "".join(self._text)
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
        built_in = BUILT_IN[item["type"].removesuffix("_call")]
        return item | {built_in.field: built_in.defaults | parse_arguments(text)}

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        assert self._item
        place: Json = {"output_index": len(self.response["output"])}
        if "item" not in fields:
            place["item_id"] = self._item["id"]
            place |= {"content_index": 0} if self._item["type"] in ("reasoning", "message") else {}
        return self._event(name, **place, **fields)

    def _lifecycle(self, name: str) -> Json:
        return self._event(name, response=dict(self.response))

    def _event(self, event: str, /, **fields: Any) -> Json:
        self._count += 1
        return {"type": f"response.{event}", "sequence_number": self._count - 1, **fields}

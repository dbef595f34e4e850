"""Reads a choice's new tokens from the engine, and splits their text with the reply parser.

A *choice* is one of the `n` replies to a prompt. The engine tracks each as a `RequestState`.
"""

import uuid
from typing import NamedTuple

from stoker.contract.messages import FinishReason
from stoker.engine.request_state import RequestState
from stoker.text.replies.parser import ReplyDelta, ReplyParser, ReplyShape

_CALL_ID_LENGTH = 24  # characters after the prefix


class ChoiceUpdate(NamedTuple):
    """What one read of a choice found. For a reply that is not streamed, that is all of it."""

    reader: "ChoiceReader"
    span: slice  # of the choice's tokens
    # These are runs of reasoning, text, a call's name or its arguments. Only calls repeat a kind.
    deltas: list[ReplyDelta]
    num_earlier_calls: int  # the tool calls that began before this update
    finish_reason: FinishReason | None

    @property
    def choice(self) -> RequestState:
        return self.reader.choice

    @property
    def text(self) -> str:
        """The text of the answer, without reasoning and tool calls."""
        return "".join(delta.text for delta in self.deltas if delta.kind == "text")

    @property
    def is_first(self) -> bool:
        return bool(self.span.start == 0)

    @property
    def ends_with_calls(self) -> bool:
        """Whether the reply is over and has tool calls to run, none of which was cut short."""
        parser = self.reader.parser
        return self.finish_reason == "stop" and parser.num_calls > 0 and not parser.call_is_open


class ChoiceReader:
    """Keeps a position in one choice's tokens, so that a slow client needs no queue."""

    def __init__(self, index: int, choice: RequestState, shape: ReplyShape) -> None:
        self.index = index  # in the reply's `choices`
        self.choice = choice
        self.shape = shape
        self.parser = ReplyParser(shape)
        self.num_reasoning_tokens = 0
        self._num_read = 0
        self._has_read_end = False

    @property
    def has_update(self) -> bool:
        """Whether `read` would return new tokens or the finish reason."""
        choice = self.choice
        has_unread = self._num_read < len(choice.tokens) or choice.finish_reason is not None
        return has_unread and not self._has_read_end and not choice.awaits_prompt_scores

    def read(self, max_tokens: int | None = None) -> ChoiceUpdate:
        """Parses the unread tokens, or the first `max_tokens` of them, and moves past them."""
        choice = self.choice
        parser = self.parser
        num_earlier_calls = parser.num_calls
        num_generated = len(choice.tokens)
        start = self._num_read
        end = num_generated if max_tokens is None else min(num_generated, start + max_tokens)
        self._num_read = end
        finish_reason = choice.finish_reason if end == num_generated else None
        for text in choice.texts[start:end]:
            was_thinking = parser.thinking
            parser.feed(text)
            if was_thinking or parser.thinking:  # The markers on both sides count too.
                self.num_reasoning_tokens += 1
        if finish_reason:
            parser.finish(truncated=finish_reason in ("length", "abort"))
            self._has_read_end = True
        return ChoiceUpdate(
            reader=self,
            span=slice(start, end),
            deltas=parser.take(),
            num_earlier_calls=num_earlier_calls,
            finish_reason=finish_reason,
        )

    def new_call_id(self, prefix: str) -> str:
        """Returns an id for a tool call. It has no prefix if the template fixes its length."""
        digits = uuid.uuid4().hex
        if self.shape.tool_format and self.shape.tool_format.id_length:
            return digits[: self.shape.tool_format.id_length]
        return prefix + digits[:_CALL_ID_LENGTH]

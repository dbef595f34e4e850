"""Writes a Messages reply, either whole or as the events of a stream, and its errors."""

from collections.abc import Iterator

from stoker.api.generate.reader import ChoiceUpdate
from stoker.api.web.errors import error_message, error_status
from stoker.api.web.http import Json
from stoker.contract.errors import PromptTooLongError
from stoker.text.json_text import parse_arguments
from stoker.text.replies.parser import ReplyDelta

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each kind of `ReplyDelta`, this gives the type of its block, and the type and the text field
# of Anthropic's own delta object.
_STREAMED_AS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none. Nothing here checks it.


class MessageWriter:
    """Turns one request's updates into JSON."""

    def __init__(self, message_id: str, model_name: str, *, is_cut_by_context: bool) -> None:
        """`is_cut_by_context` says that the context has no room for `max_tokens` more tokens."""
        self._envelope: Json = {
            "id": message_id,
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._length_reason = "model_context_window_exceeded" if is_cut_by_context else "max_tokens"
        # A stream has one block open at a time.
        self._block_index = -1
        self._block_type: str | None = None

    def whole_message(self, update: ChoiceUpdate) -> Json:
        blocks: list[Json] = []
        for delta in update.deltas:
            if delta.kind == "arguments":
                blocks[-1]["input"] = parse_arguments(delta.text)
            else:
                blocks.append(_block(update, delta, text=delta.text))
        stop_fields = self._stop_fields(update)
        return self._envelope | {"content": blocks, **stop_fields, "usage": _usage(update)}

    def events(self, update: ChoiceUpdate) -> Iterator[Json]:
        """Yields the events for the next update of a stream."""
        if update.is_first:  # Only now is it known how much of the prompt was cached.
            usage = _usage(update) | {"output_tokens": 0, "output_tokens_details": None}
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self._envelope | empty | {"usage": usage}}
        for delta in update.deltas:
            block_type, delta_type, delta_field = _STREAMED_AS[delta.kind]
            if delta.kind == "call" or block_type != self._block_type:
                yield from self._close_block()
                self._block_index += 1
                self._block_type = block_type
                block = _block(update, delta, text="")
                index = self._block_index
                yield {"type": "content_block_start", "index": index, "content_block": block}
            if delta.kind != "call":
                yield self._delta_event({"type": delta_type, delta_field: delta.text})
        if update.finish_reason:
            yield from self._close_block()
            stop_fields = self._stop_fields(update)
            yield {"type": "message_delta", "delta": stop_fields, "usage": _usage(update)}
            yield {"type": "message_stop"}

    def _close_block(self) -> Iterator[Json]:
        if self._block_type == "thinking":
            yield self._delta_event({"type": "signature_delta", "signature": _SIGNATURE})
        if self._block_type:
            yield {"type": "content_block_stop", "index": self._block_index}

    def _delta_event(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}

    def _stop_fields(self, update: ChoiceUpdate) -> Json:
        if update.ends_with_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(update.choice.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": update.choice.stop_reason}
        reason = self._length_reason if update.finish_reason == "length" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def error_body(error: Exception) -> Json:
    message = error_message(error)
    if isinstance(error, PromptTooLongError):  # Claude Code compacts its history on these words.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
    error_type = _ERROR_TYPES.get(error_status(error), "api_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


def _block(update: ChoiceUpdate, delta: ReplyDelta, *, text: str) -> Json:
    """Returns the block that the delta begins. In a stream, its `text` is empty at first."""
    if delta.kind == "call":
        call_id = update.reader.new_call_id("toolu_")
        return {"type": "tool_use", "id": call_id, "name": delta.text, "input": {}}
    if delta.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


def _usage(update: ChoiceUpdate) -> Json:
    """Returns the usage, whose three input counts add up to the prompt's length."""
    choice = update.choice
    return {
        "input_tokens": len(choice.prompt.tokens) - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,  # Writing to the prefix cache costs nothing extra.
        "output_tokens": len(choice.tokens),
        "output_tokens_details": {"thinking_tokens": update.reader.num_reasoning_tokens},
    }

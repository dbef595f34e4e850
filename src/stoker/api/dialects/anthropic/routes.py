"""POST /v1/messages and /v1/messages/count_tokens."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterator

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.anthropic.request import chat_fields
from stoker.api.generate.chat_request import chat_tokens, prepare_chat
from stoker.api.generate.job import Job, Update
from stoker.api.web.http import Json, describe, event_stream, json_response, read_object
from stoker.api.web.intake import prepare
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, PromptTooLongError, RequestError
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
# For each kind of piece: its block's type, its delta's type, and the delta's field.
_BLOCKS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none; nothing here checks it


async def messages(service: Service, http: Request) -> Response:
    fields, reasons = await _read(service, http), bool(service.engine.formats.reasoning)
    service.check_room()
    body, prompt, shape = await prepare(
        lambda: prepare_chat(service, chat_fields(fields, model_reasons=reasons))
    )
    fields.clear()  # the reply may take long, and needs none of them
    message: Json = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": service.names[0],
    }
    job = Job(service, http, message["id"], [prompt], [shape], body.cache_salt)
    room = service.engine.capacity.max_model_len - len(prompt.tokens)
    at_limit = "model_context_window_exceeded" if room < (body.max_tokens or 0) else "max_tokens"
    if body.stream:
        return event_stream(_events(job, message, at_limit), keep_alive={"type": "ping"})
    await job.finish()
    whole = await asyncio.to_thread(lambda: _whole(job.readers[0].read(), at_limit))
    return json_response(message | whole)


async def count(service: Service, http: Request) -> Response:
    def counted(fields: Json) -> int:
        chat = chat_fields(fields, model_reasons=False, counting=True)
        service.check_model(chat.get("model"))
        return len(chat_tokens(service, chat))

    tokens = await prepare(counted, await _read(service, http))
    return json_response({"input_tokens": tokens})


def error_body(error: Exception) -> tuple[Json, int]:
    message, status = describe(error)
    if isinstance(error, PromptTooLongError):  # Claude Code compacts its history on these words
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {message}"
    kind = _ERROR_TYPES.get(status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}, status


async def _read(service: Service, http: Request) -> Json:
    """The request's fields. Too many messages are refused before their translation copies them."""
    fields = await read_object(http)
    if isinstance(turns := fields.get("messages"), list):
        service.engine.prompts.check_messages(len(turns))
    return fields


def _whole(update: Update, at_limit: str) -> Json:
    blocks: list[Json] = []
    for piece in update.pieces:
        if piece.kind == "arguments":
            blocks[-1]["input"] = parse_arguments(piece.text)
        else:
            blocks.append(_block(update, piece, piece.text))
    return {"content": blocks, **_ending(update, at_limit), "usage": _usage(update)}


async def _events(job: Job, message: Json, at_limit: str) -> AsyncIterator[list[Json]]:
    index, current = -1, ""  # of the open block

    def close() -> Iterator[Json]:
        if current == "thinking":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        if current:
            yield {"type": "content_block_stop", "index": index}

    def events(update: Update) -> Iterator[Json]:
        nonlocal index, current
        if update.first:  # not before, as only now is it known how much the cache held
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            usage = _usage(update) | {"output_tokens": 0, "output_tokens_details": None}
            yield {"type": "message_start", "message": message | empty | {"usage": usage}}
        for piece in update.pieces:
            block_type, delta_type, field = _BLOCKS[piece.kind]
            if piece.kind == "call" or block_type != current:
                yield from close()
                index, current = index + 1, block_type
                block = _block(update, piece, "")
                yield {"type": "content_block_start", "index": index, "content_block": block}
            if piece.kind != "call":
                delta = {"type": delta_type, field: piece.text}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
        if update.finish_reason:
            yield from close()
            yield {
                "type": "message_delta",
                "delta": _ending(update, at_limit),
                "usage": _usage(update),
            }
            yield {"type": "message_stop"}

    try:
        async for updates in job.updates():
            yield [event for update in updates for event in events(update)]
    except (EngineError, RequestError) as error:
        yield [error_body(error)[0]]


def _block(update: Update, piece: ReplyDelta, text: str) -> Json:
    if piece.kind == "call":
        call_id = update.reader.new_call_id("toolu_")
        return {"type": "tool_use", "id": call_id, "name": piece.text, "input": {}}
    if piece.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    return {"type": "text", "text": text}


def _ending(update: Update, at_limit: str) -> Json:
    """`at_limit` is the stop reason of a reply that runs to its limit."""
    stop = update.choice.stop_reason
    if update.ends_with_calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if isinstance(stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    reason = at_limit if update.finish_reason == "length" else "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(update: Update) -> Json:
    """The three input counts add up to the prompt. Writing to the cache costs nothing extra."""
    choice = update.choice
    return {
        "input_tokens": len(choice.prompt.tokens) - choice.cached_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(choice.tokens),
        "output_tokens_details": {"thinking_tokens": update.reader.reasoning_tokens},
    }

"""POST /v1/messages and /v1/messages/count_tokens."""

import asyncio
import uuid
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.anthropic.reply import MessageWriter, error_body
from stoker.api.dialects.anthropic.request import chat_fields
from stoker.api.generate.chat_request import PreparedChat, prepare_chat, tokenize_chat
from stoker.api.generate.generation import Generation
from stoker.api.web.event_stream import event_stream
from stoker.api.web.http import Json, json_response, read_fields
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError


async def create_message(service: Service, request: Request) -> Response:
    fields = await _read_fields(service, request)
    service.check_load()
    body, prompt, shape = await run_on_thread(_prepare, service, fields)
    fields.clear()  # This frees the parsed body, since the reply may take long.

    message_id = f"msg_{uuid.uuid4().hex}"
    generation = Generation(
        service,
        [prompt],
        request_id=message_id,
        shapes=[shape],
        cache_salt=body.cache_salt,
        is_streamed=bool(body.stream),
    )
    num_free_tokens = service.engine.capacity.max_model_len - len(prompt.tokens)
    is_cut_by_context = num_free_tokens < (body.max_tokens or 0)
    writer = MessageWriter(
        message_id, service.name_of(prompt.adapter), is_cut_by_context=is_cut_by_context
    )
    if body.stream:
        return event_stream(_events(generation, writer), keep_alive_event={"type": "ping"})
    await generation.wait_until_finished()
    (reader,) = generation.readers
    return json_response(await asyncio.to_thread(lambda: writer.whole_message(reader.read())))


async def count_tokens(service: Service, request: Request) -> Response:
    fields = await _read_fields(service, request)
    return json_response({"input_tokens": await run_on_thread(_count_tokens, service, fields)})


async def _read_fields(service: Service, request: Request) -> Json:
    """Returns the request's fields. It refuses too many messages before anything copies them."""
    fields = await read_fields(request)
    if isinstance(messages := fields.get("messages"), list):
        service.engine.prompt_checker.check_messages(len(messages))
    return fields


def _prepare(service: Service, fields: Json) -> PreparedChat:
    model_reasons = bool(service.engine.formats.reasoning)
    return prepare_chat(service, chat_fields(fields, model_reasons=model_reasons))


def _count_tokens(service: Service, fields: Json) -> int:
    chat = chat_fields(fields, model_reasons=False, counting=True)
    service.check_model(chat.get("model"))
    return len(tokenize_chat(service, chat))


async def _events(generation: Generation, writer: MessageWriter) -> AsyncIterator[list[Json]]:
    try:
        async for updates in generation.updates():
            yield [event for update in updates for event in writer.events(update)]
    except (EngineError, RequestError) as error:
        yield [error_body(error)]

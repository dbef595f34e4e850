"""The steps of every route that replies with `choices`: prepare, generate, and write or stream."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from stoker.api.dialects.openai.writer import ReplyWriter
from stoker.api.generate.generation import Generation
from stoker.api.generate.memory import reserve_for_features, reserve_for_generation
from stoker.api.generate.reader import ChoiceReader
from stoker.api.generate.schema import GenerationRequest, StreamOptions, refuse_unsupported
from stoker.api.web.errors import error_body
from stoker.api.web.event_stream import event_stream
from stoker.api.web.http import Json, json_response
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError
from stoker.engine.prepare.prompts import Prompt
from stoker.text.replies.parser import ReplyShape

MAX_REQUEST_ID_LENGTH = 200


class PreparedRequest(NamedTuple):
    """A request that has passed every check, and is ready for the engine."""

    body: GenerationRequest
    prompts: list[Prompt]
    writer: ReplyWriter[Any]
    shapes: Sequence[ReplyShape] = ()  # one for each prompt, or none if the replies are plain text


# Each route has such a function. It tokenises, so it runs on a thread.
Prepare = Callable[[Service, Json], PreparedRequest]


async def answer(service: Service, request: Request, fields: Json, prepare: Prepare) -> Response:
    """Runs the request, and returns its whole reply or its stream. It empties `fields`."""
    refuse_unsupported(fields)
    service.check_load()
    prepared = await run_on_thread(_prepare_and_reserve, service, fields, prepare)
    fields.clear()  # This frees the parsed body, since the reply may take long.

    body = prepared.body
    request_id = choose_request_id(request, body.request_id)
    envelope = prepared.writer.envelope(request_id, service.name_of(prepared.prompts[0].adapter))
    generation = Generation(
        service,
        prepared.prompts,
        request_id=request_id,
        shapes=prepared.shapes,
        cache_salt=body.cache_salt,
        is_streamed=bool(body.stream),
        returns_partial=True,
    )
    if reply_id := envelope.get("id"):  # vLLM knows a completion's prompts by their index too.
        for index, choice in enumerate(generation.choices):
            choice.names += (reply_id, f"{reply_id}-{index // choice.prompt.params.n}")
    if body.stream:
        return event_stream(_chunks(service, prepared, generation, envelope), final_data=b"[DONE]")
    await generation.wait_until_finished()
    # A reply with many logprobs takes long enough to build that other streams would notice.
    reply = await asyncio.to_thread(_whole_reply, prepared.writer, generation.readers)
    return json_response(envelope | reply)


def choose_request_id(request: Request, in_body: str | None) -> str:
    request_id = request.headers.get("x-request-id") or in_body or uuid.uuid4().hex
    return request_id[:MAX_REQUEST_ID_LENGTH]


def _prepare_and_reserve(service: Service, fields: Json, prepare: Prepare) -> PreparedRequest:
    prepared = prepare(service, fields)
    is_chat = bool(prepared.shapes)  # A chat's `echo` repeats one turn, and not the prompt.
    reserve_for_generation(prepared.prompts, echoes_prompts=prepared.body.echo and not is_chat)
    reserve_for_features(prepared.prompts, service.engine.capacity.output_bytes_per_token)
    return prepared


def _whole_reply(writer: ReplyWriter[Any], readers: list[ChoiceReader]) -> Json:
    content = writer.write([reader.read() for reader in readers])
    return content | {"usage": writer.usage(readers)}


async def _chunks(
    service: Service, prepared: PreparedRequest, generation: Generation, envelope: Json
) -> AsyncIterator[list[Json]]:
    """Yields the stream's chunks in batches. An error ends the stream with an error object."""
    writer = prepared.writer
    options = prepared.body.stream_options or StreamOptions()
    include_usage = options.include_usage or service.options.enable_force_include_usage
    usage_field: Json = {"usage": None} if include_usage else {}
    # As in vLLM, the opening waits for the first token, since clients time that by the first chunk.
    unsent_opening = writer.opening_chunks(prepared.prompts)
    try:
        async for updates in generation.updates():
            chunks = [writer.write([update]) for update in updates]
            if chunks and unsent_opening:
                chunks = unsent_opening + chunks
                unsent_opening = []
            if include_usage and options.continuous_usage_stats:
                usage_field = {"usage": writer.usage(generation.readers)}
            yield [envelope | chunk | usage_field for chunk in chunks]
    except (EngineError, RequestError) as error:
        yield [error_body(error)]
        return
    if include_usage:
        yield [envelope | {"choices": [], "usage": writer.usage(generation.readers)}]

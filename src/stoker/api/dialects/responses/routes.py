"""The routes under /v1/responses, which create, fetch, cancel and delete responses."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stoker.api.dialects.responses.builder import ResponseBuilder
from stoker.api.dialects.responses.envelope import empty_response
from stoker.api.dialects.responses.history import History, gather_history
from stoker.api.dialects.responses.items import items_for_listing, paginate
from stoker.api.dialects.responses.registry import ResponseRegistry
from stoker.api.dialects.responses.request import ResponsesRequest, chat_fields
from stoker.api.dialects.responses.store import StoredResponse
from stoker.api.dialects.responses.tools import DeclaredTool
from stoker.api.generate.chat_request import PreparedChat, prepare_chat, tokenize_chat
from stoker.api.generate.generation import Generation
from stoker.api.web.event_stream import event_stream
from stoker.api.web.http import Json, convert, json_response, read_fields
from stoker.api.web.request_context import run_on_thread
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError

_MAX_LABEL_LENGTH = 100  # of the client's own id within a response's id
# This gives the Responses name of each chat field that an error may blame.
_FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}


class _PreparedResponse(NamedTuple):
    chat: PreparedChat
    declared_tools: dict[str, DeclaredTool]
    items_to_store: list[bytes]


class ResponsesRoutes:
    """Each public method is a route's handler. They share the server's responses."""

    def __init__(self) -> None:
        self._registry = ResponseRegistry()

    async def create(self, service: Service, request: Request) -> Response:
        fields, body = await _read_request(service, request)
        if body.background and not body.store:
            raise RequestError("background needs store to be true.", "background")
        if body.background and self._registry.is_background_full:
            message = "Too many background responses are running."
            raise RequestError(message, "background", status=429)
        service.check_load()
        history = await gather_history(self._registry, body)
        chat, declared_tools, items = await run_on_thread(_prepare, service, fields, body, history)
        response = empty_response(
            fields,
            body,
            key=_new_key(request, body),
            model=service.name_of(chat.prompt.adapter),
            params=chat.prompt.params,
        )
        # These three lines free the parsed input, since the reply may take long.
        del history
        fields.clear()
        body.input = []

        generation = Generation(
            service,
            [chat.prompt],
            request_id=response["id"],
            shapes=[chat.shape],
            cache_salt=body.cache_salt,
            is_streamed=bool(body.stream or body.background),
            in_background=body.background,
        )
        builder = ResponseBuilder(
            response,
            declared_tools,
            service.engine.tokenizer,
            include_reasoning=chat.body.include_reasoning,
        )
        stored = StoredResponse(response)

        def store_response() -> None:
            if body.store and not body.background:  # The registry stores a background response.
                self._registry.store.put(stored, items)

        batches = _events(
            generation, builder, has_logprobs=chat.body.logprobs, on_end=store_response
        )
        if body.background:
            self._registry.run_in_background(stored, items, generation, batches)
            if body.stream:
                return event_stream(self._registry.follow(response["id"]))
            return json_response(response)
        if body.stream:
            return event_stream(batches)
        async for _ in batches:  # The builder fills in `response` as it makes the events.
            pass
        if error := generation.choices[0].error:
            raise error
        if response["status"] == "cancelled":
            raise ClientDisconnect
        return json_response(response)

    async def count_tokens(self, service: Service, request: Request) -> Response:
        fields, body = await _read_request(service, request)
        service.check_model(body.model)
        history = await gather_history(self._registry, body)
        num_tokens = await run_on_thread(_count_tokens, service, fields, body, history)
        return json_response({"object": "response.input_tokens", "input_tokens": num_tokens})

    async def list_input_items(self, service: Service, request: Request) -> Response:
        response_id = request.path_params["response_id"]
        encoded = self._registry.input_items(response_id)

        def build_list() -> Json:
            return paginate(items_for_listing(response_id, encoded), request.query_params)

        return json_response(await asyncio.to_thread(build_list))

    async def retrieve(self, service: Service, request: Request) -> Response:
        response_id = request.path_params["response_id"]
        query = request.query_params
        if query.get("stream", "").lower() not in ("true", "1"):
            return json_response(self._registry.get(response_id).response)
        starting_after = query.get("starting_after", "-1")
        if not re.fullmatch("-1|[0-9]{1,18}", starting_after):
            raise RequestError("starting_after must be a sequence number.", "starting_after")
        if not self._registry.get(response_id).response["background"]:
            raise RequestError("Only a background response can be streamed again.", "stream")
        return event_stream(self._registry.follow(response_id, first_event=int(starting_after) + 1))

    async def cancel(self, service: Service, request: Request) -> Response:
        response_id = request.path_params["response_id"]
        await self._registry.stop(response_id)
        response = self._registry.get(response_id).response
        if (status := response["status"]) != "cancelled":
            raise RequestError(f"A response that is {status} cannot be cancelled.", "response_id")
        return json_response(response)

    async def delete(self, service: Service, request: Request) -> Response:
        response_id = request.path_params["response_id"]
        await self._registry.stop(response_id)
        self._registry.get(response_id)  # This raises the 404 for an unknown id.
        self._registry.store.discard(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


async def _read_request(service: Service, request: Request) -> tuple[Json, ResponsesRequest]:
    """Refuses too many items before it converts them, which would hold up the event loop."""
    fields = await read_fields(request)
    if isinstance(items := fields.get("input"), list):
        service.engine.prompt_checker.check_messages(len(items), "input")
    return fields, convert(fields, ResponsesRequest)


def _new_key(request: Request, body: ResponsesRequest) -> str:
    """Returns a response's key. It has a random part, so that no client can replace another's."""
    label = re.sub(r"[^\w-]", "", request.headers.get("x-request-id") or body.request_id or "")
    random_part = uuid.uuid4().hex
    return f"{label[:_MAX_LABEL_LENGTH]}-{random_part}" if label else random_part


def _prepare(
    service: Service, fields: Json, body: ResponsesRequest, history: History
) -> _PreparedResponse:
    with _responses_field_names():
        translated, tool_set = chat_fields(fields, body, history.items())
        chat = prepare_chat(service, translated)
    items_to_store = history.encoded_items() if body.store else []
    return _PreparedResponse(chat, tool_set.declared_tools, items_to_store)


def _count_tokens(service: Service, fields: Json, body: ResponsesRequest, history: History) -> int:
    with _responses_field_names():
        translated, _ = chat_fields(fields, body, history.items())
        num_tokens = len(tokenize_chat(service, translated))
    if body.truncation == "auto":  # The prompt would be cut to leave room for one token.
        return min(num_tokens, service.engine.capacity.max_model_len - 1)
    return num_tokens


@contextlib.contextmanager
def _responses_field_names() -> Iterator[None]:
    """Makes an error about the chat request name the field that the client sent."""
    try:
        yield
    except RequestError as error:
        error.param = _FIELD_NAMES.get(error.param or "", error.param)
        raise


async def _events(
    generation: Generation,
    builder: ResponseBuilder,
    *,
    has_logprobs: bool,
    on_end: Callable[[], None],
) -> AsyncIterator[list[Json]]:
    """Yields the response's events in batches.

    Unless the response is cancelled, `on_end` is called before the last event goes out. The client
    may answer that event at once, with a request that refers to this response.
    """
    yield builder.begin()
    # With logprobs, an update has one token, so that each logprob stays with its own text.
    tokens_per_update = 1 if has_logprobs else None
    try:
        async for updates in generation.updates(tokens_per_update):
            events = [event for update in updates for event in builder.add(update)]
            if updates and updates[-1].finish_reason:
                on_end()
            yield events
    except (EngineError, RequestError) as error:
        events = builder.fail(error)
        on_end()
        yield events
    except ClientDisconnect:
        yield builder.cancel()

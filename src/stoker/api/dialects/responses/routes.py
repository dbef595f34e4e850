"""/v1/responses: creating, and what can be done with a stored response."""

import asyncio
import contextlib
import re
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stoker.api.dialects.responses.envelope import envelope
from stoker.api.dialects.responses.items import References, listed_items, page
from stoker.api.dialects.responses.reply import ResponseBuilder
from stoker.api.dialects.responses.request import ResponsesRequest, chat_fields
from stoker.api.dialects.responses.store import Record, Store
from stoker.api.dialects.responses.tools import Origin
from stoker.api.generate.chat_request import PreparedChat, chat_tokens, prepare_chat
from stoker.api.generate.job import BATCH_TOKENS, Job
from stoker.api.web.http import Json, convert, event_stream, json_response, read_object
from stoker.api.web.intake import current_visit, prepare
from stoker.api.web.service import Service
from stoker.contract.errors import EngineError, RequestError

MAX_BACKGROUND = 1024  # responses running with no client attached
_ITEMS_AT_ONCE = 1024  # resolved in one turn of the event loop, which alone may use the store
_PARSED_PER_BYTE = 4  # about what a byte of a stored item takes once it is parsed and rendered
_RENAMED = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}


class _Running(NamedTuple):
    """A background response."""

    record: Record
    items: list[bytes]  # the JSON of its input
    job: Job
    task: "asyncio.Task[None]"
    followers: set[asyncio.Event]


class _Conversation(NamedTuple):
    stored: list[bytes]  # the JSON of the previous response's input
    later: list[Json]  # that response's output, and then this request's input

    def items(self) -> list[Json]:
        return [*map(msgspec.json.decode, self.stored), *self.later]

    def encoded(self) -> list[bytes]:
        return [*self.stored, *map(msgspec.json.encode, self.later)]


class Responses:
    def __init__(self) -> None:
        self._store = Store()
        self._running: dict[str, _Running] = {}

    async def create(self, service: Service, http: Request) -> Response:
        fields, body = await _read(service, http)
        if body.background and not body.store:
            raise RequestError("background needs store to be true.", "background")
        if body.background and len(self._running) >= MAX_BACKGROUND:
            raise RequestError("Too many background responses are running.", "background", 429)
        service.check_room()
        chat, origins, items = await prepare(
            _prepare, service, fields, body, await self._conversation(body)
        )
        # The caller's id is only a part, or one caller could replace another's response.
        label = re.sub(r"[^\w-]", "", http.headers.get("x-request-id") or body.request_id or "")
        key = "-".join(filter(None, [label[:100], uuid.uuid4().hex]))
        record = Record(envelope(key, service.names[0], fields, body, chat.prompt.params))
        fields.clear()  # The reply may take long, and needs the input only as `items`.
        body.input = []
        name, client = record.response["id"], None if body.background else http
        job = Job(service, client, name, [chat.prompt], [chat.shape], body.cache_salt)
        builder = ResponseBuilder(record.response, key, origins, service.engine.tokenizer)
        keep = (lambda: self._store.put(record, items)) if body.store else (lambda: None)
        if body.background:
            events = _events(job, builder, chat, lambda: None)
            task = asyncio.create_task(self._run_in_background(name, events))
            self._running[name] = _Running(record, items, job, task, set())
            return event_stream(self._follow(name, -1)) if body.stream else self._show(name)
        if body.stream:
            return event_stream(_events(job, builder, chat, keep))
        async for _ in _events(job, builder, chat, keep):
            pass
        if error := job.choices[0].error:
            raise error
        if record.response["status"] == "cancelled":
            raise ClientDisconnect
        return json_response(record.response)

    async def count(self, service: Service, http: Request) -> Response:
        fields, body = await _read(service, http)
        service.check_model(body.model)
        tokens = await prepare(_count, service, fields, body, await self._conversation(body))
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    async def input_items(self, service: Service, http: Request) -> Response:
        name = http.path_params["response_id"]
        encoded, query = self._items(name), http.query_params
        listing = await asyncio.to_thread(lambda: page(listed_items(name, encoded), query))
        return json_response(listing)

    async def retrieve(self, service: Service, http: Request) -> Response:
        name, query = http.path_params["response_id"], http.query_params
        if query.get("stream", "").lower() not in ("true", "1"):
            return self._show(name)
        after = query.get("starting_after", "-1")
        if not re.fullmatch("-1|[0-9]{1,18}", after):
            raise RequestError("starting_after must be a sequence number.", "starting_after")
        if not self._find(name).response["background"]:
            raise RequestError("Only a background response can be streamed again.", "stream")
        return event_stream(self._follow(name, int(after)))

    async def cancel(self, service: Service, http: Request) -> Response:
        name = http.path_params["response_id"]
        await self._stop(name)
        if (status := self._find(name).response["status"]) != "cancelled":
            raise RequestError(f"A response that is {status} cannot be cancelled.", "response_id")
        return self._show(name)

    async def delete(self, service: Service, http: Request) -> Response:
        name = http.path_params["response_id"]
        await self._stop(name)
        self._find(name)
        self._store.discard(name)
        return json_response({"id": name, "object": "response", "deleted": True})

    def _find(self, name: str, param: str = "response_id") -> Record:
        return self._running[name].record if name in self._running else self._store.get(name, param)

    def _items(self, name: str, param: str = "response_id") -> list[bytes]:
        running = self._running.get(name)
        return running.items if running else self._store.items(name, param)

    def _show(self, name: str) -> Response:
        return json_response(self._find(name).response)

    async def _conversation(self, body: ResponsesRequest) -> _Conversation:
        stored: list[bytes] = []
        output: list[Json] = []
        if name := body.previous_response_id:
            if name in self._running:
                raise RequestError("The previous response has not ended.", "previous_response_id")
            output = self._find(name, "previous_response_id").response["output"]
            stored = self._items(name)
            await current_visit().extend_body(_PARSED_PER_BYTE * sum(map(len, stored)))
        references = References(
            lambda name: self._items(name, "input"),
            lambda name: self._find(name, "input").response["output"],
        )
        later = list(output)
        for count, item in enumerate(body.items, 1):
            later.append(references.resolve(item))
            if count % _ITEMS_AT_ONCE == 0:
                await asyncio.sleep(0)
        return _Conversation(stored, later)

    async def _run_in_background(self, name: str, batches: AsyncIterator[list[Json]]) -> None:
        running = self._running[name]
        try:
            async for events in batches:
                running.record.events.extend(events)
                for follower in running.followers:
                    follower.set()
        finally:
            del self._running[name]
            self._store.put(running.record, running.items)
            for follower in running.followers:
                follower.set()

    def _follow(self, name: str, after: int) -> AsyncIterator[list[Json]]:
        """A background response's events with higher sequence numbers, to its end."""
        events, running, changed = self._find(name).events, self._running.get(name), asyncio.Event()

        async def batches(sent: int) -> AsyncIterator[list[Json]]:
            followers = running.followers if running else set()
            followers.add(changed)
            try:
                while name in self._running or sent < len(events):
                    changed.clear()
                    batch = events[sent : sent + BATCH_TOKENS]
                    sent += len(batch)
                    yield batch
                    if sent < len(events):
                        await asyncio.sleep(0)
                    elif name in self._running:
                        await changed.wait()  # at the latest, the job's timer sets it
            finally:
                followers.discard(changed)

        return batches(after + 1)

    async def _stop(self, name: str) -> None:
        if running := self._running.get(name):
            running.job.abort()
            await asyncio.shield(running.task)


async def _read(service: Service, http: Request) -> tuple[Json, ResponsesRequest]:
    """Too many items are refused first, since converting them would hold up the event loop."""
    fields = await read_object(http)
    if isinstance(items := fields.get("input"), list):
        service.engine.prompts.check_messages(len(items), "input")
    return fields, convert(fields, ResponsesRequest)


def _prepare(
    service: Service, fields: Json, body: ResponsesRequest, conversation: _Conversation
) -> tuple[PreparedChat, dict[str, Origin], list[bytes]]:
    """Returns the chat request, what its tools stand for, and the input to store."""
    with _own_field_names():
        chat, toolbox = chat_fields(fields, body, conversation.items())
        prepared = prepare_chat(service, chat)
    return prepared, toolbox.origins, conversation.encoded() if body.store else []


def _count(
    service: Service, fields: Json, body: ResponsesRequest, conversation: _Conversation
) -> int:
    with _own_field_names():
        chat, _ = chat_fields(fields, body, conversation.items())
        count = len(chat_tokens(service, chat))
    if body.truncation == "auto":  # a prompt is cut to leave room for one token
        return min(count, service.engine.capacity.max_model_len - 1)
    return count


@contextlib.contextmanager
def _own_field_names() -> Iterator[None]:
    """An error about the chat request names the field that the client sent."""
    try:
        yield
    except RequestError as error:
        error.param = _RENAMED.get(error.param or "", error.param)
        raise


async def _events(
    job: Job, builder: ResponseBuilder, chat: PreparedChat, keep: Callable[[], None]
) -> AsyncIterator[list[Json]]:
    """`keep` is called before the last event goes out, since the next request may follow it."""
    thoughts = chat.body.include_reasoning
    yield builder.begin()
    try:
        # A token at a time, so that each log-probability stays with its text.
        async for updates in job.updates(1 if chat.body.logprobs else None):
            events = [event for u in updates for event in builder.add(u, with_reasoning=thoughts)]
            if updates and updates[-1].finish_reason:
                keep()
            yield events
    except (EngineError, RequestError) as error:
        events = builder.fail(error)
        keep()
        yield events
    except ClientDisconnect:
        yield builder.cancel()

"""/v1/responses: creating, and what can be done with a stored response."""

import asyncio
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from stoker.api.chat import PreparedChat, prepare_chat
from stoker.api.http import Json, convert, event_stream, json_response, read_object
from stoker.api.job import BATCH_TOKENS, Job
from stoker.api.responses.reply import ResponseBuilder
from stoker.api.responses.request import ResponsesRequest, chat_fields
from stoker.api.responses.store import Record, Store
from stoker.api.responses.tools import Origin
from stoker.api.service import Service
from stoker.contract.errors import EngineError, RequestError, brief

MAX_BACKGROUND = 1024  # responses running with no client attached
_RENAMED = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}


class _Running(NamedTuple):
    """A background response."""

    record: Record
    job: Job
    task: "asyncio.Task[None]"
    followers: set[asyncio.Event]


class Responses:
    def __init__(self) -> None:
        self._store = Store()
        self._running: dict[str, _Running] = {}

    async def create(self, service: Service, http: Request) -> Response:
        fields = await read_object(http)
        body = convert(fields, ResponsesRequest)
        if body.background and not body.store:
            raise RequestError("background needs store to be true.", "background")
        if body.background and len(self._running) >= MAX_BACKGROUND:
            raise RequestError("Too many background responses are running.", "background", 429)
        service.check_room()
        items = self._conversation(body)
        chat, origins = await asyncio.to_thread(_prepare, service, fields, body, items)
        # The caller's id is only a part, or one caller could replace another's response.
        label = re.sub(r"[^\w-]", "", http.headers.get("x-request-id") or body.request_id or "")
        key = "-".join(filter(None, [label[:100], uuid.uuid4().hex]))
        record = Record(_envelope(service, fields, body, chat, key), items)
        name, client = record.response["id"], None if body.background else http
        job = Job(service, client, name, [chat.prompt], [chat.shape], body.cache_salt)
        builder = ResponseBuilder(record.response, key, origins, service.engine.tokenizer)
        keep = (lambda: self._store.put(record)) if body.store else (lambda: None)
        if body.background:
            events = _events(job, builder, chat, lambda: None)
            task = asyncio.create_task(self._run_in_background(name, events))
            self._running[name] = _Running(record, job, task, set())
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

    def _show(self, name: str) -> Response:
        return json_response(self._find(name).response)

    def _conversation(self, body: ResponsesRequest) -> list[Json]:
        earlier: list[Json] = []
        if name := body.previous_response_id:
            if name in self._running:
                raise RequestError("The previous response has not ended.", "previous_response_id")
            previous = self._find(name, "previous_response_id")
            earlier = previous.items + previous.response["output"]
        outputs: dict[str, Json] = {}  # of the responses that items refer to

        def dereferenced(item: Json) -> Json:
            if item.get("type") != "item_reference" and {*item} - {"type"} != {"id"}:
                return item
            if (wanted := str(item.get("id"))) not in outputs:
                key = wanted.partition("_")[2].rpartition("_")[0]
                found = self._find(f"resp_{key}", "input").response["output"]
                outputs.update({each["id"]: each for each in found})
            if wanted not in outputs:
                raise RequestError(f"There is no item {brief(wanted, 100)}.", "input", status=404)
            return outputs[wanted]

        return earlier + list(map(dereferenced, body.items))

    async def _run_in_background(self, name: str, batches: AsyncIterator[list[Json]]) -> None:
        running = self._running[name]
        try:
            async for events in batches:
                running.record.events.extend(events)
                for follower in running.followers:
                    follower.set()
        finally:
            self._store.put(self._running.pop(name).record)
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


def _prepare(
    service: Service, fields: Json, body: ResponsesRequest, items: list[Json]
) -> tuple[PreparedChat, dict[str, Origin]]:
    try:
        chat, toolbox = chat_fields(fields, body, items)
        return prepare_chat(service, chat), toolbox.origins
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


def _envelope(
    service: Service, fields: Json, body: ResponsesRequest, chat: PreparedChat, key: str
) -> Json:
    echoed = """background instructions max_output_tokens metadata parallel_tool_calls
        previous_response_id store tool_choice tools top_logprobs truncation"""
    return {
        "id": f"resp_{key}",
        "object": "response",
        "created_at": int(time.time()),
        "model": service.names[0],
        "status": "queued" if body.background else "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **{name: getattr(body, name) for name in echoed.split()},
        "reasoning": fields.get("reasoning"),
        "text": {"format": {"type": "text"}} | fields.get("text", {}),
        "temperature": chat.prompt.params.temperature,
        "top_p": chat.prompt.params.top_p,
    }

"""Finds a response by its id, whether it is stored or still running in the background."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from stoker.api.dialects.responses.store import ResponseStore, StoredResponse
from stoker.api.generate.generation import MAX_BATCH_TOKENS, Generation
from stoker.api.web.http import Json

MAX_BACKGROUND = 1024  # responses that may run with no client attached


class _BackgroundRun(NamedTuple):
    stored: StoredResponse  # It grows as the response runs.
    items: list[bytes]  # the JSON of its input
    generation: Generation
    task: "asyncio.Task[None]"
    followers: set[asyncio.Event]  # one for each client that streams it


class ResponseRegistry:
    """Only the event loop may use it. For an unknown id, it raises a 404 that names `param`."""

    def __init__(self) -> None:
        self.store = ResponseStore()
        self._running: dict[str, _BackgroundRun] = {}

    @property
    def is_background_full(self) -> bool:
        return len(self._running) >= MAX_BACKGROUND

    def is_running(self, response_id: str) -> bool:
        return response_id in self._running

    def get(self, response_id: str, param: str = "response_id") -> StoredResponse:
        run = self._running.get(response_id)
        return run.stored if run else self.store.get(response_id, param)

    def input_items(self, response_id: str, param: str = "response_id") -> list[bytes]:
        run = self._running.get(response_id)
        return run.items if run else self.store.items(response_id, param)

    def run_in_background(
        self,
        stored: StoredResponse,
        items: list[bytes],
        generation: Generation,
        batches: AsyncIterator[list[Json]],
    ) -> None:
        """Starts a task that records the batches of events, and stores the response at its end."""
        response_id = stored.response["id"]
        task = asyncio.create_task(self._record(response_id, batches))
        self._running[response_id] = _BackgroundRun(
            stored, items, generation, task, followers=set()
        )

    async def stop(self, response_id: str) -> None:
        """Aborts the response if it is running, and waits until it has been stored."""
        if run := self._running.get(response_id):
            run.generation.abort()
            await asyncio.shield(run.task)

    def follow(self, response_id: str, first_event: int = 0) -> AsyncIterator[list[Json]]:
        """Returns a background response's events in batches, from this sequence number on."""
        # These are looked up now, so that an unknown id is a 404 and not a broken stream.
        events = self.get(response_id).events
        run = self._running.get(response_id)
        followers = run.followers if run else set()

        async def batches() -> AsyncIterator[list[Json]]:
            changed = asyncio.Event()
            followers.add(changed)
            position = first_event
            try:
                while self.is_running(response_id) or position < len(events):
                    changed.clear()
                    batch = events[position : position + MAX_BATCH_TOKENS]
                    position += len(batch)
                    yield batch
                    if position < len(events):
                        await asyncio.sleep(0)
                    elif self.is_running(response_id):
                        await changed.wait()  # At the latest, a keep-alive's empty batch sets it.
            finally:
                followers.discard(changed)

        return batches()

    async def _record(self, response_id: str, batches: AsyncIterator[list[Json]]) -> None:
        run = self._running[response_id]
        try:
            async for events in batches:
                run.stored.events.extend(events)
                for follower in run.followers:
                    follower.set()
        finally:
            del self._running[response_id]
            self.store.put(run.stored, run.items)
            for follower in run.followers:
                follower.set()

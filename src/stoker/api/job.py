"""One HTTP request's generation, as a stream of updates. Every route translates from this."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request

from stoker.contract.errors import EngineError
from stoker.contract.messages import FinishReason
from stoker.engine.choice import Choice
from stoker.engine.engine import Engine
from stoker.engine.prompts import Prompt


class Update(NamedTuple):
    """A choice's progress: its tokens `span`, which for a whole reply is all of them."""

    number: int  # the choice's index in the reply
    choice: Choice
    span: slice
    finish_reason: FinishReason | None

    @property
    def text(self) -> str:
        return "".join(self.choice.texts[self.span])

    @property
    def first(self) -> bool:
        return bool(self.span.start == 0)


class Job:
    """Starts generating at once, and aborts when the client leaves, whoever is reading."""

    def __init__(
        self, engine: Engine, http: Request, prompts: list[Prompt], cache_salt: str
    ) -> None:
        self._engine = engine
        self._changed = asyncio.Event()
        self.choices = engine.submit(prompts, self._changed.set, cache_salt)
        self._watcher = asyncio.create_task(self._abort_on_disconnect(http))

    async def updates(self) -> AsyncIterator[list[Update]]:
        """All that is new since the last batch. Raises `EngineError` or `ClientDisconnect`."""
        read = dict.fromkeys(range(len(self.choices)), 0)  # tokens taken from unfinished choices
        try:
            while read:
                await self._changed.wait()
                self._changed.clear()
                batch = []
                for number, start in list(read.items()):
                    choice = self.choices[number]
                    if choice.error:
                        raise EngineError(choice.error)
                    if choice.finish_reason == "abort":
                        raise ClientDisconnect
                    read[number] = end = len(choice.tokens)
                    if end > start or choice.finish_reason:
                        batch.append(
                            Update(number, choice, slice(start, end), choice.finish_reason)
                        )
                    if choice.finish_reason:
                        del read[number]
                yield batch
        finally:
            self._watcher.cancel()
            self._engine.abort(self.choices)

    async def whole(self) -> list[Update]:
        async for _ in self.updates():
            pass
        return [
            Update(number, choice, slice(0, len(choice.tokens)), choice.finish_reason)
            for number, choice in enumerate(self.choices)
        ]

    async def _abort_on_disconnect(self, http: Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self._engine.abort(self.choices)

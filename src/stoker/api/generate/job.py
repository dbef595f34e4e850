"""One HTTP request's generation, as a stream of updates. Every route translates from this."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request

from stoker.api.web.intake import current_visit
from stoker.api.web.service import Service
from stoker.contract.errors import short_repr
from stoker.contract.messages import FinishReason
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState
from stoker.text.replies.parser import ReplyDelta, ReplyParser, ReplyShape

# The most that a stream is given at once, so that one that has fallen behind catches up in pieces
# of bounded size, between which the others are served.
BATCH_TOKENS = 128

log = logging.getLogger("stoker")


class Update(NamedTuple):
    """A choice's progress: its tokens `span`, which for a whole reply is all of them."""

    reader: "Reader"
    span: slice
    pieces: list[ReplyDelta]  # neighbours are of different kinds, unless they are calls
    earlier_calls: int
    finish_reason: FinishReason | None

    @property
    def choice(self) -> RequestState:
        return self.reader.choice

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == "text")

    @property
    def first(self) -> bool:
        return bool(self.span.start == 0)

    @property
    def ends_with_calls(self) -> bool:
        """A call that was cut short is not one that the client should run."""
        parser = self.reader.parser
        return self.finish_reason == "stop" and parser.num_calls > 0 and not parser.call_is_open


class Reader:
    """Keeps a place in one choice, and parses what it passes."""

    def __init__(self, number: int, choice: RequestState, shape: ReplyShape) -> None:
        self.number = number  # the choice's index in the reply
        self.choice, self.shape = choice, shape
        self.parser = ReplyParser(shape)
        self.reasoning_tokens = 0
        self.finished = False
        self._place = 0

    @property
    def behind(self) -> bool:
        unread = self._place < len(self.choice.tokens)
        news = unread or self.choice.finish_reason is not None
        return news and not self.finished and not self.choice.awaits_prompt_scores

    def read(self, most: int | None = None) -> Update:
        choice, parser, calls = self.choice, self.parser, self.parser.num_calls
        start, made = self._place, len(choice.tokens)
        self._place = end = made if most is None else min(made, start + most)
        reason = choice.finish_reason if end == made else None
        for text in choice.texts[start:end]:
            was_thinking = parser.thinking
            parser.feed(text)
            self.reasoning_tokens += was_thinking or parser.thinking
        if reason:
            parser.finish(truncated=reason == "length")
            self.finished = True
        return Update(self, slice(start, end), parser.take(), calls, reason)

    def new_call_id(self, prefix: str) -> str:
        length = self.shape.tool_format.id_length if self.shape.tool_format else 0
        return uuid.uuid4().hex[:length] if length else prefix + uuid.uuid4().hex[:24]


class Job:
    """Starts generating at once. It aborts when the client, if it has one, leaves."""

    def __init__(
        self,
        service: Service,
        http: Request | None,
        name: str,
        prompts: list[Prompt],
        shapes: Sequence[ReplyShape],
        cache_salt: str,
        *,
        admitted: bool = False,
    ) -> None:
        """`shapes` has one for each prompt, or none if the replies are plain text.

        A request that runs as several jobs is `admitted` after the first, and gets no 429.
        """
        n, visit = prompts[0].params.n, current_visit()
        if not admitted:
            service.check_room(n * len(prompts), prepared=True)
        self._engine, self._silences = service.engine, service.silences
        self._changed = asyncio.Event()
        self.choices = service.engine.submit(prompts, self._changed.set, cache_salt)
        self.readers = [
            Reader(number, choice, shapes[number // n] if shapes else ReplyShape())
            for number, choice in enumerate(self.choices)
        ]
        visit.end_preparing()
        # A bound method would make a cycle, which would keep the choices until a collection.
        abort = partial(service.engine.abort, self.choices)
        self._end = visit.outlast_reply() if http is None else visit.on_leaving(abort)
        if service.options.enable_log_requests:
            _log_request(name, prompts)

    async def updates(self, most: int | None = None) -> AsyncIterator[list[Update]]:
        """What is new since the last batch, in updates of up to `most` tokens.

        While nothing is new, empty batches come on a timer. Raises the error that ended a choice,
        or `ClientDisconnect`.
        """
        self._silences.begin(self._changed)
        async for _ in self._changes():
            batch, room = list[Update](), BATCH_TOKENS
            for reader in self.readers:
                while reader.behind:
                    if room <= 0:
                        yield batch
                        await asyncio.sleep(0)
                        _raise_if_cut_short(self.choices)
                        batch, room = [], BATCH_TOKENS
                    batch.append(update := reader.read(most or room))
                    room -= update.span.stop - update.span.start
            if batch:
                self._silences.begin(self._changed)
            yield batch

    async def finish(self) -> None:
        """Waits for the end. The readers can then read it all at once, on a thread."""
        async for _ in self._changes():
            pass

    def abort(self) -> None:
        self._engine.abort(self.choices)

    async def _changes(self) -> AsyncIterator[None]:
        live = self.choices
        try:
            while live:
                await self._changed.wait()
                self._changed.clear()
                _raise_if_cut_short(live)
                live = [choice for choice in live if not choice.finish_reason]
                yield
        finally:
            self._silences.forget(self._changed)
            self._end()
            self.abort()


def _raise_if_cut_short(choices: list[RequestState]) -> None:
    for choice in choices:
        if choice.error:
            raise choice.error
        if choice.finish_reason == "abort":
            raise ClientDisconnect


def _log_request(name: str, prompts: list[Prompt]) -> None:
    params = prompts[0].params
    shown = ("n", "temperature", "top_p", "top_k", "seed", "max_tokens")
    log.info(
        "Received request %s: %d prompt tokens, %s",
        short_repr(name, 100),
        sum(len(prompt.tokens) for prompt in prompts),
        ", ".join(f"{field}={getattr(params, field)}" for field in shown),
    )

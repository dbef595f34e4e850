"""Submits one HTTP request's prompts to the engine, and follows their choices to the end."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from functools import partial

from starlette.requests import ClientDisconnect

from stoker.api.generate.reader import ChoiceReader, ChoiceUpdate
from stoker.api.web.request_context import current_context
from stoker.api.web.service import Service
from stoker.contract.errors import interrupted_error, short_repr
from stoker.engine.prepare.prompts import Prompt
from stoker.engine.request_state import RequestState
from stoker.text.replies.parser import ReplyShape

# A stream that has fallen behind catches up in batches of this many tokens at most, between which
# the event loop serves the other streams.
MAX_BATCH_TOKENS = 128
_LOGGED_PARAMS = ("n", "temperature", "top_p", "top_k", "seed", "max_tokens")

log = logging.getLogger("stoker")


class Generation:
    """The running choices of one request. Every route that runs the model goes through this."""

    def __init__(
        self,
        service: Service,
        prompts: list[Prompt],
        *,
        request_id: str,
        shapes: Sequence[ReplyShape] = (),
        cache_salt: str,
        is_streamed: bool = False,
        in_background: bool = False,
        is_admitted: bool = False,
        returns_partial: bool = False,
    ) -> None:
        """Starts generating at once, or raises a 429.

        `shapes` says how to parse each prompt's replies, and is empty if they are plain text. The
        choices are aborted when the client leaves, unless they run `in_background`. A request that
        runs as several generations checks the load itself, and passes `is_admitted`. A choice that
        a control route aborts is an error, unless the dialect `returns_partial` replies.
        """
        n = prompts[0].params.n
        context = current_context()
        if not is_admitted:
            service.check_load(n * len(prompts), is_prepared=True)
        self._engine = service.engine
        self._keep_alive_timer = service.keep_alive_timer
        self._changed = asyncio.Event()  # The engine sets it whenever a choice changes.
        self.choices = service.engine.submit(
            prompts, self._changed.set, cache_salt, is_streamed=is_streamed
        )
        for choice in self.choices:
            choice.names = (request_id,)
        self._returns_partial = returns_partial
        self.readers = [
            ChoiceReader(index, choice, shapes[index // n] if shapes else ReplyShape())
            for index, choice in enumerate(self.choices)
        ]
        context.end_preparing()
        if in_background:
            self._detach_from_context = context.hold_memory_past_reply()
        else:
            # `self.abort` would make a cycle, which would keep the choices until a collection.
            abort = partial(service.engine.abort, self.choices)
            self._detach_from_context = context.call_on_leave(abort)
        if service.options.enable_log_requests:
            _log_request(request_id, prompts)

    async def updates(
        self, tokens_per_update: int | None = None
    ) -> AsyncIterator[list[ChoiceUpdate]]:
        """Yields batches of what is new, until every choice has finished.

        While nothing is new, it yields an empty batch now and then, for a keep-alive. It raises
        the error that ended a choice, or `ClientDisconnect` if one was aborted.
        """
        self._keep_alive_timer.reset(self._changed)
        async for _ in self._changes():
            batch: list[ChoiceUpdate] = []
            num_tokens_left = MAX_BATCH_TOKENS
            for reader in self.readers:
                while reader.has_update:
                    if num_tokens_left <= 0:
                        yield batch
                        await asyncio.sleep(0)
                        self._raise_if_failed_or_aborted(self.choices)
                        batch = []
                        num_tokens_left = MAX_BATCH_TOKENS
                    update = reader.read(tokens_per_update or num_tokens_left)
                    batch.append(update)
                    num_tokens_left -= update.span.stop - update.span.start
            if batch:
                self._keep_alive_timer.reset(self._changed)
            yield batch

    async def wait_until_finished(self) -> None:
        """Raises as `updates` does. Afterwards a thread may read the choices, which are final."""
        async for _ in self._changes():
            pass

    def abort(self) -> None:
        self._engine.abort(self.choices)

    async def _changes(self) -> AsyncIterator[None]:
        """Yields at each wake-up. However it ends, it leaves no choice running."""
        unfinished = self.choices
        try:
            while unfinished:
                await self._changed.wait()
                self._changed.clear()
                self._raise_if_failed_or_aborted(unfinished)
                unfinished = [choice for choice in unfinished if not choice.finish_reason]
                yield
        finally:
            self._keep_alive_timer.remove(self._changed)
            self._detach_from_context()
            self.abort()

    def _raise_if_failed_or_aborted(self, choices: list[RequestState]) -> None:
        for choice in choices:
            if choice.error:
                raise choice.error
            if choice.finish_reason != "abort":
                continue
            if not choice.was_interrupted:
                raise ClientDisconnect
            if not self._returns_partial or _lacks_prompt_scores(choice):
                raise interrupted_error()


def _lacks_prompt_scores(choice: RequestState) -> bool:
    is_wanted = choice.prompt.params.prompt_logprobs is not None
    return is_wanted and len(choice.prompt_scores) < len(choice.prompt.tokens) - 1


def _log_request(request_id: str, prompts: list[Prompt]) -> None:
    params = prompts[0].params
    log.info(
        "Received request %s: %d prompt tokens, %s",
        short_repr(request_id, 100),
        sum(len(prompt.tokens) for prompt in prompts),
        ", ".join(f"{name}={getattr(params, name)}" for name in _LOGGED_PARAMS),
    )

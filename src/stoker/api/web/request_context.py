"""The state of one POST request: what it holds of the budgets, and whether its client has left.

`serve_in_context` puts a `RequestContext` in a context variable, where the handler and the threads
that work for it can find it.
"""

import asyncio
import contextlib
import contextvars
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import ParamSpec, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stoker.api.web.admission import AdmissionControl
from stoker.contract.budget import Account, Budget, ClientLeftError, current_account

# A request that is slow to prepare, perhaps because it waits for an image or a grammar, lets the
# next one start after this long.
STARTING_SECONDS = 0.1
# A reply that is not read for this long is cut off, if other requests wait for its memory.
UNREAD_REPLY_SECONDS = 30
_TRIM_ABOVE_BYTES = 1 << 20  # A request that held more is followed by a `malloc_trim`.

P = ParamSpec("P")
T = TypeVar("T")


class RequestContext(Account):
    """Follows one HTTP request from the first byte of its body to the last byte of its reply."""

    def __init__(self, admission: AdmissionControl) -> None:
        super().__init__(admission.kept_budget)
        self._admission = admission
        self._body_budget = admission.large_body_budget
        self._body_bytes = 0  # reserved from the body budget
        # The reply uses the kept memory, and so does a background generation that outlives it.
        self._num_memory_users = 1
        self._disconnect_watcher: asyncio.Task[None] | None = None
        self._leave_callbacks: set[Callable[[], None]] = set()

    def use_small_body_budget(self) -> None:
        """Chooses the budget for a body that is known to be small. Call it before reserving."""
        self._body_budget = self._admission.small_body_budget

    async def reserve_body_bytes(self, num_bytes: int) -> None:
        """Waits until the body budget grants the bytes, which are held until preparing ends."""
        self._body_bytes += num_bytes
        if pending := self.ask(self._body_budget, num_bytes):
            grant = asyncio.wrap_future(pending)
            await asyncio.wait([grant])
            if grant.cancelled():
                raise ClientLeftError

    @property
    def blocks_other_bodies(self) -> bool:
        """Whether this request holds part of a body budget for which others are waiting."""
        return self._body_bytes > 0 and self._body_budget.contended

    def budgets_held(self) -> list[Budget]:
        budgets = (self._body_budget, self._admission.kept_budget)
        return [budget for budget in budgets if budget.is_held_by(self)]

    def begin_preparing(self, request: Request) -> None:
        """Counts the request as load, and watches for a disconnect. Its body must be read."""
        self._admission.begin_preparing(self)
        self._disconnect_watcher = asyncio.create_task(self._watch_for_disconnect(request))

    async def run_on_thread(self, work: Callable[[], T]) -> T:
        """Returns the result of `work`, or raises `ClientLeftError` if nobody waits for it.

        It waits for the thread even if the client leaves, since the thread still holds memory.
        """
        async with self._admission.starting:
            if self.client_left:
                raise ClientLeftError
            variables = contextvars.copy_context()
            loop = asyncio.get_running_loop()
            future = loop.run_in_executor(self._admission.threads, variables.run, work)
            await asyncio.wait([future], timeout=STARTING_SECONDS)
        result = await future
        if self.client_left:
            raise ClientLeftError
        return result

    def end_preparing(self) -> None:
        """Releases the body's memory. From here on, the engine counts the request as load."""
        self._admission.preparing.discard(self)
        if self._body_bytes:
            self._body_budget.release(self)

    def call_on_leave(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Has `callback` called when the client leaves or the reply ends.

        Returns a function that withdraws the callback.
        """
        if self.client_left:
            callback()
        self._leave_callbacks.add(callback)
        return partial(self._leave_callbacks.discard, callback)

    def hold_memory_past_reply(self) -> Callable[[], None]:
        """Keeps the request's memory reserved until the returned function is called."""
        self._num_memory_users += 1
        return self._release_memory

    def leave(self) -> None:
        super().leave()
        while self._leave_callbacks:
            callback = self._leave_callbacks.pop()
            callback()

    def close(self) -> None:
        """Stops any work for the request, and releases all that its reply held."""
        if self._disconnect_watcher:
            self._disconnect_watcher.cancel()
            self._disconnect_watcher = None
        self.leave()
        self.end_preparing()
        self._release_memory()

    def _release_memory(self) -> None:
        self._num_memory_users -= 1
        if self.kept_bytes and not self._num_memory_users:
            self._admission.kept_budget.release(self)
        if self._body_bytes + self.kept_bytes > _TRIM_ABOVE_BYTES:
            self._admission.schedule_malloc_trim()

    async def _watch_for_disconnect(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.leave()


async def serve_in_context(
    admission: AdmissionControl, handler: Callable[[], Awaitable[Response]]
) -> Response:
    """Runs a route's handler in a new context, which is closed once the response has been sent."""
    context = RequestContext(admission)
    token = current_account.set(context)
    try:
        response = await handler()
    except BaseException as error:
        _clear_frames(error)
        context.close()
        if isinstance(error, ClientLeftError):
            raise ClientDisconnect from None
        raise
    finally:
        current_account.reset(token)
    admission.preparing.discard(context)
    return _ClosingResponse(response, context)


def current_context() -> RequestContext:
    context = current_account.get()
    assert isinstance(context, RequestContext), "only the handler of a POST route has a context"
    return context


async def run_on_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Does the current request's slow work on a thread, where it may block on a budget."""
    return await current_context().run_on_thread(partial(work, *args, **kwargs))


class _ClosingResponse(Response):
    """Sends a handler's response, and then closes its context, however the sending ends."""

    def __init__(self, response: Response, context: RequestContext) -> None:
        self.status_code = response.status_code
        self.raw_headers = response.raw_headers
        self._response = response
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._context.budgets_held():
            send = partial(self._send_with_deadline, send)
        try:
            # uvicorn closes the connection of a response that is left unfinished.
            with contextlib.suppress(ClientLeftError):
                await self._response(scope, receive, send)
        finally:
            self._context.close()

    async def _send_with_deadline(self, send: Send, message: Message) -> None:
        """Raises `ClientLeftError` if the client stops reading while others need its memory."""
        sending = asyncio.ensure_future(send(message))
        try:
            while not sending.done():
                await asyncio.wait([sending], timeout=UNREAD_REPLY_SECONDS)
                if not sending.done() and self._blocks_others():
                    raise ClientLeftError
            sending.result()
        finally:
            sending.cancel()

    def _blocks_others(self) -> bool:
        return any(budget.contended for budget in self._context.budgets_held())


def _clear_frames(error: BaseException | None) -> None:
    """Drops the local variables in the error's traceback, which include the request's body.

    An error from a thread is part of a reference cycle, so only a collection would free them.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

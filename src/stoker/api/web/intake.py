"""A request's way in: its body, its preparation on a thread, and what it holds of the budgets."""

import asyncio
import contextlib
import contextvars
import ctypes
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stoker.api.web.bodies import parsed_size
from stoker.contract.budget import Account, Budget, ClientLeftError, current_account
from stoker.contract.errors import RequestError

MAX_BODY_BYTES = 64 << 20
# A body draws on a budget from its arrival until it has been prepared. Large bodies have one of
# their own, so that they never keep the others waiting.
FREE_BODY_BYTES = 64 << 10  # the connection's buffer holds as much anyway
LARGE_BODY_BYTES = 2 << 20
BODIES_BYTES = 64 << 20  # each of the two budgets

SILENT_SECONDS = 30  # after which an upload counts as stalled
SILENT_SECONDS_WHEN_FULL = 5  # the same, while other bodies are waiting for room
SLOWEST_UPLOAD = 8 << 10  # bytes a second, on average, once `SILENT_SECONDS` have passed
UNREAD_SECONDS = 30  # after which a reply that is not being read gives way to waiting requests

# Few requests begin their preparation at once, since their threads compete with the event loop
# for the GIL. One that is slow, perhaps waiting for an image or a grammar, soon makes way.
STARTING_AT_ONCE = 16
STARTING_SECONDS = 0.1

_LOOK_SECONDS = 0.5  # between looks at a silent upload's deadlines
_TRIM_SECONDS = 1  # from a large request's end until free memory goes back to the system
_TRIM_BYTES = 1 << 20  # what makes a request large for that

P = ParamSpec("P")
T = TypeVar("T")


class Intake:
    """What all the requests of a server share. Only the event loop uses it."""

    def __init__(self, most_preparing: int, cache_bytes: int) -> None:
        self.most_preparing = most_preparing
        self.preparing: set[Visit] = set()
        self.small_bodies, self.large_bodies = Budget(BODIES_BYTES), Budget(BODIES_BYTES)
        self.kept = Budget.beside_cache(cache_bytes)  # for pictures and tables
        self.starting = asyncio.Semaphore(STARTING_AT_ONCE)
        # A thread is made only when none is idle, and the 429 bounds how many are busy.
        self.threads = ThreadPoolExecutor(most_preparing, "stoker-prepare")
        self._trim_is_due = False

    def others_preparing(self) -> int:
        """How many requests are being prepared, apart from the current one."""
        return len(self.preparing) - (current_account.get() in self.preparing)

    async def serve(self, handler: Callable[[], Awaitable[Response]]) -> Response:
        """Runs a route's handler as a visit, which ends when the response has been sent."""
        visit = Visit(self)
        token = current_account.set(visit)
        try:
            response = await handler()
        except BaseException as error:
            _drop_locals(error)
            visit.end()
            if isinstance(error, ClientLeftError):
                raise ClientDisconnect from None
            raise
        finally:
            current_account.reset(token)
        self.preparing.discard(visit)
        return _Reply(response, visit)

    def trim_soon(self) -> None:
        """malloc keeps the pages that a large request has freed, until it is told not to."""

        def trim() -> None:
            self._trim_is_due = False
            with contextlib.suppress(AttributeError, RuntimeError):  # not glibc, or shutting down
                loop.run_in_executor(None, ctypes.CDLL(None).malloc_trim, 0)

        if not self._trim_is_due:
            self._trim_is_due, loop = True, asyncio.get_running_loop()
            loop.call_later(_TRIM_SECONDS, trim, context=contextvars.Context())


class Visit(Account):
    """One HTTP request, from the first byte of its body to the last of its reply."""

    def __init__(self, intake: Intake) -> None:
        super().__init__(intake.kept)
        self._intake, self._bodies = intake, intake.large_bodies
        self._body_cost = 0
        self._users = 1  # of what it keeps: the reply, and any job that outlasts it
        self._watcher: asyncio.Task[None] | None = None
        self._on_leaving: set[Callable[[], None]] = set()

    async def read_body(self, http: Request) -> bytearray:
        """While the budget is full nothing is read, so the client's sending waits."""
        declared = int(http.headers.get("content-length", 0))
        if 0 < declared <= LARGE_BODY_BYTES:
            self._bodies = self._intake.small_bodies
        body, more, parsed_bytes, seconds = bytearray(), True, 0, 0.0
        while more:
            began = time.monotonic()
            patience = SILENT_SECONDS + len(body) / SLOWEST_UPLOAD - seconds
            message = await self._receive(http, min(patience, SILENT_SECONDS))
            seconds += time.monotonic() - began
            part, more = message.get("body", b""), message.get("more_body", False)
            if max(declared, len(body) + len(part)) > MAX_BODY_BYTES:
                fault = f"The body is over the limit of {MAX_BODY_BYTES} bytes."
                raise RequestError(fault, status=413)
            if len(body) + len(part) > FREE_BODY_BYTES:
                await self._draw(len(part))
                parsed_bytes += parsed_size(part)
            body += part
        preparing, limit = self._intake.preparing, self._intake.most_preparing
        if len(preparing) >= limit:
            raise overloaded(len(preparing), limit)
        preparing.add(self)
        self._watcher = asyncio.create_task(self._watch(http))
        if parsed_bytes:
            await self._draw(parsed_bytes)
        return body

    async def extend_body(self, size: int) -> None:
        """Counts stored input as part of this request's body. `size` is its parsed form's."""
        if size > FREE_BODY_BYTES:
            await self._draw(size)

    async def run(self, work: Callable[[], T]) -> T:
        """If the client leaves, this still waits for the thread, which holds memory to its end."""
        async with self._intake.starting:
            if self.client_left:
                raise ClientLeftError
            loop, context = asyncio.get_running_loop(), contextvars.copy_context()
            done = loop.run_in_executor(self._intake.threads, context.run, work)
            await asyncio.wait([done], timeout=STARTING_SECONDS)
        result = await done
        if self.client_left:
            raise ClientLeftError
        return result

    def end_preparing(self) -> None:
        """The engine has the request now, and counts it as load from here on."""
        self._intake.preparing.discard(self)
        if self._body_cost:
            self._bodies.release(self)

    def budgets_held(self) -> list[Budget]:
        return [budget for budget in (self._bodies, self._intake.kept) if budget.is_held_by(self)]

    def on_leaving(self, action: Callable[[], None]) -> Callable[[], None]:
        """Calls `action` when the client leaves or its reply ends. The result undoes that."""
        if self.client_left:
            action()
        self._on_leaving.add(action)
        return partial(self._on_leaving.discard, action)

    def outlast_reply(self) -> Callable[[], None]:
        """Holds on to what the request keeps, until the result is called."""
        self._users += 1
        return self._let_go

    def leave(self) -> None:
        super().leave()
        while self._on_leaving:
            self._on_leaving.pop()()

    def end(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
        self.leave()
        self.end_preparing()
        self._let_go()

    def _let_go(self) -> None:
        self._users -= 1
        if self.kept_bytes and not self._users:
            self._intake.kept.release(self)
        if self._body_cost + self.kept_bytes > _TRIM_BYTES:
            self._intake.trim_soon()

    async def _draw(self, size: int) -> None:
        self._body_cost += size
        if granted := self.ask(self._bodies, size):
            waited = asyncio.wrap_future(granted)
            await asyncio.wait([waited])
            if waited.cancelled():
                raise ClientLeftError

    async def _receive(self, http: Request, patience: float) -> Message:
        """The next part of the body, which must come within `patience` seconds."""
        began = time.monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    message = await http.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                if patience > 0 or not message.get("more_body"):
                    return message
            if self._body_cost and self._bodies.contended:
                patience = min(patience, SILENT_SECONDS_WHEN_FULL)
            if time.monotonic() - began > patience:
                raise RequestError("The body stopped arriving, or came too slowly.", status=408)

    async def _watch(self, http: Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass
        self.leave()


class _Reply(Response):
    """A handler's response, whose visit ends however its sending ends."""

    def __init__(self, response: Response, visit: Visit) -> None:
        self.status_code, self.raw_headers = response.status_code, response.raw_headers
        self._response, self._visit = response, visit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._visit.budgets_held():
            send = partial(self._send_or_give_way, send)
        try:
            # The server closes the connection of a response that is left unfinished.
            with contextlib.suppress(ClientLeftError):
                await self._response(scope, receive, send)
        finally:
            self._visit.end()

    async def _send_or_give_way(self, send: Send, message: Message) -> None:
        """A client that has stopped reading must not keep others waiting for a budget for good."""
        sending = asyncio.ensure_future(send(message))
        try:
            while not sending.done():
                await asyncio.wait([sending], timeout=UNREAD_SECONDS)
                if not sending.done() and any(b.contended for b in self._visit.budgets_held()):
                    raise ClientLeftError
            sending.result()
        finally:
            sending.cancel()


def current_visit() -> Visit:
    visit = current_account.get()
    assert isinstance(visit, Visit), "only the handler of a POST route has a visit"
    return visit


async def prepare(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Does a request's slow work on a thread, where a wait for a budget delays nobody else."""
    return await current_visit().run(partial(work, *args, **kwargs))


def overloaded(load: int, limit: int) -> RequestError:
    return RequestError(
        f"The server is overloaded: {load} requests are running or waiting, and its limit "
        f"is {limit}. Try again shortly.",
        status=429,
    )


def _drop_locals(error: BaseException | None) -> None:
    """An error from a thread is part of a cycle, which would keep the body until a collection."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__

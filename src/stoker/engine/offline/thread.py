"""The thread on which the Python API drives its engine.

Python raises `KeyboardInterrupt` in the main thread, between any two instructions. Inside the
engine that could lose half a report, or leave a lock of `subprocess` or `tqdm` held for good. So
the engine runs here, and all that the caller's thread does is wait, which is safe to interrupt.

The thread has an event loop that polls the engine, as the HTTP server's does. The same coroutines
therefore serve a route, `LLM` and `AsyncLLM`.
"""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

from stoker.contract.errors import EngineError
from stoker.engine.engine import TICK_SECONDS, Engine

# A waiting caller wakes this often, in case the kernel gave its signal to another thread.
WAKE_SECONDS = 0.1

T = TypeVar("T")
Outcome = tuple[T] | BaseException  # the result in a tuple, or the exception


class _Job(Generic[T]):
    """A coroutine function to run on the engine's thread, and where its outcome goes."""

    def __init__(
        self, function: Callable[[], Awaitable[T]], deliver: Callable[[Outcome[T]], object]
    ) -> None:
        self.function = function
        self.deliver = deliver
        self.abandoned = False  # set when the caller has stopped waiting

    async def run(self) -> Outcome[T]:
        try:
            return (await self.function(),)
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            return error


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(thread_name_prefix="stoker-job"))
    return loop


class EngineThread:
    """Runs coroutines beside one another, polls the engine for them, and closes it at the end."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owner_pid = os.getpid()
        # Unlike `Event` and `Future`, a `SimpleQueue` is written in C, so an interrupt cannot land
        # while it holds a lock.
        self._new_jobs: queue.SimpleQueue[_Job[Any]] = queue.SimpleQueue()
        self._exit_notice: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_closing = False
        self._has_exited = False
        self._loop: asyncio.AbstractEventLoop | None = None

        # Only the engine's thread uses these.
        self._running: dict[asyncio.Task[Any], _Job[Any]] = {}
        self._tick: asyncio.TimerHandle | None = None  # set while the engine is being polled
        try:
            threading.Thread(target=self._main, name="stoker-engine", daemon=True).start()
        except BaseException:  # `start` waits for the thread, so a Ctrl-C may find it running
            self._is_closing = True
            self._wake()
            raise

    def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """Returns what `function` returns on the thread, or raises what it raises."""
        outcomes: queue.SimpleQueue[Outcome[T]] = queue.SimpleQueue()
        job = _Job(function, outcomes.put)
        outcome: Outcome[T] | None = None
        try:
            self._send(job)
            while outcome is None:
                with contextlib.suppress(queue.Empty):
                    outcome = outcomes.get(timeout=WAKE_SECONDS)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome[0]
        finally:
            if outcome is None:
                job.abandoned = True
                self._wake()
            outcome = None  # an exception and this frame would otherwise keep each other alive

    async def run_async(self, function: Callable[[], Awaitable[T]]) -> T:
        """Does what `run` does, without blocking the caller's own event loop."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome[T]] = loop.create_future()

        def resolve(outcome: Outcome[T]) -> None:
            if not future.cancelled():
                future.set_result(outcome)

        def deliver(outcome: Outcome[T]) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(resolve, outcome)

        job = _Job(function, deliver)
        try:
            self._send(job)
            outcome = await future
        except BaseException:
            job.abandoned = True
            self._wake()
            raise
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    def start(self, function: Callable[[], Awaitable[object]]) -> None:
        """Runs `function` before any later job, and does not wait for it."""
        self._send(_Job(function, lambda outcome: None))

    def close(self) -> None:
        """Ends every job, and then the workers. A forked child leaves its parent's alone."""
        if os.getpid() != self._owner_pid:
            return
        self._engine.failure = self._engine.failure or "it was shut down"
        self._is_closing = True
        self._wake()
        # The garbage collector may call this on one of the threads that closing has to wait for.
        if threading.current_thread().name.startswith("stoker-"):
            return
        try:
            while not self._has_exited:
                with contextlib.suppress(queue.Empty):
                    self._exit_notice.get(timeout=WAKE_SECONDS)
        except KeyboardInterrupt:
            self._engine.fleet.most_closing_seconds = 0
            raise

    def _send(self, job: _Job[Any]) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError(
                "This LLM belongs to the process that made it, and cannot be used after a fork."
            )
        self._new_jobs.put(job)
        if self._has_exited:
            self._refuse_new_jobs()
        self._wake()

    def _wake(self) -> None:
        if self._loop is not None and os.getpid() == self._owner_pid:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._update_jobs, self._loop)

    def _refuse_new_jobs(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._new_jobs.get_nowait().deliver(self._engine.stopped_error())

    # The rest runs on the engine's thread.

    def _main(self) -> None:
        try:
            with contextlib.closing(self._engine), contextlib.closing(_new_loop()) as loop:
                self._loop = loop
                self._wake()
                loop.run_forever()
                if tasks := asyncio.all_tasks(loop):
                    for task in tasks:
                        task.cancel()
                    loop.run_until_complete(asyncio.wait(tasks))
                for job in self._running.values():  # these ended in the loop's last turn
                    job.deliver(self._engine.stopped_error())
        finally:
            self._has_exited = True
            self._refuse_new_jobs()
            self._exit_notice.put(None)

    def _update_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        """Cancels the jobs that were abandoned, and then starts the new ones."""
        if self._is_closing:
            if self._loop is not None:  # a second stop would cut the ending of the jobs short
                self._loop = None
                self._set_polling(loop, False)
                loop.stop()
            return
        for task, job in self._running.items():
            if job.abandoned and not task.cancelling():
                task.cancel()
        while not self._new_jobs.empty():
            job = self._new_jobs.get()
            if not job.abandoned:
                task = loop.create_task(job.run())
                self._running[task] = job
                task.add_done_callback(partial(self._end_job, loop))
                self._set_polling(loop, True)

    def _end_job(self, loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]) -> None:
        job = self._running.pop(task)
        outcome = None if task.cancelled() else task.result()
        if outcome is None or isinstance(outcome, asyncio.CancelledError):
            outcome = self._engine.stopped_error()
        self._stop_polling_if_idle(loop)
        job.deliver(outcome)

    def _set_polling(self, loop: asyncio.AbstractEventLoop, is_on: bool) -> None:
        if is_on and self._tick is None:
            loop.add_reader(self._engine.fileno(), self._poll, loop)
            self._tick = loop.call_later(TICK_SECONDS, self._poll_and_tick, loop)
        elif not is_on and self._tick is not None:
            loop.remove_reader(self._engine.fileno())
            self._tick.cancel()
            self._tick = None

    def _stop_polling_if_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._running and not self._engine.live:
            self._set_polling(loop, False)

    def _poll_and_tick(self, loop: asyncio.AbstractEventLoop) -> None:
        self._tick = loop.call_later(TICK_SECONDS, self._poll_and_tick, loop)
        self._poll(loop)

    def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            self._engine.poll()
        except BaseException as error:  # the engine's state is unknown, so nothing may go on
            loop.call_exception_handler({"message": "The engine failed", "exception": error})
            self._engine.failure = self._engine.failure or f"it raised {error!r}"
            self._is_closing = True
            self._wake()
        self._stop_polling_if_idle(loop)

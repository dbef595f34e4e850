"""The thread on which `LLM` drives its engine.

Python raises `KeyboardInterrupt` in the main thread, between any two instructions. Inside the
engine that could lose half a report, or leave a lock of `subprocess` or `tqdm` held for good. So
the engine runs here, and all that the caller's thread does is wait, which is safe to interrupt.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from stoker.contract.errors import EngineError
from stoker.engine.engine import Engine

# A waiting caller wakes this often, in case the kernel gave its signal to another thread.
WAKE_SECONDS = 0.1

T = TypeVar("T")


class Task(Generic[T]):
    """One piece of work. It should return soon after `abandoned` becomes true."""

    def __init__(self, work: Callable[["Task[T]"], T]) -> None:
        self.abandoned = False
        self.work = work
        # A list of the one result, or the exception. Unlike `Event` and `Future`, this queue is
        # written in C, so an interrupt cannot land between its taking a lock and releasing it.
        self.outcome: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()


class EngineThread:
    """Runs calls one at a time, in the order in which they were made, and closes the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pid = os.getpid()
        self._calls: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_ended = False
        try:
            threading.Thread(target=self._serve, name="stoker-engine", daemon=True).start()
        except BaseException:  # `start` waits for the thread, so a Ctrl-C may find it running
            self._calls.put(None)
            raise

    def run(self, work: Callable[[Task[T]], T]) -> T:
        """Returns what `work` returns on the thread, or raises what it raises."""
        if os.getpid() != self._pid:
            raise EngineError(
                "This LLM belongs to the process that made it, and cannot be used after a fork."
            )
        call = Task(work)
        try:
            self._calls.put(call)
            outcome = self._wait_for(call)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome[0]
        finally:
            call.abandoned = True
            outcome = []  # an exception would otherwise keep its own traceback's frames alive

    def close(self) -> None:
        """Ends any call, then the workers. In a forked child it does nothing: they are not its."""
        if os.getpid() != self._pid:
            return
        self._engine.failure = self._engine.failure or "it was shut down"
        self._calls.put(None)
        # The garbage collector may call this on a thread that closing has to wait for.
        if threading.current_thread().name.startswith("stoker-"):
            return
        while not self._has_ended:
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=WAKE_SECONDS)

    def _wait_for(self, call: Task[T]) -> list[T] | BaseException:
        while not (self._has_ended and call.outcome.empty()):
            with contextlib.suppress(queue.Empty):
                return call.outcome.get(timeout=WAKE_SECONDS)
        return EngineError(f"The engine has stopped: {self._engine.failure}.")

    def _serve(self) -> None:
        try:
            while self._run_next():
                pass
            self._engine.close()
        finally:
            self._has_ended = True
            self._ended.put(None)

    def _run_next(self) -> bool:
        """This is a function so that a call's prompts are freed before the wait for the next."""
        call = self._calls.get()
        if call is None:
            return False
        try:
            call.outcome.put([call.work(call)])
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            call.outcome.put(error)
        return True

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
    """A function to run on the engine's thread. It should return soon after `cancelled` is set."""

    def __init__(self, function: Callable[["Task[T]"], T]) -> None:
        self.function = function
        self.cancelled = False  # set when the caller has stopped waiting
        # This receives either the result in a tuple, or the exception. Unlike `Event` and `Future`,
        # it is written in C, so an interrupt cannot land while it holds a lock.
        self.outcome: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()


class EngineThread:
    """Runs tasks one at a time, in the order in which they came, and closes the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owner_pid = os.getpid()
        self._tasks: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()  # None ends it
        self._exit_notice: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_exited = False
        try:
            threading.Thread(target=self._run_tasks, name="stoker-engine", daemon=True).start()
        except BaseException:  # `start` waits for the thread, so a Ctrl-C may find it running
            self._tasks.put(None)
            raise

    def run(self, function: Callable[[Task[T]], T]) -> T:
        """Returns what `function` returns on the thread, or raises what it raises."""
        if os.getpid() != self._owner_pid:
            raise EngineError(
                "This LLM belongs to the process that made it, and cannot be used after a fork."
            )
        task = Task(function)
        outcome: tuple[T] | BaseException | None
        try:
            self._tasks.put(task)
            outcome = self._wait_for(task)
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome[0]
        finally:
            task.cancelled = True
            outcome = None  # an exception and this frame would otherwise keep each other alive

    def close(self) -> None:
        """Ends any task, and then the workers. A forked child leaves its parent's workers alone."""
        if os.getpid() != self._owner_pid:
            return
        self._engine.failure = self._engine.failure or "it was shut down"
        self._tasks.put(None)
        # The garbage collector may call this on one of the threads that closing has to wait for.
        if threading.current_thread().name.startswith("stoker-"):
            return
        while not self._has_exited:
            with contextlib.suppress(queue.Empty):
                self._exit_notice.get(timeout=WAKE_SECONDS)

    def _wait_for(self, task: Task[T]) -> tuple[T] | BaseException:
        while not (self._has_exited and task.outcome.empty()):
            with contextlib.suppress(queue.Empty):
                return task.outcome.get(timeout=WAKE_SECONDS)
        return self._engine.stopped_error()

    def _run_tasks(self) -> None:
        try:
            while self._run_next_task():
                pass
            self._engine.close()
        finally:
            self._has_exited = True
            self._exit_notice.put(None)

    def _run_next_task(self) -> bool:
        """Returns false when the thread is to end.

        It is a method of its own so that a task's prompts are freed before the wait for the next.
        """
        task = self._tasks.get()
        if task is None:
            return False
        try:
            task.outcome.put((task.function(task),))
        except BaseException as error:  # a panic in a Rust library is not an `Exception`
            task.outcome.put(error)
        return True

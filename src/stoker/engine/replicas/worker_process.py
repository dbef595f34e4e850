"""The front's handle on one worker process on this machine, and its end of the worker's socket."""

import contextlib
import enum
import os
import queue
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from stoker.contract.channel import Inbox, StepNote, StepShape, frame, memory_file
from stoker.contract.messages import Failed, ToFront, ToWorker
from stoker.contract.settings import Settings
from stoker.engine.process import ChildProcess

# A queue of batches of messages for a writer thread. An empty batch ends the thread.
Outbox = queue.SimpleQueue[tuple[ToWorker, ...]]


class WaitState(enum.IntEnum):
    """What a rank is waiting for. In a hang, the rank with the lowest value is the likely cause."""

    WORKING = 0
    WAITING_FOR_RANK_0 = 1
    WAITING_IN_COLLECTIVE = 2


class WorkerProcess:
    """The process of one rank. Only `has_exited` and `close` ever wait for it."""

    def __init__(self) -> None:
        self.failure: Failed | None = None  # the worker's own account of why it is exiting
        with contextlib.ExitStack() as on_error:
            self._note_file = on_error.enter_context(os.fdopen(memory_file("stoker-step"), "rb"))
            self._note = StepNote(self._note_file.fileno())
            self._child = ChildProcess("stoker.worker", self._note_file.fileno())
            on_error.pop_all()
        self._process = self._child.process
        self._socket = self._child.socket
        self._inbox = Inbox(self._socket, ToFront)
        self._socket_closed = False
        # The worker reads only between steps, so a write can block for a whole step. A thread
        # therefore does the writing.
        self._outbox = Outbox()
        # That thread does not refer to this object. If a Ctrl-C during the start leaves the object
        # without an owner, it is collected, which closes the child's stdin and so kills the child.
        finalizer = weakref.finalize(self, self._outbox.put, ())
        finalizer.atexit = False
        self._writer = threading.Thread(
            target=_write_messages,
            args=(self._outbox, self._socket),
            name="stoker-writer",
            daemon=True,
        )
        self._writer.start()

    def fileno(self) -> int:
        """Returns a descriptor that is readable when a message has come or the worker has gone."""
        return self._socket.fileno()

    def send(self, *messages: ToWorker) -> None:
        if messages:
            self._outbox.put(messages)

    def receive(self) -> list[Any]:
        """Returns the messages that have arrived. A `Failed` goes to `failure` instead."""
        try:
            messages = self._inbox.receive(wait=False)
        except EOFError:
            self._socket_closed = True
            return []
        if messages and isinstance(messages[-1], Failed):
            self.failure = messages.pop()
        return messages

    @property
    def is_lost(self) -> bool:
        """Whether the worker has exited, or is about to."""
        return self._socket_closed or self.failure is not None or self._process.poll() is not None

    @property
    def is_stopped(self) -> bool:
        """Whether a signal such as SIGSTOP has suspended the worker."""
        with contextlib.suppress(ChildProcessError):
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self._process.pid, flags) is not None
        return False

    @property
    def wait_state(self) -> WaitState:
        if self._note.waiting[0]:
            return WaitState.WAITING_IN_COLLECTIVE
        if self._note.resting[0]:
            return WaitState.WAITING_FOR_RANK_0
        return WaitState.WORKING

    def current_step(self) -> StepShape:
        """Returns the step that the worker is running, or was running when it died."""
        return self._note.read()

    def kill(self) -> None:
        self._process.kill()

    def has_exited(self, timeout: float) -> bool:
        """Waits up to `timeout` seconds for the process to exit."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self._process.returncode is not None

    def exit_reason(self) -> str:
        """Returns words that can follow "rank 0" in a sentence."""
        if self.failure:
            return f"failed: {self.failure.reason}"
        status = self._process.returncode
        if status is not None and status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a writer that is blocked in `sendall`
        self._outbox.put(())
        self._writer.join()
        self._child.close()
        self._note_file.close()


_started_early: list[WorkerProcess] = []


@contextlib.contextmanager
def first_worker_started(settings: Settings) -> Iterator[None]:
    """Starts the process that `new_worker` returns next, so both import at the same time."""
    if settings.distributed_executor_backend != "ray":
        _started_early.append(WorkerProcess())
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().close()


def new_worker() -> WorkerProcess:
    return _started_early.pop() if _started_early else WorkerProcess()


def _write_messages(outbox: Outbox, connection: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):  # `receive` notices a dead worker
        while messages := outbox.get():
            for message in messages:
                connection.sendall(frame(message))

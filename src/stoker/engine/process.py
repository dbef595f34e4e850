"""The front's handle on one child process."""

import contextlib
import fcntl
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from stoker.contract.channel import Inbox, StepNote, StepShape, frame, memory_file
from stoker.contract.messages import Failed, ToFront, ToWorker
from stoker.system.streams import child_output

_children: "weakref.WeakSet[Child]" = weakref.WeakSet()


class Child:
    """`python -m MODULE SOCKET ...`, which the kernel kills as soon as this process ends.

    A fresh interpreter, not a fork or a `multiprocessing` child, so no `__main__` is rerun.
    """

    def __init__(self, module: str, *descriptors: int, stderr: int | None = None) -> None:
        with contextlib.ExitStack() as far_ends, contextlib.ExitStack() as near_ends:
            self.socket, far_socket = socket.socketpair()
            near_ends.enter_context(self.socket)
            for end in (self.socket, far_socket):
                end.setblocking(True)  # whatever `socket.setdefaulttimeout` was told
            descriptors = far_ends.enter_context(far_socket).fileno(), *descriptors
            far_pipe, near_pipe = os.pipe()
            far_ends.callback(os.close, far_pipe)
            near_ends.enter_context(os.fdopen(near_pipe, "wb", buffering=0))
            with _ending_signals_blocked():
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                    pass_fds=descriptors,
                    stdin=far_pipe,
                    stdout=child_output(),  # ours may be a command's result
                    stderr=child_output() if stderr is None else stderr,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's would only spin
                )
            # Nothing is ever written to the child's stdin, so its one event is that our end has
            # closed. Unlike a watching thread, this works on a child that is stopped or stuck, and
            # unlike PR_SET_PDEATHSIG it does not fire when only the thread that started it ends.
            with contextlib.suppress(AttributeError, OSError):  # elsewhere, the socket's end tells
                fcntl.fcntl(far_pipe, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(far_pipe, fcntl.F_SETOWN, self.process.pid)
                fcntl.fcntl(far_pipe, fcntl.F_SETFL, os.O_ASYNC)
            self._near_ends = near_ends.pop_all()
        _children.add(self)

    def close(self) -> None:
        self.process.kill()  # it holds nothing worth saving
        self.process.wait()
        self._near_ends.close()


@contextlib.contextmanager
def _ending_signals_blocked() -> Iterator[None]:
    """A child inherits this mask, so a Ctrl-C for the whole group cannot end it as it starts."""
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def _let_go_of_children() -> None:
    """A fork's copies of the pipes would keep the children alive after their parent has ended."""
    for child in list(_children):
        child._near_ends.close()


os.register_at_fork(after_in_child=_let_go_of_children)


class WorkerProcess:
    """One rank. Nothing here waits for it, except `close`."""

    def __init__(self) -> None:
        self.last_words: Failed | None = None
        with contextlib.ExitStack() as on_failure:
            self._note_file = on_failure.enter_context(os.fdopen(memory_file("stoker-step"), "rb"))
            self._note = StepNote(self._note_file.fileno())
            self._child = Child("stoker.worker", self._note_file.fileno())
            on_failure.pop_all()
        self._process, self._socket = self._child.process, self._child.socket
        self._inbox = Inbox(self._socket, ToFront)
        self._hung_up = False
        # The worker reads only between steps, so a write can block for as long as one lasts.
        self._outbox: queue.SimpleQueue[tuple[ToWorker, ...]] = queue.SimpleQueue()
        # The thread does not refer to this object. So if a Ctrl-C at the start keeps it from its
        # owner, it is collected, which closes the child's stdin and so kills the child.
        weakref.finalize(self, self._outbox.put, ()).atexit = False
        self._writer = threading.Thread(
            target=_write, args=(self._outbox, self._socket), name="stoker-writer", daemon=True
        )
        self._writer.start()

    def fileno(self) -> int:
        """Readable when `receive` has something to say, or the worker has gone."""
        return self._socket.fileno()

    def send(self, *messages: ToWorker) -> None:
        if messages:
            self._outbox.put(messages)

    def receive(self) -> list[Any]:
        try:
            messages = self._inbox.receive(wait=False)
        except EOFError:
            self._hung_up, messages = True, []
        if messages and isinstance(messages[-1], Failed):
            self.last_words = messages.pop()
        return messages

    @property
    def lost(self) -> bool:
        return self._hung_up or self.last_words is not None or self._process.poll() is not None

    @property
    def stopped(self) -> bool:
        """By SIGSTOP or its like."""
        with contextlib.suppress(ChildProcessError):
            flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self._process.pid, flags) is not None
        return False

    @property
    def passivity(self) -> int:
        """0 at work, 1 waiting for orders, 2 waiting for data. A hang's cause has the lowest."""
        return max(self._note.resting[0], 2 * self._note.waiting[0])

    def kill(self) -> None:
        self._process.kill()

    def has_exited(self, patience: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        return self._process.returncode is not None

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if self.last_words:
            return f"failed: {self.last_words.reason}"
        if status is not None and status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    def step(self) -> StepShape:
        return self._note.read()

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the writer
        self._outbox.put(())
        self._writer.join()
        self._child.close()
        self._note_file.close()


def _write(outbox: queue.SimpleQueue[tuple[ToWorker, ...]], connection: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):  # the reading side reports a dead worker
        while messages := outbox.get():
            for message in messages:
                connection.sendall(frame(message))

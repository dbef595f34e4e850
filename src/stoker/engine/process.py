"""Starts child processes that cannot outlive the front."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator

from stoker.system.streams import child_output

_children: "weakref.WeakSet[ChildProcess]" = weakref.WeakSet()


class ChildProcess:
    """Runs `python -m MODULE SOCKET DESCRIPTOR...`, which the kernel kills when this process ends.

    The child is a fresh interpreter. Unlike a `multiprocessing` child it does not run `__main__`
    again, so a user's script needs no guard.
    """

    def __init__(self, module: str, *descriptors: int, stderr: int | None = None) -> None:
        # The child's ends are always closed here, and the parent's ends only if the start fails.
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as parent_ends:
            self.socket, child_socket = socket.socketpair()
            parent_ends.enter_context(self.socket)
            child_ends.enter_context(child_socket)
            for end in (self.socket, child_socket):
                end.setblocking(True)  # overrides any `socket.setdefaulttimeout`
            stdin_reader, stdin_writer = os.pipe()
            child_ends.callback(os.close, stdin_reader)
            parent_ends.enter_context(os.fdopen(stdin_writer, "wb", buffering=0))
            inherited = (child_socket.fileno(), *descriptors)
            with _termination_signals_blocked():
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *map(str, inherited)],
                    pass_fds=inherited,
                    stdin=stdin_reader,
                    stdout=child_output(),  # the front's own stdout may carry a command's result
                    stderr=child_output() if stderr is None else stderr,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # more would only spin
                )
            _kill_when_pipe_closes(self.process.pid, stdin_reader)
            self._parent_ends = parent_ends.pop_all()
        _children.add(self)

    def close(self) -> None:
        self.process.kill()  # a child holds nothing worth saving
        self.process.wait()
        self._parent_ends.close()


def _kill_when_pipe_closes(pid: int, reader: int) -> None:
    """Has the kernel send SIGKILL to the process at the first event on the pipe.

    Nothing is ever written to the pipe, so its only event is that the writing end has closed.
    Unlike a watching thread, this works on a child that is stopped or stuck. Unlike
    `PR_SET_PDEATHSIG`, it does not fire when only the thread that started the child ends.
    """
    # Where the system lacks this, the child still exits when it sees its socket close.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(reader, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(reader, fcntl.F_SETOWN, pid)
        fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)


@contextlib.contextmanager
def _termination_signals_blocked() -> Iterator[None]:
    """A child inherits this mask, so a Ctrl-C for the whole group cannot end it as it starts."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _close_parent_ends_in_fork() -> None:
    """A fork's copies of the pipes would keep the children alive after their parent has ended."""
    for child in list(_children):
        child._parent_ends.close()


os.register_at_fork(after_in_child=_close_parent_ends_in_fork)

"""The front's side of `worker/sampling/grammar_check.py`, which compiles grammars in disposable processes."""

import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable

from stoker.contract.budget import stop_if_client_left
from stoker.contract.channel import Inbox, frame
from stoker.contract.messages import GrammarVocab
from stoker.engine.process import Child

_LOOK_MILLISECONDS = 50  # between looks at whether the client is still there


class Vetter:
    """Safe to use from any thread. Its process starts with the first grammar."""

    def __init__(self, vocabulary: Callable[[], GrammarVocab]) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._child: Child | None = None

    def try_out(self, grammar: str, seconds: float) -> bool:
        """Whether the grammar compiled in time. Raises `ValueError` if it is unusable."""
        try:
            with self._connect() as connection:
                connection.sendall(frame(grammar))
                deadline, answered = time.monotonic() + seconds, select.poll()
                answered.register(connection, select.POLLIN)
                while time.monotonic() < deadline:
                    stop_if_client_left()
                    if answered.poll(_LOOK_MILLISECONDS):
                        (fault,) = Inbox(connection, str).receive(wait=True)
                        break
                else:
                    return False
        except (EOFError, ConnectionError):
            raise ValueError("it is too large or too deeply nested to compile") from None
        if fault:  # llguidance goes on to quote the grammar, in numbered lines
            lines = [line for line in fault.splitlines() if line[:1].strip()]
            raise ValueError(" ".join(lines).split("): ", fault.startswith("at "))[-1])
        return True

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.close()

    def _connect(self) -> socket.socket:
        """A socket to a new process, which ends when the socket is closed."""
        with self._lock:
            if self._child and self._child.process.poll() is not None:
                self.close()
            control = (self._child or self._start()).socket
            near, far = socket.socketpair()
            with near, far:
                for end in (near, far):
                    end.setblocking(True)  # whatever `socket.setdefaulttimeout` was told
                socket.send_fds(control, [b"."], [far.fileno()])
                return near.dup()

    def _start(self) -> Child:
        self._child = child = Child(
            "stoker.worker.sampling.grammar_check", stderr=subprocess.DEVNULL
        )
        try:
            child.socket.sendall(frame(self._vocabulary()))
            Inbox(child.socket, str).receive(wait=True)
        except BaseException:
            self.close()
            raise
        return child

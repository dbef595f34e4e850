"""Test-compiles grammars in disposable processes, so that a bad one cannot harm the worker.

The other end is `worker/sampling/grammar_check.py`: a helper process that holds the vocabulary, and
forks a child for each socket that it is sent.
"""

import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable

from stoker.contract.budget import stop_if_client_left
from stoker.contract.channel import Inbox, frame
from stoker.contract.messages import GrammarVocab
from stoker.engine.process import ChildProcess

_POLL_MILLISECONDS = 50  # between two checks that the client is still there


class GrammarChecker:
    """Any thread may use it. The helper process starts with the first grammar."""

    def __init__(self, get_vocabulary: Callable[[], GrammarVocab]) -> None:
        self._get_vocabulary = get_vocabulary
        self._lock = threading.Lock()
        self._helper: ChildProcess | None = None

    def compiles_within(self, grammar: str, seconds: float) -> bool:
        """Returns whether the grammar compiled in time. Raises `ValueError` if it is unusable."""
        try:
            with self._connect() as connection:
                connection.sendall(frame(grammar))
                if not _wait_until_readable(connection, seconds):
                    return False
                (error_text,) = Inbox(connection, str).receive(wait=True)
        except (EOFError, ConnectionError):  # the compiler ran out of memory or stack
            raise ValueError("it is too large or too deeply nested to compile") from None
        if error_text:
            raise ValueError(_summarise_compile_error(error_text))
        return True

    def close(self) -> None:
        if helper := self._helper:
            self._helper = None
            helper.close()

    def _connect(self) -> socket.socket:
        """Returns a socket to a new child of the helper, which ends when the socket is closed."""
        with self._lock:
            if self._helper and self._helper.process.poll() is not None:
                self.close()
            helper = self._helper or self._start_helper()
            own_end, child_end = socket.socketpair()
            with own_end, child_end:
                for end in (own_end, child_end):
                    end.setblocking(True)  # overrides any `socket.setdefaulttimeout`
                socket.send_fds(helper.socket, [b"."], [child_end.fileno()])
                return own_end.dup()

    def _start_helper(self) -> ChildProcess:
        helper = ChildProcess("stoker.worker.sampling.grammar_check", stderr=subprocess.DEVNULL)
        self._helper = helper
        try:
            helper.socket.sendall(frame(self._get_vocabulary()))
            Inbox(helper.socket, str).receive(wait=True)  # it answers once it is ready
        except BaseException:
            self.close()
            raise
        return helper


def _wait_until_readable(connection: socket.socket, seconds: float) -> bool:
    """Returns false after the timeout, and raises `ClientLeftError` if the client disconnects."""
    deadline = time.monotonic() + seconds
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    while time.monotonic() < deadline:
        stop_if_client_left()
        if poller.poll(_POLL_MILLISECONDS):
            return True
    return False


def _summarise_compile_error(text: str) -> str:
    """Drops what llguidance says about the Lark text, which the user did not write.

    That is an indented excerpt of the grammar, and a leading position such as "at 1(8): ".
    """
    summary = " ".join(line for line in text.splitlines() if line[:1].strip())
    if text.startswith("at "):
        return summary.split("): ", 1)[-1]
    return summary

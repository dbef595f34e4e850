"""Bounds the time that fetching one prompt's images may take, however a server behaves."""

import contextlib
import contextvars
import io
import math
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait

from stoker.contract.budget import ClientLeftError, keep, stop_if_client_left

_CHUNK_BYTES = 1 << 18  # read at once, and then charged to the request's memory budget
_POLL_SECONDS = 0.05  # between checks of the time, and of whether the client is still there


class Deadline:
    """The time that a prompt's images have left. A wait for memory does not count against it."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end

    @property
    def seconds_left(self) -> float:
        """Returns a timeout for a socket. It is never 0, which would make that non-blocking."""
        return max(0.001, self._end - time.monotonic())

    def check(self) -> None:
        """Raises `ClientLeftError` if the client has left, or `TimeoutError` if the time is up."""
        stop_if_client_left()
        if self.passed:
            raise TimeoutError

    def read(self, source: io.BufferedIOBase, max_bytes: int) -> bytes:
        """Reads up to `max_bytes`, and charges them to the request's memory budget."""
        chunks = []
        remaining = max_bytes
        while remaining and (chunk := source.read(min(remaining, _CHUNK_BYTES))):
            with self._paused():
                keep(len(chunk), "images", "messages")
            chunks.append(chunk)
            remaining -= len(chunk)
        return b"".join(chunks)

    def resolve(self, host: str, port: int) -> list[str]:
        """Returns the host's addresses.

        The resolver has no timeout and cannot be interrupted, so it runs on a thread that can be
        abandoned.
        """
        addresses = Future[list[str]]()

        def look_up() -> None:
            try:
                entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
                addresses.set_result([str(socket_address[0]) for *_, socket_address in entries])
            except Exception as error:
                addresses.set_exception(error)

        threading.Thread(target=look_up, name="stoker-resolver", daemon=True).start()
        while not wait([addresses], _POLL_SECONDS).done:
            self.check()
        return addresses.result()

    @contextlib.contextmanager
    def watching(self, connection: socket.socket) -> Iterator[None]:
        """Shuts the connection down if, during the block, the time is up or the client leaves.

        A socket's timeout covers only one read, so a server could drip bytes for ever.
        """
        finished = threading.Event()
        duplicate = connection.dup()  # it stays valid when TLS takes the original over

        def watch() -> None:
            with duplicate:
                try:
                    while not finished.wait(_POLL_SECONDS):
                        self.check()
                except (TimeoutError, ClientLeftError):
                    with contextlib.suppress(OSError):
                        duplicate.shutdown(socket.SHUT_RDWR)

        context = contextvars.copy_context()  # `check` finds the request through this
        watcher = threading.Thread(target=context.run, args=[watch], daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        seconds_left = self._end - time.monotonic()
        self._end = math.inf
        try:
            yield
        finally:
            self._end = time.monotonic() + seconds_left

"""Accepts connections while there is room for them, and ends those that hold the server up.

uvicorn's own listener accepts without limit. Its clients could take every file descriptor, and a
crashed worker could then not be replaced.
"""

import asyncio
import contextlib
import errno
import logging
import resource
import socket
import time
from collections.abc import Callable
from pathlib import Path
from ssl import SSLContext

from stoker.api.server.connection import Connection, ConnectionOwner

# Beyond one connection for each request that may be queued, this many may be idle or uploading.
SPARE_CONNECTIONS = 4096
RESERVED_DESCRIPTORS = 128  # for fetching images, compiling grammars and reading files
DESCRIPTORS_PER_RANK = 8  # what starting one worker process takes
HEADS_BUDGET_BYTES = 32 << 20  # for the heads of all requests that have not wholly arrived
# A full server may close a connection that has been silent for this long, to let a new one in.
EVICT_IDLE_SECONDS = 0.25
EVICT_UPLOAD_SECONDS = 2
# During a shutdown, a client that the server waits for must move this much in this time.
STALL_BYTES = 16 << 10
STALL_SECONDS = 5
SWEEP_SECONDS = 0.5  # between checks of the connections' deadlines
PAUSE_SECONDS = 0.02  # between attempts to accept, while the server is full
ACCEPT_BATCH = 128  # connections in one turn of the event loop

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

log = logging.getLogger("stoker")


class Acceptor:
    """Owns the listening socket and every open connection.

    Clients beyond the limit wait in the kernel's backlog, where they hold no file descriptor.
    """

    def __init__(
        self,
        listener: socket.socket,
        make_connection: Callable[[ConnectionOwner, socket.socket], Connection],
        ssl: SSLContext | None,
        *,
        max_requests: int,
        max_ranks: int,
    ) -> None:
        self._listener = listener
        self._make_connection = make_connection
        self._ssl = ssl
        self._max_connections = max_requests + SPARE_CONNECTIONS
        self._num_reserved_descriptors = RESERVED_DESCRIPTORS + DESCRIPTORS_PER_RANK * max_ranks
        self._num_descriptors_at_start = len(list(Path("/proc/self/fd").iterdir()))
        self._limit = self._connection_limit()
        self._loop = asyncio.get_running_loop()
        self._connections: set[Connection] = set()
        self._handshakes: set[asyncio.Task[None]] = set()  # The loop holds tasks weakly.
        # This has the connections whose request has not wholly arrived, the oldest first.
        self._head_bytes_of: dict[Connection, int] = {}
        self._total_head_bytes = 0
        # During a shutdown, this has the time and byte count of each connection's last progress.
        self._progress: dict[Connection, tuple[float, int]] = {}
        self._is_closed = False
        self._has_warned = False

    def start(self) -> None:
        self._listener.setblocking(False)
        self._resume_accepting()
        self._sweep()

    def close(self) -> None:
        """Closes the port. From now on, a connection that stalls is dropped."""
        if self._is_closed:
            return
        self._is_closed = True
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for connection in list(self._connections):
            if connection.transport is None:
                connection.drop()

    def drop_all(self) -> None:
        for connection in list(self._connections):
            connection.drop()

    # The next three methods implement `ConnectionOwner`.

    @property
    def is_full(self) -> bool:
        return len(self._connections) >= self._limit

    def record_head_bytes(self, connection: Connection, num_bytes: int) -> None:
        """Drops the oldest unfinished requests if all of their heads exceed the budget."""
        self._total_head_bytes += num_bytes - self._head_bytes_of.get(connection, 0)
        if num_bytes:
            self._head_bytes_of[connection] = num_bytes
        else:
            self._head_bytes_of.pop(connection, None)
        while self._total_head_bytes > HEADS_BUDGET_BYTES:
            oldest = next(iter(self._head_bytes_of))
            self._total_head_bytes -= self._head_bytes_of.pop(oldest)
            oldest.drop()

    def forget(self, connection: Connection) -> None:
        self.record_head_bytes(connection, 0)
        self._connections.discard(connection)
        self._progress.pop(connection, None)

    def _connection_limit(self) -> int:
        """Returns how many connections may be open, given the present `ulimit -n`.

        Under a low limit, the reserve and the connections get half of the descriptors each.
        """
        max_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        free = max_descriptors - self._num_descriptors_at_start
        return min(self._max_connections, max(free - self._num_reserved_descriptors, free // 2, 1))

    def _resume_accepting(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        self._limit = self._connection_limit()
        if self.is_full:
            self._evict_idle()
            return
        for _ in range(min(ACCEPT_BATCH, self._limit - len(self._connections))):
            try:
                accepted, _ = self._listener.accept()
            except OSError as error:  # Most often, nobody else is waiting.
                if error.errno in _OUT_OF_RESOURCES:
                    self._evict_idle()
                return
            connection = self._make_connection(self, accepted)
            self._connections.add(connection)
            handshake = self._loop.create_task(self._open(connection, accepted))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._ssl)
        if connection.transport is None:  # The client left, or its TLS handshake failed.
            self.forget(connection)

    def _evict_idle(self) -> None:
        """Closes the connections that have been silent longest, and pauses accepting."""
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d connections are open, the most that `ulimit -n` and --max-num-queued-reqs "
                "allow. Idle ones are closed early, and new clients may have to wait.",
                len(self._connections),
            )
        now = time.monotonic()
        silent = [connection for connection in self._connections if _may_evict(connection, now)]
        silent.sort(key=lambda connection: (connection.is_answering, connection.active_at))
        # Closing many at once spreads the cost of this search over the next arrivals.
        for connection in silent[: 1 + self._limit // 8]:
            if not connection.has_unread_data():  # Otherwise it was the server that was slow.
                connection.drop()
        self._loop.remove_reader(self._listener)
        self._loop.call_later(PAUSE_SECONDS, self._resume_accepting)

    def _sweep(self) -> None:
        """Ends the connections that have passed a deadline, and schedules the next sweep."""
        self._loop.call_later(SWEEP_SECONDS, self._sweep)
        now = time.monotonic()
        for connection in list(self._connections):
            if now > connection.expires_at:
                connection.expire()
            elif self._is_closed and self._has_stalled(connection, now):
                connection.drop()

    def _has_stalled(self, connection: Connection, now: float) -> bool:
        num_bytes = connection.bytes_transferred()
        since, earlier_bytes = self._progress.setdefault(connection, (now, num_bytes))
        if not connection.waits_for_client or num_bytes - earlier_bytes >= STALL_BYTES:
            self._progress[connection] = now, num_bytes
            return False
        return now - since >= STALL_SECONDS


def _may_evict(connection: Connection, now: float) -> bool:
    """Returns whether the client has been silent for long. One that awaits a reply never is."""
    if not connection.waits_for_client or connection.has_unsent_data:
        return False
    allowed_seconds = EVICT_UPLOAD_SECONDS if connection.is_answering else EVICT_IDLE_SECONDS
    return now - connection.active_at >= allowed_seconds

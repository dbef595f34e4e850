"""Accepts connections while there is room for them, and ends those that hold the server up.

uvicorn's own listener accepts without limit. Its clients could take every file descriptor, and a
crashed worker could then not be replaced.
"""

import asyncio
import contextlib
import errno
import logging
import os
import resource
import socket
import time
from collections.abc import Callable
from ssl import SSLContext

from stoker.api.server.connection import Connection, Owner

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
SWEEP_SECONDS = 0.5
PAUSE_SECONDS = 0.02  # between attempts to accept, while the server is full
ACCEPT_BATCH = 128  # connections in one turn of the event loop

_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

log = logging.getLogger("stoker")


class Acceptor:
    """Clients beyond the limit wait in the kernel's backlog, where they hold no descriptor."""

    def __init__(
        self,
        listener: socket.socket,
        make_connection: Callable[[Owner, socket.socket], Connection],
        ssl: SSLContext | None,
        *,
        most_requests: int,
        most_ranks: int,
    ) -> None:
        self._listener, self._make_connection, self._ssl = listener, make_connection, ssl
        self._most_connections = most_requests + SPARE_CONNECTIONS
        self._reserve = RESERVED_DESCRIPTORS + DESCRIPTORS_PER_RANK * most_ranks
        self._open_at_start = len(os.listdir("/proc/self/fd"))
        self._limit = self._find_limit()
        self._loop = asyncio.get_running_loop()
        self._connections: set[Connection] = set()
        self._openings: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        self._heads: dict[Connection, int] = {}  # bytes for each unfinished request, oldest first
        self._head_bytes = 0
        # During a shutdown: when each connection last made progress, and its traffic by then.
        self._progress: dict[Connection, tuple[float, int]] = {}
        self._closed = self._has_warned = False

    def start(self) -> None:
        self._listener.setblocking(False)
        self._resume()
        self._sweep()

    def close(self) -> None:
        """Closes the port. From now on, a connection that stalls is dropped."""
        if self._closed:
            return
        self._closed = True
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for connection in list(self._connections):
            if connection.transport is None:
                connection.drop()

    def drop_all(self) -> None:
        for connection in list(self._connections):
            connection.drop()

    # The next three are for the connections.

    @property
    def is_full(self) -> bool:
        return len(self._connections) >= self._limit

    def charge(self, connection: Connection, size: int) -> None:
        self._head_bytes += size - self._heads.get(connection, 0)
        if size:
            self._heads[connection] = size
        else:
            self._heads.pop(connection, None)
        while self._head_bytes > HEADS_BUDGET_BYTES:
            oldest = next(iter(self._heads))
            self._head_bytes -= self._heads.pop(oldest)
            oldest.drop()

    def forget(self, connection: Connection) -> None:
        self.charge(connection, 0)
        self._connections.discard(connection)
        self._progress.pop(connection, None)

    def _find_limit(self) -> int:
        """Under a low limit on open files, the reserve and the connections get half each."""
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - self._open_at_start
        return min(self._most_connections, max(free - self._reserve, free // 2, 1))

    def _resume(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        self._limit = self._find_limit()
        if self.is_full:
            self._make_room()
            return
        for _ in range(min(ACCEPT_BATCH, self._limit - len(self._connections))):
            try:
                accepted, _ = self._listener.accept()
            except OSError as error:  # most often, nobody else is waiting
                if error.errno in _OUT_OF_RESOURCES:
                    self._make_room()
                return
            connection = self._make_connection(self, accepted)
            self._connections.add(connection)
            opening = self._loop.create_task(self._open(connection, accepted))
            self._openings.add(opening)
            opening.add_done_callback(self._openings.discard)

    async def _open(self, connection: Connection, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._ssl)
        if connection.transport is None:  # the client left, or its TLS handshake failed
            self.forget(connection)

    def _make_room(self) -> None:
        """Closes the connections that have been silent longest, and pauses accepting."""
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "%d connections are open, the most that `ulimit -n` and --max-num-queued-reqs "
                "allow. Idle ones are closed early, and new clients may have to wait.",
                len(self._connections),
            )
        now = time.monotonic()
        silent = [each for each in self._connections if _may_evict(each, now)]
        silent.sort(key=lambda each: (each.is_answering, each.active_at))
        # Closing many at once spreads the cost of this search over the next arrivals.
        for connection in silent[: 1 + self._limit // 8]:
            if not connection.has_unread_data():  # otherwise it was the server that was slow
                connection.drop()
        self._loop.remove_reader(self._listener)
        self._loop.call_later(PAUSE_SECONDS, self._resume)

    def _sweep(self) -> None:
        self._loop.call_later(SWEEP_SECONDS, self._sweep)
        now = time.monotonic()
        for connection in list(self._connections):
            if now > connection.expires_at:
                connection.expire()
            elif self._closed and self._has_stalled(connection, now):
                connection.drop()

    def _has_stalled(self, connection: Connection, now: float) -> bool:
        traffic = connection.traffic()
        since, earlier_traffic = self._progress.setdefault(connection, (now, traffic))
        if not connection.waits_for_client or traffic - earlier_traffic >= STALL_BYTES:
            self._progress[connection] = now, traffic
            return False
        return now - since >= STALL_SECONDS


def _may_evict(connection: Connection, now: float) -> bool:
    """A connection that is being given its reply is never evicted."""
    if not connection.waits_for_client or connection.has_unsent_data:
        return False
    patience = EVICT_UPLOAD_SECONDS if connection.is_answering else EVICT_IDLE_SECONDS
    return now - connection.active_at >= patience

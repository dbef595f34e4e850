"""The worker's end of its socket to the front."""

import contextlib
import resource
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from stoker.contract.channel import Inbox, frame
from stoker.contract.messages import Phase, ToWorker, WeightCacheNews, Working
from stoker.contract.progress import Progress

# The resident size of a process that only waits may change by this many pages between pulses.
IDLE_PAGES = 64


class FrontLink(Progress):
    """Any thread may send. A pulse tells the front that the worker has not hung."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox = Inbox(connection, ToWorker)
        self.pulse_seconds = 1.0
        self._connection = connection
        self._sending = threading.Lock()
        self._last_sent = time.monotonic()

    def fileno(self) -> int:
        """Returns a descriptor that is readable when the front has sent something, or has gone."""
        return self._connection.fileno()

    def send(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(frame(message))
        self._last_sent = time.monotonic()

    def pulse(self) -> None:
        if time.monotonic() - self._last_sent > self.pulse_seconds:
            self.send(Working())

    def begin(self, activity: str, advice: str = "") -> None:
        self.send(Phase(activity, advice))

    def tell(self, news: WeightCacheNews) -> None:
        self.send(news)

    @contextlib.contextmanager
    def pulsing_while_paging(self) -> Iterator[None]:
        """Counts reading from storage, and taking or freeing memory, as progress.

        Importing torch or reading one large tensor from a slow disk can take minutes, and neither
        calls `pulse`. A rank that hangs does no such thing, even if it spins. Minor page faults do
        not count, because NUMA balancing causes those in a process that spins.
        """
        has_ended = threading.Event()

        def watch() -> None:
            reads, pages = _paging()
            while not has_ended.wait(self.pulse_seconds):
                earlier_reads = reads
                earlier_pages = pages
                reads, pages = _paging()
                if reads > earlier_reads or abs(pages - earlier_pages) > IDLE_PAGES:
                    self.pulse()

        threading.Thread(target=watch, name="stoker-paging", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()


def _paging() -> tuple[int, int]:
    """Returns a count that rises as this process reads from storage, and its resident pages."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt, int(Path("/proc/self/statm").read_text().split()[1])

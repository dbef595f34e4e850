"""The worker's end of its socket to the front."""

import contextlib
import resource
import socket
import threading
import time
from collections.abc import Iterator

from stoker.contract.channel import Inbox, frame
from stoker.contract.messages import Phase, ToWorker, Working
from stoker.contract.progress import Progress

IDLE_PAGE_FAULTS = 16  # between two pulses, which even a process that only waits may cause


class Front(Progress):
    """Any thread may speak."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox = Inbox(connection, ToWorker)
        self.pulse_seconds = 1.0
        self._connection = connection
        self._sending = threading.Lock()
        self._spoke = time.monotonic()

    def tell(self, message: object) -> None:
        with self._sending:
            self._connection.sendall(frame(message))
        self._spoke = time.monotonic()

    def pulse(self) -> None:
        if time.monotonic() - self._spoke > self.pulse_seconds:
            self.tell(Working())

    def begin(self, activity: str, advice: str = "") -> None:
        self.tell(Phase(activity, advice))

    @contextlib.contextmanager
    def pulsing_while_paging(self) -> Iterator[None]:
        """Counts reading from storage and touching new memory as progress.

        Importing torch or reading one large tensor from a slow disk can take minutes, and neither
        calls `pulse`. A rank that hangs does no such thing, even if it spins.
        """
        has_ended = threading.Event()

        def watch() -> None:
            earlier = resource.getrusage(resource.RUSAGE_SELF)
            while not has_ended.wait(self.pulse_seconds):
                usage = resource.getrusage(resource.RUSAGE_SELF)
                if (
                    usage.ru_inblock > earlier.ru_inblock
                    or usage.ru_majflt > earlier.ru_majflt
                    or usage.ru_minflt > earlier.ru_minflt + IDLE_PAGE_FAULTS
                ):
                    self.pulse()
                earlier = usage

        threading.Thread(target=watch, name="stoker-paging", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

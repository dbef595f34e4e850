"""The front's handle on the worker process."""

import contextlib
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from typing import Any

from stoker.contract.channel import Inbox, StepNote, frame
from stoker.contract.messages import ToFront, ToWorker


class WorkerProcess:
    """A fresh interpreter, not a fork or a `multiprocessing` child, so no `__main__` is rerun."""

    def __init__(self) -> None:
        self._socket, far_end = socket.socketpair()
        self._note_file = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = far_end.fileno(), self._note_file.fileno()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stoker.worker", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # NumPy's threads would only spin
            )
        self._inbox = Inbox(self._socket, ToFront)
        # The worker reads only between steps, so a write can block for as long as one lasts.
        self._outbox: queue.SimpleQueue[tuple[ToWorker, ...]] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="stoker-writer", daemon=True)
        self._writer.start()

    def fileno(self) -> int:
        """Readable when `receive` has something to say."""
        return self._socket.fileno()

    def send(self, *messages: ToWorker) -> None:
        if messages:
            self._outbox.put(messages)

    def receive(self, *, wait: bool) -> list[Any]:
        """Raises `EOFError` once the worker has gone."""
        return self._inbox.receive(wait=wait)

    def obituary(self) -> str:
        """How the worker ended, and in what step. Call it after `receive` has raised."""
        status = self._process.wait()
        cause = f"exited with status {status}"
        if status < 0:
            cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        shape = StepNote(self._note_file.fileno()).read()
        chunks = ", ".join(f"{tokens} at {start}" for _, start, tokens in shape[:16])
        step = f" in a step of {len(shape)} request(s) (tokens at position: {chunks})"
        return f"the worker process {cause}{step if shape else ''}"

    def close(self) -> None:
        self._process.kill()  # it holds nothing worth saving
        self._process.wait()
        self._outbox.put(())
        self._writer.join()
        self._socket.close()
        self._note_file.close()

    def _write(self) -> None:
        # An event loop that watches the socket makes it non-blocking, so `sendall` would give up.
        writable = select.poll()
        writable.register(self._socket, select.POLLOUT)
        with contextlib.suppress(ConnectionError):  # the reading side reports a dead worker
            while messages := self._outbox.get():
                for message in messages:
                    data = memoryview(frame(message))
                    while data:
                        writable.poll()
                        with contextlib.suppress(BlockingIOError):
                            data = data[self._socket.send(data) :]

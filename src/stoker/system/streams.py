"""Keeps the process working when its standard streams are closed or nobody reads them."""

import atexit
import fcntl
import io
import logging
import os
import queue
import select
import stat
import sys
import threading
import time

BACKLOG_BYTES = 1 << 20  # the most log that is queued for a slow reader; more is dropped
FLUSH_SECONDS = 1  # the longest that an exit waits for that reader


def open_missing_streams() -> None:
    """Puts the null device in place of each standard stream that is closed.

    Otherwise the next file opened would take its descriptor, and be given a child's output.
    """
    for descriptor, name, mode in ((0, "stdin", "r"), (1, "stdout", "w"), (2, "stderr", "w")):
        try:
            fcntl.fcntl(descriptor, fcntl.F_GETFD)
        except OSError:  # opening takes the lowest free descriptor, which is this one
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        if getattr(sys, name) is None:
            null = open(os.devnull, mode, encoding="utf-8", errors="replace")  # noqa: PTH123, SIM115
            setattr(sys, name, null)


def stop_waiting_for_stderr() -> None:
    """If stderr is a pipe or a socket, keeps a stalled reader from blocking this process."""
    mode = os.fstat(2).st_mode
    encoding = sys.stderr.encoding
    if sys.stderr is not sys.__stderr__ or not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return
    sys.stderr = _LossyStderr(encoding)
    for handler in logging.root.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.__stderr__:
            handler.setStream(sys.stderr)


def child_output() -> int:
    """Returns the descriptor to which a child process should write its output."""
    return sys.stderr.child_pipe if isinstance(sys.stderr, _LossyStderr) else 2


class _LossyStderr(io.TextIOBase):
    """Writes at once while the pipe has room, and otherwise queues the text for a thread.

    Setting `O_NONBLOCK` would be shorter, but would also change the pipe for every other process
    that shares it.
    """

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._lock = threading.RLock()  # a signal handler may write in the middle of a write
        self._backlog: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._backlog_bytes = 0
        self._dropped_bytes = 0
        self._from_children, self.child_pipe = os.pipe()
        for work in (self._write_backlog, self._relay_children):
            threading.Thread(target=work, name="stoker-log", daemon=True).start()
        atexit.register(self._wait_for_backlog)

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def fileno(self) -> int:
        return 2

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        self._offer(text.encode(self._encoding, "backslashreplace"))
        return len(text)

    def _offer(self, data: bytes) -> None:
        with self._lock:
            if not self._backlog_bytes:
                data = _write_while_room(data, wait=False)
            if not data:
                return
            if self._dropped_bytes or self._backlog_bytes + len(data) > BACKLOG_BYTES:
                self._dropped_bytes += len(data)
                data = b""  # the thread then reports the loss, once it has caught up
                if self._backlog_bytes:
                    return
            self._backlog_bytes += len(data)
            self._backlog.put(data)

    def _write_backlog(self) -> None:
        while True:
            data = self._backlog.get()
            _write_while_room(data, wait=True)
            with self._lock:
                self._backlog_bytes -= len(data)
                if self._dropped_bytes and not self._backlog_bytes:
                    lost = self._dropped_bytes
                    self._dropped_bytes = 0
                    self.write(f"WARNING {lost} bytes of log were dropped: stderr was not read.\n")

    def _relay_children(self) -> None:
        while data := os.read(self._from_children, 1 << 16):
            self._offer(data)

    def _wait_for_backlog(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._backlog_bytes and time.monotonic() < deadline:
            time.sleep(0.01)


def _write_while_room(data: bytes, *, wait: bool) -> bytes:
    """Writes to stderr and returns what is left. Without `wait`, it stops when the pipe is full."""
    room = select.poll()
    room.register(2, select.POLLOUT)
    while data and room.poll(None if wait else 0):
        try:
            # A pipe that polls as writable has room for `PIPE_BUF` bytes.
            num_written = os.write(2, data[: select.PIPE_BUF])
            data = data[num_written:]
        except BlockingIOError:  # another process took the room
            continue
        except OSError:  # the reader has gone for good
            return b""
    return data

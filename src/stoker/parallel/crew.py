"""The first rank's line to each of the others: for settling things at the start, and for orders.

Only MessagePack crosses it, and only between processes that hold the front's key.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import (
    Client,
    Connection,
    Listener,
    answer_challenge,
    deliver_challenge,
)
from typing import Any, TypeVar

import msgspec

from stoker.contract.channel import StepNote
from stoker.contract.errors import StartupError
from stoker.contract.messages import Seat

MEETING_SECONDS = 120
CHECK_SECONDS = 0.5
T = TypeVar("T")
_UCRED = struct.Struct("iII")  # a process id, a user id and a group id


class Crew:
    def __init__(self, seat: Seat, size: int, note: StepNote | None = None) -> None:
        self.seat, self.size = seat, size
        self.waiting = note.waiting if note else memoryview(bytearray(1))
        self._resting = note.resting if note else memoryview(bytearray(1))
        self._lines: list[Connection] = []  # to ranks 1 and up, or else to rank 0
        self._resting[0] = size > 1
        if seat.rank:
            self._lines.append(_dial(seat))
            self._lines[0].send_bytes(b"%d" % seat.rank)
        elif size > 1:
            self._lines = _accept_ranks(seat, size)
        self._resting[0] = 0

    def tell(self, message: object, ranks: int) -> None:
        """From rank 0 to the others among the first `ranks`."""
        if ranks > 1:
            data = msgspec.msgpack.encode(message)
            for line in self._lines[: ranks - 1]:
                line.send_bytes(data)

    def hear(self, decoder: msgspec.msgpack.Decoder[T], check: Callable[[], object] | None) -> T:
        """`check` is called now and then during a silence."""
        self._resting[0] = 1
        while check and not self._lines[0].poll(CHECK_SECONDS):
            check()
        data = self._lines[0].recv_bytes()
        self._resting[0] = self.waiting[0] = 0  # `check` may have found the device waiting
        return decoder.decode(data)

    def gather(self, own: object = None) -> list[Any]:
        """Every rank's value, as plain data."""
        self._resting[0] = 1
        if self.seat.rank:
            self._lines[0].send_bytes(msgspec.msgpack.encode(own))
            values = list(msgspec.msgpack.decode(self._lines[0].recv_bytes()))
        else:
            values = [own, *(msgspec.msgpack.decode(line.recv_bytes()) for line in self._lines)]
            self.tell(values, self.size)
        self._resting[0] = 0
        return values

    def close(self) -> None:
        for line in self._lines:
            line.close()


def _accept_ranks(seat: Seat, size: int) -> list[Connection]:
    """Waits for ranks 1 and up to connect, and returns their connections in that order."""
    lines: dict[int, Connection] = {}
    with Listener(seat.address, backlog=size) as listener:
        while len(lines) < size - 1:
            with contextlib.suppress(AuthenticationError, EOFError, OSError):
                line = listener.accept()
                # An abstract socket has no file permissions, and a peer that never answered the
                # challenge would hold up the start.
                if seat.on_one_machine and _peer_user(line) != os.geteuid():
                    line.close()
                    continue
                deliver_challenge(line, seat.key)
                answer_challenge(line, seat.key)
                lines[int(line.recv_bytes())] = line
    return [lines[rank] for rank in sorted(lines)]


def _peer_user(line: Connection) -> int:
    """Returns the user id of the process at the other end of a Unix socket."""
    with socket.fromfd(line.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
        credentials = copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[1])


def _dial(seat: Seat) -> Connection:
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            return Client(seat.address, authkey=seat.key)
        except OSError as error:  # rank 0 may not be listening yet
            if time.monotonic() > deadline:
                raise StartupError(f"rank {seat.rank} cannot reach rank 0: {error}") from None
            time.sleep(0.005)

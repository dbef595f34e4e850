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
from stoker.contract.messages import RankInfo

MEETING_SECONDS = 120
CHECK_SECONDS = 0.5
T = TypeVar("T")
_UCRED = struct.Struct("iII")  # a process id, a user id and a group id


class ControlChannel:
    def __init__(self, rank_info: RankInfo, size: int, note: StepNote | None = None) -> None:
        self.rank_info, self.size = rank_info, size
        self.waiting = note.waiting if note else memoryview(bytearray(1))
        self._resting = note.resting if note else memoryview(bytearray(1))
        self._lines: list[Connection] = []  # to ranks 1 and up, or else to rank 0
        self._resting[0] = size > 1
        if rank_info.rank:
            self._lines.append(_dial(rank_info))
            self._lines[0].send_bytes(b"%d" % rank_info.rank)
        elif size > 1:
            self._lines = _accept_ranks(rank_info, size)
        self._resting[0] = 0

    def broadcast(self, message: object, ranks: int) -> None:
        """From rank 0 to the others among the first `ranks`."""
        if ranks > 1:
            data = msgspec.msgpack.encode(message)
            for line in self._lines[: ranks - 1]:
                line.send_bytes(data)

    def receive(self, decoder: msgspec.msgpack.Decoder[T], check: Callable[[], object] | None) -> T:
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
        if self.rank_info.rank:
            self._lines[0].send_bytes(msgspec.msgpack.encode(own))
            values = list(msgspec.msgpack.decode(self._lines[0].recv_bytes()))
        else:
            values = [own, *(msgspec.msgpack.decode(line.recv_bytes()) for line in self._lines)]
            self.broadcast(values, self.size)
        self._resting[0] = 0
        return values

    def close(self) -> None:
        for line in self._lines:
            line.close()


def _accept_ranks(rank_info: RankInfo, size: int) -> list[Connection]:
    """Waits for ranks 1 and up to connect, and returns their connections in that order."""
    lines: dict[int, Connection] = {}
    with Listener(rank_info.address, backlog=size) as listener:
        while len(lines) < size - 1:
            with contextlib.suppress(AuthenticationError, EOFError, OSError):
                line = listener.accept()
                # An abstract socket has no file permissions, and a peer that never answered the
                # challenge would hold up the start.
                if rank_info.on_one_machine and _peer_user(line) != os.geteuid():
                    line.close()
                    continue
                deliver_challenge(line, rank_info.key)
                answer_challenge(line, rank_info.key)
                lines[int(line.recv_bytes())] = line
    return [lines[rank] for rank in sorted(lines)]


def _peer_user(line: Connection) -> int:
    """Returns the user id of the process at the other end of a Unix socket."""
    with socket.fromfd(line.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
        credentials = copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[1])


def _dial(rank_info: RankInfo) -> Connection:
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            return Client(rank_info.address, authkey=rank_info.key)
        except OSError as error:  # rank 0 may not be listening yet
            if time.monotonic() > deadline:
                raise StartupError(f"rank {rank_info.rank} cannot reach rank 0: {error}") from None
            time.sleep(0.005)

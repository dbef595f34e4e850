"""The control channel: a connection from rank 0 to each other rank of a replica.

The ranks agree on things through it at start-up, and rank 0 then broadcasts each step on it. Only
MessagePack crosses it, and only between processes that hold the front's key.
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
    """One rank's end of the channel. Constructing it waits until the ranks have connected.

    Two shared bytes tell the front why this rank makes no progress, so that it can find the one
    that hangs: `waiting` is 1 within a collective, and `_resting` is 1 while it waits on this
    channel.
    """

    def __init__(self, rank_info: RankInfo, size: int, note: StepNote | None = None) -> None:
        self.rank_info = rank_info
        self.size = size
        self.waiting = note.waiting if note else memoryview(bytearray(1))
        self._resting = note.resting if note else memoryview(bytearray(1))
        self._connections: list[Connection] = []  # rank 0's to all others, or another's to it
        self._resting[0] = size > 1
        if rank_info.rank:
            self._connections.append(_connect_to_rank_zero(rank_info))
            self._connections[0].send_bytes(b"%d" % rank_info.rank)
        elif size > 1:
            self._connections = _accept_ranks(rank_info, size)
        self._resting[0] = 0

    def broadcast(self, message: object, ranks: int) -> None:
        """Sends a message from rank 0 to the others among the first `ranks`."""
        if ranks > 1:
            data = msgspec.msgpack.encode(message)
            for connection in self._connections[: ranks - 1]:
                connection.send_bytes(data)

    def receive(self, decoder: msgspec.msgpack.Decoder[T], check: Callable[[], object] | None) -> T:
        """Waits for rank 0's next message, and calls `check` now and then meanwhile."""
        self._resting[0] = 1
        while check and not self._connections[0].poll(CHECK_SECONDS):
            check()
        data = self._connections[0].recv_bytes()
        self._resting[0] = self.waiting[0] = 0  # `check` may have found the device waiting
        return decoder.decode(data)

    def gather(self, own: object = None) -> list[Any]:
        """Returns every rank's value on every rank, as plain data. All ranks must call it."""
        self._resting[0] = 1
        if self.rank_info.rank:
            self._connections[0].send_bytes(msgspec.msgpack.encode(own))
            values = list(msgspec.msgpack.decode(self._connections[0].recv_bytes()))
        else:
            values = [
                own,
                *(
                    msgspec.msgpack.decode(connection.recv_bytes())
                    for connection in self._connections
                ),
            ]
            self.broadcast(values, self.size)
        self._resting[0] = 0
        return values

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


def _accept_ranks(rank_info: RankInfo, size: int) -> list[Connection]:
    """Waits for ranks 1 and up to connect, and returns their connections in that order."""
    connections: dict[int, Connection] = {}
    with Listener(rank_info.address, backlog=size) as listener:
        while len(connections) < size - 1:
            with contextlib.suppress(AuthenticationError, EOFError, OSError):
                connection = listener.accept()
                # An abstract socket has no file permissions, and a peer that never answered the
                # challenge would hold up the start.
                if rank_info.on_one_machine and _peer_user(connection) != os.geteuid():
                    connection.close()
                    continue
                deliver_challenge(connection, rank_info.key)
                answer_challenge(connection, rank_info.key)
                connections[int(connection.recv_bytes())] = connection
    return [connections[rank] for rank in sorted(connections)]


def _peer_user(connection: Connection) -> int:
    """Returns the user id of the process at the other end of a Unix socket."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
        credentials = copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    return int(_UCRED.unpack(credentials)[1])


def _connect_to_rank_zero(rank_info: RankInfo) -> Connection:
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            return Client(rank_info.address, authkey=rank_info.key)
        except OSError as error:  # rank 0 may not be listening yet
            if time.monotonic() > deadline:
                raise StartupError(f"rank {rank_info.rank} cannot reach rank 0: {error}") from None
            time.sleep(0.005)

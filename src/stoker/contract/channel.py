"""Length-prefixed MessagePack over a socket pair, and a note that outlives its writer."""

import ctypes
import mmap
import os
import socket
import struct
from typing import Any

import msgspec

_LENGTH = struct.Struct("<I")
_ENCODER = msgspec.msgpack.Encoder()
_MFD_CLOEXEC = 1

StepShape = list[tuple[int, int, int]]  # of a step: each request's id, first position and tokens


def memory_file(name: str) -> int:
    """Returns the descriptor of a new, empty file that is held in memory and has no path.

    This is `os.memfd_create`, which Pythons built against an old glibc lack, conda's among them.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor


def frame(message: object) -> bytearray:
    """The message is encoded in place, since a prompt's images can take hundreds of megabytes."""
    framed = bytearray(_LENGTH.size)
    _ENCODER.encode_into(message, framed, _LENGTH.size)
    _LENGTH.pack_into(framed, 0, len(framed) - _LENGTH.size)
    return framed


class Inbox:
    """The receiving side of a socket. Only messages of type `kind` decode."""

    def __init__(self, connection: socket.socket, kind: Any) -> None:
        self._connection = connection
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def receive(self, *, wait: bool) -> list[Any]:
        """The whole messages that have arrived; at least one if `wait`.

        Raises `EOFError` once the other side has gone and nothing is left to return.
        """
        messages: list[Any] = []
        while True:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                data = self._connection.recv(1 << 16, flags)
            except BlockingIOError:
                return messages
            except ConnectionError:
                data = b""
            if not data:
                if messages:
                    return messages
                raise EOFError
            self._buffer += data
            while (end := self._first_frame_end()) is not None:
                with memoryview(self._buffer)[_LENGTH.size : end] as body:
                    messages.append(self._decoder.decode(body))
                del self._buffer[:end]

    def _first_frame_end(self) -> int | None:
        if len(self._buffer) < _LENGTH.size:
            return None
        end: int = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
        return end if end <= len(self._buffer) else None


class StepNote:
    """The shape of the step in progress, in a memory file that outlasts a SIGKILL.

    Two bytes before it help to tell which rank has hung. `waiting[0]` is 1 while this one waits for
    another's data, and `resting[0]` while it waits for rank 0's orders.
    """

    _FLAGS = 2

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.posix_fallocate(descriptor, 0, self._FLAGS)
        flags = memoryview(mmap.mmap(descriptor, self._FLAGS))
        self.waiting, self.resting = flags[:1], flags[1:]

    def write(self, shape: StepShape) -> None:
        os.pwrite(self._descriptor, frame(shape), self._FLAGS)

    def read(self) -> StepShape:
        header = os.pread(self._descriptor, _LENGTH.size, self._FLAGS)
        if not header:
            return []
        body = os.pread(self._descriptor, _LENGTH.unpack(header)[0], self._FLAGS + _LENGTH.size)
        try:
            return msgspec.msgpack.decode(body, type=StepShape)
        except msgspec.DecodeError:  # the writer was killed halfway
            return []

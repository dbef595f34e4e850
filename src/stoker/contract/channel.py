"""How the front and a worker communicate.

Messages go over a socket pair, as MessagePack with a length prefix. The step in progress is also
noted in shared memory, where the front can still read it after the worker has crashed.
"""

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
_READ_BYTES = 1 << 16

# Each entry is one request's chunk in a step: its id, first position and number of tokens.
StepShape = list[tuple[int, int, int]]


def memory_file(name: str) -> int:
    """Returns the descriptor of a new, empty file that is held in memory and has no path.

    This is `os.memfd_create`, which Pythons built against an old glibc lack, conda's among them.
    """
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))
    return descriptor


def frame(message: object) -> bytearray:
    """Returns the message's length and encoding, ready to send.

    It is encoded straight into the result, since a prompt's images can take hundreds of megabytes.
    """
    framed = bytearray(_LENGTH.size)
    _ENCODER.encode_into(message, framed, _LENGTH.size)
    _LENGTH.pack_into(framed, 0, len(framed) - _LENGTH.size)
    return framed


class Inbox:
    """The receiving side of a socket, which decodes messages of the given type or union."""

    def __init__(self, connection: socket.socket, message_type: Any) -> None:
        self._connection = connection
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def receive(self, *, wait: bool) -> list[Any]:
        """Returns the whole messages that have arrived. With `wait`, it waits for at least one.

        Raises `EOFError` once the other side has gone and nothing is left to return.
        """
        messages: list[Any] = []
        while True:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                data = self._connection.recv(_READ_BYTES, flags)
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

    The file begins with two flags, from which the front tells which rank caused a hang.
    `waiting[0]` is 1 while this rank waits in a collective for another's data, and `resting[0]` is
    1 while it waits for rank 0's next command.
    """

    _FLAG_BYTES = 2

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        os.posix_fallocate(descriptor, 0, self._FLAG_BYTES)
        flags = memoryview(mmap.mmap(descriptor, self._FLAG_BYTES))
        self.waiting = flags[:1]
        self.resting = flags[1:]

    def write(self, shape: StepShape) -> None:
        os.pwrite(self._descriptor, frame(shape), self._FLAG_BYTES)

    def read(self) -> StepShape:
        """Returns the latest shape, which is empty if none has been written whole."""
        header = os.pread(self._descriptor, _LENGTH.size, self._FLAG_BYTES)
        if not header:
            return []
        (length,) = _LENGTH.unpack(header)
        body = os.pread(self._descriptor, length, self._FLAG_BYTES + _LENGTH.size)
        try:
            return msgspec.msgpack.decode(body, type=StepShape)
        except msgspec.DecodeError:  # the writer was killed halfway
            return []

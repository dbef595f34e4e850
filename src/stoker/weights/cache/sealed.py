"""Small files that show whether they are whole: a line with the format, a hash, then the data."""

import hashlib
from pathlib import Path
from typing import TypeVar

import msgspec

# Raise this whenever what an entry holds changes its form or its meaning.
FORMAT_VERSION = 1
_HEADING = f"stoker weight cache {FORMAT_VERSION}\n".encode()
_DATA_START = len(_HEADING) + hashlib.sha256().digest_size
_MOST_BYTES = 16 << 20  # A larger file is somebody else's.

T = TypeVar("T")


def write_sealed(path: Path, value: object) -> None:
    data = msgspec.msgpack.encode(value)
    path.write_bytes(_HEADING + hashlib.sha256(data).digest() + data)


def read_sealed(path: Path, kind: type[T]) -> T | None:
    """Returns None for a file that is missing, torn, foreign or of another version."""
    try:
        with path.open("rb") as file:
            seal = file.read(_DATA_START)
            data = file.read(min(_MOST_BYTES, path.stat().st_size))
        if seal != _HEADING + hashlib.sha256(data).digest():
            return None
        return msgspec.msgpack.decode(data, type=kind)
    except (OSError, msgspec.DecodeError):
        return None

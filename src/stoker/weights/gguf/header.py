"""Parses the header of one GGUF file: its metadata, and then the place of each tensor.

The `gguf` package's reader needs NumPy, takes seconds for a large vocabulary, and believes every
count. This one only steps over long arrays, and checks each count before it acts on it.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import GgufHeader, LongValue, TensorPlace
from stoker.weights.gguf.types import TYPES, why_refused

MAGIC = b"GGUF"
VERSIONS = (2, 3)  # These differ only in that the later may be big-endian.
DEFAULT_ALIGNMENT = 32

# Each limit is several times what the largest published file needs.
MOST_HEADER_BYTES = 128 << 20
MOST_KEYS = 1 << 14
MOST_TENSORS = 1 << 16
MOST_ITEMS = 1 << 22  # in all of a file's arrays together
MOST_NAME_BYTES = 1024
MOST_DIMENSIONS = 4
# A longer array, or a value of more bytes, is read only when it is asked for.
MOST_KEPT_ITEMS = 4096
MOST_KEPT_BYTES = 1 << 16
MOST_KEPT_BYTES_IN_ALL = 1 << 20

_READ_BYTES = 1 << 20
_STRING, _ARRAY = 8, 9
# The `struct` code of each other type of value, by its number.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
_OTHER_FORMATS = {
    b"vers": "is a Git LFS pointer; run `git lfs pull` beside it",
    **dict.fromkeys(
        (b"lmgg", b"fmgg", b"tjgg"), "is in GGML's format, which GGUF replaced; convert it again"
    ),
}


class Source(NamedTuple):
    """A file on this machine or on the Hub."""

    name: str  # in the model's folder
    label: str  # for errors
    size: int
    read: Callable[[int, int], bytes]  # takes an offset and a number of bytes


class _FaultError(Exception):
    """Its message ends a sentence that begins with the file's name."""


def parse_header(source: Source) -> GgufHeader:
    try:
        return _Parser(source).header()
    except _FaultError as fault:
        raise StartupError(f"{source.label} {fault}") from None


def parse_long_value(source: Source, place: LongValue) -> Any:
    try:
        return _Parser(source, place.offset).value(place.kind)
    except _FaultError as fault:
        raise StartupError(f"{source.label} {fault}") from None


def _damaged(reason: str) -> _FaultError:
    return _FaultError(f"has a damaged header: {reason}")


class _Parser:
    def __init__(self, source: Source, position: int = 0) -> None:
        self._source = source
        self._position = position
        self._buffer = b""
        self._buffer_start = position
        self._items_left = MOST_ITEMS
        self._kept_bytes_left = MOST_KEPT_BYTES_IN_ALL

    def header(self) -> GgufHeader:
        self._check_format()
        num_tensors = self._count("tensors", MOST_TENSORS)
        num_keys = self._count("metadata keys", MOST_KEYS)
        header = GgufHeader(files=[self._source.name])
        for _ in range(num_keys):
            self._add_key(header)
        for _ in range(num_tensors):
            self._add_tensor(header.tensors)
        self._place_tensors(header)
        return header

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._scalar(_scalar_code(kind))
        item_kind, length = self._array_head()
        if item_kind == _STRING:
            return self._strings(length)
        return self._scalars(_scalar_code(item_kind), length)

    def _check_format(self) -> None:
        magic = self._source.read(0, len(MAGIC))
        if not magic:
            raise _FaultError("is empty")
        if not MAGIC.startswith(magic):
            raise _FaultError(_OTHER_FORMATS.get(magic, "is not a GGUF file"))
        self._skip(len(MAGIC))
        version = self._scalar("I")
        if version and version % (1 << 24) == 0:
            raise _FaultError("is big-endian, and only little-endian GGUF files are read")
        if version not in VERSIONS:
            raise _FaultError(f"is of GGUF version {version}, and only 2 and 3 are read")

    def _add_key(self, header: GgufHeader) -> None:
        key = self._name()
        if key in header.metadata or key in header.long_values:
            raise _damaged(f"it states {short_repr(key)} twice")
        kind = self._scalar("I")
        start = self._position
        if kind not in (_STRING, _ARRAY):
            header.metadata[key] = self.value(kind)
            return
        length = self._skip_string() if kind == _STRING else self._skip_array()
        size = self._position - start
        has_many_items = kind == _ARRAY and length > MOST_KEPT_ITEMS
        if has_many_items or size > min(MOST_KEPT_BYTES, self._kept_bytes_left):
            header.long_values[key] = LongValue(kind, start, length)
            return
        self._kept_bytes_left -= size
        self._position = start
        header.metadata[key] = self.value(kind)

    def _add_tensor(self, tensors: dict[str, TensorPlace]) -> None:
        """Its offset counts from the start of the data, which is not known yet."""
        name = self._name()
        shown = short_repr(name)
        if name in tensors:
            raise _damaged(f"it lists the tensor {shown} twice")
        num_dimensions = self._scalar("I")
        if num_dimensions > MOST_DIMENSIONS:
            raise _damaged(f"the tensor {shown} has {num_dimensions} dimensions")
        shape = tuple(reversed(self._scalars("Q", num_dimensions))) or (1,)
        number = self._scalar("I")
        offset = self._scalar("Q")
        if number not in TYPES:
            raise _FaultError(f"cannot be served: its tensor {shown} {why_refused(number)}")
        kind = TYPES[number]
        if 0 in shape or shape[-1] % kind.block_weights:
            raise _damaged(f"the {kind.name} tensor {shown} cannot have the shape {list(shape)}")
        size = math.prod(shape) // kind.block_weights * kind.block_bytes
        tensors[name] = TensorPlace(self._source.name, offset, size, kind.name, shape)

    def _place_tensors(self, header: GgufHeader) -> None:
        alignment = header.metadata.get("general.alignment", DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise _damaged(f"general.alignment {short_repr(alignment)} is no power of two")
        data_start = -(-self._position // alignment) * alignment
        end = 0
        for name, place in sorted(header.tensors.items(), key=lambda item: item[1].offset):
            if place.offset < end or place.offset % alignment:
                raise _damaged(f"the tensor {short_repr(name)} does not fit its place")
            end = place.offset + place.size
            header.tensors[name] = TensorPlace(
                place.file, data_start + place.offset, place.size, place.dtype, place.shape
            )
        if end and data_start + end > self._source.size:
            needed = short_repr(data_start + end, 20)
            raise _FaultError(f"is truncated: it has {self._source.size} bytes of {needed}")

    def _count(self, what: str, limit: int) -> int:
        count: int = self._scalar("Q")
        if count > limit:
            raise _damaged(f"it states {count} {what}, where at most {limit} are read")
        return count

    def _name(self) -> str:
        return self._take(self._count("bytes for a name", MOST_NAME_BYTES)).decode(errors="replace")

    def _string(self) -> str:
        return self._take(self._scalar("Q")).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        start = self._position
        self._skip_strings(count)
        size, self._position = self._position - start, start
        data = self._take(size)
        strings = []
        end = 0
        for _ in range(count):
            begin = end + _LENGTH.size
            end = begin + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[begin:end].decode(errors="replace"))
        return strings

    def _scalar(self, code: str) -> Any:
        return self._scalars(code, 1)[0]

    def _scalars(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        return list(layout.unpack(self._take(layout.size)))

    def _array_head(self) -> tuple[int, int]:
        """Returns the type of an array's items, and their number."""
        return self._scalar("I"), self._count("items for an array", MOST_ITEMS)

    def _skip_string(self) -> int:
        length: int = self._scalar("Q")
        self._skip(length)
        return length

    def _skip_array(self) -> int:
        item_kind, length = self._array_head()
        self._items_left -= length
        if self._items_left < 0:
            raise _damaged(f"its arrays have more than {MOST_ITEMS} items")
        if item_kind == _STRING:
            self._skip_strings(length)
        else:
            self._skip(length * struct.calcsize(f"<{_scalar_code(item_kind)}"))
        return length

    def _skip_strings(self, count: int) -> None:
        """Only each string's length shows where the next begins, so a start waits for this loop."""
        unpack_length = _LENGTH.unpack_from
        while count:
            self._fill(_LENGTH.size)
            buffer = self._buffer
            last = len(buffer) - _LENGTH.size
            first = at = self._position - self._buffer_start
            while count and at <= last:
                at += 8 + unpack_length(buffer, at)[0]
                count -= 1
            self._skip(at - first)

    def _skip(self, size: int) -> None:
        self._check_holds(size)
        self._position += size

    def _take(self, size: int) -> bytes:
        self._fill(size)
        start = self._position - self._buffer_start
        self._position += size
        return self._buffer[start : start + size]

    def _fill(self, size: int) -> None:
        """Makes the buffer hold the next `size` bytes."""
        self._check_holds(size)
        start = self._position - self._buffer_start
        if start < 0 or start + size > len(self._buffer):
            wanted = min(max(size, _READ_BYTES), self._source.size - self._position)
            self._buffer = self._source.read(self._position, wanted)
            self._buffer_start = self._position
            if len(self._buffer) < size:
                raise _FaultError("is truncated: it ends inside its header")

    def _check_holds(self, size: int) -> None:
        if self._position + size > MOST_HEADER_BYTES:
            raise _damaged(f"it would take more than {MOST_HEADER_BYTES >> 20} MiB")
        if self._position + size > self._source.size:
            raise _FaultError("is truncated: it ends inside its header")


def _scalar_code(kind: int) -> str:
    if kind not in _SCALARS:
        raise _damaged(f"a value is of the unknown type {kind}")
    return _SCALARS[kind]

"""Reads a checkpoint's safetensors files: all headers at once, and the data a tensor at a time.

The safetensors library copies each tensor that it reads and has no bfloat16 for NumPy, so the
header is read here: 8 bytes of length, then JSON that gives each tensor's place in the file.
"""

import math
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError
from stoker.contract.settings import Dtype
from stoker.ops.rows import as_floats
from stoker.weights.index import INDEX_FILE, MTP_FILE, shard_names, weight_map
from stoker.weights.names import COMPILED_MODULES, renamed

FLOAT_TYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
ITEM_BYTES = {"F8_E4M3": 1, "I8": 1, "I16": 2, "BF16": 2, "F16": 2, "I32": 4, "F32": 4, "I64": 8}
ITEM_BYTES |= {"U8": 1, "F8_E8M0": 1}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LENGTH_BYTES = 8  # A file begins with the length of its header.
COMPARED_BYTES = 1 << 20  # Two tensors are compared in parts of this size.


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class StoredTensor(NamedTuple):
    """A tensor's place in a file. It holds none of the data."""

    path: Path
    offset: int  # in bytes, from the start of the file
    size: int  # in bytes
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def rows(self, first: int, count: int, row_bytes: int) -> NDArray[np.uint8]:
        """Maps part of the tensor as [count, row_bytes]. Dropping the array unmaps it."""
        start = self.offset + first * row_bytes
        slack = start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            mapping = mmap.mmap(
                file.fileno(),
                slack + count * row_bytes,
                flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
                prot=mmap.PROT_READ,
                offset=start - slack,
            )
        return np.frombuffer(mapping, np.uint8, offset=slack).reshape(count, row_bytes)

    def slice(self, index: int) -> "StoredTensor":
        """Returns one entry of the first dimension."""
        num_entries = self.shape[0] if self.shape else 1
        size = self.size // max(1, num_entries)
        return self._replace(offset=self.offset + index * size, size=size, shape=self.shape[1:])

    def equals(self, other: "StoredTensor") -> bool:
        """Reads both tensors, and compares them byte for byte."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        with self.path.open("rb") as mine, other.path.open("rb") as theirs:
            mine.seek(self.offset)
            theirs.seek(other.offset)
            sizes = (min(COMPARED_BYTES, left) for left in range(self.size, 0, -COMPARED_BYTES))
            return all(mine.read(size) == theirs.read(size) for size in sizes)

    def array(self) -> NDArray[Any]:
        """Returns a copy of a small tensor. Floats of any type come as fp32."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        if self.dtype in FLOAT_TYPES:
            return as_floats(data, FLOAT_TYPES[self.dtype]).reshape(self.shape)
        return data.view(f"<i{ITEM_BYTES[self.dtype]}").reshape(self.shape)


def read_headers(folder: Path, shards: list[str] | None = None) -> dict[str, StoredTensor]:
    """Returns every tensor of these files, which by default are the whole checkpoint."""
    shards = shard_names(folder) if shards is None else shards
    return combine_shards(folder, {shard: _read_header(folder / shard) for shard in shards})


def combine_shards(
    folder: Path, headers: dict[str, dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """Merges the files' tensors. If a tensor is in several files, the index picks one."""
    tensors: dict[str, StoredTensor] = {}
    duplicates: dict[str, list[str]] = {}  # from a tensor's name to the files that have it
    for header in headers.values():
        for name in header.keys() & tensors.keys():
            duplicates[name] = [shard for shard in headers if name in headers[shard]]
        tensors |= header
    index = weight_map(folder) if duplicates and (folder / INDEX_FILE).exists() else {}
    for name, shards in duplicates.items():
        # The MTP layer's file may repeat what that layer shares with the model.
        main_shards = [shard for shard in shards if shard != MTP_FILE]
        chosen = main_shards[0] if len(main_shards) == 1 else None
        if index.get(name) in shards:
            chosen = index[name]
        if chosen is None:
            raise StartupError(
                f"{name} is in both {shards[0]} and {shards[1]}, and the index names neither"
            )
        tensors[name] = headers[chosen][name]
    return renamed(tensors, COMPILED_MODULES)


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            prefix = file.read(LENGTH_BYTES)
            if prefix == b"version ":
                raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` beside it")
            length = int.from_bytes(prefix, "little")
            if length > MAX_HEADER_BYTES:
                raise StartupError(f"{path} is not a safetensors file")
            data_start = LENGTH_BYTES + length
            if data_start > file_size:
                raise StartupError(f"{path} is truncated: it ends inside its header")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_HeaderEntry).decode
        entries = {name: decode(entry) for name, entry in header.items()}
    except FileNotFoundError:
        raise StartupError(f"the safetensors file {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{path} has a damaged header: {error}") from None

    needed = data_start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > file_size:
        raise StartupError(f"{path} is truncated: it has {file_size} bytes of {needed}")
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        item_bytes = ITEM_BYTES.get(entry.dtype)
        if begin < 0 or (item_bytes and end - begin != math.prod(entry.shape) * item_bytes):
            raise StartupError(f"{path} has a damaged header: {name} does not fit its place")
        tensors[name] = StoredTensor(
            path, data_start + begin, end - begin, entry.dtype, entry.shape
        )
    return tensors

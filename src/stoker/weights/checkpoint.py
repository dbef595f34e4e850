"""A checkpoint's safetensors files: all headers at once, and the data a tensor at a time.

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
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    size: int  # bytes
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
        """One entry of the first dimension."""
        size = self.size // max((1, *self.shape[:1]))
        return self._replace(offset=self.offset + index * size, size=size, shape=self.shape[1:])

    def equals(self, other: "StoredTensor") -> bool:
        """Byte for byte. This reads both."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        with self.path.open("rb") as mine, other.path.open("rb") as theirs:
            mine.seek(self.offset)
            theirs.seek(other.offset)
            sizes = (min(1 << 20, left) for left in range(self.size, 0, -(1 << 20)))
            return all(mine.read(size) == theirs.read(size) for size in sizes)

    def array(self) -> NDArray[Any]:
        """A copy of a small tensor. Floats come as fp32."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        if self.dtype in FLOAT_TYPES:
            return as_floats(data, FLOAT_TYPES[self.dtype]).reshape(self.shape)
        return data.view(f"<i{ITEM_BYTES[self.dtype]}").reshape(self.shape)


def read_headers(folder: Path, shards: list[str] | None = None) -> dict[str, StoredTensor]:
    """Every tensor of these files, which by default are the folder's whole checkpoint."""
    shards = shard_names(folder) if shards is None else shards
    return combine_shards(folder, {shard: _read_header(folder / shard) for shard in shards})


def combine_shards(
    folder: Path, headers: dict[str, dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """`headers` has each file's tensors. Of a tensor that is stored twice, the index picks one."""
    tensors: dict[str, StoredTensor] = {}
    holders: dict[str, list[str]] = {}  # the files of each tensor that several have
    for header in headers.values():
        for name in header.keys() & tensors.keys():
            holders[name] = [each for each in headers if name in headers[each]]
        tensors |= header
    index = weight_map(folder) if holders and (folder / INDEX_FILE).exists() else {}
    for name, shards in holders.items():
        # The MTP layer's file may repeat what that layer shares with the model.
        main = [shard for shard in shards if shard != MTP_FILE]
        chosen = main[0] if len(main) == 1 else None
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
            prefix = file.read(8)
            if prefix == b"version ":
                raise StartupError(f"{path} is a Git LFS pointer; run `git lfs pull` beside it")
            length = int.from_bytes(prefix, "little")
            if length > MAX_HEADER_BYTES:
                raise StartupError(f"{path} is not a safetensors file")
            if 8 + length > file_size:
                raise StartupError(f"{path} is truncated: it ends inside its header")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_Entry).decode
        entries = {name: decode(entry) for name, entry in header.items()}
    except FileNotFoundError:
        raise StartupError(f"the safetensors file {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{path} has a damaged header: {error}") from None

    needed = 8 + length + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > file_size:
        raise StartupError(f"{path} is truncated: it has {file_size} bytes of {needed}")
    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        item = ITEM_BYTES.get(entry.dtype)
        if begin < 0 or (item and end - begin != math.prod(entry.shape) * item):
            raise StartupError(f"{path} has a damaged header: {name} does not fit its place")
        tensors[name] = StoredTensor(
            path, 8 + length + begin, end - begin, entry.dtype, entry.shape
        )
    return tensors

"""A table that stays in the checkpoint's files, and whose rows are read as they are needed.

The files are mapped, so what has been read lives in the operating system's page cache. All ranks on
a machine share that, and it shrinks when the memory is wanted elsewhere.
"""

import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stoker.weights.checkpoint import StoredTensor

Indices = NDArray[np.int64]


class MappedRows:
    """The shards are tensors of equally wide rows, which stand one under another."""

    def __init__(self, shards: Sequence[StoredTensor]) -> None:
        self._row_bytes = shards[0].size // shards[0].shape[0]
        paths = list(dict.fromkeys(shard.path for shard in shards))
        self._files = [_MappedFile(path, self._row_bytes) for path in paths]
        # These three have an entry for each shard.
        self._first_rows = np.cumsum([0, *(shard.shape[0] for shard in shards[:-1])])
        self._file_numbers = np.array([paths.index(shard.path) for shard in shards])
        self._offsets = np.array([shard.offset for shard in shards])

    def read(self, rows: Indices) -> NDArray[np.uint8]:
        """Returns a copy of these rows, as [rows, bytes]."""
        shards = np.searchsorted(self._first_rows, rows, side="right") - 1
        offsets = self._offsets[shards] + (rows - self._first_rows[shards]) * self._row_bytes
        numbers = self._file_numbers[shards]
        wanted = [(self._files[number], numbers == number) for number in set(numbers.tolist())]
        # The disk gets every request before any is waited for, so that it serves them together.
        for file, is_here in wanted:
            file.request(offsets[is_here])
        data = np.empty((len(rows), self._row_bytes), np.uint8)
        for file, is_here in wanted:
            data[is_here] = file.rows[offsets[is_here]]
        return data


class _MappedFile:
    def __init__(self, path: Path, row_bytes: int) -> None:
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._mapping.madvise(mmap.MADV_RANDOM)  # Reading ahead would only fill the memory.
        self._row_bytes = row_bytes
        # This view has a row that starts at each byte of the file.
        self.rows = sliding_window_view(np.frombuffer(self._mapping, np.uint8), row_bytes)

    def request(self, offsets: Indices) -> None:
        """Has the operating system begin to read the rows at these offsets, and does not wait."""
        for offset in offsets.tolist():
            slack = offset % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_WILLNEED, offset - slack, slack + self._row_bytes)

"""Writes an entry of the weight cache, and maps one.

Its weights file holds the packed parts one after another, as they lie in memory. An index follows,
which is a MessagePack list with a list of `_Place`s for each matrix of the manifest.
"""

import contextlib
import fcntl
import mmap
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from stoker.ops.layouts import padded
from stoker.ops.packing import HUGE_PAGE, PackedPart, PartForm
from stoker.weights.cache.digests import (
    CHUNK_BYTES,
    FileVersion,
    OnProgress,
    chunk_digest,
    joint_digest,
)
from stoker.weights.cache.folder import (
    SUMMARY_FILE,
    UNFINISHED,
    WEIGHTS_FILE,
    CacheFolder,
    Summary,
    read_summary,
    try_lock,
)
from stoker.weights.cache.sealed import write_sealed

PART_ALIGNMENT = 64  # a cache line
# Written pages count against a container's memory until they are on the disk.
MOST_UNSYNCED_BYTES = 64 << 20
PRELOAD_BYTES = 64 << 20  # are read at a time, during which no other thread of Python runs
POLL_SECONDS = 0.05
STALLED_SECONDS = 120  # A process waits no longer for another that has stopped writing.
MADV_POPULATE_READ = 22  # Linux has had it since 5.14, but Python does not name it.


class _Place(NamedTuple):
    form: PartForm
    offset: int
    size: int
    squeeze_tables: bytes


_PLACES = msgspec.msgpack.Decoder(list[_Place])


class MappedEntry:
    """The mapping is read-only. It lasts, with its lock, for as long as a matrix refers to it."""

    def __init__(self, file: BinaryIO, index_offset: int) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(self._mapping, np.uint8)
        self._index = msgspec.msgpack.decode(self._mapping[index_offset:], type=list[msgspec.Raw])
        self.size = len(self._mapping)
        self.path = Path(file.name)

    @classmethod
    def open(
        cls,
        path: Path,
        summary: Summary,
        folder: CacheFolder,
        threads: int,
        on_progress: OnProgress,
    ) -> Self | None:
        """Returns None unless the weights file has the very bytes that were written."""
        try:
            with (path / WEIGHTS_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)  # An exclusive lock on it lasts only a moment.
                version = FileVersion.of(path / WEIGHTS_FILE, file.fileno())
                digest = folder.digests.of(version, file.fileno(), threads, on_progress)
                if digest != summary.weights_digest:
                    return None
                entry = cls(file, summary.index_offset)
        except OSError:
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves.
            os.utime(path)
        return entry

    def parts(self, number: int, on_progress: OnProgress, *, preload: bool) -> list[PackedPart]:
        """Returns the parts of the manifest's matrix of this number.

        With `preload` they are read from the disk now, and otherwise as steps touch them.
        """
        places = _PLACES.decode(self._index[number])
        if preload and places:
            self._preload(places[0].offset, places[-1].offset + places[-1].size, on_progress)
        return [
            PackedPart(form, self._memory[offset : offset + size], squeeze_tables)
            for form, offset, size, squeeze_tables in places
        ]

    def unmap(self, number: int) -> int:
        """Lets the page cache drop a matrix that has been copied. Returns where it ends."""
        places = _PLACES.decode(self._index[number])
        start = places[0].offset // HUGE_PAGE * HUGE_PAGE
        end = places[-1].offset + places[-1].size
        self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
        return end

    def _preload(self, first: int, end: int, on_progress: OnProgress) -> None:
        """A layer's experts may take minutes on a slow disk, which must not look like a hang."""
        for start in range(first - first % mmap.PAGESIZE, end, PRELOAD_BYTES):
            length = min(PRELOAD_BYTES, end - start)
            try:
                self._mapping.madvise(MADV_POPULATE_READ, start, length)
            except OSError:  # An older kernel only reads ahead, if it takes advice at all.
                with contextlib.suppress(OSError):
                    self._mapping.madvise(mmap.MADV_WILLNEED, start, length)
            on_progress()


class EntryWriter:
    """Use it in a `with` block. An entry that is not finished by its end is removed."""

    def __init__(
        self, path: Path, file: BinaryIO, folder: CacheFolder, on_progress: OnProgress
    ) -> None:
        self.size = 0
        self._path = path
        self._file = file
        self._folder = folder
        self._on_progress = on_progress
        self._is_finished = False
        self._index: list[list[_Place]] = []
        # Whole, aligned chunks are written, which lets the page cache hold them in huge pages.
        self._chunk = np.empty(CHUNK_BYTES, np.uint8)
        self._chunk_digests: list[bytes] = []

    @classmethod
    def claim(
        cls, path: Path, nbytes: int, folder: CacheFolder, on_progress: OnProgress
    ) -> Self | None:
        """Takes the sole right to write an entry of about this size.

        If another process has that right, this waits, and returns None once the entry is there.
        """
        folder.path.mkdir(0o700, parents=True, exist_ok=True)  # The weights may be private.
        unfinished_weights = path.with_suffix(UNFINISHED) / WEIGHTS_FILE
        last_written = None
        deadline = time.monotonic() + STALLED_SECONDS
        while (file := _open_locked(unfinished_weights)) is None:
            with contextlib.suppress(FileNotFoundError):
                written = unfinished_weights.stat().st_mtime_ns
                if written != last_written:
                    last_written = written
                    deadline = time.monotonic() + STALLED_SECONDS
            if time.monotonic() > deadline:
                raise TimeoutError(f"the process that is writing {path} makes no progress")
            on_progress()
            time.sleep(POLL_SECONDS)
        with contextlib.ExitStack() as unless_returned:
            writer = cls(path, file, folder, on_progress)
            unless_returned.enter_context(writer)
            summary = read_summary(path)
            if summary and MappedEntry.open(path, summary, folder, 1, on_progress):
                return None
            file.truncate(nbytes)  # This takes no space, but shows others how much will be taken.
            unless_returned.pop_all()
        return writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._is_finished:
            shutil.rmtree(self._path.with_suffix(UNFINISHED), ignore_errors=True)
        with contextlib.suppress(OSError):  # A write that has failed would be tried again.
            self._file.close()

    def add_matrix(self, parts: Iterable[PackedPart]) -> None:
        places = []
        for form, memory, squeeze_tables in parts:
            places.append(_Place(form, self.size, len(memory), squeeze_tables))
            self._append(memory)
            self._append(np.zeros(padded(self.size, PART_ALIGNMENT) - self.size, np.uint8))
        self._index.append(places)

    def finish(self, **summary_fields: Any) -> None:
        """Makes the entry visible, once all of it is on the disk."""
        index_offset = self.size
        self._append(np.frombuffer(msgspec.msgpack.encode(self._index), np.uint8))
        if rest := self.size % CHUNK_BYTES:
            self._write_chunk(rest)
        self._file.truncate(self.size)
        os.fsync(self._file.fileno())
        digest = joint_digest(self._chunk_digests)
        summary = Summary(
            name=self._path.name, weights_digest=digest, index_offset=index_offset, **summary_fields
        )
        unfinished = self._path.with_suffix(UNFINISHED)
        write_sealed(unfinished / SUMMARY_FILE, summary)
        version = FileVersion.of(self._path / WEIGHTS_FILE, self._file.fileno())
        self._folder.digests.remember(version, digest)
        shutil.rmtree(self._path, ignore_errors=True)  # a damaged entry of the same name
        unfinished.rename(self._path)
        self._is_finished = True

    def _append(self, data: NDArray[np.uint8]) -> None:
        while len(data):
            filled = self.size % CHUNK_BYTES
            count = min(len(data), CHUNK_BYTES - filled)
            self._chunk[filled : filled + count] = data[:count]
            data = data[count:]
            self.size += count
            if self.size % CHUNK_BYTES == 0:
                self._write_chunk(CHUNK_BYTES)

    def _write_chunk(self, length: int) -> None:
        chunk = self._chunk[:length].data
        self._chunk_digests.append(chunk_digest(chunk))
        self._file.write(chunk)
        self._file.flush()
        if self.size % MOST_UNSYNCED_BYTES == 0:
            os.fsync(self._file.fileno())
        self._on_progress()


def _open_locked(path: Path) -> BinaryIO | None:
    """Makes the file and its folder if need be. Returns None if another process has the lock."""
    with contextlib.suppress(FileExistsError):  # It may be gone again before `exist_ok` has looked.
        path.parent.mkdir()
    with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
        file = stack.enter_context(os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b"))
        # The last holder of the lock may have renamed or removed the file since it was opened.
        if try_lock(file, fcntl.LOCK_EX) and os.path.samestat(os.fstat(file.fileno()), path.stat()):
            stack.pop_all()
            return file
    return None

"""Hashes of large files' whole content, each of which is computed once and then remembered.

As in Git's index, a hash is trusted while the file keeps its path, inode, size, time of
modification and time of change. No program can set the last, so every edit shows.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from stoker.weights.cache.sealed import read_sealed, write_sealed

# A file's digest is the hash of its chunks' hashes, so that threads can share the work.
CHUNK_BYTES = 8 << 20
MOST_REMEMBERED = 4096
_NAME_PATTERN = "[0-9a-f]" * 64

OnProgress = Callable[[], object]  # It is called after each chunk, and may raise to end the work.


class FileVersion(NamedTuple):
    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path, descriptor: int | None = None) -> Self:
        """If the file is open as `descriptor`, that is examined, whatever has its path by now."""
        status = path.stat() if descriptor is None else os.fstat(descriptor)
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(str(path.resolve()), status.st_ino, status.st_size, *times)

    @property
    def is_settled(self) -> bool:
        """Whether the file system's clock has moved on, so that another edit would show."""
        has_whole_seconds = self.changed_ns % 10**9 == 0
        tick_ns = 2 * 10**9 if has_whole_seconds else 10**7
        return time.time_ns() > self.changed_ns + tick_ns


def chunk_digest(chunk: bytes | memoryview) -> bytes:
    return hashlib.sha256(chunk).digest()


def joint_digest(digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(digests)).digest()


class Digests:
    """A folder with a small file for each version of a large one. Failing to write it is silent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(
        self, version: FileVersion, descriptor: int, threads: int, on_progress: OnProgress
    ) -> bytes:
        """Returns the digest of an open file. It is read only if this version of it is new."""
        if digest := read_sealed(self._path(version), bytes):
            with contextlib.suppress(OSError):
                os.utime(self._path(version))
            return digest
        was_settled = version.is_settled
        digest = joint_digest(_chunk_digests(descriptor, version.size, threads, on_progress))
        if was_settled and FileVersion.of(Path(version.path), descriptor) == version:
            self.remember(version, digest)
        return digest

    def remember(self, version: FileVersion, digest: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            write_sealed(self._path(version), digest)

    def forget_oldest(self) -> None:
        with contextlib.suppress(OSError):
            paths = sorted(self._folder.glob(_NAME_PATTERN), key=os.path.getmtime, reverse=True)
            for path in paths[MOST_REMEMBERED:]:
                path.unlink()

    def _path(self, version: FileVersion) -> Path:
        return self._folder / hashlib.sha256(repr(tuple(version)).encode()).hexdigest()


class CheckpointDigest:
    """The digest of a checkpoint's files as they were when this object was made."""

    def __init__(self, paths: list[Path], digests: Digests) -> None:
        self._paths = paths
        self._digests = digests
        self._versions = self._current_versions()
        self._digest: bytes | None = None

    def get(self, threads: int, on_progress: OnProgress) -> bytes:
        if self._digest is None:
            self.check_unchanged()
            digests = []
            for path, version in zip(self._paths, self._versions, strict=True):
                with path.open("rb") as file:
                    digests.append(self._digests.of(version, file.fileno(), threads, on_progress))
            self.check_unchanged()
            self._digest = joint_digest(digests)
        return self._digest

    def check_unchanged(self) -> None:
        if self._current_versions() != self._versions or len(self._versions) < len(self._paths):
            raise OSError("the checkpoint's files have changed since the start")

    def _current_versions(self) -> list[FileVersion]:
        return [FileVersion.of(path) for path in self._paths if path.exists()]


def _chunk_digests(
    descriptor: int, size: int, threads: int, on_progress: OnProgress
) -> Iterator[bytes]:
    from concurrent.futures import ThreadPoolExecutor  # A warm start has no need of it.

    def digest_at(offset: int) -> bytes:
        return chunk_digest(os.pread(descriptor, CHUNK_BYTES, offset))

    pool = ThreadPoolExecutor(threads, "stoker-hashing")
    try:
        for digest in pool.map(digest_at, range(0, size, CHUNK_BYTES)):
            on_progress()
            yield digest
    finally:
        pool.shutdown(cancel_futures=True)

"""The weight cache's folder: where it is, what it holds, and what leaves when room is needed.

Each entry is a folder with two files. It is written under a name that ends in `.partial`, and
renamed once it is on the disk. Whoever writes or removes an entry holds an exclusive lock on its
weights file, and whoever maps it holds a shared one. The kernel drops a dead process's locks.
"""

import contextlib
import fcntl
import os
import re
import shutil
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from stoker.contract.errors import size_text
from stoker.contract.files import user_path
from stoker.manifest.records import MatrixStorage
from stoker.weights.cache.digests import Digests
from stoker.weights.cache.sealed import read_sealed

DISK_SHARE = 0.5  # of the disk's space that would be free without the cache
SUMMARY_FILE = "summary"
WEIGHTS_FILE = "weights"
UNFINISHED = ".partial"
# The folder may be one that holds other things, and nothing of another name is ever touched.
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{24}}-[0-9a-f]{{24}}({re.escape(UNFINISHED)})?")


class Summary(msgspec.Struct, kw_only=True):
    """What is known of an entry without opening its weights file."""

    name: str  # of the entry, which shows whether the file is in its own place
    model: str  # as the user named it
    description: str  # the formats, the instruction set and the rank
    release: str
    checkpoint_digest: bytes
    weights_digest: bytes
    index_offset: int  # in the weights file
    # These spare a later start from working through the headers, and from comparing tensors.
    storages: dict[str, MatrixStorage]  # by the key of a matrix
    comparisons: dict[tuple[str, str], bool]


class Entry(NamedTuple):
    path: Path
    size: int  # in bytes
    written: int  # less than the size while the entry is being written
    used_at: float  # in seconds since 1970

    @classmethod
    def at(cls, path: Path) -> "Entry":
        files = [file.stat() for file in path.iterdir()]
        size = sum(file.st_size for file in files)
        written = sum(min(file.st_size, 512 * file.st_blocks) for file in files)
        return cls(path, size, written, path.stat().st_mtime)

    @property
    def is_finished(self) -> bool:
        return self.path.suffix != UNFINISHED

    @property
    def is_writable(self) -> bool:
        """Another user's entry is not, and neither is one on a read-only disk."""
        return os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)

    def summary(self) -> Summary | None:
        return read_summary(self.path)

    def is_in_use(self) -> bool:
        """Whether a process maps it, or is writing it."""
        try:
            with (self.path / WEIGHTS_FILE).open("rb") as file:
                return not try_lock(file, fcntl.LOCK_EX if self.is_finished else fcntl.LOCK_SH)
        except OSError:
            return False

    def remove(self) -> bool:
        """Returns False, and leaves the entry, if it is in use or may not be changed."""
        try:
            # This makes the file if it is missing, since a writer may be just about to.
            with (self.path / WEIGHTS_FILE).open("ab") as file:
                if not try_lock(file, fcntl.LOCK_EX):
                    return False
                shutil.rmtree(self.path)
        except OSError:
            return not self.path.exists()  # Another process may have been quicker.
        return True


def read_summary(entry_path: Path) -> Summary | None:
    summary = read_sealed(entry_path / SUMMARY_FILE, Summary)
    return summary if summary and summary.name == entry_path.stem else None


def try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class CacheFolder:
    def __init__(self, stated: str | None = None) -> None:
        """The folder is not made until something is written to it."""
        path = user_path(stated or os.environ.get("STOKER_WEIGHT_CACHE_DIR") or _default_path())
        self._lacks_home = str(path).startswith("~")
        self.path = path if self._lacks_home else path.absolute()
        self.digests = Digests(self.path / "digests")

    def entries(self, prefix: str = "") -> list[Entry]:
        """Returns those whose names begin so, the least recently used first."""
        entries = []
        with contextlib.suppress(OSError):
            for path in self.path.glob(f"{prefix}*"):
                if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink():
                    with contextlib.suppress(OSError):  # It may have been removed meanwhile.
                        entries.append(Entry.at(path))
        return sorted(entries, key=lambda entry: entry.used_at)

    def limit(self) -> int:
        """Returns the most bytes that all entries may take together."""
        free = shutil.disk_usage(self._nearest_folder()).free
        return int(DISK_SHARE * (free + sum(entry.written for entry in self.entries())))

    def holds(self, model: str) -> bool:
        summaries = (entry.summary() for entry in self.entries())
        return any(summary and summary.model == model for summary in summaries)

    def check_room(self, nbytes: int, free_memory: int) -> None:
        """Raises `OSError` unless so many bytes may be written, once old entries have gone."""
        if self._lacks_home:
            raise FileNotFoundError("the user has no home folder")
        if not os.access(self._nearest_folder(), os.W_OK):
            raise PermissionError("the folder is read-only")
        if nbytes > DISK_SHARE * free_memory and _is_in_memory(self._nearest_folder()):
            raise OSError(
                f"the folder is held in memory, of which it needs {size_text(nbytes)} and may take "
                f"{size_text(DISK_SHARE * free_memory)}"
            )
        self._check_limit(nbytes)

    def make_room(self) -> list[Entry]:
        """Removes abandoned writes, and old entries until the rest fit. Returns the old entries.

        An entry that is being written counts with its final size.
        """
        entries = self.entries()
        kept = [entry for entry in entries if entry.is_in_use() or not entry.is_writable]
        self._check_limit(sum(entry.size for entry in kept))
        self.evict([entry for entry in entries if not entry.is_finished], 0)
        self.digests.forget_oldest()
        return self.evict(self.entries(), self.limit())

    def evict(self, candidates: list[Entry], most_bytes: int) -> list[Entry]:
        """Removes candidates in turn until the cache is no larger than this, and returns them."""
        excess = sum(entry.size for entry in self.entries()) - most_bytes
        removed = []
        for entry in candidates:
            if (excess > 0 or not most_bytes) and entry.remove():
                removed.append(entry)
                excess -= entry.size
        return removed

    def _check_limit(self, nbytes: int) -> None:
        if nbytes > (limit := self.limit()):
            raise OSError(
                f"it needs {size_text(nbytes)}, and may take {DISK_SHARE:.0%} of the free disk, "
                f"which is {size_text(limit)}"
            )

    def _nearest_folder(self) -> Path:
        """Returns the folder, or else the nearest one above it that exists and may be entered."""
        return next(filter(os.path.isdir, (self.path, *self.path.parents)))


def _is_in_memory(folder: Path) -> bool:
    """Whether it is on a tmpfs, whose free space says nothing of the memory that is free."""
    device = folder.stat().st_dev
    # A line has the device third, and the file system's type after a lone dash.
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - tmpfs ".encode()
    return bool(re.search(mount, Path("/proc/self/mountinfo").read_bytes(), re.MULTILINE))


def _default_path() -> Path:
    stated = Path(os.environ.get("XDG_CACHE_HOME", ""))  # Its standard ignores a relative path.
    return (stated if stated.is_absolute() else Path("~/.cache")) / "stoker" / "weights"

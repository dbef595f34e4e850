"""Drops the files that weights were read from out of the page cache, when a NUMA node fills up.

When a node has no free memory, Linux takes it from another node before it drops any cached file.
So a checkpoint that has just been read would push the weights away from the threads that use them.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from stoker.system.sysfs import node_memory

# A node keeps this much free beyond what is asked for. It covers the kernel's own reserve, and what
# is read and committed until the next look.
MARGIN_BYTES = 1 << 30
BYTES_PER_LOOK = 256 << 20
WHOLE_FILE = 0  # as a length for `posix_fadvise`


class PageCache:
    """While the nodes have room, the files stay cached, and a restart need not read the disk."""

    def __init__(self, nodes: Collection[int], root: Path = Path("/")) -> None:
        self.files: dict[Path, int] = {}  # how many of each one's first bytes may be dropped
        self._nodes = nodes
        self._root = root
        self._reserved_bytes = 0
        self._bytes_until_look = 0

    def may_drop(self, folder: Path, names: Iterable[str]) -> None:
        self.files.update((folder / name, WHOLE_FILE) for name in names)

    def may_drop_start(self, path: Path, nbytes: int) -> None:
        """The rest of the file is still to be read, so it stays."""
        self.files[path] = nbytes

    def commit(self, nbytes: int) -> None:
        """Is called before this much memory is touched, evenly on all the nodes."""
        self._bytes_until_look -= nbytes
        if self._bytes_until_look < 0:
            self._bytes_until_look = BYTES_PER_LOOK
            self._make_room(nbytes)

    def reserve(self, nbytes: int) -> None:
        """Keeps room for memory that is committed as it is used, such as the KV cache."""
        self._reserved_bytes = nbytes
        self.files_were_used()

    def files_were_used(self) -> None:
        """Restores the room that was reserved. Any thread may call it."""
        self._make_room(self._reserved_bytes)

    def _make_room(self, nbytes: int) -> None:
        wanted = nbytes // len(self._nodes) + MARGIN_BYTES
        tables = (node_memory(self._root, node) for node in self._nodes)
        if any(table.get("MemFree", wanted) < wanted for table in tables):
            for path, length in self.files.copy().items():
                _drop(path, length)


def _drop(path: Path, length: int) -> None:
    """Pages that any process has mapped stay, so another server loses none of its weights."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, length, os.POSIX_FADV_DONTNEED)

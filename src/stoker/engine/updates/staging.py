"""The private folder that holds updated weights, from which any later worker loads them.

It has a subfolder for each update. A file stays for as long as a tensor of the current weights is
in it, so the folder holds one copy of the model, and a second while an update arrives.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import shutil
import tempfile
from pathlib import Path

from stoker.contract.files import user_path

_PREFIX = "stoker-weights-"
_LOCK_FILE = "lock"  # Its server holds a lock on it for as long as it lives.


class StagingFolder:
    def __init__(self, parent: str | None) -> None:
        base = user_path(parent or tempfile.gettempdir()).absolute()
        base.mkdir(parents=True, exist_ok=True)
        self._path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=base))
        # The file gets its name only once it is locked, or another server might take it for dead.
        unnamed = self._path / f"{_LOCK_FILE}-new"
        self._lock = unnamed.open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        unnamed.rename(self._path / _LOCK_FILE)
        self._numbers = itertools.count(1)
        self._ended: set[Path] = set()  # the subfolders that no update writes to any more

    def begin(self) -> Path:
        """Returns a new subfolder."""
        folder = self._path / str(next(self._numbers))
        folder.mkdir()
        return folder

    def end(self, folder: Path) -> None:
        self._ended.add(folder)

    async def prune(self, files_in_use: set[str]) -> None:
        """Deletes all other files of the updates that have ended, and what dead servers left."""
        self._ended -= await asyncio.to_thread(_prune, list(self._ended), files_in_use)
        await asyncio.to_thread(_remove_abandoned, self._path)

    def close(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
        self._lock.close()


def _prune(folders: list[Path], files_in_use: set[str]) -> set[Path]:
    """Returns the folders that are gone."""
    for folder in folders:
        with contextlib.suppress(OSError):  # It is not empty, or another thread has removed it.
            for path in folder.iterdir():
                if str(path) not in files_in_use:
                    path.unlink(missing_ok=True)
            folder.rmdir()
    return {folder for folder in folders if not folder.exists()}


def _remove_abandoned(own: Path) -> None:
    """Removes the folders of this user's servers that were killed before they could do so."""
    for folder in own.parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder == own or folder.lstat().st_uid != os.geteuid():
                continue
            with (folder / _LOCK_FILE).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)

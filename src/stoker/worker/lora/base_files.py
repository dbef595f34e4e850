"""Notices if the files of the base's weights change, since some adapters are combined with them.

DoRA's norms are computed from them when an adapter first gets a slot, long after the model loaded.
"""

from pathlib import Path

from stoker.contract.errors import StartupError
from stoker.contract.model_files import Stamp, stamp_files
from stoker.weights.checkpoint import StoredTensor
from stoker.weights.store import WeightStore


class BaseFiles:
    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self.remember()

    def remember(self) -> None:
        """Takes the files as they are now for those of the current weights."""
        self._source = self._store.source
        tensors = self._source.tensors.values()
        paths = {each.path for each in tensors if isinstance(each, StoredTensor)}
        # A random tensor has no file. Nor has one that is rearranged from a GGUF, whose files the
        # other tensors name.
        self._paths = sorted(map(str, paths - {Path()}))
        self._stamps = self._read_stamps()

    def check(self) -> None:
        """Raises `StartupError` if one of the files has changed or gone."""
        if self._source is not self._store.source:  # The weights were updated during sleep.
            self.remember()
        now = self._read_stamps()
        is_whole = len(now) == len(self._stamps) == len(self._paths)
        if not is_whole or not all(now[path].has_same_content(self._stamps[path]) for path in now):
            raise StartupError(
                "the adapter needs the files of the model's weights, which have changed or gone"
            )

    def _read_stamps(self) -> dict[str, Stamp]:
        try:
            return stamp_files(Path(), self._paths)
        except (StartupError, OSError):
            return {}

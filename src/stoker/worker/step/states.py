"""Copies recurrent states between their slots and the pages that hold snapshots."""

from collections.abc import Iterator

import numpy as np

from stoker.ops.backend import Backend, upload
from stoker.ops.interface import Array
from stoker.schedule.cache.policy import CacheCopy
from stoker.worker.model.rank_model import RankModel


class States:
    def __init__(self, ops: Backend, model: RankModel) -> None:
        self._ops = ops
        self._slots = model.states
        # A page is a row in each of several buffers, and a snapshot fills those one after another.
        self._buffers = [pages.view(self._slots.dtype) for pages in model.snapshot_buffers]

    def clear(self, slot: int) -> None:
        self._slots[slot] = 0

    def copy(self, source: int, destination: int) -> None:
        self._ops.copy_state(self._slots[destination][None], self._slots[source][None])

    def copy_out(self, copies: list[CacheCopy]) -> None:
        for copy in copies:
            for buffer, pages, part in self._parts(copy):
                buffer[pages, : part.shape[1]] = part

    def copy_in(self, copies: list[CacheCopy]) -> None:
        for copy in copies:
            for buffer, pages, part in self._parts(copy):
                part[:] = buffer[pages, : part.shape[1]]

    def _parts(self, copy: CacheCopy) -> Iterator[tuple[Array, Array, Array]]:
        """Yields a buffer, some of its pages, and their [pages, floats] of the state."""
        rest = self._slots[copy.state_slot]
        # A list as an index would make the host wait for a GPU.
        pages = upload(self._ops, np.array(copy.pages), "int32")
        for buffer in self._buffers:
            width = buffer.shape[1]
            num_whole = min(len(pages), len(rest) // width)
            yield buffer, pages[:num_whole], rest[: num_whole * width].reshape(num_whole, width)
            rest = rest[num_whole * width :]
            if num_whole < len(pages):
                yield buffer, pages[num_whole : num_whole + 1], rest[None]
                return

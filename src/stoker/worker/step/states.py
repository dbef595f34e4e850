"""Copies recurrent states between their slots and the pages that hold snapshots."""

from collections.abc import Iterator

import numpy as np

from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.weights.blueprint import Blueprint, upload


class States:
    def __init__(self, ops: Backend, plan: Blueprint) -> None:
        self._ops, self._slots = ops, plan.states.value
        # A page is a row in each of several buffers, and a snapshot fills those one after another.
        self._buffers = [pages.view(self._slots.dtype) for pages in plan.page_buffers]

    def clear(self, slot: int) -> None:
        self._slots[slot] = 0

    def copy(self, source: int, slot: int) -> None:
        self._slots[slot] = self._slots[source]

    def save(self, slot: int, pages: list[int]) -> None:
        for buffer, where, part in self._parts(slot, pages):
            buffer[where, : part.shape[1]] = part

    def restore(self, slot: int, pages: list[int]) -> None:
        for buffer, where, part in self._parts(slot, pages):
            part[:] = buffer[where, : part.shape[1]]

    def _parts(self, slot: int, pages: list[int]) -> Iterator[tuple[Array, Array, Array]]:
        """Views of the state as [pages, floats], each with the rows of a buffer that it goes in."""
        # A list as an index would make the host wait for a GPU.
        rest, rows = self._slots[slot], upload(np.array(pages), self._ops, "int32")
        for buffer in self._buffers:
            width = buffer.shape[1]
            whole = min(len(pages), len(rest) // width)
            yield buffer, rows[:whole], rest[: whole * width].reshape(whole, width)
            rest = rest[whole * width :]
            if whole < len(pages):
                yield buffer, rows[whole : whole + 1], rest[None]
                return

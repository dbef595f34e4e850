"""Gives the rows that the head gathers the adapter slots that they had in their step."""

from collections import deque

from stoker.manifest.adapters import ADAPTER_SLOTS, NO_ADAPTER
from stoker.ops.backend import Backend
from stoker.worker.step.commands import RunStep


class HeadSlots:
    """Follows the step whose hidden states the first stage holds.

    Under a pipeline, that is the last one that came back, and later ones may have been launched.
    """

    def __init__(self, ops: Backend, max_rows: int) -> None:
        self.buffer = ops.buffer((max_rows,), "int32")
        self._ops = ops
        self._in_flight: deque[list[int]] = deque()
        self._step_slots: list[int] = []  # empty if no row has an adapter
        self._written: list[int] = []

    def launched(self, step: RunStep, *, is_pipelined: bool) -> None:
        slots = step.row_inputs.get(ADAPTER_SLOTS, [])
        if is_pipelined:
            self._in_flight.append(slots)
        else:
            self._step_slots = slots

    def came_back(self) -> None:
        self._step_slots = self._in_flight.popleft()

    def gather(self, rows: list[int]) -> None:
        slots = [self._step_slots[row] if self._step_slots else NO_ADAPTER for row in rows]
        if slots != self._written:  # On a GPU, each write is a transfer.
            self._ops.write(self.buffer, slots)
            self._written = slots

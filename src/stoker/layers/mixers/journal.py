"""Lets a recurrent state be advanced again, over only some of the rows that it last saw."""

from collections.abc import Callable

from stoker.layers.interface import ForwardBatch
from stoker.manifest.handles import Handle
from stoker.manifest.records import JournalSpec
from stoker.ops.interface import Array, Ops


class Journal(Handle[JournalSpec]):
    """Wraps `advance(ops, batch, *inputs)`, which is the part of a layer that changes its state.

    Under speculation its value is a buffer for each input, which gets a copy of the first rows.
    After a wrong draft, the state from before the step and those rows give the right state, and no
    weight has to be read.
    """

    def __init__(self, name: str, advance: Callable[..., None], widths: tuple[int, ...]) -> None:
        super().__init__(JournalSpec(name=name, widths=widths))
        self._advance = advance

    def __call__(self, ops: Ops, batch: ForwardBatch, *inputs: Array) -> None:
        if self.value:
            for copy, x in zip(self.value, inputs, strict=True):
                ops.copy(copy, x)
        self._advance(ops, batch, *inputs)

    def replay(self, ops: Ops, batch: ForwardBatch) -> None:
        num_rows = len(batch.sequences.positions)
        self._advance(ops, batch, *(copy[:num_rows] for copy in self.value))

"""Lets a recurrent state be advanced again, over only some of the rows that it last saw."""

from collections.abc import Callable

from stoker.ops.interface import Array, Batch, Ops
from stoker.weights.blueprint import Blueprint


class Journal:
    """Stands for `advance(ops, batch, *inputs)`, the ops of a layer that change its state.

    Under speculation it also copies the inputs' first rows. After a wrong draft, the state from
    before the step and those rows give the right state, with no weight read.
    """

    def __init__(self, plan: Blueprint, advance: Callable[..., None], *widths: int) -> None:
        self.widths = widths
        self.copies: list[Array] = []  # one for each input, if anything speculates
        self._advance = advance
        plan.journals.append(self)

    def __call__(self, ops: Ops, batch: Batch, *inputs: Array) -> None:
        for copy, x in zip(self.copies, inputs, strict=False):
            ops.copy(copy, x)
        self._advance(ops, batch, *inputs)

    def replay(self, ops: Ops, batch: Batch) -> None:
        rows = batch.positions.shape[0]
        self._advance(ops, batch, *(copy[:rows] for copy in self.copies))

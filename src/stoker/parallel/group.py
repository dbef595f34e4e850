"""A group of ranks, and the collectives among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from stoker.ops.interface import Array, Ops


class Exchange(Protocol):
    def __call__(self, out: Array, x: Array, scatter: bool, summed: bool) -> None:
        """Runs a collective, to which every rank contributes its rows `x`.

        A rank takes all the columns of every contribution, or with `scatter` only the block of
        columns that has its own index. `out` receives what it took side by side, or with `summed`
        added up in rank order. `out` may overlap `x`.
        """


class Group:
    """Ranks that take part in the same collectives. `rank` counts within the group.

    Layers get their group when the model is declared. `wiring.connect` gives it its transport,
    `exchange`, before the first step.
    """

    exchange: Exchange

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        # The same ranks, for values that a product is about to round anyway. A transport may
        # replace it with a group that sends them in the model's dtype and not in fp32.
        self.low_precision = self
        self._summing = False

    def all_gather(self, out: Array, x: Array) -> Array:
        self.exchange(out, x, scatter=False, summed=False)
        return out

    def all_to_all(self, out: Array, x: Array) -> Array:
        self.exchange(out, x, scatter=True, summed=False)
        return out

    def reduce_scatter(self, out: Array, x: Array) -> None:
        self.exchange(out, x, scatter=True, summed=True)

    def all_reduce(self, x: Array) -> None:
        if self.size > 1:
            self.exchange(x, x, scatter=False, summed=True)

    @contextmanager
    def summing(self, ops: Ops, residual: Array) -> Iterator[None]:
        """Lets each rank add its partial result to `residual`, and all-reduces it at the end.

        Every rank but the first starts from zeros, so that the old residual counts once. Nested
        uses share one all-reduce.
        """
        if self._summing:
            yield
            return
        if self.rank:
            ops.clear(residual)
        self._summing = True
        yield
        self._summing = False
        self.all_reduce(residual)

"""Ranks that take part in the same collectives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker.ops.interface import Array, Ops


class Group:
    """Like a weight, a group is declared first, and gets its transport before the first step.

    `exchange(out, x, scatter, summed)` is every collective. Each rank gives the rows `x`. A rank
    takes all their columns, or with `scatter` only the block that has its own index. `out` gets
    what it took side by side, or with `summed` added up in rank order. It may overlap `x`.
    """

    exchange: Callable[[Array, Array, bool, bool], None]

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.low_precision = (
            self  # the same ranks, for values that products are about to round anyway
        )
        self._summing = False

    def all_gather(self, out: Array, x: Array) -> Array:
        self.exchange(out, x, False, False)
        return out

    def all_to_all(self, out: Array, x: Array) -> Array:
        self.exchange(out, x, True, False)
        return out

    def reduce_scatter(self, out: Array, x: Array) -> None:
        self.exchange(out, x, True, True)

    def all_reduce(self, x: Array) -> None:
        if self.size > 1:
            self.exchange(x, x, False, True)

    @contextmanager
    def summing(self, ops: Ops, residual: Array) -> Iterator[None]:
        """Within this, each rank adds only its own part to `residual`. Afterwards all have the
        whole. Nested uses share one collective."""
        if self._summing:
            yield
            return
        if self.rank:
            ops.clear(residual)
        self._summing = True
        yield
        self._summing = False
        self.all_reduce(residual)

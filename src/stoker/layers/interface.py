"""What layers are given, and the two signatures that all sublayers share.

A forward pass runs once, to be recorded, and a step then replays the recording. So it may only call
ops, on slices of buffers that stay where they are, and it may never read a value.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from stoker.manifest.handles import Handle
from stoker.manifest.records import FULL_ATTENTION, CacheSpec
from stoker.ops.interface import Array, Batch, Ops


class ForwardBatch(NamedTuple):
    """Describes the rows of one step. Each row is one token of one sequence."""

    groups: Mapping[str, Batch]  # by cache group; they differ in page table and slot mapping
    inputs: Mapping[str, Array]  # the row inputs that layers have declared, by name

    @property
    def sequences(self) -> Batch:
        """The rows as an op needs them if it reads no page, as a recurrence does."""
        return self.groups[FULL_ATTENTION]

    def for_cache(self, cache: Handle[CacheSpec]) -> Batch:
        return self.groups[cache.spec.group]


class Mixer(Protocol):
    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        """Computes add_to += scale * mixer(x). The sum is fused into the last product."""


class FeedForward(Protocol):
    def __call__(self, ops: Ops, x: Array, *, add_to: Array, scale: float = 1.0) -> None:
        """Computes add_to += scale * feed_forward(x), in which every row stands alone."""

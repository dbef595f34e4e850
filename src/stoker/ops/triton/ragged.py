"""Finding a step's sequences from inside a kernel, so that no launch depends on their lengths."""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton.language import constexpr, tensor

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.kernel import inline

PAGE = tl.constexpr(PAGE_TOKENS)


def most_sequences(batch: Batch) -> int:
    return min(len(batch.positions), len(batch.query_starts) - 1)


def sequences_of(device: Device, batch: Batch) -> tuple[Any, ...]:
    """The first four arguments of `find`."""
    return batch.query_starts, most_sequences(batch), device.live, len(batch.positions)


@inline
def find(
    starts: tensor, sequences: tensor, live: tensor, rows: tensor, index: tensor,
    LINES: constexpr, TILE: constexpr, APART: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:  # fmt: skip
    """The sequence of a work item, its first row, its length, and the item's place in it.

    Sequence s's items count from starts[s] * LINES // TILE + s * APART. So items are rows with
    (1, 1, 0), whole sequences with (0, 1, 1), and with (n, t, 1) tiles of t lines, n to a row.
    The length is 0 if there is no such sequence.
    """
    rows = tl.minimum(rows, tl.load(live))
    count = sequences  # entries after the one that holds the number of rows are stale
    reached = 0
    for low in range(0, sequences, 256):
        each = low + tl.arange(0, 256)
        firsts = tl.load(starts + each, each < sequences, other=rows)
        count = tl.minimum(count, tl.min(tl.where(firsts >= rows, each, sequences)))
        begun = (each < count) & (firsts * LINES // TILE + each * APART <= index)
        reached += tl.sum(begun.to(tl.int32))
    sequence = tl.maximum(reached - 1, 0)
    first = tl.maximum(tl.load(starts + sequence), 0)
    end = tl.minimum(tl.load(starts + sequence + 1), rows)
    place = index - (first * LINES // TILE + sequence * APART)
    found = (reached > 0) & (end > first) & (place * TILE < tl.maximum((end - first) * LINES, 1))
    return sequence.to(tl.int64), first.to(tl.int64), tl.where(found, end - first, 0), place


@inline
def locate(
    pages: tensor, width: tensor, places: tensor, indices: tensor, wanted: tensor, POOL: constexpr
) -> tuple[tensor, tensor]:
    """Where these rows of a sequence are in a cache of `places` rows, and which of them are.

    `pages` is the sequence's `width` entries of the page table. A row stands for POOL tokens.
    """
    PER_PAGE: constexpr = PAGE // POOL
    wanted &= (indices >= 0) & (indices // PER_PAGE < width)
    page = tl.load(pages + indices // PER_PAGE, wanted, other=-1).to(tl.int64)
    found = page * PER_PAGE + indices % PER_PAGE
    return found, wanted & (page >= 0) & (found < places)


@inline
def state_of(states: tensor, stride: tensor, count: tensor, slot: tensor) -> tuple[tensor, tensor]:
    """The state that `slot` points to, and whether there is one."""
    index = tl.load(slot).to(tl.int64)
    return states + index * stride, (index >= 0) & (index < count)

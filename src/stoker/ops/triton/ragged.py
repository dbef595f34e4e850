"""Lets a kernel find its sequence in a ragged batch, and its slots in the paged cache.

The search happens on the device, so that no launch depends on the sequences' lengths and one graph
serves any mix of prefill and decode.

Kernels take the batch as four arguments: `starts` is `Batch.query_starts`, `sequences` is an upper
bound on their number, `live` is `Device.live`, and `rows` is the number of rows with any padding.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl
from triton.language import constexpr, tensor

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.kernel import inline

PAGE = tl.constexpr(PAGE_TOKENS)


def max_sequences(batch: Batch) -> int:
    return min(len(batch.positions), len(batch.query_starts) - 1)


def sequence_arguments(device: Device, batch: Batch) -> dict[str, Any]:
    """Returns the kernel arguments that describe the batch's sequences."""
    return {
        "starts": batch.query_starts,
        "sequences": max_sequences(batch),
        "live": device.live,
        "rows": len(batch.positions),
    }


@inline
def find_by_row(
    starts: tensor, sequences: tensor, live: tensor, rows: tensor, row: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns a row's sequence, its first row and its length, and the row's place within it."""
    return _find(starts, sequences, live, rows, row, LINES=1, TILE=1, APART=0)


@inline
def find_by_sequence(
    starts: tensor, sequences: tensor, live: tensor, rows: tensor, index: tensor
) -> tuple[tensor, tensor, tensor]:
    """Returns the sequence with this index, its first row and its length."""
    sequence, first, length, _ = _find(
        starts, sequences, live, rows, index, LINES=0, TILE=1, APART=1
    )
    return sequence, first, length


@inline
def find_by_tile(
    starts: tensor,
    sequences: tensor,
    live: tensor,
    rows: tensor,
    index: tensor,
    LINES: constexpr,
    TILE: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns a tile's sequence, its first row and its length, and the tile's place within it.

    Each row has LINES units of work, and each sequence's units are cut into tiles of TILE.
    """
    return _find(starts, sequences, live, rows, index, LINES=LINES, TILE=TILE, APART=1)


@inline
def _find(
    starts: tensor,
    sequences: tensor,
    live: tensor,
    rows: tensor,
    index: tensor,
    LINES: constexpr,
    TILE: constexpr,
    APART: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns a work item's sequence, its first row and its length, and the item's place in it.

    The items of sequence s are numbered from starts[s] * LINES // TILE + s * APART. The length is 0
    if the item belongs to no sequence, and its program should then return.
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
    pages: tensor,
    width: tensor,
    num_slots: tensor,
    indices: tensor,
    wanted: tensor,
    POOL: constexpr,
) -> tuple[tensor, tensor]:
    """Returns the cache slots of a sequence's entries at `indices`, and a mask of the valid ones.

    `pages` is the sequence's row of the page table, which is `width` long. An entry of the cache
    stands for POOL tokens.
    """
    PER_PAGE: constexpr = PAGE // POOL
    wanted &= (indices >= 0) & (indices // PER_PAGE < width)
    page = tl.load(pages + indices // PER_PAGE, wanted, other=-1).to(tl.int64)
    found = page * PER_PAGE + indices % PER_PAGE
    return found, wanted & (page >= 0) & (found < num_slots)


@inline
def state_of(states: tensor, stride: tensor, count: tensor, slot: tensor) -> tuple[tensor, tensor]:
    """Returns a pointer to the state whose index is at `slot`, and whether that index is valid."""
    index = tl.load(slot).to(tl.int64)
    return states + index * stride, (index >= 0) & (index < count)

"""Indexed attention: grouped-query attention over the tokens that an indexer has selected.

The indexer's keys, which are the means of pools of POOL tokens, are cached here too. The other
constants are named as in `attention.py`.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch, Selection
from stoker.ops.torch import CachedHeads, CachedRows
from stoker.ops.triton.base import cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.mixers.attention import (
    LOWEST,
    MAX_HEAD_DIM,
    MAX_SPLITS,
    Attention,
)
from stoker.ops.triton.mixers.caches import kv_cache_arguments, load_values
from stoker.ops.triton.mixers.softmax import (
    online_softmax_step,
    split_buffers,
    split_range,
    store_split,
)
from stoker.ops.triton.numbers import INFINITY, dot
from stoker.ops.triton.ragged import find_by_row, locate, sequence_arguments, state_of


@inline
def _sum_of_pool(
    keys: tensor,
    stride: tensor,
    tail: tensor,
    begin: tensor,
    end: tensor,
    first: tensor,
    column: tensor,
    inside: tensor,
    POOL: constexpr,
) -> tensor:
    """Sums these columns of rows `begin` to `end`. The tail has the sum of those before `first`."""
    row = begin + tl.arange(0, POOL)[:, None]
    is_new = (row >= first) & (row < end) & inside[None, :]
    new = tl.sum(tl.load(keys + row * stride + column[None, :], is_new, other=0.0), 0)
    return new + tl.load(tail + column, inside & (begin < first), other=0.0)


@inline
def _angles_of_pool(
    angles: tensor,
    stride: tensor,
    tail_angles: tensor,
    begin: tensor,
    first: tensor,
    column: tensor,
    inside: tensor,
) -> tensor:
    """Loads these columns of row `begin`, which is in the tail if it comes before `first`."""
    new = tl.load(angles + begin * stride + column, inside & (begin >= first), other=0.0)
    return new + tl.load(tail_angles + column, inside & (begin < first), other=0.0)


@Kernel
def _average_keys(
    cache: Values,
    cache_stride: Size,
    num_slots: Count,
    keys: Values,
    keys_stride: Size,
    angles: Values,
    angles_stride: Size,
    weight: Values,
    eps: Real,
    tails: Values,
    tails_stride: Size,
    tail_count: Count,
    tail_slots: Indices,
    slots: Indices,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    POOL: constexpr,
    WIDTH: constexpr,
    PAIRS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Caches the key of the pool that this program's row completes, if it completes one.

    A sequence's tail holds the sum of its incomplete pool's keys, and that pool's first angles. The
    one program that may read the tail also writes the new one, so they cannot race. PAIRS is half
    the rotary dimension.
    """
    sequence, first, length, place = find_by_row(starts, sequences, live, rows, tl.program_id(0))
    if length == 0:
        return
    tail, has_state = state_of(tails, tails_stride, tail_count, tail_slots + sequence)
    column = tl.arange(0, BLOCK)
    inside = has_state & (column < WIDTH)
    is_rotated = has_state & (column < 2 * PAIRS)
    slot = tl.load(slots + first + place).to(tl.int64)
    if (slot >= 0) & (slot % POOL == POOL - 1) & (slot // POOL < num_slots):
        end = first + place + 1
        begin = end - POOL
        partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
        key = _sum_of_pool(keys, keys_stride, tail, begin, end, first, column, inside, POOL) / POOL
        other = _sum_of_pool(keys, keys_stride, tail, begin, end, first, partner, is_rotated, POOL)
        norm = tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
        key *= norm * tl.load(weight + column, inside, other=0.0)
        other *= norm / POOL * tl.load(weight + partner, is_rotated, other=0.0)
        pair = column % PAIRS
        held = tail + WIDTH
        cos = _angles_of_pool(angles, angles_stride, held, begin, first, pair, is_rotated)
        sin = _angles_of_pool(angles, angles_stride, held, begin, first, PAIRS + pair, is_rotated)
        key = tl.where(is_rotated, key * cos + other * tl.where(column < PAIRS, -sin, sin), key)
        at = cache + slot // POOL * cache_stride + column
        tl.store(at, key.to(cache.dtype.element_ty), inside)
    first_slot = tl.load(slots + first)
    last_slot = tl.load(slots + first + length - 1)
    reader = tl.where(first_slot < 0, 0, tl.minimum(length - 1, POOL - 1 - first_slot % POOL))
    if (place == reader) & (last_slot >= 0):
        stop = first + length
        start = stop - 1 - last_slot % POOL
        total = _sum_of_pool(keys, keys_stride, tail, start, stop, first, column, inside, POOL)
        kept = _angles_of_pool(
            angles, angles_stride, tail + WIDTH, start, first, column, is_rotated
        )
        tl.debug_barrier()
        tl.store(tail + column, total, inside)
        tl.store(tail + WIDTH + column, kept, is_rotated)


@Kernel
def _attend_to_selection(
    out: Values,
    out_stride: Size,
    log_sums: Indices,
    log_sums_stride: Count,
    queries: Values,
    queries_stride: Size,
    cache: Values,
    cache_stride: Size,
    cached_values: Values,
    num_slots: Count,
    chosen: Indices,
    chosen_stride: Count,
    max_selected: Count,
    lasts: Indices,
    lasts_stride: Count,
    table: Indices,
    table_stride: Count,
    table_width: Count,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    scale: Real,
    GROUP: constexpr,
    DIM: constexpr,
    PITCH: constexpr,
    VALUE_DIM: constexpr,
    VALUE_PITCH: constexpr,
    OPERAND: constexpr,
    BLOCK: constexpr,
    VALUE_BLOCK: constexpr,
    LINES: constexpr,
    KEYS: constexpr,
) -> None:
    """Computes LINES of one row's heads that share a KV head, over one split of its `chosen`.

    The grid is (tiles of every row, KV heads, splits).
    """
    TILES: constexpr = (GROUP + LINES - 1) // LINES
    item = tl.program_id(0) // TILES
    sequence, _, length, _ = find_by_row(starts, sequences, live, rows, item)
    if length == 0:
        return
    row = item.to(tl.int64)
    key_head = tl.program_id(1)
    line = tl.program_id(0) % TILES * LINES + tl.arange(0, LINES)
    head = key_head * GROUP + line
    wanted = line < GROUP
    column = tl.arange(0, BLOCK)[None, :]
    value_column = tl.arange(0, VALUE_BLOCK)[None, :]
    queries += row * queries_stride + head[:, None] * DIM + column
    query = tl.load(queries, wanted[:, None] & (column < DIM), other=0.0).to(OPERAND)
    best = tl.full((LINES,), LOWEST, tl.float32)
    total = tl.full((LINES,), 0, tl.float32)
    result = tl.full((LINES, VALUE_BLOCK), 0, tl.float32)
    table += sequence * table_stride
    count = tl.minimum(tl.load(lasts + row * lasts_stride) + 1, max_selected)
    begin, end = split_range(count, KEYS)
    for start in range(begin, end, KEYS):
        index = start + tl.arange(0, KEYS)
        position = tl.load(chosen + row * chosen_stride + index, index < end, other=-1)
        slot, found = locate(
            pages=table,
            width=table_width,
            num_slots=num_slots,
            indices=position,
            wanted=index < end,
            POOL=1,
        )
        at = cache + (slot * cache_stride + key_head * PITCH)[:, None] + column
        keys = load_values(at, found[:, None] & (column < DIM), OPERAND)
        scores = tl.where(found[None, :], dot(query, tl.trans(keys)) * scale, -INFINITY)
        at = cached_values + (slot * cache_stride + key_head * VALUE_PITCH)[:, None] + value_column
        values = load_values(at, found[:, None] & (value_column < VALUE_DIM), OPERAND)
        best, total, result = online_softmax_step(scores, values, best, total, result)
    store_split(
        out=out,
        out_stride=out_stride,
        log_sums=log_sums,
        log_sums_stride=log_sums_stride,
        row=row,
        head=head,
        heads=tl.num_programs(1) * GROUP,
        wanted=wanted,
        best=best,
        total=total,
        result=result,
        DIM=VALUE_DIM,
    )


class IndexedAttention(Attention):
    def average_keys(
        self,
        cache: CachedRows,
        keys: Tensor,
        angles: Tensor,
        weight: Tensor,
        eps: float,
        tails: Tensor,
        batch: Batch,
    ) -> None:
        self._launch(
            _average_keys,
            (len(keys),),
            cache=cache.values,
            num_slots=len(cache.values),
            keys=keys,
            angles=angles,
            weight=weight,
            eps=eps,
            tails=tails,
            tail_count=len(tails),
            tail_slots=batch.state_slots,
            slots=batch.slot_mapping,
            **sequence_arguments(self.device, batch),
            POOL=cache.pool,
            WIDTH=keys.shape[1],
            PAIRS=angles.shape[1] // 2,
            BLOCK=next_power_of_2(keys.shape[1]),
        )

    def indexed_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedHeads,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
    ) -> None:
        rows, width = queries.shape
        key_heads, dim = cache.keys.shape[1:]
        value_dim = cache.values.shape[2]
        group = width // dim // key_heads
        max_selected = selection.positions.shape[1]
        self._check_width(
            "attention heads", max(dim, value_dim), MAX_HEAD_DIM * self._stored.itemsize
        )
        block = next_power_of_2(dim, 16)
        value_block = next_power_of_2(value_dim, 16)
        lines = 16
        keys = self._rows_that_fit(max(block, value_block), 64)
        tiles = cdiv(group, lines)
        max_splits = min(MAX_SPLITS, cdiv(max_selected, 2 * keys))
        splits = self._splits(next_power_of_2(rows) * tiles * key_heads, max_splits)
        parts, part_log_sums = split_buffers(
            self.device.scratch(), out, log_sums, items=rows, splits=splits, dim=value_dim
        )
        self._launch(
            _attend_to_selection,
            (rows * tiles, key_heads, splits),
            out=parts,
            log_sums=part_log_sums,
            queries=queries,
            **kv_cache_arguments(cache),
            chosen=selection.positions,
            max_selected=max_selected,
            lasts=selection.lasts,
            table=batch.page_table,
            table_width=batch.page_table.shape[1],
            **sequence_arguments(self.device, batch),
            scale=scale,
            GROUP=group,
            OPERAND=self._operand,
            BLOCK=block,
            VALUE_BLOCK=value_block,
            LINES=lines,
            KEYS=keys,
            stages=2,
        )
        if splits > 1:
            self._merge(out, parts, part_log_sums, dim=value_dim, merged=log_sums)

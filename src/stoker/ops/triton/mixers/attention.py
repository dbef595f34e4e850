"""Attention over the paged cache, dense and sparse, and merging its parts by log-sum-exp.

A *line* is one row's one head. Each key's page is looked up on its own, so a tile of keys may
span any number of pages.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Batch, Selection
from stoker.ops.torch import CachedRows
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.mixers.caches import load_rows, load_values, rows_of, stored
from stoker.ops.triton.numbers import INFINITY, dot
from stoker.ops.triton.ragged import find, locate, most_sequences, sequences_of

MOST_SPLITS = 64
LONG_DECODES = 8  # so many must fill the card, since a graph cannot know how many a step has
MERGED = tl.constexpr(16)  # parts at a time
LOWEST = tl.constexpr(-1e30)  # in place of -inf as a running maximum, so that no inf - inf arises


@inline
def _share(length: tensor, KEYS: constexpr) -> tuple[tensor, tensor]:
    """The keys that this program's split takes: whole tiles, and at least two."""
    tiles = tl.maximum((length + KEYS * tl.num_programs(2) - 1) // (KEYS * tl.num_programs(2)), 2)
    begin = tl.program_id(2) * tiles * KEYS
    return begin, tl.minimum(begin + tiles * KEYS, length)


@inline
def _absorb(
    scores: tensor, values: tensor, best: tensor, total: tensor, result: tensor
) -> tuple[tensor, tensor, tensor]:
    """One step of the online softmax."""
    top = tl.maximum(best, tl.max(scores, 1))
    shares, fade = tl.exp(scores - top[:, None]), tl.exp(best - top)
    result = dot(shares.to(values.dtype), values, result * fade[:, None])
    return top, total * fade + tl.sum(shares, 1), result


@inline
def _match(query: tensor, keys: tensor, SLICES: constexpr) -> tensor:
    """query @ keys'. A warp holds its operands at full width, unless each takes a slice."""
    if SLICES == 1:
        scores = dot(query, tl.trans(keys))
    else:
        WIDTH: constexpr = query.shape[1] // SLICES
        left = tl.permute(tl.reshape(query, (query.shape[0], SLICES, WIDTH)), (1, 0, 2))
        right = tl.permute(tl.reshape(keys, (keys.shape[0], SLICES, WIDTH)), (1, 2, 0))
        scores = tl.sum(dot(left, right), 0)
    return scores


@inline
def _conclude(
    out: tensor, out_stride: tensor, log_sums: tensor, log_sums_stride: tensor, row: tensor,
    head: tensor, heads: tensor, wanted: tensor, best: tensor, total: tensor, result: tensor,
    DIM: constexpr,
) -> None:  # fmt: skip
    """Stores this split's results, which are side by side with the other splits'."""
    head += tl.program_id(2) * heads
    if log_sums is not None:
        tl.store(log_sums + row * log_sums_stride + head, best + tl.log(total), wanted)
    wanted &= (total != 0) | (tl.num_programs(2) == 1)  # the merge skips an empty part
    column = tl.arange(0, result.shape[1])[None, :]
    result /= tl.where(total == 0, 1.0, total)[:, None]
    out += (row * out_stride + head * DIM)[:, None] + column
    tl.store(out, result, wanted[:, None] & (column < DIM))


@Kernel
def _attend(
    out: Values, out_stride: Size, log_sums: Indices, log_sums_stride: Count, queries: Values,
    queries_stride: Size, cache: Values, cache_stride: Size, cache_step: Size, places: Count,
    positions: Indices, table: Indices, table_stride: Count, table_width: Count, starts: Indices,
    sequences: Count, live: Indices, rows: Count, scale: Real, GROUP: constexpr, DIM: constexpr,
    PITCH: constexpr, OPERAND: constexpr, DECODE: constexpr, BLOCK: constexpr, LINES: constexpr,
    KEYS: constexpr,
) -> None:  # fmt: skip
    """LINES lines that share a key head, of the sequences of one row or else of the longer ones."""
    item, key_head = tl.program_id(0), tl.program_id(1)
    if DECODE:
        TILES: constexpr = (GROUP + LINES - 1) // LINES
        sequence, first, length, _ = find(starts, sequences, live, rows, item // TILES, 0, 1, 1)
        place, busy = item % TILES, length == 1
    else:
        sequence, first, length, place = find(starts, sequences, live, rows, item, GROUP, LINES, 1)
        busy = length > 1
    if not busy:
        return
    line, column = place * LINES + tl.arange(0, LINES), tl.arange(0, BLOCK)[None, :]
    row, head, wanted = (
        first + line // GROUP,
        key_head * GROUP + line % GROUP,
        line < length * GROUP,
    )
    last = tl.load(positions + row, wanted, other=-1)
    queries += (row * queries_stride + head * DIM)[:, None] + column
    query = tl.load(queries, wanted[:, None] & (column < DIM), other=0.0).to(OPERAND)
    best, total = tl.full((LINES,), LOWEST, tl.float32), tl.full((LINES,), 0, tl.float32)
    result = tl.full((LINES, BLOCK), 0, tl.float32)
    table += sequence * table_stride
    begin, end = _share(tl.max(last) + 1, KEYS)
    for low in range(begin, end, KEYS):
        index = low + tl.arange(0, KEYS)
        slot, found = locate(table, table_width, places, index, index < end, 1)
        at = cache + (slot * cache_stride + key_head * PITCH)[:, None] + column
        inside = found[:, None] & (column < DIM)
        scores = dot(query, tl.trans(load_values(at, inside, OPERAND))) * scale
        scores = tl.where(index[None, :] <= last[:, None], scores, -INFINITY)
        values = load_values(at + cache_step, inside, OPERAND)
        best, total, result = _absorb(scores, values, best, total, result)
    if DECODE:  # parts are kept by sequence, since a step may have far more rows
        row = tl.where(tl.num_programs(2) > 1, sequence, row)
    heads = tl.num_programs(1) * GROUP
    _conclude(
        out, out_stride, log_sums, log_sums_stride, row, head, heads, wanted, best, total, result,
        DIM,
    )  # fmt: skip


@Kernel
def _attend_sparsely(
    out: Values, out_stride: Size, log_sums: Indices, log_sums_stride: Count, queries: Values,
    queries_stride: Size, cache: Values, cache_stride: Size, scales: Indices, scales_stride: Count,
    places: Count, chosen: Indices, chosen_stride: Count, most: Count, lasts: Indices,
    lasts_stride: Count, table: Indices, table_stride: Count, table_width: Count, starts: Indices,
    sequences: Count, live: Indices, rows: Count, heads: Count, scale: Real, POOL: constexpr,
    DIM: constexpr, OPERAND: constexpr, BLOCK: constexpr, LINES: constexpr, KEYS: constexpr,
    SLICES: constexpr,
) -> None:  # fmt: skip
    sequence, _, length, _ = find(starts, sequences, live, rows, tl.program_id(0), 1, 1, 0)
    if length == 0:
        return
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * LINES + tl.arange(0, LINES)
    column = tl.arange(0, BLOCK)[None, :]
    queries += row * queries_stride + head[:, None] * DIM + column
    query = tl.load(queries, (head[:, None] < heads) & (column < DIM), other=0.0).to(OPERAND)
    best, total = tl.full((LINES,), LOWEST, tl.float32), tl.full((LINES,), 0, tl.float32)
    result = tl.full((LINES, BLOCK), 0, tl.float32)
    table += sequence * table_stride
    begin, end = _share(tl.minimum(tl.load(lasts + row * lasts_stride) + 1, most), KEYS)
    for low in range(begin, end, KEYS):
        index = low + tl.arange(0, KEYS)
        position = tl.load(chosen + row * chosen_stride + index, index < end, other=-1)
        place, found = locate(table, table_width, places, position, index < end, POOL)
        latents = load_rows(
            cache, cache_stride, scales, scales_stride, place, found, DIM, BLOCK, OPERAND
        )
        scores = tl.where(found[None, :], _match(query, latents, SLICES) * scale, -INFINITY)
        best, total, result = _absorb(scores, latents, best, total, result)
    _conclude(
        out, out_stride, log_sums, log_sums_stride, row, head, heads, head < heads, best, total,
        result, DIM,
    )  # fmt: skip


@Kernel
def _merge(
    out: Values, out_stride: Size, merged: Indices, merged_stride: Count, parts: Values,
    parts_stride: Size, log_sums: Indices, log_sums_stride: Count, first: Count, held: Count,
    count: Count, starts: Indices, sequences: Count, live: Indices, rows: Count, decode: Count,
    DIM: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """One line's `held` parts from `first` on, each by its share among all `count`.

    With `starts`, only the rows that `_attend` took with this `decode` are merged.
    """
    item, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row = item
    if starts is not None:
        if decode != 0:
            _, row, length, _ = find(starts, sequences, live, rows, tl.program_id(0), 0, 1, 1)
        else:
            _, _, length, _ = find(starts, sequences, live, rows, tl.program_id(0), 1, 1, 0)
        if tl.minimum(length, 2) != 2 - decode:
            return
    log_sums += item * log_sums_stride + head
    best, total = tl.full((), LOWEST, tl.float32), tl.full((), 0, tl.float32)
    for low in range(0, count, 4 * MERGED):
        each = low + tl.arange(0, 4 * MERGED)
        logs = tl.load(log_sums + each * heads, each < count, other=-INFINITY)
        top = tl.maximum(best, tl.max(logs))
        best, total = top, total * tl.exp(best - top) + tl.sum(tl.exp(logs - top))
    column = tl.arange(0, BLOCK)[None, :]
    result = tl.full((MERGED, BLOCK), 0, tl.float32)
    for low in range(0, held, MERGED):
        part = low + tl.arange(0, MERGED)[:, None]
        log = tl.load(log_sums + (first + part) * heads, part < held, other=-INFINITY)
        at = parts + item * parts_stride + (part * heads + head) * DIM + column
        result += tl.exp(log - best) * tl.load(at, (log != -INFINITY) & (column < DIM), other=0.0)
    mean = tl.sum(result, 0)[None, :] / tl.where(total == 0, 1.0, total)
    tl.store(out + row * out_stride + head * DIM + column, mean, column < DIM)
    if merged is not None:
        tl.store(merged + row * merged_stride + head, best + tl.log(total))


class Attention(DeviceOps):
    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
    ) -> None:
        (rows, width), (key_heads, dim) = queries.shape, cache.shape[2:]
        group, block, take = width // dim // key_heads, whole_power(dim, 16), self.device.scratch()
        ragged, sequences = sequences_of(self.device, batch), most_sequences(batch)
        self._check_width("attention heads", dim, 1024)
        keys = self._fitting(block, 64)
        # Decodes get a launch of their own, so that a long one is split beside any prompt.
        for decode in (True, False)[:rows]:
            if decode:
                lines, items = 16, sequences
                tiles = sequences * cdiv(group, lines)
                busy = min(whole_power(sequences), LONG_DECODES) * cdiv(group, lines)
            else:
                lines, items = self._fitting(block // 2, 64), rows
                tiles = rows * group // lines + sequences
                busy = cdiv(whole_power(rows) * group, lines)
            splits = self._splits(busy * key_heads, MOST_SPLITS)
            parts = _parts(take, out, log_sums, items, splits, dim)
            self._launch(
                _attend, (tiles, key_heads, splits), *parts, queries, stored(cache), len(cache),
                batch.positions, batch.page_table, batch.page_table.shape[1], *ragged, scale,
                GROUP=group, DIM=dim, PITCH=cache.stride(2), OPERAND=self._operand, DECODE=decode,
                BLOCK=block, LINES=lines, KEYS=keys, warps=8 if lines * block > 8192 else 4,
                stages=self.device.hardware.stages,
            )  # fmt: skip
            if splits > 1:
                self._merge(out, log_sums, *parts, dim, ragged=(*ragged, int(decode)))

    def sparse_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedRows,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
    ) -> None:
        (rows, width), dim, most = (
            queries.shape,
            cache.values.shape[1],
            selection.positions.shape[1],
        )
        heads, block = width // dim, whole_power(dim, 16)
        self._check_width("latents", dim, 2048)
        # At 512 wide, 32 lines spill registers, and with 16 keys warps repeat each other's work,
        # unless they slice the width. AMD's cards have to: whole operands fill all their registers.
        sliced = block > 256 and self.device.hardware.target.backend == "hip"
        lines, keys = 16, 16 if sliced else self._fitting(block // 2, 32)
        tiles, warps = cdiv(heads, lines), 8 if lines * block > 4096 else 4
        splits = self._splits(whole_power(rows) * tiles, min(MOST_SPLITS, cdiv(most, 2 * keys)))
        parts = _parts(self.device.scratch(), out, log_sums, rows, splits, dim)
        self._launch(
            _attend_sparsely, (rows, tiles, splits), *parts, queries, *rows_of(cache),
            selection.positions, most, selection.lasts, batch.page_table, batch.page_table.shape[1],
            *sequences_of(self.device, batch), heads, scale, POOL=cache.pool, DIM=dim,
            OPERAND=self._operand, BLOCK=block, LINES=lines, KEYS=keys,
            SLICES=warps if sliced else 1, warps=warps, stages=2,
        )  # fmt: skip
        if splits > 1:
            self._merge(out, log_sums, *parts, dim)

    def merge_attention(
        self, out: Tensor, parts: Tensor, log_sums: Tensor, heads: int, first: int = 0
    ) -> None:
        self._merge(out, None, parts, log_sums, out.shape[1] // heads, first)

    def _merge(
        self,
        out: Tensor,
        merged: Tensor | None,
        parts: Tensor,
        log_sums: Any,
        dim: int,
        first: int = 0,
        ragged: tuple[Any, ...] = (None, 0, None, 0, 0),
    ) -> None:
        heads = out.shape[1] // dim
        self._launch(
            _merge, (len(parts), heads), out, merged, parts, log_sums, first,
            parts.shape[1] // out.shape[1], log_sums.shape[1] // heads, *ragged, DIM=dim,
            BLOCK=whole_power(dim),
        )  # fmt: skip


def _parts(
    take: Callable[..., Tensor],
    out: Tensor,
    log_sums: Tensor | None,
    items: int,
    splits: int,
    dim: int,
) -> tuple[Tensor, Tensor | None]:
    """Where the splits' results and log-sums go."""
    if splits == 1:
        return out, log_sums
    return take(items, splits * out.shape[1]), take(items, splits * out.shape[1] // dim)

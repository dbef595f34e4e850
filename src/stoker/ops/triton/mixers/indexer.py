"""Scoring a context's pools for each row, and keeping the best.

The best of a long context are found in levels. Each program keeps the best of one span, in
registers and in order, and the next level takes what the spans kept.
"""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch, Selection
from stoker.ops.layouts import padded
from stoker.ops.torch import CachedRows
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Size, Values, inline
from stoker.ops.triton.mixers.caches import load_rows, rows_of
from stoker.ops.triton.numbers import dot, lowest_kept, merit_of
from stoker.ops.triton.ragged import PAGE, find, locate, sequences_of

SCORE_BYTES = 256 << 20  # rows are scored in waves of at most this much
SPAN = 4096


@Kernel
def _score_pools(
    scores: Values, scores_stride: Size, queries: Values, queries_stride: Size, weights: Values,
    weights_stride: Size, cache: Values, cache_stride: Size, scales: Indices, scales_stride: Count,
    places: Count, positions: Indices, table: Indices, table_stride: Count, table_width: Count,
    starts: Indices, sequences: Count, live: Indices, rows: Count, top: Count, POOL: constexpr,
    HEADS: constexpr, DIM: constexpr, OPERAND: constexpr, LINES: constexpr, BLOCK: constexpr,
    KEYS: constexpr,
) -> None:  # fmt: skip
    sequence, first, length, place = find(
        starts, sequences, live, rows, top + tl.program_id(0), 1, 1, 0
    )
    if length == 0:
        return
    row = first + place
    pools = tl.minimum(tl.load(positions + row) + 1, table_width * PAGE) // POOL
    if tl.program_id(1) * KEYS >= pools:
        return
    head, column = tl.arange(0, LINES)[None, :], tl.arange(0, BLOCK)[:, None]
    queries += row * queries_stride + head * DIM + column
    query = tl.load(queries, (head < HEADS) & (column < DIM), other=0.0).to(OPERAND)
    weight = tl.load(weights + row * weights_stride + head, head < HEADS, other=0.0)
    table += sequence * table_stride
    for low in range(tl.program_id(1) * KEYS, pools, tl.num_programs(1) * KEYS):
        pool = low + tl.arange(0, KEYS)
        at, found = locate(table, table_width, places, pool, pool < pools, POOL)
        keys = load_rows(cache, cache_stride, scales, scales_stride, at, found, DIM, BLOCK, OPERAND)
        score = tl.sum(tl.maximum(dot(keys, query), 0.0) * weight, 1)
        tl.store(scores + (row - top) * scores_stride + pool, score, pool < pools)


@inline
def _select(
    chosen: tensor, last: tensor, pool: tensor, place: tensor, kept: tensor, count: tensor,
    tail: tensor, tail_length: tensor, POOL: constexpr,
) -> None:  # fmt: skip
    """Writes the tokens of `count` kept pools, and then those of the unfinished one."""
    for token in range(POOL):
        tl.store(chosen + place * POOL + token, pool * POOL + token, kept)
    tokens = tl.arange(0, POOL)
    tl.store(chosen + count * POOL + tokens, tail + tokens, tokens < tail_length)
    tl.store(last, count * POOL + tail_length - 1)


@Kernel
def _keep_best(
    best: Values, best_stride: Size, best_pools: Values, scores: Values, scores_stride: Size,
    pools: Values, chosen: Indices, chosen_stride: Count, lasts: Indices, lasts_stride: Count,
    offers: Indices, offers_stride: Count, positions: Indices, live: Indices, top: Count,
    capacity: Count, budget: Count, level: Count, POOL: constexpr, SPAN: constexpr,
) -> None:  # fmt: skip
    """The level with one span is the last, and writes the selection."""
    item, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if top + item >= tl.load(live):
        return
    row = top + item
    seen = tl.maximum(tl.minimum(tl.load(positions + row) + 1, capacity * POOL), 0)
    count = seen // POOL
    for _ in range(level):
        count = count // SPAN * budget + tl.minimum(count % SPAN, budget)
    if (span > 0) & (span * SPAN >= count):
        return
    index = span * SPAN + tl.arange(0, SPAN)
    score = tl.load(scores + item * scores_stride + index, index < count, other=0.0)
    merits = merit_of(score, index, index < count)
    kept = merits >= lowest_kept(merits, budget)
    place = tl.cumsum(kept.to(tl.int32), 0) - 1
    earlier = tl.load(pools + item * scores_stride + index, kept & (level > 0))
    pool = tl.where(level > 0, earlier, index)
    if tl.num_programs(1) > 1:
        tl.store(best + item * best_stride + span * budget + place, score, kept)
        tl.store(best_pools + item * best_stride + span * budget + place, pool, kept)
    else:
        count = tl.minimum(count, budget)
        _select(
            chosen + row * chosen_stride, lasts + row * lasts_stride, pool, place, kept, count,
            seen // POOL * POOL, seen % POOL, POOL,
        )  # fmt: skip
        if offers is not None:
            offered = offers + row * offers_stride
            tl.store(offered + place, score, kept)
            tl.store(offered + budget + place, pool.to(tl.float32), kept)
            unused = (index >= count) & (index < budget)
            tl.store(offered + index, -1.0, unused)
            tl.store(offered + budget + index, -1.0, unused)


@Kernel
def _narrow(
    chosen: Indices, chosen_stride: Count, lasts: Indices, lasts_stride: Count, offers: Indices,
    offers_stride: Count, live: Indices, budget: Count, ranks: Count, rank: Count, POOL: constexpr,
    OFFERS: constexpr,
) -> None:  # fmt: skip
    row, index = tl.program_id(0).to(tl.int64), tl.arange(0, OFFERS)
    if row >= tl.load(live):
        return
    owner = index // budget
    offers += row * offers_stride + owner * 2 * budget + index % budget
    pool = tl.load(offers + budget, owner < ranks, other=-1.0).to(tl.int32)
    PER_PAGE: constexpr = PAGE // POOL
    order = (pool // PER_PAGE * ranks + owner) * PER_PAGE + pool % PER_PAGE
    merits = merit_of(tl.load(offers, owner < ranks), order, pool >= 0)
    kept = (merits >= lowest_kept(merits, budget)) & (owner == rank)
    chosen += row * chosen_stride
    length = tl.load(lasts + row * lasts_stride) + 1
    length = tl.maximum(tl.minimum(length, budget * POOL + POOL - 1), 0)
    tail = tl.load(chosen + length // POOL * POOL, length % POOL > 0)
    tl.debug_barrier()
    ones = kept.to(tl.int32)
    _select(
        chosen, lasts + row * lasts_stride, pool, tl.cumsum(ones, 0) - 1, kept, tl.sum(ones), tail,
        length % POOL, POOL,
    )  # fmt: skip


class Indexer(DeviceOps):
    def select_tokens(
        self,
        out: Selection,
        queries: Tensor,
        weights: Tensor,
        cache: CachedRows,
        batch: Batch,
        candidates: Tensor | None = None,
    ) -> None:
        (rows, heads), dim, pages = weights.shape, cache.values.shape[1], batch.page_table.shape[1]
        capacity, budget = pages * PAGE_TOKENS // cache.pool, out.positions.shape[1] // cache.pool
        span, block = max(SPAN, 2 * whole_power(budget)), whole_power(dim, 16)
        self._check_width("indexer's heads", dim, 1024)
        keys = self._fitting(block, 128)
        wave = max(1, SCORE_BYTES // (4 * capacity))
        parts = min(cdiv(capacity, 4 * keys), 4 * self._splits(whole_power(rows), capacity))
        for top in range(0, rows, wave):
            count, take = min(wave, rows - top), self.device.scratch()
            scores = take(count, padded(capacity))
            self._launch(
                _score_pools, (count, parts), scores, queries, weights, *rows_of(cache),
                batch.positions, batch.page_table, pages, *sequences_of(self.device, batch), top,
                POOL=cache.pool, HEADS=heads, DIM=dim, OPERAND=self._operand,
                LINES=whole_power(heads, 16), BLOCK=block, KEYS=keys,
                stages=self.device.hardware.stages,
            )  # fmt: skip
            pools, spans, level = scores.view(torch.int32), 0, 0
            while spans != 1:
                spans = cdiv(scores.shape[1], span)
                best = take(count, padded(spans * budget))
                best_pools = take(*best.shape, dtype=torch.int32)
                self._launch(
                    _keep_best, (count, spans), best, best_pools, scores, pools, *out, candidates,
                    batch.positions, self.device.live, top, capacity, budget, level,
                    POOL=cache.pool, SPAN=span, warps=16,
                )  # fmt: skip
                scores, pools, level = best, best_pools, level + 1

    def narrow_selection(self, own: Selection, candidates: Tensor, pool: int, rank: int) -> None:
        budget, offers = own.positions.shape[1] // pool, candidates.shape[1] // 2
        self._launch(
            _narrow, (len(candidates),), *own, candidates, self.device.live, budget,
            offers // budget, rank, POOL=pool, OFFERS=whole_power(offers),
        )  # fmt: skip

"""The indexer of sparse attention: it scores a context's pools for each row, and keeps the best.

A pool is POOL consecutive tokens with one cached key, and `budget` is how many pools a row keeps.
The top-k of a long context is found in levels. Each program keeps the best of one span of scores,
in registers and in their order, and the next level takes what the spans kept.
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
from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Size, Values, inline
from stoker.ops.triton.mixers.caches import load_rows, row_cache_arguments
from stoker.ops.triton.numbers import dot, lowest_kept, rank_key
from stoker.ops.triton.ragged import (
    PAGE,
    find_by_row,
    locate,
    sequence_arguments,
)

SCORE_BYTES = 256 << 20  # rows are scored in groups ("waves") whose scores take at most this
SPAN = 4096  # scores for each program of `_keep_best`


@Kernel
def _score_pools(
    scores: Values,
    scores_stride: Size,
    queries: Values,
    queries_stride: Size,
    weights: Values,
    weights_stride: Size,
    cache: Values,
    cache_stride: Size,
    scales: Indices,
    scales_stride: Count,
    num_slots: Count,
    positions: Indices,
    table: Indices,
    table_stride: Count,
    table_width: Count,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    first_row: Count,
    POOL: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    OPERAND: constexpr,
    LINES: constexpr,
    BLOCK: constexpr,
    KEYS: constexpr,
) -> None:
    """Scores one row's pools, as the sum over heads of weight * relu(query . key).

    The grid is (the wave's rows, splits of the pools). LINES is HEADS rounded up to a power of two.
    """
    sequence, first, length, place = find_by_row(
        starts, sequences, live, rows, first_row + tl.program_id(0)
    )
    if length == 0:
        return
    row = first + place
    pools = tl.minimum(tl.load(positions + row) + 1, table_width * PAGE) // POOL
    if tl.program_id(1) * KEYS >= pools:
        return
    head = tl.arange(0, LINES)[None, :]
    column = tl.arange(0, BLOCK)[:, None]
    queries += row * queries_stride + head * DIM + column
    query = tl.load(queries, (head < HEADS) & (column < DIM), other=0.0).to(OPERAND)
    if weights is None:
        weight = 1.0  # The padding's queries are zeros, so they add nothing.
    else:
        weight = tl.load(weights + row * weights_stride + head, head < HEADS, other=0.0)
    table += sequence * table_stride
    for start in range(tl.program_id(1) * KEYS, pools, tl.num_programs(1) * KEYS):
        pool = start + tl.arange(0, KEYS)
        at, found = locate(
            pages=table,
            width=table_width,
            num_slots=num_slots,
            indices=pool,
            wanted=pool < pools,
            POOL=POOL,
        )
        keys = load_rows(
            cache=cache,
            stride=cache_stride,
            scales=scales,
            scales_stride=scales_stride,
            place=at,
            found=found,
            WIDTH=DIM,
            BLOCK=BLOCK,
            OPERAND=OPERAND,
        )
        score = tl.sum(tl.maximum(dot(keys, query), 0.0) * weight, 1)
        tl.store(scores + (row - first_row) * scores_stride + pool, score, pool < pools)


@inline
def _write_selection(
    chosen: tensor,
    last: tensor,
    pool: tensor,
    place: tensor,
    kept: tensor,
    count: tensor,
    tail: tensor,
    tail_length: tensor,
    POOL: constexpr,
) -> None:
    """Writes the tokens of the `count` kept pools, and then those of the incomplete pool."""
    for token in range(POOL):
        tl.store(chosen + place * POOL + token, pool * POOL + token, kept)
    tokens = tl.arange(0, POOL)
    tl.store(chosen + count * POOL + tokens, tail + tokens, tokens < tail_length)
    tl.store(last, count * POOL + tail_length - 1)


@Kernel
def _keep_best(
    best: Values,
    best_stride: Size,
    best_pools: Values,
    scores: Values,
    scores_stride: Size,
    pools: Values,
    chosen: Indices,
    chosen_stride: Count,
    lasts: Indices,
    lasts_stride: Count,
    candidates: Indices,
    candidates_stride: Count,
    positions: Indices,
    live: Indices,
    first_row: Count,
    capacity: Count,
    budget: Count,
    level: Count,
    POOL: constexpr,
    SPAN: constexpr,
) -> None:
    """Keeps the `budget` best of one span of a row's scores, at this level.

    The level with a single span is the last. It writes the selection to `chosen` and `lasts`.
    Earlier levels write scores and pool indices to `best` and `best_pools`.
    """
    item = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1)
    if first_row + item >= tl.load(live):
        return
    row = first_row + item
    seen = tl.maximum(tl.minimum(tl.load(positions + row) + 1, capacity * POOL), 0)
    count = seen // POOL
    for _ in range(level):
        count = count // SPAN * budget + tl.minimum(count % SPAN, budget)
    if (span > 0) & (span * SPAN >= count):
        return
    index = span * SPAN + tl.arange(0, SPAN)
    score = tl.load(scores + item * scores_stride + index, index < count, other=0.0)
    rank_keys = rank_key(score, index, index < count)
    kept = rank_keys >= lowest_kept(rank_keys, budget)
    place = tl.cumsum(kept.to(tl.int32), 0) - 1
    earlier = tl.load(pools + item * scores_stride + index, kept & (level > 0))
    pool = tl.where(level > 0, earlier, index)
    if tl.num_programs(1) > 1:
        tl.store(best + item * best_stride + span * budget + place, score, kept)
        tl.store(best_pools + item * best_stride + span * budget + place, pool, kept)
    else:
        count = tl.minimum(count, budget)
        _write_selection(
            chosen=chosen + row * chosen_stride,
            last=lasts + row * lasts_stride,
            pool=pool,
            place=place,
            kept=kept,
            count=count,
            tail=seen // POOL * POOL,
            tail_length=seen % POOL,
            POOL=POOL,
        )
        if candidates is not None:
            row_candidates = candidates + row * candidates_stride
            tl.store(row_candidates + place, score, kept)
            tl.store(row_candidates + budget + place, pool.to(tl.float32), kept)
            unused = (index >= count) & (index < budget)
            tl.store(row_candidates + index, -1.0, unused)
            tl.store(row_candidates + budget + index, -1.0, unused)


@Kernel
def _narrow(
    chosen: Indices,
    chosen_stride: Count,
    lasts: Indices,
    lasts_stride: Count,
    candidates: Indices,
    candidates_stride: Count,
    live: Indices,
    budget: Count,
    ranks: Count,
    rank: Count,
    POOL: constexpr,
    CANDIDATES: constexpr,
) -> None:
    """Rewrites one row's selection, with only its pools that are among the best of all ranks."""
    row = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, CANDIDATES)
    if row >= tl.load(live):
        return
    owner = index // budget
    candidates += row * candidates_stride + owner * 2 * budget + index % budget
    pool = tl.load(candidates + budget, owner < ranks, other=-1.0).to(tl.int32)
    PER_PAGE: constexpr = PAGE // POOL
    order = (pool // PER_PAGE * ranks + owner) * PER_PAGE + pool % PER_PAGE
    rank_keys = rank_key(tl.load(candidates, owner < ranks), order, pool >= 0)
    kept = (rank_keys >= lowest_kept(rank_keys, budget)) & (owner == rank)
    chosen += row * chosen_stride
    length = tl.load(lasts + row * lasts_stride) + 1
    length = tl.maximum(tl.minimum(length, budget * POOL + POOL - 1), 0)
    tail = tl.load(chosen + length // POOL * POOL, length % POOL > 0)
    tl.debug_barrier()
    ones = kept.to(tl.int32)
    _write_selection(
        chosen=chosen,
        last=lasts + row * lasts_stride,
        pool=pool,
        place=tl.cumsum(ones, 0) - 1,
        kept=kept,
        count=tl.sum(ones),
        tail=tail,
        tail_length=length % POOL,
        POOL=POOL,
    )


class Indexer(DeviceOps):
    def select_tokens(
        self,
        out: Selection,
        queries: Tensor,
        weights: Tensor | None,
        cache: CachedRows,
        batch: Batch,
        candidates: Tensor | None = None,
    ) -> None:
        rows = len(queries)
        dim = cache.values.shape[1]
        heads = queries.shape[1] // dim
        pages = batch.page_table.shape[1]
        capacity = pages * PAGE_TOKENS // cache.pool
        budget = out.positions.shape[1] // cache.pool
        span = max(SPAN, 2 * next_power_of_2(budget))
        block = next_power_of_2(dim, 16)
        self._check_width("indexer's heads", dim, max_bytes=1024)
        keys = self._rows_that_fit(block, 128)
        wave = max(1, SCORE_BYTES // (4 * capacity))
        parts = min(cdiv(capacity, 4 * keys), 4 * self._splits(next_power_of_2(rows), capacity))
        for first_row in range(0, rows, wave):
            count = min(wave, rows - first_row)
            allocate = self.device.scratch()
            scores = allocate(count, padded(capacity))
            self._launch(
                _score_pools,
                (count, parts),
                scores=scores,
                queries=queries,
                weights=weights,
                **row_cache_arguments(cache),
                positions=batch.positions,
                table=batch.page_table,
                table_width=pages,
                **sequence_arguments(self.device, batch),
                first_row=first_row,
                POOL=cache.pool,
                HEADS=heads,
                DIM=dim,
                OPERAND=self._operand,
                LINES=next_power_of_2(heads, 16),
                BLOCK=block,
                KEYS=keys,
                stages=self.device.hardware.stages,
            )
            pools = scores.view(torch.int32)  # the first level does not read these
            spans = 0
            level = 0
            while spans != 1:
                spans = cdiv(scores.shape[1], span)
                best = allocate(count, padded(spans * budget))
                best_pools = allocate(*best.shape, dtype=torch.int32)
                self._launch(
                    _keep_best,
                    (count, spans),
                    best=best,
                    best_pools=best_pools,
                    scores=scores,
                    pools=pools,
                    chosen=out.positions,
                    lasts=out.lasts,
                    candidates=candidates,
                    positions=batch.positions,
                    live=self.device.live,
                    first_row=first_row,
                    capacity=capacity,
                    budget=budget,
                    level=level,
                    POOL=cache.pool,
                    SPAN=span,
                    warps=16,
                )
                scores = best
                pools = best_pools
                level = level + 1

    def narrow_selection(self, own: Selection, candidates: Tensor, pool: int, rank: int) -> None:
        budget = own.positions.shape[1] // pool
        num_candidates = candidates.shape[1] // 2
        self._launch(
            _narrow,
            (len(candidates),),
            chosen=own.positions,
            lasts=own.lasts,
            candidates=candidates,
            live=self.device.live,
            budget=budget,
            ranks=num_candidates // budget,
            rank=rank,
            POOL=pool,
            CANDIDATES=next_power_of_2(num_candidates),
            warps=4 if num_candidates <= 2048 else 16,  # every candidate is held in a register
        )

"""Attention over the paged KV cache, dense and sparse.

A "line" is one query: a pair of a row and a query head. A long context is split among programs, as
in FlashDecoding, and `_merge` joins their results by log-sum-exp. Each key's page is looked up on
its own, so a tile of keys may span any number of pages.

In the kernels, DIM is the head size and BLOCK is DIM rounded up to a power of two. A program takes
LINES queries, and KEYS keys at a time.
"""

from __future__ import annotations

from typing import Any

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import CAUSAL, AttentionOptions, Batch, Selection
from stoker.ops.torch import CachedHeads, CachedRows
from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.mixers.caches import (
    kv_cache_arguments,
    load_rows,
    load_values,
    row_cache_arguments,
)
from stoker.ops.triton.mixers.softmax import (
    online_softmax_step,
    sliced_scores,
    split_buffers,
    split_range,
    store_split,
)
from stoker.ops.triton.numbers import INFINITY, soft_capped
from stoker.ops.triton.ragged import (
    PAGE,
    find_by_row,
    find_by_sequence,
    find_by_tile,
    locate,
    max_sequences,
    sequence_arguments,
)

MAX_SPLITS = 64
MAX_HEAD_DIM = 512
# A graph cannot know how many of its decodes have long contexts. So they are split finely enough
# that this many would fill the GPU.
LONG_DECODES = 8
MERGED = tl.constexpr(16)  # parts that `_merge` loads at a time
LOWEST = tl.constexpr(-1e30)  # in place of -inf as a running maximum, so that no inf - inf arises
# The sequence arguments with which `_merge` takes every row, whatever its sequence.
EVERY_SEQUENCE = {"starts": None, "sequences": 0, "live": None, "rows": 0}


@inline
def _cached_before(position: tensor, rank: tensor, RANKS: constexpr) -> tensor:
    """Returns how many of the tokens before a position are in this rank's cache."""
    count = position
    if RANKS > 1:
        in_last_page = tl.minimum(tl.maximum(position % (RANKS * PAGE) - rank * PAGE, 0), PAGE)
        count = position // (RANKS * PAGE) * PAGE + in_last_page
    return count


@Kernel
def _attend(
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
    positions: Indices,
    table: Indices,
    table_stride: Count,
    table_width: Count,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    scale: Real,
    window: Count,
    look_ahead: Indices,
    sinks: Indices,
    soft_cap: Real,
    rank: Count,
    RANKS: constexpr,
    GROUP: constexpr,
    DIM: constexpr,
    PITCH: constexpr,
    VALUE_DIM: constexpr,
    VALUE_PITCH: constexpr,
    OPERAND: constexpr,
    DECODE: constexpr,
    BLOCK: constexpr,
    VALUE_BLOCK: constexpr,
    LINES: constexpr,
    KEYS: constexpr,
    SLICES: constexpr,
) -> None:
    """Computes LINES queries that share a KV head, over one split of their context.

    The grid is (tiles of lines, KV heads, splits). With DECODE it handles the sequences that have
    one row in this step, and otherwise the longer ones. GROUP is the number of query heads for each
    KV head, and PITCH is the cache's stride between heads. The arguments from `window` to RANKS are
    `AttentionOptions`, and one that is None is compiled away.
    """
    item = tl.program_id(0)
    key_head = tl.program_id(1)
    if DECODE:
        TILES: constexpr = (GROUP + LINES - 1) // LINES
        sequence, first, length = find_by_sequence(starts, sequences, live, rows, item // TILES)
        place = item % TILES
        has_work = length == 1
    else:
        sequence, first, length, place = find_by_tile(
            starts, sequences, live, rows, item, LINES=GROUP, TILE=LINES
        )
        has_work = length > 1
    if not has_work:
        return
    line = place * LINES + tl.arange(0, LINES)
    column = tl.arange(0, BLOCK)[None, :]
    row = first + line // GROUP
    head = key_head * GROUP + line % GROUP
    wanted = line < length * GROUP
    position = tl.load(positions + row, wanted, other=-1)
    last = position
    if look_ahead is not None:
        chunk_last = tl.load(positions + first + length - 1)
        ahead = tl.load(look_ahead + row, wanted, other=-1)
        last = tl.maximum(position, tl.minimum(ahead, chunk_last))
    # From here on, tokens are counted among those in this rank's cache.
    last = _cached_before(last + 1, rank, RANKS) - 1
    if window is None:
        begin, end = split_range(tl.max(last) + 1, KEYS)
    else:
        earliest = _cached_before(tl.maximum(position + 1 - window, 0), rank, RANKS)
        skipped = tl.min(tl.where(wanted, earliest, tl.max(earliest)))
        begin, end = split_range(tl.max(last) + 1 - skipped, KEYS)
        begin += skipped
        end += skipped
    queries += (row * queries_stride + head * DIM)[:, None] + column
    query = tl.load(queries, wanted[:, None] & (column < DIM), other=0.0).to(OPERAND)
    best = tl.full((LINES,), LOWEST, tl.float32)
    total = tl.full((LINES,), 0, tl.float32)
    if sinks is not None:  # The first split takes the sink, as a key without a value.
        is_first = tl.program_id(2) == 0
        best = tl.where(is_first, tl.maximum(tl.load(sinks + head), LOWEST), best)
        total = tl.where(is_first, total + 1, total)
    value_column = tl.arange(0, VALUE_BLOCK)[None, :]
    result = tl.full((LINES, VALUE_BLOCK), 0, tl.float32)
    table += sequence * table_stride
    for start in range(begin, end, KEYS):
        index = start + tl.arange(0, KEYS)
        slot, found = locate(
            pages=table,
            width=table_width,
            num_slots=num_slots,
            indices=index,
            wanted=index < end,
            POOL=1,
        )
        at = cache + (slot * cache_stride + key_head * PITCH)[:, None] + column
        inside = found[:, None] & (column < DIM)
        scores = sliced_scores(query, load_values(at, inside, OPERAND), SLICES) * scale
        if soft_cap is not None:
            scores = soft_capped(scores, soft_cap)
        is_visible = index[None, :] <= last[:, None]
        if window is not None:
            is_visible &= index[None, :] >= earliest[:, None]
        scores = tl.where(is_visible, scores, -INFINITY)
        at = cached_values + (slot * cache_stride + key_head * VALUE_PITCH)[:, None] + value_column
        values = load_values(at, found[:, None] & (value_column < VALUE_DIM), OPERAND)
        best, total, result = online_softmax_step(scores, values, best, total, result)
    if DECODE:  # parts are kept by sequence, since a step may have far more rows
        row = tl.where(tl.num_programs(2) > 1, sequence, row)
    heads = tl.num_programs(1) * GROUP
    store_split(
        out=out,
        out_stride=out_stride,
        log_sums=log_sums,
        log_sums_stride=log_sums_stride,
        row=row,
        head=head,
        heads=heads,
        wanted=wanted,
        best=best,
        total=total,
        result=result,
        DIM=VALUE_DIM,
    )


@Kernel
def _attend_sparsely(
    out: Values,
    out_stride: Size,
    log_sums: Indices,
    log_sums_stride: Count,
    queries: Values,
    queries_stride: Size,
    cache: Values,
    cache_stride: Size,
    scales: Indices,
    scales_stride: Count,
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
    heads: Count,
    scale: Real,
    POOL: constexpr,
    DIM: constexpr,
    OPERAND: constexpr,
    BLOCK: constexpr,
    LINES: constexpr,
    KEYS: constexpr,
    SLICES: constexpr,
) -> None:
    """Computes LINES heads of one row, over one split of the tokens in its `chosen`.

    The cached latents are both the keys and the values.
    """
    sequence, _, length, _ = find_by_row(starts, sequences, live, rows, tl.program_id(0))
    if length == 0:
        return
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * LINES + tl.arange(0, LINES)
    column = tl.arange(0, BLOCK)[None, :]
    queries += row * queries_stride + head[:, None] * DIM + column
    query = tl.load(queries, (head[:, None] < heads) & (column < DIM), other=0.0).to(OPERAND)
    best = tl.full((LINES,), LOWEST, tl.float32)
    total = tl.full((LINES,), 0, tl.float32)
    result = tl.full((LINES, BLOCK), 0, tl.float32)
    table += sequence * table_stride
    begin, end = split_range(
        tl.minimum(tl.load(lasts + row * lasts_stride) + 1, max_selected), KEYS
    )
    for start in range(begin, end, KEYS):
        index = start + tl.arange(0, KEYS)
        position = tl.load(chosen + row * chosen_stride + index, index < end, other=-1)
        place, found = locate(
            pages=table,
            width=table_width,
            num_slots=num_slots,
            indices=position,
            wanted=index < end,
            POOL=POOL,
        )
        latents = load_rows(
            cache=cache,
            stride=cache_stride,
            scales=scales,
            scales_stride=scales_stride,
            place=place,
            found=found,
            WIDTH=DIM,
            BLOCK=BLOCK,
            OPERAND=OPERAND,
        )
        scores = tl.where(found[None, :], sliced_scores(query, latents, SLICES) * scale, -INFINITY)
        best, total, result = online_softmax_step(scores, latents, best, total, result)
    store_split(
        out=out,
        out_stride=out_stride,
        log_sums=log_sums,
        log_sums_stride=log_sums_stride,
        row=row,
        head=head,
        heads=heads,
        wanted=head < heads,
        best=best,
        total=total,
        result=result,
        DIM=DIM,
    )


@Kernel
def _merge(
    out: Values,
    out_stride: Size,
    merged: Indices,
    merged_stride: Count,
    parts: Values,
    parts_stride: Size,
    log_sums: Indices,
    log_sums_stride: Count,
    first: Count,
    num_held: Count,
    count: Count,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    decode: Count,
    DIM: constexpr,
    BLOCK: constexpr,
) -> None:
    """Sums one line's `num_held` parts from `first` on, each by its softmax share among `count`.

    With `starts`, it merges only the rows that `_attend` handled with this value of `decode`.
    `merged` receives the total log-sum-exp, unless it is None.
    """
    item = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    row = item
    if starts is not None:
        if decode != 0:
            # This is not called `_`, because Triton needs a name to have one type in both branches.
            _sequence, row, length = find_by_sequence(
                starts, sequences, live, rows, tl.program_id(0)
            )
        else:
            _, _, length, _ = find_by_row(starts, sequences, live, rows, tl.program_id(0))
        if tl.minimum(length, 2) != 2 - decode:  # a decode has one row, and a prefill has more
            return
    log_sums += item * log_sums_stride + head
    best = tl.full((), LOWEST, tl.float32)
    total = tl.full((), 0, tl.float32)
    for start in range(0, count, 4 * MERGED):
        each = start + tl.arange(0, 4 * MERGED)
        logs = tl.load(log_sums + each * heads, each < count, other=-INFINITY)
        top = tl.maximum(best, tl.max(logs))
        total = total * tl.exp(best - top) + tl.sum(tl.exp(logs - top))
        best = top
    column = tl.arange(0, BLOCK)[None, :]
    result = tl.full((MERGED, BLOCK), 0, tl.float32)
    for start in range(0, num_held, MERGED):
        part = start + tl.arange(0, MERGED)[:, None]
        log = tl.load(log_sums + (first + part) * heads, part < num_held, other=-INFINITY)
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
        cache: CachedHeads,
        batch: Batch,
        scale: float,
        log_sums: Tensor | None = None,
        options: AttentionOptions = CAUSAL,
    ) -> None:
        rows, width = queries.shape
        key_heads, dim = cache.keys.shape[1:]
        value_dim = cache.values.shape[2]
        group = width // dim // key_heads
        block = next_power_of_2(dim, 16)
        sequences = max_sequences(batch)
        ragged = sequence_arguments(self.device, batch)
        allocate = self.device.scratch()
        self._check_width(
            "attention heads", max(dim, value_dim), MAX_HEAD_DIM * self._stored.itemsize
        )
        value_block = next_power_of_2(value_dim, 16)
        widest = max(block, value_block)
        keys = self._rows_that_fit(widest, 64)
        # On AMD's GPUs, whole operands of the widest heads would not fit the registers.
        sliced = block > 256 and self.device.hardware.target.backend == "hip"
        max_splits = MAX_SPLITS
        if options.window:  # A split takes at least two tiles of keys.
            max_splits = min(MAX_SPLITS, cdiv(options.window, 2 * keys * options.num_ranks))
        # Decodes get a launch of their own, so that a long context is split even beside a prefill.
        # A step of one row can hold no prefill.
        for decode in (True, False)[:rows]:
            if decode:
                lines = 16
                items = sequences
                tiles = sequences * cdiv(group, lines)
                busy_tiles = min(next_power_of_2(sequences), LONG_DECODES) * cdiv(group, lines)
            else:
                lines = self._rows_that_fit(widest // 2, 64)
                items = rows
                tiles = rows * group // lines + sequences
                busy_tiles = cdiv(next_power_of_2(rows) * group, lines)
            warps = 8 if sliced or lines * widest > 8192 else 4
            splits = self._splits(busy_tiles * key_heads, max_splits)
            parts, part_log_sums = split_buffers(
                allocate, out, log_sums, items=items, splits=splits, dim=value_dim
            )
            self._launch(
                _attend,
                (tiles, key_heads, splits),
                out=parts,
                log_sums=part_log_sums,
                queries=queries,
                **kv_cache_arguments(cache),
                positions=batch.positions,
                table=batch.page_table,
                table_width=batch.page_table.shape[1],
                **ragged,
                scale=scale,
                window=options.window,
                look_ahead=options.look_ahead,
                sinks=options.sinks,
                soft_cap=options.soft_cap,
                rank=options.rank,
                RANKS=options.num_ranks,
                GROUP=group,
                OPERAND=self._operand,
                DECODE=decode,
                BLOCK=block,
                VALUE_BLOCK=value_block,
                LINES=lines,
                KEYS=keys,
                SLICES=warps if sliced else 1,
                warps=warps,
                stages=self.device.hardware.stages,
            )
            if splits > 1:
                self._merge(
                    out,
                    parts,
                    part_log_sums,
                    dim=value_dim,
                    merged=log_sums,
                    ragged=ragged,
                    decode=decode,
                )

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
        rows, width = queries.shape
        dim = cache.values.shape[1]
        max_selected = selection.positions.shape[1]
        heads = width // dim
        block = next_power_of_2(dim, 16)
        self._check_width("latents", dim, max_bytes=2048)
        # At a width of 512, 32 lines would spill registers. With only 16 keys, warps repeat each
        # other's work unless they slice the width. AMD's GPUs must do that, because whole operands
        # would fill all their registers.
        sliced = block > 256 and self.device.hardware.target.backend == "hip"
        lines = 16
        keys = 16 if sliced else self._rows_that_fit(block // 2, 32)
        tiles = cdiv(heads, lines)
        warps = 8 if lines * block > 4096 else 4
        max_splits = min(MAX_SPLITS, cdiv(max_selected, 2 * keys))
        splits = self._splits(next_power_of_2(rows) * tiles, max_splits)
        parts, part_log_sums = split_buffers(
            self.device.scratch(), out, log_sums, items=rows, splits=splits, dim=dim
        )
        self._launch(
            _attend_sparsely,
            (rows, tiles, splits),
            out=parts,
            log_sums=part_log_sums,
            queries=queries,
            **row_cache_arguments(cache),
            chosen=selection.positions,
            max_selected=max_selected,
            lasts=selection.lasts,
            table=batch.page_table,
            table_width=batch.page_table.shape[1],
            **sequence_arguments(self.device, batch),
            heads=heads,
            scale=scale,
            POOL=cache.pool,
            DIM=dim,
            OPERAND=self._operand,
            BLOCK=block,
            LINES=lines,
            KEYS=keys,
            SLICES=warps if sliced else 1,
            warps=warps,
            stages=2,
        )
        if splits > 1:
            self._merge(out, parts, part_log_sums, dim=dim, merged=log_sums)

    def merge_attention(
        self, out: Tensor, parts: Tensor, log_sums: Tensor, heads: int, first: int = 0
    ) -> None:
        self._merge(out, parts, log_sums, dim=out.shape[1] // heads, first=first)

    def _merge(
        self,
        out: Tensor,
        parts: Tensor,
        log_sums: Any,
        *,
        dim: int,
        merged: Tensor | None = None,
        first: int = 0,
        ragged: dict[str, Any] = EVERY_SEQUENCE,
        decode: bool = False,
    ) -> None:
        heads = out.shape[1] // dim
        self._launch(
            _merge,
            (len(parts), heads),
            out=out,
            merged=merged,
            parts=parts,
            log_sums=log_sums,
            first=first,
            num_held=parts.shape[1] // out.shape[1],
            count=log_sums.shape[1] // heads,
            **ragged,
            decode=int(decode),
            DIM=dim,
            BLOCK=next_power_of_2(dim),
        )

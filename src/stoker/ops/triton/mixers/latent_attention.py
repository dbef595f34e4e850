"""Multi-head latent attention (MLA) with RoPE, dense or sparse, in its absorbed form.

A "line" is one query: a pair of a row and a head. A program takes LINES of them, and loads each
tile of KEYS latents once, for both of its products and all of its lines. A long context is split
among programs, as in `attention.py`.

In the kernel, DIM is the width of a latent and BLOCK is DIM rounded up to a power of two. ROTARY
and ROTARY_BLOCK are the same for a rotary key.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import Batch, Selection
from stoker.ops.torch import CachedRows
from stoker.ops.triton.base import cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.mixers.attention import (
    EVERY_SEQUENCE,
    LONG_DECODES,
    LOWEST,
    MAX_SPLITS,
    Attention,
)
from stoker.ops.triton.mixers.caches import load_rows, row_cache_arguments
from stoker.ops.triton.mixers.softmax import (
    online_softmax_step,
    sliced_scores,
    split_buffers,
    split_range,
    store_split,
)
from stoker.ops.triton.numbers import INFINITY, dot
from stoker.ops.triton.ragged import (
    find_by_row,
    find_by_sequence,
    find_by_tile,
    locate,
    max_sequences,
    sequence_arguments,
)

# A split's result is as wide as all the heads' latents. So steps with many sequences, which fill
# the GPU anyway, get only as many splits as fit in this much memory.
SPLIT_BYTES = 128 << 20


@inline
def _load_lines(
    x: tensor, head: tensor, wanted: tensor, WIDTH: constexpr, BLOCK: constexpr, OPERAND: constexpr
) -> tensor:
    """Loads each line's head as [lines, BLOCK]. `x` points to each line's row."""
    column = tl.arange(0, BLOCK)[None, :]
    inside = wanted[:, None] & (column < WIDTH)
    return tl.load((x + head * WIDTH)[:, None] + column, inside, other=0.0).to(OPERAND)


@Kernel
def _attend_to_latents(
    out: Values,
    out_stride: Size,
    log_sums: Indices,
    log_sums_stride: Count,
    queries: Values,
    queries_stride: Size,
    rotary_queries: Values,
    rotary_queries_stride: Size,
    cache: Values,
    cache_stride: Size,
    scales: Indices,
    scales_stride: Count,
    rotary_cache: Values,
    rotary_cache_stride: Size,
    num_slots: Count,
    chosen: Indices,
    chosen_stride: Count,
    max_context: Count,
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
    HEADS: constexpr,
    DIM: constexpr,
    ROTARY: constexpr,
    OPERAND: constexpr,
    PREFILL: constexpr,
    BLOCK: constexpr,
    ROTARY_BLOCK: constexpr,
    LINES: constexpr,
    KEYS: constexpr,
    SLICES: constexpr,
) -> None:
    """Computes LINES lines over one split of their context. The grid is (tiles, 1, splits).

    With `chosen`, a tile is some heads of any one row, whose context is its selection. Otherwise it
    is some heads of a sequence that has one row in this step, or with PREFILL some lines of a
    longer one. The tiles of one row are neighbours in the grid, so they share its latents in L2.
    """
    item = tl.program_id(0)
    TILES: constexpr = (HEADS + LINES - 1) // LINES
    if PREFILL:
        sequence, first, length, place = find_by_tile(
            starts, sequences, live, rows, item, LINES=HEADS, TILE=LINES
        )
        num_lines = tl.where(length > 1, length * HEADS, 0)
    elif chosen is None:
        sequence, first, length = find_by_sequence(starts, sequences, live, rows, item // TILES)
        place = item % TILES
        num_lines = tl.where(length == 1, HEADS, 0)
    else:
        sequence, first, length, offset = find_by_row(starts, sequences, live, rows, item // TILES)
        first += offset
        place = item % TILES
        num_lines = tl.where(length > 0, HEADS, 0)
    if num_lines == 0:
        return
    line = place * LINES + tl.arange(0, LINES)
    row = first + line // HEADS
    head = line % HEADS
    wanted = line < num_lines
    last = tl.minimum(tl.load(lasts + row * lasts_stride, wanted, other=-1), max_context - 1)
    query = _load_lines(queries + row * queries_stride, head, wanted, DIM, BLOCK, OPERAND)
    rotary_queries += row * rotary_queries_stride
    rotary_query = _load_lines(rotary_queries, head, wanted, ROTARY, ROTARY_BLOCK, OPERAND)
    best = tl.full((LINES,), LOWEST, tl.float32)
    total = tl.full((LINES,), 0, tl.float32)
    result = tl.full((LINES, BLOCK), 0, tl.float32)
    table += sequence * table_stride
    begin, split_end = split_range(tl.max(last) + 1, KEYS)
    end = split_end
    if PREFILL:
        # The tiles of keys that every line sees come first, and then those that need a causal mask.
        common = tl.min(tl.where(wanted, last + 1, max_context)) // KEYS * KEYS
        end = tl.minimum(tl.maximum(common, begin), split_end)
    for IS_CAUSAL in tl.static_range(2 if PREFILL else 1):
        if IS_CAUSAL:
            begin = tl.maximum(begin, end)
            end = split_end
        for start in range(begin, end, KEYS):
            index = start + tl.arange(0, KEYS)
            position = index
            if chosen is not None:
                position = tl.load(chosen + first * chosen_stride + index, index < end, other=-1)
            slot, found = locate(
                pages=table,
                width=table_width,
                num_slots=num_slots,
                indices=position,
                wanted=index < end,
                POOL=1,
            )
            latents = load_rows(
                cache=cache,
                stride=cache_stride,
                scales=scales,
                scales_stride=scales_stride,
                place=slot,
                found=found,
                WIDTH=DIM,
                BLOCK=BLOCK,
                OPERAND=OPERAND,
            )
            rotary_keys = load_rows(
                cache=rotary_cache,
                stride=rotary_cache_stride,
                scales=None,
                scales_stride=0,
                place=slot,
                found=found,
                WIDTH=ROTARY,
                BLOCK=ROTARY_BLOCK,
                OPERAND=OPERAND,
            )
            # Scaling each product apart keeps Triton from chaining them (see miscompiles.py).
            scores = sliced_scores(query, latents, SLICES) * scale
            scores += dot(rotary_query, tl.trans(rotary_keys)) * scale
            scores = tl.where(found[None, :], scores, -INFINITY)
            if IS_CAUSAL:
                scores = tl.where(index[None, :] <= last[:, None], scores, -INFINITY)
                # A weight of zero times NaN would spoil the rows before a broken token. The rows
                # that see that token still get NaN from its score.
                values = latents.to(tl.float32)
                latents = tl.where(tl.abs(values) < INFINITY, values, 0.0).to(OPERAND)
            best, total, result = online_softmax_step(scores, latents, best, total, result)
    if not PREFILL and chosen is None:  # parts are kept by sequence, as `_merge` expects of decodes
        row = tl.where(tl.num_programs(2) > 1, sequence, row)
    store_split(
        out=out,
        out_stride=out_stride,
        log_sums=log_sums,
        log_sums_stride=log_sums_stride,
        row=row,
        head=head,
        heads=HEADS,
        wanted=wanted,
        best=best,
        total=total,
        result=result,
        DIM=DIM,
    )


class LatentAttention(Attention):
    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: CachedRows,
        rotary_queries: Tensor,
        rotary_cache: CachedRows,
        batch: Batch,
        scale: float,
        selection: Selection | None = None,
        log_sums: Tensor | None = None,
    ) -> None:
        rows, width = queries.shape
        dim = cache.values.shape[1]
        rotary_dim = rotary_cache.values.shape[1]
        heads = width // dim
        block = next_power_of_2(dim, 16)
        self._check_width("latents", dim, max_bytes=2048)
        self._check_width("rotary keys", rotary_dim, max_bytes=512)
        sequences = max_sequences(batch)
        ragged = sequence_arguments(self.device, batch)
        pages = batch.page_table.shape[1]
        max_context = selection.positions.shape[1] if selection else pages * PAGE_TOKENS
        # AMD's GPUs slice the width among warps, as in `sparse_attention`.
        sliced = block > 256 and self.device.hardware.target.backend == "hip"
        keys = 16 if sliced else self._rows_that_fit(block // 2, 32)
        # At a width of 512, more than 32 lines would spill registers. So would more than 16 with
        # FP8 latents, which are widened in registers.
        is_fp8 = cache.scales is not None
        most_lines = 16 if sliced or is_fp8 else self._rows_that_fit(block // 2, 64)
        allocate = self.device.scratch()
        # Dense decodes get a launch of their own, so that a long context is split even beside a
        # prefill. A step of one row can hold no prefill.
        for is_prefill in (False,) if selection or rows == 1 else (False, True):
            lines = most_lines if is_prefill else min(most_lines, next_power_of_2(heads, 16))
            items = rows if selection or is_prefill else sequences
            if is_prefill:
                tiles = rows * heads // lines + sequences
                busy_tiles = cdiv(next_power_of_2(rows) * heads, lines)
            else:
                tiles = items * cdiv(heads, lines)
                busy_items = next_power_of_2(items if selection else min(items, LONG_DECODES))
                busy_tiles = busy_items * cdiv(heads, lines)
            max_splits = min(MAX_SPLITS, SPLIT_BYTES // (4 * width * next_power_of_2(items)))
            if selection:
                max_splits = min(max_splits, cdiv(max_context, 2 * keys))
            splits = self._splits(busy_tiles, max_splits)
            parts, part_log_sums = split_buffers(
                allocate, out, log_sums, items=items, splits=splits, dim=dim
            )
            warps = 8 if lines * block > 4096 else 4
            self._launch(
                _attend_to_latents,
                (tiles, 1, splits),
                out=parts,
                log_sums=part_log_sums,
                queries=queries,
                rotary_queries=rotary_queries,
                **row_cache_arguments(cache),
                rotary_cache=rotary_cache.values,
                chosen=selection.positions if selection else None,
                max_context=max_context,
                lasts=selection.lasts if selection else batch.positions,
                table=batch.page_table,
                table_width=pages,
                **ragged,
                scale=scale,
                HEADS=heads,
                DIM=dim,
                ROTARY=rotary_dim,
                OPERAND=self._operand,
                PREFILL=is_prefill,
                BLOCK=block,
                ROTARY_BLOCK=next_power_of_2(rotary_dim, 16),
                LINES=lines,
                KEYS=keys,
                SLICES=warps if sliced else 1,
                warps=warps,
                stages=2,
            )
            if splits > 1:
                self._merge(
                    out,
                    parts,
                    part_log_sums,
                    dim=dim,
                    merged=log_sums,
                    ragged=EVERY_SEQUENCE if selection else ragged,
                    decode=not is_prefill,
                )

"""An encoder's attention, which is bidirectional and reads keys and values from activations."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from stoker.ops.triton.base import DeviceOps, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values
from stoker.ops.triton.mixers.attention import LOWEST, MAX_HEAD_DIM
from stoker.ops.triton.mixers.softmax import online_softmax_step
from stoker.ops.triton.numbers import INFINITY, dot
from stoker.ops.triton.ragged import find_by_tile


@Kernel
def _attend_both_ways(
    out: Values,
    out_stride: Size,
    queries: Values,
    queries_stride: Size,
    keys: Values,
    keys_stride: Size,
    values: Values,
    values_stride: Size,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    scale: Real,
    window: Count,
    GROUP: constexpr,
    DIM: constexpr,
    OPERAND: constexpr,
    BLOCK: constexpr,
    LINES: constexpr,
    KEYS: constexpr,
) -> None:
    """Computes one head of LINES consecutive rows of a sequence, KEYS keys at a time.

    The grid is (tiles of rows, query heads). GROUP is the number of query heads for each KV head,
    DIM is the head size, and BLOCK is DIM rounded up to a power of two. `window` may be None.
    """
    _, first, length, place = find_by_tile(
        starts, sequences, live, rows, tl.program_id(0), LINES=1, TILE=LINES
    )
    if length == 0:
        return
    head = tl.program_id(1)
    position = place * LINES + tl.arange(0, LINES)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    wanted = (position < length) & (column < DIM)
    queries += (first + position) * queries_stride + head * DIM + column
    query = tl.load(queries, wanted, other=0.0).to(OPERAND)
    begin = 0
    end = length
    if window is not None:
        begin = tl.maximum(place * LINES - window, 0)
        end = tl.minimum((place + 1) * LINES + window, length)
    best = tl.full((LINES,), LOWEST, tl.float32)
    total = tl.full((LINES,), 0, tl.float32)
    result = tl.full((LINES, BLOCK), 0, tl.float32)
    key_column = head // GROUP * DIM + column
    for start in range(begin, end, KEYS):
        index = start + tl.arange(0, KEYS)
        row = first + index[:, None]
        inside = (index[:, None] < end) & (column < DIM)
        key = tl.load(keys + row * keys_stride + key_column, inside, other=0.0).to(OPERAND)
        value = tl.load(values + row * values_stride + key_column, inside, other=0.0).to(OPERAND)
        scores = tl.where(index[None, :] < end, dot(query, tl.trans(key)) * scale, -INFINITY)
        if window is not None:
            scores = tl.where(tl.abs(index[None, :] - position) <= window, scores, -INFINITY)
        best, total, result = online_softmax_step(scores, value, best, total, result)
    result /= tl.where(total == 0, 1.0, total)[:, None]  # a line past the end may see nothing
    tl.store(out + (first + position) * out_stride + head * DIM + column, result, wanted)


class EncoderAttention(DeviceOps):
    def encoder_attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        query_starts: Tensor,
        head_dim: int,
        scale: float,
        window: int | None = None,
    ) -> None:
        rows, width = queries.shape
        self._check_width("attention heads", head_dim, MAX_HEAD_DIM * self._stored.itemsize)
        block = next_power_of_2(head_dim, 16)
        lines = self._rows_that_fit(block, 64)
        sequences = min(rows, len(query_starts) - 1)
        self._launch(
            _attend_both_ways,
            (rows // lines + sequences, width // head_dim),
            out=out,
            queries=queries,
            keys=keys,
            values=values,
            starts=query_starts,
            sequences=sequences,
            live=self.device.live,
            rows=rows,
            scale=scale,
            window=window,
            GROUP=width // keys.shape[1],
            DIM=head_dim,
            OPERAND=self._operand,
            BLOCK=block,
            LINES=lines,
            # Keys and values are loaded in fp32, and so take twice the room of a cache's.
            KEYS=self._rows_that_fit(2 * block, 64),
            warps=8 if lines * block > 8192 else 4,
            stages=self.device.hardware.stages,
        )

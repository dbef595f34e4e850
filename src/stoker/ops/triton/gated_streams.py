"""A gated residual, whose streams a sublayer reads through a gate for each value.

COUNT is the number of streams. WIDTH is that of one stream, and BLOCK is WIDTH rounded up to a
power of two.
"""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values
from stoker.ops.triton.numbers import sigmoid

COLUMNS = tl.constexpr(512)
SMALLEST_SCORE = tl.constexpr(1e-6)


@Kernel
def _norm_streams(
    out: Values,
    out_stride: Size,
    streams: Values,
    streams_stride: Size,
    weight: Values,
    eps: Real,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """Normalises one stream of one row. The grid is (rows, streams)."""
    row = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, BLOCK)
    column = tl.program_id(1) * WIDTH + place
    x = tl.load(streams + row * streams_stride + column, place < WIDTH, other=0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    x *= tl.load(weight + column, place < WIDTH, other=0.0)
    tl.store(out + row * out_stride + column, x, place < WIDTH)


@Kernel
def _gate_streams(
    out: Values,
    out_stride: Size,
    streams: Values,
    streams_stride: Size,
    gates: Values,
    gates_stride: Size,
    zeros: Values,
    zeros_stride: Size,
    width: Size,
    COUNT: constexpr,
) -> None:
    """Averages some columns of one row's gated streams, and clears them in any `zeros`."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < width
    streams += row * streams_stride + column
    gates += row * gates_stride + column
    total = tl.full((COLUMNS,), 0, tl.float32)
    for stream in tl.static_range(COUNT):
        gate = sigmoid(tl.load(gates + stream * width, inside, other=0.0))
        total += gate * tl.load(streams + stream * width, inside, other=0.0)
    tl.store(out + row * out_stride + column, total / COUNT, inside)
    if zeros is not None:
        tl.store(zeros + row * zeros_stride + column, 0.0, inside)


@Kernel
def _add_to_streams(
    streams: Values,
    streams_stride: Size,
    y: Values,
    y_stride: Size,
    logits: Indices,
    logits_stride: Count,
    width: Size,
) -> None:
    """Adds to some columns of one stream. The grid is (rows, tiles of columns, streams)."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stream = tl.program_id(2)
    inside = column < width
    weight = 2 * sigmoid(tl.load(logits + row * logits_stride + stream))
    added = weight * tl.load(y + row * y_stride + column, inside, other=0.0)
    streams += row * streams_stride + stream * width + column
    tl.store(streams, tl.load(streams, inside, other=0.0) + added, inside)


@Kernel
def _match_streams(
    queries: Values,
    queries_stride: Size,
    keys: Values,
    keys_stride: Size,
    values: Values,
    values_stride: Size,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """Replaces one stream's query with the weighed values. The grid is (rows, streams)."""
    row = tl.program_id(0).to(tl.int64)
    place = tl.arange(0, BLOCK)
    inside = place < WIDTH
    column = tl.program_id(1) * WIDTH + place
    queries += row * queries_stride + column
    key = tl.load(keys + row * keys_stride + column, inside, other=0.0)
    score = tl.sum(tl.load(queries, inside, other=0.0) * key) * WIDTH**-0.5
    size = tl.abs(score)
    root = tl.sqrt(tl.where(size < SMALLEST_SCORE, SMALLEST_SCORE, size))  # This keeps a NaN.
    weight = sigmoid(tl.where(score == 0, 0.0, tl.where(score < 0, -root, root)))
    value = tl.load(values + row * values_stride + place, inside, other=0.0)
    tl.store(queries, weight * value, inside)


class GatedStreams(DeviceOps):
    def norm_streams(
        self, out: Tensor, streams: Tensor, weight: Tensor, count: int, eps: float
    ) -> None:
        width = streams.shape[1] // count
        self._launch(
            _norm_streams,
            (len(streams), count),
            out=out,
            streams=streams,
            weight=weight,
            eps=eps,
            WIDTH=width,
            BLOCK=next_power_of_2(width),
            warps=8,
        )

    def gate_streams(
        self, out: Tensor, streams: Tensor, gates: Tensor, zeros: Tensor | None = None
    ) -> None:
        rows, width = out.shape
        self._launch(
            _gate_streams,
            (rows, cdiv(width, COLUMNS.value)),
            out=out,
            streams=streams,
            gates=gates,
            zeros=zeros,
            width=width,
            COUNT=streams.shape[1] // width,
        )

    def add_to_streams(self, streams: Tensor, y: Tensor, logits: Tensor) -> None:
        rows, width = y.shape
        self._launch(
            _add_to_streams,
            (rows, cdiv(width, COLUMNS.value), logits.shape[1]),
            streams=streams,
            y=y,
            logits=logits,
            width=width,
        )

    def match_streams(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        rows, width = values.shape
        self._launch(
            _match_streams,
            (rows, queries.shape[1] // width),
            queries=queries,
            keys=keys,
            values=values,
            WIDTH=width,
            BLOCK=next_power_of_2(width),
            warps=8,
        )

"""Hyper-connections (mHC), in which the residual is several streams side by side.

A sublayer reads a weighted sum of the streams, and its output is added back to a mixture of them.
COUNT is the number of streams, and SIDE is that number rounded up to a power of two.
"""

from __future__ import annotations

import math

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import StreamMixing
from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import INFINITY, sigmoid

COLUMNS = tl.constexpr(1024)


@inline
def _weigh(
    mix: tensor,
    base: tensor,
    scales: tensor,
    norm: tensor,
    eps: tensor,
    rounds: tensor,
    COUNT: constexpr,
    SIDE: constexpr,
) -> tensor:
    """Turns one row of `mix` into coefficients, and returns those for reading."""
    i = tl.arange(0, SIDE)[:, None]
    j = tl.arange(0, SIDE)[None, :]
    at = 2 * COUNT + i * COUNT + j
    inside = (i < COUNT) & (j < COUNT)
    read = tl.load(mix + i, i < COUNT) * norm * tl.load(scales) + tl.load(base + i, i < COUNT)
    write = tl.load(mix + COUNT + i, i < COUNT) * norm * tl.load(scales + 1)
    write += tl.load(base + COUNT + i, i < COUNT)
    square = tl.load(mix + at, inside) * norm * tl.load(scales + 2) + tl.load(base + at, inside)
    square = tl.where(inside, square, -INFINITY)
    square = tl.exp(square - tl.max(square, 1)[:, None])
    square = tl.where(inside, square / tl.sum(square, 1)[:, None] + eps, 0.0)
    floor = tl.maximum(eps, 1e-30)  # the padding's sums are zero
    square /= tl.sum(square, 0)[None, :] + floor
    for _ in range(1, rounds):
        square /= tl.sum(square, 1)[:, None] + floor
        square /= tl.sum(square, 0)[None, :] + floor
    read = tl.where(i < COUNT, sigmoid(read) + eps, 0.0)
    tl.debug_barrier()
    tl.store(mix + i, read, i < COUNT)
    tl.store(mix + COUNT + i, 2 * sigmoid(write), i < COUNT)
    tl.store(mix + at, square, inside)
    return read


@Kernel
def _enter_streams(
    out: Values,
    out_stride: Size,
    zeros: Values,
    zeros_stride: Size,
    streams: Values,
    streams_stride: Size,
    mix: Indices,
    mix_stride: Count,
    width: Size,
    base: Indices,
    scales: Indices,
    norm_eps: Real,
    eps: Real,
    rounds: Count,
    COUNT: constexpr,
    SIDE: constexpr,
) -> None:
    """Handles one row, with each of three steps only if its argument is not None.

    It computes the coefficients if there is a `base`, sums the streams into `out`, and clears
    `zeros`.
    """
    row = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, SIDE)[:, None]
    streams += row * streams_stride + stream * width
    if base is not None:
        squares = tl.full((SIDE, COLUMNS), 0, tl.float32)
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(streams + column, (stream < COUNT) & (column < width), other=0.0)
            squares += x * x
        norm = tl.rsqrt(tl.sum(squares) / (COUNT * width) + norm_eps)
        read_weights = _weigh(
            mix=mix + row * mix_stride,
            base=base,
            scales=scales,
            norm=norm,
            eps=eps,
            rounds=rounds,
            COUNT=COUNT,
            SIDE=SIDE,
        )
    elif mix is not None:
        read_weights = tl.load(mix + row * mix_stride + stream, stream < COUNT, other=0.0)
    else:
        read_weights = 1 / COUNT
    if out is not None:
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(streams + column, (stream < COUNT) & (column < width), other=0.0)
            tl.store(
                out + row * out_stride + column,
                tl.sum(x * read_weights, 0)[None, :],
                column < width,
            )
            if zeros is not None:
                tl.store(zeros + row * zeros_stride + column, 0.0, column < width)


@Kernel
def _write_streams(
    streams: Values,
    streams_stride: Size,
    y: Values,
    y_stride: Size,
    mix: Indices,
    mix_stride: Count,
    width: Size,
    COUNT: constexpr,
    SIDE: constexpr,
) -> None:
    """Mixes some columns of one row's streams, and adds `y` to each stream."""
    row = tl.program_id(0).to(tl.int64)
    stream = tl.arange(0, SIDE)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    streams += row * streams_stride + column
    mix += row * mix_stride + COUNT + stream
    mixed = tl.load(mix, stream < COUNT) * tl.load(y + row * y_stride + column, column < width)
    for source in tl.static_range(COUNT):
        weight = tl.load(mix + (1 + source) * COUNT, stream < COUNT)
        mixed += weight * tl.load(streams + source * width, column < width)
    tl.debug_barrier()
    tl.store(streams + stream * width, mixed, (stream < COUNT) & (column < width))


class Streams(DeviceOps):
    def weigh_streams(self, mix: Tensor, streams: Tensor, mixing: StreamMixing) -> None:
        self.enter_streams(out=None, zeros=None, mix=mix, streams=streams, mixing=mixing)

    def read_streams(self, out: Tensor, streams: Tensor, mix: Tensor | None = None) -> None:
        no_mixing = StreamMixing(base=None, scales=None, norm_eps=0.0, eps=0.0, rounds=0)
        self.enter_streams(out=out, zeros=None, mix=mix, streams=streams, mixing=no_mixing)

    def enter_streams(
        self,
        out: Tensor | None,
        zeros: Tensor | None,
        mix: Tensor | None,
        streams: Tensor,
        mixing: StreamMixing,
    ) -> None:
        if out is not None:
            count = streams.shape[1] // out.shape[1]
        else:
            assert mix is not None
            count = math.isqrt(mix.shape[1] + 1) - 1
        self._launch(
            _enter_streams,
            (len(streams),),
            out=out,
            zeros=zeros,
            streams=streams,
            mix=mix,
            width=streams.shape[1] // count,
            base=mixing.base,
            scales=mixing.scales,
            norm_eps=mixing.norm_eps,
            eps=mixing.eps,
            rounds=mixing.rounds,
            COUNT=count,
            SIDE=next_power_of_2(count),
            warps=8,
        )

    def write_streams(self, streams: Tensor, y: Tensor, mix: Tensor) -> None:
        rows, width = y.shape
        count = streams.shape[1] // y.shape[1]
        self._launch(
            _write_streams,
            (rows, cdiv(width, COLUMNS.value)),
            streams=streams,
            y=y,
            mix=mix,
            width=width,
            COUNT=count,
            SIDE=next_power_of_2(count),
            warps=8,
        )

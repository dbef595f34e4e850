"""Hyper-connections: a sublayer's way into the residual streams, and its way back."""

from __future__ import annotations

import math

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import StreamMixing
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import INFINITY, sigmoid

COLUMNS = tl.constexpr(1024)


@inline
def _weigh(
    mix: tensor, base: tensor, scales: tensor, norm: tensor, eps: tensor, rounds: tensor,
    COUNT: constexpr, SIDE: constexpr,
) -> tensor:  # fmt: skip
    """Turns one row of `mix` into coefficients, and returns those for reading."""
    i, j = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    at, inside = 2 * COUNT + i * COUNT + j, (i < COUNT) & (j < COUNT)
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
def _enter(
    out: Values, out_stride: Size, zeros: Values, zeros_stride: Size, streams: Values,
    streams_stride: Size, mix: Indices, mix_stride: Count, width: Size, base: Indices,
    scales: Indices, norm_eps: Real, eps: Real, rounds: Count, COUNT: constexpr, SIDE: constexpr,
) -> None:  # fmt: skip
    """One row. It weighs if there is a `base`, reads if there is an `out`, and clears `zeros`."""
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)[:, None]
    streams += row * streams_stride + stream * width
    if base is not None:
        squares = tl.full((SIDE, COLUMNS), 0, tl.float32)
        for low in range(0, width, COLUMNS):
            column = low + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(streams + column, (stream < COUNT) & (column < width), other=0.0)
            squares += x * x
        norm = tl.rsqrt(tl.sum(squares) / (COUNT * width) + norm_eps)
        shares = _weigh(mix + row * mix_stride, base, scales, norm, eps, rounds, COUNT, SIDE)
    elif mix is not None:
        shares = tl.load(mix + row * mix_stride + stream, stream < COUNT, other=0.0)
    else:
        shares = 1 / COUNT
    if out is not None:
        for low in range(0, width, COLUMNS):
            column = low + tl.arange(0, COLUMNS)[None, :]
            x = tl.load(streams + column, (stream < COUNT) & (column < width), other=0.0)
            tl.store(
                out + row * out_stride + column, tl.sum(x * shares, 0)[None, :], column < width
            )
            if zeros is not None:
                tl.store(zeros + row * zeros_stride + column, 0.0, column < width)


@Kernel
def _leave(
    streams: Values, streams_stride: Size, y: Values, y_stride: Size, mix: Indices,
    mix_stride: Count, width: Size, COUNT: constexpr, SIDE: constexpr,
) -> None:  # fmt: skip
    row, stream = tl.program_id(0).to(tl.int64), tl.arange(0, SIDE)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    streams += row * streams_stride + column
    mix += row * mix_stride + COUNT + stream
    mixed = tl.load(mix, stream < COUNT) * tl.load(y + row * y_stride + column, column < width)
    for source in tl.static_range(COUNT):
        share = tl.load(mix + (1 + source) * COUNT, stream < COUNT)
        mixed += share * tl.load(streams + source * width, column < width)
    tl.debug_barrier()
    tl.store(streams + stream * width, mixed, (stream < COUNT) & (column < width))


class Streams(DeviceOps):
    def weigh_streams(self, mix: Tensor, streams: Tensor, mixing: StreamMixing) -> None:
        self.enter_streams(None, None, mix, streams, mixing)

    def read_streams(self, out: Tensor, streams: Tensor, mix: Tensor | None = None) -> None:
        self.enter_streams(out, None, mix, streams, StreamMixing(None, None, 0.0, 0.0, 0))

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
            _enter, (len(streams),), out, zeros, streams, mix, streams.shape[1] // count, *mixing,
            COUNT=count, SIDE=whole_power(count), warps=8,
        )  # fmt: skip

    def write_streams(self, streams: Tensor, y: Tensor, mix: Tensor) -> None:
        (rows, width), count = y.shape, streams.shape[1] // y.shape[1]
        self._launch(
            _leave, (rows, cdiv(width, COLUMNS.value)), streams, y, mix, width, COUNT=count,
            SIDE=whole_power(count), warps=8,
        )  # fmt: skip

"""Writing the paged caches, and reading rows back. Their layouts are the torch twin's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import FP8_SCALED, Batch
from stoker.ops.torch import FP8, CachedRows
from stoker.ops.triton.base import TILE, DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import INFINITY, from_fp8, to_fp8
from stoker.ops.triton.ragged import find, sequences_of, state_of

SCALED = tl.constexpr(FP8_SCALED)


def stored(cache: Tensor) -> Tensor:
    """Kernels take FP8 as bytes."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def rows_of(cache: CachedRows) -> tuple[Any, ...]:
    """Its values, its scales and how many rows it has."""
    return stored(cache.values), cache.scales, len(cache.values)


@inline
def load_values(at: tensor, inside: tensor, OPERAND: constexpr) -> tensor:
    values = tl.load(at, inside, other=0)
    if at.dtype.element_ty == tl.uint8:
        values = tl.where((values & 0x7F) == 0x7F, float("nan"), from_fp8(values))
    return values.to(OPERAND)


@inline
def load_rows(
    cache: tensor, stride: tensor, scales: tensor, scales_stride: tensor, place: tensor,
    found: tensor, WIDTH: constexpr, BLOCK: constexpr, OPERAND: constexpr,
) -> tensor:  # fmt: skip
    """[places, BLOCK], with zeros for what is not found."""
    place, found, column = place[:, None], found[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = cache + place * stride + column, found & (column < WIDTH)
    values = tl.load(at, inside, other=0)
    if scales is not None:
        RUN: constexpr = min(BLOCK, SCALED)
        run = tl.arange(0, BLOCK // RUN)[None, :]
        scale = tl.load(scales + place * scales_stride + run, found & (run * RUN < WIDTH), other=0)
        runs = tl.reshape(from_fp8(values), (place.shape[0], BLOCK // RUN, RUN))
        values = tl.reshape(runs * scale[:, :, None], (place.shape[0], BLOCK))
    return values.to(OPERAND)


@inline
def _store_rows(
    cache: tensor, stride: tensor, scales: tensor, scales_stride: tensor, place: tensor,
    wanted: tensor, x: tensor, WIDTH: constexpr,
) -> None:  # fmt: skip
    """`x` is [places, a power of two], with zeros after WIDTH."""
    BLOCK: constexpr = x.shape[1]
    column = tl.arange(0, BLOCK)[None, :]
    if scales is None:
        x = x.to(cache.dtype.element_ty)
    else:
        RUN: constexpr = min(BLOCK, SCALED)
        runs, run = tl.reshape(x, (x.shape[0], BLOCK // RUN, RUN)), tl.arange(0, BLOCK // RUN)
        least = tl.maximum(tl.max(tl.abs(runs), 2), 1e-4) / 448
        power = (least.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000  # of two, rounded up
        at, inside = scales + place * scales_stride + run[None, :], run[None, :] * RUN < WIDTH
        broken = tl.sum(runs * 0, 2)  # NaN goes in the scale, so that readers need not look for it
        tl.store(at, power.to(tl.float32, bitcast=True) + broken, wanted & inside)
        inverse = (0x7F000000 - power).to(tl.float32, bitcast=True)
        x = to_fp8(tl.reshape(runs * inverse[:, :, None], x.shape))
    tl.store(cache + place * stride + column, x, wanted & (column < WIDTH))


@Kernel
def _write_heads(
    cache: Values, cache_stride: Size, cache_step: Size, places: Count, slots: Indices,
    live: Indices, x: Values, x_stride: Size, values: Values, values_stride: Size, angles: Values,
    angles_stride: Size, query_weight: Values, key_weight: Values, eps: Real, rows: Count,
    query_heads: Count, heads: Count, DIM: constexpr, PITCH: constexpr, PAIRS: constexpr,
    BLOCK: constexpr, UNITS: constexpr,
) -> None:  # fmt: skip
    """Normalises and rotates the heads of `x`. Queries stay there, and keys go to the cache."""
    unit = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[:, None]
    row, head, column = unit // heads, unit % heads, tl.arange(0, BLOCK)[None, :]
    wanted, is_query = row < tl.minimum(rows, tl.load(live)), head < query_heads
    inside = wanted & (column < DIM)
    x += row * x_stride + head * DIM
    y = tl.load(x + column, inside, other=0.0)
    if key_weight is not None:
        norm = tl.rsqrt(tl.sum(y * y, 1)[:, None] / DIM + eps)
        y *= norm * _either(query_weight, key_weight, is_query, column, column < DIM)
    if angles is not None:
        turned = column < 2 * PAIRS
        partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
        other = tl.load(x + partner, wanted & turned, other=0.0)
        if key_weight is not None:
            other *= norm * _either(query_weight, key_weight, is_query, partner, turned)
        angles += row * angles_stride + column % PAIRS
        sin = tl.load(angles + PAIRS, wanted & turned, other=0.0)
        y *= tl.load(angles, wanted & turned, other=1.0)
        y += other * tl.where(column < PAIRS, -sin, sin)
    tl.debug_barrier()  # another thread may still want the old value as its partner
    tl.store(x + column, y, inside & is_query)

    head -= query_heads
    slot = tl.load(slots + row, wanted & ~is_query, other=-1).to(tl.int64)
    inside &= (slot >= 0) & (slot < places)
    v = tl.load(values + row * values_stride + head * DIM + column, inside, other=0.0)
    if cache.dtype.element_ty != tl.uint8:
        v = v.to(cache.dtype.element_ty).to(tl.float32)
    # Zero times a broken value would spoil earlier rows. A broken key spoils only who sees it.
    sound = tl.min((tl.abs(v) < INFINITY).to(tl.int32), 1)[:, None] != 0
    y, v = tl.where(sound, y, float("nan")), tl.where(sound, v, 0.0)
    if cache.dtype.element_ty == tl.uint8:
        y, v = to_fp8(y), to_fp8(v)
    cache += slot * cache_stride + head * PITCH + column
    tl.store(cache, y.to(cache.dtype.element_ty), inside)
    tl.store(cache + cache_step, v.to(cache.dtype.element_ty), inside)


@inline
def _either(first: tensor, second: tensor, is_first: tensor, at: tensor, inside: tensor) -> tensor:
    one, other = tl.load(first + at, inside, other=0.0), tl.load(second + at, inside, other=0.0)
    return tl.where(is_first, one, other)


@Kernel
def _write_rows(
    cache: Values, cache_stride: Size, scales: Indices, scales_stride: Count, places: Count,
    slots: Indices, live: Indices, x: Values, x_stride: Size, rows: Count, WIDTH: constexpr,
    BLOCK: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + row, row < tl.minimum(rows, tl.load(live)), other=-1).to(tl.int64)
    wanted = (slot >= 0) & (slot < places)
    y = tl.load(x + row * x_stride + column, wanted & (column < WIDTH), other=0.0)
    _store_rows(cache, cache_stride, scales, scales_stride, slot, wanted, y, WIDTH)


@Kernel
def _pool_keys(
    cache: Values, cache_stride: Size, scales: Indices, scales_stride: Count, places: Count,
    keys: Values, keys_stride: Size, gates: Values, gates_stride: Size, biases: Values,
    biases_stride: Size, tails: Values, tails_stride: Size, tail_count: Count, tail_slots: Indices,
    slots: Indices, starts: Indices, sequences: Count, live: Indices, rows: Count,
    POOL: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A program for each row. The one that may read a sequence's tail also writes the next."""
    sequence, first, length, place = find(starts, sequences, live, rows, tl.program_id(0), 1, 1, 0)
    if length == 0:
        return
    tail, held = state_of(tails, tails_stride, tail_count, tail_slots + sequence)
    token, column = tl.arange(0, POOL)[:, None], tl.arange(0, BLOCK)[None, :]
    tail, inside = tail + token * WIDTH + column, held & (column < WIDTH)
    slot = tl.load(slots + first + place).to(tl.int64)
    if (slot >= 0) & (slot % POOL == POOL - 1) & (slot // POOL < places):
        row = first + place - (POOL - 1) + token
        new, old = inside & (row >= first), inside & (row < first)
        key = tl.load(keys + row * keys_stride + column, new, other=0.0)
        key += tl.load(tail, old, other=0.0)
        gate = tl.load(gates + row * gates_stride + column, new, other=0.0)
        gate += tl.load(tail + POOL * WIDTH, old, other=0.0)
        gate += tl.load(biases + token * biases_stride + column, column < WIDTH, other=0.0)
        shares = tl.exp(gate - tl.max(gate, 0)[None, :])
        pooled = (tl.sum(shares * key, 0) / tl.sum(shares, 0))[None, :]
        _store_rows(cache, cache_stride, scales, scales_stride, slot // POOL, held, pooled, WIDTH)
    opening, closing = tl.load(slots + first), tl.load(slots + first + length - 1)
    reader = tl.where(opening < 0, 0, tl.minimum(length - 1, POOL - 1 - opening % POOL))
    if (place == reader) & (closing >= 0):
        tl.debug_barrier()
        source = first + length - 1 - closing % POOL + token
        kept = inside & (source >= first) & (token <= closing % POOL)
        tl.store(tail, tl.load(keys + source * keys_stride + column, kept), kept)
        tl.store(tail + POOL * WIDTH, tl.load(gates + source * gates_stride + column, kept), kept)


class Caches(DeviceOps):
    def write_cache(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        self.rotate_and_cache(cache, keys, values, slots, cache.shape[3], None, (), 0.0)

    def rotate_and_cache(
        self,
        cache: Tensor,
        heads: Tensor,
        values: Tensor,
        slots: Tensor,
        head_dim: int,
        angles: Tensor | None,
        norms: Sequence[Tensor],
        eps: float,
    ) -> None:
        count, block = heads.shape[1] // head_dim, whole_power(head_dim)
        units = cdiv(TILE // 2, block)
        self._launch(
            _write_heads, (cdiv(len(heads) * count, units),), stored(cache), len(cache), slots,
            self.device.live, heads, values, angles, *norms or (None, None), eps, len(heads),
            count - cache.shape[2], count, DIM=head_dim, PITCH=cache.stride(2),
            PAIRS=0 if angles is None else angles.shape[1] // 2, BLOCK=block, UNITS=units,
        )  # fmt: skip

    def write_rows(self, cache: CachedRows, x: Tensor, slots: Tensor) -> None:
        block = whole_power(x.shape[1])
        together = cdiv(TILE, block)
        self._launch(
            _write_rows, (cdiv(len(x), together),), *rows_of(cache), slots, self.device.live, x,
            len(x), WIDTH=x.shape[1], BLOCK=block, ROWS=together,
        )  # fmt: skip

    def pool_keys(
        self,
        cache: CachedRows,
        keys: Tensor,
        gates: Tensor,
        biases: Tensor,
        tails: Tensor,
        batch: Batch,
    ) -> None:
        self._launch(
            _pool_keys, (len(keys),), *rows_of(cache), keys, gates, biases, tails, len(tails),
            batch.state_slots, batch.slot_mapping, *sequences_of(self.device, batch), POOL=cache.pool,
            WIDTH=keys.shape[1], BLOCK=whole_power(keys.shape[1]),
        )  # fmt: skip

"""Writes the paged caches, and loads from them. Their layouts are those of `ops/torch.py`.

A row cache holds one plain vector in each slot: an MLA latent, or a pooled key of the indexer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import FP8_SCALED, Batch
from stoker.ops.torch import FP8, CachedHeads, CachedRows
from stoker.ops.triton.base import TILE, DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import INFINITY, from_fp8, to_fp8
from stoker.ops.triton.ragged import (
    find_by_row,
    sequence_arguments,
    state_of,
)

SCALE_GROUP = tl.constexpr(FP8_SCALED)  # values of an FP8 row that share a scale


def fp8_as_bytes(cache: Tensor) -> Tensor:
    """Returns the cache as kernels take it, which for FP8 is as bytes."""
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


def kv_cache_arguments(cache: CachedHeads) -> dict[str, Any]:
    """Returns the kernel arguments that describe a KV cache. Its two parts have one stride."""
    return {
        "cache": fp8_as_bytes(cache.keys),
        "cached_values": fp8_as_bytes(cache.values),
        "num_slots": len(cache.keys),
        "DIM": cache.keys.shape[2],
        "PITCH": cache.keys.stride(1),
        "VALUE_DIM": cache.values.shape[2],
        "VALUE_PITCH": cache.values.stride(1),
    }


def row_cache_arguments(cache: CachedRows) -> dict[str, Any]:
    """Returns the kernel arguments that describe a row cache."""
    return {
        "cache": fp8_as_bytes(cache.values),
        "scales": cache.scales,
        "num_slots": len(cache.values),
    }


@inline
def load_values(at: tensor, inside: tensor, OPERAND: constexpr) -> tensor:
    """Loads keys or values from the KV cache, as OPERAND."""
    values = tl.load(at, inside, other=0)
    if at.dtype.element_ty == tl.uint8:
        values = tl.where((values & 0x7F) == 0x7F, float("nan"), from_fp8(values))
    return values.to(OPERAND)


@inline
def load_rows(
    cache: tensor,
    stride: tensor,
    scales: tensor,
    scales_stride: tensor,
    place: tensor,
    found: tensor,
    WIDTH: constexpr,
    BLOCK: constexpr,
    OPERAND: constexpr,
) -> tensor:
    """Loads the slots `place` of a row cache as [slots, BLOCK], with zeros where not `found`."""
    place = place[:, None]
    found = found[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = cache + place * stride + column
    inside = found & (column < WIDTH)
    values = tl.load(at, inside, other=0)
    if scales is not None:
        RUN: constexpr = min(BLOCK, SCALE_GROUP)
        run = tl.arange(0, BLOCK // RUN)[None, :]
        scale = tl.load(scales + place * scales_stride + run, found & (run * RUN < WIDTH), other=0)
        runs = tl.reshape(from_fp8(values), (place.shape[0], BLOCK // RUN, RUN))
        values = tl.reshape(runs * scale[:, :, None], (place.shape[0], BLOCK))
    return values.to(OPERAND)


@inline
def _store_rows(
    cache: tensor,
    stride: tensor,
    scales: tensor,
    scales_stride: tensor,
    place: tensor,
    wanted: tensor,
    x: tensor,
    WIDTH: constexpr,
) -> None:
    """Stores `x` at the slots `place` of a row cache, and quantises it if there are `scales`.

    `x` is [slots, a power of two], with zeros after WIDTH.
    """
    BLOCK: constexpr = x.shape[1]
    column = tl.arange(0, BLOCK)[None, :]
    if scales is None:
        x = x.to(cache.dtype.element_ty)
    else:
        RUN: constexpr = min(BLOCK, SCALE_GROUP)
        runs = tl.reshape(x, (x.shape[0], BLOCK // RUN, RUN))
        run = tl.arange(0, BLOCK // RUN)
        min_scale = tl.maximum(tl.max(tl.abs(runs), 2), 1e-4) / 448
        # The scale is rounded up to a power of two.
        power = (min_scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        at = scales + place * scales_stride + run[None, :]
        inside = run[None, :] * RUN < WIDTH
        # NaN goes into the scale, so that readers need not look for it among the values.
        nan_if_not_finite = tl.sum(runs * 0, 2)
        tl.store(at, power.to(tl.float32, bitcast=True) + nan_if_not_finite, wanted & inside)
        inverse = (0x7F000000 - power).to(tl.float32, bitcast=True)
        x = to_fp8(tl.reshape(runs * inverse[:, :, None], x.shape))
    tl.store(cache + place * stride + column, x, wanted & (column < WIDTH))


@Kernel
def _write_heads(
    cache: Values,
    cache_stride: Size,
    cached_values: Values,
    num_slots: Count,
    slots: Indices,
    live: Indices,
    x: Values,
    x_stride: Size,
    values: Values,
    values_stride: Size,
    angles: Values,
    angles_stride: Size,
    query_weight: Values,
    key_weight: Values,
    eps: Real,
    rows: Count,
    query_heads: Count,
    heads: Count,
    DIM: constexpr,
    PITCH: constexpr,
    VALUE_DIM: constexpr,
    VALUE_PITCH: constexpr,
    PAIRS: constexpr,
    BLOCK: constexpr,
    UNITS: constexpr,
) -> None:
    """Applies QK-norm and RoPE to the heads of `x`, and writes keys and values to the cache.

    `x` holds the query heads and then the key heads, and the queries are updated in place. A unit
    is one head of one row, and a program takes UNITS of them. PAIRS is half the rotary dimension.
    """
    unit = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[:, None]
    row = unit // heads
    head = unit % heads
    column = tl.arange(0, BLOCK)[None, :]
    wanted = row < tl.minimum(rows, tl.load(live))
    is_query = head < query_heads
    inside = wanted & (column < DIM)
    x += row * x_stride + head * DIM
    y = tl.load(x + column, inside, other=0.0)
    if key_weight is not None:
        norm = tl.rsqrt(tl.sum(y * y, 1)[:, None] / DIM + eps)
        y *= norm * _load_either(query_weight, key_weight, is_query, column, column < DIM)
    if angles is not None:
        is_rotated = column < 2 * PAIRS
        partner = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
        other = tl.load(x + partner, wanted & is_rotated, other=0.0)
        if key_weight is not None:
            other *= norm * _load_either(query_weight, key_weight, is_query, partner, is_rotated)
        angles += row * angles_stride + column % PAIRS
        sin = tl.load(angles + PAIRS, wanted & is_rotated, other=0.0)
        y *= tl.load(angles, wanted & is_rotated, other=1.0)
        y += other * tl.where(column < PAIRS, -sin, sin)
    tl.debug_barrier()  # another thread may still want the old value as its partner
    tl.store(x + column, y, inside & is_query)

    head -= query_heads
    slot = tl.load(slots + row, wanted & ~is_query, other=-1).to(tl.int64)
    is_cached = (slot >= 0) & (slot < num_slots)
    in_value = is_cached & (column < VALUE_DIM)
    value = tl.load(values + row * values_stride + head * VALUE_DIM + column, in_value, other=0.0)
    if cache.dtype.element_ty != tl.uint8:
        value = value.to(cache.dtype.element_ty).to(tl.float32)
    # A masked weight of zero times a NaN or infinite value would spoil earlier rows too. So such a
    # value becomes zero and its key becomes NaN, which spoils only the rows that attend to it.
    is_finite = tl.min((tl.abs(value) < INFINITY).to(tl.int32), 1)[:, None] != 0
    y = tl.where(is_finite, y, float("nan"))
    value = tl.where(is_finite, value, 0.0)
    if cache.dtype.element_ty == tl.uint8:
        y = to_fp8(y)
        value = to_fp8(value)
    place = slot * cache_stride + column
    tl.store(cache + place + head * PITCH, y.to(cache.dtype.element_ty), inside & is_cached)
    tl.store(cached_values + place + head * VALUE_PITCH, value.to(cache.dtype.element_ty), in_value)


@inline
def _load_either(
    first: tensor, second: tensor, is_first: tensor, at: tensor, inside: tensor
) -> tensor:
    one = tl.load(first + at, inside, other=0.0)
    other = tl.load(second + at, inside, other=0.0)
    return tl.where(is_first, one, other)


@Kernel
def _write_rows(
    cache: Values,
    cache_stride: Size,
    scales: Indices,
    scales_stride: Count,
    num_slots: Count,
    slots: Indices,
    live: Indices,
    x: Values,
    x_stride: Size,
    rows: Count,
    WIDTH: constexpr,
    BLOCK: constexpr,
    ROWS: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + row, row < tl.minimum(rows, tl.load(live)), other=-1).to(tl.int64)
    wanted = (slot >= 0) & (slot < num_slots)
    y = tl.load(x + row * x_stride + column, wanted & (column < WIDTH), other=0.0)
    _store_rows(
        cache=cache,
        stride=cache_stride,
        scales=scales,
        scales_stride=scales_stride,
        place=slot,
        wanted=wanted,
        x=y,
        WIDTH=WIDTH,
    )


@Kernel
def _pool_keys(
    cache: Values,
    cache_stride: Size,
    scales: Indices,
    scales_stride: Count,
    num_slots: Count,
    keys: Values,
    keys_stride: Size,
    gates: Values,
    gates_stride: Size,
    biases: Values,
    biases_stride: Size,
    tails: Values,
    tails_stride: Size,
    tail_count: Count,
    tail_slots: Indices,
    slots: Indices,
    starts: Indices,
    sequences: Count,
    live: Indices,
    rows: Count,
    POOL: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    """Caches the key of each pool of POOL tokens that this step completes.

    There is one program for each row. A sequence's tail is the state that holds the tokens of its
    incomplete pool. The one program that may read the tail also writes the new one, so they cannot
    race.
    """
    sequence, first, length, place = find_by_row(starts, sequences, live, rows, tl.program_id(0))
    if length == 0:
        return
    tail, has_state = state_of(tails, tails_stride, tail_count, tail_slots + sequence)
    token = tl.arange(0, POOL)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    tail = tail + token * WIDTH + column
    inside = has_state & (column < WIDTH)
    slot = tl.load(slots + first + place).to(tl.int64)
    if (slot >= 0) & (slot % POOL == POOL - 1) & (slot // POOL < num_slots):
        row = first + place - (POOL - 1) + token
        new = inside & (row >= first)
        old = inside & (row < first)
        key = tl.load(keys + row * keys_stride + column, new, other=0.0)
        key += tl.load(tail, old, other=0.0)
        gate = tl.load(gates + row * gates_stride + column, new, other=0.0)
        gate += tl.load(tail + POOL * WIDTH, old, other=0.0)
        gate += tl.load(biases + token * biases_stride + column, column < WIDTH, other=0.0)
        weights = tl.exp(gate - tl.max(gate, 0)[None, :])
        pooled = (tl.sum(weights * key, 0) / tl.sum(weights, 0))[None, :]
        _store_rows(
            cache=cache,
            stride=cache_stride,
            scales=scales,
            scales_stride=scales_stride,
            place=slot // POOL,
            wanted=has_state,
            x=pooled,
            WIDTH=WIDTH,
        )
    first_slot = tl.load(slots + first)
    last_slot = tl.load(slots + first + length - 1)
    reader = tl.where(first_slot < 0, 0, tl.minimum(length - 1, POOL - 1 - first_slot % POOL))
    if (place == reader) & (last_slot >= 0):
        tl.debug_barrier()
        source = first + length - 1 - last_slot % POOL + token
        kept = inside & (source >= first) & (token <= last_slot % POOL)
        tl.store(tail, tl.load(keys + source * keys_stride + column, kept), kept)
        tl.store(tail + POOL * WIDTH, tl.load(gates + source * gates_stride + column, kept), kept)


class Caches(DeviceOps):
    def write_cache(self, cache: CachedHeads, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        self.rotate_and_cache(
            cache,
            heads=keys,
            values=values,
            slots=slots,
            head_dim=cache.keys.shape[2],
            angles=None,
            norms=(),
            eps=0.0,
        )

    def rotate_and_cache(
        self,
        cache: CachedHeads,
        heads: Tensor,
        values: Tensor,
        slots: Tensor,
        head_dim: int,
        angles: Tensor | None,
        norms: Sequence[Tensor],
        eps: float,
    ) -> None:
        count = heads.shape[1] // head_dim
        block = next_power_of_2(max(head_dim, cache.values.shape[2]))
        units = cdiv(TILE // 2, block)
        query_weight, key_weight = norms or (None, None)
        self._launch(
            _write_heads,
            (cdiv(len(heads) * count, units),),
            **kv_cache_arguments(cache),
            slots=slots,
            live=self.device.live,
            x=heads,
            values=values,
            angles=angles,
            query_weight=query_weight,
            key_weight=key_weight,
            eps=eps,
            rows=len(heads),
            query_heads=count - cache.heads,
            heads=count,
            PAIRS=0 if angles is None else angles.shape[1] // 2,
            BLOCK=block,
            UNITS=units,
        )

    def write_rows(self, cache: CachedRows, x: Tensor, slots: Tensor) -> None:
        block = next_power_of_2(x.shape[1])
        rows_per_program = cdiv(TILE, block)
        self._launch(
            _write_rows,
            (cdiv(len(x), rows_per_program),),
            **row_cache_arguments(cache),
            slots=slots,
            live=self.device.live,
            x=x,
            rows=len(x),
            WIDTH=x.shape[1],
            BLOCK=block,
            ROWS=rows_per_program,
        )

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
            _pool_keys,
            (len(keys),),
            **row_cache_arguments(cache),
            keys=keys,
            gates=gates,
            biases=biases,
            tails=tails,
            tail_count=len(tails),
            tail_slots=batch.state_slots,
            slots=batch.slot_mapping,
            **sequence_arguments(self.device, batch),
            POOL=cache.pool,
            WIDTH=keys.shape[1],
            BLOCK=next_power_of_2(keys.shape[1]),
        )

"""Choosing experts, grouping rows by expert, and summing the experts' outputs."""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr

from stoker.ops.interface import SWIGLU, Glu
from stoker.ops.triton.base import cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values
from stoker.ops.triton.matmul.gemm import (
    FEW,
    SUMMED,
    Ending,
    Products,
    Routing,
    block_lines,
    summing_tile,
    summing_tiles,
)
from stoker.ops.triton.numbers import INFINITY, sigmoid

ROUTED_ROWS = tl.constexpr(4)  # a warp for each
SCANNED = tl.constexpr(1024)


@Kernel
def _route(
    chosen: Indices, chosen_stride: Count, weights: Indices, weights_stride: Count, logits: Indices,
    logits_stride: Count, bias: Indices, rows: Count, experts: Count, top_k: Count,
    RENORMALISE: constexpr, EXPERTS: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROUTED_ROWS + tl.arange(0, ROUTED_ROWS)[:, None]
    expert, choice = tl.arange(0, EXPERTS)[None, :], tl.arange(0, CHOICES)[None, :]
    left = (row < rows) & (expert < experts)
    merit = tl.load(logits + row * logits_stride + expert, left, other=-INFINITY)
    if bias is None:
        shares = tl.exp(merit - tl.max(merit, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    else:
        shares = sigmoid(merit)
        merit = shares + tl.load(bias + expert, expert < experts)
    merit = tl.where(merit == merit, merit, -INFINITY)  # a broken row still names real experts
    ids = tl.full((ROUTED_ROWS, CHOICES), 0, tl.int32)
    for turn in range(top_k):
        best = tl.max(tl.where(left, merit, -INFINITY), 1)[:, None]
        winner = tl.min(tl.where(left & (merit == best), expert, EXPERTS - 1), 1)[:, None]
        ids = tl.where(choice == turn, winner, ids)
        left &= expert != winner
    kept = tl.where(choice < top_k, tl.gather(shares, ids, 1), 0.0)
    if RENORMALISE:
        kept /= tl.sum(kept, 1)[:, None] + 1e-20
    inside = (row < rows) & (choice < top_k)
    tl.store(chosen + row * chosen_stride + choice, ids, inside)
    tl.store(weights + row * weights_stride + choice, kept, inside)


@Kernel
def _group(
    sorted_lines: Indices, blocks: Indices, chosen: Indices, chosen_stride: Count, live: Indices,
    rows: Count, choices: Count, first: Count, block_count: Count, block_lines: Count,
) -> None:  # fmt: skip
    """A counting sort with a program for each expert, which needs no atomics.

    An expert with n lines before its own starts at block min(n, n // block_lines + its index).
    That leaves room for every earlier expert's blocks, and wastes few.
    """
    expert, lines = tl.program_id(0), tl.minimum(rows, tl.load(live)) * choices
    before = 0
    for low in range(0, lines, SCANNED):
        line = low + tl.arange(0, SCANNED)
        place = chosen + (line // choices).to(tl.int64) * chosen_stride + line % choices
        owner = tl.load(place, line < lines, other=-1) - first
        before += tl.sum(((owner >= 0) & (owner < expert)).to(tl.int32))
    after = before
    for low in range(0, lines, SCANNED):
        line = low + tl.arange(0, SCANNED)
        place = chosen + (line // choices).to(tl.int64) * chosen_stride + line % choices
        own = tl.load(place, line < lines, other=-1) - first == expert
        tl.store(sorted_lines + after + tl.cumsum(own.to(tl.int32), 0) - 1, line, own)
        after += tl.sum(own.to(tl.int32))
    begin = tl.minimum(before, before // block_lines + expert)
    end = tl.minimum(after, after // block_lines + expert + 1)
    end = tl.where(expert == tl.num_programs(0) - 1, block_count, end)
    for low in range(begin, end, 128):
        block = low + tl.arange(0, 128)
        start = before + (block - begin) * block_lines
        tl.store(blocks + 3 * block, expert, block < end)
        tl.store(blocks + 3 * block + 1, start, block < end)
        tl.store(blocks + 3 * block + 2, after - start, block < end)


@Kernel
def _combine(
    out: Values, out_stride: Size, sums: Values, chosen: Indices, chosen_stride: Count,
    weights: Indices, weights_stride: Count, rows: Count, width: Size, splits: Count, first: Count,
    experts: Count, choices: Count, scale: Real, PARTS: constexpr,
) -> None:  # fmt: skip
    """A row's parts are each choice's splits."""
    row, part, column = summing_tile(PARTS)
    inside, parts = (row < rows) & (column < width), choices * splits
    y = tl.full((row.shape[0], PARTS, column.shape[2]), 0, tl.float32)
    for low in range(0, parts, PARTS):
        choice, present = (low + part) // splits, (row < rows) & (low + part < parts)
        expert = tl.load(chosen + row * chosen_stride + choice, present, other=-1) - first
        weight = tl.load(weights + row * weights_stride + choice, present, other=0.0)
        held = (expert >= 0) & (expert < experts)
        y += weight * tl.load(
            sums + (row * parts + low + part) * width + column, inside & held, other=0.0
        )
    out += row * out_stride + column
    tl.store(out, tl.load(out, inside) + tl.sum(y, 1, keep_dims=True) * scale, inside)


class Experts(Products):
    def route(
        self,
        experts: Tensor,
        weights: Tensor,
        logits: Tensor,
        renormalise: bool,
        bias: Tensor | None = None,
    ) -> None:
        (rows, count), top_k = logits.shape, experts.shape[1]
        self._launch(
            _route, (cdiv(rows, ROUTED_ROWS.value),), experts, weights, logits, bias, rows, count,
            top_k, RENORMALISE=renormalise, EXPERTS=whole_power(count), CHOICES=whole_power(top_k),
        )  # fmt: skip

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        experts: Tensor,
        weights: Tensor,
        gate_up: Any,
        down: Any,
        workspace: Tensor,
        scale: float,
        first: int = 0,
        glu: Glu = SWIGLU,
    ) -> None:
        (rows, choices), count, take = experts.shape, down.shape.experts, self.device.scratch()
        if not rows:
            return
        # Twice the mean, since routers favour some experts.
        usual = min(whole_power(rows), 2 * whole_power(rows) * choices // count)
        lines, size = rows * choices, block_lines(usual, self._stored)
        blocks = take(min(lines, lines // size + count), 3, dtype=torch.int32)
        routing = Routing(experts, first, take(lines, dtype=torch.int32), blocks, size)
        self._launch(
            _group, (count,), routing.lines, blocks, experts, self.device.live, rows, choices,
            first, len(blocks), size,
        )  # fmt: skip
        hidden = take(rows, choices, down.shape.inputs, dtype=self._stored)
        per_choice = x[:, None].expand(-1, choices, -1)
        self._product(take, hidden, per_choice, gate_up, routing, Ending(glu=glu))
        sums = self._product(take, None, hidden, down, routing)
        parts = SUMMED.value if rows <= 2 * FEW else 1
        self._launch(
            _combine, summing_tiles(rows, out.shape[1], parts), out, sums, experts, weights,
            *out.shape, sums.shape[2], first, count, choices, scale, PARTS=parts,
        )  # fmt: skip

"""Mixture of experts: top-k routing, sorting the lines by expert, and summing their outputs.

A line is a pair of a row and one of its chosen experts, as in `gemm.py`.
"""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import PLAIN_SIGMOID, SWIGLU, Adapters, Glu, SigmoidRouting
from stoker.ops.triton.base import cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.matmul.gemm import (
    FEW,
    SUMMED,
    Epilogue,
    Products,
    Routing,
    block_lines,
    summing_tile,
    summing_tiles,
)
from stoker.ops.triton.numbers import INFINITY, sigmoid

ROUTED_ROWS = tl.constexpr(4)  # rows for each program of `_route`, with a warp for each
SCANNED = tl.constexpr(1024)  # lines that `_group` reads at a time


@inline
def _first_best(score: tensor, expert: tensor, among: tensor) -> tuple[tensor, tensor]:
    """Returns each row's best score where `among` is true, and the first expert that has it."""
    best = tl.max(tl.where(among, score, -INFINITY), 1)[:, None]
    winner = tl.min(tl.where(among & (score == best), expert, expert.shape[1] - 1), 1)[:, None]
    return best, winner


@inline
def _in_best_groups(
    score: tensor, expert: tensor, available: tensor, size: tensor, groups: tensor, kept: tensor
) -> tensor:
    """Returns which experts are in the `kept` groups whose two best scores have the largest sum."""
    group = expert // size
    sums = score  # each expert gets its group's sum
    for index in range(groups):
        members = available & (group == index)
        best, winner = _first_best(score, expert, members)
        second = tl.max(tl.where(members & (expert != winner), score, -INFINITY), 1)[:, None]
        sums = tl.where(members, best + second, sums)
    remaining = available
    for _ in range(kept):
        _sum, leader = _first_best(sums, expert, remaining)
        remaining &= group != leader // size
    return available & ~remaining


@Kernel
def _route(
    chosen: Indices,
    chosen_stride: Count,
    weights: Indices,
    weights_stride: Count,
    logits: Indices,
    logits_stride: Count,
    bias: Indices,
    scales: Indices,
    rows: Count,
    experts: Count,
    top_k: Count,
    num_groups: Count,
    top_groups: Count,
    eps: Real,
    soft_cap: Real,
    RENORMALISE: constexpr,
    EXPERTS: constexpr,
    CHOICES: constexpr,
) -> None:
    """Picks each row's top-k experts and their weights: by softmax, or by sigmoid with a bias."""
    row = tl.program_id(0).to(tl.int64) * ROUTED_ROWS + tl.arange(0, ROUTED_ROWS)[:, None]
    expert = tl.arange(0, EXPERTS)[None, :]
    choice = tl.arange(0, CHOICES)[None, :]
    available = (row < rows) & (expert < experts)
    score = tl.load(logits + row * logits_stride + expert, available, other=-INFINITY)
    if bias is None:
        probabilities = tl.exp(score - tl.max(score, 1)[:, None])
        probabilities /= tl.sum(probabilities, 1)[:, None]
    else:
        if soft_cap != 0:
            score = soft_cap * (2 * sigmoid(2 * score / soft_cap) - 1)  # this is tanh
        probabilities = sigmoid(score)
        score = probabilities + tl.load(bias + expert, expert < experts)
    score = tl.where(score == score, score, -INFINITY)  # a row of NaN still gets valid experts
    if top_groups < num_groups:
        size = experts // num_groups
        available = _in_best_groups(score, expert, available, size, num_groups, top_groups)
    ids = tl.full((ROUTED_ROWS, CHOICES), 0, tl.int32)
    for index in range(top_k):
        _best, winner = _first_best(score, expert, available)
        ids = tl.where(choice == index, winner, ids)
        available &= expert != winner
    kept = tl.where(choice < top_k, tl.gather(probabilities, ids, 1), 0.0)
    if RENORMALISE:
        kept /= tl.sum(kept, 1)[:, None] + eps
    inside = (row < rows) & (choice < top_k)
    if scales is not None:
        kept *= tl.load(scales + ids, inside)
    tl.store(chosen + row * chosen_stride + choice, ids, inside)
    tl.store(weights + row * weights_stride + choice, kept, inside)


@Kernel
def _group(
    sorted_lines: Indices,
    blocks: Indices,
    chosen: Indices,
    chosen_stride: Count,
    live: Indices,
    rows: Count,
    choices: Count,
    first: Count,
    block_count: Count,
    block_lines: Count,
) -> None:
    """Sorts the lines by expert, and fills `Routing.blocks`. It has one program for each expert.

    This is a counting sort that needs no atomics. An expert with n lines before its own starts at
    block min(n, n // block_lines + its index). That leaves room for the blocks of every earlier
    expert, and wastes few.
    """
    expert = tl.program_id(0)
    lines = tl.minimum(rows, tl.load(live)) * choices
    before = 0
    for offset in range(0, lines, SCANNED):
        line = offset + tl.arange(0, SCANNED)
        place = chosen + (line // choices).to(tl.int64) * chosen_stride + line % choices
        owner = tl.load(place, line < lines, other=-1) - first
        before += tl.sum(((owner >= 0) & (owner < expert)).to(tl.int32))
    after = before
    for offset in range(0, lines, SCANNED):
        line = offset + tl.arange(0, SCANNED)
        place = chosen + (line // choices).to(tl.int64) * chosen_stride + line % choices
        is_own = tl.load(place, line < lines, other=-1) - first == expert
        tl.store(sorted_lines + after + tl.cumsum(is_own.to(tl.int32), 0) - 1, line, is_own)
        after += tl.sum(is_own.to(tl.int32))
    begin = tl.minimum(before, before // block_lines + expert)
    end = tl.minimum(after, after // block_lines + expert + 1)
    end = tl.where(expert == tl.num_programs(0) - 1, block_count, end)
    for offset in range(begin, end, 128):
        block = offset + tl.arange(0, 128)
        start = before + (block - begin) * block_lines
        tl.store(blocks + 3 * block, expert, block < end)
        tl.store(blocks + 3 * block + 1, start, block < end)
        tl.store(blocks + 3 * block + 2, after - start, block < end)


@Kernel
def _combine(
    out: Values,
    out_stride: Size,
    sums: Values,
    bias: Values,
    chosen: Indices,
    chosen_stride: Count,
    weights: Indices,
    weights_stride: Count,
    rows: Count,
    width: Size,
    splits: Count,
    first: Count,
    experts: Count,
    choices: Count,
    scale: Real,
    PARTS: constexpr,
) -> None:
    """Adds the weighted sum of each row's expert outputs to `out`.

    `sums` is [row, choice, split, column], so a row's parts are all the splits of all its choices.
    The first split of each choice takes its expert's bias.
    """
    row, part, column = summing_tile(PARTS)
    inside = (row < rows) & (column < width)
    parts = choices * splits
    y = tl.full((row.shape[0], PARTS, column.shape[2]), 0, tl.float32)
    for first_part in range(0, parts, PARTS):
        choice = (first_part + part) // splits
        present = (row < rows) & (first_part + part < parts)
        expert = tl.load(chosen + row * chosen_stride + choice, present, other=-1) - first
        weight = tl.load(weights + row * weights_stride + choice, present, other=0.0)
        is_local = (expert >= 0) & (expert < experts)
        y += weight * tl.load(
            sums + (row * parts + first_part + part) * width + column, inside & is_local, other=0.0
        )
        if bias is not None:
            adds_bias = inside & is_local & ((first_part + part) % splits == 0)
            y += weight * tl.load(bias + expert * width + column, adds_bias, other=0.0)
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
        scales: Tensor | None = None,
        options: SigmoidRouting = PLAIN_SIGMOID,
    ) -> None:
        rows, count = logits.shape
        top_k = experts.shape[1]
        if bias is None:
            options = PLAIN_SIGMOID
        self._launch(
            _route,
            (cdiv(rows, ROUTED_ROWS.value),),
            chosen=experts,
            weights=weights,
            logits=logits,
            bias=bias,
            scales=scales,
            rows=rows,
            experts=count,
            top_k=top_k,
            num_groups=options.num_groups,
            top_groups=options.top_groups,
            eps=options.eps,
            soft_cap=options.soft_cap,
            RENORMALISE=renormalise,
            EXPERTS=next_power_of_2(count),
            CHOICES=next_power_of_2(top_k),
        )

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
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_adapters: Adapters | None = None,
        down_adapters: Adapters | None = None,
    ) -> None:
        rows, choices = experts.shape
        if not rows:
            return
        count = down.shape.experts
        allocate = self.device.scratch()
        # A busy expert is taken to get twice the mean number of lines, since routers favour some.
        usual_lines = min(next_power_of_2(rows), 2 * next_power_of_2(rows) * choices // count)
        lines = rows * choices
        lines_per_block = block_lines(usual_lines, self._stored)
        blocks = allocate(min(lines, lines // lines_per_block + count), 3, dtype=torch.int32)
        routing = Routing(
            experts=experts,
            first=first,
            lines=allocate(lines, dtype=torch.int32),
            blocks=blocks,
            block_lines=lines_per_block,
        )
        self._launch(
            _group,
            (count,),
            sorted_lines=routing.lines,
            blocks=blocks,
            chosen=experts,
            live=self.device.live,
            rows=rows,
            choices=choices,
            first=first,
            block_count=len(blocks),
            block_lines=lines_per_block,
        )
        hidden = allocate(rows, choices, down.shape.inputs, dtype=self._stored)
        self._product(
            allocate,
            out=hidden,
            x=x[:, None].expand(-1, choices, -1),
            matrix=gate_up,
            routing=routing,
            epilogue=Epilogue(bias=gate_up_bias, glu=glu),
            adapters=gate_up_adapters,
        )
        sums = self._product(
            allocate, out=None, x=hidden, matrix=down, routing=routing, adapters=down_adapters
        )
        parts = SUMMED.value if rows <= 2 * FEW else 1
        self._launch(
            _combine,
            summing_tiles(rows, out.shape[1], parts),
            out=out,
            sums=sums,
            bias=down_bias,
            chosen=experts,
            weights=weights,
            rows=out.shape[0],
            width=out.shape[1],
            splits=sums.shape[2],
            first=first,
            experts=count,
            choices=choices,
            scale=scale,
            PARTS=parts,
        )

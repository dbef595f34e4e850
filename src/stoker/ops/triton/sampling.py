"""Drawing tokens without sorting: each filter becomes a lowest logit, found by bisection."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Draw, Scores
from stoker.ops.triton.base import DeviceOps, cdiv
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, inline
from stoker.ops.triton.numbers import INFINITY

BLOCK = tl.constexpr(4096)
SORTED_LOGITS = 1 << 20  # at a time, when alternatives are wanted


@inline
def _weight(logit: tensor, best: tensor, temperature: tensor, min_p: tensor) -> tensor:
    weight = tl.exp((logit - best) / temperature)
    return tl.where(weight < min_p, 0.0, weight)


@inline
def _measure(
    logits: tensor, width: tensor, bound: tensor, best: tensor, temperature: tensor, min_p: tensor,
    MASS: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """The mass or number of the logits that reach `bound`, their lowest, and the next below."""
    total, lowest = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), INFINITY, tl.float32)
    below = -lowest
    for low in range(0, width, BLOCK):
        token = low + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < width, other=-INFINITY)
        reached = logit >= bound
        total += tl.where(reached, _weight(logit, best, temperature, min_p) if MASS else 1.0, 0.0)
        lowest = tl.minimum(lowest, tl.where(reached, logit, INFINITY))
        below = tl.maximum(below, tl.where(reached, -INFINITY, logit))
    return tl.sum(total), tl.min(lowest), tl.max(below)


@inline
def _cut(
    logits: tensor, width: tensor, limit: tensor, low: tensor, best: tensor, temperature: tensor,
    min_p: tensor, MASS: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """The logit, from `low` up, at which the measure reaches `limit`, and the measure above it."""
    high, above = best, 0.0
    while low < high:  # both are logits of the row, so every pass rules out at least one
        middle = tl.minimum(low * 0.5 + high * 0.5, high)
        middle = tl.where(middle > low, middle, high)
        total, lowest, below = _measure(logits, width, middle, best, temperature, min_p, MASS)
        enough = total >= limit
        low, high = tl.where(enough, lowest, low), tl.where(enough, high, below)
        above = tl.where(enough, above, total)
    return low, above


@Kernel
def _sample(
    tokens: Indices, logits: Indices, logits_stride: Count, width: Count, draws: Indices
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    highs, lows = tl.full((BLOCK,), -INFINITY, tl.float32), tl.full((BLOCK,), INFINITY, tl.float32)
    firsts = tl.full((BLOCK,), 0, tl.int32)
    for low in range(0, width, BLOCK):
        token = low + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < width, other=-INFINITY)
        logit = tl.where(logit == logit, logit, INFINITY)
        firsts, highs = tl.where(logit > highs, token, firsts), tl.maximum(highs, logit)
        lows = tl.minimum(lows, tl.where(logit > -INFINITY, logit, INFINITY))
    best = tl.max(highs)
    sound = tl.abs(best) < INFINITY
    choice = tl.where(sound, tl.min(tl.where(highs == best, firsts, width)), -1)
    temperature, top_k = tl.load(draws + 5 * row), tl.load(draws + 5 * row + 1)
    top_p, min_p = tl.load(draws + 5 * row + 2), tl.load(draws + 5 * row + 3)
    if sound & (temperature > 0):
        # Kept are the logits above `edge`, and the first `ties` of those equal to it.
        edge, ties = tl.min(lows), width.to(tl.float32)
        if top_k > 0:
            edge, count = _cut(logits, width, top_k, edge, best, temperature, min_p, False)
            ties = top_k - count
        mass = _kept_mass(logits, width, edge, ties, best, temperature, min_p)
        if top_p < 1:
            bound, above = _cut(logits, width, top_p * mass, edge, best, temperature, min_p, True)
            each = tl.maximum(_weight(bound, best, temperature, min_p), 1e-30)
            needed = tl.maximum(tl.ceil((top_p * mass - above) / each), 1.0)
            edge, ties = bound, tl.where(bound == edge, tl.minimum(ties, needed), needed)
            mass = _kept_mass(logits, width, edge, ties, best, temperature, min_p)
        rest, begin = tl.load(draws + 5 * row + 4) * mass, 0
        while (begin < width) & (rest >= 0):
            each_token = begin + tl.arange(0, BLOCK)
            value = tl.load(logits + each_token, each_token < width, other=-INFINITY)
            tied = (value == edge).to(tl.float32)
            kept = (value > edge) | ((value == edge) & (tl.cumsum(tied, 0) <= ties))
            weights = tl.where(kept, _weight(value, best, temperature, min_p), 0.0)
            # The last kept token that starts at or before the draw, which rounding cannot miss.
            started = (weights > 0) & (tl.cumsum(weights, 0) - weights <= rest)
            latest = tl.max(tl.where(started, each_token, -1))
            choice = tl.where(latest >= 0, latest, choice)
            rest, ties, begin = rest - tl.sum(weights), ties - tl.sum(tied), begin + BLOCK
    tl.store(tokens + row, choice)


@inline
def _kept_mass(
    logits: tensor, width: tensor, edge: tensor, ties: tensor, best: tensor, temperature: tensor,
    min_p: tensor,
) -> tensor:  # fmt: skip
    above, tied = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    for low in range(0, width, BLOCK):
        token = low + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < width, other=-INFINITY)
        above += tl.where(logit > edge, _weight(logit, best, temperature, min_p), 0.0)
        tied += (logit == edge).to(tl.float32)
    return tl.sum(above) + tl.minimum(tl.sum(tied), ties) * _weight(edge, best, temperature, min_p)


@Kernel
def _reweigh(
    logits: Indices, width: Count, tokens: Indices, offsets: Indices, count: Count, penalty: Real
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + index, index < count, other=-1)
    known = (token >= 0) & (token < width)
    old = tl.load(logits + token, known)
    new = tl.where(old > 0, old / penalty, old * penalty) + tl.load(offsets + index, known)
    tl.store(logits + token, new, known)


class Sampling(DeviceOps):
    def reweigh(
        self, logits: Tensor, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        count, take = len(tokens), self.device.scratch()
        ids, added = take(count, dtype=torch.int32), take(count)
        self.write(ids, tokens)
        self.write(added, offsets)
        grid = (cdiv(count, BLOCK.value),)
        self._launch(_reweigh, grid, logits, len(logits), ids, added, count, penalty, warps=16)

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        tokens = self.buffer((len(draws),), "int32")
        self.write(table := self.device.scratch()(len(draws), len(Draw._fields)), draws)
        self.draw(tokens, logits, table)
        return tokens

    def draw(self, tokens: Tensor, logits: Tensor, draws: Tensor) -> None:
        self._launch(_sample, (len(draws),), tokens, logits, logits.shape[1], draws, warps=16)

    def score(self, logits: Tensor, tokens: Tensor, best: int) -> Scores:
        together, twin = cdiv(SORTED_LOGITS, logits.shape[1]), super().score
        parts = zip(torch.split(logits, together), torch.split(tokens, together), strict=True)
        return Scores(*map(torch.cat, zip(*(twin(*part, best) for part in parts), strict=True)))

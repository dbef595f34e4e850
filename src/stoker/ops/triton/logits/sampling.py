"""Drawing tokens without sorting.

The whole card reads the logits once, and leaves each short run's peak and mass. From those, one
program a row tells which runs may hold a kept token, and copies out their candidates. Top-k and
top-p then each become a lowest logit, found by bisection among the candidates.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.backend import Draw
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, inline
from stoker.ops.triton.numbers import INFINITY, lowest_kept, merit_of

RUN = tl.constexpr(128)  # logits
SHARE = tl.constexpr(8)  # runs that a program summarises. With few warps, most sums stay in one
BLOCK = tl.constexpr(4096)
LIGHTEST = tl.constexpr(1e-37)  # a lighter token is as good as banned, and its weight may be 0
FIELDS = tl.constexpr(len(Draw._fields))


def run_sizes(width: int) -> tuple[int, int]:
    """The programs that summarise a row, and RUNS, which is alike for all usual vocabularies."""
    return cdiv(width, SHARE.value * RUN.value), whole_power(cdiv(width, RUN.value), 2048)


@inline
def _weight(logit: tensor, top: tensor, temperature: tensor) -> tensor:
    return tl.exp((logit - top) / tl.where(temperature > 0, temperature, 1.0))


@inline
def summarise(
    summaries: tensor, logits: tensor, width: tensor, temperature: tensor, RUNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Fills this program's share of a row's [2, RUNS]. Gives its runs, their tokens and logits."""
    run = tl.program_id(1) * SHARE + tl.arange(0, SHARE)
    token = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    logit = tl.load(logits + token, token < width, other=-INFINITY)
    peak = tl.max(logit, 1)
    weight = _weight(logit, tl.where(peak > -INFINITY, peak, 0.0)[:, None], temperature)
    tl.store(summaries + run, peak)
    tl.store(summaries + RUNS + run, tl.sum(weight, 1))
    return run, token, logit


@inline
def read_summaries(
    summaries: tensor, width: tensor, temperature: tensor, RUNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The top logit, and the runs' peaks and masses. The top weighs 1; a broken row weighs NaN."""
    run = tl.arange(0, RUNS)
    peaks = tl.load(summaries + run, run * RUN < width, other=-INFINITY)
    masses, top = tl.load(summaries + RUNS + run, run * RUN < width, other=0.0), tl.max(peaks)
    return top, peaks, masses * _weight(peaks, top, temperature)


@Kernel
def _weigh_runs(
    summaries: Indices, logits: Indices, logits_stride: Count, width: Count, draws: Indices,
    RUNS: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(draws + row * FIELDS)
    summarise(summaries + row * 2 * RUNS, logits + row * logits_stride, width, temperature, RUNS)


@inline
def _least_weight(heaviest: tensor, masses: tensor, spare: tensor) -> tensor:
    """A weight such that all lighter tokens together surely weigh no more than `spare`."""
    least, lighter = 1.0, INFINITY
    while lighter > spare:
        least *= 0.5
        others = tl.minimum(masses - heaviest, least * RUN)
        lighter = tl.sum(tl.where(heaviest < least, masses, others))
    return least


@inline
def _gather(
    ids: tensor, values: tensor, runs: tensor, count: tensor, logits: tensor, width: tensor,
    floor: tensor, least: tensor, top: tensor, temperature: tensor,
) -> tensor:  # fmt: skip
    """Copies out and counts the tokens of `runs` that have the `floor` merit and `least` weight."""
    length = 0
    for low in range(0, count * RUN, BLOCK):
        index = low + tl.arange(0, BLOCK)
        run = tl.load(runs + index // RUN, index < count * RUN, other=-1)
        token = run * RUN + index % RUN
        logit = tl.load(logits + token, (token >= 0) & (token < width), other=-INFINITY)
        kept = merit_of(logit, run, _weight(logit, top, temperature) >= least) >= floor
        place = length + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(ids + place, token, kept)
        tl.store(values + place, logit, kept)
        length += tl.sum(kept.to(tl.int32))
    return length


@inline
def _measure(
    values: tensor, length: tensor, bound: tensor, top: tensor, temperature: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """The number, the mass and the lowest of the logits that reach `bound`, and the next below."""
    mass, lowest = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), INFINITY, tl.float32)
    count, below = tl.full((BLOCK,), 0, tl.int32), -lowest
    for low in range(0, length, BLOCK):
        index = low + tl.arange(0, BLOCK)
        logit = tl.load(values + index, index < length, other=-INFINITY)
        reached = (logit >= bound) & (index < length)
        count += reached.to(tl.int32)
        mass += tl.where(reached, _weight(logit, top, temperature), 0.0)
        lowest = tl.minimum(lowest, tl.where(reached, logit, INFINITY))
        below = tl.maximum(below, tl.where(reached, -INFINITY, logit))
    return tl.sum(count), tl.sum(mass), tl.min(lowest), tl.max(below)


@inline
def _cut(
    values: tensor, length: tensor, low: tensor, most: tensor, limit: tensor, top: tensor,
    temperature: tensor,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """Keeps the best logits until they are `most` or weigh `limit`, which happens by `low`.

    Gives the last of them, how many of its equals are kept, and the mass of all that are kept.
    """
    high, count_above, mass_above = top, 0, 0.0
    while low < high:  # both are among the logits, so every pass rules out at least one
        middle = tl.minimum(low * 0.5 + high * 0.5, high)
        middle = tl.where(middle > low, middle, high)
        count, mass, lowest, below = _measure(values, length, middle, top, temperature)
        if (count >= most) | (mass >= limit):
            low, most = lowest, tl.minimum(most, count)
        else:
            high, count_above, mass_above = below, count, mass
    each = _weight(low, top, temperature)
    ties = tl.minimum(tl.maximum(tl.ceil((limit - mass_above) / each), 1.0), most - count_above)
    return low, ties.to(tl.int32), mass_above + ties * each


@inline
def _land(weights: tensor, rest: tensor, names: tensor) -> tuple[tensor, tensor]:
    """The last of `names` that weighs something and starts by `rest`, or -1; and all the starts.

    Rounding could miss the first that ends after `rest`, but not this one.
    """
    starts = tl.cumsum(weights, 0) - weights
    return tl.max(tl.where((weights > 0) & (starts <= rest), names, -1)), starts


@Kernel
def _sample(
    tokens: Indices, logits: Indices, logits_stride: Count, width: Count, draws: Indices,
    summaries: Indices, runs: Indices, ids: Indices, values: Indices, RUNS: constexpr,
) -> None:  # fmt: skip
    """`runs` is room to list the runs that are read, and `ids` and `values` for the candidates."""
    row, run = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS)
    logits, draws, runs = logits + row * logits_stride, draws + row * FIELDS, runs + row * RUNS
    ids, values = ids + row * width, values + row * width
    temperature, top_k = tl.load(draws), tl.minimum(tl.load(draws + 1), width).to(tl.int32)
    top_p, min_p, uniform = tl.load(draws + 2), tl.load(draws + 3), tl.load(draws + 4)
    top, peaks, masses = read_summaries(summaries + row * 2 * RUNS, width, temperature, RUNS)
    total, choice = tl.sum(masses), -1  # NaN is not above 0
    if (total > 0) & (temperature == 0):
        token = tl.min(tl.where(peaks == top, run, RUNS)) * RUN + tl.arange(0, RUN)
        logit = tl.load(logits + token, token < width, other=-INFINITY)
        choice = tl.min(tl.where(logit == top, token, width))
    elif total > 0:
        heaviest, least = _weight(peaks, top, temperature), tl.maximum(min_p, LIGHTEST)
        whole = (top_k == 0) & (min_p == 0)  # so that `total` is the mass that top-p takes from
        if whole & (top_p < 1):
            least = tl.maximum(least, _least_weight(heaviest, masses, (1 - top_p) * total))
        wanted = heaviest >= least
        if whole & (top_p >= 1):  # what is left is a draw within one run
            found, starts = _land(tl.where(wanted, masses, 0.0), uniform * total, run)
            wanted = run == found
            uniform = tl.sum(tl.where(wanted, (uniform * total - starts) / masses, 0.0))
        # The best k tokens are no worse than the kth best peak.
        merits, most = merit_of(peaks, run, wanted), tl.where(top_k > 0, top_k, width)
        floor = lowest_kept(merits, most)
        listed = (merits >= floor).to(tl.int32)
        tl.store(runs + tl.cumsum(listed, 0) - 1, run, listed > 0)
        tl.debug_barrier()
        count = tl.sum(listed)
        length = _gather(ids, values, runs, count, logits, width, floor, least, top, temperature)
        tl.debug_barrier()
        # Kept are the candidates above `edge`, and the first `ties` of those equal to it.
        ties, mass, edge, _ = _measure(values, length, -INFINITY, top, temperature)
        most, limit = tl.minimum(most, length), tl.full((), INFINITY, tl.float32)
        if most < length:
            edge, ties, mass = _cut(values, length, edge, most, limit, top, temperature)
        if top_p < 1:
            limit = top_p * tl.where(whole, total, mass)
            edge, ties, mass = _cut(values, length, edge, most, limit, top, temperature)
        rest, low, place = tl.maximum(uniform, 0.0) * mass, 0, -1  # rounding may leave it below 0
        while (low < length) & (rest >= 0):
            index = low + tl.arange(0, BLOCK)
            value = tl.load(values + index, index < length, other=-INFINITY)
            tied = (value == edge).to(tl.int32)
            kept = (value > edge) | ((value == edge) & (tl.cumsum(tied, 0) <= ties))
            weights = tl.where(kept, _weight(value, top, temperature), 0.0)
            place = tl.maximum(place, _land(weights, rest, index)[0])
            rest, ties, low = rest - tl.sum(weights), ties - tl.sum(tied), low + BLOCK
        choice = tl.load(ids + place, place >= 0, other=-1)
    tl.store(tokens + row, choice)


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
        tokens, table = self.buffer((len(draws),), "int32"), self.buffer((len(draws), FIELDS.value))
        self.write(table, draws)
        self.draw(tokens, logits, table)
        return tokens

    def draw(self, tokens: Tensor, logits: Tensor, draws: Tensor) -> None:
        rows, width, take = len(draws), logits.shape[1], self.device.scratch()
        shares, runs = run_sizes(width)
        summaries, given = take(rows, 2, runs), (logits, width, draws)
        lists = *(take(rows, n, dtype=torch.int32) for n in (runs, width)), take(rows, width)
        self._launch(_weigh_runs, (rows, shares), summaries, *given, warps=1, RUNS=runs)
        self._launch(_sample, (rows,), tokens, *given, summaries, *lists, warps=16, RUNS=runs)

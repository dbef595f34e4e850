"""Samples tokens without sorting the vocabulary.

A row of logits is cut into runs of 128. A token's weight is its unnormalised probability, a run's
mass is the sum of its weights, and its peak is its largest logit.

The first kernel uses the whole GPU to find each run's peak and mass. The second has one program for
each row. It finds the runs that may hold a token that the filters keep, and copies out their
candidates. Top-k and top-p then each become a lowest logit, found by bisection among those.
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
from stoker.ops.triton.base import DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, inline
from stoker.ops.triton.numbers import INFINITY, lowest_kept, rank_key

RUN = tl.constexpr(128)  # logits in a run
RUNS_PER_PROGRAM = tl.constexpr(8)  # with few warps, most sums then stay within one warp
BLOCK = tl.constexpr(4096)
MIN_WEIGHT = tl.constexpr(1e-37)  # a token below this is never drawn, since its weight may be 0
LOWEST_LOGIT = tl.constexpr(-3e38)  # about the lowest that is finite
FIELDS = tl.constexpr(len(Draw._fields))  # columns of the table of sampling parameters


def run_sizes(width: int) -> tuple[int, int]:
    """Returns the number of programs that summarise a row, and the kernels' RUNS.

    RUNS is an upper bound on a row's runs. It is the same for all usual vocabularies.
    """
    return cdiv(width, RUNS_PER_PROGRAM.value * RUN.value), next_power_of_2(
        cdiv(width, RUN.value), 2048
    )


@inline
def _weight(logit: tensor, top: tensor, temperature: tensor) -> tensor:
    return tl.exp((logit - top) / tl.where(temperature > 0, temperature, 1.0))


@inline
def summarise(
    summaries: tensor, logits: tensor, width: tensor, temperature: tensor, RUNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Stores the peaks and masses of this program's runs in a row's summaries, [2, RUNS].

    Each mass is relative to its own run's peak. Returns the runs, their tokens and their logits.
    """
    run = tl.program_id(1) * RUNS_PER_PROGRAM + tl.arange(0, RUNS_PER_PROGRAM)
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
    """Returns a row's largest logit, and its runs' peaks and masses.

    The masses are rescaled so that the largest logit weighs 1. A row with NaN gets a NaN mass.
    """
    run = tl.arange(0, RUNS)
    peaks = tl.load(summaries + run, run * RUN < width, other=-INFINITY)
    masses = tl.load(summaries + RUNS + run, run * RUN < width, other=0.0)
    top = tl.max(peaks)
    return top, peaks, masses * _weight(peaks, top, temperature)


@Kernel
def _weigh_runs(
    summaries: Indices,
    logits: Indices,
    logits_stride: Count,
    width: Count,
    draws: Indices,
    RUNS: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(draws + row * FIELDS)
    summarise(summaries + row * 2 * RUNS, logits + row * logits_stride, width, temperature, RUNS)


@inline
def _least_weight(heaviest: tensor, masses: tensor, spare: tensor) -> tensor:
    """Returns a weight such that all lighter tokens together weigh no more than `spare`."""
    least = 1.0
    lighter = INFINITY
    while lighter > spare:
        least *= 0.5
        others = tl.minimum(masses - heaviest, least * RUN)
        lighter = tl.sum(tl.where(heaviest < least, masses, others))
    return least


@inline
def _gather_candidates(
    ids: tensor,
    values: tensor,
    runs: tensor,
    count: tensor,
    logits: tensor,
    width: tensor,
    floor: tensor,
    least: tensor,
    top: tensor,
    temperature: tensor,
) -> tensor:
    """Copies the candidates among `count` runs to `ids` and `values`, and returns their number.

    A candidate has a rank key of at least `floor` and a weight of at least `least`.
    """
    length = 0
    for start in range(0, count * RUN, BLOCK):
        index = start + tl.arange(0, BLOCK)
        run = tl.load(runs + index // RUN, index < count * RUN, other=-1)
        token = run * RUN + index % RUN
        logit = tl.load(logits + token, (token >= 0) & (token < width), other=-INFINITY)
        kept = rank_key(logit, run, _weight(logit, top, temperature) >= least) >= floor
        place = length + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(ids + place, token, kept)
        tl.store(values + place, logit, kept)
        length += tl.sum(kept.to(tl.int32))
    return length


@inline
def _measure_from(
    values: tensor, length: tensor, bound: tensor, top: tensor, temperature: tensor
) -> tuple[tensor, tensor, tensor, tensor]:
    """Returns the count, mass and minimum of the logits from `bound` up, and the next below."""
    mass = tl.full((BLOCK,), 0, tl.float32)
    lowest = tl.full((BLOCK,), INFINITY, tl.float32)
    count = tl.full((BLOCK,), 0, tl.int32)
    below = -lowest
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        logit = tl.load(values + index, index < length, other=-INFINITY)
        reached = (logit >= bound) & (index < length)
        count += reached.to(tl.int32)
        mass += tl.where(reached, _weight(logit, top, temperature), 0.0)
        lowest = tl.minimum(lowest, tl.where(reached, logit, INFINITY))
        below = tl.maximum(below, tl.where(reached, -INFINITY, logit))
    return tl.sum(count), tl.sum(mass), tl.min(lowest), tl.max(below)


@inline
def _find_cutoff(
    values: tensor,
    length: tensor,
    low: tensor,
    max_kept: tensor,
    limit: tensor,
    top: tensor,
    temperature: tensor,
) -> tuple[tensor, tensor, tensor]:
    """Finds where the best logits first number `max_kept` or weigh `limit`.

    The answer must be `low` or higher. Returns the lowest kept logit, how many logits equal to it
    are kept, and the mass of all that are kept.
    """
    high = top
    count_above = 0
    mass_above = 0.0
    while low < high:  # both are among the logits, so every pass rules out at least one
        middle = tl.minimum(low * 0.5 + high * 0.5, high)
        middle = tl.where(middle > low, middle, high)
        count, mass, lowest, below = _measure_from(values, length, middle, top, temperature)
        if (count >= max_kept) | (mass >= limit):
            low = lowest
            max_kept = tl.minimum(max_kept, count)
        else:
            high = below
            count_above = count
            mass_above = mass
    tie_weight = _weight(low, top, temperature)
    ties = tl.minimum(
        tl.maximum(tl.ceil((limit - mass_above) / tie_weight), 1.0), max_kept - count_above
    )
    return low, ties.to(tl.int32), mass_above + ties * tie_weight


@inline
def _pick_by_mass(weights: tensor, rest: tensor, names: tensor) -> tuple[tensor, tensor]:
    """Returns the last of `names` that has weight and whose cumulative mass starts by `rest`.

    That is -1 if there is none. It also returns all those starts. Looking for the first mass that
    ends after `rest` would be simpler, but rounding could leave none.
    """
    starts = tl.cumsum(weights, 0) - weights
    return tl.max(tl.where((weights > 0) & (starts <= rest), names, -1)), starts


@Kernel
def _sample(
    tokens: Indices,
    logits: Indices,
    logits_stride: Count,
    width: Count,
    draws: Indices,
    summaries: Indices,
    runs: Indices,
    ids: Indices,
    values: Indices,
    RUNS: constexpr,
) -> None:
    """Draws one row's token. `runs`, `ids` and `values` are scratch memory.

    `runs` receives the runs that must be read, and `ids` and `values` receive the candidates.
    """
    row = tl.program_id(0).to(tl.int64)
    run = tl.arange(0, RUNS)
    logits += row * logits_stride
    draws += row * FIELDS
    runs += row * RUNS
    ids += row * width
    values += row * width
    temperature = tl.load(draws)
    top_k = tl.minimum(tl.load(draws + 1), width).to(tl.int32)
    top_p = tl.load(draws + 2)
    min_p = tl.load(draws + 3)
    uniform = tl.load(draws + 4)
    top, peaks, masses = read_summaries(summaries + row * 2 * RUNS, width, temperature, RUNS)
    total = tl.sum(masses)
    choice = -1  # it stays so if `total` is NaN
    if (total > 0) & (temperature == 0):
        token = tl.min(tl.where(peaks == top, run, RUNS)) * RUN + tl.arange(0, RUN)
        logit = tl.load(logits + token, token < width, other=-INFINITY)
        choice = tl.min(tl.where(logit == top, token, width))
    elif total > 0:
        heaviest = _weight(peaks, top, temperature)
        least = tl.maximum(min_p, MIN_WEIGHT)
        # Without top-k and min-p, top-p is a share of `total`.
        only_top_p = (top_k == 0) & (min_p == 0)
        if only_top_p & (top_p < 1):
            least = tl.maximum(least, _least_weight(heaviest, masses, (1 - top_p) * total))
        wanted = heaviest >= least
        if only_top_p & (top_p >= 1):  # no filter: pick a run, and then draw within it
            found, starts = _pick_by_mass(tl.where(wanted, masses, 0.0), uniform * total, run)
            wanted = run == found
            uniform = tl.sum(tl.where(wanted, (uniform * total - starts) / masses, 0.0))
        # The best k tokens are no worse than the kth best peak.
        run_keys = rank_key(peaks, run, wanted)
        max_kept = tl.where(top_k > 0, top_k, width)
        floor = lowest_kept(run_keys, max_kept)
        listed = (run_keys >= floor).to(tl.int32)
        tl.store(runs + tl.cumsum(listed, 0) - 1, run, listed > 0)
        tl.debug_barrier()
        count = tl.sum(listed)
        length = _gather_candidates(
            ids=ids,
            values=values,
            runs=runs,
            count=count,
            logits=logits,
            width=width,
            floor=floor,
            least=least,
            top=top,
            temperature=temperature,
        )
        tl.debug_barrier()
        # The filters keep the candidates above `cutoff`, and the first `ties` of those equal to it.
        ties, mass, cutoff, _ = _measure_from(values, length, -INFINITY, top, temperature)
        max_kept = tl.minimum(max_kept, length)
        limit = tl.full((), INFINITY, tl.float32)
        if max_kept < length:
            cutoff, ties, mass = _find_cutoff(
                values=values,
                length=length,
                low=cutoff,
                max_kept=max_kept,
                limit=limit,
                top=top,
                temperature=temperature,
            )
        if top_p < 1:
            limit = top_p * tl.where(only_top_p, total, mass)
            cutoff, ties, mass = _find_cutoff(
                values=values,
                length=length,
                low=cutoff,
                max_kept=max_kept,
                limit=limit,
                top=top,
                temperature=temperature,
            )
        rest = tl.maximum(uniform, 0.0) * mass  # rounding may have left `uniform` below 0
        start = 0
        place = -1
        while (start < length) & (rest >= 0):
            index = start + tl.arange(0, BLOCK)
            value = tl.load(values + index, index < length, other=-INFINITY)
            tied = (value == cutoff).to(tl.int32)
            kept = (value > cutoff) | ((value == cutoff) & (tl.cumsum(tied, 0) <= ties))
            weights = tl.where(kept, _weight(value, top, temperature), 0.0)
            place = tl.maximum(place, _pick_by_mass(weights, rest, index)[0])
            rest -= tl.sum(weights)
            ties -= tl.sum(tied)
            start += BLOCK
        choice = tl.load(ids + place, place >= 0, other=-1)
    tl.store(tokens + row, choice)


@Kernel
def _process_logits(
    out: Indices,
    out_stride: Count,
    logits: Indices,
    logits_stride: Count,
    width: Count,
    draws: Indices,
    tokens: Indices,
) -> None:
    """Finds one row's cutoff as `_sample` does, but among all its logits, and writes the row."""
    row = tl.program_id(0).to(tl.int64)
    out += row * out_stride
    logits += row * logits_stride
    draws += row * FIELDS
    temperature = tl.load(draws)
    top_k = tl.minimum(tl.load(draws + 1), width).to(tl.int32)
    top_p = tl.load(draws + 2)
    min_p = tl.load(draws + 3)
    # The row keeps the logits above `cutoff`, and the first `ties` of those equal to it.
    cutoff = tl.full((), -INFINITY, tl.float32)
    ties = tl.full((), 0, tl.int32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        _, _, _, top = _measure_from(logits, width, INFINITY, 0.0, temperature)
        bound = top + temperature * tl.log(tl.maximum(min_p, MIN_WEIGHT))
        bound = tl.where(min_p > 0, bound, LOWEST_LOGIT)
        ties, mass, cutoff, _ = _measure_from(logits, width, bound, top, temperature)
        max_kept = tl.where(top_k > 0, tl.minimum(top_k, ties), ties)
        limit = tl.full((), INFINITY, tl.float32)
        if (max_kept < ties) & (mass < INFINITY):
            cutoff, ties, mass = _find_cutoff(
                logits, width, cutoff, max_kept, limit, top, temperature
            )
        if (top_p < 1) & (mass < INFINITY):
            cutoff, ties, mass = _find_cutoff(
                logits, width, cutoff, max_kept, top_p * mass, top, temperature
            )
    tl.debug_barrier()  # `out` may be `logits`
    sampled = tl.load(tokens + row)
    for start in range(0, width, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < width, other=-INFINITY)
        tied = (logit == cutoff).to(tl.int32)
        dropped = (logit < cutoff) | ((logit == cutoff) & (tl.cumsum(tied, 0) > ties))
        value = logit / tl.where(temperature > 0, temperature, 1.0)
        value = tl.where(dropped & (token != sampled), -INFINITY, value)
        tl.store(out + token, value, token < width)
        ties -= tl.sum(tied)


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
        count = len(tokens)
        allocate = self.device.scratch()
        ids = allocate(count, dtype=torch.int32)
        added = allocate(count)
        self.write(ids, tokens)
        self.write(added, offsets)
        grid = (cdiv(count, BLOCK.value),)
        self._launch(
            _reweigh,
            grid,
            logits=logits,
            width=len(logits),
            tokens=ids,
            offsets=added,
            count=count,
            penalty=penalty,
            warps=16,
        )

    def sample(self, logits: Tensor, draws: list[Draw]) -> Tensor:
        tokens = self.buffer((len(draws),), "int32")
        table = self.buffer((len(draws), FIELDS.value))
        self.write(table, draws)
        self.draw(tokens, logits, table)
        return tokens

    def process_logits(
        self, out: Tensor, logits: Tensor, draws: list[Draw], tokens: Tensor
    ) -> None:
        table = self.buffer((len(draws), FIELDS.value))
        self.write(table, draws)
        self._launch(
            _process_logits,
            (len(draws),),
            out=out,
            logits=logits,
            width=logits.shape[1],
            draws=table,
            tokens=tokens,
            warps=16,
        )

    def draw(self, tokens: Tensor, logits: Tensor, draws: Tensor) -> None:
        """Samples into `tokens`. `draws` is on the device, with the fields of `Draw` as columns."""
        rows = len(draws)
        width = logits.shape[1]
        programs, runs = run_sizes(width)
        allocate = self.device.scratch()
        summaries = allocate(rows, 2, runs)
        listed_runs = allocate(rows, runs, dtype=torch.int32)
        ids = allocate(rows, width, dtype=torch.int32)
        values = allocate(rows, width)
        self._launch(
            _weigh_runs,
            (rows, programs),
            summaries=summaries,
            logits=logits,
            width=width,
            draws=draws,
            warps=1,
            RUNS=runs,
        )
        self._launch(
            _sample,
            (rows,),
            tokens=tokens,
            logits=logits,
            width=width,
            draws=draws,
            summaries=summaries,
            runs=listed_runs,
            ids=ids,
            values=values,
            warps=16,
            RUNS=runs,
        )

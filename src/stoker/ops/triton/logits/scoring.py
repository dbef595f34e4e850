"""Log-probabilities, ranks and the best few tokens, from the same runs that sampling uses."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.backend import Scores
from stoker.ops.triton.base import DeviceOps, cdiv
from stoker.ops.triton.kernel import Count, Indices, Kernel, inline
from stoker.ops.triton.logits.sampling import RUN, read_summaries, run_sizes, summarise
from stoker.ops.triton.numbers import merit_of

MOST_PICKED = 256  # alternatives are picked one after another; more than these take a sort
SORTED_LOGITS = 1 << 20  # at a time


@inline
def _own(tokens: tensor, width: tensor) -> tensor:
    return tl.minimum(tl.maximum(tl.load(tokens + tl.program_id(0)), 0), width - 1)


@Kernel
def _rank_runs(
    summaries: Indices, leaders: Indices, ahead: Indices, logits: Indices, logits_stride: Count,
    width: Count, tokens: Indices, RUNS: constexpr,
) -> None:  # fmt: skip
    """Also leaves each run's best merit, and how many of its tokens outrank the row's own."""
    row, own = tl.program_id(0).to(tl.int64), _own(tokens, width)
    logits += row * logits_stride
    run, token, logit = summarise(summaries + row * 2 * RUNS, logits, width, 1.0, RUNS)
    merits = merit_of(logit, token, token < width)
    better = merits > merit_of(tl.load(logits + own), own, True)
    tl.store(leaders + row * RUNS + run, tl.max(merits, 1))
    tl.store(ahead + row * RUNS + run, tl.sum(better.to(tl.int32), 1))


@Kernel
def _score(
    ids: Indices, logprobs: Indices, ranks: Indices, best: Count, summaries: Indices,
    leaders: Indices, ahead: Indices, logits: Indices, logits_stride: Count, width: Count,
    tokens: Indices, RUNS: constexpr,
) -> None:  # fmt: skip
    row, run, own = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS), _own(tokens, width)
    logits += row * logits_stride
    ids, logprobs = ids + row * (1 + best), logprobs + row * (1 + best)
    top, _, masses = read_summaries(summaries + row * 2 * RUNS, width, 1.0, RUNS)
    log_total = tl.log(tl.sum(masses))
    tl.store(ranks + row, 1 + tl.sum(tl.load(ahead + row * RUNS + run, run * RUN < width, other=0)))
    tl.store(ids, own)
    tl.store(logprobs, tl.load(logits + own) - top - log_total)
    leading = tl.load(leaders + row * RUNS + run, run * RUN < width, other=-1)
    for place in range(1, 1 + best):  # the best leader gives way to the next of its run
        first = tl.max(leading)
        picked = (~first & 0x7FFFFFFF).to(tl.int32)
        token = picked // RUN * RUN + tl.arange(0, RUN)
        logit = tl.load(logits + token, token < width)
        tl.store(ids + place, picked)
        tl.store(logprobs + place + 0 * token, logit - top - log_total, token == picked)
        merits = merit_of(logit, token, token < width)
        leading = tl.where(leading == first, tl.max(tl.where(merits < first, merits, -1)), leading)


class Scoring(DeviceOps):
    def score(self, logits: Tensor, tokens: Tensor, best: int) -> Scores:
        (rows, width), take = logits.shape, self.device.scratch()
        if (best := min(best, width)) > MOST_PICKED:
            together, twin = cdiv(SORTED_LOGITS, width), super().score
            parts = zip(torch.split(logits, together), torch.split(tokens, together), strict=True)
            return Scores(*map(torch.cat, zip(*(twin(*part, best) for part in parts), strict=True)))
        shares, runs = run_sizes(width)
        leaders, ahead = take(rows, runs, dtype=torch.int64), take(rows, runs, dtype=torch.int32)
        given = take(rows, 2, runs), leaders, ahead, logits, width, tokens
        ids = self.buffer(shape := (rows, 1 + best), "int32")
        scores = Scores(ids, self.buffer(shape), self.buffer((rows,), "int32"))
        self._launch(_rank_runs, (rows, shares), *given, warps=2, RUNS=runs)
        self._launch(_score, (rows,), *scores, best, *given, RUNS=runs)
        return scores

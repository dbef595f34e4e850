"""Computes log-probabilities, ranks and the top tokens, from the runs of `sampling.py`."""

from __future__ import annotations

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.backend import Scores
from stoker.ops.triton.base import DeviceOps, cdiv
from stoker.ops.triton.kernel import Count, Indices, Kernel, inline
from stoker.ops.triton.logits.sampling import RUN, read_summaries, run_sizes, summarise
from stoker.ops.triton.numbers import rank_key

MAX_PICKED = 256  # top tokens are picked one by one up to this many, and sorted beyond it
SORTED_LOGITS = 1 << 20  # the most logits that are sorted at a time


@inline
def _scored_token(tokens: tensor, width: tensor) -> tensor:
    """Returns the token that this program's row scores, clamped to the vocabulary."""
    return tl.minimum(tl.maximum(tl.load(tokens + tl.program_id(0)), 0), width - 1)


@Kernel
def _rank_runs(
    summaries: Indices,
    leaders: Indices,
    ahead: Indices,
    logits: Indices,
    logits_stride: Count,
    width: Count,
    tokens: Indices,
    RUNS: constexpr,
) -> None:
    """Summarises runs as `sampling.py` does, and stores two more values for each.

    `leaders` receives its best rank key, and `ahead` how many of its tokens outrank the scored one.
    """
    row = tl.program_id(0).to(tl.int64)
    scored = _scored_token(tokens, width)
    logits += row * logits_stride
    run, token, logit = summarise(summaries + row * 2 * RUNS, logits, width, 1.0, RUNS)
    keys = rank_key(logit, token, token < width)
    better = keys > rank_key(tl.load(logits + scored), scored, True)
    tl.store(leaders + row * RUNS + run, tl.max(keys, 1))
    tl.store(ahead + row * RUNS + run, tl.sum(better.to(tl.int32), 1))


@Kernel
def _score(
    ids: Indices,
    logprobs: Indices,
    ranks: Indices,
    best: Count,
    summaries: Indices,
    leaders: Indices,
    ahead: Indices,
    logits: Indices,
    logits_stride: Count,
    width: Count,
    tokens: Indices,
    RUNS: constexpr,
) -> None:
    """Writes one row's `Scores`, with the `best` top tokens."""
    row = tl.program_id(0).to(tl.int64)
    run = tl.arange(0, RUNS)
    scored = _scored_token(tokens, width)
    logits += row * logits_stride
    ids = ids + row * (1 + best)
    logprobs = logprobs + row * (1 + best)
    top, _, masses = read_summaries(summaries + row * 2 * RUNS, width, 1.0, RUNS)
    log_total = tl.log(tl.sum(masses))
    tl.store(ranks + row, 1 + tl.sum(tl.load(ahead + row * RUNS + run, run * RUN < width, other=0)))
    tl.store(ids, scored)
    tl.store(logprobs, tl.load(logits + scored) - top - log_total)
    leading = tl.load(leaders + row * RUNS + run, run * RUN < width, other=-1)
    # Each pass takes the best of the runs' leaders, and replaces it with the next of its run.
    for place in range(1, 1 + best):
        first = tl.max(leading)
        picked = (~first & 0x7FFFFFFF).to(tl.int32)
        token = picked // RUN * RUN + tl.arange(0, RUN)
        logit = tl.load(logits + token, token < width)
        tl.store(ids + place, picked)
        tl.store(logprobs + place + 0 * token, logit - top - log_total, token == picked)
        keys = rank_key(logit, token, token < width)
        leading = tl.where(leading == first, tl.max(tl.where(keys < first, keys, -1)), leading)


class Scoring(DeviceOps):
    def _score_by_sorting(self, logits: Tensor, tokens: Tensor, best: int) -> Scores:
        """Runs the reference op on a few rows at a time, which bounds the sort's memory."""
        rows_per_sort = cdiv(SORTED_LOGITS, logits.shape[1])
        parts = []
        for first in range(0, len(logits), rows_per_sort):
            rows = slice(first, first + rows_per_sort)
            parts.append(super().score(logits[rows], tokens[rows], best))
        return Scores(
            ids=torch.cat([part.ids for part in parts]),
            logprobs=torch.cat([part.logprobs for part in parts]),
            ranks=torch.cat([part.ranks for part in parts]),
        )

    def score(self, logits: Tensor, tokens: Tensor, best: int) -> Scores:
        rows, width = logits.shape
        best = min(best, width)
        if best > MAX_PICKED:
            return self._score_by_sorting(logits, tokens, best)
        programs, runs = run_sizes(width)
        allocate = self.device.scratch()
        leaders = allocate(rows, runs, dtype=torch.int64)
        ahead = allocate(rows, runs, dtype=torch.int32)
        summaries = allocate(rows, 2, runs)
        scores = Scores(
            ids=self.buffer((rows, 1 + best), "int32"),
            logprobs=self.buffer((rows, 1 + best)),
            ranks=self.buffer((rows,), "int32"),
        )
        self._launch(
            _rank_runs,
            (rows, programs),
            summaries=summaries,
            leaders=leaders,
            ahead=ahead,
            logits=logits,
            width=width,
            tokens=tokens,
            warps=2,
            RUNS=runs,
        )
        self._launch(
            _score,
            (rows,),
            ids=scores.ids,
            logprobs=scores.logprobs,
            ranks=scores.ranks,
            best=best,
            summaries=summaries,
            leaders=leaders,
            ahead=ahead,
            logits=logits,
            width=width,
            tokens=tokens,
            RUNS=runs,
        )
        return scores

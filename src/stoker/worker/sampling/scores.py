"""Computes log-probabilities under the unmodified logits. They are queued now, and read later."""

import numpy as np

from stoker.contract.messages import Score
from stoker.ops.backend import Backend, Later, upload
from stoker.ops.interface import Array


def score_given(
    ops: Backend, logits: Array, tokens: list[int], num_best: int
) -> Later[list[Score]]:
    return score(ops, logits, upload(ops, np.array(tokens), "int32"), num_best)


def score(ops: Backend, logits: Array, tokens: Array, num_best: int) -> Later[list[Score]]:
    """Scores each row's token, and the `num_best` most likely ones."""
    columns = list(map(ops.read, ops.score(logits, tokens, min(num_best, logits.shape[1]))))
    return lambda: [
        Score(logprobs[0], rank, list(zip(ids, logprobs, strict=True))[1:])
        for ids, logprobs, rank in zip(*(read() for read in columns), strict=True)
    ]


def score_among(
    ops: Backend, logits: Array, tokens: Array, listed: list[int]
) -> Later[list[Score]]:
    """Scores each row's token, and the listed tokens in place of the most likely ones."""
    own = score(ops, logits, tokens, 0)
    others = [score_given(ops, logits, [each] * len(tokens), 0) for each in listed]

    def read() -> list[Score]:
        scores = own()
        for token, column in zip(listed, others, strict=True):
            for whole, other in zip(scores, column(), strict=True):
                whole.best.append((token, other.logprob))
                whole.ranks.append(other.rank)
        return scores

    return read

"""Scores tokens under rows of logits. The scores are queued now, and read later.

With `as_logits`, a score holds the logits themselves in place of their log-probabilities.
"""

import numpy as np

from stoker.contract.messages import Score
from stoker.ops.backend import Backend, Later, upload
from stoker.ops.interface import Array


def score_given(
    ops: Backend, logits: Array, tokens: list[int], num_best: int, as_logits: bool = False
) -> Later[list[Score]]:
    return score(ops, logits, upload(ops, np.array(tokens), "int32"), num_best, as_logits)


def score(
    ops: Backend, logits: Array, tokens: Array, num_best: int, as_logits: bool = False
) -> Later[list[Score]]:
    """Scores each row's token, and the `num_best` most likely ones."""
    scores = ops.score(logits, tokens, min(num_best, logits.shape[1]))
    if as_logits:
        rows = upload(ops, np.arange(len(logits))[:, None], "int32")
        # A row that holds NaN may have any ids, and has to keep its NaN, which fails its request.
        picked = logits[rows, scores.ids.clip(0, logits.shape[1] - 1)]
        scores = scores._replace(logprobs=picked + 0 * scores.logprobs.clip(-1, 0))
    columns = list(map(ops.read, scores))
    return lambda: [
        Score(logprobs[0], rank, list(zip(ids, logprobs, strict=True))[1:])
        for ids, logprobs, rank in zip(*(read() for read in columns), strict=True)
    ]


def score_among(
    ops: Backend, logits: Array, tokens: Array, listed: list[int], as_logits: bool = False
) -> Later[list[Score]]:
    """Scores each row's token, and the listed tokens in place of the most likely ones."""
    own = score(ops, logits, tokens, 0, as_logits)
    others = [score_given(ops, logits, [each] * len(tokens), 0, as_logits) for each in listed]

    def read() -> list[Score]:
        scores = own()
        for token, column in zip(listed, others, strict=True):
            for whole, other in zip(scores, column(), strict=True):
                whole.best.append((token, other.logprob))
                whole.ranks.append(other.rank)
        return scores

    return read

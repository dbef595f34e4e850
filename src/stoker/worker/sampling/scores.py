"""Log-probabilities under the unmodified logits. All are queued now, and read later."""

import numpy as np

from stoker.contract.messages import Score
from stoker.ops.backend import Backend, Later
from stoker.ops.interface import Array
from stoker.weights.blueprint import upload


def score_given(ops: Backend, logits: Array, tokens: list[int], count: int) -> Later[list[Score]]:
    return score(ops, logits, upload(np.array(tokens), ops, "int32"), count)


def score(ops: Backend, logits: Array, tokens: Array, count: int) -> Later[list[Score]]:
    """Of each row's token, with `count` alternatives."""
    columns = list(map(ops.read, ops.score(logits, tokens, min(count, logits.shape[1]))))
    return lambda: [
        Score(logprobs[0], rank, list(zip(ids, logprobs, strict=True))[1:])
        for ids, logprobs, rank in zip(*(read() for read in columns), strict=True)
    ]


def score_among(
    ops: Backend, logits: Array, tokens: Array, listed: list[int]
) -> Later[list[Score]]:
    """Of each row's token, with the listed ones in the place of the best."""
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

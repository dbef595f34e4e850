"""From rows of logits to tokens and scores.

Nothing is remembered between steps: a token depends only on the logits, the request and the
tokens before it, so a request that is recomputed draws the same tokens again.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.messages import Score
from stoker.ops.interface import Array, Draw, Ops
from stoker.schedule.sequence import Sequence

GREEDY_BELOW = 1e-5  # a temperature this small would only overflow
_MASK = 2**64 - 1

Change = tuple[NDArray[Any], float, NDArray[np.float32]]  # the arguments of `Ops.reweigh`


class Sampler:
    def __init__(self, ops: Ops, most_rows: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        self._changed = ops.buffer((most_rows, vocab_size))

    def sample(self, logits: Array, sequences: list[Sequence]) -> list[int]:
        """Each sequence's next token, or -1 if its logits are broken. `logits` is left as it is."""
        changes = [
            (row, change) for row, each in enumerate(sequences) for change in self._changes(each)
        ]
        if changes:
            self._changed[: len(sequences)] = logits
            logits = self._changed[: len(sequences)]
        for row, change in changes:
            self._ops.reweigh(logits[row], *change)
        return self._ops.sample(logits, [self._draw(sequence) for sequence in sequences])

    def score(self, logits: Array, tokens: list[int], counts: list[int]) -> list[Score]:
        """Scores each row's token, with its own count of alternatives."""
        rows = self._ops.score(logits, tokens, min(max(counts), self._vocab_size))
        return [
            Score(logprobs[0], rank, list(zip(ids, logprobs, strict=True))[1 : 1 + count])
            for (ids, logprobs, rank), count in zip(rows, counts, strict=True)
        ]

    def _draw(self, sequence: Sequence) -> Draw:
        params = sequence.request.params
        return Draw(
            temperature=0 if params.temperature < GREEDY_BELOW else params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            uniform=uniform(sequence.request.seed, len(sequence.tokens)),
        )

    def _changes(self, sequence: Sequence) -> Iterator[Change]:
        """Masks, biases and penalties, in the order that vLLM applies them."""
        request, params = sequence.request, sequence.request.params
        if params.allowed_token_ids:
            banned = np.ones(self._vocab_size, bool)
            banned[params.allowed_token_ids] = False
            yield _offset(np.flatnonzero(banned), -np.inf)
        if sequence.generated < params.min_tokens and request.stop_tokens:
            yield _offset(request.stop_tokens, -np.inf)
        if params.logit_bias:
            yield _offset(list(params.logit_bias), list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            seen = np.flatnonzero(np.bincount(sequence.tokens))
            yield seen, params.repetition_penalty, np.zeros(len(seen), np.float32)
        if (params.frequency_penalty or params.presence_penalty) and sequence.generated:
            counts = np.bincount(sequence.tokens[request.prompt_length :])
            made = np.flatnonzero(counts)
            yield _offset(made, -params.frequency_penalty * counts[made] - params.presence_penalty)


def _offset(tokens: Any, offsets: Any) -> Change:
    return np.asarray(tokens), 1.0, np.full(len(tokens), offsets, np.float32)


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else: SplitMix64, indexed by the position."""
    return (_mix(_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(state: int) -> int:
    state &= _MASK
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31

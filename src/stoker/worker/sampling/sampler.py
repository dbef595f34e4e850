"""Samples tokens from rows of logits.

A token depends only on the logits, the request and the tokens before it, so a request that is
recomputed draws the same tokens again.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from stoker.ops.backend import Backend, Draw, Later
from stoker.ops.interface import Array
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import fail_only
from stoker.worker.sampling.constraints import ConstraintState, Mask

GREEDY_BELOW = 1e-5  # a temperature this small would only overflow
DEAD_END = -2  # in place of a token, when a request's constraints allow none
_GREEDY = Draw(temperature=0, top_k=0, top_p=1, min_p=0, uniform=0)
_LOW_64_BITS = 2**64 - 1
_MINUS_INFINITY = np.float32(-np.inf).view(np.uint32)  # its bits; times 0, they are those of 0.0

Change = tuple[NDArray[Any], float, NDArray[np.float32]]  # the arguments of `Backend.reweigh`


class Sampler:
    def __init__(self, ops: Backend, most_rows: int, vocab_size: int) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        self._changed = ops.buffer((most_rows, vocab_size))
        self._bans = ops.buffer((vocab_size,))
        self._constraints: WeakKeyDictionary[Sequence, ConstraintState] = WeakKeyDictionary()

    def sample(self, logits: Array, sequences: list[Sequence]) -> tuple[Array, Later[list[int]]]:
        """Returns each sequence's next token, for the device and for the host. `logits` is kept.

        In a token's place the host may get `DEAD_END`, or -1 if the logits are broken.
        """
        masks: list[Mask | None] = [None] * len(sequences)
        changes: list[tuple[int, Change]] = []
        for row, sequence in enumerate(sequences):
            if samples_plainly(sequence):
                continue
            with fail_only(sequence, on_device=False):
                masks[row] = self._allowed(sequence)
                changes += [(row, change) for change in self._changes(sequence)]
        if changes or any(mask is not None for mask in masks):
            self._changed[: len(sequences)] = logits
            logits = self._changed[: len(sequences)]
        for row, change in changes:
            self._ops.reweigh(logits[row], *change)
        for row, mask in enumerate(masks):
            if mask is not None:
                # Adding is several times faster than assigning to the banned places.
                self._ops.write(self._bans, np.multiply(~mask, _MINUS_INFINITY).view(np.float32))
                logits[row] += self._bans
        draws = [draw_for(each, self._vocab_size) for each in sequences]
        self._latest = logits, draws
        tokens = self._ops.sample(logits, draws)
        for row, state in enumerate(map(self._constraints.get, sequences)):
            replacements = state.replacements() if state else {}
            for sampled, replacement in replacements.items():
                # This is arithmetic on the device, since the next step may read the token there.
                token = tokens[row : row + 1]
                token += (token == sampled) * (replacement - sampled)
        read = self._ops.read(tokens)
        return tokens, lambda: list(map(self._checked, read(), masks))

    def processed_logits(self, rows: slice, tokens: Array) -> Array:
        """Returns the logits that these rows of the latest `sample` drew their `tokens` from.

        They have the penalties, masks, temperature and filters applied. The next call to `sample`
        may overwrite them.
        """
        logits, draws = self._latest
        self._ops.process_logits(self._changed[rows], logits[rows], draws[rows], tokens[rows])
        return self._changed[rows]

    def _checked(self, token: int, mask: Mask | None) -> int:
        if token < 0 and mask is not None and not mask.any():
            return DEAD_END
        return token if 0 <= token < self._vocab_size else -1

    def _allowed(self, sequence: Sequence) -> Mask | None:
        request = sequence.request
        params = sequence.request.params
        state = self._constraint_state(sequence)
        if state and (forced := state.forced()) is not None:
            return self._only([forced])
        mask = state.allowed() if state else None
        ends = state.end_tokens if state else []
        may_end = mask is not None and mask[ends].any()
        banned = [word[-1] for word in request.bad_words if _has_begun(sequence, word)]
        if sequence.num_output_tokens < params.min_tokens:
            banned += request.stop_tokens
        if params.ignore_eos:
            banned += ends
        if params.allowed_token_ids:
            listed = self._only(params.allowed_token_ids)
            mask = listed if mask is None else mask & listed
        if banned:
            mask = np.ones(self._vocab_size, bool) if mask is None else mask
            mask[banned] = False
        # A grammar that is satisfied and cannot go on ends the reply, whatever else says not to.
        return self._only(ends) if may_end and mask is not None and not mask.any() else mask

    def _only(self, tokens: list[int]) -> Mask:
        mask = np.zeros(self._vocab_size, bool)
        mask[tokens] = True
        return mask

    def _constraint_state(self, sequence: Sequence) -> ConstraintState | None:
        request = sequence.request
        if request.constraint is None:
            return None
        if (state := self._constraints.get(sequence)) is None:
            state = self._constraints[sequence] = ConstraintState(request.constraint)
        for token in sequence.tokens[request.prompt_length + state.tokens_read :]:
            state.read(token)
        return state

    def _changes(self, sequence: Sequence) -> Iterator[Change]:
        """Yields the biases and penalties, in the order that vLLM applies them."""
        request = sequence.request
        params = sequence.request.params
        if params.logit_bias:
            yield _offset(list(params.logit_bias), list(params.logit_bias.values()))
        if params.repetition_penalty != 1:
            seen = np.flatnonzero(np.bincount(sequence.tokens))
            yield seen, params.repetition_penalty, np.zeros(len(seen), np.float32)
        if (params.frequency_penalty or params.presence_penalty) and sequence.num_output_tokens:
            counts = np.bincount(sequence.tokens[request.prompt_length :])
            made = np.flatnonzero(counts)
            yield _offset(made, -params.frequency_penalty * counts[made] - params.presence_penalty)


def samples_plainly(sequence: Sequence) -> bool:
    """Returns whether its next token, and every later one, needs no mask, bias or penalty."""
    request = sequence.request
    params = request.params
    return not (
        request.constraint
        or request.bad_words
        or params.allowed_token_ids
        or sequence.num_output_tokens < params.min_tokens
        or params.logit_bias
        or params.repetition_penalty != 1
        or params.frequency_penalty
        or params.presence_penalty
    )


def draw_for(sequence: Sequence, vocab_size: int, ahead: int = 0) -> Draw:
    """Returns how to sample the sequence's next token, or one that is further `ahead`."""
    params = sequence.request.params
    if params.temperature < GREEDY_BELOW:
        return _GREEDY
    return Draw(
        temperature=params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        uniform=uniform(sequence.request.seed, len(sequence.tokens) + ahead),
    )


def _has_begun(sequence: Sequence, word: list[int]) -> bool:
    """Returns whether the output ends with all of the word but its last token."""
    count = len(word) - 1
    return not count or (
        count <= sequence.num_output_tokens
        and sequence.tokens[-1] == word[-2]
        and sequence.tokens[-count:].tolist() == word[:-1]
    )


def _offset(tokens: Any, offsets: Any) -> Change:
    return np.asarray(tokens), 1.0, np.full(len(tokens), offsets, np.float32)


def uniform(seed: int, position: int) -> float:
    """Returns a number in [0, 1) that depends on nothing else, by SplitMix64 at this position."""
    return (_mix(_mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(state: int) -> int:
    state &= _LOW_64_BITS
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _LOW_64_BITS
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _LOW_64_BITS
    return state ^ state >> 31

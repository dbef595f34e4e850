"""What one step gives its requests: queued on the device first, and read later."""

import math
from functools import partial
from itertools import groupby

from stoker.contract.messages import Score, StepOutput
from stoker.ops.backend import Backend, Later
from stoker.ops.interface import Array
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import fail_only
from stoker.worker.sampling.sampler import DEAD_END, Sampler
from stoker.worker.sampling.scores import score, score_among, score_given


class Results:
    def __init__(self, ops: Backend, sampler: Sampler) -> None:
        self.outputs: dict[Sequence, StepOutput] = {}
        self.complete: list[Sequence] = []  # those whose last token the step holds
        self.places: dict[Sequence, int] = {}  # of their next ones, in `Stage.drawn`
        self.readers: list[Later[object]] = []
        self._ops, self._sampler = ops, sampler

    def score_prompts(self, logits: Array, pairs: list[tuple[Sequence, int]]) -> None:
        """Each row has a sequence, and the token that follows in its prompt."""
        end = 0
        for sequence, own in groupby(pairs, key=lambda pair: pair[0]):
            tokens = [token for _, token in own]
            start, end = end, end + len(tokens)
            with fail_only(sequence, on_device=True):
                count = sequence.request.params.prompt_logprobs or 0
                scores = score_given(self._ops, logits[start:end], tokens, count)
                self.readers.append(partial(self._take_prompt_scores, sequence, scores))

    def sample(self, logits: Array, sequences: list[Sequence]) -> Array:
        """Returns the tokens as the device holds them."""
        tokens, read = self._sampler.sample(logits, sequences)
        self.readers.append(partial(self._take_tokens, sequences, read))
        end = 0
        for (count, _), neighbours in groupby(sequences, key=_wanted_scores):
            alike = list(neighbours)
            start, end = end, end + len(alike)
            if count is not None:
                self._score_sampled(logits[start:end], tokens[start:end], alike)
        return tokens

    def read(self) -> None:
        """Waits for all that is queued so far, and appends each token to its sequence."""
        for read in self.readers:
            read()
        self.readers.clear()

    def finish(self) -> list[StepOutput]:
        """What the front has to hear."""
        self.read()
        for sequence in self.complete:
            output, sequence.awaited = self.outputs[sequence], False
            output.finish_reason = output.finish_reason or sequence.finish_reason()
        outputs = [
            StepOutput(output.id, finish_reason="error", fault=each.fault) if each.fault else output
            for each, output in self.outputs.items()
            if not each.ended
        ]
        return [o for o in outputs if o.tokens or o.prompt_scores or o.finish_reason]

    def _score_sampled(self, logits: Array, tokens: Array, alike: list[Sequence]) -> None:
        """All at once. If that fails, then one by one, so that only those to blame end."""
        (count, listed), rows = _wanted_scores(alike[0]), (self._ops, logits, tokens)
        blamed, retried = (alike, []) if len(alike) == 1 else ([], alike)
        with fail_only(*blamed, on_device=True):
            scores = score_among(*rows, listed) if listed else score(*rows, count or 0)
            self.readers.append(partial(self._take_scores, alike, scores))
            return
        for row, sequence in enumerate(retried):
            self._score_sampled(logits[row : row + 1], tokens[row : row + 1], [sequence])

    def _take_prompt_scores(self, sequence: Sequence, read: Later[list[Score]]) -> None:
        with fail_only(sequence, on_device=True):
            self.outputs[sequence].prompt_scores += (scores := read())
            if any(math.isnan(each.logprob) for each in scores):
                self.outputs[sequence].finish_reason = "error"

    def _take_tokens(self, sequences: list[Sequence], read: Later[list[int]]) -> None:
        for sequence, token in zip(sequences, read(), strict=True):
            output = self.outputs[sequence]
            if token < 0:
                output.finish_reason, output.dead_end = "error", token == DEAD_END
            else:
                sequence.tokens.append(token)
                output.tokens.append(token)

    def _take_scores(self, sequences: list[Sequence], read: Later[list[Score]]) -> None:
        with fail_only(*sequences, on_device=True):
            for sequence, each in zip(sequences, read(), strict=True):
                output = self.outputs[sequence]
                if len(output.scores) < len(output.tokens):  # a broken row gave no token
                    output.scores.append(each)


def _wanted_scores(sequence: Sequence) -> tuple[int | None, list[int] | None]:
    return sequence.request.params.logprobs, sequence.request.params.logprob_token_ids

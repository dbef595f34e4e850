"""What one step gives its requests. It is queued on the device first, and read later."""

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


class StepResults:
    def __init__(self, ops: Backend, sampler: Sampler, logprobs_mode: str = "raw_logprobs") -> None:
        self.outputs: dict[Sequence, StepOutput] = {}
        self.at_last_token: list[Sequence] = []  # those whose last known token is in the step
        self.sample_indices: dict[Sequence, int] = {}  # in the model runner's `sampled_tokens`
        self.readers: list[Later[object]] = []  # each waits for one result, and records it
        self._ops = ops
        self._sampler = sampler
        self._is_processed = logprobs_mode.startswith("processed")
        self._gives_logits = logprobs_mode.endswith("logits")

    def score_prompts(self, logits: Array, next_tokens: list[tuple[Sequence, int]]) -> None:
        """Each row comes with its sequence, and the token that follows in that one's prompt."""
        end = 0
        for sequence, own in groupby(next_tokens, key=lambda pair: pair[0]):
            tokens = [token for _, token in own]
            start, end = end, end + len(tokens)
            with fail_only(sequence, on_device=True):
                num_best = sequence.request.params.prompt_logprobs or 0
                as_logits = self._gives_logits and not sequence.request.needs_raw_logprobs
                scores = score_given(self._ops, logits[start:end], tokens, num_best, as_logits)
                self.readers.append(partial(self._take_prompt_scores, sequence, scores))

    def sample(self, logits: Array, sequences: list[Sequence]) -> Array:
        """Samples and scores a token for each row. Returns the tokens as the device holds them."""
        tokens, read = self._sampler.sample(logits, sequences)
        self.readers.append(partial(self._take_tokens, sequences, read))
        end = 0
        for (num_best, _, is_raw), neighbours in groupby(sequences, key=_wanted_scores):
            alike = list(neighbours)
            start, end = end, end + len(alike)
            if num_best is not None:
                scored = logits[start:end]
                if self._is_processed and not is_raw:
                    scored = self._sampler.processed_logits(slice(start, end), tokens)
                self._score_sampled(scored, tokens[start:end], alike)
        return tokens

    def read(self) -> None:
        """Waits for all that is queued so far, and appends each token to its sequence."""
        for read in self.readers:
            read()
        self.readers.clear()

    def finish(self) -> list[StepOutput]:
        """Returns the outputs that have something to tell the front."""
        self.read()
        for sequence in self.at_last_token:
            sequence.is_sampling = False
            output = self.outputs[sequence]
            output.finish_reason = output.finish_reason or sequence.finish_reason()
        outputs = []
        for sequence, output in self.outputs.items():
            if sequence.is_finished:
                continue
            if sequence.fault:
                outputs.append(StepOutput(output.id, finish_reason="error", fault=sequence.fault))
            elif output.tokens or output.prompt_scores or output.finish_reason:
                outputs.append(output)
        return outputs

    def _score_sampled(self, logits: Array, tokens: Array, alike: list[Sequence]) -> None:
        """Scores all rows at once. If that fails, it goes row by row to find the culprit."""
        num_best, listed, is_raw = _wanted_scores(alike[0])
        as_logits = self._gives_logits and not is_raw
        is_single = len(alike) == 1
        blamed = alike if is_single else []
        with fail_only(*blamed, on_device=True):
            if listed:
                scores = score_among(self._ops, logits, tokens, listed, as_logits)
            else:
                scores = score(self._ops, logits, tokens, num_best or 0, as_logits)
            self.readers.append(partial(self._take_scores, alike, scores))
            return
        if not is_single:
            for row, sequence in enumerate(alike):
                self._score_sampled(logits[row : row + 1], tokens[row : row + 1], [sequence])

    def _take_prompt_scores(self, sequence: Sequence, read: Later[list[Score]]) -> None:
        with fail_only(sequence, on_device=True):
            scores = read()
            self.outputs[sequence].prompt_scores += scores
            if any(math.isnan(each.logprob) for each in scores):
                self.outputs[sequence].finish_reason = "error"

    def _take_tokens(self, sequences: list[Sequence], read: Later[list[int]]) -> None:
        for sequence, token in zip(sequences, read(), strict=True):
            output = self.outputs[sequence]
            if token < 0:
                output.finish_reason = "error"
                output.dead_end = token == DEAD_END
            else:
                sequence.tokens.append(token)
                output.tokens.append(token)

    def _take_scores(self, sequences: list[Sequence], read: Later[list[Score]]) -> None:
        with fail_only(*sequences, on_device=True):
            for sequence, each in zip(sequences, read(), strict=True):
                output = self.outputs[sequence]
                if len(output.scores) < len(output.tokens):  # A broken row gave no token.
                    output.scores.append(each)


def _wanted_scores(sequence: Sequence) -> tuple[int | None, list[int] | None, bool]:
    request = sequence.request
    return request.params.logprobs, request.params.logprob_token_ids, request.needs_raw_logprobs

"""Rank 0's side of a planned step: launches it, and later samples and scores."""

import math
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import TypeVar

from stoker.contract.messages import Output
from stoker.models.vision import Tower
from stoker.ops.interface import Array
from stoker.schedule.scheduler import Chunk, Plan
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import own_work
from stoker.worker.pictures import Pictures, covered
from stoker.worker.sampler import DEAD_END, Sampler
from stoker.worker.sizing import LOGIT_ROWS
from stoker.worker.stage import Run, Stage, Step

T = TypeVar("T")


class Runner:
    def __init__(self, stage: Stage, tower: Tower | None) -> None:
        self._stage = stage
        self._pictures = tower and Pictures(stage.ops, tower, stage.model)
        self._sampler = Sampler(stage.ops, LOGIT_ROWS, stage.model.config.vocab_size)

    def run(self, chunks: list[Chunk]) -> list[Output]:
        """A whole step that no scheduler planned."""
        plan = Plan()
        plan.chunks = chunks
        self.launch(plan)
        return self.finish(chunks)

    def launch(self, plan: Plan) -> Step:
        tokens: list[int] = []
        shown = []  # pictures' tokens in this step, each with its first row
        for chunk in plan.chunks:
            first = len(tokens) - chunk.start
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            tokens += plan.drafts.get(chunk.sequence, ())
            for picture, positions in covered(chunk):
                tokens[first + positions.start : first + positions.stop] = [-1] * len(positions)
                shown.append((chunk.sequence, picture, positions, first + positions.start))
        runs = [
            Run(start, end, each.slot, each.pages.tobytes()) for each, start, end in plan.chunks
        ]

        def place_pictures() -> None:
            for each in shown:
                assert self._pictures
                self._pictures.place(*each)

        self._stage.launch(step := Step(tokens, runs, plan.restores, plan.saves), place_pictures)
        return step

    def finish(self, chunks: list[Chunk]) -> list[Output]:
        """Of the oldest step in flight. Appends each new token to its sequence, and returns what
        the front has to hear."""
        starts = [0, *accumulate(end - start for _, start, end in chunks)]
        self._stage.collect(starts[-1])
        outputs = {sequence: Output(sequence.request.id) for sequence, _, _ in chunks}
        scored: list[tuple[int, tuple[Sequence, int]]] = []
        sampled: list[tuple[int, Sequence]] = []
        complete: list[Sequence] = []
        for (sequence, start, end), row in zip(chunks, starts, strict=False):
            unscored = sequence.unscored
            for position in range(max(start, unscored.start), min(end, unscored.stop)):
                scored.append((row + position - start, (sequence, sequence.tokens[position + 1])))
            sequence.unscored = range(max(end, unscored.start), unscored.stop)
            if end >= len(sequence.tokens):
                complete.append(sequence)
                if not sequence.finish_reason():
                    sampled.append((row + len(sequence.tokens) - 1 - start, sequence))

        for logits, pairs in self._logit_slices(scored):
            self._score_prompts(logits, pairs, outputs)
        self._sample_rows(sampled, outputs)
        for sequence in complete:
            output = outputs[sequence]
            output.finish_reason = output.finish_reason or sequence.finish_reason()
        for sequence, output in outputs.items():
            if sequence.fault:
                outputs[sequence] = Output(output.id, finish_reason="error", fault=sequence.fault)
        return [o for o in outputs.values() if o.tokens or o.prompt_scores or o.finish_reason]

    def _logit_slices(self, wanted: list[tuple[int, T]]) -> Iterator[tuple[Array, list[T]]]:
        """The logits of these rows, a bounded number at a time, with what came beside each row."""
        for first in range(0, len(wanted), LOGIT_ROWS):
            part = wanted[first : first + LOGIT_ROWS]
            yield self._stage.logits([row for row, _ in part]), [item for _, item in part]

    def _score_prompts(
        self, logits: Array, pairs: list[tuple[Sequence, int]], outputs: dict[Sequence, Output]
    ) -> None:
        end = 0
        for sequence, own in groupby(pairs, key=lambda pair: pair[0]):
            tokens = [token for _, token in own]
            start, end = end, end + len(tokens)
            with own_work(sequence, on_device=True):
                count = sequence.request.params.prompt_logprobs or 0
                scores = self._sampler.score(logits[start:end], tokens, count)
                outputs[sequence].prompt_scores += scores
                if any(math.isnan(score.logprob) for score in scores):
                    outputs[sequence].finish_reason = "error"

    def _sample_rows(
        self, sampled: list[tuple[int, Sequence]], outputs: dict[Sequence, Output]
    ) -> None:
        for logits, sequences in self._logit_slices(sampled):
            self._sample(logits, sequences, outputs)

    def _sample(
        self, logits: Array, sequences: list[Sequence], outputs: dict[Sequence, Output]
    ) -> None:
        tokens = self._sampler.sample(logits, sequences)
        for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
            output, params = outputs[sequence], sequence.request.params
            if token < 0:
                output.finish_reason, output.dead_end = "error", token == DEAD_END
                continue
            sequence.tokens.append(token)
            output.tokens.append(token)
            if params.logprobs is not None:
                with own_work(sequence, on_device=True):
                    score = self._sampler.score_sampled(logits[row : row + 1], token, params)
                    output.scores.append(score)

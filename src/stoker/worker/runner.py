"""Rank 0's side of a planned step: `launch`, later `draw`, and then `finish`.

Only `finish` waits for the device. So the next step may be launched before it, and take its tokens
from where they were drawn.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, groupby
from typing import TypeVar

from stoker.contract.messages import Output, Score
from stoker.models.vision import Tower
from stoker.ops.interface import Array, Later
from stoker.schedule.scheduler import Chunk, Plan
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import own_work
from stoker.worker.pictures import Pictures, covered
from stoker.worker.sampler import DEAD_END, Sampler
from stoker.worker.scores import score, score_among, score_given
from stoker.worker.sizing import LOGIT_ROWS
from stoker.worker.stage import Run, Stage, Step

T = TypeVar("T")


class Runner:
    overlaps = True  # whether a step may be planned between another's `draw` and `finish`

    def __init__(self, stage: Stage, tower: Tower | None) -> None:
        self._stage = stage
        self._pictures = tower and Pictures(stage.ops, tower, stage.model)
        self._sampler = Sampler(stage.ops, LOGIT_ROWS, stage.model.config.vocab_size)
        # Of the step that is drawn and not finished:
        self._outputs: dict[Sequence, Output] = {}
        self._complete: list[Sequence] = []  # those whose last token it holds
        self._places: dict[Sequence, int] = {}  # of their next ones, in `Stage.drawn`
        self._readers: list[Later[object]] = []  # that bring its results into `_outputs`

    def run(self, chunks: list[Chunk]) -> list[Output]:
        """A whole step that no scheduler planned."""
        plan = Plan()
        plan.chunks = chunks
        self.launch(plan)
        self.draw(chunks)
        return self.finish()

    def launch(self, plan: Plan) -> Step:
        tokens: list[int] = []
        drawn = []
        shown = []  # pictures' tokens in this step, each with its first row
        for chunk in plan.chunks:
            first = len(tokens) - chunk.start
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            tokens += plan.drafts.get(chunk.sequence, ())
            if len(tokens) < first + chunk.end:  # its token is awaited
                drawn.append((len(tokens), self._places[chunk.sequence]))
                tokens.append(-1)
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

        step = Step(tokens, runs, plan.restores, plan.saves, drawn)
        self._stage.launch(step, place_pictures)
        return step

    def draw(self, chunks: list[Chunk]) -> None:
        """Queues the sampling and scoring of the oldest step in flight."""
        starts = [0, *accumulate(end - start for _, start, end in chunks)]
        self._stage.collect(starts[-1])
        scored: list[tuple[int, tuple[Sequence, int]]] = []
        sampled: list[tuple[int, Sequence]] = []
        for (sequence, start, end), row in zip(chunks, starts, strict=False):
            if sequence.ended:
                continue
            self._outputs[sequence], unscored = Output(sequence.request.id), sequence.unscored
            for position in range(max(start, unscored.start), min(end, unscored.stop)):
                scored.append((row + position - start, (sequence, sequence.tokens[position + 1])))
            sequence.unscored = range(max(end, unscored.start), unscored.stop)
            if end >= len(sequence.tokens):
                self._complete.append(sequence)
                if not sequence.finish_reason():
                    sampled.append((row + len(sequence.tokens) - 1 - start, sequence))
        for logits, pairs in self._logit_slices(scored):
            self._score_prompts(logits, pairs)
        self._sample_rows(sampled)
        if not self._readers:  # a device's fault has to show while its step counts as in flight
            self._readers.append(self._stage.ops.read(self._stage.drawn[:1]))

    def finish(self) -> list[Output]:
        """Appends each drawn token to its sequence, and returns what the front has to hear."""
        self._read()
        for sequence in self._complete:
            output, sequence.awaited = self._outputs[sequence], False
            output.finish_reason = output.finish_reason or sequence.finish_reason()
        outputs = [
            Output(output.id, finish_reason="error", fault=each.fault) if each.fault else output
            for each, output in self._outputs.items()
            if not each.ended
        ]
        self._outputs, self._complete, self._places = {}, [], {}
        return [o for o in outputs if o.tokens or o.prompt_scores or o.finish_reason]

    def _read(self) -> None:
        for read in self._readers:
            read()
        self._readers.clear()

    def _logit_slices(self, wanted: list[tuple[int, T]]) -> Iterator[tuple[Array, list[T]]]:
        """The logits of these rows, a bounded number at a time, with what came beside each row."""
        for first in range(0, len(wanted), LOGIT_ROWS):
            part = wanted[first : first + LOGIT_ROWS]
            yield self._stage.logits([row for row, _ in part]), [item for _, item in part]

    def _score_prompts(self, logits: Array, pairs: list[tuple[Sequence, int]]) -> None:
        end = 0
        for sequence, own in groupby(pairs, key=lambda pair: pair[0]):
            tokens = [token for _, token in own]
            start, end = end, end + len(tokens)
            with own_work(sequence, on_device=True):
                count = sequence.request.params.prompt_logprobs or 0
                scores = score_given(self._stage.ops, logits[start:end], tokens, count)
                self._readers.append(partial(self._take_prompt_scores, sequence, scores))

    def _take_prompt_scores(self, sequence: Sequence, read: Later[list[Score]]) -> None:
        with own_work(sequence, on_device=True):
            self._outputs[sequence].prompt_scores += (scores := read())
            if any(math.isnan(each.logprob) for each in scores):
                self._outputs[sequence].finish_reason = "error"

    def _sample_rows(self, sampled: list[tuple[int, Sequence]]) -> None:
        for logits, sequences in self._logit_slices(sampled):
            first = len(self._places)
            self._stage.drawn[first : first + len(sequences)] = self._sample(logits, sequences)
            for place, sequence in enumerate(sequences, first):
                self._places[sequence], sequence.awaited = place, True

    def _sample(self, logits: Array, sequences: list[Sequence]) -> Array:
        tokens, read = self._sampler.sample(logits, sequences)
        self._readers.append(partial(self._take_tokens, sequences, read))
        end = 0
        for (count, _), alike in groupby(sequences, key=_wanted_scores):
            group = list(alike)
            start, end = end, end + len(group)
            if count is not None:
                self._score_sampled(logits[start:end], tokens[start:end], group)
        return tokens

    def _score_sampled(self, logits: Array, tokens: Array, alike: list[Sequence]) -> None:
        """All at once. If that fails, then one by one, so that only those to blame end."""
        (count, listed), rows = _wanted_scores(alike[0]), (self._stage.ops, logits, tokens)
        blamed, retried = (alike, []) if len(alike) == 1 else ([], alike)
        with own_work(*blamed, on_device=True):
            scores = score_among(*rows, listed) if listed else score(*rows, count or 0)
            self._readers.append(partial(self._take_scores, alike, scores))
            return
        for row, sequence in enumerate(retried):
            self._score_sampled(logits[row : row + 1], tokens[row : row + 1], [sequence])

    def _take_tokens(self, sequences: list[Sequence], read: Later[list[int]]) -> None:
        for sequence, token in zip(sequences, read(), strict=True):
            output = self._outputs[sequence]
            if token < 0:
                output.finish_reason, output.dead_end = "error", token == DEAD_END
            else:
                sequence.tokens.append(token)
                output.tokens.append(token)

    def _take_scores(self, sequences: list[Sequence], read: Later[list[Score]]) -> None:
        with own_work(*sequences, on_device=True):
            for sequence, each in zip(sequences, read(), strict=True):
                if len((output := self._outputs[sequence]).scores) < len(output.tokens):
                    output.scores.append(each)


def _wanted_scores(sequence: Sequence) -> tuple[int | None, list[int] | None]:
    return sequence.request.params.logprobs, sequence.request.params.logprob_token_ids

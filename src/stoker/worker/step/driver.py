"""Rank 0's side of a planned step: `launch`, later `draw`, and then `finish`.

Only `finish` waits for the device. So the next step may be launched before it, and take its tokens
from where they were drawn.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import TypeVar

from stoker.contract.messages import StepOutput
from stoker.models.vision import Tower
from stoker.ops.interface import Array
from stoker.schedule.scheduler import Chunk, StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.sampling.sampler import Sampler
from stoker.worker.startup.sizing import LOGIT_ROWS
from stoker.worker.step.images import Pictures, covered
from stoker.worker.step.model_runner import Run, Stage, Step
from stoker.worker.step.results import Results

T = TypeVar("T")


class Runner:
    overlaps = True  # whether a step may be planned between another's `draw` and `finish`

    def __init__(self, stage: Stage, tower: Tower | None) -> None:
        self._stage = stage
        self._pictures = tower and Pictures(stage.ops, tower, stage.model)
        self._sampler = Sampler(stage.ops, LOGIT_ROWS, stage.model.config.vocab_size)
        self._results = Results(stage.ops, self._sampler)  # of the step between `draw` and `finish`

    def run(self, chunks: list[Chunk]) -> list[StepOutput]:
        """A whole step that no scheduler planned."""
        plan = StepPlan()
        plan.chunks = chunks
        self.launch(plan)
        self.draw(chunks)
        return self.finish()

    def launch(self, plan: StepPlan) -> Step:
        tokens: list[int] = []
        drawn = []
        shown = []  # pictures' tokens in this step, each with its first row
        for chunk in plan.chunks:
            first = len(tokens) - chunk.start
            tokens += chunk.sequence.tokens[chunk.start : chunk.end]
            tokens += plan.drafts.get(chunk.sequence, ())
            if len(tokens) < first + chunk.end:  # its token is awaited
                drawn.append((len(tokens), self._results.places[chunk.sequence]))
                tokens.append(-1)
            for tile, positions in covered(chunk):
                tokens[first + positions.start : first + positions.stop] = [-1] * len(positions)
                shown.append((chunk.sequence, tile, positions, first + positions.start))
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
        results = self._results
        scored: list[tuple[int, tuple[Sequence, int]]] = []
        sampled: list[tuple[int, Sequence]] = []
        for (sequence, start, end), row in zip(chunks, starts, strict=False):
            if sequence.ended:
                continue
            results.outputs[sequence], unscored = StepOutput(sequence.request.id), sequence.unscored
            for position in range(max(start, unscored.start), min(end, unscored.stop)):
                scored.append((row + position - start, (sequence, sequence.tokens[position + 1])))
            sequence.unscored = range(max(end, unscored.start), unscored.stop)
            if end >= len(sequence.tokens):
                results.complete.append(sequence)
                if not sequence.finish_reason():
                    sampled.append((row + len(sequence.tokens) - 1 - start, sequence))
        for logits, pairs in self._logit_slices(scored):
            results.score_prompts(logits, pairs)
        self._sample_rows(sampled)
        # Waiting for every step keeps the queue short, and shows a fault while its step is noted.
        if not results.readers:
            results.readers.append(self._stage.ops.read(self._stage.drawn[:1]))

    def finish(self) -> list[StepOutput]:
        """Of the step that was drawn. Its sequences gain their tokens."""
        results, self._results = self._results, Results(self._stage.ops, self._sampler)
        return results.finish()

    def _logit_slices(self, wanted: list[tuple[int, T]]) -> Iterator[tuple[Array, list[T]]]:
        """The logits of these rows, a bounded number at a time, with what came beside each row."""
        for first in range(0, len(wanted), LOGIT_ROWS):
            part = wanted[first : first + LOGIT_ROWS]
            yield self._stage.logits([row for row, _ in part]), [item for _, item in part]

    def _sample_rows(self, sampled: list[tuple[int, Sequence]]) -> None:
        results = self._results
        for logits, sequences in self._logit_slices(sampled):
            first = len(results.places)
            self._stage.drawn[first : first + len(sequences)] = results.sample(logits, sequences)
            for place, sequence in enumerate(sequences, first):
                results.places[sequence], sequence.awaited = place, True

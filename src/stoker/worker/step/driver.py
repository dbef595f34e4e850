"""Rank 0's side of a scheduled step: `launch`, later `sample`, and then `finish`.

Only `finish` waits for the device. So the next step may be launched before it, and then reads its
tokens from where the sampler left them on the device.
"""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

from stoker.contract.messages import StepOutput
from stoker.layers.embedding import NO_TOKEN
from stoker.layers.mixers.attention import LOOK_AHEAD
from stoker.ops.interface import Array
from stoker.schedule.plan import Chunk, StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.sampling.sampler import Sampler
from stoker.worker.step.commands import (
    ChunkInput,
    ComputeLogits,
    ReceiveHidden,
    RunStep,
    page_tables_of,
)
from stoker.worker.step.executor import Executor
from stoker.worker.step.histories import TokenHistories
from stoker.worker.step.hooks import SampleRow, StepHook
from stoker.worker.step.image_positions import ImagePositions
from stoker.worker.step.images import ImageEncoder, TileRows, look_ahead, tile_rows
from stoker.worker.step.model_runner import LOGIT_ROWS
from stoker.worker.step.results import StepResults

T = TypeVar("T")


class LaunchedStep(NamedTuple):
    plan: StepPlan
    step: RunStep


class StepDriver:
    def __init__(
        self,
        executor: Executor,
        hooks: list[StepHook],
        images: ImageEncoder | None = None,
        logprobs_mode: str = "raw_logprobs",
    ) -> None:
        self.hooks = hooks
        self.in_flight: deque[LaunchedStep] = deque()  # launched and not finished, oldest first
        self.is_sampling = False  # whether the oldest is between `sample` and `finish`
        self._executor = executor
        runner = self._runner = executor.runner
        self._images = images
        self._logprobs_mode = logprobs_mode
        self._image_positions = ImagePositions(runner.model)
        self._histories = TokenHistories(runner.model)
        self._sampler = Sampler(runner.ops, LOGIT_ROWS, runner.model.head.vocab_size)
        self._results = StepResults(runner.ops, self._sampler, logprobs_mode)  # of the oldest step

    @property
    def allows_overlap(self) -> bool:
        """An n-gram table is read on the host, which must first have the last step's tokens."""
        return not self._histories.reach and all(hook.allows_overlap for hook in self.hooks)

    @property
    def are_steps_plain(self) -> bool:
        """Whether a step of text needs only its tokens and pages, and ends before it returns."""
        runner = self._runner
        return not (self.hooks or self._histories.reach or runner.ring or runner.ops.asynchronous)

    def run(self, chunks: list[Chunk]) -> list[StepOutput]:
        """Runs a whole step that no scheduler planned."""
        plan = StepPlan()
        for chunk in chunks:
            plan.add(chunk)
        self.launch(plan)
        self.sample()
        return self.finish()

    def launch(self, plan: StepPlan) -> None:
        """Starts the step's forward pass on every rank."""
        step, tiles = self._step_inputs(plan)
        for hook in self.hooks:
            hook.before_launch(plan, step)
        self._executor.broadcast(step)
        self._runner.prepare(step)
        for each in tiles:
            assert self._images
            self._images.embed(each)
        self._runner.forward(step)
        self.in_flight.append(LaunchedStep(plan, step))
        for hook in self.hooks:
            hook.after_launch(plan, step)

    def sample(self) -> None:
        """Queues the sampling and the scoring of the oldest step in flight."""
        plan = self.in_flight[0].plan
        results = self._results
        self.is_sampling = True
        if self._runner.ring:
            self._executor.execute(ReceiveHidden(plan.num_tokens))
        prompt_rows, sample_rows = self._rows_for_the_head(plan)
        for logits, next_tokens in logits_in_slices(self._executor, prompt_rows):
            results.score_prompts(logits, next_tokens)
        for hook in self.hooks:
            sample_rows = hook.take_rows(plan, sample_rows, results)
        for logits, sequences in logits_in_slices(self._executor, sample_rows):
            first = len(results.sample_indices)
            tokens = results.sample(logits, sequences)
            self._runner.sampled_tokens[first : first + len(sequences)] = tokens
            for index, sequence in enumerate(sequences, first):
                results.sample_indices[sequence] = index
                sequence.is_sampling = True
        # Waiting for every step keeps the GPU's queue short. It also makes a GPU's error appear
        # while the `StepNote` still names this step.
        if not results.readers:
            results.readers.append(self._runner.ops.read(self._runner.sampled_tokens[:1]))

    def finish(self) -> list[StepOutput]:
        """Waits for the oldest step, appends each new token to its sequence, and returns them."""
        outputs = self._results.finish()
        self._results = StepResults(self._runner.ops, self._sampler, self._logprobs_mode)
        self.is_sampling = False
        plan, step = self.in_flight.popleft()
        for hook in self.hooks:
            hook.after_finish(plan, step, outputs)
        return outputs

    def _step_inputs(self, plan: StepPlan) -> tuple[RunStep, list[TileRows]]:
        step = RunStep([], [], plan.copies_in, plan.copies_out)
        step.row_inputs |= self._image_positions.row_inputs(plan.chunks)
        step.histories = self._histories.of(plan.chunks, plan.drafts)
        tokens = step.tokens
        tiles = []
        for chunk in plan.chunks:
            sequence, start, end = chunk
            first_row = len(tokens)
            tokens += sequence.tokens[start:end]
            tokens += plan.drafts.get(sequence, ())
            if len(tokens) - first_row < end - start:  # Its token is still on the device.
                step.sampled_rows.append((len(tokens), self._results.sample_indices[sequence]))
                tokens.append(NO_TOKEN)
            for each in tile_rows(chunk, first_row):
                tokens[each.rows.start : each.rows.stop] = [NO_TOKEN] * len(each.rows)
                tiles.append(each)
            step.chunks.append(
                ChunkInput(start, end, sequence.state_slot, page_tables_of(sequence))
            )
        if tiles and self._runner.model.config.images_see_ahead:
            step.row_inputs[LOOK_AHEAD] = look_ahead(tiles, len(tokens))
        return step, tiles

    def _rows_for_the_head(
        self, plan: StepPlan
    ) -> tuple[list[tuple[int, tuple[Sequence, int]]], list[SampleRow]]:
        """Returns the rows that score a prompt, each with its next token, and those to sample."""
        prompt_rows = []
        sample_rows = []
        first_rows = accumulate((end - start for _, start, end in plan.chunks), initial=0)
        for (sequence, start, end), first_row in zip(plan.chunks, first_rows, strict=False):
            if sequence.is_finished:
                continue
            self._results.outputs[sequence] = StepOutput(sequence.id)
            if unscored := sequence.unscored_positions:
                for position in range(max(start, unscored.start), min(end, unscored.stop)):
                    next_token = sequence.tokens[position + 1]
                    prompt_rows.append((first_row + position - start, (sequence, next_token)))
                sequence.unscored_positions = range(max(end, unscored.start), unscored.stop)
            if end >= len(sequence.tokens):
                self._results.at_last_token.append(sequence)
                if not sequence.finish_reason():
                    sample_rows.append((first_row + len(sequence.tokens) - 1 - start, sequence))
        return prompt_rows, sample_rows


def logits_in_slices(
    executor: Executor, rows: list[tuple[int, T]]
) -> Iterator[tuple[Array, list[T]]]:
    """Yields these rows' logits, `LOGIT_ROWS` at a time, with the item that came with each row."""
    for first in range(0, len(rows), LOGIT_ROWS):
        part = rows[first : first + LOGIT_ROWS]
        logits = executor.execute(ComputeLogits([row for row, _ in part]))
        yield logits, [item for _, item in part]

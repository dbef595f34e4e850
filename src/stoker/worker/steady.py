"""Runs the steps in which the same sequences only decode, with as little Python as possible.

A step streams its weights through the CPU's caches, so the code between two steps runs cold, and
all other threads wait for it. Most steps change nothing but their tokens and positions. These skip
the planning and the general handling of results, and give the same tokens as `Worker.run` would.
If no reply is streamed, the backend even repeats a step by itself, up to the end of a page.
"""

import select
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from stoker.contract.channel import StepShape
from stoker.contract.messages import Report, StepOutput
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence
from stoker.worker.sampling.sampler import draw_for, samples_plainly
from stoker.worker.step.commands import ChunkInput, ComputeLogits, CopyOut, RunStep, page_tables_of
from stoker.worker.step.executor import Executor
from stoker.worker.step.model_runner import LOGIT_ROWS

if TYPE_CHECKING:
    from stoker.worker.step.profile import Profile

# If no reply is streamed, the steps of about this long share a report. The front competes with the
# kernels for the cores, and waking it costs far more than a token does.
REPORT_SECONDS = 0.1


class SteadyDecoding:
    """It needs steps that are plain, as `StepDriver.are_steps_plain` says."""

    def __init__(self, scheduler: Scheduler, executor: Executor, profile: "Profile | None") -> None:
        self._scheduler = scheduler
        self._executor = executor
        self._profile = profile
        self._runner = executor.runner
        self._vocab_size = self._runner.model.head.vocab_size

    def run(self, descriptor: int, note: Callable[[StepShape], object]) -> Iterator[Report]:
        """Runs steps until a request ends, the pages run out or `descriptor` is readable.

        It yields their reports, which are none if the next step has to be planned. `note` is told
        the shape of what runs next, and an empty one at the end.
        """
        sequences = self._scheduler.steady_decodes()
        if not sequences or not all(map(_needs_only_tokens, sequences)):
            return
        is_streamed = any(sequence.request.is_streamed for sequence in sequences)
        may_repeat = not is_streamed and self._can_repeat(len(sequences))
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)

        pending = _Pending(sequences)
        while not pending.has_ended and not poller.poll(0):
            began = time.perf_counter()
            if not self._try_step(pending, note):
                break
            if may_repeat and not pending.has_ended:
                most_steps = int(REPORT_SECONDS / (time.perf_counter() - began))
                self._repeat(pending, most_steps, descriptor, note)
            if not pending.has_ended and (is_streamed or pending.seconds > REPORT_SECONDS):
                yield pending.report(self._scheduler)
                pending = _Pending(sequences)
        note([])
        if pending.num_steps:
            yield pending.report(self._scheduler)

    def _can_repeat(self, num_sequences: int) -> bool:
        if self._executor.num_ranks > 1 or num_sequences > LOGIT_ROWS:
            return False
        return self._runner.ops.can_repeat(self._runner.passes)

    def _try_step(self, pending: "_Pending", note: Callable[[StepShape], object]) -> bool:
        """Adds a token to each sequence, or returns false if pages are lacking."""
        sequences = pending.sequences
        copies_out = self._scheduler.advance_decodes(sequences)
        if copies_out is None:
            return False
        note([(sequence.id, sequence.num_computed_tokens - 1, 1) for sequence in sequences])
        if self._profile:
            self._profile.begin_step()
        step = RunStep([], [], copies_out=copies_out)
        for sequence in sequences:
            end = sequence.num_computed_tokens
            step.tokens.append(sequence.tokens[-1])
            step.chunks.append(
                ChunkInput(end - 1, end, sequence.state_slot, page_tables_of(sequence))
            )
        self._executor.execute(step)
        self._take_tokens(pending, self._sample(sequences))
        if self._profile:
            self._profile.end_step(len(sequences), idle=self._scheduler.is_idle)
        return True

    def _sample(self, sequences: list[Sequence]) -> list[int]:
        tokens: list[int] = []
        for first in range(0, len(sequences), LOGIT_ROWS):
            part = sequences[first : first + LOGIT_ROWS]
            logits = self._executor.execute(ComputeLogits([*range(first, first + len(part))]))
            draws = [draw_for(each, self._vocab_size) for each in part]
            tokens += self._runner.ops.sample(logits, draws).tolist()
        return tokens

    def _repeat(
        self,
        pending: "_Pending",
        most_steps: int,
        descriptor: int,
        note: Callable[[StepShape], object],
    ) -> None:
        """Lets the backend repeat the latest step, and then tells the scheduler of each repeat."""
        sequences = pending.sequences
        num_steps = min(most_steps, *map(_num_tokens_within_page_and_limit, sequences))
        if not num_steps:
            return
        loop = self._runner.decode_loop([sequence.tokens[-1] for sequence in sequences])
        draws = [
            draw_for(sequence, self._vocab_size, ahead)
            for ahead in range(num_steps)
            for sequence in sequences
        ]
        stop_tokens = [token for each in sequences for token in each.request.stop_tokens]
        note([(sequence.id, sequence.num_computed_tokens, num_steps) for sequence in sequences])
        for tokens in self._runner.ops.repeat_decode(loop, draws, stop_tokens, descriptor):
            # Only a page's last token makes a copy due, so the state has gone no further.
            if copies := self._scheduler.advance_decodes(sequences):
                self._executor.execute(CopyOut(copies))
            self._take_tokens(pending, tokens)

    def _take_tokens(self, pending: "_Pending", tokens: list[int]) -> None:
        pending.num_steps += 1
        for sequence, output, token in zip(pending.sequences, pending.outputs, tokens, strict=True):
            is_broken = not 0 <= token < self._vocab_size
            if not is_broken:
                sequence.tokens.append(token)
                output.tokens.append(token)
            output.finish_reason = "error" if is_broken else sequence.finish_reason()
            if output.finish_reason:
                pending.has_ended = True
                self._scheduler.finish(sequence.id, failed=is_broken)


class _Pending:
    """What the steps since the latest report have given."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.outputs = [StepOutput(sequence.id) for sequence in sequences]
        self.num_steps = 0
        self.has_ended = False  # whether any of the requests has
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def report(self, scheduler: Scheduler) -> Report:
        return Report(
            outputs=self.outputs,
            admitted=[],
            tokens=self.num_steps * len(self.outputs),
            seconds=self.seconds,
            preemptions=0,
            running=len(scheduler.running),
            cache_usage=scheduler.cache.usage,
            steps=self.num_steps,
        )


def _needs_only_tokens(sequence: Sequence) -> bool:
    """An image can shift the rotary positions of the text after it, so it rules a sequence out."""
    request = sequence.request
    return samples_plainly(sequence) and request.params.logprobs is None and not request.image_tiles


def _num_tokens_within_page_and_limit(sequence: Sequence) -> int:
    """Returns how many more tokens it can decode before it needs a page or reaches `max_tokens`."""
    within_page = -sequence.num_computed_tokens % sequence.page_tokens
    limit = sequence.request.params.max_tokens
    return within_page if limit is None else min(within_page, limit - sequence.num_output_tokens)

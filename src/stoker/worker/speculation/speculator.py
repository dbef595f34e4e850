"""Rank 0's side of speculation: it verifies a step's drafts, and makes the next ones.

Every position is sampled just as it would be with no draft, and a draft is accepted for as long as
it holds the tokens that were sampled. So a draft decides only how many tokens a step gives.
"""

import time
from collections import deque
from itertools import accumulate, groupby
from weakref import WeakKeyDictionary

from stoker.contract.messages import StepOutput
from stoker.contract.speculation import Speculation
from stoker.manifest.records import JournalSpec
from stoker.schedule.drafts import MAX_DRAFT_ROW, DraftScheduler
from stoker.schedule.plan import StepPlan
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence
from stoker.worker.speculation import network, ngram
from stoker.worker.speculation.pacing import AcceptanceRate, Draft, StepCosts, best_length
from stoker.worker.speculation.rollback import KeepJournals, ReplayAccepted, SaveStates, SlotPairs
from stoker.worker.step.commands import CopyOut, RunStep
from stoker.worker.step.driver import logits_in_slices
from stoker.worker.step.executor import Executor
from stoker.worker.step.hooks import SampleRow, StepHook
from stoker.worker.step.results import StepResults


class Speculator(StepHook):
    allows_overlap = False  # Where a sequence goes on from depends on what was sampled.

    def __init__(
        self,
        config: Speculation,
        executor: Executor,
        scheduler: Scheduler,
        slots: SlotPairs,
        drafter: network.NetworkDrafter | None,  # None: drafts are n-grams
    ) -> None:
        self.network = drafter
        self.ngrams = ngram.NgramDrafter(config)
        self._config = config
        self._executor = executor
        self._cache = scheduler.cache
        self._scheduler = DraftScheduler(scheduler)
        self._slots = slots
        self._has_state = bool(executor.runner.model.manifest.everywhere(JournalSpec))
        self._costs = StepCosts()
        self._launch_times: deque[float] = deque()  # of the steps in flight
        self._acceptance: WeakKeyDictionary[Sequence, AcceptanceRate] = WeakKeyDictionary()
        # Even a guess that no step verifies is judged, by the tokens that follow it.
        self._guesses: WeakKeyDictionary[Sequence, Draft] = WeakKeyDictionary()

    def extend_plan(self, plan: StepPlan) -> None:
        self._scheduler.add_drafts(plan)

    def before_launch(self, plan: StepPlan, step: RunStep) -> None:
        self._launch_times.append(time.perf_counter())
        if plan.drafts and self._has_state:
            self._executor.execute(SaveStates([each.state_slot for each in plan.drafts]))

    def after_launch(self, plan: StepPlan, step: RunStep) -> None:
        if not (plan.drafts and self._has_state):
            return
        first_rows = accumulate((end - start for _, start, end in plan.chunks), initial=0)
        drafted = [
            (sequence.state_slot, first_row, end - start)
            for (sequence, start, end), first_row in zip(plan.chunks, first_rows, strict=False)
            if sequence in plan.drafts
        ]
        self._executor.execute(KeepJournals(drafted))

    def take_rows(
        self, plan: StepPlan, rows: list[SampleRow], results: StepResults
    ) -> list[SampleRow]:
        """Samples depth by depth, since a token's mask and penalties depend on those before it."""

        def is_reached(depth: int, sequence: Sequence) -> bool:
            agrees = results.outputs[sequence].tokens == plan.drafts.get(sequence, [])[:depth]
            return agrees and not sequence.finish_reason() and not (depth and sequence.fault)

        by_depth = [
            (row + depth, (depth, sequence))
            for row, sequence in rows
            for depth in range(1 + len(plan.drafts.get(sequence, ())))
        ]
        by_depth.sort(key=lambda item: item[1][0])
        for logits, items in logits_in_slices(self._executor, by_depth):
            for depth, indices in groupby(range(len(items)), key=lambda index: items[index][0]):
                reached = [index for index in indices if is_reached(depth, items[index][1])]
                if not reached:
                    continue
                are_adjacent = reached[-1] - reached[0] + 1 == len(reached)
                own = logits[reached[0] : reached[-1] + 1] if are_adjacent else logits[reached]
                results.sample(own, [items[index][1] for index in reached])
                results.read()
        return []

    def after_finish(self, plan: StepPlan, step: RunStep, outputs: list[StepOutput]) -> None:
        sequences = {chunk.sequence.id: chunk.sequence for chunk in plan.chunks}
        gained = {sequences[output.id]: output for output in outputs if output.tokens}
        self._keep_accepted(plan, step, gained)

        seconds = time.perf_counter() - self._launch_times.popleft()
        num_drafted = sum(map(len, plan.drafts.values()))
        if plan.num_tokens == len(plan.chunks) + num_drafted:  # The step held no prefill.
            self._costs.record_step(len(plan.chunks), num_drafted, seconds)

        unfinished = [sequence for sequence, output in gained.items() if not output.finish_reason]
        for sequence in unfinished:
            if guess := self._guesses.pop(sequence, None):
                self._acceptance[sequence].learn(guess, gained[sequence].tokens)
        lengths = self._choose_lengths(unfinished)
        if self.network:
            self._guess_by_network(self.network, plan, step, lengths)
        for sequence, length in lengths.items():
            sequence.draft_tokens = self._guesses[sequence].tokens[:length]

    def _keep_accepted(
        self, plan: StepPlan, step: RunStep, gained: dict[Sequence, StepOutput]
    ) -> None:
        """Keeps the accepted part of each draft, in the cache and in the recurrent state."""
        replays = []
        for (sequence, _, _), chunk in zip(plan.chunks, step.chunks, strict=True):
            if sequence not in plan.drafts or sequence not in gained:
                continue
            gained[sequence].drafted = len(plan.drafts[sequence])
            if not sequence.draft_tokens:  # It was preempted while the step was in flight.
                continue
            self._scheduler.accept(sequence)
            accepted_end = sequence.num_computed_tokens
            if accepted_end < chunk.end and self._has_state:
                sequence.state_slot = self._slots.spare(chunk.state_slot)
                replays.append(chunk._replace(end=accepted_end, state_slot=sequence.state_slot))
        if replays:
            self._executor.execute(ReplayAccepted(replays))
        if copies := self._cache.take_copies_out():
            self._executor.execute(CopyOut(copies))
            step.copies_out += copies  # A draft network has yet to read this step.

    def _choose_lengths(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Returns the length of each next draft that is worth its rows, and reserves its pages."""
        lengths = {}
        num_spare_rows = self._scheduler.num_spare_rows()
        if num_spare_rows <= 0:
            return {}
        price = self._costs.price_of_a_token(len(sequences))
        assumed_chances = network.ASSUMED_CHANCES if self.network else ngram.ASSUMED_CHANCES
        for index, sequence in enumerate(sequences):
            guess = Draft(0, []) if self.network else self.ngrams.guess(sequence)
            if guess is None:
                continue
            self._guesses[sequence] = guess
            if sequence not in self._acceptance:
                self._acceptance[sequence] = AcceptanceRate(assumed_chances)
            fair_share = -(-num_spare_rows // (len(sequences) - index))
            longest = self._scheduler.longest_draft(sequence)
            length = min(self._config.num_speculative_tokens, longest, fair_share)
            if self._config.enable_adaptive_verification:
                length = best_length(self._acceptance[sequence].chances(guess.level, length), price)
            if length > 0 and self._scheduler.reserve(sequence, length):
                lengths[sequence] = length
                num_spare_rows -= length
        return lengths

    def _guess_by_network(
        self,
        drafter: network.NetworkDrafter,
        plan: StepPlan,
        step: RunStep,
        lengths: dict[Sequence, int],
    ) -> None:
        verified_ends = [
            (sequence, max(start + 1, len(sequence.tokens) - 1) if sequence in plan.drafts else end)
            for sequence, start, end in plan.chunks
        ]
        rows = drafter.read(step, verified_ends, lengths)
        began = time.perf_counter()  # Reading costs the same with or without drafts.
        for sequence, tokens in drafter.guess(rows, lengths).items():
            self._guesses[sequence] = Draft(0, tokens)
        # After a larger step, a GPU may still have been busy with reading it.
        if lengths and plan.num_tokens <= MAX_DRAFT_ROW:
            self._costs.record_guessing(max(lengths.values()), time.perf_counter() - began)

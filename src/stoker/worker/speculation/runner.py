"""Rank 0's side of speculation: verifies a step's drafts, and makes the next ones.

Every position is sampled just as it would be with no draft, and a draft counts for as long as it
holds the tokens that were sampled. So it decides only how many tokens a step gives.
"""

import time
from collections import deque
from itertools import accumulate, groupby
from weakref import WeakKeyDictionary

from stoker.contract.messages import StepOutput
from stoker.contract.speculation import Speculation
from stoker.models.vision import Tower
from stoker.schedule.drafts import MOST_ROWS, DraftingScheduler
from stoker.schedule.scheduler import StepPlan
from stoker.schedule.sequence import Sequence
from stoker.worker.speculation import network, ngram
from stoker.worker.speculation.pacing import AcceptanceRate, Costs, Draft, worthwhile
from stoker.worker.speculation.stage import Guard, Rewind, VerifyingStage
from stoker.worker.step.driver import Runner
from stoker.worker.step.model_runner import Save, Step


class VerifyingRunner(Runner):
    overlaps = False  # where a sequence goes on from depends on what was sampled
    _stage: VerifyingStage

    def __init__(
        self,
        stage: VerifyingStage,
        tower: Tower | None,
        scheduler: DraftingScheduler,
        speculation: Speculation,
    ) -> None:
        super().__init__(stage, tower)
        self._scheduler, self._speculation, self._costs = scheduler, speculation, Costs()
        self._network = stage.drafter and network.Network(stage.drafter)
        self._lookup = ngram.Lookup(speculation)
        self._odds: WeakKeyDictionary[Sequence, AcceptanceRate] = WeakKeyDictionary()
        self._leads: WeakKeyDictionary[Sequence, Draft] = WeakKeyDictionary()  # yet to be judged
        self._flights: deque[tuple[StepPlan, Step, float]] = deque()  # with the time of launch

    def launch(self, plan: StepPlan) -> Step:
        began = time.perf_counter()
        if plan.drafts:
            rows = accumulate((end - start for _, start, end in plan.chunks), initial=0)
            pairs = zip(plan.chunks, rows, strict=False)
            runs = [(each.slot, row, b - a) for (each, a, b), row in pairs if each in plan.drafts]
            self._stage.order(Guard(runs))
        step = super().launch(plan)
        self._flights.append((plan, step, began))
        return step

    def finish(self) -> list[StepOutput]:
        outputs = super().finish()
        plan, step, began = self._flights.popleft()
        chunks, by_id = plan.chunks, {output.id: output for output in outputs if output.tokens}
        gained = {each: by_id[each.request.id] for each, _, _ in chunks if each.request.id in by_id}
        self._settle(plan, step, gained)
        drafted = sum(map(len, plan.drafts.values()))
        if len(step.tokens) == len(chunks) + drafted:
            self._costs.stepped(len(chunks), drafted, time.perf_counter() - began)
        going = [sequence for sequence, output in gained.items() if not output.finish_reason]
        for sequence in going:
            if lead := self._leads.pop(sequence, None):
                self._odds[sequence].learn(lead, gained[sequence].tokens)
        self._draft(plan, step, self._choose_lengths(going))
        return outputs

    def _sample_rows(self, sampled: list[tuple[int, Sequence]]) -> None:
        """Depth by depth, since a token's mask and penalties depend on those before it."""
        drafts = self._flights[0][0].drafts

        def is_reached(depth: int, sequence: Sequence) -> bool:
            agrees = self._results.outputs[sequence].tokens == drafts.get(sequence, [])[:depth]
            return agrees and not sequence.finish_reason() and not (depth and sequence.fault)

        wanted = [
            (row + depth, (depth, sequence))
            for row, sequence in sampled
            for depth in range(1 + len(drafts.get(sequence, ())))
        ]
        for logits, places in self._logit_slices(sorted(wanted, key=lambda each: each[1][0])):
            for _, group in groupby(enumerate(places), key=lambda each: each[1][0]):
                if live := {row: place[1] for row, place in group if is_reached(*place)}:
                    rows = list(live)
                    adjacent = rows[-1] - rows[0] < len(rows)
                    own = logits[rows[0] : rows[-1] + 1] if adjacent else logits[rows]
                    self._results.sample(own, list(live.values()))
                    self._results.read()

    def _settle(self, plan: StepPlan, step: Step, gained: dict[Sequence, StepOutput]) -> None:
        """Keeps what was accepted of each draft, in the cache and in the state."""
        replays, saves = [], []
        for (sequence, _, _), run in zip(plan.chunks, step.runs, strict=True):
            if sequence not in plan.drafts or sequence not in gained:
                continue
            gained[sequence].drafted = len(plan.drafts[sequence])
            if not sequence.draft:  # it gave up its pages while the step was in flight
                continue
            sequence.draft, pages = [], self._scheduler.accept(sequence)
            if sequence.planned < run.end:
                sequence.slot = self._stage.twin(run.slot)
                replays.append(run._replace(end=sequence.planned, slot=sequence.slot))
            if pages:
                saves.append((sequence.slot, pages))
        if replays:
            self._stage.order(Rewind(replays))
        if saves:
            self._stage.order(Save(saves))
            step.saves += saves  # the network's turn is still to come

    def _choose_lengths(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Of the next drafts, which then have their pages."""
        scheduler, lengths = self._scheduler, {}
        spare, price = scheduler.spare_rows(), self._costs.price(len(sequences))
        for index, sequence in enumerate(sequences if spare > 0 else ()):
            lead = Draft(0, []) if self._network else self._lookup.lead(sequence)
            if lead is None:
                continue
            self._leads[sequence] = lead
            if sequence not in self._odds:
                self._odds[sequence] = AcceptanceRate(
                    network.CHANCES if self._network else ngram.CHANCES
                )
            share = -(-spare // (len(sequences) - index))
            length = min(
                self._speculation.num_speculative_tokens, scheduler.longest_draft(sequence), share
            )
            if self._speculation.enable_adaptive_verification:
                length = worthwhile(self._odds[sequence].chances(lead.level, length), price)
            if length > 0 and scheduler.reserve(sequence, length):
                lengths[sequence] = length
                spare -= length
        return lengths

    def _draft(self, plan: StepPlan, step: Step, lengths: dict[Sequence, int]) -> None:
        if self._network:
            verified = [
                (each, max(start + 1, len(each.tokens) - 1) if each in plan.drafts else end)
                for each, start, end in plan.chunks
            ]
            rows = self._network.read(step, verified, lengths)
            began = time.perf_counter()  # reading costs the same, drafts or none
            for sequence, tokens in self._network.guess(rows, lengths).items():
                self._leads[sequence] = Draft(0, tokens)
            if lengths and plan.tokens <= MOST_ROWS:  # a GPU may still have been reading a prompt
                self._costs.guessed(max(lengths.values()), time.perf_counter() - began)
        for sequence, length in lengths.items():
            sequence.draft = self._leads[sequence].tokens[:length]

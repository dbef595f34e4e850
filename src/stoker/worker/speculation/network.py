"""Drafts from a network: the model's own MTP layer, or a smaller model.

It has a cache and states of its own, under the model's page and slot numbers. So it shares prefixes
and is preempted along with the model, and nothing that it does can change a token.
"""

from typing import Any

from stoker.contract.messages import Message
from stoker.models.base import Model
from stoker.models.mtp import Mtp
from stoker.ops.backend import Backend, Draw
from stoker.ops.interface import Array
from stoker.schedule.sequence import Sequence
from stoker.weights.blueprint import Blueprint
from stoker.worker.sampling.sampler import draw
from stoker.worker.startup.sizing import LOGIT_ROWS
from stoker.worker.step.model_runner import Run, Stage, Step

# The chance that a guess is right, by its depth, until the request shows otherwise.
CHANCES = [0.7] * 4


class DraftStep(Message):
    step: Step
    copies: list[tuple[int, int]]  # between slots, before the step
    sources: list[int]  # for an MTP layer: the rows that hold its hidden states
    guessing: bool  # those rows are its own, and not the model's


class DraftHead(Message):
    rows: list[int]


class DraftStage(Stage):
    """On the ranks of the first stage, which have the table and the head."""

    def __init__(self, ops: Backend, model: Model, plan: Blueprint, *rest: Any) -> None:
        super().__init__(ops, model, plan, *rest)
        self.slots, self.has_state = len(plan.states.value) // 2, plan.state_floats > 0
        rows = len(model.hidden.value)
        sources = self._sources = ops.buffer((rows,), "int32")
        self._takes = []
        if isinstance(model, Mtp):
            trunk_rows = len(model.trunk.hidden.value)  # the trunk's buffers have fewer
            self._takes = [
                ops.capture(lambda n: model.take_trunk(ops, sources[:n]), trunk_rows),
                ops.capture(lambda n: model.take_own(ops, sources[:n]), rows),
            ]

    def order(self, order: Message) -> None:
        self._control.broadcast(order, self._split.tensor.size)
        self.obey(order)

    def logits(self, rows: list[int]) -> Array:
        self.order(DraftHead(rows))
        return self._logits[: len(rows), : self.model.config.vocab_size]

    def obey(self, order: Message) -> None:
        match order:
            case DraftStep(step, copies, sources, guessing):
                for pair in copies:
                    self.states.copy(*pair)
                if self._takes:
                    self.ops.write(self._sources, sources)
                    self._takes[guessing](len(sources))
                self._forward(step, lambda: None)
            case DraftHead(rows):
                self._compute_logits(rows)


class Network:
    """Rank 0's side. The network reads every verified token, and guesses on its slots' twins."""

    def __init__(self, stage: DraftStage) -> None:
        self._stage = stage
        self._shift = int(isinstance(stage.model, Mtp))  # its row holds the next position's token
        # A row that is read again changes no cache, so the first guess needs no pass of its own.
        self._reads_ahead = not self._shift and not stage.has_state

    def guess(
        self, rows: dict[Sequence, int], lengths: dict[Sequence, int]
    ) -> dict[Sequence, list[int]]:
        """Drafts of these lengths, straight after the `read` that gave these rows."""
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in lengths}
        live, first_pass = list(lengths), int(self._shift or self._reads_ahead)
        for depth in range(max(lengths.values(), default=0)):
            if depth >= first_pass:
                rows = self._extend(live, drafts, rows, fresh=depth == first_pass)
            draws = [draw(each, self._stage.model.config.vocab_size, depth) for each in live]
            for sequence, token in zip(live, self._pick(live, rows, draws), strict=True):
                if 0 <= token < self._stage.model.config.vocab_size:
                    drafts[sequence].append(token)
            if not (live := [each for each in live if depth < len(drafts[each]) < lengths[each]]):
                break
        return drafts

    def read(
        self, step: Step, verified: list[tuple[Sequence, int]], lengths: dict[Sequence, int]
    ) -> dict[Sequence, int]:
        """The model's step, with each run up to its verified end. Returns the runs' last rows."""
        slots, shift = self._stage.slots, self._shift
        tokens: list[int] = []
        sources: list[int] = []
        runs, lasts, first = [], {}, 0
        for run, (sequence, end) in zip(step.runs, verified, strict=True):
            pages = run.pages
            if self._reads_ahead and sequence in lengths:
                end, pages = end + 1, sequence.pages.tobytes()
            own = sequence.tokens[run.start + shift : end + shift].tolist()
            if run.start == 0 and isinstance(model := self._stage.model, Mtp) and model.blank_start:
                own[:1] = [-1]
            tokens += own + [-1] * (end - run.start - len(own))  # a request may end with no token
            sources += range(first, first + end - run.start)
            runs.append(Run(run.start, end, run.slot % slots, pages))
            lasts[sequence], first = len(tokens) - 1, first + run.end - run.start
        restores, saves = (
            [(slot % slots, pages) for slot, pages in each if self._stage.has_state]
            for each in (step.restores, step.saves)
        )
        self._stage.order(DraftStep(Step(tokens, runs, restores, saves), [], sources, False))
        return lasts

    def _extend(
        self,
        live: list[Sequence],
        drafts: dict[Sequence, list[int]],
        rows: dict[Sequence, int],
        *,
        fresh: bool,
    ) -> dict[Sequence, int]:
        """One more row for each, from its latest token. Returns those rows."""
        slots = self._stage.slots
        tokens, runs = [(drafts[each] or each.tokens)[-1] for each in live], []
        for each in live:
            end = len(each.tokens) + len(drafts[each]) - self._shift
            runs.append(Run(end - 1, end, each.slot % slots + slots, each.pages.tobytes()))
        copies = [(run.slot - slots, run.slot) for run in runs if fresh and self._stage.has_state]
        sources = [rows[each] for each in live]
        self._stage.order(DraftStep(Step(tokens, runs, [], []), copies, sources, True))
        return {each: row for row, each in enumerate(live)}

    def _pick(
        self, live: list[Sequence], rows: dict[Sequence, int], draws: list[Draw]
    ) -> list[int]:
        """With the model's own random numbers, so that like distributions give the same token."""
        tokens = []
        for first in range(0, len(live), LOGIT_ROWS):
            logits = self._stage.logits([rows[each] for each in live[first : first + LOGIT_ROWS]])
            tokens += self._stage.ops.sample(logits, draws[first : first + LOGIT_ROWS]).tolist()
        return tokens

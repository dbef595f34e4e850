"""What every rank does for speculation: takes recurrent states back to the last accepted token.

Each state slot has a twin, which gets a copy before a draft is verified. If the draft proves wrong,
the layers' journals advance the twin over the accepted rows, and the sequence goes on from there.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

from stoker.contract.messages import Message
from stoker.contract.settings import Settings
from stoker.layers.journal import Journal
from stoker.models.base import Model
from stoker.ops.backend import Backend
from stoker.ops.layouts import padded
from stoker.schedule.drafts import MOST_ROWS
from stoker.weights.blueprint import Blueprint
from stoker.worker.speculation.network import DraftHead, DraftStage, DraftStep
from stoker.worker.step.model_runner import Run, Stage, Step


class Guard(Message):
    """The next step has drafts."""

    runs: list[tuple[int, int, int]]  # slot, first row and rows


class Rewind(Message):
    runs: list[Run]  # the accepted rows of wrong drafts, each with its slot's twin


def journal_shape(settings: Settings, plan: Blueprint) -> tuple[int, int, int]:
    """Rows for a step, rows for a sequence, and columns."""
    assert settings.speculation
    run = 1 + settings.speculation.num_speculative_tokens
    rows = min(MOST_ROWS, settings.token_budget, run * settings.max_num_seqs)
    return rows, run, sum(padded(width) for each in plan.journals for width in each.widths)


class VerifyingStage(Stage):
    ORDERS = Stage.ORDERS | Guard | Rewind | DraftStep | DraftHead

    drafter: DraftStage | None = None

    def __init__(
        self, ops: Backend, model: Model, plan: Blueprint, settings: Settings, *rest: Any
    ) -> None:
        rows, run, width = journal_shape(settings, plan)
        self.slots = len(plan.states.value) // 2
        self._journals: list[Journal] = plan.journals
        self._journal = ops.buffer((rows, width))
        # Under a pipeline, later steps run before a draft's fate is known.
        self._kept = ops.buffer((self.slots, run, width))
        self._guarded: list[tuple[int, int, int]] = []
        first = 0
        for journal in self._journals:
            firsts = [*accumulate(map(padded, journal.widths), initial=first)]
            spans = zip(firsts, journal.widths, strict=False)
            journal.copies, first = [self._journal[:, at : at + n] for at, n in spans], firsts[-1]
        super().__init__(ops, model, plan, settings, *rest)
        self._run_replay = ops.capture(self._replay, rows) if self._journals else None

    def twin(self, slot: int) -> int:
        return (slot + self.slots) % (2 * self.slots)

    def obey(self, order: Message) -> None:
        match order:
            case Guard(runs) if self._journals:
                self._guarded = runs
                for slot, _, _ in runs:
                    self.states.copy(slot, self.twin(slot))
            case Rewind(runs):
                self._rewind(runs)
            case DraftStep() | DraftHead() if self.drafter:
                self.drafter.obey(order)
            case _:
                super().obey(order)

    def _forward(self, step: Step, place_pictures: Callable[[], object]) -> None:
        super()._forward(step, place_pictures)
        for slot, first, rows in self._guarded:
            self._kept[slot % self.slots, :rows] = self._journal[first : first + rows]
        self._guarded = []

    def _rewind(self, runs: list[Run]) -> None:
        if self._run_replay:
            starts = [0, *accumulate(run.end - run.start for run in runs)]
            for run, (first, end) in zip(runs, pairwise(starts), strict=True):
                self._journal[first:end] = self._kept[run.slot % self.slots, : end - first]
            self._write_inputs(runs)
            self._run_replay(starts[-1])

    def _replay(self, rows: int) -> None:
        for journal in self._journals:
            journal.replay(self.ops, self._first_rows(rows))

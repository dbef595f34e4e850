"""Takes recurrent states back to the last accepted token of a wrong draft. Every rank does this.

Each state slot has a spare, which gets a copy of the state before a draft is verified. If the draft
proves wrong, the layers' journals advance the spare over the accepted rows, and the sequence goes
on in the spare. Its old slot is then the spare.
"""

from typing import NamedTuple

from stoker.contract.messages import Message
from stoker.layers.mixers.journal import Journal
from stoker.manifest.records import JournalSpec
from stoker.ops.backend import Backend
from stoker.ops.layouts import padded
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.commands import ChunkInput
from stoker.worker.step.executor import Executor


class SlotPairs(NamedTuple):
    """The scheduler hands out `num_pairs` slots. As many more lie beyond them, one for each."""

    num_pairs: int

    def spare(self, slot: int) -> int:
        return (slot + self.num_pairs) % (2 * self.num_pairs)

    def lower(self, slot: int) -> int:
        return slot % self.num_pairs

    def upper(self, slot: int) -> int:
        return slot % self.num_pairs + self.num_pairs


class JournalShape(NamedTuple):
    rows_per_step: int
    rows_per_sequence: int
    width: int  # of all this rank's journals, side by side


def journal_width(model: RankModel) -> int:
    journals = model.manifest.local(JournalSpec)
    return sum(padded(width) for journal in journals for width in journal.widths)


class SaveStates(Message):
    """Copies these slots to their spares, before a step with drafts."""

    slots: list[int]


class KeepJournals(Message):
    """Keeps the journals' rows of a step with drafts, since a pipeline's next step reuses them."""

    chunks: list[tuple[int, int, int]]  # the slot, the first row and the number of rows of each


class ReplayAccepted(Message):
    chunks: list[ChunkInput]  # the accepted positions of wrong drafts, each with its spare slot


class StateRollback:
    def __init__(
        self, ops: Backend, model: RankModel, shape: JournalShape, slots: SlotPairs
    ) -> None:
        """Gives the journals their buffers, which must happen before the steps are captured."""
        self._ops = ops
        self._slots = slots
        self._journals = [each for each in model.handles.values() if isinstance(each, Journal)]
        self._rows = ops.buffer((shape.rows_per_step, shape.width))
        self._kept_rows = ops.buffer((slots.num_pairs, shape.rows_per_sequence, shape.width))
        first = 0
        for journal in self._journals:
            journal.value = []
            for width in journal.spec.widths:
                journal.value.append(self._rows[:, first : first + width])
                first += padded(width)

    def attach(self, executor: Executor) -> None:
        """Captures the replay, and registers the commands. A rank with no state ignores them."""
        self._runner = executor.runner
        if not self._journals:
            for kind in (SaveStates, KeepJournals, ReplayAccepted):
                executor.register(kind, lambda command: None)
            return
        self._replay = self._ops.capture(self._replay_journals, len(self._rows))
        executor.register(SaveStates, self._save_states)
        executor.register(KeepJournals, self._keep_journals)
        executor.register(ReplayAccepted, self._replay_accepted)

    def _save_states(self, command: SaveStates) -> None:
        for slot in command.slots:
            self._runner.states.copy(slot, self._slots.spare(slot))

    def _keep_journals(self, command: KeepJournals) -> None:
        for slot, first_row, num_rows in command.chunks:
            kept = self._kept_rows[self._slots.lower(slot)]
            self._ops.copy_state(kept[:num_rows], self._rows[first_row : first_row + num_rows])

    def _replay_accepted(self, command: ReplayAccepted) -> None:
        first_row = 0
        for chunk in command.chunks:
            num_rows = chunk.end - chunk.start
            kept = self._kept_rows[self._slots.lower(chunk.state_slot)]
            self._ops.copy_state(self._rows[first_row : first_row + num_rows], kept[:num_rows])
            first_row += num_rows
        self._runner.batch.write(command.chunks, {})
        self._replay(first_row)

    def _replay_journals(self, num_rows: int) -> None:
        batch = self._runner.batch.forward_batch(num_rows)
        for journal in self._journals:
            journal.replay(self._ops, batch)

"""Scheduling for speculation: a decode's chunk may run on past its tokens, into a draft."""

from stoker.schedule.scheduler import Chunk, Scheduler, StepPlan
from stoker.schedule.sequence import Sequence

MOST_ROWS = 128  # drafts end within this many of a step's first rows


class DraftingScheduler(Scheduler):
    """`Sequence.planned` never counts a draft, so no page or snapshot is named after one."""

    def spare_rows(self) -> int:
        """About how many the next step will have for drafts."""
        owed = sum(max(1, len(each.tokens) - each.planned) for each in self.running.values())
        budget = self._settings.token_budget
        return min(budget - owed, MOST_ROWS - len(self.running))

    def longest_draft(self, sequence: Sequence) -> int:
        """None passes the reply's limit, or a position where the state has to be saved."""
        if sequence.request.id not in self.running or sequence.planned != len(sequence.tokens) - 1:
            return 0
        most = (sequence.request.params.max_tokens or 0) - sequence.generated - 1
        if self._snapshots:
            most = min(most, self._snapshots.next_in_reply(sequence) - len(sequence.tokens))
        return most

    def reserve(self, sequence: Sequence, drafted: int) -> bool:
        """Finds pages for a draft, unless another request might be preempted for want of them."""
        fresh = -(-(len(sequence.tokens) + drafted) // sequence.page_tokens) - len(sequence.pages)
        if fresh > 0 and self.pool.available - fresh < len(self.running) - 1:
            return False
        sequence.pages.extend(self.pool.acquire([], fresh) or ())
        return True

    def accept(self, sequence: Sequence) -> list[int] | None:
        """Counts the verified part of a draft as computed. Returns pages if a snapshot is due."""
        start, sequence.planned = sequence.planned, len(sequence.tokens) - 1
        return self._name(sequence, start)

    def _fill(self, plan: StepPlan) -> None:
        """Drafts get only the rows that nothing else wants."""
        super()._fill(plan)
        budget, row = self._settings.token_budget, 0
        for index, (sequence, start, end) in enumerate(plan.chunks):
            row += end - start
            del sequence.draft[max(0, min(budget - plan.tokens, MOST_ROWS - row)) :]
            if draft := sequence.draft:
                plan.drafts[sequence] = draft
                plan.chunks[index] = Chunk(sequence, start, end + len(draft))
                plan.tokens += len(draft)
                row += len(draft)

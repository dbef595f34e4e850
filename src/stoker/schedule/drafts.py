"""Scheduling for speculation: a decode's chunk may run on past its tokens, into a draft."""

from stoker.schedule.plan import Chunk, StepPlan
from stoker.schedule.scheduler import Scheduler
from stoker.schedule.sequence import Sequence

MAX_DRAFT_ROW = 128  # Every draft ends within this many of a step's first rows.


class DraftScheduler:
    """Gives drafts the rows and pages that the scheduler has no other use for."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.cache

    def num_spare_rows(self) -> int:
        """Returns about how many rows the next step will have for drafts."""
        running = self._scheduler.running.values()
        needed = sum(max(1, len(each.tokens) - each.num_computed_tokens) for each in running)
        return min(self._scheduler.token_budget - needed, MAX_DRAFT_ROW - len(running))

    def longest_draft(self, sequence: Sequence) -> int:
        """A draft may pass neither the reply's limit nor a position where a chunk must end."""
        is_decoding = sequence.num_computed_tokens == len(sequence.tokens) - 1
        if sequence.id not in self._scheduler.running or not is_decoding:
            return 0
        end = sequence.request.prompt_length + (sequence.request.params.max_tokens or 0) - 1
        return self._cache.draft_end(sequence, end) - len(sequence.tokens)

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Finds pages for a draft, unless another request might be preempted for want of them."""
        num_others = len(self._scheduler.running) - 1
        return self._cache.grow(sequence, len(sequence.tokens) + length, spare_pages=num_others)

    def add_drafts(self, plan: StepPlan) -> None:
        """Extends each chunk by as much of its sequence's draft as the step has room for."""
        num_rows = 0
        for index, (sequence, start, end) in enumerate(plan.chunks):
            num_rows += end - start
            room = min(self._scheduler.token_budget - plan.num_tokens, MAX_DRAFT_ROW - num_rows)
            del sequence.draft_tokens[max(0, room) :]
            if draft := sequence.draft_tokens:
                plan.drafts[sequence] = draft
                plan.chunks[index] = Chunk(sequence, start, end + len(draft))
                plan.num_tokens += len(draft)
                num_rows += len(draft)

    def accept(self, sequence: Sequence) -> None:
        """Counts the verified part of a draft as computed, once the sequence has those tokens."""
        start = sequence.num_computed_tokens
        sequence.num_computed_tokens = len(sequence.tokens) - 1
        sequence.draft_tokens = []
        self._cache.computed(sequence, start)

"""An encoder's scheduler. An input's tokens all see one another, so one step computes it whole."""

from stoker.schedule.plan import Chunk, StepPlan
from stoker.schedule.scheduler import Scheduler


class WholeInputScheduler(Scheduler):
    """Packs waiting inputs into a step in order. They take no pages, and none is preempted.

    An input that is longer than the token budget gets a step to itself. The buffers have room for
    it, while ordinary steps stay short enough for a CPU's caches.
    """

    def _fill(self, plan: StepPlan) -> None:
        for sequence in self.waiting:
            length = len(sequence.tokens)
            is_full = len(plan.chunks) == len(self.cache.free_slots)  # which is --max-num-seqs
            is_full = is_full or plan.num_tokens + length > self.token_budget
            if (is_full and plan.chunks) or not self.lanes.has_turn(sequence):
                break
            plan.add(Chunk(sequence, 0, length))
        for sequence, _, length in plan.chunks:
            self.waiting.pop(sequence.id)
            self.running[sequence.id] = sequence
            sequence.was_admitted = True
            sequence.num_computed_tokens = length
            plan.admitted.append((sequence.id, 0))

"""An encoder's scheduler. An input's tokens all see one another, so one step computes it whole."""

from stoker.schedule.plan import Chunk, StepPlan
from stoker.schedule.scheduler import Scheduler


class WholeInputScheduler(Scheduler):
    """Packs waiting inputs into a step in order. They take no pages, and none is preempted.

    An input that is longer than the token budget gets a step to itself. The buffers have room for
    it, while ordinary steps stay short enough for a CPU's caches.
    """

    def _fill(self, plan: StepPlan) -> None:
        max_inputs = len(self.cache.free_slots)  # No input takes a slot, so this is --max-num-seqs.
        while len(plan.chunks) < max_inputs:
            sequence = next(self._next_waiting(), None)
            if sequence is None or not self.lanes.has_turn(sequence):
                return
            length = len(sequence.tokens)
            if plan.chunks and plan.num_tokens + length > self.token_budget:
                return
            self.adapters.count_admission(self.waiting)
            self.waiting.pop(sequence.id)
            self.running[sequence.id] = sequence
            sequence.was_admitted = True
            sequence.num_computed_tokens = length
            plan.admitted.append((sequence.id, 0))
            plan.add(Chunk(sequence, 0, length))

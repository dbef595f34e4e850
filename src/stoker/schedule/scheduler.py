"""Continuous batching: each step mixes decodes with chunks of prompts, within a token budget."""

import math
from collections.abc import Iterator
from itertools import chain, islice

from stoker.contract.settings import Settings
from stoker.schedule.adapters import AdapterTurns
from stoker.schedule.cache.manager import CacheManager
from stoker.schedule.cache.policy import CacheCopy
from stoker.schedule.fairness import LOOKAHEAD, Overtaking
from stoker.schedule.isolation import Lanes
from stoker.schedule.plan import Chunk, StepPlan
from stoker.schedule.sequence import Sequence
from stoker.schedule.tiles import NO_TOWER, TileLimits, TileQueue
from stoker.schedule.waiting import WaitingQueue
from stoker.schedule.whole_images import WholeImages


class Scheduler:
    """Scheduling moves a sequence forward at once, without waiting for the step to run.

    A sequence with nothing left to schedule sits out until it gains tokens. Steps must run in the
    order in which they were scheduled, because a page can be shared as soon as it is scheduled.
    """

    def __init__(
        self, settings: Settings, cache: CacheManager, tile_limits: TileLimits = NO_TOWER
    ) -> None:
        self.cache = cache
        self.waiting = WaitingQueue(by_priority=settings.scheduling_policy == "priority")
        self.running: dict[int, Sequence] = {}  # by request id, oldest first
        self.lanes = Lanes()
        self.tiles = TileQueue(cache, settings.token_budget, tile_limits)
        self.token_budget = settings.token_budget
        self.pipeline_depth = settings.pipeline_parallel_size
        self._priority = self.waiting.priority
        self.adapters = AdapterTurns(settings.max_loras, settings.max_num_seqs, self._priority)
        self._overtaking = Overtaking(cache, self._priority)
        self._whole_images = WholeImages(is_needed=cache.uncut_tokens > 0)

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def is_isolating(self) -> bool:
        """Whether some request is kept apart after a crash. Steps must then run one at a time."""
        return any(each in self.running or each in self.waiting for each in self.lanes.by_request)

    @property
    def max_steps_in_flight(self) -> int:
        return 1 if self.is_isolating else self.pipeline_depth

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.adapters.add(sequence)

    def finish(self, request_id: int, *, failed: bool = False) -> None:
        """Ends a request, if it is still here. One that failed leaves nothing in the cache."""
        if sequence := self.running.pop(request_id, None) or self.waiting.pop(request_id):
            sequence.is_finished = True
            self.adapters.remove(sequence)
            self.cache.finish(sequence, failed=failed or bool(sequence.fault))
        if self.is_idle:
            self.cache.check_idle()

    def schedule(self) -> StepPlan:
        plan = StepPlan()
        self.tiles.plan_slice(plan, chain(self.running.values(), self._next_waiting()))
        if plan.tile_slice:
            return plan
        self.adapters.begin_step(self.running.values())
        for _ in self.lanes.take_turns():
            self._fill(plan)
            if plan.chunks:
                break
        # This comes last, so that no chunk of the step gets a page that a copy then overwrites.
        plan.copies_out = self.cache.take_copies_out()
        return plan

    def cache_sampled_tokens(self, plan: StepPlan) -> list[CacheCopy]:
        """Caches what the latest plan scheduled ahead of sampling, once the tokens are known."""
        for sequence in plan.ahead_of_sampling:
            if not sequence.is_finished:
                self.cache.computed(sequence, sequence.num_computed_tokens - 1)
        return self.cache.take_copies_out()

    def steady_decodes(self) -> list[Sequence]:
        """Returns the running sequences if the next steps can only decode them all, or none."""
        running = list(self.running.values())
        if self.waiting or self.is_isolating or len(running) > self.token_budget:
            return []
        for sequence in running:
            is_decoding = sequence.num_output_tokens and _num_tokens_left(sequence) == 1
            if not is_decoding or sequence.finish_reason():
                return []
        return running

    def advance_decodes(self, sequences: list[Sequence]) -> list[CacheCopy] | None:
        """Schedules the next token of the `steady_decodes`, and returns the step's copies out.

        If one would have to be preempted, it returns None, and leaves the step to `schedule`.
        """
        # Only a page's first token and its last concern the cache.
        at_edge = [
            each for each in sequences if (each.num_computed_tokens + 1) % each.page_tokens <= 1
        ]
        if at_edge:
            self.cache.release_passed(sequences)
        for sequence in at_edge:
            if not self.cache.grow(sequence, sequence.num_computed_tokens + 1):
                return None
        for sequence in sequences:
            sequence.num_computed_tokens += 1
        for sequence in at_edge:
            self.cache.computed(sequence, sequence.num_computed_tokens - 1)
        return self.cache.take_copies_out() if at_edge else []

    def _fill(self, plan: StepPlan) -> None:
        decodes, prefills = self._grow_running(plan)

        # An image that must not be cut would starve if others could always take some of its rows.
        unreserved = self.token_budget
        if prefills:
            unreserved -= self._whole_images.rows_needed(prefills[0])

        # Decodes go first. A pipeline spreads them over as many steps as it keeps in flight.
        most_decodes = math.ceil(len(self.running) / self.max_steps_in_flight)
        for sequence in decodes[: min(most_decodes, unreserved)]:
            self._add_chunk(sequence, plan, self.token_budget)

        # A prompt that would take the rest of the step leaves half of that to shorter ones.
        room = self.token_budget - plan.num_tokens
        if prefills and _num_tokens_left(prefills[0]) > room:
            token_limit = min(plan.num_tokens + room // 2, unreserved)
            passed = self._overtake(prefills[0], prefills, plan, token_limit)
            prefills = [sequence for sequence in prefills if sequence not in passed]

        # Prompts that have begun go ahead of waiting ones, unless those are more urgent.
        for sequence in prefills:
            self._admit_waiting(plan, more_urgent_than=self._priority(sequence))
            if plan.num_tokens < self.token_budget:
                self._add_chunk(sequence, plan, self.token_budget)
        blocked = self._admit_waiting(plan)

        if blocked and self._overtaking.may_pass(blocked):
            passed = self._overtake(blocked, [], plan, self.token_budget)
            self._overtaking.count_passes(blocked, len(passed))

    def _grow_running(self, plan: StepPlan) -> tuple[list[Sequence], list[Sequence]]:
        """Finds pages for the running sequences' new tokens. Returns the decodes and prefills."""
        ready = [
            sequence
            for sequence in self.running.values()
            if _num_tokens_left(sequence) > 0
            and self.lanes.has_turn(sequence)
            and self.adapters.has_turn(sequence)
            and self.tiles.is_ready(sequence)
        ]
        self.cache.release_passed(ready)
        for sequence in ready:
            end = sequence.num_schedulable_tokens
            while sequence.id in self.running and not self.cache.grow(sequence, end):
                self._preempt(plan)
        ready = sorted((each for each in ready if each.id in self.running), key=self._priority)
        decodes = [sequence for sequence in ready if _num_tokens_left(sequence) == 1]
        prefills = [sequence for sequence in ready if _num_tokens_left(sequence) > 1]
        return decodes, prefills

    def _preempt(self, plan: StepPlan) -> None:
        """Frees the pages of the newest among the least urgent, which will be computed again."""
        victim = max(reversed(self.running.values()), key=self._priority)
        del self.running[victim.id]
        self.cache.release(victim, failed=bool(victim.fault))
        victim.num_computed_tokens = 0
        victim.draft_tokens = []
        self.waiting.prepend(victim)
        plan.num_preemptions += 1

    def _admit_waiting(self, plan: StepPlan, more_urgent_than: float = math.inf) -> Sequence | None:
        """Admits requests in order, passing those that wait for tiles.

        Returns any that had to wait for pages.
        """
        while self.waiting and self._may_admit(plan):
            sequence = next(filter(self.tiles.is_ready, self._next_waiting()), None)
            if sequence is None:
                break
            if self._priority(sequence) >= more_urgent_than or not self.lanes.has_turn(sequence):
                break
            if not self._admit(sequence, plan):
                return sequence
            self._add_chunk(sequence, plan, self.token_budget)
        return None

    def _overtake(
        self, long: Sequence, prefills: list[Sequence], plan: StepPlan, token_limit: int
    ) -> list[Sequence]:
        """Fills the step to `token_limit` with prompts shorter than `long`, and returns those."""
        others = list(prefills)
        if self._may_admit(plan):
            others += filter(self.lanes.has_turn, self._next_waiting())
        passed = []
        for sequence in self._overtaking.shorter_prompts(long, others):
            if plan.num_tokens >= token_limit:
                break
            if not self.tiles.is_ready(sequence):
                continue
            if sequence in prefills or (self._may_admit(plan) and self._admit(sequence, plan)):
                # An image that must not be cut may go past the limit, if `long` can spare the rows.
                with_image = plan.num_tokens + self._whole_images.rows_needed(sequence)
                most = self.token_budget - self._whole_images.rows_needed(long)
                self._add_chunk(sequence, plan, max(token_limit, min(with_image, most)))
                passed.append(sequence)
        return passed

    def _next_waiting(self) -> Iterator[Sequence]:
        """Returns the first waiting requests, passing those whose adapter has no turn."""
        return islice(self.adapters.admissible(self.waiting), LOOKAHEAD)

    def _may_admit(self, plan: StepPlan) -> bool:
        has_room = plan.num_tokens < self.token_budget and self.cache.has_free_slot
        return has_room and not plan.num_preemptions and not plan.has_deferred_image

    def _admit(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Takes pages for the whole prompt, so that no prefill starts that cannot finish."""
        hit = self.cache.find_hit(sequence)
        if not self.cache.can_admit(sequence, hit):
            self.cache.keep_for(sequence, hit)
            return False
        plan.copies_in += self.cache.admit(sequence, hit)
        sequence.num_computed_tokens = hit.num_pages * sequence.page_tokens
        self.adapters.count_admission(self.waiting)
        self.waiting.pop(sequence.id)
        self.running[sequence.id] = sequence
        if not sequence.was_admitted:
            sequence.was_admitted = True
            plan.admitted.append((sequence.id, sequence.num_computed_tokens))
        return True

    def _add_chunk(self, sequence: Sequence, plan: StepPlan, token_limit: int) -> None:
        """Schedules as much of the sequence as keeps the step within `token_limit`."""
        start = sequence.num_computed_tokens
        end = min(sequence.num_schedulable_tokens, start + token_limit - plan.num_tokens)
        end = self.tiles.chunk_end(sequence, end)
        most = self.cache.chunk_end(sequence, end)
        end = self._whole_images.chunk_end(sequence, most)
        if end < most:
            plan.has_deferred_image = True
            if end == start:
                return
        plan.add(Chunk(sequence, start, end))
        sequence.num_computed_tokens = end
        if end > len(sequence.tokens):  # The cache's keys need the token, which is not known yet.
            plan.ahead_of_sampling.append(sequence)
        else:
            self.cache.computed(sequence, start)


def _num_tokens_left(sequence: Sequence) -> int:
    return sequence.num_schedulable_tokens - sequence.num_computed_tokens

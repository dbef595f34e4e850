"""Continuous batching: each step mixes decodes with chunks of prompts.

Prompts go in order of priority and then of arrival, except that short ones may overtake a long one.
"""

import bisect
import itertools
from collections import OrderedDict
from typing import NamedTuple

from stoker.contract.settings import Settings
from stoker.schedule.pages import PagePool
from stoker.schedule.sequence import Sequence
from stoker.schedule.snapshots import Snapshots

LOOKAHEAD = 64  # waiting requests that are searched for short prompts
MOST_OVERTAKERS = 32  # of a prompt that is waiting for pages, since each makes it wait longer


class Chunk(NamedTuple):
    sequence: Sequence
    start: int  # positions
    end: int


class StepPlan:
    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.tokens = 0
        self.admitted: list[tuple[int, int]] = []  # request id and cached tokens, on a first run
        self.preemptions = 0
        # State slots, with the pages to copy each from before the step, or to after it.
        self.restores: list[tuple[int, list[int]]] = []
        self.saves: list[tuple[int, list[int]]] = []
        self.due: dict[Sequence, bytes] = {}  # those that end the step at a snapshot, with its key
        self.ahead: list[Sequence] = []  # those whose chunk is a token that is still awaited
        self.drafts: dict[Sequence, list[int]] = {}  # the tokens that end these sequences' chunks


class Scheduler:
    """Planning moves a sequence forward at once, without waiting for the step to run.

    A sequence that is planned up to its goal simply sits out until it gains tokens, however
    many. Steps must run in the order planned, because a page is shared as soon as it is planned.
    """

    def __init__(
        self, settings: Settings, pages: int, slots: int | None = None, snapshot_pages: int = 0
    ) -> None:
        """`slots` may be fewer than `max_num_seqs`. A model with no state has no snapshots."""
        self.pool = PagePool(pages)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.lanes: dict[int, int] = {}  # by request id, where not 0; a step holds one lane only
        self.running: dict[int, Sequence] = {}  # oldest first
        self.free_slots = list(reversed(range(slots or settings.max_num_seqs)))
        self._settings = settings
        self._slots = len(self.free_slots)
        self._by_priority = settings.scheduling_policy == "priority"
        self._unsorted = False
        self._lane = 0  # of the latest step
        caching = snapshot_pages and settings.enable_prefix_caching
        self._snapshots = Snapshots(self.pool, snapshot_pages) if caching else None

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    @property
    def has_suspects(self) -> bool:
        """Requests that are kept apart after a crash. Their steps may not fly together either."""
        return any(each in self.running or each in self.waiting for each in self.lanes)

    @property
    def steps_in_flight(self) -> int:
        """The most that are launched and not drawn."""
        return 1 if self.has_suspects else self._settings.pipeline_parallel_size

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence
        self._unsorted = self._by_priority

    def remove(self, request_id: int, *, failed: bool = False) -> None:
        """Ends a request, if it is still here. A spoiled one leaves nothing in the cache."""
        if sequence := self.running.get(request_id) or self.waiting.pop(request_id, None):
            sequence.ended, failed = True, failed or bool(sequence.fault)
            if self._snapshots and (failed or request_id in self.running):
                self._snapshots.finish(sequence, failed=failed)
            if self.running.pop(request_id, None):
                self._release(sequence, failed=failed)
        if self.idle:
            self.pool.check_idle()
            if len(self.free_slots) != self._slots:
                raise AssertionError("state slots leaked")

    def plan(self) -> StepPlan:
        plan = StepPlan()
        if self._unsorted:
            ranked = sorted(self.waiting.items(), key=lambda item: self._priority(item[1]))
            self.waiting, self._unsorted = OrderedDict(ranked), False
        # Lanes take turns, and one with nothing to run passes.
        for lane in sorted({0, *self.lanes.values()}, key=lambda n: (n <= self._lane, n)):
            self._lane = lane
            self._fill(plan)
            if plan.chunks:
                break
        # Last, so that nothing in this step is given a page that a state is then saved over.
        for sequence in plan.due:
            if self._snapshots and (pages := self._snapshots.take(sequence)):
                plan.saves.append((sequence.slot, pages))
        return plan

    def catch_up(self, plan: StepPlan) -> list[tuple[int, list[int]]]:
        """Call once the tokens that the latest plan ran ahead of are in. Returns further saves."""
        saves = []
        for sequence in plan.ahead:
            if not sequence.ended and (pages := self._name(sequence, sequence.planned - 1)):
                saves.append((sequence.slot, pages))
        return saves

    def _fill(self, plan: StepPlan) -> None:
        budget = self._settings.token_budget
        for sequence in list(self.running.values()):
            if self._is_ready(sequence):
                self._grow(sequence, plan)
        ready = sorted(filter(self._is_ready, self.running.values()), key=self._priority)
        prompts = [each for each in ready if each.goal - each.planned > 1]
        # Decodes go first. A pipeline spreads them over as many steps as it keeps in flight.
        decodes = min(budget, -(-len(self.running) // self.steps_in_flight))
        for sequence in ready:
            if sequence.goal - sequence.planned == 1 and plan.tokens < decodes:
                self._advance(sequence, plan, budget)
        room = budget - plan.tokens
        if prompts and self._left(prompts[0]) > room:
            passed = self._overtake(prompts[0], prompts, plan, plan.tokens + room // 2)
            prompts = [each for each in prompts if each not in passed]
        for sequence in prompts:
            self._admit_in_order(plan, before=self._priority(sequence))
            if plan.tokens < budget:
                self._advance(sequence, plan, budget)
        stuck = self._admit_in_order(plan)
        if stuck and not stuck.started and stuck.overtaken < MOST_OVERTAKERS:
            stuck.overtaken += len(self._overtake(stuck, [], plan, budget))

    def _is_ready(self, sequence: Sequence) -> bool:
        return (
            sequence.request.id in self.running
            and sequence.planned < sequence.goal
            and self._in_lane(sequence)
        )

    def _in_lane(self, sequence: Sequence) -> bool:
        return self.lanes.get(sequence.request.id, 0) == self._lane

    def _priority(self, sequence: Sequence) -> int:
        return sequence.request.priority if self._by_priority else 0

    def _left(self, sequence: Sequence, most: int | None = None) -> int:
        """Tokens to compute, which for a waiting one is an estimate.

        One lookup is enough to show that they exceed `most`, and then the count may be too high.
        """
        length = len(sequence.tokens)
        if sequence.request.id in self.running:
            return length - sequence.planned

        def is_missing(page: int) -> bool:
            return page >= sequence.reusable_pages or not self.pool.find([sequence.key(page)])

        needed = 0 if most is None else max(0, -(-(length - most) // sequence.page_tokens))
        if needed and is_missing(needed - 1):
            return length
        cached = bisect.bisect(range(sequence.reusable_pages), False, needed, key=is_missing)
        if self._snapshots:
            cached = self._snapshots.latest(sequence, cached, fewest=needed)
        return length - cached * sequence.page_tokens

    def _may_admit(self, plan: StepPlan) -> bool:
        room = plan.tokens < self._settings.token_budget
        return room and bool(self.free_slots) and not plan.preemptions

    def _admit_in_order(self, plan: StepPlan, before: float = float("inf")) -> Sequence | None:
        """Those with a priority below `before`. Returns the one that did not fit, if any."""
        while self.waiting and self._may_admit(plan):
            sequence = next(iter(self.waiting.values()))
            if self._priority(sequence) >= before or not self._in_lane(sequence):
                break
            if not self._admit(sequence, plan):
                return sequence
            self._advance(sequence, plan, self._settings.token_budget)
        return None

    def _overtake(
        self, long: Sequence, running: list[Sequence], plan: StepPlan, limit: int
    ) -> list[Sequence]:
        """Fills the step to `limit` tokens with prompts of at most half of `long`, shortest first.

        A prompt that shares `long`'s beginning is never among them before that part is computed.
        """
        waiting = itertools.islice(self.waiting.values(), LOOKAHEAD * self._may_admit(plan))
        most, passed = self._left(long) // 2, []
        lengths = {
            each: self._left(each, most)
            for each in (*running, *waiting)
            if self._in_lane(each) and self._priority(each) <= self._priority(long)
        }
        for each in sorted(lengths, key=lambda each: (self._priority(each), lengths[each])):
            if lengths[each] > most or plan.tokens >= limit:
                continue
            if each in running or (self._may_admit(plan) and self._admit(each, plan)):
                self._advance(each, plan, limit)
                passed.append(each)
        return passed

    def _admit(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Takes pages for the whole prompt, so that no prefill starts that cannot finish."""
        shared = matched = self.pool.find(map(sequence.key, range(sequence.reusable_pages)))
        snapshot = None
        if self._snapshots:
            shared = matched[: self._snapshots.latest(sequence, len(matched))]
            later = {sequence.key(page) for page in range(len(shared), len(matched))}
            if not later.isdisjoint(plan.due.values()):
                return False  # this very step saves a state that it can resume from
            snapshot = shared and self._snapshots.resume(sequence, len(shared))
        pages = self.pool.acquire(shared, _pages_for(sequence) - len(shared))
        if pages is None:
            return False
        sequence.pages.extend(pages)
        sequence.planned, sequence.slot = len(shared) * sequence.page_tokens, self.free_slots.pop()
        if snapshot:
            plan.restores.append((sequence.slot, snapshot))
        if self._snapshots:
            self._snapshots.aim(sequence, len(matched) * sequence.page_tokens)
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        if not sequence.started:
            sequence.started = True
            plan.admitted.append((sequence.request.id, sequence.planned))
        return True

    def _grow(self, sequence: Sequence, plan: StepPlan) -> None:
        """Finds pages for its new tokens, preempting the newest least urgent, perhaps itself."""
        while (pages := self.pool.acquire([], _pages_for(sequence) - len(sequence.pages))) is None:
            victim = max(reversed(self.running.values()), key=self._priority)
            self._release(self.running.pop(victim.request.id))
            self.add(victim)
            self.waiting.move_to_end(victim.request.id, last=False)
            plan.preemptions += 1
            if victim is sequence:
                return
        sequence.pages.extend(pages)

    def _advance(self, sequence: Sequence, plan: StepPlan, limit: int) -> None:
        """Plans as much of it as keeps the step within `limit` tokens."""
        start, room = sequence.planned, limit - plan.tokens
        end = min(sequence.goal, start + room)
        if self._snapshots:
            end = self._snapshots.cut(sequence, end)
        plan.chunks.append(Chunk(sequence, start, end))
        plan.tokens += end - start
        sequence.planned = end
        if end > len(sequence.tokens):  # pages and snapshots are named after their tokens
            plan.ahead.append(sequence)
            return
        self._publish(sequence, start)
        if self._snapshots and self._snapshots.is_due(sequence):
            plan.due[sequence] = sequence.key(end // sequence.page_tokens - 1)

    def _name(self, sequence: Sequence, start: int) -> list[int] | None:
        """Caches what a launched step computes from `start`. Returns pages if a snapshot is due."""
        self._publish(sequence, start)
        if self._snapshots and self._snapshots.is_due(sequence):
            return self._snapshots.take(sequence)
        return None

    def _publish(self, sequence: Sequence, start: int) -> None:
        if self._settings.enable_prefix_caching:
            end = min(sequence.planned, len(sequence.tokens))
            for page in range(start // sequence.page_tokens, end // sequence.page_tokens):
                self.pool.publish(sequence.pages[page], sequence.key(page))

    def _release(self, sequence: Sequence, *, failed: bool = False) -> None:
        self._publish(sequence, 0)  # another request may have held some of its keys until now
        for page in sequence.pages if failed or sequence.fault else ():
            self.pool.retract(page)
        self.free_slots.append(sequence.slot)
        # Last page first: a prefix is worth more than its tail, which is useless without it.
        self.pool.release(reversed(sequence.pages))
        del sequence.pages[:]
        sequence.planned, sequence.draft = 0, []


def _pages_for(sequence: Sequence) -> int:
    return -(-sequence.goal // sequence.page_tokens)

"""Continuous batching: each step mixes decodes with chunks of prompts, first come first served."""

from collections import OrderedDict
from typing import NamedTuple

from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.schedule.pages import PagePool
from stoker.schedule.sequence import Sequence
from stoker.schedule.snapshots import Snapshots


class Chunk(NamedTuple):
    sequence: Sequence
    start: int  # positions
    end: int


class Plan:
    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.tokens = 0
        self.admitted: list[tuple[int, int]] = []  # request id and cached tokens, on a first run
        self.preemptions = 0
        # State slots, with the pages to copy each from before the step, or to after it.
        self.restores: list[tuple[int, list[int]]] = []
        self.saves: list[tuple[int, list[int]]] = []
        self.due: dict[Sequence, bytes] = {}  # those that end the step at a snapshot, with its key


class Scheduler:
    """Planning moves a sequence forward at once, without waiting for the step to run.

    A sequence whose known tokens are all planned simply sits out until it gains some, however
    many. Steps must run in the order planned, because a page is shared as soon as it is planned.
    """

    def __init__(
        self, settings: Settings, pages: int, slots: int | None = None, snapshot_pages: int = 0
    ) -> None:
        """`slots` may be fewer than `max_num_seqs`. A model with no state has no snapshots."""
        self.pool = PagePool(pages)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.free_slots = list(reversed(range(slots or settings.max_num_seqs)))
        self._settings = settings
        caching = snapshot_pages and settings.enable_prefix_caching
        self._snapshots = Snapshots(self.pool, snapshot_pages) if caching else None

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def remove(self, request_id: int, *, spoiled: bool = False) -> None:
        """Ends a request, if it is still here. A spoiled one leaves nothing in the cache."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            if self._snapshots:
                self._snapshots.finish(sequence, spoiled=spoiled)
            self._release(sequence, spoiled=spoiled)
        if self.idle:
            self.pool.check_idle()

    def plan(self) -> Plan:
        plan, budget = Plan(), self._settings.max_num_batched_tokens
        ready = [
            sequence
            for sequence in list(self.running.values())
            if sequence.request.id in self.running
            and sequence.planned < len(sequence.tokens)
            and self._grow(sequence, plan)
        ]
        for sequence in sorted(ready, key=lambda each: len(each.tokens) - each.planned > 1):
            if plan.tokens < budget:  # decodes go first
                self._advance(sequence, plan)
        while self.waiting and self.free_slots and plan.tokens < budget and not plan.preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence, plan):
                break
            self._advance(sequence, plan)
        # Last, so that nothing in this step is given a page that a state is then saved over.
        for sequence in plan.due:
            if self._snapshots and (pages := self._snapshots.take(sequence)):
                plan.saves.append((sequence.slot, pages))
        return plan

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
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
        sequence.planned, sequence.slot = len(shared) * PAGE_TOKENS, self.free_slots.pop()
        if snapshot:
            plan.restores.append((sequence.slot, snapshot))
        if self._snapshots:
            self._snapshots.aim(sequence, len(matched) * PAGE_TOKENS)
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        if not sequence.started:
            sequence.started = True
            plan.admitted.append((sequence.request.id, sequence.planned))
        return True

    def _grow(self, sequence: Sequence, plan: Plan) -> bool:
        """Finds pages for the sequence's new tokens, preempting the newest, perhaps itself."""
        while (pages := self.pool.acquire([], _pages_for(sequence) - len(sequence.pages))) is None:
            request_id, victim = self.running.popitem()
            self._release(victim)
            self.waiting[request_id] = victim
            self.waiting.move_to_end(request_id, last=False)
            plan.preemptions += 1
            if victim is sequence:
                return False
        sequence.pages.extend(pages)
        return True

    def _advance(self, sequence: Sequence, plan: Plan) -> None:
        start = sequence.planned
        room = self._settings.max_num_batched_tokens - plan.tokens
        end = min(len(sequence.tokens), start + room, *sequence.stops[:1])
        plan.chunks.append(Chunk(sequence, start, end))
        plan.tokens += end - start
        sequence.planned = end
        self._publish(sequence, start)
        if self._snapshots and self._snapshots.is_due(sequence):
            plan.due[sequence] = sequence.key(end // PAGE_TOKENS - 1)

    def _publish(self, sequence: Sequence, start: int) -> None:
        if self._settings.enable_prefix_caching:
            for page in range(start // PAGE_TOKENS, sequence.planned // PAGE_TOKENS):
                self.pool.publish(sequence.pages[page], sequence.key(page))

    def _release(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        self._publish(sequence, 0)  # another request may have held some of its keys until now
        for page in sequence.pages if spoiled else ():
            self.pool.retract(page)
        self.free_slots.append(sequence.slot)
        # Last page first: a prefix is worth more than its tail, which is useless without it.
        self.pool.release(reversed(sequence.pages))
        del sequence.pages[:]
        sequence.planned = 0


def _pages_for(sequence: Sequence) -> int:
    return -(-len(sequence.tokens) // PAGE_TOKENS)

"""Continuous batching: each step mixes decodes with chunks of prompts, first come first served."""

from collections import OrderedDict
from typing import NamedTuple

from stoker.contract.settings import PAGE_TOKENS, Settings
from stoker.schedule.pages import PagePool
from stoker.schedule.sequence import Sequence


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


class Scheduler:
    """Planning moves a sequence forward at once, without waiting for the step to run.

    A sequence whose known tokens are all planned simply sits out until it gains some, however
    many. Steps must run in the order planned, because a page is shared as soon as it is planned.
    """

    def __init__(self, settings: Settings, pages: int) -> None:
        self.pool = PagePool(pages)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self._settings = settings

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def remove(self, request_id: int, *, spoiled: bool = False) -> None:
        """Ends a request, if it is still here. A spoiled one leaves nothing in the cache."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            if spoiled:
                for page in sequence.pages:
                    self.pool.retract(page)
            self._release(sequence)
        if self.idle:
            self.pool.check_idle()

    def plan(self) -> Plan:
        """A prompt is admitted only once all before it are planned, so decodes always go first."""
        plan, budget = Plan(), self._settings.max_num_batched_tokens
        for sequence in list(self.running.values()):
            ready = sequence.request.id in self.running and sequence.planned < len(sequence.tokens)
            if ready and plan.tokens < budget and self._grow(sequence, plan):
                self._advance(sequence, plan)
        while self.waiting and plan.tokens < budget and not plan.preemptions:
            sequence = next(iter(self.waiting.values()))
            if len(self.running) >= self._settings.max_num_seqs or not self._admit(sequence, plan):
                break
            self._advance(sequence, plan)
        return plan

    def _admit(self, sequence: Sequence, plan: Plan) -> bool:
        """Takes pages for the whole prompt, so that no prefill starts that cannot finish."""
        shared = self.pool.find(map(sequence.key, range(sequence.reusable_pages)))
        pages = self.pool.acquire(shared, _pages_for(sequence) - len(shared))
        if pages is None:
            return False
        sequence.pages.extend(pages)
        sequence.planned = len(shared) * PAGE_TOKENS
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
        end = min(len(sequence.tokens), start + self._settings.max_num_batched_tokens - plan.tokens)
        plan.chunks.append(Chunk(sequence, start, end))
        plan.tokens += end - start
        sequence.planned = end
        if self._settings.enable_prefix_caching:
            for page in range(start // PAGE_TOKENS, end // PAGE_TOKENS):
                self.pool.publish(sequence.pages[page], sequence.key(page))

    def _release(self, sequence: Sequence) -> None:
        # Last page first: a prefix is worth more than its tail, which is useless without it.
        self.pool.release(reversed(sequence.pages))
        del sequence.pages[:]
        sequence.planned = 0


def _pages_for(sequence: Sequence) -> int:
    return -(-len(sequence.tokens) // PAGE_TOKENS)

"""Finds the request that keeps killing the worker, by keeping suspects in separate steps.

A step holds requests of one lane only. Every request begins in lane 0. One crash proves nothing
about the requests in its step, but those that are in a second are dealt into new lanes, and again
at each further crash. That either leaves one request crashing alone, or ends the crashes.
"""

import itertools
from dataclasses import dataclass, field

from stoker.contract.channel import StepShape

PARTS = 4  # more would find a culprit in fewer restarts, and leave smaller batches if there is none
REPEATS = 3  # crashes at one place in a request that convict it, if it was alone in the last
STALLS = 8  # and crashes anywhere in a request that never gets further


@dataclass
class _Record:
    crashes: set[int] = field(default_factory=set)  # numbered; those that no culprit explains
    lane: int = 0
    start: int = 0  # the positions that it was computing at the latest crash
    end: int = 0
    furthest: int = 0
    repeats: int = 0
    stalls: int = 0

    def note(self, crash: int, start: int, end: int) -> None:
        # A resumed request makes one token by prefill, so a fault in decoding moves on by one.
        same_place = start <= self.end and self.start <= end
        self.repeats = self.repeats * same_place + 1
        self.stalls = self.stalls * (end <= self.furthest) + 1
        self.start, self.end, self.furthest = start, end, max(end, self.furthest)
        self.crashes.add(crash)


class Isolation:
    def __init__(self) -> None:
        self._records: dict[int, _Record] = {}
        self._numbers = itertools.count(1)  # of crashes and of lanes

    @property
    def lanes(self) -> dict[int, int]:
        """By request id, for those outside lane 0."""
        return {each: record.lane for each, record in self._records.items() if record.lane}

    def crashed(self, step: StepShape, live: set[int]) -> int | None:
        """Returns the id of the request that is to blame, once that is clear."""
        records = self._records = {i: r for i, r in self._records.items() if i in live}
        crash = next(self._numbers)
        spans: dict[int, tuple[int, int]] = {}  # a request may be in several steps in flight
        for each, start, tokens in step:
            first, end = spans.get(each, (start, start))
            spans[each] = min(first, start), max(end, start + tokens)
        for each in spans.keys() & live:
            records.setdefault(each, _Record()).note(crash, *spans[each])
        again = sorted(i for i, r in records.items() if crash in r.crashes and len(r.crashes) > 1)
        if len(spans) == 1 and again:
            record = records[again[0]]
            if record.repeats >= REPEATS or record.stalls >= STALLS:
                self._acquit_others(records.pop(again[0]))
                return again[0]
        lanes = [next(self._numbers) for _ in range(PARTS)]
        for place, each in enumerate(again):
            records[each].lane = lanes[place * PARTS // len(again)]
        return None

    def _acquit_others(self, culprit: _Record) -> None:
        for each, record in list(self._records.items()):
            record.crashes -= culprit.crashes
            if not record.crashes:
                del self._records[each]
            elif len(record.crashes) == 1:
                record.lane = 0

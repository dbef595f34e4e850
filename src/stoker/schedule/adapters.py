"""Lets more LoRA adapters be in use than a step can hold, by having them take turns.

A running sequence whose adapter has no turn keeps its pages, and sits out until the next one. So a
long reply under one adapter delays a request for another by a turn, and not by its whole length.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from stoker.schedule.sequence import Sequence

# A turn lasts this many steps if another adapter waits. Filling a slot costs as much as a few.
TURN_STEPS = 64


class AdapterTurns:
    """An adapter is known by its digest. A request for the base has none, and always has a turn."""

    def __init__(
        self, num_slots: int, most_passes: int, priority: Callable[[Sequence], int]
    ) -> None:
        """`most_passes` requests may be admitted ahead of one that waits for its adapter's turn."""
        # The steps that use each adapter and have yet to finish. Its slot cannot change meanwhile.
        self.steps_in_flight = Counter[bytes]()
        self._num_slots = num_slots
        self._most_passes = most_passes
        self._priority = priority
        # Each adapter's running and waiting requests, counted by priority. The order is that of
        # the next turns.
        self._demand: dict[bytes, Counter[int]] = {}
        self._turns: dict[bytes, int] = {}  # those whose turn it is, with the steps that it has had
        self._passes: dict[int, int] = {}  # by the id of the request that was passed

    def add(self, sequence: Sequence) -> None:
        if adapter := sequence.request.adapter:
            self._demand.setdefault(adapter, Counter())[self._priority(sequence)] += 1

    def remove(self, sequence: Sequence) -> None:
        if not (adapter := sequence.request.adapter):
            return
        self._passes.pop(sequence.id, None)
        requests = self._demand[adapter]
        priority = self._priority(sequence)
        requests[priority] -= 1
        if not requests[priority]:
            del requests[priority]
        if not requests:
            del self._demand[adapter]
            self._turns.pop(adapter, None)

    def has_turn(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return not adapter or adapter in self._turns

    def admissible(self, waiting: Iterable[Sequence]) -> Iterable[Sequence]:
        """Returns, in order, the waiting requests that the adapters' turns let in."""
        return waiting if len(self._turns) == len(self._demand) else self._with_turn(waiting)

    def count_admission(self, waiting: Iterable[Sequence]) -> None:
        """Notes that a request is leaving the queue, perhaps ahead of the first one there."""
        if self._demand and not self.has_turn(first := next(iter(waiting))):
            self._passes[first.id] = self._passes.get(first.id, 0) + 1

    def begin_step(self, running: Iterable[Sequence]) -> None:
        """Ends the turns that are over, and gives the free slots to the adapters that wait."""
        if not self._demand:
            return
        for adapter in self._turns:
            self._turns[adapter] += 1
        rivals = [adapter for adapter in self._demand if adapter not in self._turns]
        if not rivals:
            return
        rivals.sort(key=self._urgency)
        has_begun = {sequence.request.adapter for sequence in running}
        while rivals:
            rival = rivals[0]
            if len(self._turns) == self._num_slots:
                leaver = self._turn_to_end(rival, has_begun)
                if leaver is None:
                    return
                if leaver not in has_begun:
                    # The cache is full, and only sequences that are running can free any of it.
                    rival = next((each for each in rivals if each in has_begun), rival)
                del self._turns[leaver]
                self._demand[leaver] = self._demand.pop(leaver)
            if len({rival, *self._turns, *+self.steps_in_flight}) > self._num_slots:
                return
            self._turns[rival] = 0
            rivals.remove(rival)

    def _turn_to_end(self, rival: bytes, has_begun: set[bytes]) -> bytes | None:
        """Returns the adapter that should make way, which is one that cannot run if possible."""
        earlier = [adapter for adapter, steps in self._turns.items() if steps]
        stalled = (adapter for adapter in earlier if adapter not in has_begun)
        over = (
            adapter
            for adapter in earlier
            if self._turns[adapter] >= TURN_STEPS and self._urgency(adapter) >= self._urgency(rival)
        )
        return next(stalled, None) or next(over, None)

    def _urgency(self, adapter: bytes) -> int:
        return min(self._demand[adapter])

    def _with_turn(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        for sequence in waiting:
            if self.has_turn(sequence):
                yield sequence
            elif self._passes.get(sequence.id, 0) >= self._most_passes:
                return  # Later requests would keep taking the cache that this one needs.

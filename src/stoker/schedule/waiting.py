"""The queue of requests that hold no cache: new ones, and those that were preempted."""

from collections import OrderedDict
from collections.abc import Iterator

from stoker.schedule.sequence import Sequence


class WaitingQueue:
    """It is in order of priority, if that policy is on, and then in order of arrival."""

    def __init__(self, *, by_priority: bool) -> None:
        self._by_priority = by_priority
        self._sequences: OrderedDict[int, Sequence] = OrderedDict()
        self._needs_sorting = False

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._sequences

    def __iter__(self) -> Iterator[Sequence]:
        if self._needs_sorting:
            in_order = sorted(self._sequences.values(), key=self.priority)
            self._sequences = OrderedDict((sequence.id, sequence) for sequence in in_order)
            self._needs_sorting = False
        return iter(self._sequences.values())

    def priority(self, sequence: Sequence) -> int:
        """A lower number is more urgent."""
        return sequence.request.priority if self._by_priority else 0

    def append(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        self._needs_sorting = self._by_priority

    def prepend(self, sequence: Sequence) -> None:
        """Puts it ahead of all others of its priority."""
        self.append(sequence)
        self._sequences.move_to_end(sequence.id, last=False)

    def pop(self, request_id: int) -> Sequence | None:
        return self._sequences.pop(request_id, None)

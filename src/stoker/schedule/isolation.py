"""Crash isolation: keeps requests in separate steps, so that a crash shows which one caused it.

After a crash, the front divides the requests of the fatal step among lanes. A step holds the
requests of one lane only, and the lanes take turns. All other requests are in lane 0.
"""

from collections.abc import Iterator

from stoker.schedule.sequence import Sequence


class Lanes:
    def __init__(self) -> None:
        self.by_request: dict[int, int] = {}  # the lane of each request that is not in lane 0
        self._current = 0

    def take_turns(self) -> Iterator[None]:
        """Makes each lane the current one, starting after that of the latest step."""
        latest = self._current
        lanes = {0, *self.by_request.values()}
        for lane in sorted(lanes, key=lambda lane: (lane <= latest, lane)):
            self._current = lane
            yield

    def has_turn(self, sequence: Sequence) -> bool:
        return self.by_request.get(sequence.id, 0) == self._current

"""Fairness: lets short prompts overtake a long one, without starving the long one."""

from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from stoker.schedule.cache.manager import CacheManager
from stoker.schedule.sequence import Sequence

LOOKAHEAD = 64  # This many waiting requests are searched for short prompts.
MOST_OVERTAKERS = 32  # This many may pass a prompt that waits for pages, since each delays it.


class Overtaking:
    def __init__(self, cache: CacheManager, priority: Callable[[Sequence], int]) -> None:
        self._cache = cache
        self._priority = priority
        self._times_overtaken: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()

    def shorter_prompts(self, long: Sequence, others: Iterable[Sequence]) -> list[Sequence]:
        """Returns those with at most half as many tokens left as `long`, the shortest first.

        None is less urgent than `long`. One that shares its beginning is not among them until that
        part has been computed, since it would compute it again.
        """
        most = self._cache.estimate_uncached_tokens(long) // 2
        tokens_left = {
            sequence: self._cache.estimate_uncached_tokens(sequence, most)
            for sequence in others
            if self._priority(sequence) <= self._priority(long)
        }
        short = [sequence for sequence, count in tokens_left.items() if count <= most]
        return sorted(short, key=lambda sequence: (self._priority(sequence), tokens_left[sequence]))

    def may_pass(self, blocked: Sequence) -> bool:
        """Returns whether others may go ahead of this request, which waits for pages."""
        was_preempted = blocked.was_admitted
        return not was_preempted and self._times_overtaken.get(blocked, 0) < MOST_OVERTAKERS

    def count_passes(self, blocked: Sequence, count: int) -> None:
        self._times_overtaken[blocked] = self._times_overtaken.get(blocked, 0) + count

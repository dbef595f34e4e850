"""The policy of a cache group whose layers keep every token."""

import bisect

from stoker.schedule.cache.page_pool import PagePool
from stoker.schedule.cache.policy import CacheCopy, CachePolicy, Hit
from stoker.schedule.sequence import Sequence


class FullPages(CachePolicy):
    """A sequence holds a page for each of its positions, and a hit is a run of pages from 0."""

    def __init__(self, pool: PagePool, group: int, *, prefix_caching: bool) -> None:
        self.pool = pool
        self._group = group  # the index of its page table in a sequence
        self._prefix_caching = prefix_caching

    def longest_hit(self, sequence: Sequence, most_pages: int) -> int:
        for page in range(most_pages):
            if not self.pool.has(sequence.page_key(page)):
                return page
        return most_pages

    def estimate_hit(self, sequence: Sequence, fewest_pages: int, most_pages: int) -> int:
        """A prompt's last pages are evicted first, so a cached page nearly always follows one."""

        def is_missing(page: int) -> bool:
            return not self.pool.has(sequence.page_key(page))

        if fewest_pages > most_pages or (fewest_pages and is_missing(fewest_pages - 1)):
            return 0
        return bisect.bisect(range(most_pages), False, lo=fewest_pages, key=is_missing)

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        return self.pool.can_acquire(*self._prompt_pages(sequence, hit))

    def admit(self, sequence: Sequence, hit: Hit) -> list[CacheCopy]:
        pages = self.pool.acquire(*self._prompt_pages(sequence, hit))
        sequence.page_tables[self._group].extend(pages)
        return []

    def can_grow(self, sequence: Sequence, end: int, spare_pages: int) -> bool:
        num_new = self._num_missing_pages(sequence, end)
        return num_new <= 0 or num_new + spare_pages <= self.pool.num_free

    def grow(self, sequence: Sequence, end: int) -> None:
        if (num_new := self._num_missing_pages(sequence, end)) > 0:
            sequence.page_tables[self._group].extend(self.pool.acquire([], num_new))

    def computed(self, sequence: Sequence, start: int) -> None:
        if not self._prefix_caching:
            return
        end = min(sequence.num_computed_tokens, len(sequence.tokens))
        for page in range(start // sequence.page_tokens, end // sequence.page_tokens):
            self.pool.publish(sequence.page_tables[self._group][page], sequence.page_key(page))

    def release(self, sequence: Sequence, *, failed: bool) -> None:
        pages = sequence.page_tables[self._group]
        self.computed(sequence, 0)  # Another request may have held some of its keys until now.
        if failed:
            for page in pages:
                self.pool.unpublish(page)
        # The last page is to be evicted first, since it is useless without those before it.
        self.pool.release(reversed(pages))

    def reset(self) -> None:
        self.pool.evict_all()

    def check_idle(self) -> None:
        self.pool.check_idle()

    def _prompt_pages(self, sequence: Sequence, hit: Hit) -> tuple[list[int], int]:
        """Returns the cached pages that a waiting sequence shares, and how many more it needs."""
        cached = self.pool.pages_of(sequence.page_keys(hit.num_pages))
        return cached, -(-sequence.num_schedulable_tokens // sequence.page_tokens) - len(cached)

    def _num_missing_pages(self, sequence: Sequence, end: int) -> int:
        return -(-end // sequence.page_tokens) - len(sequence.page_tables[self._group])

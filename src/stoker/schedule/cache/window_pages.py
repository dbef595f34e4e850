"""The policy of a cache group whose layers attend to a sliding window.

A sequence gives back each page that its window has passed, and that entry of its page table becomes
`NO_PAGE`. A later prompt can resume wherever the window before that position is still cached.
"""

from dataclasses import dataclass
from itertools import repeat

from stoker.schedule.cache.page_pool import PagePool
from stoker.schedule.cache.policy import CacheCopy, CachePolicy, Hit
from stoker.schedule.sequence import Sequence

NO_PAGE = -1

# These are all in tokens.
MARGIN = 48  # is held behind the window, since the next turn may change the end of this text
ASSURED_CHUNK = 512  # A running prefill always has pages for this many. It takes more if it can.
SHORT_SEQUENCE = 8192  # Up to this length, all passed pages stay cached while there is room.


def assured_chunk(token_budget: int, uncut_tokens: int = 0) -> int:
    """Returns the tokens for which a running prefill always has pages. An uncut image must fit."""
    return min(token_budget, max(ASSURED_CHUNK, uncut_tokens))


def pages_for_one_sequence(window: int, assured_chunk: int, page_tokens: int) -> int:
    """Returns the fewest pages with which a sequence of any length can run."""
    num_tokens = MARGIN + window + assured_chunk
    return -(-num_tokens // page_tokens) + 1  # Both of its ends may lie inside a page.


@dataclass
class _Holding:
    first_page: int  # The sequence holds its pages from this one on.
    # Later prompts are likely to resume near these positions: where this one resumed, where it
    # diverged from the cached prompts, and where it ends.
    resume_points: tuple[int, ...]


class WindowPages(CachePolicy):
    def __init__(
        self, pool: PagePool, group: int, *, window: int, assured_chunk: int, prefix_caching: bool
    ) -> None:
        self.pool = pool
        self._group = group  # the index of its page table in a sequence
        self._window = window
        self._assured_chunk = assured_chunk
        self._prefix_caching = prefix_caching
        self._holdings: dict[Sequence, _Holding] = {}

    def longest_hit(self, sequence: Sequence, most_pages: int) -> int:
        return self.estimate_hit(sequence, 0, most_pages)

    def estimate_hit(self, sequence: Sequence, fewest_pages: int, most_pages: int) -> int:
        """Searches backwards. A missing page rules out every hit whose window includes it."""
        num_pages = most_pages
        while num_pages >= max(1, fewest_pages):
            needed = range(self._first_page(sequence, num_pages * sequence.page_tokens), num_pages)
            missing = (page for page in needed if not self.pool.has(sequence.page_key(page)))
            first_missing = next(missing, None)
            if first_missing is None:
                return num_pages
            num_pages = first_missing
        return 0

    def can_admit(self, sequence: Sequence, hit: Hit) -> bool:
        """A prompt waits until its whole window fits, so that it is not preempted part way."""
        _, cached = self._cached_window(sequence, hit)
        page_tokens = sequence.page_tokens
        num_uncached = -(-sequence.num_schedulable_tokens // page_tokens) - hit.num_pages
        most = pages_for_one_sequence(self._window, self._assured_chunk, page_tokens)
        num_new = min(num_uncached, most - len(cached))
        return self.pool.can_acquire(cached, num_new + self._num_promised_pages())

    def admit(self, sequence: Sequence, hit: Hit) -> list[CacheCopy]:
        first_page, cached = self._cached_window(sequence, hit)
        start = hit.num_pages * sequence.page_tokens
        branch = hit.num_matched_pages * sequence.page_tokens
        resume_points = start, branch, sequence.request.prompt_length
        self._holdings[sequence] = _Holding(first_page, resume_points)
        table = sequence.page_tables[self._group]
        table.extend(repeat(NO_PAGE, first_page))
        table.extend(self.pool.acquire(cached, 0))
        end = min(sequence.num_schedulable_tokens, start + self._assured_chunk)
        self._take_pages(sequence, end)
        return []

    def release_passed(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            for page in self._passed(sequence):
                self._give_back(sequence, page)

    def can_grow(self, sequence: Sequence, end: int, spare_pages: int) -> bool:
        num_new = self._num_missing_pages(sequence, self._assured_end(sequence, end))
        return num_new <= 0 or num_new + spare_pages <= self.pool.num_free

    def grow(self, sequence: Sequence, end: int) -> None:
        self._take_pages(sequence, self._assured_end(sequence, end))

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """A long chunk may take free pages, but leaves one for each other sequence's next token."""
        num_spare = max(0, self.pool.num_free - len(self._holdings) + 1)
        num_pages = len(sequence.page_tables[self._group]) + num_spare
        return min(end, num_pages * sequence.page_tokens)

    def draft_end(self, sequence: Sequence, end: int) -> int:
        return self._assured_end(sequence, end)

    def computed(self, sequence: Sequence, start: int) -> None:
        """Also takes the pages for any part of the chunk that lies past the assured one."""
        self._take_pages(sequence, sequence.num_computed_tokens)
        if not self._prefix_caching:
            return
        table = sequence.page_tables[self._group]
        first_page = max(start // sequence.page_tokens, self._holdings[sequence].first_page)
        end = min(sequence.num_computed_tokens, len(sequence.tokens))
        for page in range(first_page, end // sequence.page_tokens):
            self.pool.publish(table[page], sequence.page_key(page))

    def release(self, sequence: Sequence, *, failed: bool) -> None:
        self.computed(sequence, 0)  # Another request may have held some of its keys until now.
        held = sequence.page_tables[self._group][self._holdings.pop(sequence).first_page :]
        if failed:
            end = min(sequence.num_computed_tokens, len(sequence.tokens))
            for key in sequence.page_keys(end // sequence.page_tokens):
                self.pool.forget(key)
        self.pool.release(held)

    def reset(self) -> None:
        self.pool.evict_all()

    def check_idle(self) -> None:
        self.pool.check_idle()

    def _first_page(self, sequence: Sequence, position: int) -> int:
        """Returns the first page that a row at this position attends to."""
        return max(0, position - self._window + 1) // sequence.page_tokens

    def _cached_window(self, sequence: Sequence, hit: Hit) -> tuple[int, list[int]]:
        """Returns the index of the first page that a waiting sequence shares, and those pages."""
        first_page = self._first_page(sequence, hit.num_pages * sequence.page_tokens)
        return first_page, self.pool.pages_of(sequence.page_keys(hit.num_pages)[first_page:])

    def _num_promised_pages(self) -> int:
        """Returns how many more pages the running prefills need before their windows are full."""
        total = 0
        for sequence, holding in self._holdings.items():
            most = pages_for_one_sequence(self._window, self._assured_chunk, sequence.page_tokens)
            num_held = len(sequence.page_tables[self._group]) - holding.first_page
            num_missing = self._num_missing_pages(sequence, len(sequence.tokens))
            total += max(0, min(num_missing, most - num_held))
        return total

    def _passed(self, sequence: Sequence) -> range:
        """Returns the indices of the held pages that the window and its margin have left behind."""
        first_needed = self._first_page(sequence, sequence.num_computed_tokens - MARGIN)
        return range(self._holdings[sequence].first_page, first_needed)

    def _give_back(self, sequence: Sequence, page: int) -> None:
        """A page far from any resume point must not push others' windows out of the cache."""
        table = sequence.page_tables[self._group]
        holding = self._holdings[sequence]
        is_likely_needed = any(
            self._first_page(sequence, point - MARGIN) <= page < point // sequence.page_tokens
            for point in holding.resume_points
        )
        is_long = len(sequence.tokens) > SHORT_SEQUENCE
        if is_long and not is_likely_needed and self.pool.has_one_holder(table[page]):
            self.pool.unpublish(table[page])
        self.pool.release([table[page]], evict_first=not is_likely_needed)
        table[page] = NO_PAGE
        holding.first_page = page + 1

    def _assured_end(self, sequence: Sequence, end: int) -> int:
        return min(end, sequence.num_computed_tokens + self._assured_chunk)

    def _take_pages(self, sequence: Sequence, end: int) -> None:
        if (num_new := self._num_missing_pages(sequence, end)) > 0:
            sequence.page_tables[self._group].extend(self.pool.acquire([], num_new))

    def _num_missing_pages(self, sequence: Sequence, end: int) -> int:
        return -(-end // sequence.page_tokens) - len(sequence.page_tables[self._group])
